import functools
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from passes.analysis.dataflow import producers
from passes.analysis.shapes import Shapes, infer_shapes
from passes.analysis.sizes import Extent, over
from passes.ir import ATTENTION, BACKWARD, Op, Program, Trait, Type

_WIDEST_HEAD, _HEAD_MULTIPLE = 256, 8  # of flash attention


@dataclass(frozen=True)
class FuseAttention:
    """Makes one op of each call of `scaled_dot_product_attention`, and one of its gradient.

    Paddle chooses that function's ops by the device and by its operands' type. A model that is
    built in float32 gets single ops, or a slower fused kernel on CUDA, and never flash attention.

    Before: s = matmul(scale(transpose(q)), transpose(k))    w = softmax(s)
            y = transpose(matmul(w, transpose(v)))
    After:  y, w = attention(q, k, v)
    """

    dtype: str | None = None  # under mixed precision, what attention computes in
    has_flash: bool = False  # the device has flash attention for that dtype
    on_cpu: bool = True

    def __call__(self, program: Program) -> Program:
        return _Fuser(program, self).run()


class _Call(NamedTuple):
    """q, k and v are [rows, tokens, heads, size]."""

    parts: Sequence[Op]  # the last one gives the result
    operands: tuple[str, ...]  # q, k, v, and perhaps a mask to add to the scores
    entries: Sequence[Op]  # the ops that read q, k and v
    attrs: dict[str, Any]


class _Fuser:
    def __init__(self, program: Program, settings: FuseAttention) -> None:
        self.program, self.settings = program, settings
        self.types, self.primals = dict(program.types), dict(program.primals)
        self.uses = Counter(name for op in program.ops for name in op.inputs)
        self.gradient_ops: dict[int | None, list[Op]] = defaultdict(list)
        for op in program.ops:
            if op.role == BACKWARD and op.forward is not None:
                self.gradient_ops[op.forward].append(op)
        self.replaced: dict[int | None, Op | None] = {}  # by key

    @functools.cached_property
    def shapes(self) -> Shapes:
        return infer_shapes(self.program)

    def run(self) -> Program:
        for call in filter(self._can_fuse, self._calls()):
            self._fuse(call)
        if not self.replaced:
            return self.program
        ops = filter(None, (self.replaced.get(op.key, op) for op in self.program.ops))
        return replace(self.program, ops=tuple(ops), types=self.types, primals=self.primals)

    def _calls(self) -> Iterator[_Call]:
        made_by = producers(op for op in self.program.ops if op.part_of == ATTENTION)
        for op in self.program.ops:
            if (call := _spelt_out(op, made_by)) or (
                (call := _memory_efficient(op)) and self._takes_flash(call)
            ):
                yield call

    def _backward(self, call: _Call) -> list[Op]:
        ops = (each for op in call.parts for each in self.gradient_ops[op.key])
        return sorted(ops, key=lambda op: op.key or 0)

    def _can_fuse(self, call: _Call) -> bool:
        q, k, v, *masks = (self.types[name].shape for name in call.operands)
        if not len(q) == len(k) == len(v) == 4 or 0 in (*q, *k) or not self._group(call):
            return False
        rows = {q[0], k[0], v[0], *(m[0] for m in masks if len(m) == 4 and m[0] != 1)}
        if len(rows) > 1 or any(len(mask) > 4 for mask in masks):
            return False
        ops = [*call.parts, *self._backward(call)]
        if any(Trait.MAY_BE_EMPTY in op.traits for op in ops):
            return False
        read_inside = Counter(name for op in ops for name in op.inputs)
        made = (name for op in ops for name in op.outputs)
        leaving = {name for name in made if self.uses[name] > read_inside[name]}
        return leaving <= {call.parts[-1].outputs[0], *self._gradients(call).values()}

    def _size(self, name: str, dim: int) -> Extent:
        declared = self.types[name].shape[dim]
        return declared if declared >= 0 else self.shapes.of[name][dim]

    def _group(self, call: _Call) -> int | None:
        """How many heads share each key and value, if that is known."""
        heads, keys, values = (self._size(name, 2) for name in call.operands[:3])
        group = over(heads, keys) if keys == values else None
        return group if isinstance(group, int) else None

    def _gradients(self, call: _Call) -> dict[int, str]:
        """Those of q, k and v that are computed, by the operand's position."""
        found: dict[int, str] = {}
        for position, (name, entry) in enumerate(zip(call.operands, call.entries)):
            made = (each for op in self.gradient_ops[entry.key] for each in op.outputs)
            own = (each for each in made if self.primals.get(each) == name)
            if gradient := next((each for each in own if each not in found.values()), None):
                found[position] = gradient
        return found

    def _takes_flash(self, call: _Call) -> bool:
        q, k, v, *masks = (self.types[name].shape for name in call.operands)
        size = q[-1]
        fits = 0 < size <= _WIDEST_HEAD and not size % _HEAD_MULTIPLE and size == k[-1] == v[-1]
        if not (self.settings.has_flash and fits) or any(mask[-1:] in ((), (1,)) for mask in masks):
            return False
        if not call.attrs["causal"]:
            return True
        # The kernel aligns a causal mask with the last key, and the other forms with the first.
        queries, keys = (self._size(name, 1) for name in call.operands[:2])
        return queries == keys and not masks

    def _fuse(self, call: _Call) -> None:
        last, backward = call.parts[-1], self._backward(call)
        result, gradients = last.outputs[0], self._gradients(call)
        flash = self.settings.dtype if self._takes_flash(call) else None
        attrs = call.attrs | ({"flash": flash} if flash else {"grouped": self._group(call) != 1})
        saved = {f"{result}@{name}": type for name, type in self._saved(call, attrs).items()}
        traits = frozenset([Trait.STAND_IN] if self.settings.on_cpu else [])
        has_mask = len(call.operands) > 3
        self.replaced.update((op.key, None) for op in (*call.parts, *backward))
        self.replaced[last.key] = replace(
            last,
            type="attention",
            inputs=call.operands,
            outputs=(result, *saved),
            attrs=attrs,
            random=any(op.random for op in call.parts),
            traits=traits,
            slots=(*"qkv", *(["mask"] if has_mask else []), "out", *("saved" for _ in saved)),
            no_gradient=(3,) if has_mask else (),
            part_of=None,
        )
        if backward:
            first = backward[0]
            gradient = next(name for name in first.inputs if self.primals.get(name) == result)
            self.replaced[first.key] = replace(
                first,
                type="attention_grad",
                inputs=(*call.operands, *([result] if flash else []), *saved, gradient),
                outputs=tuple(gradients.values()),
                attrs=attrs | {"masked": has_mask, "wanted": tuple(gradients)},
                forward=last.key,
                traits=traits,
            )
        for name in (name for op in (*call.parts, *backward) for name in op.outputs):
            if name != result and name not in gradients.values():
                del self.types[name]
                self.primals.pop(name, None)
        self.types.update(saved)

    def _saved(self, call: _Call, attrs: Mapping[str, Any]) -> dict[str, Type]:
        """What the op leaves for its gradient."""
        q, k = (self.types[name] for name in call.operands[:2])
        rows, queries, heads, _ = q.shape
        if "flash" in attrs:
            return {"SUMS": Type("float32", (rows, heads, queries)), "SEED": Type("int64", (2,))}
        dtype = self.settings.dtype if q.dtype == "float32" else None
        weights = Type(dtype or q.dtype, (rows, heads, queries, k.shape[1]))
        if attrs["dropout"]:
            return {"WEIGHTS": weights, "KEPT": Type("uint8", weights.shape)}
        return {"WEIGHTS": weights}


