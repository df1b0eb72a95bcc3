"""The GPT-2 example against plain Paddle and `transformers`. With -s, it prints the differences."""

import contextlib
import importlib
import json
import math
import re

import numpy as np
import paddle
import pytest
from safetensors.numpy import save_file

from tests.support.jobs import ROOT, run_ok
from tests.support.layers import default_dtype

tokenizers = pytest.importorskip("tokenizers")
TINY = {"vocab_size": 256, "n_positions": 16, "n_embd": 16, "n_head": 2, "n_layer": 2}


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    return importlib.import_module("finetune_gpt2")


@pytest.fixture
def tiny_model(example, tmp_path):
    """A folder like a downloaded model's, with random weights and a token for each byte."""
    config, generator = {**example.gpt2.DISTILGPT2, **TINY}, np.random.default_rng(0)
    with new_program():
        weights = {
            f"transformer.{name}": generator.normal(0, 0.3, value.shape).astype("float32")
            for name, value in example.gpt2.GPT2(config).state_dict().items()
        }
    (tmp_path / "config.json").write_text(json.dumps(config))
    save_file(weights, tmp_path / "model.safetensors")
    tokenizer = tokenizers.ByteLevelBPETokenizer()
    tokenizer.train_from_iterator([""], vocab_size=256, show_progress=False)
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    return tmp_path


@contextlib.contextmanager
def new_program():
    with (
        paddle.pir_utils.IrGuard(),
        paddle.static.program_guard(paddle.static.Program(), paddle.static.Program()),
        paddle.static.scope_guard(paddle.static.Scope()),
    ):
        yield


def plain_executor(model, weights):
    executor = paddle.static.Executor()
    executor.run(paddle.static.default_startup_program())
    assert weights.keys() == model.state_dict().keys()
    for name, value in model.state_dict().items():
        tensor = paddle.static.global_scope().find_var(value.name).get_tensor()
        tensor.set(weights[name], paddle.CPUPlace())
    return executor


def compare_with_one_process(example, arguments, logs, tolerance=1e-4):
    output = run_ok([example.__file__, *arguments], 2, logs, timeout=1800)[0].output
    options = example.parser().parse_args(arguments)
    folder = example.gpt2.find_model(options.model)
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    training, held_out = example.read_rows(options, tokenizer)
    # In float32, plain Paddle's losses on 50,257 words are further from these than ours are.
    with new_program(), default_dtype("float64"):
        model, _, loss = example.gpt2.language_model(
            example.gpt2.read_config(folder), options.length
        )
        example.new_optimizer(options).minimize(loss)
        weights = example.gpt2.read_weights(folder)
        executor = plain_executor(model, {k: x.astype("float64") for k, x in weights.items()})
        # A step's loss is from before its update, so a last one gives the held-out loss.
        feeds = [*example.training_feeds(training, options), example.as_feed(held_out)]
        *plain, last = (float(executor.run(feed=feed, fetch_list=[loss])[0]) for feed in feeds)
    losses = [float(loss) for loss in re.findall(r"step +\d+  loss (\S+)", output)]
    before, after = map(float, re.findall(r"perplexity \w+: (\S+)", output))
    print(f"{output}\nplain Paddle's perplexity after: {math.exp(last):.2f}")
    print(f"largest difference in loss: {np.abs(np.subtract(losses, plain)).max():.1e}")
    assert losses == pytest.approx(plain, abs=tolerance)
    assert before > after == pytest.approx(math.exp(last), rel=1e-3)
    assert f"sample: {options.prompt}" in output


@pytest.mark.parametrize("cut", [[], pytest.param(["--cut", "1"], marks=pytest.mark.slow)])
def test_a_tiny_model_trains_as_in_one_process(example, tiny_model, cut):
    arguments = "--length 16 --rows 5 --steps 4 --rate 1e-2 --sample 3 --model".split()
    compare_with_one_process(example, [*arguments, str(tiny_model), *cut], tiny_model / "logs")


@pytest.mark.slow
def test_distilgpt2_trains_as_in_one_process(example, tmp_path):
    pytest.importorskip("huggingface_hub")
    compare_with_one_process(example, [], tmp_path, tolerance=2e-4)


@pytest.mark.slow
def test_the_logits_are_those_of_transformers(example):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    options = example.parser().parse_args([])
    folder = example.gpt2.find_model(options.model)
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    feed = example.as_feed(example.read_rows(options, tokenizer)[1][:2])
    with new_program():
        model, logits, _ = example.gpt2.language_model(
            example.gpt2.read_config(folder), options.length
        )
        executor = plain_executor(model, example.gpt2.read_weights(folder))
        (ours,) = executor.run(feed=feed, fetch_list=[logits])
    with torch.no_grad():
        reference = transformers.GPT2LMHeadModel.from_pretrained(folder).eval()
        theirs = reference(torch.tensor(feed["tokens"])).logits.numpy()
    print(f"largest difference {np.abs(ours - theirs).max():.1e}, of {np.abs(theirs).max():.0f}")
    np.testing.assert_allclose(ours, theirs, atol=2e-3)


def test_unusable_text_is_refused(example, tiny_model):
    tokenizer = tokenizers.Tokenizer.from_file(str(tiny_model / "tokenizer.json"))
    options = example.parser().parse_args(["--text", str(tiny_model / "text")])
    for content, message in [(b"", "0 tokens"), (b"caf\xe9 ", "--encoding"), (b"a\0", "NUL")]:
        options.text.write_bytes(content)
        with pytest.raises(ValueError, match=message):
            example.read_rows(options, tokenizer)
