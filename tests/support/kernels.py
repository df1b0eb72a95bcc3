"""Runs one op of the IR on Paddle's kernel, and holds its rule against what that computes."""

from dataclasses import replace

import numpy as np
import paddle

from passes.analysis.dataflow import needed_for
from passes.ir import FORWARD, OPAQUE, Type
from passes.ops import structures as s
from passes.ops.registry import dims_of, rule_of
from transpiler.bindings import tensors
from transpiler.bindings.executor import Executable, ops_in_order
from transpiler.frontend.importer import Importer
from transpiler.lowering.lowering import Block, Lowering, published

# Their sizes are attributes, so a part would need another op.
_SIZED = (s.Reshape, s.Sized, s.Range, s.SizeOf, s.Select, s.TensorArray)


def imported(program):
    importer = Importer()
    for op in program.global_block().ops:
        importer.read(op, FORWARD)
    return importer


class Kernel:
    """An op, built for operands of any sizes."""

    def __init__(self, op, importer):
        self.op, self.dims = op, dims_of(op, importer.types)
        inputs, outputs = (
            [f"{side}{n}" for n in range(len(names))]
            for side, names in zip("io", (op.inputs, op.outputs))
        )
        declared = (importer.types[name] for name in (*op.inputs, *op.outputs))
        types = {n: Type(t.dtype, (-1,) * len(t.shape)) for n, t in zip(inputs + outputs, declared)}
        alone = replace(op, inputs=tuple(inputs), outputs=tuple(outputs))
        program = Lowering(importer.originals, types).lower(Block([alone], inputs, outputs))
        self.scope, names = paddle.static.Scope(), [*map(published, outputs)]
        with ops_in_order():
            self.executable = Executable(program, inputs, names, (), self.scope, paddle.CPUPlace())

    @staticmethod
    def can_run(op, importer):
        is_dense = all(importer.types[name].dtype != OPAQUE for name in (*op.inputs, *op.outputs))
        return is_dense and op.key is not None and not importer.originals[op.key].op.num_regions()

    def __call__(self, arrays):
        given = [
            tensors.from_array(np.array(each, order="C"), paddle.CPUPlace()) for each in arrays
        ]
        with ops_in_order():
            results = self.executable.run(given)
        return [np.array(each) if each._is_initialized() else None for each in results]

    def close(self, found, wanted):
        if found.shape != wanted.shape:
            return False
        is_drawn = self.op.random or self.op.type.startswith("empty")
        return is_drawn or np.allclose(found, wanted, 2e-3, 1e-4, equal_nan=True)

    def cuts(self, arrays, whole):
        """For each kept or summed label, whether the parts give the whole's results."""
        dims = self.dims
        if isinstance(dims.structure, _SIZED):
            return
        kept = {label for labels in dims.outputs for label in labels}
        for label in sorted((kept - {None} | dims.summed) - dims.needed - self._restructured()):
            axes = [labels.index(label) if label in labels else None for labels in dims.inputs]
            places = [labels.index(label) if label in labels else None for labels in dims.outputs]
            size = max((a.shape[n] for a, n in zip(arrays, axes) if n is not None), default=0)
            grows = (
                r.shape[n] != size for r, n in zip(whole, places) if n is not None and r is not None
            )
            if size and not (isinstance(dims.structure, s.Tile) and any(grows)):
                yield label, self.splits(arrays, axes, places, label in dims.summed)

    def _restructured(self):
        dims, structure = self.dims, self.dims.structure
        labels = {index.label for index in dims.indexes}
        match structure:
            case s.Concat(axis):
                labels.add(dims.outputs[0][axis])
            case s.Divide(axis) | s.Interleave(axis):
                labels.add(dims.inputs[0][axis])
            case s.Slice(axes):
                labels.update(dims.inputs[0][axis] for axis in axes)
            case s.Unselect(mask):
                labels.update(dims.inputs[mask])
        return labels

    def splits(self, arrays, axes, places, summed=False):
        """Cuts the operands on `axes` in two, and joins the results on `places`, or adds them."""
        size = max(a.shape[n] for a, n in zip(arrays, axes) if n is not None)
        axes = [n if n is not None and a.shape[n] == size else None for a, n in zip(arrays, axes)]
        first = size if self.op.type == "squeeze" else 1  # which would drop a part's axis
        if size == first:
            size, arrays = (
                2 * size,
                [
                    a if n is None else np.concatenate([a, other(a)], n)
                    for a, n in zip(arrays, axes)
                ],
            )
        parts = [
            self([a if n is None else a.take(rows, n) for a, n in zip(arrays, axes)])
            for rows in (range(first), range(first, size))
        ]
        whole = self(arrays)
        if summed:
            counts = [part[1] for part in parts] if self.dims.counter else [1, size - 1]
            factors = [count / sum(counts) for count in counts] if self.dims.mean else [1, 1]
            total = sum(part[0] * factor for part, factor in zip(parts, factors) if factor)
            return self.close(np.asarray(total), whole[0])
        return all(
            self.close(np.concatenate([part[index] for part in parts], axis), result)
            for index, (result, axis) in enumerate(zip(whole, places))
            if axis is not None and result is not None and result.size and result.ndim
        )

    def is_linear(self, arrays, whole):
        """Up to a constant, in each of the rule's sets of operands."""
        is_finite = whole[0].dtype.kind in "fc" and np.isfinite(whole[0]).all()
        for places in rule_of(self.op.type).linear if is_finite else ():
            moved = [n in places and a.dtype.kind in "fc" for n, a in enumerate(arrays)]
            noise = [np.random.default_rng(n).normal(size=a.shape) for n, a in enumerate(arrays)]
            near, far = (
                self(
                    [
                        (a + step * d).astype(a.dtype) if m else a
                        for a, d, m in zip(arrays, noise, moved)
                    ]
                )[0]
                for step in (1, 3)
            )
            if whole[0].itemsize > 2 and not self.close(near, whole[0] * (2 / 3) + far / 3):
                return False
        return True

    def only_moves(self, arrays, whole):
        return all(
            np.isin(result, np.concatenate([a.ravel().astype(result.dtype) for a in arrays])).all()
            for result in whole
            if result is not None and result.dtype.itemsize > 2 and not np.isnan(result).any()
        )


