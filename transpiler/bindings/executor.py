"""Runs a PIR program again and again, with its inputs and outputs shared rather than copied."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from paddle.base import core

from transpiler.bindings import lifetimes, pir
from transpiler.bindings.tensors import Tensor

Scope = Any

# By default ops race on a pool of threads. In program order on the calling thread they start
# sooner, random draws repeat, and memory is used as the passes planned.
_IN_ORDER = ("FLAGS_enable_pir_in_executor_trace_run", "FLAGS_new_executor_sequential_run")


@contextlib.contextmanager
def flags_set(settings: Mapping[str, object]) -> Iterator[None]:
    flags = core.globals()
    before = {name: flags[name] for name in settings}
    for name, value in settings.items():
        flags[name] = value
    try:
        yield
    finally:
        for name, value in before.items():
            flags[name] = value


def ops_in_order() -> contextlib.AbstractContextManager[None]:
    return flags_set(dict.fromkeys(_IN_ORDER, True))


def tensors_in(scope: Scope, names: Iterable[str]) -> list[Tensor]:
    found = []
    for name in names:
        with contextlib.suppress(ValueError):  # it is a list of tensors
            found.append(scope.find_var(name).get_tensor())
    return found


class Executable:
    """Make and run it under `ops_in_order`. It finds persistent values in `scope`.

    Paddle reads the `first_flags` once, in the first run. `constants` are persistent values too.
    """

    def __init__(
        self,
        program: pir.Program,
        inputs: Sequence[str],
        outputs: Sequence[str],
        persistent: Iterable[str],
        scope: Scope,
        place: Any,
        first_flags: Mapping[str, object] | None = None,
        constants: Mapping[str, Tensor] | None = None,
    ) -> None:
        self._program, self._scope = program, scope.new_scope()
        self._inputs = [self._scope.var(name).get_tensor() for name in inputs]
        for name, tensor in (constants or {}).items():
            self._scope.var(name).get_tensor()._share_data_nocheck_with(tensor)
        job, where = core.Job("default"), core.Place()
        job.set_skip_gc_vars({*outputs, *persistent, *(constants or ())})
        where.set_place(place)
        plan = core.Plan([job], {"default": program})
        self._executor = [core.StandaloneExecutor(where, plan, self._scope)]  # `_free` empties it
        lifetimes.free_with(self, _free, self._executor, self._scope)
        self._first_flags = first_flags or {}
        self._output_names = outputs
        self._inner: Scope = None
        self._outputs: list[Tensor] | None = None

    def run(self, inputs: list[Tensor], state: Sequence[Tensor] = ()) -> list[Tensor]:
        """Empties `inputs`, so that each one's memory can be freed at its last use.

        `state` has the last inputs, which are persistent, and takes on any memory that they get.
        """
        for slot, tensor in zip(self._inputs, (*inputs, *state)):
            slot._share_data_nocheck_with(tensor)
        tensor = None
        inputs.clear()
        if self._outputs is None:
            with flags_set(self._first_flags):
                self._executor[0].run([], False)
        else:
            self._executor[0].run([], False)
        for tensor, slot in zip(reversed(state), reversed(self._inputs)):
            tensor._share_data_nocheck_with(slot)
        for slot in self._inputs:
            slot._clear()
        results = []
        if self._outputs is None:
            self._outputs = self._find_outputs()
        for slot in self._outputs:
            result = core.DenseTensor()
            if not slot._is_initialized() and min(slot.shape(), default=0) < 0:
                slot._set_dims([0])  # a kernel left it unset, and unknown sizes cannot be shared
            result._share_data_nocheck_with(slot)
            slot._clear()
            results.append(result)
        return results

    def temporaries(self) -> list[Tensor]:
        """The tensors of the program's own values, once it has run."""
        return [] if self._inner is None else tensors_in(self._inner, self._inner.local_var_names())

    def _find_outputs(self) -> list[Tensor]:
        (self._inner,) = self._scope._kids()
        # Python takes itself for the owner of the child scope, and would free it a second time.
        lifetimes.leak(self._inner)
        return [self._inner.find_var(name).get_tensor() for name in self._output_names]


def _free(executor: list[Any], scope: Scope) -> None:
    """An executor leaves its values behind in child scopes, which must outlive it."""
    executor.clear()
    scope.drop_kids()
    lifetimes.erase_variables(scope)
