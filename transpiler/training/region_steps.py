"""Keeps the ranks of one mind about a step with eager regions or idle experts, and mends it."""

import contextlib
import json
import zlib
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict
from typing import Any

import numpy as np

from passes.analysis.parameters import parameters_of
from passes.errors import PeerError
from passes.ir import BACKWARD, OPTIMIZE, Op, Program, Type
from passes.ops.eager import REGION_GRAD
from passes.rewrites.precision.keep_masters import MASTER
from passes.sections import Section
from transpiler.bindings import device_memory, tensors
from transpiler.bindings.tensors import Tensor
from transpiler.cluster import codec, session
from transpiler.cluster.all_gather import all_gather
from transpiler.runtime.eager_code import StepStopped
from transpiler.runtime.pipeline import Pipeline
from transpiler.tracing.regions.building import BuiltRegion
from transpiler.tracing.regions.plan import RegionPlan
from transpiler.tracing.regions.signatures import Signature
from transpiler.tracing.slots import Variable, same
from transpiler.training.region_runner import RegionRunner

# By weight: a value, with the number that is in it if the weight's expert has tokens. None is any.
Signs = Mapping[str, Sequence[tuple[str, int | None]]]


def agree_on_signatures(
    call: str, ranks: Sequence[int], regions: Sequence[BuiltRegion], plan: RegionPlan
) -> bool:
    """Ranks rehearse on what they have. If that has shown them different things, all learn it all.

    Returns whether any has learnt something, and so all are to trace again.
    """
    own = {each.region.site: asdict(each.signature) for each in regions}
    with all_gather(call, ranks) as digests:
        digests.own = zlib.crc32(json.dumps(own).encode())
    if len(set(digests.all)) == 1:
        return False
    with all_gather(call, ranks) as found:
        found.own = own
    sites, news = {site for each in found.all for site in each}, []
    for each in found.all:
        for site, signature in each.items():
            is_inside = any(site.startswith(f"{other}/") for other in sites)
            news.append(plan.learn(site, None if is_inside else Signature(**signature)))
    with all_gather(call, ranks) as learnt:
        learnt.own = any(news)
    return any(learnt.all)


