"""A timeline as coloured text."""

from collections.abc import Iterable

from rich.text import Text

from passes.schedules.timeline import Span
from transpiler.pictures.chart import TRANSFERS, Chart, label


def draw_terminal(spans: Iterable[Span], width: int = 100, in_seconds: bool = True) -> Text:
    """One line for each rank, `width` columns wide. It stays readable without colour."""
    chart = Chart(spans, in_seconds)
    margin = len(f"rank {max(chart.rows, default=0)} ")
    columns = max(10, width - margin)
    picture = Text()
    for rank, row in chart.rows.items():
        picture.append(f"rank {rank}".ljust(margin))
        picture.append(_line(chart, row, columns))
        picture.append("\n")
    picture.append(" " * margin + "0" + chart.time(chart.length).rjust(columns - 1) + "\n", "dim")
    for colour, meaning in chart.legend():
        picture.append(f" {meaning} ", f"black on {colour}")
        picture.append(" ")
    picture.append("· idle", "dim")
    return picture


def _line(chart: Chart, row: list[Span], columns: int) -> Text:
    scale = columns / chart.length if chart.length else 0.0
    cells = [("·", "dim")] * columns
    # Compute is painted last: a transfer shows only where the rank does nothing else.
    for span in sorted(row, key=lambda span: span.kind not in TRANSFERS):
        first, last = round(span.start * scale), round(span.end * scale)
        room = last - first
        if span.kind in TRANSFERS:
            text = "~" * room
        else:
            text = label(span, room)
            text = (text if text.startswith(span.kind) else span.kind[:1]).ljust(room)[:room]
        cells[first:last] = [(each, f"black on {chart.colour(span)}") for each in text]
    return Text.assemble(*cells)
