"""The IR: plain data that describes one training step on every rank of a pipeline.

A program is one list of ops. Each op belongs to a section, and a rank runs the ops of a section in
list order; the order between sections comes from `Section` and the schedule. A name is defined
once on a rank, unless an op lists it as both input and output and so overwrites it in place. The
same name on two ranks is two variables. All replicas run the same program, and so do all tensor
ranks.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from passes.mesh import Axes, Ring
from passes.schedules.tasks import Order, Schedule
from passes.sections import AFTER_TASKS, ONCE, TASKS, Section, SectionKey, StrEnum
from passes.sharding import OWN, UNSHARDED, Rows, Shard, Sharding

FORWARD, BACKWARD, OPTIMIZE = "forward", "backward", "optimize"
# The role that ops have in each section, where it is not FORWARD. Transfers may have either.
ROLES: dict[Section | None, str] = dict.fromkeys((Section.B, Section.BW, Section.W), BACKWARD)
ROLES.update(dict.fromkeys(set(AFTER_TASKS) - {Section.METRICS}, OPTIMIZE))

EVERYWHERE = -1  # the stage mark of "gpu:all"
ATTENTION = "attention"  # an `Op.part_of`

# Scalars that the runtime gives each micro-batch. With n rows in it:
REPLICA_SHARE = "@replica_share"  # n / the replica's rows
GLOBAL_SHARE = "@global_share"  # n / the rows of all replicas that share a gradient
ROW_FACTOR = "@row_weight"  # GLOBAL_SHARE * micro-batches * replicas: 1 when all are equal
ROWS = "@rows"  # n
REPLICA_ROWS, GLOBAL_ROWS = "@replica_rows", "@global_rows"  # these last for the whole step
ROW_SCALARS = (REPLICA_SHARE, GLOBAL_SHARE, ROW_FACTOR)
ROW_COUNTS = (ROWS, REPLICA_ROWS, GLOBAL_ROWS)

OPAQUE = "opaque"  # the dtype of a control-flow stack or tensor array, which cannot leave a section
_MOST_DIMS = 9  # of a tensor of Paddle's
NARROW = ("bfloat16", "float16")

_ITEM_BYTES = {
    **dict.fromkeys(("bool", "int8", "uint8"), 1),
    **dict.fromkeys((*NARROW, "int16"), 2),
    **dict.fromkeys(("float64", "int64", "complex64"), 8),
    "complex128": 16,
}


@dataclass(frozen=True, slots=True)
class Type:
    """A tensor's dtype and shape; -1 is a size known only at run time."""

    dtype: str
    shape: tuple[int, ...] = ()

    @property
    def is_static(self) -> bool:
        return -1 not in self.shape

    @property
    def is_float(self) -> bool:
        return "float" in self.dtype or "complex" in self.dtype

    @property
    def holds_sizes(self) -> bool:
        """Whether it could be a size, a shape, or a fact about one."""
        is_short = self.is_static and self.size <= _MOST_DIMS
        return is_short and self.dtype in ("int32", "int64", "bool")

    @property
    def is_narrow(self) -> bool:
        return self.dtype in NARROW

    @property
    def widened(self) -> Type:
        """float32 in the place of a 16-bit float."""
        return Type("float32", self.shape) if self.is_narrow else self

    @property
    def is_scalar(self) -> bool:
        return all(size == 1 for size in self.shape)

    @property
    def item_bytes(self) -> int:
        return _ITEM_BYTES.get(self.dtype, 4)

    @property
    def size(self) -> int:
        """The number of elements, with unknown sizes counted as 1."""
        return abs(math.prod(self.shape))

    def __str__(self) -> str:
        return f"{self.dtype}[{','.join(map(str, self.shape))}]"


def row_types(loss: Type | None) -> dict[str, Type]:
    """The types of the scalars that the runtime gives. Shares are as precise as the loss."""
    share = Type("float64" if loss and loss.dtype == "float64" else "float32")
    return dict.fromkeys(ROW_SCALARS, share) | dict.fromkeys(ROW_COUNTS, Type("int64"))


