"""What each of the demo's ranks runs: `python -m transpiler.demo.train TEXT STEPS`."""

import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import paddle
from rich import progress
from rich.console import Console
from rich.panel import Panel
from rich.text import Text

import transpiler
from transpiler import PipelineOptimizer
from transpiler.demo.model import Model, build
from transpiler.demo.text import CONTEXT

_ROWS, _MICRO_BATCHES = 32, 4
_COMPARED_STEPS = 10  # later, rounding errors have grown as they do between any two runs
_TOLERANCE = 1e-4
_SAMPLE_BYTES, _TEMPERATURE = 240, 0.6

Weights = Mapping[str, np.ndarray]


def main(path: str, steps: int) -> int:
    paddle.enable_static()
    text = np.frombuffer(Path(path).read_bytes(), np.uint8)
    is_primary = transpiler.world().is_primary
    console = Console(highlight=False, markup=False, quiet=not is_primary)
    model = build(steps, lambda inner: PipelineOptimizer(inner, accumulate_steps=_MICRO_BATCHES))
    executor = paddle.static.Executor()
    executor.run(model.startup)
    size = sum(array.size for array in transpiler.state_dict(model.main).values())
    console.print(
        f"Training a GPT of {size:,} parameters on {len(text):,} bytes of text:\n"
        f"2 processes with one stage each, {_MICRO_BATCHES} micro-batches a step, 1F1B.\n"
    )
    losses, weights = _train(executor, model, text, steps, console)
    sample = _sample(executor, model, text)
    if not is_primary:
        return 0
    console.print()
    console.print(Panel(sample, title="A prompt (bold), and what the model writes", width=80))
    loss_gap, weight_gap = differences(losses, weights, *_plain_paddle(text, steps, len(losses)))
    console.print(f"\nLargest difference from plain Paddle in one process, {len(losses)} steps:")
    console.print(f"  loss     {loss_gap:.1e}\n  weights  {weight_gap:.1e}")
    if not (loss_gap <= _TOLERANCE and weight_gap <= _TOLERANCE):
        console.print(f"FAILED: rounding explains no more than {_TOLERANCE}.", style="bold red")
        return 1
    console.print("The pipeline matches one process.", style="bold green")
    return 0


def differences(
    losses: Sequence[float], weights: Weights, plain_losses: Sequence[float], plain: Weights
) -> tuple[float, float]:
    """The largest among the losses, and among the weights. NaN if any number is."""
    gaps = [np.abs(weights[name] - array).max() for name, array in plain.items()]
    return float(np.abs(np.subtract(losses, plain_losses)).max()), float(np.max(gaps))


def _train(
    executor: paddle.static.Executor, model: Model, text: np.ndarray, steps: int, console: Console
) -> tuple[list[float], Weights]:
    """Returns the losses of the steps that are compared, and the weights after them."""
    losses, reported, compared = [], 0, min(steps, _COMPARED_STEPS)
    bar = progress.Progress(
        progress.TextColumn("{task.description}"),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeRemainingColumn(elapsed_when_finished=True),
        console=console,
        refresh_per_second=4,
        disable=console.quiet,
    )
    with bar:
        task = bar.add_task("starting", total=steps)
        for step in range(1, steps + 1):
            losses.append(_step(executor, model, text, step))
            bar.update(task, advance=1, description=f"loss {losses[-1]:.3f}")
            if step == compared:
                weights = transpiler.state_dict(model.main)
            if step in (1, steps) or step % max(steps // 10, 1) == 0:
                mean, reported = float(np.mean(losses[reported:])), step
                gauge = "#" * round(8 * min(7, mean))
                console.print(f"step {step:>5}  loss {mean:.3f}  {gauge}")
    return losses[:compared], weights


def _step(executor: paddle.static.Executor, model: Model, text: np.ndarray, step: int) -> float:
    starts = np.random.default_rng(step).integers(len(text) - CONTEXT, size=(_ROWS, 1))
    rows = text[starts + np.arange(CONTEXT + 1)].astype("int64")
    feed = {"tokens": rows[:, :-1], "following": rows[:, 1:, None]}
    (loss,) = executor.run(model.main, feed=feed, fetch_list=[model.loss])
    model.rate.step()
    return float(loss)


def _plain_paddle(text: np.ndarray, steps: int, compared: int) -> tuple[list[float], Weights]:
    """The same model, seed and batches with Paddle's own minimize, on whole batches."""
    model, executor = build(steps), paddle.static.Executor()
    with paddle.static.scope_guard(scope := paddle.static.Scope()):
        executor.run(model.startup)
        losses = [_step(executor, model, text, step) for step in range(1, compared + 1)]
    names = [each.name for each in model.main.global_block().all_parameters()]
    names.remove(model.main.lr_name)
    return losses, {name: np.array(scope.find_var(name).get_tensor()) for name in names}


def _sample(executor: paddle.static.Executor, model: Model, text: np.ndarray) -> Text:
    """Both ranks get the logits and draw the same bytes."""
    test, generator = transpiler.for_test(model.main), np.random.default_rng(0)
    written = bytearray(text[:CONTEXT])
    for _ in range(_SAMPLE_BYTES):
        feed = {"tokens": np.array([written[-CONTEXT:]], "int64")}
        (logits,) = executor.run(test, feed=feed, fetch_list=[model.logits])
        scores = logits[0, -1] / _TEMPERATURE
        written.append(int(np.argmax(scores + generator.gumbel(size=scores.shape))))
    return Text.assemble((_readable(written[:CONTEXT]), "bold"), _readable(written[CONTEXT:]))


def _readable(raw: bytearray) -> str:
    """A young model writes any byte, and some would steer the terminal."""
    text = raw.decode(errors="replace")
    shown = "".join(c if c.isprintable() or c == "\n" else " " for c in text)
    return shown.encode(sys.stdout.encoding, "replace").decode(sys.stdout.encoding)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1], int(sys.argv[2])))
