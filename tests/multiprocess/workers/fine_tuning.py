"""FOLDER STAGES TENSOR_RANKS: metrics, fused tensors, adapters and 16-bit Layers."""

import json
import sys
import types
from pathlib import Path

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest
from paddle import nn
from safetensors.numpy import load_file, save_file

import transpiler
from examples.lora import WithAdapters
from tests.support import layers
from tests.support.simulated_device.following import momentum
from transpiler.bindings.arrays import widened

FOLDER, WORLD = Path(sys.argv[1]), transpiler.world()
LAYOUT = {"pipeline_degree": int(sys.argv[2]), "tensor_degree": int(sys.argv[3])}


def started(model, optimizer, example, **options):
    trainer = transpiler.parallelize(
        model, optimizer, example, accumulate_steps=2, **LAYOUT, **options
    )
    replica, _, replicas = transpiler.layout(trainer)
    return trainer, lambda batch: trainer.step(layers.share_of(batch, replica, replicas))


def files_in(folder):
    return {k: x for file in folder.glob("*.safetensors") for k, x in load_file(file).items()}


def metrics_are_of_all_rows():
    """The replicas have different numbers of rows, and of labels that count."""

    def loss(model, batch):
        logits, labels = model(batch["tokens"])["logits"], batch["labels"]
        value, counts = F.cross_entropy(logits, labels), (labels >= 0).astype("float32")
        right = (logits.argmax(-1) == labels).astype("float32").sum() / counts.sum()
        figures = {"accuracy": right, "tokens": counts.sum(), "perplexity": value.exp()}
        return value, {**figures, "largest": logits.max(), "mean": logits.mean(), "fixed": 3}

    def batch(step):
        found = layers.tokens(step, 7, 6)
        found["labels"][:3, 1:] = -100
        return found

    plain, optimizer = layers.built(layers.LanguageModel)
    trainer, step = started(*layers.built(layers.LanguageModel), batch(0), loss=loss)
    for number in range(2):
        value, wanted = layers.eager_loss(plain, batch(number), loss)
        wanted = {name: float(each) for name, each in {"loss": value, **wanted}.items()}
        assert trainer.evaluate(batch(number), metrics=True) == pytest.approx(wanted, 1e-4)
        assert trainer.evaluate(batch(number)) == pytest.approx(wanted["loss"], 1e-4)
        step(batch(number))
        report = transpiler.last_step(trainer)
        assert {"loss": report.loss, **report.metrics} == pytest.approx(wanted, 1e-4)
        layers.eager_step(plain, optimizer, batch(number))
    assert len(tuple(report)) == 5


def flops_are_those_of_the_products():
    trainer, step = started(*layers.built(layers.Net), layers.vectors(0))
    step(layers.vectors(0, rows=7))
    report = transpiler.last_step(trainer)
    assert report.flops == 2 * 7 * (2 * 16 + 3 * 16 + 3 * 4)  # the input needs no gradient
    assert 0 < report.utilization < 1 and report.seconds > 0
    assert WORLD.reduce_mean(report.seconds) == pytest.approx(report.seconds)


class Fused(nn.Layer):
    """Four query heads of size 2 share two keys, and lie with those. It describes that."""

    def __init__(self):
        super().__init__()
        self.config = types.SimpleNamespace(to_json_string=lambda: '{"model_type": "own"}')
        self.qkv, self.out = nn.Linear(4, 16), nn.Linear(8, 4, bias_attr=False)
        self.both, self.down = nn.Linear(4, 12, bias_attr=False), nn.Linear(6, 1, bias_attr=False)

    @classmethod
    def _gen_aoa_config(cls, config):
        heads = "fused_qkv, num_heads=4, num_key_value_groups=2"
        statements = [
            f"q.weight^T, k.weight^T, v.weight^T -> qkv.weight, {heads}",
            f"q.bias, k.bias, v.bias -> qkv.bias, {heads}, axis=0",
            "gate.weight^T, up.weight^T -> both.weight, fused_ffn",
            "o.weight^T -> out.weight",
        ]
        return {"aoa_statements": statements}

    def forward(self, x, y=None):
        q, k, v = self.qkv(x).reshape([-1, 2, 4, 2]).split([2, 1, 1], 2)
        out = self.down(F.swiglu(self.both(self.out((q * k + v).flatten(1)))))
        return out if y is None else F.mse_loss(out, y)


def result_from_apart(w, x):
    """What `Fused` computes, from a folder's tensors."""
    q, k, v = (x @ w[f"{name}.weight"].T + w[f"{name}.bias"] for name in "qkv")
    k, v = (np.repeat(each.reshape(-1, 2, 2), 2, 1).reshape(-1, 8) for each in (k, v))
    h = (q * k + v) @ w["o.weight"].T
    gate = h @ w["gate.weight"].T
    return (gate / (1 + np.exp(-gate)) * (h @ w["up.weight"].T)) @ w["down.weight"].T


