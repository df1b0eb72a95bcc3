"""Sets the `h100` model beside measurements: python -m tools.hardware_benchmark. It needs no GPU.

tools/data/h100.json has the measurements and their method. The rates were read off the rows that
are marked "fitted", and off the smallest and the largest of its "rowwise" ones.
"""

import json
from pathlib import Path
from unittest import mock

import paddle
from paddle import nn
from paddle.nn import functional as F
from paddle.static import data, device_guard

from passes.mesh import Mesh
from passes.planner.choose import Planner
from passes.planner.forecast import forecast
from passes.settings import Settings
from transpiler.compat import patches
from transpiler.frontend.program import import_program

MEASURED = json.loads(Path(__file__).with_name("data").joinpath("h100.json").read_text())
FITTED_HEAD = {"width": 4096, "vocabulary": 32000}
HEAD_WIDTH = 128
O2 = {"amp": True, "amp_configs": {"use_pure_bf16": True, "use_pure_fp16": True}}


def planner_of(build, rows, **options):
    """`build` gives the loss of a model with three marked stages."""
    patches.install()
    paddle.enable_static()
    main, startup = paddle.static.Program(), paddle.static.Program()
    settings = Settings.from_keywords({"hardware": "h100", "micro_batch_size": rows, **options})
    with paddle.static.program_guard(main, startup), paddle.utils.unique_name.guard():
        imported = import_program(paddle.optimizer.AdamW(), build(), startup, settings)
    return Planner(imported.graph, imported.settings.on_device(False, False), Mesh(pipeline=3))


def block(x, width):
    h = nn.LayerNorm(width)(x)
    q, k, v = (nn.Linear(width, width)(h).reshape([0, 0, -1, HEAD_WIDTH]) for _ in range(3))
    attended = F.scaled_dot_product_attention(q, k, v, is_causal=True).reshape([0, 0, width])
    x = x + nn.Linear(width, width)(attended)
    return x + nn.Linear(4 * width, width)(
        F.gelu(nn.Linear(width, 4 * width)(nn.LayerNorm(width)(x)))
    )


def transformer(width, tokens, rows, vocabulary, **_):
    """The seconds and the kept bytes that `transpiler plan` gives a block and a head."""

    def build():
        with device_guard("gpu:0"):
            x = nn.Embedding(vocabulary, width)(data("x", [-1, tokens], "int64"))
        with device_guard("gpu:1"):
            x = block(x, width)
        with device_guard("gpu:2"):
            logits = nn.Linear(width, vocabulary, bias_attr=False)(x)
            return F.cross_entropy(logits, data("y", [-1, tokens], "int64"))

    # The measured head has all its logits at once.
    with mock.patch("passes.planner.kernels.heads_in", return_value=()):
        planner = planner_of(build, rows, **O2)
    choice = planner.choose()
    stages, kept = forecast(planner, choice).stages, choice.estimate.costs.memory
    return {"block": (stages[1].seconds, kept[1]), "head": (stages[2].seconds, kept[2])}


def kernel(function, *shapes, **options):
    """The seconds of one function's forward and backward kernels."""

    def build():
        with device_guard("gpu:0"):
            operands = [paddle.create_parameter(shape, "float32").exp() for shape in shapes]
        with device_guard("gpu:1"):
            result = function(*operands)
        with device_guard("gpu:2"):
            return result.mean()

    if options:  # the operands are to be in 16 bits already, so that no cast is priced
        options["amp_configs"] = {**options["amp_configs"], "custom_white_list": ["exp"]}
    work = planner_of(build, 1, **options).work
    return work.forward[2] - work.forward[1], work.passes[2] - work.passes[1]


def kernel_rows():
    """Each measured kernel's name, whether it was fitted, and its measured and predicted times."""
    for row in MEASURED["matmul"]:
        m, k, n, dtype = (row[key] for key in ("m", "k", "n", "dtype"))
        if dtype != "tf32":  # Paddle leaves it off
            forward, _ = kernel(paddle.matmul, [m, k], [k, n], **(O2 if dtype != "float32" else {}))
            yield f"matmul {dtype} {m} × {k} × {n}", n == 16384, row["seconds"], forward
    for row in MEASURED["causal_attention"]:
        shape = [row["rows"], row["tokens"], row["heads"], HEAD_WIDTH]
        _, both = kernel(
            lambda *qkv: F.scaled_dot_product_attention(*qkv, is_causal=True), *[shape] * 3, **O2
        )
        measured = row["forward"] + row["backward"]
        yield f"attention {shape}, both passes", row["tokens"] == 4096, measured, both


def _cells(measured, predicted, unit):
    return f"{measured / unit:.4g} | {predicted / unit:.4g} | {predicted / measured - 1:+.0%}"


def main():
    print("| Part | Width | Tokens | Rows | Vocabulary | Measured, ms | Predicted | Error ", end="")
    print("| Kept, MiB | Predicted | Error |\n|---" + "|--:" * 10 + "|")
    for row in MEASURED["transformer"]:
        sizes = " | ".join(f"{row[key]:,}" for key in ("width", "tokens", "rows", "vocabulary"))
        for part, (seconds, kept) in transformer(**row).items():
            measured, is_fitted = row[part], part == "head" and FITTED_HEAD.items() <= row.items()
            times = _cells(measured["forward"] + measured["backward"], seconds, 1e-3)
            memory = _cells(measured["kept_bytes"], kept, 2**20)
            print(f"| {part}{', fitted' * is_fitted} | {sizes} | {times} | {memory} |")
    print("\n| Kernel | Measured, ms | Predicted | Error |\n|---|--:|--:|--:|")
    for name, is_fitted, measured, predicted in kernel_rows():
        print(f"| {name}{', fitted' * is_fitted} | {_cells(measured, predicted, 1e-3)} |")


if __name__ == "__main__":
    main()
