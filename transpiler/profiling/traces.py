"""The timeline of a real step, with all ranks on one clock."""

import os
import re
import time
from functools import partial
from pathlib import Path
from typing import Any

from passes.errors import TranspileError
from passes.planner.sublayers import by_stage
from transpiler import files
from transpiler.cluster import session
from transpiler.cluster.all_gather import all_gather
from transpiler.pictures import Span, chrome_trace, draw_svg
from transpiler.runtime.pipeline import Pipeline

_CALL = "save_trace"
_CLOCK_READINGS = 16
_STARTS = re.compile(  # of a trace and of a picture, as they are drawn here
    rb'{"traceEvents": \[{"name": "process_name", "ph": "M", "pid": \d+, "tid": 0,'
    rb'|<svg [^>]*fill="#1f2328">'
)


def save_trace(main: Any, path: str | os.PathLike[str]) -> None:
    """Draws the latest step, as a Chrome trace (.json) or a picture (.svg).

    Every rank calls it, and rank 0 writes the file.
    """
    pipeline = Pipeline.of(main, _CALL)
    if pipeline.here.last_runner is None:
        raise TranspileError(f"{_CALL} has no step to draw. Run the main program first.")
    suffix = Path(path).suffix.lower() if isinstance(path, str | os.PathLike) else None
    if suffix not in (".json", ".svg"):
        raise TranspileError(
            f"{_CALL} got {path!r}. Give a path that ends in .json, for a Chrome trace, or .svg."
        )
    ahead, recorded = _clock_ahead(pipeline), pipeline.here.last_runner.spans
    own = [span._replace(start=span.start - ahead, end=span.end - ahead) for span in recorded]
    spans = [Span(*span) for each in _exchange(pipeline, own) for span in each]
    with all_gather(_CALL):
        if pipeline.here.rank == 0:
            title = f"Step {pipeline.here.steps}"
            draw = partial(draw_svg, title=title) if suffix == ".svg" else partial(chrome_trace)
            text = draw(spans, sublayers=by_stage(pipeline.compiled.plan.placed))
            try:
                if files.holds_other_than(Path(path), _STARTS):
                    raise TranspileError(
                        f"{path} exists, and {_CALL} did not write it. Give another path."
                    )
                files.write_text(Path(path), text)
            except OSError as error:
                raise TranspileError(
                    f"{_CALL} cannot write {path}: {error.strerror}. Give another path."
                ) from None


def _clock_ahead(pipeline: Pipeline) -> float:
    """How far this rank's clock is ahead of rank 0's.

    Rank 0 reads its clock in round i after it has heard this rank's round i - 1, and before this
    rank's round i ends. Each round so bounds the difference from both sides.
    """
    least, most = -float("inf"), float("inf")
    previous = None
    for _ in range(_CLOCK_READINGS):
        start = time.perf_counter()
        theirs = _exchange(pipeline, start)[0]
        most = min(most, time.perf_counter() - theirs)
        if previous is not None:
            least = max(least, previous - theirs)
        previous = start
    return 0.0 if least <= 0 <= most else (least + most) / 2  # ranks of one host share a clock


def _exchange(pipeline: Pipeline, payload: Any) -> list[Any]:
    return session.current().channels.exchange(pipeline.here.world, _CALL, payload, _CALL)
