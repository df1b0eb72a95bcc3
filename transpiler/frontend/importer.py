"""Reads PIR into the IR.

The IR has no plumbing: lists of tensors are flattened, constant operands become attributes, and
feeds and state are names rather than ops. An in-place op on a temporary gets a new name for its
result, so that only state is ever overwritten.
"""

from collections import Counter
from dataclasses import replace
from typing import Any

from passes.errors import TranspileError
from passes.ir import BACKWARD, FORWARD, OPTIMIZE, Op, State, Trait, Type
from passes.ops.eager import REGION
from passes.sharding import OWN, Sharding
from transpiler.bindings import guards, pir
from transpiler.frontend import expert_ops
from transpiler.frontend.attributes import is_random, part_of, plain_attributes, source_line
from transpiler.frontend.blocks import look_inside
from transpiler.frontend.eager_regions import as_region, as_region_gradient, note_on
from transpiler.frontend.originals import Original

_CONSTANTS = ("pd_op.full", "pd_op.full_int_array")
_DATA_OPERANDS = frozenset(("", *("x y input output label out out_grad condition cond".split())))
_STORES = {"builtin.set_parameter": "parameter_name", "builtin.shadow_output": "output_name"}
_IGNORED = ("builtin.combine", "cf.stack_create", "cf.tuple_push", "pd_op.fetch")


