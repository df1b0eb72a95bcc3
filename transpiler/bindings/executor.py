"""Runs a PIR program again and again, with its inputs and outputs shared rather than copied."""

import contextlib
import ctypes
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import paddle
from paddle.base import core

from transpiler.bindings import pir
from transpiler.bindings.tensors import Tensor

Scope = Any

# By default ops race on a pool of threads. In program order on the calling thread they start
# sooner, random draws repeat, and memory is used as the passes planned.
_IN_ORDER = ("FLAGS_enable_pir_in_executor_trace_run", "FLAGS_new_executor_sequential_run")


# On the CPU a thread frees dead tensors, and waking it for each one costs a small model a quarter
# of its time. So it gets them in batches, of a size that a program's first run fixes.
_GARBAGE_BATCH = "FLAGS_eager_delete_tensor_gb"
_GARBAGE_PER_OP, _MOST_GARBAGE = 64 << 10, 8 << 20
_MOST_RUNS_PER_BATCH = 8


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


def _add_ballast(program: pir.Program, size: int) -> None:
    """Makes each run leave this much garbage, in memory that is never touched.

    A batch is measured in bytes of data, but even a scalar takes a page. Without ballast, the
    garbage of a program of small tensors grows to gigabytes before it fills one.
    """
    with paddle.pir.core.program_guard(program):
        pir.ops.empty([size], pir.data_type("uint8"), core.CPUPlace())


class Executable:
    """Make and run it under `ops_in_order`. It finds persistent values in `scope`.

    `among` is the number of programs in its section, which share one allowance of garbage.
    """

    def __init__(
        self,
        program: pir.Program,
        inputs: Sequence[str],
        outputs: Sequence[str],
        persistent: Iterable[str],
        scope: Scope,
        place: Any,
        among: int = 1,
    ) -> None:
        self._program, self._scope = program, scope.new_scope()
        self._inputs = [self._scope.var(name).get_tensor() for name in inputs]
        job, where = core.Job("default"), core.Place()
        job.set_skip_gc_vars({*outputs, *persistent})
        where.set_place(place)
        garbage = min(program.num_ops() * _GARBAGE_PER_OP, _MOST_GARBAGE // among)
        # A branch or a loop collects its own garbage, which no ballast reaches.
        has_blocks = any(op.num_regions() for op in program.global_block().ops)
        in_batches = where.is_cpu_place() and not has_blocks
        if in_batches:
            _add_ballast(program, garbage // _MOST_RUNS_PER_BATCH)
        plan = core.Plan([job], {"default": program})
        self._executor = core.StandaloneExecutor(where, plan, self._scope)
        self._first_flags = {_GARBAGE_BATCH: garbage / 2**30} if in_batches else {}
        self._output_names = outputs
        self._outputs: list[Tensor] | None = None

    def run(self, inputs: list[Tensor]) -> list[Tensor]:
        """Empties `inputs`, so that each one's memory can be freed at its last use."""
        for slot, tensor in zip(self._inputs, inputs):
            slot._share_data_nocheck_with(tensor)
        tensor = None
        inputs.clear()
        if self._outputs is None:
            with flags_set(self._first_flags):
                self._executor.run([], False)
        else:
            self._executor.run([], False)
        for slot in self._inputs:
            slot._clear()
        results = []
        for slot in self._outputs if self._outputs is not None else self._find_outputs():
            result = core.DenseTensor()
            if not slot._is_initialized() and min(slot.shape(), default=0) < 0:
                slot._set_dims([0])  # a kernel left it unset, and unknown sizes cannot be shared
            result._share_data_nocheck_with(slot)
            slot._clear()
            results.append(result)
        return results

    def _find_outputs(self) -> list[Tensor]:
        (inner,) = self._scope._kids()
        # Python takes itself for the owner of the child scope, and would free it a second time.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(inner))
        self._outputs = [inner.find_var(name).get_tensor() for name in self._output_names]
        return self._outputs
