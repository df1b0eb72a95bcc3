"""The IR as text, which `parse_program` reads back whole.

    feeds = ('x',)
    state w = State('parameter', None)
    types w = float32[4,4]
    ops:
      F[0] y: float32[-1,4] = matmul(x, w, transpose_x=False) {key=3, source='train.py:9'}

An op starts with its section and `[stage]`, and braces hold its other fields. What has its default
is left out, as is the role that a section usually has. `_` is a result that is not computed.
"""

import ast
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import fields, is_dataclass, replace
from typing import Any

from passes.errors import TranspileError
from passes.ir import FORWARD, ROLES, Op, Program, Scaling, State, Trait, Type
from passes.mesh import Ring
from passes.schedules.tasks import Schedule, Task, Transfer
from passes.sections import Section
from passes.sharding import Dispatched, Owned, Rows, Scaled, Shard, Sharding, Unsharded

_WORD = r"[\w.@+-]+"
_TOKEN = re.compile(rf"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|{_WORD}|\S""")
_BARE = re.compile(r"(?!_$)[A-Za-z_@][\w.@]*", re.ASCII)
_CLASSES: dict[str, Any] = {
    each.__name__: each for each in (State, Scaling, Ring, Schedule, Task, Transfer, frozenset)
} | {each.__name__: each for each in (Sharding, Shard, Rows, Scaled, Owned, Dispatched)}
_LISTS = ("startup", "ops", "inner")
_IN_BRACES = [
    f for f in fields(Op) if f.name not in "type inputs outputs attrs section stage".split()
]


def format_call(op: Op, types: Mapping[str, Type] | None = None) -> str:
    """`outputs = type(inputs, attributes)`, with the outputs' types if `types` has them."""
    known = types or {}
    outputs = (_name(n) + (f": {known[n]}" if n in known else "") for n in op.outputs)
    attrs = (f"{_name(name)}={_value(value)}" for name, value in op.attrs.items())
    call = f"{_name(op.type)}({', '.join([*map(_name, op.inputs), *attrs])})"
    return f"{', '.join(outputs)} = {call}" if op.outputs else call


def format_op(op: Op, types: Mapping[str, Type] | None = None) -> str:
    usual = {f.name: f.default for f in _IN_BRACES} | {"role": ROLES.get(op.section, FORWARD)}
    rest = [
        f"{n}={_value(getattr(op, n))}" for n, value in usual.items() if getattr(op, n) != value
    ]
    place = f"{op.section or '-'}{'' if op.stage is None else f'[{op.stage}]'}"
    return f"{place} {format_call(op, types)}" + (f" {{{', '.join(rest)}}}" if rest else "")


def format_program(program: Program) -> str:
    defined = {
        name for op in (*program.startup, *program.ops, *program.inner) for name in op.outputs
    }
    others = replace(program, types={n: t for n, t in program.types.items() if n not in defined})
    lines = []
    for each in fields(Program):
        value = getattr(others, each.name)
        if isinstance(value, Mapping):
            lines += [f"{each.name} {_name(key)} = {_value(item)}" for key, item in value.items()]
        elif each.name not in _LISTS and value != each.default:
            lines.append(f"{each.name} = {_value(value)}")
    for name in _LISTS:
        if ops := getattr(program, name):
            lines += [f"{name}:", *(f"  {format_op(op, program.types)}" for op in ops)]
    return "\n".join(lines)


def parse_program(text: str) -> Program:
    found: dict[str, Any] = {"ops": (), "types": {}}
    lists: dict[str, list[Op]] = {}
    ops = None
    for number, line in enumerate(text.split("\n"), 1):
        reader = _Reader(line)
        try:
            if line.strip().removesuffix(":") in _LISTS:
                ops = lists[line.strip(" :")] = []
            elif ops is not None and reader.tokens:
                ops.append(reader.op(found["types"]))
            elif reader.tokens:
                reader.entry(found)
        except (ValueError, TypeError, LookupError, SyntaxError) as error:
            raise TranspileError(f"Line {number} is not IR ({error!r}): {line.strip()}") from None
    found.update((name, tuple(each)) for name, each in lists.items())
    return Program(**found)


