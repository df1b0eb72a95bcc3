"""Declares options as the fields of a dataclass, and reads a user's keywords into one."""

import difflib
import numbers
from collections.abc import Callable, Mapping
from dataclasses import Field, dataclass, field, fields
from typing import Any, TypeVar

from passes.errors import TranspileError

_Schema = TypeVar("_Schema")


@dataclass(frozen=True)
class Check:
    wanted: str
    accepts: Callable[[Any], object]
    convert: Callable[[Any], Any] = field(default=lambda value: value)

    def __call__(self, name: str, value: Any) -> Any:
        if not self.accepts(value):
            raise TranspileError(f"{name} is {value!r}, but must be {self.wanted}.")
        return self.convert(value)


def whole(least: int, most: float = float("inf")) -> Check:
    def accepts(n: Any) -> bool:
        return (
            isinstance(n, numbers.Integral) and not isinstance(n, bool) and least <= int(n) <= most
        )

    limits = f"of at least {least}" if most == float("inf") else f"from {least} to {most}"
    return Check(f"a whole number {limits}", accepts, int)


def between(low: float, high: float, wanted: str) -> Check:
    return Check(wanted, lambda x: isinstance(x, numbers.Real) and low < float(x) < high)


def list_of(wanted: str, accepts: Callable[[Any], object], kinds: Any = list | tuple) -> Check:
    return Check(
        f"a list of {wanted}", lambda x: isinstance(x, kinds) and all(map(accepts, x)), tuple
    )


def option(default: Any, check: Callable[[str, Any], Any], *strategy: str) -> Any:
    """`strategy` has the fields of Paddle's strategy that set it, if they have another path."""
    return field(default=default, metadata={"check": check, "strategy": strategy})


def required(check: Callable[[str, Any], Any]) -> Any:
    return field(metadata={"check": check})


def exactly(schema: Any) -> Callable[[str, Any], Any]:
    """Reads a JSON object that has all of a schema's fields, and no others."""

    def check(name: str, given: Any) -> Any:
        known, prefix = options_in(schema), f"{name}." if name else ""
        listed = ", ".join(known)
        Check(f"an object with {listed}", lambda x: isinstance(x, dict))(name or "the text", given)
        for key in sorted(given.keys() - known.keys()):
            close = difflib.get_close_matches(key, known, 1)
            advice = f"Did you mean {prefix}{close[0]}?" if close else f"There are: {listed}."
            raise TranspileError(f"{prefix + key!r} is not a field. {advice}")
        if missing := [prefix + key for key in known if key not in given]:
            raise TranspileError(f"there is no {', '.join(missing)}. Give every field.")
        return read(schema, given, prefix)

    return check


def configs(schema: Any) -> Any:
    """An option that is a dict of options, such as `amp_configs`."""

    def check(name: str, given: Any) -> Any:
        Check("a dict", lambda x: isinstance(x, Mapping))(name, given)
        return read(schema, given, f"{name}.")

    return option(schema(), check)


def options_in(schema: Any) -> dict[str, Field[Any]]:
    return {each.name: each for each in fields(schema) if each.metadata}


def read(schema: type[_Schema], given: Mapping[str, Any], prefix: str = "") -> _Schema:
    """A schema's `REFUSED` has the advice for those of Paddle's fields that it lacks."""
    known = options_in(schema)
    for name in sorted(given.keys() - known.keys(), key=str):
        if not prefix:
            raise TranspileError(f"Unknown option {name!r}. There are: {', '.join(known)}.")
        advice = getattr(schema, "REFUSED", {}).get(name, f"These can be set: {', '.join(known)}.")
        raise TranspileError(f"{prefix}{name} = {given[name]!r} is not supported. {advice}")
    return schema(
        **{n: known[n].metadata["check"](prefix + n, value) for n, value in given.items()}
    )
