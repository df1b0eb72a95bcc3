"""Models from libraries, as they are, against eager training. Arguments: NAME or NAME:split."""

import sys
import time
import traceback
import warnings
from functools import partial
from unittest import mock

import numpy as np
import paddle
import paddle.nn.functional as F
from paddle import nn

import transpiler
from tests.support import layers

VOCABULARY = 64


def paddleformers(family, **settings):
    # It imports the clients of model hubs that nothing here uses.
    for hub in ("aistudio_sdk", "aistudio_sdk.hub", "aistudio_sdk.file_download", "modelscope"):
        sys.modules.setdefault(hub, mock.MagicMock())
    from paddleformers import transformers

    config = getattr(transformers, f"{family}Config")(
        vocab_size=VOCABULARY,
        hidden_size=32,
        intermediate_size=48,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        pad_token_id=0,
        **settings,
    )
    config._attn_implementation, config.fuse_rms_norm = "eager", False  # the CPU has no others
    return getattr(transformers, f"{family.removesuffix('Text')}ForCausalLM")(config)


def text(step):
    rng, rows, length = np.random.default_rng(step), (4, 4, 3)[step], (8, 11, 5)[step]
    ids = rng.integers(1, VOCABULARY, size=(rows, length + 1))
    is_kept = np.arange(length) < rng.integers(2, length + 1, (rows, 1))
    labels = np.where(is_kept, ids[:, 1:], -100)
    return {
        "input_ids": ids[:, :-1].copy(),
        "attention_mask": is_kept.astype("int64"),
        "labels": labels,
    }


class Translator(nn.Layer):
    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(16, 16), nn.Linear(16, 16)
        self.transformer = nn.Transformer(16, 2, 2, 2, 32, dropout=0.0)

    def forward(self, tokens, labels):
        x = self.table(tokens)
        mask = self.transformer.generate_square_subsequent_mask(tokens.shape[1])
        return F.cross_entropy(self.head(self.transformer(x, x, tgt_mask=mask)), labels)


class Tagger(nn.Layer):
    def __init__(self):
        super().__init__()
        self.table, self.lstm = nn.Embedding(16, 8), nn.LSTM(8, 8, 2, "bidirect")
        self.gru, self.head = nn.GRU(16, 8), nn.Linear(8, 16)

    def forward(self, tokens, labels):
        return F.cross_entropy(self.head(self.gru(self.lstm(self.table(tokens))[0])[0]), labels)


def vision(name, **settings):
    """Dropout would draw other masks, and batch norm would see micro-batches."""
    model = getattr(paddle.vision.models, name)(num_classes=4, **settings)
    for layer in model.sublayers():
        if isinstance(layer, nn.Dropout) or "BatchNorm" in type(layer).__name__:
            layer.eval()
    return model


def images(step, side=32, channels=3):
    rng, rows = np.random.default_rng(step), (4, 3)[step]
    return rng.normal(size=(rows, channels, side, side)).astype("float32"), rng.integers(
        4, size=rows
    )


def gentle(model):
    return paddle.optimizer.SGD(0.01, model.parameters(), grad_clip=nn.ClipGradByGlobalNorm(1.0))


def classify(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1])


def language(family, **settings):
    make = partial(paddleformers, family, **settings)
    return {"make": make, "batch": text, "loss": lambda model, batch: model(**batch)[0]}


def picture(make, **sizes):
    batch = partial(images, **sizes)
    return {"make": make, "batch": batch, "optimizer": gentle, "loss": classify, "steps": 2}


CASES = {
    "transformer": {"make": Translator, "batch": layers.tokens},
    "lstm": {"make": Tagger, "batch": layers.tokens},
    "lenet": picture(partial(paddle.vision.models.LeNet, 4), side=28, channels=1),
    "resnet": picture(partial(vision, "resnet18")),
    "mobilenet_v2": picture(partial(vision, "mobilenet_v2", scale=0.25)),
    "mobilenet_v3": picture(partial(vision, "mobilenet_v3_small", scale=0.5)),
    "shufflenet": picture(partial(vision, "shufflenet_v2_x0_25")),
    "squeezenet": picture(partial(vision, "squeezenet1_1"), side=48),
    "llama": language("Llama", tie_word_embeddings=True),
    "ernie4_5": language("Ernie4_5", head_dim=8),
    "phi3": language("Phi3"),
    "gemma3": language("Gemma3Text", head_dim=8),
}


def check_split(name):
    options = {"tensor_degree": 2, "pipeline_degree": 1, "tolerance": 1e-3}
    trainer, model = layers.assert_trains_as_eager(**CASES[name], **options)
    held = transpiler.layout(trainer).parameters
    matrices = [(key, p.shape) for key, p in model.named_parameters() if p.ndim == 2]
    assert [key for key, shape in matrices if 2 * np.prod(held[key]) != np.prod(shape)] == []


if __name__ == "__main__":
    failed = []
    for name in sys.argv[1:]:
        start = time.process_time()
        try:
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always", transpiler.TranspileWarning)
                if name in CASES:
                    layers.assert_trains_as_eager(**CASES[name], tolerance=1e-3)
                else:
                    check_split(name.removesuffix(":split"))
        except Exception:
            traceback.print_exc()
            failed.append(name)
        said = [str(w.message) for w in caught if w.category is transpiler.TranspileWarning]
        print(
            "CASE",
            name,
            name not in failed,
            f"{time.process_time() - start:.0f} s",
            said,
            flush=True,
        )
    sys.exit(f"failed: {failed}" if failed else 0)
