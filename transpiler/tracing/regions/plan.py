"""What a trainer has found out about a model's regions. It only ever grows."""

import logging
from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from transpiler.tracing.regions.signatures import Signature
from transpiler.tracing.slots import Variable
from transpiler.tracing.untraceable import Untraceable

_LOG = logging.getLogger("transpiler")
_MOST_OUTCOMES = 3  # of a decision on the batch's values, each of which takes a trace


class Cause(NamedTuple):
    text: str
    source: str | None

    @classmethod
    def of(cls, error: Untraceable) -> "Cause":
        return cls(error.cause, error.source)


@dataclass
class RegionPlan:
    forced: Collection[str] = ()  # the paths of sublayers
    is_allowed: bool = True
    is_needed: bool = False  # a plain trace has failed
    functions: list[Any] = field(default_factory=list)  # that may be regions, as any Layer may
    # By source: the lines that may not be traced, and those that a region must run as well.
    refused: dict[str | None, str] = field(default_factory=dict)
    repeated: dict[str | None, str] = field(default_factory=dict)
    volatile: dict[str, Variable] = field(default_factory=dict)  # by label. No trace may read them.
    symbolic: set[str | None] = field(default_factory=set)  # the lines whose `int()` stays traced
    not_routing: set[str | None] = field(default_factory=set)  # the lines that ask of no experts
    fuses_experts: bool = True
    named: Collection[str] = ()  # the paths of the sublayers in `cuts` and `checkpoints`
    whole: Cause | None = None  # for which nothing is traced
    # By site, from real steps and other ranks. None says that the call cannot be a region.
    lessons: dict[str, Signature | None] = field(default_factory=dict)
    outcomes: dict[str | None, set[str]] = field(default_factory=lambda: defaultdict(set))

    def start_from(self, other: "RegionPlan") -> None:
        """An evaluation mostly fails where training does, and need not find that out again."""
        self.is_needed |= other.is_needed
        self.functions += [each for each in other.functions if each not in self.functions]
        self.refused |= other.refused
        self.not_routing |= other.not_routing
        self.volatile |= other.volatile

    def mend(self, error: Untraceable) -> bool:
        """Whether another trace may do better."""
        if not self.is_allowed or self.whole:
            return False
        _LOG.debug(f"The trace has failed: {error}")
        was_needed, self.is_needed = self.is_needed, True
        if error.frames and not was_needed:
            pass  # a run that follows the calls will meet it again, and know where it is
        elif error.variable and error.variable.label not in self.volatile:
            self.volatile[error.variable.label] = error.variable
            self.repeated[error.source] = error.cause
        elif error.source and error.source not in self.refused:
            self.refused[error.source] = error.cause
        else:
            self.whole = Cause.of(error)
        self.refused |= {each.source: each.cause for each in error.others if each.source}
        return True

    def learn(self, site: str, seen: Signature | None) -> bool:
        """Whether that is news."""
        is_new, known = site not in self.lessons, self.lessons.get(site, seen)
        self.lessons[site] = known and seen and known.merged(seen)
        if not site and self.lessons[site] is None:  # nothing is larger than the whole call
            self.lessons[site] = seen
        return is_new or self.lessons[site] != known

    def note_decisions(self, decisions: Iterable[tuple[str | None, Any]]) -> bool:
        """Those of a new trace. Returns whether any varies too much to be traced as a constant."""
        by_line, is_changed = defaultdict(list), False
        for source, outcome in decisions:
            by_line[source].append(outcome)
        for source, own in by_line.items():
            self.outcomes[source].add(repr(own))
            count, kinds = len(self.outcomes[source]), set(map(type, own))
            if count > 1 and kinds == {int} and source not in self.symbolic:
                self.symbolic.add(source)
            elif count > (1 if list in kinds else _MOST_OUTCOMES) and self.is_allowed:
                self.refused[source] = "This needs a value of the batch, which keeps changing"
            else:
                continue
            self.is_needed = is_changed = True
        return is_changed
