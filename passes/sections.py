"""The parts of a step."""

from collections.abc import Sequence
from enum import Enum
from typing import NamedTuple

from passes.words import plural


class StrEnum(str, Enum):
    """Members equal their strings, and print as them."""

    __str__, __repr__ = str.__str__, str.__repr__


class Section(StrEnum):
    """In the order in which they run. docs/architecture.md says what each is for."""

    STARTUP = "startup"  # of `Program.startup`, whose ops name no section
    BEGIN = "begin"
    COUNT = "count"  # for each micro-batch, before the pipeline starts
    TOTAL = "total"
    RECV = "RECV"
    F = "F"
    WHOLE = "whole"  # once, on all rows, between the forward and the backward tasks
    B = "B"  # input gradients
    BW = "BW"
    W = "W"  # weight gradients
    SEND = "SEND"
    REDUCE = "reduce"
    METRICS = "metrics"
    UPDATE = "update"
    REPORT = "report"


F, B, W, BW = Section.F, Section.B, Section.W, Section.BW  # as the literature writes schedules
BEFORE_TASKS = (Section.BEGIN, Section.COUNT, Section.TOTAL)
TASKS = (Section.RECV, F, B, BW, W, Section.SEND)
AFTER_TASKS = (Section.REDUCE, Section.METRICS, Section.UPDATE, Section.REPORT)
ONCE = (Section.BEGIN, Section.TOTAL, Section.WHOLE, *AFTER_TASKS)


class SectionKey(NamedTuple):
    """Names one list of ops on a rank. Only a task has a stage, and only a transfer a peer."""

    section: Section | None
    stage: int | None = None
    peer_stage: int | None = None


def name_stages(stages: Sequence[int]) -> str:
    return f"{plural('stage', len(stages))} {', '.join(map(str, stages))}"
