"""Says where in a step one of Paddle's errors happened."""

import re

from passes.errors import TranspileError
from transpiler.frontend.attributes import source_line

_CAUSE = re.compile(r"^\s*(\w+Error: .*)", re.MULTILINE)  # follows the op's call stack


def locate(error: Exception, task: str) -> None:
    """Puts the task, the user's line and the cause on the message's first line. The type stays."""
    if isinstance(error, TranspileError) or [*map(type, error.args)] != [str]:
        return
    text = error.args[0]
    frames = (f"  {line.strip()}" for line in text.splitlines())
    line, cause = source_line(list(frames)), _CAUSE.search(text)
    where = f"In {task}" + (f", at {line}" if line else "")
    error.args = (f"{where}: {cause[1]}\n\n{text}" if line and cause else f"{where}: {text}",)
