"""What the end of a step must do to the state, under the settings' strategies."""

from collections.abc import Iterator
from itertools import filterfalse
from typing import NamedTuple

from passes.analysis.parameters import parameters_of
from passes.ir import OPTIMIZE, Op, Program
from passes.ops.registry import rule_of
from passes.rewrites.precision.keep_masters import with_master
from passes.rewrites.update.dynamic_loss_scale import BAD_STEPS, GOOD_STEPS, LOSS_SCALE
from passes.rewrites.update.merge_gradients import window_of
from passes.settings import Settings
from passes.verifier.operators import any_of, not_due, overflows
from passes.verifier.reference import Reference
from passes.verifier.terms import REPLICA, Term


class Ending(NamedTuple):
    """The update stops with these values if the condition holds. The last one has none."""

    condition: Term | None
    values: dict[str, Term]


def added_state(graph: Program, settings: Settings) -> dict[str, float]:
    """The state that strategies keep, with its first values."""
    merges = settings.gradient_merge_configs.k_steps > 1
    added = {window_of(name): 0.0 for name in graph.gradients if merges}
    if settings.scales_loss and graph.gradients:
        added |= {LOSS_SCALE: settings.amp_configs.init_loss_scaling, GOOD_STEPS: 0, BAD_STEPS: 0}
    return added


def endings(reference: Reference, replicas: int) -> Iterator[Ending]:
    graph, terms, settings = reference.graph, reference.terms, reference.settings
    values, gradients = dict(reference.fetched), dict(reference.gradients)
    values.update((name, reference.initial_value(name)) for name in added_state(graph, settings))
    scaling, steps = settings.scales_loss, settings.gradient_merge_configs.k_steps
    if gradients and scaling:
        gradients = {name: terms.times(g, values[LOSS_SCALE]) for name, g in gradients.items()}
    if gradients and steps > 1:
        for name, gradient in gradients.items():
            values[window_of(name)] = terms.plus([values[window_of(name)], gradient])
        yield Ending(not_due(terms, steps), dict(values))
        factor = terms.constant(1 / steps if settings.gradient_merge_configs.avg else 1)
        for name in gradients:
            gradients[name] = terms.times(values[window_of(name)], factor)
            values[window_of(name)] = terms.zero
    if gradients and scaling:
        flag = any_of(terms, [overflows(terms, g) for g in gradients.values()], replicas > 1)
        gradients = {name: terms.ratio(g, values[LOSS_SCALE]) for name, g in gradients.items()}
        if settings.amp_configs.use_dynamic_loss_scaling:
            state, rules = (LOSS_SCALE, GOOD_STEPS, BAD_STEPS), settings.amp_configs.update_rules
            values["overflow"] = flag
            reference.run([Op("update_loss_scaling", (*state, "overflow"), state, rules)], values)
        yield Ending(flag, dict(values))
    values.update((graph.gradients[name], gradient) for name, gradient in gradients.items())
    _optimize(reference, values)
    if gradients and settings.localsgd and replicas > 1:
        local = settings.localsgd_configs
        condition = not_due(terms, local.k_steps * steps, local.begin_step * steps)
        yield Ending(condition, dict(values))
        for parameter in filterfalse(graph.is_distributed, gradients):
            for name in with_master(parameter, graph):
                total = terms.total(values[name], REPLICA)
                values[name] = terms.ratio(total, terms.constant(replicas))
    yield Ending(None, values)


def _optimize(reference: Reference, values: dict[str, Term]) -> None:
    graph = reference.graph
    updates = [op for op in graph.ops if op.role == OPTIMIZE]
    apart = set(filter(graph.is_distributed, graph.state))
    counts_apart = apart and reference.everyone.across_replicas
    parameter_of = parameters_of(updates, graph) if counts_apart else {}
    for op in updates:
        operands = [values[name] for name in op.inputs]
        joins = rule_of(op.type).joins or rule_of(op.type).sums_operands
        if parameter_of and joins and op.outputs[0] not in parameter_of:
            # In a global norm, each replica's copy of a distributed parameter counts.
            for index, name in enumerate(op.inputs):
                if parameter_of.get(name) in apart and graph.types[name].is_scalar:
                    operands[index] = reference.terms.total(operands[index], REPLICA)
        values.update(zip(op.outputs, reference.operators.results(op, tuple(operands))))
