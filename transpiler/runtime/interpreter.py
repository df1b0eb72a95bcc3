"""Runs the units of one rank, and carries values between them."""

import functools
import time
from collections import ChainMap, defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from passes.errors import TranspileError
from passes.ir import Op, Type
from passes.ops.eager import EAGER
from passes.sections import Section, SectionKey
from transpiler.bindings import device_memory, tensors
from transpiler.bindings.executor import Scope
from transpiler.bindings.gloo import HOST
from transpiler.bindings.tensors import Tensor
from transpiler.comm.group import Group
from transpiler.devices import Accelerator
from transpiler.lowering.executables import Runnable, build_executable
from transpiler.lowering.lowering import Block, Lowering
from transpiler.runtime import dispatch, resharding  # noqa: F401  (they add host ops)
from transpiler.runtime.host_ops import Host, SectionSkipped
from transpiler.runtime.pieces import in_pieces
from transpiler.runtime.shapes_alone import is_worth_it, shape_name, with_shapes
from transpiler.runtime.units import Unit

Values = dict[str, Tensor]
Run = Callable[[list[Tensor]], Sequence[Tensor] | None]
_KEPT = None  # stands for the caller among the readers of a value


@dataclass
class Frame:
    """The values of one micro-batch. Each waits in an inbox of its reader's, and goes with it."""

    given: Callable[[str], Tensor]  # makes a feed or a row scalar
    inboxes: dict[Unit | None, Values] = field(default_factory=lambda: defaultdict(dict))

    @property
    def kept(self) -> Values:
        return self.inboxes[_KEPT]


class Output(NamedTuple):
    name: str
    readers: Sequence[Unit | None]
    shape_readers: Sequence[Unit]  # these need not keep its memory alive


@dataclass(frozen=True)
class Instruction:
    unit: Unit
    inputs: tuple[str, ...]
    outputs: tuple[Output, ...]
    run: Run
    # In a section that runs once: what nothing reads afterwards, and what only has its shape read.
    spent: tuple[str, ...] = ()
    spent_but_shape: tuple[str, ...] = ()


class Backend(NamedTuple):
    """What a rank's sections run on."""

    lowering: Lowering
    scope: Scope
    groups: Mapping[int, Group]
    device: Accelerator