class Trait(StrEnum):
    """What the compiler has noted of an op."""

    SNAPSHOT = "snapshot"  # it copies state that the forward pass goes on to change
    ONLY_STATISTICS = "overwrites_only_statistics"  # control flow that may run again
    ONE_DRAW = "one_draw"  # its random numbers are the same for the whole batch
    AMP = "amp"  # it works in 16 bits
    CAST = "cast"  # mixed precision has put it beside another op
    STAND_IN = "stand_in"  # traced on a CPU, where an accelerator would have one kernel for it
    MAY_BE_EMPTY = "may_be_empty"  # the data decides an operand's size, which may be 0
    EVERYWHERE = "everywhere"  # each stage that uses it is to get a copy
    OWN_BACKWARD = "own_backward"  # a backward op that runs a function of the user's
    SIDE_LOSS = "side_loss"  # it adds to the loss what a Python layer's backward had injected
    SYNCHRONISED = "synchronised"  # a batch norm whose last operands are all replicas' sums
    OVERLAPPED = "overlapped"  # a collective that is waited for only when its values are needed
    FAST_FORM = "fast_form"  # lowering builds it from other kernels


@dataclass(frozen=True, slots=True)
class Op:
    """One operation. An empty output name is a result that is not computed."""

    type: str
    inputs: tuple[str, ...] = ()
    outputs: tuple[str, ...] = ()
    attrs: Mapping[str, Any] = field(default_factory=dict)
    role: str = FORWARD
    section: Section | None = None
    stage: int | None = None
    rank: int | None = None  # the pipeline rank that runs it, if it belongs to no stage
    key: int | None = None  # names the Paddle op that it stands for; None if a pass made it
    forward: int | None = None  # for a backward op, the key of its forward op
    source: str | None = None  # the user's file and line
    random: bool = False
    peer_stage: int | None = None  # the other end of its transfer
    traits: frozenset[Trait] = frozenset()
    sublayer: str | None = None  # the path of the traced Layer that made it
    slots: tuple[str, ...] = ()  # of a forward op: Paddle's names for its inputs, then its outputs
    part_of: str | None = None  # of a forward op: the function of Paddle's that spelt it out
    no_gradient: tuple[int, ...] = ()  # of a forward op: the inputs that can never have one
    # Under mixed precision, the dtype in which its kernel has each input and output. It is "" for
    # those that the imported graph stores so.
    casts: tuple[str, ...] = ()

    @property
    def origin(self) -> str:
        """Where it comes from, for a message: "train.py:41 in blocks.3.attention"."""
        return " in ".join(filter(None, (self.source, self.sublayer)))

    @property
    def section_key(self) -> SectionKey:
        stage = self.stage if self.section in TASKS else None
        return SectionKey(self.section, stage, self.peer_stage)

    @property
    def overwrites(self) -> tuple[str, ...]:
        return tuple(name for name in self.outputs if name in self.inputs)

    def reading(self, names: Mapping[str, str]) -> Op:
        """This op with its inputs renamed."""
        if names.keys().isdisjoint(self.inputs):
            return self
        return replace(self, inputs=tuple(names.get(name, name) for name in self.inputs))

    def beside(self, type: str, inputs: Iterable[str], *outputs: str, **attrs: Any) -> Op:
        """A new op in the same section, on the same rank."""
        return Op(
            type, tuple(inputs), outputs, attrs, self.role, self.section, self.stage, self.rank
        )


@dataclass(frozen=True, slots=True)
class State:
    """A tensor that lives in the scope from step to step."""

    kind: str  # "parameter", "buffer" or "optimizer"
    stage: int | None = None  # the guard that it was created under
    on_host: bool = False


@dataclass(frozen=True, slots=True)
class Scaling:
    """The values by which passes scale the gradients."""

    factor: str | None = None  # what a micro-batch's gradient counts for
    may_be_zero: bool = False  # and then its gradient is left out, NaN or not
    divisor: str | None = None  # the factor's mean over micro-batches and replicas, unless it is 1
    loss_scale: str | None = None
    found_inf: str | None = None  # 1 after a step that overflowed on any rank, and else 0


