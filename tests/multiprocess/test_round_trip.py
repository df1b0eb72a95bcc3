"""From a folder that `transformers` wrote, through a step, to one that it loads as it is."""

import importlib.util
from pathlib import Path

import numpy as np
import pytest

from tests.support.families import FAMILIES, MIXTURES, SIZES, VOCABULARY
from tests.support.jobs import run_ok

NEEDED = ("torch", "transformers", "paddleformers")
WORKER = Path(__file__).parent / "workers/round_trip.py"


@pytest.mark.slow
@pytest.mark.skipif(not all(map(importlib.util.find_spec, NEEDED)), reason=f"needs {NEEDED}")
@pytest.mark.parametrize("family", FAMILIES | MIXTURES)
def test_a_step_changes_the_logits_as_in_transformers(family, tmp_path):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    settings = SIZES | {"initializer_range": 0.2, "bos_token_id": 1, "eos_token_id": 2}
    if family == "gemma3_text":  # PaddleFormers has one base for the rotary angles of all layers
        settings["rope_local_base_freq"] = settings["rope_theta"] = 1e6
    if family in MIXTURES:
        settings |= {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
    reference = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **settings))
    reference.save_pretrained(tmp_path / "before")
    (tmp_path / "before/tokenizer.json").write_text("{}")
    np.save(tmp_path / "tokens.npy", np.random.default_rng(0).integers(1, VOCABULARY, (4, 9)))
    run_ok([WORKER, family, tmp_path], 4, tmp_path, timeout=600)

    tokens = torch.from_numpy(np.load(tmp_path / "tokens.npy"))
    before = reference(tokens, labels=tokens)
    before.loss.backward()
    torch.optim.SGD(reference.parameters(), 0.5).step()
    wanted = reference(tokens).logits.detach()
    assert (wanted - before.logits).abs().max() > 0.1
    for name in ("after", "own_config"):
        found, keys = AutoModelForCausalLM.from_pretrained(
            tmp_path / name, output_loading_info=True
        )
        assert not any(keys.values()), keys
        gap = (found(tokens).logits - wanted).abs().max().item()
        print(f"{family}, {name}: logits within {gap:.1e}")
        assert gap < 1e-4
    assert (tmp_path / "after/tokenizer.json").read_text() == "{}"
