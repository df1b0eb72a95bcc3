"""Files whose numbers are not the model's as they stand: transposed ones, and quantised ones."""

import json
from unittest import mock

import numpy as np
import paddle
import pytest
from ml_dtypes import float8_e4m3fn
from paddle import nn
from safetensors.numpy import save_file

import transpiler
from passes.errors import CheckpointError, TranspileWarning
from tests.support import scripting
from transpiler.checkpoint import weight_files

MATRIX = np.arange(16, dtype="float32").reshape(4, 4)
WEIGHTS = {"0.weight": MATRIX, "1.weight": MATRIX}
FP8 = MATRIX.astype(float8_e4m3fn)
ONE = np.ones(1, "float32")


def square():
    return nn.Sequential(*(nn.Linear(4, 4, bias_attr=False) for _ in range(2)))


@pytest.fixture(scope="module")
def trainer():
    paddle.disable_static()
    return transpiler.parallelize(square(), None, (MATRIX,))


def loaded(target, path, **keywords):
    transpiler.load_weights(target, path, **keywords)
    return transpiler.state_dict(target, keywords.get("layer"))["0.weight"]


@pytest.mark.parametrize(
    ("metadata", "expected"),
    [(None, MATRIX), ({"format": "np"}, MATRIX), ({"format": "pt"}, MATRIX.T)],
)
def test_the_metadata_gives_the_layout(trainer, tmp_path, metadata, expected):
    save_file(WEIGHTS, tmp_path / "model.safetensors", metadata)
    assert np.array_equal(loaded(trainer, tmp_path), expected)
    for format in ("torch", "paddle"):
        transpiler.save_weights(trainer, tmp_path, format=format)
        assert np.array_equal(loaded(trainer, tmp_path), expected)


def test_a_given_format_overrides_the_metadata_with_a_warning(trainer, tmp_path):
    save_file(WEIGHTS, tmp_path / "model.safetensors", {"format": "pt"})
    with pytest.warns(TranspileWarning, match="format is 'pt', but is read with format='paddle'"):
        assert np.array_equal(loaded(trainer, tmp_path, format="paddle"), MATRIX)


@pytest.mark.parametrize("marks", [("pt", "np"), ("flax", "flax")])
def test_an_unclear_layout_is_refused(trainer, tmp_path, marks):
    names = {key: f"{key}.safetensors" for key in WEIGHTS}
    for key, mark in zip(WEIGHTS, marks):
        save_file({key: MATRIX}, tmp_path / names[key], {"format": mark})
    (tmp_path / weight_files.INDEX).write_text(json.dumps({"weight_map": names}))
    with pytest.raises(CheckpointError, match=f"layout is not clear.*1.weight.*'{marks[1]}'"):
        transpiler.load_weights(trainer, tmp_path)


@pytest.mark.parametrize(
    ("tensors", "keywords"),
    [
        ({"0.weight": FP8, "0.weight_scale": ONE}, {}),
        ({"0.weight": FP8, "0.weight_scale_inv": ONE}, {}),
        ({"0.weight": FP8, "0.scale_weight": ONE}, {}),
        ({"0.weight": FP8, "0.w_descale": ONE}, {}),
        ({"0.weight": FP8, "0.weight_scale": ONE}, {"rename": {"0.weight_scale": None}}),
        ({"0.weight": MATRIX.astype("float16"), "0.weight_scale": ONE}, {}),
        ({"0.weight": MATRIX.astype("int8"), "0.SCB": ONE}, {}),
        ({"0.weight": MATRIX.astype("int8")}, {}),
        ({"0.weight": np.ones((8, 1), "uint8"), "0.weight.absmax": ONE}, {}),
        ({"0.qweight": np.ones((1, 4), "int32"), "0.scales": ONE}, {"strict": False}),
        ({"0.weight_packed": np.ones((4, 1), "int32")}, {"strict": False}),
    ],
)
def test_quantised_weights_are_refused(trainer, tmp_path, tensors, keywords):
    save_file({"1.weight": MATRIX, **tensors}, tmp_path / "model.safetensors")
    with pytest.raises(CheckpointError, match="quantised"):
        transpiler.load_weights(trainer, tmp_path, **keywords)


def test_eight_bit_floats_are_plain_numbers_unless_the_config_says_otherwise(trainer, tmp_path):
    save_file(WEIGHTS | {"0.weight": FP8}, tmp_path / "model.safetensors")
    assert np.array_equal(loaded(trainer, tmp_path), MATRIX)
    (tmp_path / "config.json").write_text('{"quantization_config": {"quant_method": "fp8"}}')
    with pytest.raises(CheckpointError, match=r"config\.json says that it is quantised"):
        transpiler.load_weights(trainer, tmp_path)


def test_a_checkpoints_header_is_read_once(trainer, tmp_path):
    transpiler.save_checkpoint(tmp_path, trainer)
    with mock.patch.object(weight_files, "safe_open", wraps=weight_files.safe_open) as opened:
        transpiler.load_checkpoint(tmp_path, trainer)
    assert opened.call_count == 1


def test_a_main_program_needs_its_layer_for_a_transposed_file(tmp_path):
    save_file(WEIGHTS, tmp_path / "model.safetensors", {"format": "pt"})
    with scripting.fresh_programs() as (main, _):
        model = square()
        loss = model(paddle.static.data("x", [-1, 4])).mean()
        scripting.pipelined(paddle.optimizer.SGD(0.1)).minimize(loss)
        scripting.start()
        names = {key: value.name for key, value in model.state_dict().items()}
        with pytest.raises(CheckpointError, match=r"format is 'pt'.*Give layer="):
            transpiler.load_weights(main, tmp_path, rename=names)
        assert np.array_equal(loaded(main, tmp_path, layer=model), MATRIX.T)
