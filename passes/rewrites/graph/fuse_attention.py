import functools
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from passes.analysis.shapes import Shapes, infer_shapes
from passes.analysis.sizes import Extent, over
from passes.ir import BACKWARD, Op, Program, Trait, Type
from passes.rewrites.graph.attention_calls import AttentionCall, attention_calls

_WIDEST_HEAD, _HEAD_MULTIPLE = 256, 8  # of flash attention
_MOST_KEPT_KEYS = 128  # beyond it, the scores outweigh a layer's other activations


@dataclass(frozen=True)
class FuseAttention:
    """Makes one op of each call of Paddle's attention functions, and one of its gradient.

    Paddle chooses their ops by the device and by the operands' type. A model that is built in
    float32 gets single ops, or a slower fused kernel on CUDA, and never flash attention. One in
    16 bits gets FlashAttention 2 on any GPU.

    Before: s = matmul(scale(transpose(q)), transpose(k))    w = softmax(s)
            y = transpose(matmul(w, transpose(v)))
    After:  y, w = attention(q, k, v)
    """

    dtype: str | None = None  # under mixed precision, what attention computes in
    flash_version: int | None = None  # the latest that the device has for that dtype
    on_cpu: bool = True

    def __call__(self, program: Program) -> Program:
        return _Fuser(program, self).run()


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
        for call in filter(self._can_fuse, attention_calls(self.program)):
            self._fuse(call)
        if not self.replaced:
            return self.program
        ops = filter(None, (self.replaced.get(op.key, op) for op in self.program.ops))
        return replace(self.program, ops=tuple(ops), types=self.types, primals=self.primals)

    def _backward(self, call: AttentionCall) -> list[Op]:
        ops = (each for op in call.parts for each in self.gradient_ops[op.key])
        return sorted(ops, key=lambda op: op.key or 0)

    def _can_fuse(self, call: AttentionCall) -> bool:
        q, k, v, *masks = (self.types[name].shape for name in call.operands)
        if not len(q) == len(k) == len(v) == 4 or 0 in (*q, *k) or not self._group(call):
            return False
        if call.needs_flash and not self._takes_flash(call):
            return False
        rows = {q[0], k[0], v[0], *(m[0] for m in masks if len(m) == 4 and m[0] != 1)}
        if len(rows) > 1 or any(len(mask) > 4 for mask in masks):
            return False
        if "flash" in call.attrs and q[-1] < 0:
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

    def _group(self, call: AttentionCall) -> int | None:
        """How many heads share each key and value, if that is known."""
        heads, keys, values = (self._size(name, 2) for name in call.operands[:3])
        group = over(heads, keys) if keys == values else None
        return group if isinstance(group, int) else None

    def _gradients(self, call: AttentionCall) -> dict[int, str]:
        """Those of q, k and v that are computed, by the operand's position."""
        found: dict[int, str] = {}
        for position, (name, entry) in enumerate(zip(call.operands, call.entries)):
            made = (each for op in self.gradient_ops[entry.key] for each in op.outputs)
            own = (each for each in made if self.primals.get(each) == name)
            if gradient := next((each for each in own if each not in found.values()), None):
                found[position] = gradient
        return found

    def _takes_flash(self, call: AttentionCall) -> bool:
        q, k, v, *masks = (self.types[name].shape for name in call.operands)
        size = q[-1]
        fits = 0 < size <= _WIDEST_HEAD and not size % _HEAD_MULTIPLE and size == k[-1] == v[-1]
        if not (self.settings.flash_version and fits) or any(
            mask[-1:] in ((), (1,)) for mask in masks
        ):
            return False
        if not call.attrs["causal"]:
            return True
        # The kernel aligns a causal mask with the last key, and the other forms with the first.
        queries, keys = (self._size(name, 1) for name in call.operands[:2])
        return queries == keys and not masks

    def _kernel_for(self, call: AttentionCall) -> dict[str, Any]:
        """Version 3 has no dropout, and no dense mask."""
        dtype = call.attrs.get("flash") or (self._takes_flash(call) and self.settings.dtype)
        if not dtype:
            keys = self._size(call.operands[1], 1)
            is_short = isinstance(keys, int) and keys <= _MOST_KEPT_KEYS
            return {"grouped": self._group(call) != 1, "keeps_scores": is_short}
        is_dense = len(call.operands) > 3 and not call.attrs.get("sparse")
        sizes = {self.types[name].shape[-1] for name in call.operands[:3]}
        takes_3 = not (is_dense or call.attrs["dropout"]) and len(sizes) == 1
        return {"flash": dtype, "version": 3 if takes_3 and self.settings.flash_version == 3 else 2}

    def _fuse(self, call: AttentionCall) -> None:
        last, backward = call.parts[-1], self._backward(call)
        result, gradients = last.outputs[0], self._gradients(call)
        attrs = call.attrs | self._kernel_for(call)
        mask = "bounds" if attrs.get("sparse") else "mask"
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
            slots=(*"qkv", *([mask] if has_mask else []), "out", *("saved" for _ in saved)),
            no_gradient=(3,) if has_mask else (),
            part_of=None,
        )
        if backward:
            first = backward[0]
            gradient = next(name for name in first.inputs if self.primals.get(name) == result)
            self.replaced[first.key] = replace(
                first,
                type="attention_grad",
                inputs=(*call.operands, *([result] if "flash" in attrs else []), *saved, gradient),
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

    def _saved(self, call: AttentionCall, attrs: Mapping[str, Any]) -> dict[str, Type]:
        """What the op leaves for its gradient."""
        q, k = (self.types[name] for name in call.operands[:2])
        rows, queries, heads, _ = q.shape
        if "flash" in attrs:
            seed = {"SEED": Type("int64", (2,))} if attrs["version"] == 2 else {}
            return {"SUMS": Type("float32", (rows, heads, queries)), **seed}
        dtype = self.settings.dtype if q.dtype == "float32" else None
        weights = Type(dtype or q.dtype, (rows, heads, queries, k.shape[1]))
        saved = {"WEIGHTS": weights} if attrs["keeps_scores"] else {}
        return saved | ({"KEPT": Type("uint8", weights.shape)} if attrs["dropout"] else {})


def runs_of_heads(key_heads: int) -> int:
    """Without a flash kernel, long attention is computed in this many equal parts."""
    return next(runs for runs in (4, 3, 2, 1) if not key_heads % runs)