class Interpreter:
    def __init__(
        self, sections: Mapping[SectionKey, list[Unit]], state: Collection[str], backend: Backend
    ) -> None:
        lowering, self.scope, groups, self.device = backend
        if self.device.name == "cpu":  # elsewhere, sizes stay on the host only within a program
            sections = {k: list(in_pieces(x, lowering.types, state)) for k, x in sections.items()}
        self.sections, self.state, self.lowering = sections, state, lowering
        self.host = Host(
            groups, self.device, lowering.types, lowering.shardings, lowering.at, self._zeros
        )
        self.values: Values = {}  # of the whole step
        self.given: Callable[[str], Tensor] = (
            self.values.__getitem__
        )  # makes what lasts for the step
        self.busy_seconds = 0.0
        self._readers: dict[str, list[Unit]] = defaultdict(list)
        self._shape_readers: dict[str, list[Unit]] = defaultdict(list)
        for units in sections.values():
            for unit in units:
                data = lowering.data_read_by(unit.ops)
                for name in unit.reads:
                    (self._readers if name in data else self._shape_readers)[name].append(unit)
        self._executables: dict[object, Runnable] = {}
        self._code: dict[tuple[SectionKey, frozenset[str]], list[Instruction]] = {}

    def run(self, key: SectionKey, keep: frozenset[str], frame: Frame | None = None) -> None:
        """Runs a section. Of what it defines, `keep` goes to `frame.kept` or to `values`."""
        code = self._code.get((key, keep))
        if code is None:
            units = self.sections.get(key, ())
            among = sum(not unit.on_host for unit in units)
            code = [self._compile(unit, keep, among) for unit in units]
            if key.section in (Section.WHOLE, Section.UPDATE):
                code = self._freeing(code, keep)
            self._code[key, keep] = code
        for instruction in code:
            inbox = frame.inboxes.pop(instruction.unit, {}) if frame else {}
            inputs = [
                inbox.pop(n) if n in inbox else self._find(n, frame) for n in instruction.inputs
            ]
            if self.host.arrivals and frame and inputs:
                self.host.await_arrivals()
            try:
                results = instruction.run(inputs)
            except SectionSkipped:
                return
            self._deliver(instruction, results or (), frame)
            for name in instruction.spent_but_shape:
                self.values[name] = tensors.without_data(self.values[name])
            for name in instruction.spent:
                self.values.pop(name, None)
            del results, inputs

    def drop_executables(self) -> None:
        """They refer to the interpreter, and so would wait for Python's collector."""
        self._code.clear()
        self._executables.clear()

    def _freeing(self, code: list[Instruction], keep: frozenset[str]) -> list[Instruction]:
        """Lets go of what only this section reads, such as what its collectives have gathered."""
        places = {each.unit: index for index, each in enumerate(code)}
        spent, spent_but_shape = defaultdict(list), defaultdict(list)
        for maker in places:
            for name in (n for n in maker.defines if n not in keep and n not in self.state):
                data_readers = self._readers.get(name, ())
                readers = [*data_readers, *self._shape_readers.get(name, ())]
                if readers and all(unit in places for unit in readers):
                    last = max(readers, key=places.__getitem__)
                    last_of_data = max([maker, *data_readers], key=places.__getitem__)
                    spent[last].append(name)
                    if places[last_of_data] < places[last]:
                        spent_but_shape[last_of_data].append(name)
        return [
            replace(
                each,
                spent=tuple(spent[each.unit]),
                spent_but_shape=tuple(spent_but_shape[each.unit]),
            )
            for each in code
        ]

    def _deliver(
        self, instruction: Instruction, results: Sequence[Tensor], frame: Frame | None
    ) -> None:
        for (name, readers, shape_readers), tensor in zip(instruction.outputs, results):
            if name in self.state:
                if self.device.name != "cpu":  # an op with no kernel leaves its result on the host
                    tensor = device_memory.on_place(tensor, self.device.place)
                tensors.store(self.scope, name, tensor)
            elif frame is None:
                self.values[name] = tensor
            else:
                for reader in readers:
                    frame.inboxes[reader][name] = tensor
                for reader in shape_readers:
                    frame.inboxes[reader][name] = tensors.without_data(tensor)

    def _find(self, name: str, frame: Frame | None) -> Tensor:
        if name in self.values:
            return self.values[name]
        if name in self.state:
            return self._held(name)
        return (frame or self).given(name)

    def _held(self, name: str) -> Tensor:
        tensor = tensors.find(self.scope, name)
        if tensor is None:
            raise TranspileError(
                f"`{name}` has no value in this scope. Run the startup program, or load it, first."
            )
        return tensor

    def _compile(self, unit: Unit, keep: frozenset[str], among: int) -> Instruction:
        outputs = []
        for name in unit.defines:
            readers = [*self._readers.get(name, ()), *([_KEPT] if name in keep else [])]
            shape_readers = self._shape_readers.get(name, ())
            if readers or shape_readers or unit.on_host or name in self.state:
                outputs.append(Output(name, readers, shape_readers))
        if unit.ops[0].type in EAGER:
            return Instruction(
                unit, unit.reads, tuple(outputs), functools.partial(self._eager, unit)
            )
        if unit.on_host:
            (op,) = unit.ops
            perform = functools.partial(self.host.perform, op)
            return Instruction(unit, unit.reads, tuple(outputs), perform)

        state = [n for n in unit.reads if n in self.state]
        inputs = tuple(name for name in unit.reads if name not in state)
        names, types = tuple(x.name for x in outputs), self.lowering.types
        hollow = {
            place: types[x.name].dtype
            for place, x in enumerate(outputs)
            if not x.readers and x.name not in self.state and is_worth_it(types[x.name])
        }
        ops = tuple(with_shapes(unit.ops, {names[place] for place in hollow}))
        returned = [shape_name(x) if place in hollow else x for place, x in enumerate(names)]
        lengths = self.lowering.lengths_for(ops)
        block = Block(ops, (*inputs, *lengths), returned, state)
        shapes = {returned[n]: Type("int64", (len(types[names[n]].shape),)) for n in hollow}
        lowering = replace(self.lowering, types=ChainMap(shapes, types))  # type: ignore[arg-type]
        executable = self._executable((unit, names), lowering, block, among)

        def compute(given: list[Tensor]) -> list[Tensor]:
            start = time.perf_counter()
            sizes = (np.array(self.host.context.lengths[name], "int64") for name in lengths)
            given += [tensors.from_array(each, HOST) for each in sizes]
            results = executable.run(given)
            for place, dtype in hollow.items():
                results[place] = tensors.hollow(dtype, tensors.to_array(results[place]).tolist())
            self.device.after_section()
            self.busy_seconds += time.perf_counter() - start
            return results

        return Instruction(unit, inputs, tuple(outputs), compute)

    def _eager(self, unit: Unit, given: list[Tensor]) -> list[Tensor]:
        (op,), context, start = unit.ops, self.host.context, time.perf_counter()
        assert context.eager is not None
        by_name, types = dict(zip(unit.reads, given)), self.lowering.types
        self.host.drain()  # its Python may read values
        inputs, results = [by_name[n] for n in op.inputs], [types[n] for n in op.outputs]
        found = context.eager.run(op, inputs, results, context.micro_batch)
        self.device.after_section()
        self.busy_seconds += time.perf_counter() - start
        return found

    def _executable(
        self, key: object, lowering: Lowering, block: Block, among: int = 1
    ) -> Runnable:
        if key not in self._executables:
            for name in block.state:
                self._held(name)
            self._executables[key] = build_executable(
                lowering, block, self.scope, self.device, among
            )
        return self._executables[key]

    def _zeros(self, type: Type, tensor: Tensor | None) -> Tensor:
        lowering = Lowering((), {"bucket": type})
        if tensor is None:
            make = Block([Op("fill_constant", (), ("bucket",), {"value": 0.0})], (), ["bucket"])
            return self._executable(("make", type), lowering, make).run([])[0]
        clear = [Op("fill_", ("bucket",), ("bucket",), {"value": 0.0})]
        self._executable(("clear", type), lowering, Block(clear, ["bucket"], ())).run([tensor])
        return tensor