class RegionStep:
    """One attempt at a step. Afterwards, `is_void` says whether it must be taken again."""

    def __init__(
        self,
        call: str,
        ranks: Sequence[int],
        runner: RegionRunner,
        pipeline: Pipeline,
        plan: RegionPlan,
        without_gradient: Collection[str],
        signs: Signs,
    ) -> None:
        """`without_gradient` has the parameters that eager training would not yet give one."""
        self._call, self._ranks, self._runner, self._pipeline = call, ranks, runner, pipeline
        self._plan, self._without_gradient = plan, without_gradient
        self._signs, self.watched = signs, {name for each in signs.values() for name, _ in each}
        self._variables = [each.rehearsal.changed for each in runner.regions]
        self._kept: list[tuple[str, Tensor]] = []  # state that is to be put back
        self._failure: Exception | None = None
        self.is_void = False
        self.unused: set[str] = set()  # the parameters that still have none

    def run(
        self, op: Op, inputs: list[Tensor], results: Sequence[Type], micro_batch: int
    ) -> list[Tensor]:
        return self._runner.run(op, inputs, results, micro_batch)

    @contextlib.contextmanager
    def attempt(self) -> Iterator[None]:
        """Within the loan of the scope."""
        here, program = self._pipeline.here, self._pipeline.program
        variables = {label: each for own in self._variables for label, each in own.items()}
        before = {label: each.get() for label, each in variables.items()}
        foreign = self._take_first_generators(variables)
        early = (op for op in program.ops if op.section != Section.UPDATE)
        buffers = self._copies({n for op in early for n in op.overwrites if n in program.state})
        try:
            with self._runner.step():
                yield
        except StepStopped:
            self.is_void, self._kept, foreign = True, buffers, [*variables]
            here.reach(here.steps)
        except Exception:
            if self._runner.error:  # what stood in for its result has broken a later op
                raise self._runner.error from None
            raise
        for label in foreign:
            variables[label].set(before[label])
        for name, copy in self._kept:
            device_memory.copy_into(tensors.find(here.scope, name), copy)
        if self._failure:
            raise self._failure

    def before_update(self, values: Iterable[tuple[str, Tensor]]) -> None:
        runner, values = self._runner, list(values)
        with all_gather(self._call, self._ranks) as found:
            found.arrays = {}
            found.own = {
                "lessons": {site: each and asdict(each) for site, each in runner.lessons.items()},
                "error": runner.error and f"{type(runner.error).__name__}: {runner.error}",
                "reached": sorted(runner.reached),
                "watched": sorted({name for name, _ in values}),
                "busy": self._with_tokens(values),
                "state": codec.encode(self._small_values(), found.arrays),
            }
        lessons = [pair for each in found.all for pair in each["lessons"].items()]
        for site, seen in lessons:
            self._plan.learn(site, seen and Signature(**seen))
        errors = [
            (rank, each["error"]) for rank, each in zip(self._ranks, found.all) if each["error"]
        ]
        if errors and not lessons:
            peers = PeerError("An eager region has failed on rank {}: {}".format(*errors[0]))
            self._failure = runner.error or peers
        if errors or lessons:
            raise StepStopped
        for each, arrays in reversed(list(zip(found.all, found.all_arrays))):
            self._set(codec.decode(each["state"], dict(arrays)))
        if self._without_gradient:
            reached = {tuple(pair) for each in found.all for pair in each["reached"]}
            assert self.watched == {name for each in found.all for name in each["watched"]}
            idle = set(self._signs).difference(*(each["busy"] for each in found.all))
            self._spare_unused(reached, idle)

    def _with_tokens(self, values: Iterable[tuple[str, Tensor]]) -> list[str]:
        """The weights of the experts to which this rank has routed any."""
        seen: set[tuple[str, int | None]] = set()
        for name, tensor in values:
            if tensor._numel():
                numbers = np.unique(tensors.to_array(tensor)).tolist()
                seen.update((name, number) for number in (None, *numbers))
        return [weight for weight, signs in self._signs.items() if not seen.isdisjoint(signs)]

    def _take_first_generators(self, variables: dict[str, Variable]) -> list[str]:
        """All draw what the first rank would. Returns those that this rank has seeded otherwise."""
        own = {label: each.get()[0] for label, each in variables.items() if each.is_generator}
        if not own or len(self._ranks) == 1:
            return []
        with all_gather(self._call, self._ranks) as found:
            found.arrays = {}
            is_first = session.current().membership.rank == self._ranks[0]
            found.own = codec.encode(own if is_first else {}, found.arrays)
        first = codec.decode(found.all[0], dict(found.all_arrays[0]))
        self._set(first)
        return [label for label in own if not same(own[label], first[label])]

    def _small_values(self) -> dict[str, Any]:
        """The counters and generators of the regions that have run here, for the other ranks."""
        if len(self._ranks) == 1:
            return {}
        own = (pair for number in self._runner.ran for pair in self._variables[number].items())
        values = {label: x.get()[0] if x.is_generator else x.get() for label, x in own}
        generators = {n for each in self._variables for n, x in each.items() if x.is_generator}
        return {n: x for n, x in values.items() if n in generators or type(x) in (bool, int, float)}

    def _set(self, values: dict[str, Any]) -> None:
        for label, variable in (pair for each in self._variables for pair in each.items()):
            if label in values:
                variable.set({0: values[label]} if variable.is_generator else values[label])

    def _spare_unused(self, reached: Collection[tuple[int, ...]], idle: set[str]) -> None:
        """An eager optimizer skips a parameter that has no gradient, where the graph has zeros."""
        graph = self._pipeline.compiled.plan.placed
        self.unused = (_unreached(graph, reached) | idle).intersection(self._without_gradient)
        if self.unused:
            owners = parameters_of([op for op in graph.ops if op.role == OPTIMIZE], graph)
            names = {name for name in graph.state if owners.get(name) in self.unused}
            self._kept = self._copies(names | {name + MASTER for name in self.unused})

    def _copies(self, names: Collection[str]) -> list[tuple[str, Tensor]]:
        held = ((name, tensors.find(self._pipeline.here.scope, name)) for name in names)
        return [(name, device_memory.copy_of(each)) for name, each in held if each is not None]


def _unreached(graph: Program, reached: Collection[tuple[int, ...]]) -> set[str]:
    """The parameters to which no gradient has come through the regions."""
    live = {graph.loss_gradient}
    for op in graph.ops:
        if op.role == BACKWARD and not live.isdisjoint(op.inputs):
            if op.type != REGION_GRAD:
                live.update(op.outputs)
            else:
                pairs = zip(op.attrs["operands"], op.outputs)
                live.update(name for n, name in pairs if (op.attrs["number"], n) in reached)
    return {name for name, gradient in graph.gradients.items() if gradient not in live}