def fused_tensors_go_there_and_back():
    sizes = {"q": (8, 4), "k": (4, 4), "v": (4, 4), "o": (4, 8), "gate": (6, 4), "up": (6, 4)}
    shapes = {f"{name}.weight": shape for name, shape in {**sizes, "down": (1, 6)}.items()}
    shapes |= {f"{name}.bias": sizes[name][:1] for name in "qkv"}
    rng, source, target = np.random.default_rng(0), FOLDER / "source", FOLDER / "target"
    weights = {key: rng.normal(0, 0.5, shape).astype("float32") for key, shape in shapes.items()}
    if WORLD.is_primary:
        source.mkdir()
        save_file(weights, source / "model.safetensors", {"format": "pt"})
        (source / "config.json").write_text('{"model_type": "theirs", "dtype": "bfloat16"}')
        (source / "tokenizer.json").write_text("words")
        (source / "private.json").write_text("not to be passed on")
    WORLD.barrier()
    x, y = layers.vectors(0)
    trainer, step = started(*layers.built(Fused, momentum), (x, y))
    transpiler.save_weights(trainer, FOLDER / "own", format="torch")
    assert json.loads((FOLDER / "own/config.json").read_text()) == {"model_type": "own"}

    assert tuple(transpiler.load_weights(trainer, source)) == ([], [])
    np.testing.assert_allclose(trainer.predict((x,)), result_from_apart(weights, x), 1e-4, 1e-5)
    for _ in range(2):
        step((x, y))
        transpiler.save_weights(trainer, target, format="torch")
    saved = files_in(target)
    assert saved.keys() == weights.keys() and not np.allclose(saved["k.bias"], weights["k.bias"])
    np.testing.assert_allclose(trainer.predict((x,)), result_from_apart(saved, x), 1e-4, 1e-5)
    assert json.loads((target / "config.json").read_text()) == {
        "model_type": "theirs",
        "dtype": "float32",
    }
    assert (target / "tokenizer.json").read_text() == "words"
    assert not (target / "private.json").exists()
    with pytest.raises(transpiler.TranspileError, match="its model_type is 'own', not 'theirs'"):
        transpiler.save_weights(trainer, FOLDER / "own", format="torch")


def an_adapter_saves_alone_loads_and_merges():
    def built():
        paddle.seed(7)
        model = WithAdapters(layers.Net(), 2)
        trained = [each for each in model.parameters() if not each.stop_gradient]
        return model, paddle.optimizer.SGD(0.2, parameters=trained)

    (x, y), (plain, optimizer) = layers.vectors(0), built()
    trainer, step = started(*built(), (x, y))
    transpiler.save_weights(trainer, FOLDER / "whole")
    for _ in range(2):
        step((x, y))
        layers.eager_step(plain, optimizer, (x, y))
        transpiler.save_weights(trainer, FOLDER / "adapter", trainable_only=True)
    assert files_in(FOLDER / "adapter").keys() == {k for k in plain.state_dict() if "adapters" in k}
    with pytest.raises(transpiler.TranspileError, match="which an adapter leaves out"):
        transpiler.save_weights(trainer, FOLDER / "whole", trainable_only=True)

    model, optimizer = built()
    trainer, _ = started(model, optimizer, (x, y))
    assert tuple(transpiler.load_weights(trainer, FOLDER / "adapter")) == ([], [])
    with trainer.gathered():
        model.merge()
    transpiler.save_weights(trainer, FOLDER / "merged", layer=model.model)
    merged = layers.Net()
    assert merged.set_state_dict(files_in(FOLDER / "merged")) == ([], [])
    x = paddle.to_tensor(x)
    np.testing.assert_allclose(merged(x), plain(x), 1e-4, 1e-5)


def a_layer_in_bfloat16_has_float32_masters():
    """Each step is far less than 16 bits of a weight could show."""

    def slow(model):
        return paddle.optimizer.SGD(1e-3, parameters=model.parameters())

    model, _ = layers.built(layers.Net)
    model.to(dtype="bfloat16")
    plain, optimizer = layers.built(layers.Net, slow)
    start = {key: widened(array) for key, array in layers.weights_of(model).items()}
    plain.set_state_dict(start)
    trainer, step = started(model, own := slow(model), layers.vectors(0))
    for number in range(3):
        step(layers.vectors(number))
        layers.eager_step(plain, optimizer, layers.vectors(number))
    with trainer.gathered():
        for key, parameter in model.named_parameters():
            assert parameter.dtype == paddle.bfloat16
            moved = plain.state_dict()[key].numpy() - start[key]
            found = own._master_weights[parameter.name].numpy() - start[key]
            assert np.linalg.norm(found - moved) < 0.05 * np.linalg.norm(moved), key


def a_later_model_may_start_from_different_seeds():
    paddle.seed(WORLD.rank)
    model = layers.Net()
    with paddle.no_grad():
        model.a.weight.set_value(paddle.randn([4, 4]))
        model.b.weight.normal_()
    trainer, _ = started(model, layers.sgd(model), layers.vectors(0))
    loss = trainer.evaluate(layers.vectors(0))
    assert WORLD.reduce_mean(loss) == pytest.approx(loss)


metrics_are_of_all_rows()
flops_are_those_of_the_products()
fused_tensors_go_there_and_back()
an_adapter_saves_alone_loads_and_merges()
a_layer_in_bfloat16_has_float32_masters()
a_later_model_may_start_from_different_seeds()
