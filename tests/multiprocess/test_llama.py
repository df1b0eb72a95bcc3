"""The Llama example on real ranks."""

import importlib.util
import json
import re

import numpy as np
import paddle
import pytest
from safetensors.numpy import load_file, save_file
from tokenizers import Tokenizer, models, pre_tokenizers

from examples import chats
from examples.llama import Config, Llama
from tests.support.jobs import ROOT, run_ok

SCRIPT, SMOL = ROOT / "examples/finetune_llama.py", "HuggingFaceTB/SmolLM2-135M-Instruct"
WORDS = ["?", "user", "assistant", "end", *"abcdefgh"]
TEMPLATE = (
    "{% for m in messages %}{{ m.role }} {{ m.content }} end {% endfor %}"
    "{% if add_generation_prompt %}assistant {% endif %}"
)


def chat(*texts):
    return [{"role": WORDS[1 + turn % 2], "content": text} for turn, text in enumerate(texts)]


def held_out_losses(folder, *arguments):
    command = [SCRIPT, "--output", folder / "tuned", "--held-out", 3, "--rows", 2, *arguments]
    output = run_ok([*command, "--micro-batches", 2], 2, folder, timeout=1500)[0].output
    assert "tokens/s" in output and list((folder / "tuned/curves").glob("events.out.*"))
    return [float(each) for each in re.findall(r"held-out loss \w+: (\S+)", output)]


@pytest.fixture
def tiny(tmp_path):
    """A model's folder, and its way to write chats."""
    paddle.disable_static()
    (folder := tmp_path / "tiny").mkdir()
    config = {"vocab_size": len(WORDS), "hidden_size": 16, "intermediate_size": 16}
    config |= {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2}
    (folder / "config.json").write_text(json.dumps(config))
    settings = {"chat_template": TEMPLATE, "eos_token": "end"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    tokenizer = Tokenizer(models.WordLevel({word: n for n, word in enumerate(WORDS)}, "?"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(str(folder / "tokenizer.json"))
    paddle.seed(0)
    weights = {
        key: turned(key, x.numpy()) for key, x in Llama(Config(**config)).state_dict().items()
    }
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return folder, chats.ChatFormat(folder, tokenizer)


def turned(key, array):
    return np.ascontiguousarray(array if "embed" in key else array.T)


def test_only_answers_are_learnt(tiny):
    rows = chats.chat_rows({1: chat("a", "b c", "d", "e"), 2: chat("a", "h")}, tiny[1], 99)
    labels = chats.padded(rows)["labels"]
    shown = ["".join(WORDS[each][0] if each >= 0 else "-" for each in row) for row in labels]
    assert shown == ["---bce----ee", "---he-------"]
    assert not chats.chat_rows({1: chat("a b c d", "e")}, tiny[1], 5)


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("{'messages': []}", "is not JSON"),
        ("[1]", 'must have "messages"'),
        (json.dumps({"messages": chat("a")}), "with an answer"),
        (json.dumps({"messages": chat("a", None)}), "Each has a text"),
    ],
)
def test_a_bad_chat_is_named(line, words, tmp_path):
    (file := tmp_path / "my.jsonl").write_text(f"{json.dumps({'messages': chat(*'ab')})}\n\n{line}")
    with pytest.raises(ValueError, match=f"my.jsonl:3 .*{words}"):
        chats.read_chats(file, "utf-8-sig")


def test_the_merged_folder_has_the_loss_that_the_adapters_reached(tiny, tmp_path):
    folder, chat_format = tiny
    given = {n: chat(" ".join("abcdefgh"[: n % 5 + 1]), "h g f"[: n % 3 * 2 + 1]) for n in range(9)}
    lines = (json.dumps({"messages": each}) + "\r\n" for each in given.values())
    (tmp_path / "my.jsonl").write_text("".join(lines), "utf-8-sig")

    def plain_loss(folder):
        model = Llama(Config.read(folder))
        files = (load_file(file) for file in folder.glob("*.safetensors"))
        weights = {key: turned(key, x) for each in files for key, x in each.items()}
        assert model.set_state_dict(weights) == ([], [])
        batch = chats.padded(chats.chat_rows(given, chat_format, 99)[-3:])
        return float(model(**{key: paddle.to_tensor(x) for key, x in batch.items()}))

    options = ["--model", folder, "--chats", tmp_path / "my.jsonl", "--lora", 2, "--rate", 0.02]
    before, after = held_out_losses(tmp_path, *options, "--steps", 3)
    wanted = plain_loss(folder), plain_loss(tmp_path / "tuned")
    np.testing.assert_allclose([before, after], wanted, atol=1e-4)
    resumed, later = held_out_losses(tmp_path, *options, "--steps", 4)
    assert resumed == after < before - 0.1 and later != after


@pytest.mark.slow
@pytest.mark.skipif(
    not all(map(importlib.util.find_spec, ("torch", "transformers"))), reason="needs transformers"
)
def test_smollm2_has_the_loss_that_transformers_finds(tmp_path):
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    def reference(folder):
        model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        tokens_of = AutoTokenizer.from_pretrained(folder).apply_chat_template
        losses, counts = [], []
        for messages in list(chats.questions_on_python().values())[-3:]:
            asked = tokens_of(messages[:1], add_generation_prompt=True)["input_ids"]
            row = tokens_of(messages, return_tensors="pt")["input_ids"][:, :129]
            labels = torch.where(torch.arange(row.shape[1]) < len(asked), -100, row)
            losses.append(model(row, labels=labels).loss.item())
            counts.append(row.shape[1] - len(asked))
        return np.average(losses, weights=counts)

    found = held_out_losses(tmp_path, "--steps", 1)
    wanted = reference(SMOL), reference(tmp_path / "tuned")
    print(f"ours {found}; transformers {wanted}")
    np.testing.assert_allclose(found, wanted, atol=1e-3, rtol=0)
    assert abs(found[1] - found[0]) > 1e-2
