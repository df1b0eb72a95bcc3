"""The names in the code that ran, which bound the attributes and globals that it read."""

import dis
from itertools import pairwise
from types import CodeType

# Code that uses one of these may read an attribute without naming it.
_REFLECTION = frozenset(("getattr", "vars", "__dict__", "attrgetter", "asdict", "astuple"))
_MEASURES = ("shape", "size", "ndim", "dtype", "__len__")
_LOADS = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_GLOBAL", "LOAD_DEREF", "LOAD_NAME")


class CodeNames:
    def __init__(self) -> None:
        self.loaded: set[str] = set()  # by the user's code
        self.whole: set[str] = set()  # those of which it may have taken more than the size
        self._all: set[str] = set()  # in any code
        self._reflects = False

    def add(self, code: CodeType, is_users: bool) -> None:
        strings = {each for each in code.co_consts if type(each) is str}
        self._all.update(code.co_names, strings)
        if not is_users:
            return
        self._reflects |= not _REFLECTION.isdisjoint(code.co_names)
        self.loaded |= strings
        self.whole |= strings
        steps = [each for each in dis.get_instructions(code) if each.opname != "PRECALL"]
        is_in_len = False
        for step, after in pairwise(steps):
            if step.opname in _LOADS:
                self.loaded.add(step.argval)
                is_counted = is_in_len and after.opname.startswith("CALL")
                if not (is_counted or (after.opname in _LOADS and after.argval in _MEASURES)):
                    self.whole.add(step.argval)
            is_load = step.opname.startswith("LOAD_")
            is_in_len = is_load and (is_in_len or step.argval == "len")

    def may_read(self, attribute: str) -> bool:
        return self._reflects or attribute in self._all

    @staticmethod
    def globals_of(code: CodeType) -> set[str]:
        return {each.argval for each in dis.get_instructions(code) if "_GLOBAL" in each.opname}
