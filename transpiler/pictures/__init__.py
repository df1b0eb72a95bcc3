"""Pictures of a step, simulated or recorded: in the terminal, as SVG and as a Chrome trace."""

from passes.schedules.timeline import Span
from transpiler.pictures.svg import draw_svg
from transpiler.pictures.terminal import draw_terminal
from transpiler.pictures.trace import chrome_trace

__all__ = ["Span", "chrome_trace", "draw_svg", "draw_terminal"]
