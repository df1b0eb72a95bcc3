"""Notices ops that were built before `device_guard` began to leave marks."""

import linecache
import re
import warnings

from passes.errors import TranspileError, TranspileWarning
from transpiler.bindings import guards, pir
from transpiler.frontend.attributes import users_files

_GUARD = re.compile(r"\bdevice_guard\(")
_WAY_OUT = "Put `from transpiler import fleet` at the top of the script, before the model is built."


def check_marks_were_seen(main: pir.Program, world_size: int) -> None:
    """An unseen guard leaves no trace, so only the code that built the ops can tell of one.

    A world of one runs all stages in any case, and gets no more than a warning.
    """
    early = [op for op in guards.built_before_install(main) if op.name() != "pd_op.data"]
    if not early:
        return
    lines = {line for op in early for line in op.attrs().get("op_callstack", ())}
    guarded = sorted(filter(_uses_guards, users_files(lines)))
    if guarded and world_size > 1:
        raise TranspileError(
            "The model was built before transpiler.fleet was imported, so its device_guard marks "
            f"are lost. {_WAY_OUT}",
            guarded[0],
        )
    warnings.warn(
        "The model was built before transpiler.fleet was imported, so any device_guard marks in "
        f"it are lost. {_WAY_OUT}",
        TranspileWarning,
        stacklevel=3,
    )


def _uses_guards(file: str) -> bool:
    code = (line.partition("#")[0] for line in linecache.getlines(file))
    return any(map(_GUARD.search, code))