def other(array):
    """Other values that the same op takes: they keep their range, and a matrix its kind."""
    return (array * 0.7).astype(array.dtype) if array.dtype.kind in "fc" else array


def new_uses(importer, values, seen):
    """Runs the ops. Yields the kernel, operands and results of each use that is not in `seen`."""
    uses = {}
    for op in importer.ops:
        shapes = [[min(n, 2) for n in importer.types[name].shape] for name in op.inputs]
        settings = {n: v for n, v in op.attrs.items() if not isinstance(v, float) or "p" in n}
        use = repr((op.type, settings, shapes))
        # Lowering gives an op that reads one value twice a single operand.
        if op.inputs and len({*op.inputs}) == len(op.inputs) and use not in seen:
            uses[id(op)] = use
    wanted = [name for op in importer.ops if id(op) in uses for name in op.outputs]
    for op in needed_for(importer.ops, wanted):
        if Kernel.can_run(op, importer) and values.keys() >= {*op.inputs}:
            kernel, arrays = Kernel(op, importer), [values[name] for name in op.inputs]
            results = kernel(arrays)
            values.update((name, r) for name, r in zip(op.outputs, results) if r is not None)
            if kernel.dims and id(op) in uses and uses[id(op)] not in seen:
                seen.add(uses[id(op)])
                yield kernel, arrays, results


def values_for(call, importer):
    """The call's operands, and small positive numbers for any parameters and other state."""
    rng, types = np.random.default_rng(0), importer.types
    state = {
        n: rng.uniform(0.1, 0.9, types[n].shape).astype(types[n].dtype)
        for n in importer.state
        if types[n].is_static
    }
    # RAdam keeps one number in each of these, and reads only their first element.
    state |= {n: np.full_like(a, 0.5) for n, a in state.items() if "_pow" in n or "rho" in n}
    return state | {f"x{n}": array for n, array in enumerate(call.arrays)}