@dataclass(frozen=True)
class Program:
    """A training step, at any point between import and lowering."""

    ops: tuple[Op, ...]
    types: Mapping[str, Type]
    feeds: tuple[str, ...] = ()
    state: Mapping[str, State] = field(default_factory=dict)
    startup: tuple[Op, ...] = ()
    marks: frozenset[int] = frozenset()  # the stage numbers that the user named
    loss: str | None = None
    loss_gradient: str | None = None  # the seed of the backward pass
    gradients: Mapping[str, str] = field(default_factory=dict)  # what updates each parameter
    # Passes fill in the rest.
    schedule: Schedule | None = None
    # Of the state, and of each value that some axis cuts. Types are always those of the whole.
    shardings: Mapping[str, Sharding] = field(default_factory=dict)
    rings: tuple[Ring, ...] = ()
    orders: tuple[Order, ...] = ()
    # For a value of the user's that was rewritten, the values that a fetch of it can return.
    aliases: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    scaling: Scaling = Scaling()
    # The state that a Layer puts in the scope before the startup program runs.
    given: frozenset[str] = frozenset()
    # The blocks of control flow, for analysis only. An op's `forward` is the key of the op that
    # holds it. A block starts with "enter", which names that op's inputs and then the block's
    # arguments, and ends with "yield", which has its results and then the inputs' last values.
    # The yield's attribute "saved" names what a Python layer keeps for its backward block.
    inner: tuple[Op, ...] = ()
    primals: Mapping[str, str] = field(default_factory=dict)  # what each gradient is of
    batch_axes: Mapping[str, int | None] = field(default_factory=dict)  # as the user gave them

    @property
    def placement(self) -> tuple[int, ...]:
        assert self.schedule is not None, "stages have no ranks before the schedule is chosen"
        return self.schedule.placement

    @property
    def ranks(self) -> int:
        """The number of pipeline ranks."""
        assert self.schedule is not None
        return len(self.schedule.ranks)

    def batch_axis(self, feed: str) -> int | None:
        return self.batch_axes.get(feed, 0)

    @functools.cached_property
    def holders(self) -> Mapping[str, tuple[int, ...]]:
        """The pipeline ranks of the state that has been placed."""
        return {name: each.pipeline for name, each in self.shardings.items() if each.pipeline}

    def sharding_of(self, name: str) -> Sharding:
        return self.shardings.get(name, UNSHARDED)

    def is_distributed(self, name: str) -> bool:
        """Whether each replica has its own."""
        return self.sharding_of(name).data is OWN

    def has_own_rows(self, name: str) -> bool:
        """Whether each replica has only its own rows of a value of the whole batch."""
        return isinstance(self.sharding_of(name).data, Rows)

    def draws_alike(self, op: Op) -> bool:
        """Whether its random numbers are the same for all micro-batches and replicas."""
        is_once = op.role == OPTIMIZE or op.section in ONCE or Trait.ONE_DRAW in op.traits
        return is_once and not any(map(self.has_own_rows, op.outputs))

    def shards_on(self, axis: str) -> dict[str, Shard]:
        placements = ((name, each.on(axis)) for name, each in self.shardings.items())
        return {name: each for name, each in placements if isinstance(each, Shard)}

    def types_on(self, at: Axes) -> Mapping[str, Type]:
        """The types of what a rank has.

        Kernels cannot be trusted with no elements, so zeros stand in for an empty part.
        """
        parts = {}
        for name, sharding in self.shardings.items():
            if sharding.is_sharded:
                shape = list(sharding.local_shape(at, self.types[name].shape))
                for _, shard in sharding.shards():
                    shape[shard.dim] = shape[shard.dim] or 1
                parts[name] = Type(self.types[name].dtype, tuple(shape))
        return {**self.types, **parts} if parts else self.types

    def stages_on(self, pipeline_rank: int) -> list[int]:
        return [stage for stage, rank in enumerate(self.placement) if rank == pipeline_rank]

    def rank_of(self, op: Op) -> int:
        if op.rank is not None:
            return op.rank
        assert op.stage is not None, f"{op.type} has not been placed"
        return self.placement[op.stage]

    def with_ops(
        self, ops: Iterable[Op], types: Mapping[str, Type] | None = None, **changes: Any
    ) -> Program:
        """This program with other ops, and with `types` for the names that they add."""
        known = {**self.types, **types} if types else self.types
        return replace(self, ops=tuple(ops), types=known, **changes)


Pass = Callable[[Program], Program]