class Importer:
    """Takes the ops of the startup program and then of the main program, one by one."""

    def __init__(self, prefix: str = "") -> None:
        """`prefix` starts the names inside a block."""
        self.prefix = prefix
        self.ops: list[Op] = []
        self.inner: list[Op] = []
        self.types: dict[str, Type] = {}
        self.state: dict[str, State] = {}
        self.shardings: dict[str, Sharding] = {}
        self.declared: set[str] = set()  # the state that the main program names
        self.feeds: list[str] = []
        self.marks: set[int] = set()
        self.originals: list[Original] = []
        self.names: dict[int, str] = {}  # by the identity of a value: its latest version
        self.labels: dict[str, str] = {}  # names that the user gave to values
        self.keys: dict[int, int] = {}  # by the id of a PIR op
        self.gradient_of: dict[int, int] = {}
        self._stored_as: dict[int, str] = {}
        self._lists: dict[int, list[pir.Value]] = {}
        self._constants: dict[int, tuple[pir.Operation, dict[str, Any]]] = {}
        self._constant_roles: dict[int, str] = {}
        self.primals: dict[str, str] = {}
        self._counts: Counter[str] = Counter()
        self._read_by: dict[int | None, dict[int, str]] = {}
        self._by_expert: dict[int | None, Op] = {}

    def read_startup(self, program: pir.Program, optimizer_from: int) -> tuple[Op, ...]:
        ops = program.global_block().ops
        for index, op in enumerate(ops):
            if (attribute := _STORES.get(op.name())) is not None:
                name, value = op.str_attr(attribute), op.operand_source(0)
                self._stored_as.setdefault(pir.identity(value), name)
                kind = "optimizer" if index >= optimizer_from else "buffer"
                stage = guards.stage_of(value.get_defining_op().chunk_id)
                self.state[name], self.types[name] = State(kind, stage=stage), pir.type_of(value)
        for op in ops:
            self.read(op, FORWARD)
        startup, self.ops = self.ops, []
        self.marks.clear()
        self.declared.clear()
        return tuple(replace(op, stage=None) for op in startup)

    def read(self, op: pir.Operation, role: str, forward: int | None = None) -> None:
        name = op.name()
        if name in _IGNORED:
            return
        if name in _CONSTANTS:
            # Left out unless an op takes it as data, or it is state.
            self._constants[pir.identity(op.result(0))] = op, op.attrs()
            if pir.identity(op.result(0)) in self._stored_as:
                self._name(op.result(0), role)
        elif name in ("builtin.parameter", "pd_op.data", "pd_op.feed"):
            self._declare(op)
        elif name in ("builtin.split", "builtin.slice"):
            self._take_apart(op)
        elif name in _STORES:
            self._store(op, op.str_attr(_STORES[name]), role)
        else:
            self._compute(op, op.attrs(), role, forward)

    def name_of(self, value: pir.Value) -> str:
        return self._name(value, FORWARD)

    def _declare(self, op: pir.Operation) -> None:
        value = op.result(0)
        is_parameter = op.name() == "builtin.parameter"
        name = op.str_attr("parameter_name" if is_parameter else "name")
        self.names[pir.identity(value)], self.types[name] = name, pir.type_of(value)
        if is_parameter or value.persistable:
            state = self.state.get(name, State("buffer"))
            if is_parameter and state.kind != "optimizer":
                state = replace(state, kind="parameter")
                if value.is_distributed:
                    self.shardings[name] = Sharding(data=OWN)
            self.state[name] = state
            self.declared.add(name)
        elif name not in self.feeds:
            self.feeds.insert(0, name)  # Paddle puts each new input first
            self._mark(op.chunk_id)

    def _take_apart(self, op: pir.Operation) -> None:
        parts = self._elements(op.operand_source(0))
        if op.name() == "builtin.slice":
            parts = [parts[op.attrs()["index"]]]
        for result, part in zip(op.results(), parts):
            if part.initialized():
                self.names[pir.identity(result)] = self._name(part, FORWARD)

    def _store(self, op: pir.Operation, target: str, role: str) -> None:
        name = self._name(op.operand_source(0), role)
        if target not in self.state:
            self.labels[target] = name
        elif name != target and pir.identity(op.operand_source(0)) in self._stored_as:
            self.ops.append(Op("assign", (name,), (target,), role=role))
        elif name != target:
            self.ops.append(Op("overwrite", (target, name), (target,), role=role))

    def _compute(
        self, op: pir.Operation, raw: dict[str, Any], role: str, forward: int | None
    ) -> None:
        original, attrs = Original(op), plain_attributes(raw)
        note = note_on(op if forward is None else self.originals[forward].op)
        type = op.name().removeprefix("pd_op.")
        slots = self._collect_operands(op, original, attrs)
        stacks = self._collect_captures(op, original) if op.num_regions() else []
        inputs = tuple(self._input(value, role, forward) for value in original.inputs)
        results = self._collect_results(op, original, slots)
        original.outputs += stacks
        random, traits = is_random(type, attrs), frozenset[Trait]()
        source = source_line(raw.get("op_callstack", ())) if role != BACKWARD else None
        read = {pir.identity(value): name for value, name in zip(original.inputs, inputs)}
        if op.num_regions():
            inside = look_inside(op)
            random, source, traits = inside.random, source or inside.source, inside.traits
            if role == BACKWARD and any(each.name() == "pd_op.pylayer" for each in pir.walk([op])):
                traits |= {Trait.OWN_BACKWARD}
            for position, value in enumerate(original.inputs):
                # A loop's gradient goes on from where the loop left the values that it changes.
                if pir.identity(value) in inside.overwritten and read.pop(pir.identity(value), ""):
                    original.overwrites[len(original.outputs)] = position
                    original.outputs.append(None)

        key = self.keys[op.id()] = len(self.originals)
        self.originals.append(original)
        outputs = self._name_outputs(REGION if note else type, original, inputs, role)
        if role == FORWARD:
            made = zip(original.outputs, outputs)
            self._read_by[key] = {pir.identity(v): n for v, n in made if v is not None} | read
        stage = self._mark(raw.get("chunk_id")) if role == FORWARD else None
        origin = key, forward, source, random
        named = _slot_names(op, slots, results) if role == FORWARD else ()
        marks: dict[str, Any] = {"traits": traits, "slots": named}
        if role == FORWARD:
            marks["part_of"] = part_of(raw.get("op_callstack", ()))
            marks["no_gradient"] = _without_gradient(op, slots)
        made_op = Op(type, inputs, outputs, attrs, role, None, stage, None, *origin, **marks)
        has_blocks = op.num_regions() and (role == FORWARD or type == "pylayer")
        if note and role == FORWARD:
            made_op, has_blocks = as_region(made_op, note), note.has_evidence
        elif note:
            made_op, has_blocks = as_region_gradient(made_op, op, note), False
        elif op.num_regions() and forward in self._by_expert:
            made_op = expert_ops.as_gradient(made_op, op, self._by_expert[forward])
            has_blocks = False
        elif expert_ops.is_by_expert(op):
            made_op, has_blocks = expert_ops.as_forward(made_op, op), False
            self._by_expert[key] = made_op
        self.ops.append(made_op)
        if has_blocks:
            for number, block in enumerate(op.blocks()):
                self._read_block(block, original.inputs, key, f"{self.prefix}{key}.{number}/")

    def _read_block(self, block: Any, given: list[pir.Value], key: int, prefix: str) -> None:
        reader = Importer(prefix)
        names = []
        for number, value in enumerate([*given, *block.args()]):
            names.append(f"{prefix}{number}")
            reader.names[pir.identity(value)] = names[-1]
            reader.types[names[-1]] = pir.type_of(value)
        reader.ops.append(Op("enter", (), tuple(names)))
        saved: list[str] = []
        try:
            for op in block.ops:
                if op.name() == "cf.tuple_push" and block.parent_op.name() == "pd_op.pylayer":
                    saved += map(reader.name_of, op.operands_source()[1:])
                elif op.name() == "cf.yield":
                    values = [*op.operands_source(), *given]
                    results = [reader.name_of(v) if v.initialized() else "" for v in values]
                    reader.ops.append(Op("yield", tuple(results), (), {"saved": tuple(saved)}))
                else:
                    reader.read(op, FORWARD)
        except TranspileError:
            return  # the op then has no blocks to go by, and counts as one without a rule
        # Keys stay apart from those of the program, and from those of other blocks.
        first = -1 - len(self.inner)
        keys: dict[Any, int] = {
            op.key: first - n for n, op in enumerate(reader.ops) if op.key is not None
        }
        start = first - len(reader.ops)
        deeper = {op.key: start - n for n, op in enumerate(reader.inner) if op.key is not None}
        self.inner += [replace(op, key=keys.get(op.key), forward=key) for op in reader.ops]
        owners = keys | deeper
        self.inner += [
            replace(op, key=owners.get(op.key), forward=owners[op.forward]) for op in reader.inner
        ]
        self.types.update(reader.types)

    def _collect_operands(
        self, op: pir.Operation, original: Original, attrs: dict[str, Any]
    ) -> dict[int, range]:
        """Returns the positions among the inputs that each operand takes."""
        slots = {}
        for index, value in enumerate(op.operands_source()):
            if not value.initialized():
                continue
            if (constant := self._constants.get(pir.identity(value))) is not None:
                labels = _labels(op)[0]
                label = labels[index] if index < len(labels) else ""
                if _is_setting(label, *constant):
                    original.before.append(constant[0])
                    attrs.update(plain_attributes({label: constant[1]["value"]}))
                    continue
            slots[index] = self._add_input(value, original)
        return slots

    def _add_input(self, value: pir.Value, original: Original) -> range:
        start, is_list = len(original.inputs), pir.is_list(value)
        original.inputs += self._elements(value) if is_list else [value]
        positions = range(start, len(original.inputs))
        if is_list:
            original.lists.append((value, positions))
        return positions

    def _collect_captures(self, op: pir.Operation, original: Original) -> list[pir.Value]:
        """Adds what the op's blocks read from outside. Returns the stacks that they fill."""
        operands = {pir.identity(value) for value in op.operands_source()}
        stacks: list[pir.Value] = []
        for value in pir.captured_values(op):
            if pir.identity(value) in operands or not value.initialized():
                continue
            maker = value.get_defining_op()
            if maker.name() == "cf.stack_create" and pir.identity(value) not in self.names:
                original.before.append(maker)
                stacks += maker.results()
            else:
                self._add_input(value, original)
        return stacks

    def _collect_results(
        self, op: pir.Operation, original: Original, slots: dict[int, range]
    ) -> list[int]:
        """Returns the result that each output is, or is a part of."""
        overwritten, results = pir.overwritten_operands(op), []
        for index, result in enumerate(op.results()):
            if not result.initialized():
                continue
            parts = [result]
            if pir.is_list(result):
                splits = [user for user in result.all_used_ops() if user.name() == "builtin.split"]
                if not splits and self.prefix:  # nothing in the block reads it
                    continue
                if not splits:
                    splits = [pir.ops.builtin_split(result)[0].get_defining_op()]
                original.after.append(splits[0])
                parts = self._lists[pir.identity(result)] = splits[0].results()
            sources = slots.get(overwritten.get(index, -1), ())
            for position, part in enumerate(parts):
                if part.initialized():
                    if position < len(sources):
                        original.overwrites[len(original.outputs)] = sources[position]
                    original.outputs.append(part)
                    results.append(index)
        return results

    def _name_outputs(
        self, type: str, original: Original, inputs: tuple[str, ...], role: str
    ) -> tuple[str, ...]:
        """Names an op's results, and makes them the latest versions of what it overwrites.

        State keeps its name, whether it is overwritten or stored. Any other result gets a new
        one: `x@GRAD` for a gradient of x, or a sum of them, and else one after the op's type.
        """
        stem = self._fresh(type.rpartition(".")[2].rstrip("_"), "_", always=True)
        outputs = []
        for position, value in enumerate(original.outputs):
            target = original.overwrites.get(position)
            known = -1 if value is None else pir.identity(value)
            if target is not None and inputs[target] in self.state:
                name = inputs[target]
            elif known in self._stored_as:
                name = self._stored_as[known]
            else:
                of = self.names.get(self.gradient_of.get(known, -1))
                if type == "add_n" and role == BACKWARD:
                    of = next(filter(None, map(self.primals.get, inputs)), of)
                name = self._fresh(f"{of}@GRAD", ".") if of else f"{stem}.tmp_{position}"
                if of:
                    self.primals[name] = of
                like = original.inputs[target or 0] if value is None else value
                self.types[name] = pir.type_of(like)
            if value is not None:
                self.names[known] = name
            if target is not None:
                self.names[pir.identity(original.inputs[target])] = name
                self._constants.pop(pir.identity(original.inputs[target]), None)
            outputs.append(name)
        return tuple(outputs)

    def _input(self, value: pir.Value, role: str, forward: int | None) -> str:
        # A gradient op reads the version that its forward op read or made.
        return self._read_by.get(forward, {}).get(pir.identity(value)) or self._name(value, role)

    def _name(self, value: pir.Value, role: str) -> str:
        known = pir.identity(value)
        # The optimizer gets its own copy of a constant that micro-batches use too.
        stale = role == OPTIMIZE and self._constant_roles.get(known, role) != role
        if known in self._constants and (known not in self.names or stale):
            self._constant_roles[known] = role
            self._compute(*self._constants[known], role, None)
        if known not in self.names:
            maker = value.get_defining_op()
            raise TranspileError(
                f"A result of `{maker.name() if maker else 'a block'}` is used before it is "
                "computed, or belongs to another program. Build the model in one program."
            )
        return self.names[known]

    def _elements(self, value: pir.Value) -> list[pir.Value]:
        known = self._lists.get(pir.identity(value))
        return list(known if known is not None else value.get_defining_op().operands_source())

    def _fresh(self, stem: str, separator: str, always: bool = False) -> str:
        count = self._counts[stem]
        self._counts[stem] += 1
        return self.prefix + (f"{stem}{separator}{count}" if count or always else stem)

    def _mark(self, chunk_id: int | None) -> int | None:
        stage = guards.stage_of(chunk_id)
        if stage is not None and stage >= 0:
            self.marks.add(stage)
        return stage


