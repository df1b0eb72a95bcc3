"""The rates by which the planner prices a job. docs/planning.md explains each field."""

from __future__ import annotations

import json
import os
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from passes.errors import TranspileError
from passes.schema import Check, exactly, required, whole


def _number(low: float, high: float, unit: str) -> Check:
    """The bounds catch a figure in the wrong unit, such as TFLOPS or microseconds."""
    return Check(
        f"a number of {unit} from {low:g} to {high:g}",
        lambda x: type(x) in (int, float) and low <= x <= high,
        float,
    )


_SECONDS = _number(0, 0.5, "seconds")
_BANDWIDTH = _number(1e5, 1e16, "bytes a second")
_FLOPS = _number(1e6, 1e20, "operations a second")


@dataclass(frozen=True)
class Interconnect:
    """One rank's connection to another, in one direction."""

    latency_seconds: float = required(_SECONDS)
    bytes_per_second: float = required(_BANDWIDTH)

    def seconds(self, size: float) -> float:
        return self.latency_seconds + size / self.bytes_per_second


@dataclass(frozen=True)
class Flops:
    float32: float = required(_FLOPS)
    float16: float = required(_FLOPS)
    bfloat16: float = required(_FLOPS)

    def of(self, dtype: str) -> float:
        return float(getattr(self, dtype, self.float32))


@dataclass(frozen=True)
class Hardware:
    """One rank's device and links. Consecutive ranks fill a node."""

    kind: str = required(Check('"cpu" or "accelerator"', lambda x: x in ("cpu", "accelerator")))
    memory_bytes: float = required(_number(1e5, 1e16, "bytes"))
    flops_per_second: Flops = required(exactly(Flops))
    attention_efficiency: float = required(_number(0.01, 1, "the matrix products' rate"))
    memory_bytes_per_second: float = required(_BANDWIDTH)
    launch_seconds: float = required(_SECONDS)
    task_seconds: float = required(_SECONDS)
    ranks_per_node: int = required(whole(1))
    within_node: Interconnect = required(exactly(Interconnect))
    between_nodes: Interconnect = required(exactly(Interconnect))

    @property
    def is_accelerator(self) -> bool:
        return self.kind == "accelerator"

    def link(self, ranks: Collection[int]) -> Interconnect:
        """What joins these ranks of the job."""
        return self.within_node if len(self._by_node(ranks)) < 2 else self.between_nodes

    def transfer(self, size: float, source: int, target: int) -> float:
        """The seconds that `size` bytes take from one rank of the job to another."""
        return self.link((source, target)).seconds(size)

    def all_gather(self, size: float, ranks: Collection[int]) -> float:
        """The seconds that these ranks of the job take to pass the parts of `size` bytes around.

        Between nodes there is one ring for each member on a node, since each has a link.
        """
        if not size or len(ranks) < 2:
            return 0.0
        nodes, hops = self._by_node(ranks), len(ranks) - 1
        rate, crossings = self.within_node.bytes_per_second, 0
        if len(nodes) > 1:
            outward = min(nodes.values()) * self.between_nodes.bytes_per_second
            rate = outward if len(nodes) == len(ranks) else min(rate, outward)
            crossings = min(len(nodes), hops)
        latency = crossings * self.between_nodes.latency_seconds
        latency += (hops - crossings) * self.within_node.latency_seconds
        return latency + hops * size / len(ranks) / rate

    def all_reduce(self, size: float, ranks: Collection[int]) -> float:
        """As a ring does it: the parts go around once to be summed, and once to be shared."""
        return 2 * self.all_gather(size, ranks)

    def collective(self, type: str, size: float, ranks: Collection[int]) -> float:
        """The seconds of the op of that type, for whole values of `size` bytes."""
        if type == "all_reduce":
            return self.all_reduce(size, ranks)
        return self.all_gather(size / len(ranks) if type == "all_to_all" else size, ranks)

    def _by_node(self, ranks: Collection[int]) -> Counter[int]:
        return Counter(rank // self.ranks_per_node for rank in ranks)


# Round figures for one core of a server, and for Gloo on one host.
_GLOO = Interconnect(1.3e-4, 1.6e9)
CPU = Hardware(
    kind="cpu",
    memory_bytes=float("inf"),
    flops_per_second=Flops(8e10, 8e10, 8e10),
    attention_efficiency=1.0,
    memory_bytes_per_second=1.2e10,
    launch_seconds=6e-6,
    task_seconds=1e-4,
    ranks_per_node=1 << 20,  # all of them
    within_node=_GLOO,
    between_nodes=_GLOO,
)
# The device's rates are of PyTorch's kernels, from tools/data/h100.json. The links' are from the
# data sheets of NVLink 4 and of 400 Gb/s InfiniBand, and their latencies are assumed.
H100 = Hardware(
    kind="accelerator",
    memory_bytes=8.5e10,
    flops_per_second=Flops(5.2e13, 7.1e14, 7.1e14),
    attention_efficiency=0.72,
    memory_bytes_per_second=3e12,
    launch_seconds=5e-6,
    task_seconds=CPU.task_seconds,
    ranks_per_node=8,
    within_node=Interconnect(3e-6, 4.5e11),
    between_nodes=Interconnect(1e-5, 5e10),
)
BUILT_IN = {"cpu": CPU, "h100": H100}


def nearest(is_accelerator: bool) -> Hardware:
    return H100 if is_accelerator else CPU


def read_hardware(name: str, given: Any) -> Hardware:
    """A built-in model, or the one in a JSON file. `name` is the option's."""
    wanted = f"{', '.join(map(json.dumps, BUILT_IN))} or the path of a JSON file of rates"
    Check(wanted, lambda x: isinstance(x, str | os.PathLike) and x)(name, given)
    if isinstance(given, str) and given.lower() in BUILT_IN:
        return BUILT_IN[given.lower()]
    try:
        text = Path(os.path.expanduser(given)).read_bytes()
        hardware: Hardware = exactly(Hardware)("", json.loads(text, object_pairs_hook=_once_each))
    except OSError as error:
        raise TranspileError(
            f"{name} is {os.fspath(given)!r}, which cannot be read: {error.strerror}. "
            f"Give {wanted}, which every rank needs."
        ) from None
    except TranspileError as error:
        raise TranspileError(f"In the hardware file {given}, {error}") from None
    except (ValueError, RecursionError) as error:
        raise TranspileError(f"The hardware file {given} is not JSON: {error}.") from None
    return hardware


def _once_each(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    for key, count in Counter(key for key, _ in pairs).items():
        if count > 1:
            raise TranspileError(f"{key!r} is given {count} times. Keep one.")
    return dict(pairs)
