"""A plan in a JSON file: the cuts, the ranks of the stages, and the costs that they rest on."""

from __future__ import annotations

import hashlib
import json
from dataclasses import asdict, astuple, dataclass
from pathlib import Path
from typing import Any

from passes.errors import TranspileError
from passes.hardware import Hardware
from passes.ir import Program
from passes.ops.experts import BY_EXPERT
from passes.planner.segments import Cuts, Segments
from passes.planner.timings import Timings

FORMAT, VERSION = "transpiler-plan", 1
AGAIN = "Make a new one with `transpiler plan SCRIPT --world-size N --profile --save FILE`."
_FUSED = "+experts"
_RATES = ("task_seconds", "message_seconds", "bytes_per_second")


@dataclass(frozen=True)
class SavedPlan:
    program: str  # its fingerprint
    rows: int  # in the micro-batch that the timings are for
    placement: tuple[int, ...]
    cuts: Cuts
    timings: Timings
    rates: dict[str, float]  # a record only: the job's own hardware prices tasks and links

    def _content(self) -> dict[str, Any]:
        """In the order that the checksum of version 1 has."""
        content = asdict(self)
        times = content["timings"]
        times.update(rates=content.pop("rates"), measured=times.pop("measured"))
        return content

    def to_json(self) -> str:
        content = self._content()
        head = {"format": FORMAT, "version": VERSION, "checksum": _digest(content)}
        return json.dumps({**head, **content}) + "\n"

    @classmethod
    def read(cls, path: str) -> SavedPlan:
        try:
            return cls._parse(json.loads(Path(path).read_bytes()), path)
        except OSError as error:
            raise TranspileError(
                f"The plan {path} cannot be read: {error.strerror}. Every rank needs that file. "
                + AGAIN
            ) from error
        except (ValueError, KeyError, TypeError, RecursionError) as error:
            raise TranspileError(f"{path} is corrupt, or is not a saved plan. {AGAIN}") from error

    @classmethod
    def _parse(cls, content: Any, path: str) -> SavedPlan:
        if content["format"] != FORMAT:
            raise ValueError("another kind of file")
        if content["version"] != VERSION:
            raise TranspileError(
                f"The plan {path} has version {content['version']!r}, but this release reads "
                f"version {VERSION}. {AGAIN}"
            )
        times = content["timings"]
        seconds, weight_seconds = tuple(times["seconds"]), tuple(times["weight_seconds"])
        timings = Timings(seconds, weight_seconds, times["measured"])
        placement, cuts = tuple(content["placement"]), tuple(content["cuts"])
        rates = {name: times["rates"][name] for name in _RATES}
        plan = cls(content["program"], content["rows"], placement, cuts, timings, rates)
        amounts = (*seconds, *weight_seconds)
        if (
            content["checksum"] != _digest(plan._content())
            or not all(0 <= amount < 1e30 for amount in amounts)
            or not all(type(number) is int for number in (plan.rows, *placement, *cuts))
            or len(seconds) != len(weight_seconds)
            or len(cuts) != len(placement) + 1
        ):
            raise ValueError("altered")
        return plan


def has_timings_for_each_op(path: str | None, imported: Program) -> bool:
    """Whether a plan was made for the graph with its attention spelt out, as 0.1 made them."""
    try:
        return path is not None and len(SavedPlan.read(path).timings.seconds) >= len(imported.ops)
    except TranspileError:
        return False  # the planner says what is wrong, if it needs the file


def allows_fused_experts(path: str | None) -> bool:
    """Whether there is no plan, or one for such a graph. 0.1 left each expert its own ops."""
    try:
        return path is None or SavedPlan.read(path).program.endswith(_FUSED)
    except TranspileError:
        return True


def rates_of(hardware: Hardware) -> dict[str, float]:
    return dict(zip(_RATES, (hardware.task_seconds, *astuple(hardware.within_node))))


def fingerprint(graph: Program, segments: Segments) -> str:
    """It covers ops, shapes and marks. Names, rates and seeds may change under a plan."""
    types = graph.types
    ops = [
        (op.type, op.stage, [str(types[name]) for name in (*op.inputs, *op.outputs) if name])
        for op in graph.ops
    ]
    has_experts = any(op.type in BY_EXPERT for op in graph.ops)
    return _digest([ops, list(segments.segment)]) + _FUSED * has_experts


def _digest(content: object) -> str:
    return hashlib.blake2s(json.dumps(content).encode(), digest_size=12).hexdigest()
