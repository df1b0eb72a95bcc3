"""Lets the command line stop a training script at its `minimize`."""

from __future__ import annotations

from typing import TYPE_CHECKING

from transpiler.cluster import session

if TYPE_CHECKING:
    from passes.settings import Settings
    from transpiler.frontend.program import Prepared


class Captured(BaseException):
    """Not an Exception, so that it passes through the script's own handlers."""

    def __init__(self, prepared: Prepared, settings: Settings) -> None:
        self.prepared, self.settings = prepared, settings


def offer(prepared: Prepared, settings: Settings) -> None:
    if session.current().offline:
        raise Captured(prepared, settings)
