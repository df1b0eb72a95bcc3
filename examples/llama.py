"""Llama as ordinary eager Layers, with Hugging Face's keys. It knows nothing of ranks."""

import json
from dataclasses import dataclass, fields

import paddle
import paddle.nn.functional as F
from paddle import nn

# Settings of config.json that change the model, and the only values that this one has.
_FIXED = {"model_type": "llama", "hidden_act": "silu", "rope_scaling": None}
_FIXED |= {"attention_bias": False, "mlp_bias": False}


@dataclass
class Config:
    """Llama 2 7B by default."""

    vocab_size: int = 32000
    hidden_size: int = 4096
    intermediate_size: int = 11008
    num_hidden_layers: int = 32
    num_attention_heads: int = 32
    num_key_value_heads: int | None = None
    head_dim: int | None = None
    rms_norm_eps: float = 1e-5
    rope_theta: float = 10000.0
    tie_word_embeddings: bool = False

    @classmethod
    def read(cls, folder):
        given = json.loads((folder / "config.json").read_bytes())
        given |= given.get("rope_parameters") or {}
        for name, value in {**_FIXED, "rope_type": "default"}.items():
            if given.get(name, value) != value:
                raise ValueError(f"{folder} has {name}={given[name]!r}, and this needs {value!r}.")
        return cls(**{each.name: given[each.name] for each in fields(cls) if each.name in given})


def linear(inputs, outputs):
    return nn.Linear(inputs, outputs, bias_attr=False)


class RMSNorm(nn.Layer):
    def __init__(self, config):
        super().__init__()
        ones, self.epsilon = nn.initializer.Constant(1.0), config.rms_norm_eps
        self.weight = self.create_parameter([config.hidden_size], default_initializer=ones)

    def forward(self, x):
        return x * paddle.rsqrt(x.square().mean(-1, keepdim=True) + self.epsilon) * self.weight


class Attention(nn.Layer):
    def __init__(self, config):
        super().__init__()
        width, self.heads = config.hidden_size, config.num_attention_heads
        self.key_heads = config.num_key_value_heads or self.heads
        self.size = config.head_dim or width // self.heads
        self.q_proj = linear(width, self.heads * self.size)
        self.k_proj = linear(width, self.key_heads * self.size)
        self.v_proj = linear(width, self.key_heads * self.size)
        self.o_proj = linear(self.heads * self.size, width)

    def forward(self, x, angles):
        def heads(z, count):
            return z.reshape([0, 0, count, self.size])

        def rotated(z):
            first, second = z.split(2, -1)
            return z * angles[0] + paddle.concat([-second, first], -1) * angles[1]

        q = rotated(heads(self.q_proj(x), self.heads))
        k = rotated(heads(self.k_proj(x), self.key_heads))
        v = heads(self.v_proj(x), self.key_heads)
        return self.o_proj(F.scaled_dot_product_attention(q, k, v, is_causal=True).flatten(2))


class MLP(nn.Layer):
    def __init__(self, config):
        super().__init__()
        width, inner = config.hidden_size, config.intermediate_size
        self.gate_proj, self.up_proj = linear(width, inner), linear(width, inner)
        self.down_proj = linear(inner, width)

    def forward(self, x):
        return self.down_proj(F.silu(self.gate_proj(x)) * self.up_proj(x))


class DecoderLayer(nn.Layer):
    def __init__(self, config):
        super().__init__()
        self.input_layernorm, self.self_attn = RMSNorm(config), Attention(config)
        self.post_attention_layernorm, self.mlp = RMSNorm(config), MLP(config)

    def forward(self, x, angles):
        x = x + self.self_attn(self.input_layernorm(x), angles)
        return x + self.mlp(self.post_attention_layernorm(x))


class Decoder(nn.Layer):
    def __init__(self, config):
        super().__init__()
        self.embed_tokens = nn.Embedding(config.vocab_size, config.hidden_size)
        self.layers = nn.LayerList(DecoderLayer(config) for _ in range(config.num_hidden_layers))
        self.norm, self.theta = RMSNorm(config), config.rope_theta

    def forward(self, input_ids):
        length, size = input_ids.shape[1], self.layers[0].self_attn.size
        rates = self.theta ** (paddle.arange(0, size, 2).astype("float32") / -size)
        turns = (paddle.arange(length).astype("float32").unsqueeze(1) * rates).tile([1, 2])
        angles = turns.cos().unsqueeze(1), turns.sin().unsqueeze(1)
        x = self.embed_tokens(input_ids)
        for layer in self.layers:
            x = layer(x, angles)
        return self.norm(x)


class Llama(nn.Layer):
    """Returns the logits, or with `labels` the loss.

    Labels are the following tokens, or -100 where nothing is to be learnt. Rows are padded at the
    end, which no earlier token sees.
    """

    def __init__(self, config):
        super().__init__()
        self.model, tied = Decoder(config), config.tie_word_embeddings
        self.lm_head = None if tied else linear(config.hidden_size, config.vocab_size)

    def forward(self, input_ids, labels=None):
        x = self.model(input_ids)
        if self.lm_head is None:
            logits = paddle.matmul(x, self.model.embed_tokens.weight, transpose_y=True)
        else:
            logits = self.lm_head(x)
        if labels is None:
            return logits
        # Paddle's own mean would count the labels of -100 too.
        losses = F.cross_entropy(logits, labels, reduction="none")
        return losses.sum() / (labels != -100).astype(losses.dtype).sum()

    @paddle.no_grad()
    def generate(self, prompt, count, end=None):
        """The likeliest tokens to follow a list of them."""
        tokens = list(prompt)
        for _ in range(count):
            if (token := int(self(paddle.to_tensor([tokens]))[0, -1].argmax())) == end:
                break
            tokens.append(token)
        return tokens[len(prompt) :]
