"""The Llama example on real ranks, with `transformers` as the reference."""

import importlib.util
import re

import numpy as np
import pytest

from tests.support.jobs import ROOT, run_ok

NEEDED = ("torch", "transformers", "huggingface_hub", "tokenizers")


@pytest.mark.slow
@pytest.mark.skipif(not all(map(importlib.util.find_spec, NEEDED)), reason="needs transformers")
def test_smollm2_has_the_loss_that_transformers_finds_and_resumes(tmp_path, monkeypatch):
    import torch
    from tokenizers import Tokenizer
    from transformers import AutoModelForCausalLM

    monkeypatch.syspath_prepend(ROOT / "examples")
    from texts import read_rows

    class Options:
        text, length, held_out, rows = None, 64, 2, 2

    def reference(folder):
        tokenizer = Tokenizer.from_file(str(tmp_path / "tuned" / "tokenizer.json"))
        rows = torch.from_numpy(read_rows(Options, tokenizer)[1])
        model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        return model(rows, labels=rows).loss.item()

    def losses(steps):
        script = [ROOT / "examples" / "finetune_llama.py", "--output", tmp_path / "tuned"]
        sizes = ["--held-out", 2, "--rows", 2, "--micro-batches", 2, "--steps", steps]
        output = run_ok([*script, *sizes], 2, tmp_path, timeout=1500)[0].output
        return [float(each) for each in re.findall(r"held-out loss \w+: (\S+)", output)]

    before, after = losses(1)
    wanted = reference("HuggingFaceTB/SmolLM2-135M-Instruct"), reference(tmp_path / "tuned")
    print(f"ours {before} and {after}; transformers {wanted}")
    np.testing.assert_allclose([before, after], wanted, atol=1e-3, rtol=0)
    resumed, later = losses(2)
    assert resumed == after and abs(after - before) > 1e-2 and later != after
