"""The form of what calls report, and `layout`."""

from collections.abc import Iterator
from dataclasses import dataclass, field, fields
from typing import Any

from transpiler.runtime import unpipelined
from transpiler.runtime.pipeline import Pipeline


class Report:
    """Its fields can be read as attributes, as items, by unpacking and through `dict()`."""

    def keys(self) -> list[str]:
        return [each.name for each in fields(self) if not each.kw_only]  # type: ignore[arg-type]

    def __getitem__(self, key: str | int) -> Any:
        return getattr(self, key) if isinstance(key, str) else tuple(self)[key]

    def __iter__(self) -> Iterator[Any]:
        return (vars(self)[key] for key in self.keys())


@dataclass(frozen=True)
class RankLayout(Report):
    replica: int
    stages: list[int]
    replicas: int
    # By name, the shape of each that this rank holds. Unpacking leaves it out.
    parameters: dict[str, tuple[int, ...]] = field(default_factory=dict, kw_only=True, repr=False)
    # The keys of the whole model's parameters that ops use once a step, on all rows.
    whole_batch: list[str] = field(default_factory=list, kw_only=True, repr=False)
    # And of those that eager regions use.
    eager: list[str] = field(default_factory=list, kw_only=True, repr=False)


def layout(main: Any) -> RankLayout:
    """This rank's replica and stages, and the number of replicas. It needs no other rank."""
    pipeline = Pipeline.of(main, "layout")
    here, program = pipeline.here, pipeline.program
    names = (name for name, state in program.state.items() if state.kind == "parameter")
    held = {name: here.types[name].shape for name in names if here.holds(name)}
    stages = program.stages_on(here.at.pipeline)
    keys = unpipelined.keys_of(pipeline)
    return RankLayout(here.at.data, stages, pipeline.mesh.data, parameters=held, **keys)
