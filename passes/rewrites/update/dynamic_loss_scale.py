from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from passes.ir import Op, Program, Type
from passes.mesh import WORLD_RING
from passes.rewrites.builder import Builder, at
from passes.rewrites.update.update_head import at_head_of_update, with_state
from passes.sections import Section
from passes.settings import AmpConfigs

LOSS_SCALE, GOOD_STEPS, BAD_STEPS = "@loss_scale", "@good_steps", "@bad_steps"
FOUND_INF = "@found_inf"
_SCALE, _COUNT = Type("float32", (1,)), Type("int32", (1,))


@dataclass(frozen=True)
class DynamicLossScale:
    """Keeps small gradients from vanishing in 16 bits, and skips a step that overflows anywhere.

    Before: BW: loss@GRAD = scale(...)
    After:  BW: loss@GRAD.unscaled = scale(...)
                loss@GRAD = weigh(loss@GRAD.unscaled, @loss_scale)
            update: g, @found_inf = check_finite_and_unscale(g, @found_inf, @loss_scale)
                    all_reduce(@found_inf, ring_id=1, reduce=max)
                    update_loss_scaling(@loss_scale, @good_steps, @bad_steps, @found_inf)
                    skip_if(@found_inf)

    A backward op that is not linear gets its gradients without the scale, and its results get it.
    """

    configs: AmpConfigs
    nonlinear: Mapping[int | None, Sequence[int]] = field(default_factory=dict)  # as analysed

    def __call__(self, program: Program) -> Program:
        scale = LOSS_SCALE, _SCALE, self.configs.init_loss_scaling, None
        counts = [(name, _COUNT, 0.0, None) for name in (GOOD_STEPS, BAD_STEPS)]
        program = with_state(program, [scale, *counts])
        out, seed = Builder(program), program.loss_gradient
        for op in program.ops:
            if op.key in self.nonlinear:
                _without_scale(op, self.nonlinear[op.key], out)
                continue
            if seed is None or seed not in op.outputs:
                out.ops.append(op)
                continue
            unscaled = f"{seed}.unscaled"
            out.ops.append(replace(op, outputs=(unscaled,)))
            out.types[unscaled] = out.types[seed]
            out.add(op, "weigh", (unscaled, LOSS_SCALE), seed, out.types[seed])

        held: list[list[str]] = [[] for _ in range(program.ranks)]
        for parameter, gradient in program.gradients.items():
            for rank in program.holders[parameter]:
                held[rank].append(gradient)
        head = Builder(program)
        for rank, gradients in enumerate(held):
            out.zeros(at(rank, Section.BEGIN), FOUND_INF, _COUNT)
            self._guard(at(rank, Section.UPDATE), gradients, head)
        out.ops = at_head_of_update(out.ops, head.ops)
        scaling = replace(program.scaling, loss_scale=LOSS_SCALE, found_inf=FOUND_INF)
        return out.finish(scaling=scaling)

    def _guard(self, where: Op, gradients: list[str], head: Builder) -> None:
        ops = head.ops
        if gradients:
            changed = *gradients, FOUND_INF
            ops.append(where.beside("check_finite_and_unscale", (*changed, LOSS_SCALE), *changed))
        if any(ring.id == WORLD_RING for ring in head.program.rings):
            head.update(where, "all_reduce", FOUND_INF, ring_id=WORLD_RING, reduce="max")
        if self.configs.use_dynamic_loss_scaling:
            state, rules = (LOSS_SCALE, GOOD_STEPS, BAD_STEPS), self.configs.update_rules
            ops.append(where.beside("update_loss_scaling", (*state, FOUND_INF), *state, **rules))
        ops.append(where.beside("skip_if", [FOUND_INF]))


def _without_scale(op: Op, gradients: Sequence[int], out: Builder) -> None:
    inputs = list(op.inputs)
    for position in gradients:
        inputs[position] = f"{op.inputs[position]}.unscaled.{op.key}.{position}"
        _by_scale(
            op, "ratio", op.inputs[position], inputs[position], out.types[op.inputs[position]], out
        )
    results = [n for n in op.outputs if n and n not in op.inputs and out.types[n].is_float]
    outputs = tuple(f"{name}.unscaled" if name in results else name for name in op.outputs)
    out.ops.append(replace(op, inputs=tuple(inputs), outputs=outputs))
    for name in results:
        out.types[f"{name}.unscaled"] = out.types[name]
        _by_scale(op, "weigh", f"{name}.unscaled", name, out.types[name], out)


def _by_scale(where: Op, type: str, x: str, name: str, result: Type, out: Builder) -> None:
    """The scale may not fit in 16 bits."""
    if result.item_bytes > 2:
        out.add(where, type, (x, LOSS_SCALE), name, result)
    else:
        wide = out.add(where, type, (x, LOSS_SCALE), f"{name}.wide", Type("float32", result.shape))
        out.add(where, "convert", [wide], name, result)
