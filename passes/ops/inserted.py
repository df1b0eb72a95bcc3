"""The ops that passes insert. Any other op without a key is one of Paddle's.

A declaration is a function. Its first parameter takes the declared type of the op's first result,
the other positional ones are the op's inputs, and the keyword-only ones its attributes. Its body is
the type rule: it returns the results' types, or None if they are whatever the program declares.
"""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from passes.ir import FORWARD, OPAQUE, Op, Trait, Type
from passes.mesh import AXIS_RINGS, GROUP_RING

_Function = TypeVar("_Function", bound=Callable[..., Any])

TRANSFERS = ("send_v2", "recv_v2")
IN_PLACE_COLLECTIVES = ("all_reduce", "broadcast", "all_gather_rows")
_ON_PARTS = ("all_gather", "all_gather_into", "reduce_scatter", "all_to_all")
ROUTING = ("route", "dispatch", "combine")
COLLECTIVES = (*IN_PLACE_COLLECTIVES, *_ON_PARTS, *ROUTING)
_BY_ROWS = ("cut_rows", "rescale", "own_share")  # they work on the data axis
RESHARDING = (
    *_ON_PARTS,
    *_BY_ROWS,
    "reshard",
    "view_shards",
)  # each result is an operand, placed otherwise
CONSUMING = ("reduce_scatter", "view_shards")  # their results take over their operands' memory
OFFLOADING = ("offload", "offload_into", "prefetch", "reload")  # their results are copies
HEADS = ("head_statistics", "head_loss", "head_grad")
COMMUNICATION = (*TRANSFERS, *COLLECTIVES)
GATES = ("skip_if", "skip_unless_due")  # each may end its section early
SYNCS = ("c_sync_calc_stream", "c_sync_comm_stream")
NO_VALUES = frozenset((*COMMUNICATION, *SYNCS, *GATES, "seed"))  # they compute nothing
_ON_ROWS = ("no_rows", "collect_rows", "keep_own_rows", "join_batch", "own_rows", "cut_rows")
ON_HOST = NO_VALUES.union(
    _ON_ROWS, OFFLOADING, ["zero_bucket", "view_shards"]
)  # the executor does not run these
DECLARED: dict[str, Callable[..., Any]] = {}


def is_declared(op: Op) -> bool:
    return op.key is None and op.type in DECLARED


def is_on_host(op: Op) -> bool:
    return op.type in ON_HOST or (op.type == "reshard" and bool(op.attrs.get("tokens")))


def axis_of(op: Op) -> str | None:
    """The axis on which an op changes the placement of its operands, if it does."""
    if op.type not in RESHARDING:
        return None
    if op.type in _BY_ROWS:
        return "data"
    along = (axis for axis, ring_id in AXIS_RINGS.items() if ring_id == op.attrs.get("ring_id"))
    return next(along, "data" if op.attrs.get("ring_id") == GROUP_RING else op.attrs.get("axis"))


def is_sum(op: Op) -> bool:
    return op.type == "all_reduce" and op.attrs.get("reduce", "sum") == "sum"


def sums_of(op: Op) -> int:
    """How many operands a synchronised op has after those of its original."""
    if Trait.SYNCHRONISED not in op.traits:
        return 0
    return 1 if op.role == FORWARD else 2


def result_types(op: Op, types: Mapping[str, Type]) -> Sequence[Type] | None:
    """Raises a TypeError if the op breaks its signature or its type rule."""
    declared = types[op.outputs[0]] if op.outputs and op.outputs[0] else Type(OPAQUE)
    found = DECLARED[op.type](declared, *[types[name] for name in op.inputs], **op.attrs)
    results: Sequence[Type] | None = [found] if isinstance(found, Type) else found
    if results is not None and len(results) != len(op.outputs):
        raise TypeError(f"it has {len(results)} results, not {len(op.outputs)}")
    return results


def check_types(op: Op, types: Mapping[str, Type]) -> None:
    for name, result in zip(op.outputs, result_types(op, types) or ()):
        if name and not agree(result, types[name]):
            raise TypeError(f"`{name}` is {result}, but is declared as {types[name]}")


class Implementations(dict[str, Callable[..., Any]]):
    """What the inserted ops do in one domain, such as PIR values or the verifier's terms."""

    def __init__(self, **functions: Callable[..., Any]) -> None:
        for name, function in functions.items():
            self.add(function, name)

    def add(self, function: _Function, name: str = "") -> _Function:
        """The function takes a context, the op's inputs and then all of its attributes."""
        name = name or function.__name__
        declared, given = inspect.getfullargspec(DECLARED[name]), inspect.signature(function)
        bind = given.bind_partial if declared.varargs else given.bind
        bind(*declared.args, **dict.fromkeys(declared.kwonlyargs))
        self[name] = function
        return function

    def apply(self, op: Op, context: Any, operands: Sequence[Any]) -> Any:
        defaults = DECLARED[op.type].__kwdefaults__ or {}
        return self[op.type](context, *operands, **{**defaults, **op.attrs})


