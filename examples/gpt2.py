"""GPT-2 in Paddle, with the parameter names of Hugging Face's checkpoints. It has no dropout."""

import bisect
import contextlib
import json
from pathlib import Path

import paddle
from paddle import nn
from safetensors.numpy import load_file

DISTILGPT2 = {
    "vocab_size": 50257,
    "n_positions": 1024,
    "n_embd": 768,
    "n_head": 12,
    "n_layer": 6,
    "layer_norm_epsilon": 1e-5,
}
FILES = ("config.json", "model.safetensors", "tokenizer.json")
# Settings in config.json that this file implements in only one way.
_FIXED = {
    "model_type": "gpt2",
    "activation_function": "gelu_new",
    "scale_attn_weights": True,
    "scale_attn_by_inverse_layer_idx": False,
    "tie_word_embeddings": True,
}


class Attention(nn.Layer):
    def __init__(self, width, heads):
        super().__init__()
        self.c_attn, self.c_proj = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.heads = heads

    def forward(self, hidden):
        _, length, width = hidden.shape
        size = width // self.heads
        query, key, value = (
            part.reshape([0, length, self.heads, size]).transpose([0, 2, 1, 3])
            for part in self.c_attn(hidden).split(3, axis=-1)
        )
        future = paddle.triu(paddle.full([length, length], -1e9), diagonal=1)
        scores = paddle.matmul(query * size**-0.5, key, transpose_y=True) + future
        mixed = paddle.matmul(nn.functional.softmax(scores), value)
        return self.c_proj(mixed.transpose([0, 2, 1, 3]).reshape([0, length, width]))


class MLP(nn.Layer):
    def __init__(self, width, inner):
        super().__init__()
        self.c_fc, self.c_proj = nn.Linear(width, inner), nn.Linear(inner, width)

    def forward(self, hidden):
        return self.c_proj(nn.functional.gelu(self.c_fc(hidden), approximate=True))


class Block(nn.Layer):
    def __init__(self, config):
        super().__init__()
        width, epsilon = config["n_embd"], config["layer_norm_epsilon"]
        self.ln_1, self.ln_2 = nn.LayerNorm(width, epsilon), nn.LayerNorm(width, epsilon)
        self.attn = Attention(width, config["n_head"])
        self.mlp = MLP(width, config.get("n_inner") or 4 * width)

    def forward(self, hidden):
        hidden = hidden + self.attn(self.ln_1(hidden))
        return hidden + self.mlp(self.ln_2(hidden))


class GPT2(nn.Layer):
    """Maps tokens [rows, length] to logits. The output layer is the token embedding, transposed.

    Each of `cuts` starts a new stage after that many blocks. With none, no stage is marked.
    """

    def __init__(self, config=DISTILGPT2, cuts=()):
        super().__init__()
        if not all(0 <= cut <= config["n_layer"] for cut in cuts):
            raise ValueError(f"A cut must come after 0 to {config['n_layer']} blocks.")
        self.cuts = sorted(cuts)
        self.wte = nn.Embedding(config["vocab_size"], config["n_embd"])
        self.wpe = nn.Embedding(config["n_positions"], config["n_embd"])
        self.h = nn.LayerList(Block(config) for _ in range(config["n_layer"]))
        self.ln_f = nn.LayerNorm(config["n_embd"], config["layer_norm_epsilon"])

    def forward(self, tokens):
        with self._stage(0):
            hidden = self.wte(tokens) + self.wpe(paddle.arange(tokens.shape[1]))
        for index, block in enumerate(self.h):
            with self._stage(bisect.bisect_right(self.cuts, index)):
                hidden = block(hidden)
        with self._stage(len(self.cuts)):
            return paddle.matmul(self.ln_f(hidden), self.wte.weight, transpose_y=True)

    def _stage(self, number):
        if not self.cuts:
            return contextlib.nullcontext()
        return paddle.static.device_guard(f"gpu:{number}")


def language_model(config, length, cuts=()):
    """Adds a model to the current program, with the feeds `tokens` and `following`.

    Returns the Layer, its logits and its loss.
    """
    model = GPT2(config, cuts)
    logits = model(paddle.static.data("tokens", [-1, length], "int64"))
    following = paddle.static.data("following", [-1, length, 1], "int64")
    return model, logits, nn.functional.cross_entropy(logits, following)


def find_model(name):
    """A folder with `FILES`: `name` itself, or the download of that Hugging Face model."""
    if Path(name).is_dir():
        folder = Path(name)
    else:
        from huggingface_hub import snapshot_download

        folder = Path(snapshot_download(name, allow_patterns=list(FILES)))
    if missing := [file for file in FILES if not (folder / file).is_file()]:
        raise ValueError(f"{name} lacks {', '.join(missing)}.")
    return folder


def read_config(folder):
    config = json.loads((folder / "config.json").read_text(encoding="utf-8"))
    for name, value in _FIXED.items():
        if config.get(name, value) != value:
            raise ValueError(f"{name} is {config[name]!r}, but this model implements {value!r}.")
    return config


def read_weights(folder):
    """By the keys of `GPT2.state_dict`, without stored masks or a copy of the tied embedding."""
    return {
        name.removeprefix("transformer."): array.astype("float32", copy=False)
        for name, array in load_file(folder / "model.safetensors").items()
        if not name.endswith((".attn.bias", ".attn.masked_bias", "lm_head.weight"))
    }