_LABELS: dict[str, tuple[list[str], list[str]]] = {}
_DIFFERENTIABLE: dict[str, list[bool]] = {}  # for each operand of a type of op


def _labels(op: pir.Operation) -> tuple[list[str], list[str]]:
    """Paddle's names for an op's operands, and for its results."""
    if (name := op.name()) not in _LABELS:
        described = name.startswith("pd_op.") and not op.num_regions()
        _LABELS[name] = (op.get_input_names(), op.get_output_names()) if described else ([], [])
    return _LABELS[name]


def _slot_names(op: pir.Operation, slots: dict[int, range], results: list[int]) -> tuple[str, ...]:
    operands, outputs = _labels(op)
    if not operands and not outputs:
        return ()
    return (
        *(operands[n] for n, taken in slots.items() for _ in taken),
        *(outputs[n] for n in results),
    )


def _without_gradient(op: pir.Operation, slots: dict[int, range]) -> tuple[int, ...]:
    if (name := op.name()) not in _DIFFERENTIABLE:
        _DIFFERENTIABLE[name] = op.get_input_grad_semantics() if _labels(op)[0] else []
    never = (index for index, has_gradient in enumerate(_DIFFERENTIABLE[name]) if not has_gradient)
    return tuple(position for index in never for position in slots.get(index, ()))


def _is_setting(label: str, constant: pir.Operation, attrs: Any) -> bool:
    """Whether a constant operand is a setting, such as an axis, rather than data."""
    if label in _DATA_OPERANDS:
        return False
    return bool(constant.name() == "pd_op.full_int_array" or attrs["shape"] == [1])
