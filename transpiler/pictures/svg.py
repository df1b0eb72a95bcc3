"""A timeline as a scalable picture."""

import math
from collections.abc import Iterable, Iterator
from html import escape

from passes.schedules.timeline import Span
from transpiler.pictures.chart import TRANSFERS, Chart, Sublayers, describe, label

_WIDTH, _LEFT, _RIGHT, _TOP, _BOTTOM = 1200, 70, 30, 44, 60
_ROW, _BAR, _TRANSFER_BAR = 32, 24, 4
_CHARACTER = 6.4  # about the width of a digit


def draw_svg(
    spans: Iterable[Span], title: str = "", in_seconds: bool = True, sublayers: Sublayers = None
) -> str:
    """One row for each rank, with transfers in a thin lane below it. Bars have tooltips."""
    chart = Chart(spans, in_seconds, sublayers)
    scale = (_WIDTH - _LEFT - _RIGHT) / chart.length if chart.length else 0.0
    axis = _TOP + _ROW * len(chart.rows)
    height = axis + _BOTTOM
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{_WIDTH}" height="{height}" '
        f'viewBox="0 0 {_WIDTH} {height}" font-family="sans-serif" font-size="12" fill="#1f2328">',
        f'<rect width="{_WIDTH}" height="{height}" fill="white"/>',
        _text(_LEFT, 26, title, 'font-size="15" font-weight="bold"'),
    ]
    for time in _ticks(chart.length):
        x = _LEFT + time * scale
        parts.append(f'<path d="M{x:.2f} {_TOP - 4}V{axis}" stroke="#d8dce1"/>')
        parts.append(_text(x, axis + 14, chart.time(time), 'text-anchor="middle" fill="#59636e"'))
    for index, (rank, row) in enumerate(chart.rows.items()):
        top = _TOP + _ROW * index
        parts.append(_text(_LEFT - 8, top + 16, f"rank {rank}", 'text-anchor="end"'))
        for span in row:
            parts += _bar(chart, span, top, scale)
    x = float(_LEFT)
    for colour, meaning in chart.legend():
        parts.append(f'<rect x="{x:.0f}" y="{axis + 31}" width="14" height="14" fill="{colour}"/>')
        parts.append(_text(x + 20, axis + 42, meaning))
        x += 44 + _CHARACTER * len(meaning)
    note = "Numbers are micro-batches. A rank's stages differ in shade."
    parts.append(_text(_WIDTH - _RIGHT, axis + 42, note, 'text-anchor="end" fill="#59636e"'))
    return "\n".join([*parts, "</svg>\n"])


def _bar(chart: Chart, span: Span, top: int, scale: float) -> Iterator[str]:
    x, width = _LEFT + span.start * scale, (span.end - span.start) * scale
    transfer = span.kind in TRANSFERS
    y, height = (top + _BAR + 1, _TRANSFER_BAR) if transfer else (top, _BAR)
    where = f" ({chart.sublayers[span.stage]})" if span.stage in chart.sublayers else ""
    tooltip = f"{describe(span)}{where}: {chart.time(span.start)} to {chart.time(span.end)}"
    gap = min(0.8, width / 5)
    yield (
        f'<rect x="{x:.2f}" y="{y}" width="{width - gap:.2f}" height="{height}" '
        f'fill="{chart.colour(span)}"><title>{escape(tooltip)}</title></rect>'
    )
    text = "" if transfer else label(span, (width - gap) / _CHARACTER)
    if text:
        style = 'font-size="10" text-anchor="middle" pointer-events="none"'
        yield _text(x + (width - gap) / 2, top + 16, text, style)


def _text(x: float, y: float, text: str, attributes: str = "") -> str:
    return f'<text x="{x:.2f}" y="{y}" {attributes}>{escape(text)}</text>'


def _ticks(length: float) -> list[float]:
    """At most a dozen round times from zero to `length`."""
    if length < 1e-300:
        return [0.0]
    power = 10.0 ** math.floor(math.log10(length / 10))
    step = next(power * factor for factor in (1, 2, 5, 10) if length / (power * factor) < 12)
    return [step * index for index in range(int(length / step) + 1)]
