"""Notes which way Python goes through the user's code."""

from types import FrameType
from typing import Any

from transpiler.tracing.callers import is_users


class PythonPath:
    """For `sys.settrace`. Two runs have the same `digest` if they took the same branches."""

    def __init__(self, also: Any = None) -> None:
        """`also` is another such function, which is to see each call begin."""
        self.digest, self._also = 0, also

    def __call__(self, frame: FrameType, event: str, argument: Any) -> Any:
        if self._also:
            self._also(frame, event, argument)
        if not is_users(frame) or frame.f_code.co_name == "__del__":
            return None
        frame.f_trace_opcodes = True  # a line may hold a branch
        return self._on_step

    def _on_step(self, frame: FrameType, event: str, argument: Any) -> Any:
        self.digest = hash((self.digest, frame.f_lasti))
        return self._on_step
