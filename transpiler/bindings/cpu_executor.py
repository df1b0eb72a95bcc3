"""Spares a program on the CPU most of the cost of freeing and allocating its tensors."""

from collections.abc import Collection, Mapping, Sequence

import paddle
from paddle.base import core

from transpiler.bindings import pir
from transpiler.bindings.executor import Executable, Scope
from transpiler.bindings.tensors import Tensor

# A thread frees dead tensors, and waking it for each one costs a small model a quarter of its
# time. So it gets them in batches, of a size that a program's first run fixes. Below 0, never.
_GARBAGE_BATCH = "FLAGS_eager_delete_tensor_gb"
_GARBAGE_PER_OP, _MOST_GARBAGE = 64 << 10, 8 << 20
_MOST_RUNS_PER_BATCH = 8
_RUNS_BEFORE_KEEPING = 8  # with the same sizes; it takes a second executor

Sizes = list[int]  # the elements of each input


class CpuExecutable:
    """A program whose tensors all fit its allowance of garbage keeps them from run to run.

    The programs of a section share one allowance, of which it has `share`. With
    `is_steady`, its values are dense, and none is a selection of a size that the data decides.
    """

    def __init__(
        self,
        program: pir.Program,
        inputs: Sequence[str],
        outputs: Sequence[str],
        persistent: Collection[str],
        scope: Scope,
        share: float,
        is_steady: bool,
        constants: Mapping[str, Tensor] | None = None,
    ) -> None:
        self._arguments = inputs, outputs, persistent, scope, paddle.CPUPlace()
        self._constants = constants
        self._program, self._allowance = program, int(_MOST_GARBAGE * share)
        # A branch or a loop collects its own garbage, which no ballast reaches.
        has_blocks = any(op.num_regions() for op in program.global_block().ops)
        self._may_keep = is_steady and not has_blocks
        self._keeping: _Keeping | None = None
        self._latest: Sizes = []  # and how many runs in a row have had them
        self._streak = 0
        garbage = min(program.num_ops() * _GARBAGE_PER_OP, self._allowance)
        if not has_blocks:
            _add_ballast(program, garbage // _MOST_RUNS_PER_BATCH)
        flags = {} if has_blocks else {_GARBAGE_BATCH: garbage / 2**30}
        self._freeing = Executable(program, *self._arguments, flags, constants)

    def run(self, inputs: list[Tensor], state: Sequence[Tensor] = ()) -> list[Tensor]:
        if not self._may_keep:
            return self._freeing.run(inputs, state)
        sizes = [*map(core.DenseTensor._numel, inputs)]
        if self._keeping and sizes == self._keeping.sizes:
            return self._keeping.run(inputs, state)
        results = self._freeing.run(inputs, state)
        self._streak = self._streak + 1 if sizes == self._latest else 1
        self._latest = sizes
        if self._streak == _RUNS_BEFORE_KEEPING and self._is_small():
            flags = {_GARBAGE_BATCH: -1.0}
            arguments = self._program, *self._arguments, flags, self._constants
            self._keeping = self._keeping or _Keeping(*arguments)
            self._keeping.start_over(sizes)
        return results

    def _is_small(self) -> bool:
        """A freed tensor still has its shape."""
        return sum(map(_bytes_of, self._freeing.temporaries())) <= self._allowance


class _Keeping(Executable):
    """A kernel writes into the memory that its result had before, if that is still there."""

    sizes: Sizes  # for which the temporaries are known to be small
    _shared: list[Tensor] | None = None  # the temporaries whose memory is not theirs alone

    def start_over(self, sizes: Sizes) -> None:
        for tensor in self.temporaries():
            tensor._clear()
        self.sizes, self._shared = sizes, None

    def run(self, inputs: list[Tensor], state: Sequence[Tensor] = ()) -> list[Tensor]:
        given = [*inputs, *state] if self._shared is None else []
        results = super().run(inputs, state)
        if self._shared is None:
            theirs = [_span(each) for each in (*given, *results) if each._is_initialized()]
            own = ((each, _span(each)) for each in self.temporaries() if each._is_initialized())
            self._shared = [
                each
                for each, (a, b) in own
                if any(a <= stop and start <= b for start, stop in theirs)
            ]
        for tensor in self._shared:
            tensor._clear()
        return results


def _bytes_of(tensor: Tensor) -> int:
    return max(tensor._numel(), 0) * core.size_of_dtype(tensor._dtype())


def _span(tensor: Tensor) -> tuple[int, int]:
    return tensor._ptr(), tensor._ptr() + _bytes_of(tensor)


def _add_ballast(program: pir.Program, size: int) -> None:
    """Makes each run leave this much garbage, in memory that is never touched.

    A batch is measured in bytes of data, but even a scalar takes a page. Without ballast, the
    garbage of a program of small tensors grows to gigabytes before it fills one.
    """
    with paddle.pir.core.program_guard(program):
        pir.ops.empty([size], pir.data_type("uint8"), core.CPUPlace())
