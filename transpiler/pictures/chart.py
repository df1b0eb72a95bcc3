"""What all pictures share: rows, colours and names."""

from collections.abc import Iterable, Mapping

from passes.schedules.timeline import Span
from passes.sections import Section

TRANSFERS = (Section.SEND, Section.RECV)
Sublayers = Mapping[int | None, str] | None  # by stage, for a traced Layer

# What a kind means, and its shades: one for each stage of a rank, repeating.
_KINDS: dict[str, tuple[str, tuple[str, ...]]] = {
    Section.F: ("F: forward", ("#9cc7f0", "#5b9fe0", "#c9e1f7")),
    Section.B: ("B: input gradient", ("#9ddbb0", "#4fb877", "#cdeed8")),
    Section.W: ("W: weight gradient", ("#f9d58b", "#eeab3c", "#fceac4")),
    Section.BW: ("BW: backward", ("#9ddbb0", "#4fb877", "#cdeed8")),
    Section.WHOLE: ("whole: ops on all rows", ("#f2b8dc",)),
    Section.SEND: ("send", ("#b3b9c4",)),
    Section.RECV: ("receive", ("#ee8f8f",)),
}
_OTHER_SHADES = ("#c9b3ea",)


class Chart:
    """Spans by rank, in order of time, which starts at zero. Plain tuples will do for spans."""

    def __init__(
        self, spans: Iterable[Span], in_seconds: bool, sublayers: Sublayers = None
    ) -> None:
        self.sublayers = sublayers or {}
        ordered = sorted(map(Span._make, spans), key=lambda span: (span.rank, span.start))
        origin = min((span.start for span in ordered), default=0.0)
        self.rows: dict[int, list[Span]] = {}
        for span in ordered:
            shifted = Span(*span[:4], span.start - origin, span.end - origin)
            self.rows.setdefault(span.rank, []).append(shifted)
        self.length = max((span.end - origin for span in ordered), default=0.0)
        self._in_seconds = in_seconds
        self._kinds = {span.kind for span in ordered}
        self._chunk: dict[tuple[int, int | None], int] = {}
        for rank, row in self.rows.items():
            stages = sorted({span.stage for span in row if span.stage is not None})
            self._chunk.update({(rank, stage): chunk for chunk, stage in enumerate(stages)})

    def colour(self, span: Span) -> str:
        shades = _KINDS[span.kind][1] if span.kind in _KINDS else _OTHER_SHADES
        return shades[self._chunk.get((span.rank, span.stage), 0) % len(shades)]

    def legend(self) -> list[tuple[str, str]]:
        """The colour and the meaning of each kind that occurs."""
        occurring = (_KINDS[kind] for kind in _KINDS if kind in self._kinds)
        known = [(shades[0], meaning) for meaning, shades in occurring]
        others = sorted(self._kinds - _KINDS.keys())
        return [*known, (_OTHER_SHADES[0], ", ".join(others))] if others else known

    def time(self, value: float) -> str:
        if not self._in_seconds:
            return f"{value:,.10g}"
        return f"{value:.4g} s" if self.length >= 1 else f"{value * 1000:.4g} ms"


def describe(span: Span) -> str:
    """For example `F, stage 2, micro-batch 0`."""
    parts = {"stage": span.stage, "micro-batch": span.micro_batch}
    return ", ".join([span.kind, *(f"{name} {n}" for name, n in parts.items() if n is not None)])


def label(span: Span, room: float) -> str:
    """The fullest name that fits in `room` characters: `F12`, `12` or nothing."""
    number = "" if span.micro_batch is None else str(span.micro_batch)
    return next((text for text in (span.kind + number, number) if len(text) <= room), "")