def _declare(function: _Function) -> _Function:
    DECLARED[function.__name__] = function
    return function


def agree(a: Type, b: Type) -> bool:
    sizes = (m == n or -1 in (m, n) for m, n in zip(a.shape, b.shape))
    return a == b or (a.dtype == b.dtype and len(a.shape) == len(b.shape) and all(sizes))


def _computed_in(result: Type, x: Type, *scalars: Type) -> Type:
    """The operands are cast to the result's dtype, which must keep their fractions."""
    if not result.is_float and any(operand.is_float for operand in (x, *scalars)):
        raise TypeError(f"it would round its operands to {result.dtype}")
    if any(scalar.size != 1 for scalar in scalars):
        raise TypeError(f"it needs one number, not {max(scalars, key=lambda each: each.size)}")
    return Type(result.dtype, x.shape)


def _targets_among(tensors: Sequence[Type]) -> Sequence[Type]:
    targets, sources = tensors[: len(tensors) // 2], tensors[len(tensors) // 2 :]
    if targets != sources:
        raise TypeError("it needs a source of the same type for each target")
    return targets


@_declare
def fill_constant(result: Type, *, value: float) -> Type:
    return result


@_declare
def fill_(result: Type, x: Type, *, value: float) -> Type:
    return x


@_declare
def assign(result: Type, x: Type) -> Type:
    return x


@_declare
def overwrite(result: Type, target: Type, x: Type) -> Type:
    """It converts between a 16-bit weight and its master."""
    return Type(target.dtype, x.shape) if target.widened.dtype == x.widened.dtype else x


@_declare
def convert(result: Type, x: Type) -> Type:
    """A copy with the result's dtype and shape."""
    if x.is_static and result.is_static and x.size != result.size:
        raise TypeError(f"{x} does not fit in {result}")
    return result


@_declare
def scale(result: Type, x: Type, *, scale: float, bias: float = 0.0) -> Type:
    return x


@_declare
def reciprocal(result: Type, x: Type) -> Type:
    return x


@_declare
def weigh(result: Type, x: Type, factor: Type) -> Type:
    """x * factor, and zero if the factor is, whatever x."""
    return _computed_in(result, x, factor)


@_declare
def ratio(result: Type, x: Type, divisor: Type) -> Type:
    """x / divisor, and zero if the divisor is."""
    return _computed_in(result, x, divisor)


@_declare
def accumulate(result: Type, total: Type, x: Type, gate: Type | None = None) -> Type:
    """total += x, unless the gate is zero."""
    return Type(_computed_in(total, x).dtype, total.shape)


@_declare
def addend(result: Type, x: Type, gate: Type | None = None) -> Type:
    """What `accumulate` would add, in memory of its own."""
    if not agree(_computed_in(result, x), result):
        raise TypeError(f"{x} cannot be added to {result}")
    return result


@_declare
def add_scalars(result: Type, *scalars: Type) -> Type:
    return _computed_in(result, Type(result.dtype), *scalars)


@_declare
def nonzero_or_one(result: Type, x: Type) -> Type:
    return x


@_declare
def count_nonzero(result: Type, x: Type) -> Type:
    return Type(result.dtype)


@_declare
def count_labels(result: Type, y: Type, weights: Type | None = None, *, ignore_index: int) -> Type:
    """What `nll_loss` divides by."""
    return Type(result.dtype)


@_declare
def count_elements(result: Type, x: Type) -> Type:
    return Type(result.dtype)


@_declare
def count_rows(result: Type, *masks: Type, factors: tuple[float, ...]) -> Type:
    """The weighted total of what each mask selects. A single number stands for as many rows."""
    return Type(result.dtype)


@_declare
def scale_size(result: Type, x: Type, own: Type, rows: Type, *, powers: tuple[int, ...]) -> Type:
    """Sizes of a micro-batch with `own` rows, as those of a batch: x * (rows / own) ** powers."""
    return x


@_declare
def batch_size(
    result: Type, rows: Type, *, factors: tuple[int, ...], powers: tuple[int, ...]
) -> Type:
    """factors * rows ** powers."""
    return result


@_declare
def no_rows(result: Type, *, axis: int, blocks: int) -> Type:
    """An empty list of a value's micro-batches. They have `blocks` runs of rows along `axis`."""
    return result


@_declare
def collect_rows(result: Type, parts: Type, x: Type) -> Type:
    """Adds a micro-batch to the list."""
    return parts


@_declare
def all_gather_rows(result: Type, parts: Type, *, ring_id: int) -> Type:
    """Adds the other replicas' micro-batches."""
    return parts


@_declare
def keep_own_rows(result: Type, parts: Type) -> Type:
    """In the place of `all_gather_rows`: the other replicas' micro-batches stay with them."""
    return parts


@_declare
def join_batch(result: Type, parts: Type) -> Type:
    """The list as one tensor, with its rows in the batch's order."""
    return parts


@_declare
def own_rows(result: Type, x: Type, parts: Type | None = None, *, axis: int, blocks: int) -> Type:
    """This micro-batch's part of a whole batch's value: as in `parts`, or by its share of rows."""
    return Type(x.dtype, (*x.shape[:axis], -1, *x.shape[axis + 1 :]))


@_declare
def check_finite_and_unscale(result: Type, *inputs: Type) -> Sequence[Type]:
    """Takes the gradients, the flag to set if one is not finite, and the scale to divide by."""
    return inputs[:-1]


@_declare
def update_loss_scaling(result: Type, *inputs: Type, **rules: float) -> Sequence[Type]:
    """Takes the scale, the two counts of steps, and the flag. `rules` are in Paddle's order."""
    return inputs[:3]


@_declare
def linear(result: Type, x: Type, weight: Type, bias: Type) -> Type:
    return Type(x.dtype, (*x.shape[:-1], *bias.shape))


@_declare
def bias_gradient(result: Type, gradient: Type) -> Type:
    return Type(gradient.dtype, gradient.shape[-1:])


@_declare
def fast_layer_norm_grad(result: Type, *inputs: Type, epsilon: float) -> Sequence[Type]:
    """Takes x, the gain, the bias, the mean, the variance and the incoming gradient."""
    return inputs[:3]


@_declare
def fast_gain_grad(result: Type, x: Type, gain: Type, gradient: Type) -> Sequence[Type]:
    """The gradients of a product with a vector along the last axis, as in RMS norm."""
    return x, gain


@_declare
def fast_adam(
    result: Type, *inputs: Type, beta1: float, beta2: float, epsilon: float, decay: float
) -> Sequence[Type]:
    """Takes the parameter, its gradient, the rate, two moments and two powers of beta."""
    return [inputs[0], *inputs[3:]]


@_declare
def reshard(
    result: Type, x: Type, *, axis: str, partial: bool = False, tokens: bool = False
) -> Type:
    """Changes a value's placement on an axis with no communication.

    It copies this rank's part out of a whole value. With `partial`, it makes a partial sum: a part
    in its place among zeros, or a whole value on the first rank and zeros on the others.
    The host does it for `tokens`, whose number may change from step to step.
    """
    return x


@_declare
def view_shards(result: Type, *tensors: Type, axis: str) -> Sequence[Type]:
    """This rank's part of each whole value, with no copy where the part is contiguous."""
    return tensors


@_declare
def cut_rows(result: Type, x: Type) -> Type:
    """A copy of this replica's rows of a whole batch's value."""
    return x


@_declare
def rescale(result: Type, rows: Type, of: Type, x: Type, *, powers: tuple[int, ...]) -> Type:
    """x * (rows / of) ** powers, with a power for each element or one for all."""
    return x


@_declare
def own_share(result: Type, x: Type) -> Type:
    """A partial sum as it is, to be added up with the gradients that it goes into."""
    return x


@_declare
def batch_moments(result: Type, x: Type, *, channels: int, epsilon: float) -> Type:
    """For each place along the dim `channels`: how many elements, their sum, and their squares'."""
    return Type("float64", (3, x.shape[channels]))


@_declare
def batch_gradient_sums(
    result: Type, x: Type, gradient: Type, moments: Type, *, channels: int, epsilon: float
) -> Type:
    """For each channel: the sum of the gradient, and that of its product with the normalised x."""
    return Type("float64", (2, x.shape[channels]))


@_declare
def softmax_statistics(result: Type, logits: Type, labels: Type, *, ignore_index: int) -> Type:
    """For each row: the label's logit if this tensor rank has it, and a log-sum-exp for each."""
    dtype = "float64" if logits.dtype == "float64" else "float32"
    return Type(dtype, (*logits.shape[:-1], result.shape[-1]))


@_declare
def split_cross_entropy(
    result: Type, logits: Type, labels: Type, statistics: Type, *, ignore_index: int
) -> Sequence[Type]:
    """The softmax of this tensor rank's classes, and the loss, from all ranks' statistics."""
    return Type(result.dtype, logits.shape), Type(result.dtype, (*logits.shape[:-1], 1))


@_declare
def head_statistics(
    result: Type, weight: Type, x: Type, labels: Type, bias: Type | None = None, **head: Any
) -> Type:
    """As `softmax_statistics`, of logits that it computes in chunks."""
    return Type(result.widened.dtype, (*labels.shape[:-1], result.shape[-1]))


@_declare
def head_loss(result: Type, labels: Type, statistics: Type, **head: Any) -> Type:
    return Type(result.dtype, labels.shape)


@_declare
def head_grad(result: Type, *inputs: Type, **head: Any) -> None:
    """Takes the weight, x, the labels, the statistics, the loss's gradient and any bias."""


@_declare
def zero_bucket(result: Type) -> None:
    """Its results are zeros, side by side in one buffer that is kept from step to step."""


@_declare
def offload(result: Type, *tensors: Type) -> Sequence[Type]:
    """Starts a copy of each to the host."""
    return tensors


@_declare
def offload_into(result: Type, *tensors: Type) -> Sequence[Type]:
    """Takes state that is kept on the host, and then the value on the device to store in each."""
    return _targets_among(tensors)


@_declare
def prefetch(result: Type, *tensors: Type) -> Sequence[Type]:
    """Starts a copy of each from the host to the device."""
    return tensors


@_declare
def reload(result: Type, *tensors: Type) -> Sequence[Type]:
    """The copies that `prefetch` has started, once they have arrived."""
    return tensors


@_declare
def send_v2(result: Type, *tensors: Type, ring_id: int, peer: int) -> Sequence[Type]:
    return ()


@_declare
def recv_v2(result: Type, *, ring_id: int, peer: int) -> None:
    """Its results have the types of what the peer sends."""


@_declare
def all_reduce(
    result: Type, *tensors: Type, ring_id: int, reduce: str = "sum", wire_dtype: str | None = None
) -> Sequence[Type]:
    return tensors


@_declare
def broadcast(result: Type, *tensors: Type, ring_id: int, root: int) -> Sequence[Type]:
    return tensors


@_declare
def all_gather(result: Type, *parts: Type, ring_id: int) -> Sequence[Type]:
    return parts


@_declare
def all_gather_into(result: Type, *tensors: Type, ring_id: int) -> Sequence[Type]:
    """Takes the whole tensors to overwrite, and then this rank's part for each."""
    return _targets_among(tensors)


@_declare
def reduce_scatter(
    result: Type, *tensors: Type, ring_id: int, wire_dtype: str | None = None
) -> Sequence[Type]:
    """This rank's part of each sum."""
    return tensors


@_declare
def all_to_all(result: Type, x: Type, *, ring_id: int) -> Type:
    """This rank's part along another dim."""
    return x


@_declare
def route(result: Type, experts: Type | None = None, *, ring_id: int, replicas: int) -> None:
    """Tells each replica how many rows its experts get. A replica without rows gives no operand.

    Its results are the route, with the type of a count for each expert, and the numbers of the
    experts of the rows that arrive, among this replica's own.
    """


@_declare
def dispatch(result: Type, route: Type, x: Type | None = None, *, ring_id: int) -> Type:
    """Sends each row to its expert's replica, and puts those that arrive in the experts' order."""
    return x or result


@_declare
def combine(result: Type, route: Type, x: Type, *, ring_id: int) -> Type:
    """The reverse."""
    return x


@_declare
def gated(result: Type, x: Type, gate: Type) -> Type:
    """A gradient that has the gate as a factor, with zeros for its NaN if that is zero."""
    return x


@_declare
def c_sync_calc_stream(result: Type, *tensors: Type) -> None:
    """Waits for the compute stream. As in Paddle, it lists what it is for, and touches nothing."""


@_declare
def c_sync_comm_stream(result: Type, *tensors: Type, ring_id: int) -> None:
    """Waits for all that was issued on a ring."""


@_declare
def seed(result: Type, *, stream: int, shared: bool, split: tuple[str, ...] = ()) -> None:
    """Seeds the generator from the step and, unless `shared`, the replica and micro-batch.

    Each rank on the axes `split` draws its own numbers.
    """


@_declare
def skip_if(result: Type, condition: Type) -> None:
    """Ends its section if the condition is not zero."""


@_declare
def skip_unless_due(result: Type, *, period: int, begin: int = 0) -> None:
    """Lets the first `begin` steps pass, and then every `period`-th."""
