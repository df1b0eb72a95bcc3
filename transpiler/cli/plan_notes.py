"""What `transpiler plan` says below its figures."""

from typing import Any

from passes.analysis.sharding.summary import summary_lines
from passes.analysis.symbols import ASSUMED_SIZE
from passes.hardware import CPU, H100
from passes.ir import Program
from passes.ops.eager import REGION
from passes.planner.advice import format_bytes, format_seconds
from passes.planner.choose import Planner
from passes.planner.forecast import Forecast
from passes.settings import Settings
from passes.words import plural

_RATES = {
    CPU: "for one CPU core",
    H100: "for H100s: from PyTorch's kernels, not Paddle's, and from data sheets for the links",
}


def basis(graph: Program, settings: Settings, measured: bool = False) -> list[str]:
    """What the figures rest on."""
    notes = []
    if not measured:
        rates = _RATES.get(settings.rates, "with your rates")
        notes.append(f"Times are estimated from shapes, {rates}.")
    if any(-1 in graph.types[name].shape[1:] for name in graph.feeds):
        notes.append(f"The inputs' unknown sizes, other than rows, are taken to be {ASSUMED_SIZE}.")
    return notes


def regions_of(planner: Planner) -> list[dict[str, Any]]:
    graph = planner.graph
    return [
        {
            "source": op.source,
            "sublayer": op.sublayer,
            "cause": op.attrs["cause"],
            "weights": [name for name in op.inputs if name in graph.state],
            "pipelined": index not in planner.work.whole.seconds,
        }
        for index, op in enumerate(graph.ops)
        if op.type == REGION
    ]


def notes_on(planner: Planner, expected: Forecast) -> list[str]:
    graph, settings, measured = planner.graph, planner.settings, planner.timings.measured
    notes = ["Stage times and sends are for one micro-batch, forward and backward."]
    if whole := sum(stage.whole_batch_seconds for stage in expected.stages):
        notes.append(
            f"whole_batch stops the pipeline for {format_seconds(whole)} a step, to run "
            f"{len(planner.work.whole.seconds)} ops on all rows. Ranks keep the activations of "
            "every micro-batch until then."
        )
    notes += [
        f"Eager region at {each['source']}"
        + (f" in {each['sublayer']}" if each["sublayer"] else "")
        + f", with {len(each['weights'])} {plural('weight', len(each['weights']))}, "
        + ("pipelined" if each["pipelined"] else "once a step on all rows")
        + f": {each['cause']}."
        for each in regions_of(planner)
    ]
    if repeated := len(planner.work.repeated):
        notes.append(f"The backward pass computes {repeated} {plural('op', repeated)} again.")
    if offloaded := planner.work.on_host.before[-1]:
        notes.append(f"The host keeps {format_bytes(offloaded)} of each micro-batch.")
    if planner.work.experts.weights:
        notes.append("Each expert is taken to get as many tokens as any other.")
    notes += basis(graph, settings, measured)
    if not measured and not settings.rates.is_accelerator:
        notes.append("--profile measures the times on this machine.")
    if max(expected.peak_bytes) > settings.rates.memory_bytes:
        notes.append(
            f"This does not fit the device's {format_bytes(settings.rates.memory_bytes)}. "
            "Set memory_limit, or look for a layout with --search."
        )
    has_rows = any(-1 in graph.types[name].shape[:1] for name in graph.feeds)
    if settings.micro_batch_size is None and has_rows:
        rows = f"{settings.rows} {plural('row', settings.rows)}"
        notes.append(f"A micro-batch is taken to have {rows}; set micro_batch_size if it has more.")
    if planner.layout.mesh.pipeline != planner.layout.degree:
        notes.append("A world of one runs these ranks' stages in turn, in one process.")
    if planner.tensors.parts > 1:
        notes += summary_lines(graph, planner.tensors)
    elif settings.tensor_degree > 1:
        notes.append("A world of one splits nothing. Give --world-size to see the tensor ranks.")
    return notes
