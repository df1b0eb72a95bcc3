"""A timeline in the Trace Event format, which Perfetto and chrome://tracing open."""

import json
import math
from collections.abc import Iterable

from passes.schedules.timeline import Span
from transpiler.pictures.chart import TRANSFERS, Chart, Sublayers, label

_LANES = ("compute", *TRANSFERS)


def chrome_trace(
    spans: Iterable[Span], in_seconds: bool = True, sublayers: Sublayers = None
) -> str:
    """JSON with a process for each rank. Times that are not in seconds count as microseconds."""
    scale = 1e6 if in_seconds else 1.0
    where = {stage: {"sublayers": text} for stage, text in (sublayers or {}).items()}
    events: list[dict[str, object]] = []
    for rank, row in Chart(spans, in_seconds).rows.items():
        # Transfers may overlap compute, and events of one thread must not.
        lanes = [_LANES.index(span.kind) if span.kind in TRANSFERS else 0 for span in row]
        events.append(_name("process_name", rank, 0, f"rank {rank}"))
        events += [_name("thread_name", rank, lane, _LANES[lane]) for lane in sorted(set(lanes))]
        events += [
            {
                "name": label(span, math.inf),
                "cat": span.kind,
                "ph": "X",
                "pid": rank,
                "tid": lane,
                "ts": span.start * scale,
                "dur": (span.end - span.start) * scale,
                "args": {
                    "stage": span.stage,
                    "micro_batch": span.micro_batch,
                    **where.get(span.stage, {}),
                },
            }
            for span, lane in zip(row, lanes)
        ]
    return json.dumps({"traceEvents": events, "displayTimeUnit": "ms"})


def _name(event: str, rank: int, lane: int, name: str) -> dict[str, object]:
    return {"name": event, "ph": "M", "pid": rank, "tid": lane, "args": {"name": name}}
