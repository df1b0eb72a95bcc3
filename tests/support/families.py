"""Small models of PaddleFormers' families, with its default config in all else."""

import dataclasses
import importlib
import sys
import types
from unittest import mock

import numpy as np

VOCABULARY = 64
SIZES = {"vocab_size": VOCABULARY, "hidden_size": 32, "intermediate_size": 48, "head_dim": 8}
SIZES |= {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2}
SIZES |= {"pad_token_id": 0}
# The folder of each, and the stem of its config's class and the name of its model's.
FAMILIES = {
    "llama": ("Llama", "LlamaForCausalLM"),
    "qwen3": ("Qwen3", "Qwen3ForCausalLMDeprecated"),
    "ernie4_5": ("Ernie4_5", "Ernie4_5ForCausalLM"),
    "gemma3_text": ("Gemma3Text", "Gemma3ForCausalLM"),
    "phi3": ("Phi3", "Phi3ForCausalLM"),
}
MIXTURES = {"qwen3_moe": ("Qwen3Moe", "Qwen3MoeForCausalLMDeprecated")}
ON_CPU = {"_attn_implementation": "eager", "fuse_rms_norm": False}  # it has no other kernels


def classes_of(family):
    """It imports the clients of other hubs, and paddlefleet, which these models do not use."""
    for hub in ("aistudio_sdk", "aistudio_sdk.hub", "modelscope", "modelscope.hub"):
        for name in (hub, f"{hub}.file_download"):
            sys.modules.setdefault(name, mock.MagicMock(__spec__=None))
    home = importlib.import_module("paddleformers.transformers").__name__
    provider = sys.modules.setdefault(f"{home}.gpt_provider", types.ModuleType("gpt_provider"))
    provider.GPTModelProvider = dataclasses.dataclass(type("Provider", (), {"transform_rules": {}}))
    sys.modules.setdefault("paddlefleet_ops", mock.Mock(__spec__=None, is_deep_ep_available=bool))
    stem, model = (FAMILIES | MIXTURES)[family]
    return (
        getattr(importlib.import_module(f"{home}.{family}.configuration"), f"{stem}Config"),
        getattr(importlib.import_module(f"{home}.{family}.modeling"), model),
    )


def build(family, **settings):
    config, model = classes_of(family)
    return model(config(**SIZES | settings))


def padded(step, rows=4, sparse=False):
    """Rows are padded at the front, so the mask matters. flashmask takes it `sparse`."""
    rng, length = np.random.default_rng(step), (8, 11, 5)[step % 3]
    ids = rng.integers(1, VOCABULARY, size=(rows, length + 1))
    starts = rng.integers(1, length - 2, (rows, 1))
    is_kept = np.arange(length) >= starts
    batch = {"input_ids": ids[:, :-1] * is_kept, "labels": np.where(is_kept, ids[:, 1:], -100)}
    if not sparse:
        return batch | {"attention_mask": is_kept.astype("int64")}
    hidden_from = np.where(is_kept, length, starts).astype("int32")
    return batch | {"attn_mask_startend_row_indices": hidden_from[:, None, :, None]}


def first(model, batch):
    result = model(**batch)
    while isinstance(result, tuple | list | dict):
        result = result[0]
    return result