def _memory_efficient(op: Op) -> _Call | None:
    is_packed = not set(op.slots[: len(op.inputs)]) <= {"query", "key", "value", "bias"}
    if op.type != "memory_efficient_attention" or is_packed:
        return None
    given = op.attrs
    attrs = {"causal": given["causal"], "dropout": given["dropout_p"], "is_test": given["is_test"]}
    if given["scale"] >= 0:
        attrs["scale"] = given["scale"]
    return _Call([op], op.inputs, [op] * 3, attrs)


def _spelt_out(last: Op, made_by: Mapping[str, Op]) -> _Call | None:
    """Reads Paddle's `_math_attention` backwards, from its last transpose."""
    if last.part_of != ATTENTION or last.type != "transpose":
        return None
    parts = [last]

    def take(name: str, *types: str) -> Op | None:
        maker = made_by.get(name)
        if maker is None or maker.type not in types:
            return None
        parts.insert(0, maker)
        return maker

    if not (weighted := take(last.inputs[0], "matmul")):
        return None
    weights, values = weighted.inputs
    attrs: dict[str, Any] = {"dropout": 0.0}
    if dropout := take(weights, "dropout"):
        weights, attrs["dropout"] = dropout.inputs[0], dropout.attrs["p"]
        attrs.update((name, value) for name, value in dropout.attrs.items() if name == "is_test")
    if not (softmax := take(weights, "softmax", "fused_softmax_mask_upper_triangle")):
        return None
    scores, masks, attrs["causal"] = softmax.inputs[0], list[str](), softmax.type != "softmax"
    if masking := take(scores, "add"):
        scores, *masks = masking.inputs
        if triangle := take(masks[0], "triu"):
            take(triangle.inputs[0], "full_like")
            masks, attrs["causal"] = [], True
    product = take(scores, "matmul")
    scaling = product and take(product.inputs[0], "scale")
    if not product or not scaling or "scale" not in scaling.attrs:
        return None
    attrs["scale"] = scaling.attrs["scale"]
    entries = []
    for name in (scaling.inputs[0], product.inputs[1], values):
        if not (entry := take(name, "transpose")):
            return None
        # Grouped keys and values have been repeated for each head.
        for type in ("flatten", "expand", "unsqueeze"):
            entry = take(entry.inputs[0], type) or entry
        entries.append(entry)
    return _Call(parts, (*(op.inputs[0] for op in entries), *masks), entries, attrs)