def _name(name: str) -> str:
    return name if _BARE.fullmatch(name) else repr(name) if name else "_"


def _value(value: Any) -> str:
    if type(value).__name__ in _CLASSES:
        parts = [getattr(value, f.name) for f in fields(value)] if is_dataclass(value) else value
        given = [sorted(value)] if isinstance(value, frozenset) else parts
        return f"{type(value).__name__}({_values(given)})"
    if isinstance(value, Unsharded):
        return value.name
    if isinstance(value, tuple):
        return f"({_values(value)},)" if len(value) == 1 else f"({_values(value)})"
    if isinstance(value, list):
        return f"[{_values(value)}]"
    return repr(value) if isinstance(value, str) else str(value)


def _values(values: Iterable[Any]) -> str:
    return ", ".join(map(_value, values))


class _Reader:
    """Reads one line by recursive descent."""

    def __init__(self, line: str) -> None:
        self.tokens = _TOKEN.findall(line)[::-1]

    def entry(self, found: dict[str, Any]) -> None:
        field = Program.__dataclass_fields__[self.tokens.pop()].name
        table, key = (
            (found, field) if self._next() == "=" else (found.setdefault(field, {}), self._name())
        )
        self._expect("=")
        table[key] = self._value()
        self._expect("")

    def op(self, types: dict[str, Type]) -> Op:
        section = None if self._take("-") else Section(self.tokens.pop())
        (stage,) = [self._value() for _ in self._until("]")] if self._take("[") else [None]
        outputs, inputs, attrs = [], [], {}
        if self.tokens[-2] != "(":
            for _ in self._until("="):
                outputs.append(self._name())
                if self._take(":"):
                    types[outputs[-1]] = self._value()
        type = self._name()
        self._expect("(")
        for _ in self._until(")"):
            name = self._name()
            if self._take("="):
                attrs[name] = self._value()
            else:
                inputs.append(name)
        rest: dict[str, Any] = {"role": ROLES.get(section, FORWARD)}
        if self._take("{"):
            for _ in self._until("}"):
                name = self._name()
                self._expect("=")
                rest[name] = self._value()
        self._expect("")
        rest["traits"] = frozenset(map(Trait, rest.get("traits", ())))
        return Op(type, tuple(inputs), tuple(outputs), attrs, section=section, stage=stage, **rest)

    def _name(self) -> str:
        token = self.tokens.pop()
        return str(ast.literal_eval(token)) if token[0] in "'\"" else "" if token == "_" else token

    def _value(self) -> Any:
        token = self.tokens.pop()
        if token in ("(", "["):
            items = [self._value() for _ in self._until(")" if token == "(" else "]")]
            return tuple(items) if token == "(" else items
        if self._next() == "[":
            return Type(token, tuple(self._value()))
        if token in _CLASSES:
            return _CLASSES[token](*self._value())
        if token in Unsharded.__members__:
            return Unsharded[token]
        if token[0] in "'\"" or token in ("True", "False", "None") or token.lstrip("-").isdecimal():
            return ast.literal_eval(token)
        return float(token)

    def _until(self, end: str) -> Iterator[None]:
        """Yields once for each item of a list with commas, for the caller to read."""
        while not self._take(end):
            yield
            if self._next() != end:
                self._expect(",")

    def _next(self) -> str:
        return str(self.tokens[-1]) if self.tokens else ""

    def _take(self, token: str) -> bool:
        return self._next() == token and bool(not token or self.tokens.pop())

    def _expect(self, token: str) -> None:
        if not self._take(token):
            raise ValueError(f"expected {token or 'the end'} at {self._next() or 'the end'}")
