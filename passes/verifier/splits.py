"""Follows parts and partial sums through each rank's step.

The rest of the verifier takes every name for the whole value that it stands for, and so sees
through the collectives on ring 0. This shows that it may: each op gets operands that lie in a way
that its rule allows, and all that is read as whole is the same on every tensor rank.
"""

from collections.abc import Iterable, Iterator

from passes.analysis.tensor.following import (
    ANY_SPREAD,
    following,
    passes_partial_sums,
    splits_among,
)
from passes.analysis.tensor.gradients import Gradients
from passes.analysis.tensor.propagation import Propagation, Strategy
from passes.analysis.tensor.summary import describe
from passes.errors import VerificationError
from passes.ir import BACKWARD, FORWARD, OPTIMIZE, Op, Program
from passes.ops.inserted import COLLECTIVES, SYNCS
from passes.ops.registry import rule_of
from passes.planner.plan import Plan
from passes.sections import Section
from passes.splits import PARTIAL, WHOLE, Split, Spread
from passes.verifier.sections import Rank, RankSection


class SplitChecker:
    def __init__(self, program: Program, plan: Plan, originals: dict[int, Op]) -> None:
        self.program, self.originals, self.parts = program, originals, plan.layout.mesh.tensor
        self.rules = Propagation(plan.placed, program.types, plan.tensors.extents)
        self.gradients = Gradients(plan.placed)
        for name, split in program.splits.items():
            if split.parts != self.parts or not self.rules.fits(name, split):
                raise VerificationError(f"`{name}` is {program.types[name]}, and has no {split}.")
        for name in plan.placed.state:
            is_weight = program.state[name].kind != "optimizer"
            if is_weight and program.splits.get(name) != plan.tensors.splits.get(name):
                raise VerificationError(f"`{name}` is not split as the ranks hold it.")

    def check(self, rank: Rank, sections: Iterable[RankSection]) -> None:
        self.rank = rank
        self.partial: dict[str, tuple[Op, RankSection]] = {}  # with where each arose
        self.zeros: set[str] = set()  # as good as a partial sum
        self.flags: set[str] = set()  # each tensor rank has looked only at its own parts
        self.seed: Op | None = None
        for section in sections:
            for op in section.ops:
                if op.type not in SYNCS:
                    self._visit(op, section)
        lasting = {*self.program.state, *self.program.gradients.values()}
        for name, (op, section) in self.partial.items():
            may_be_fetched = op.role == FORWARD and op.type not in ("as_addend", "pad_part")
            if may_be_fetched or name in lasting:
                raise section.refusal(op, f"leaves `{name}` a partial sum. Add it up on ring 0.")

    def _spread(self, name: str) -> Spread:
        return PARTIAL if name in self.partial else self.program.splits.get(name, WHOLE)

    def _visit(self, op: Op, section: RankSection) -> None:
        given = tuple(map(self._spread, op.inputs))
        if op.type in COLLECTIVES and "tensor" in self.rank.rings[op.attrs["ring_id"]].axes:
            self._collective(op, given, section)
            return
        if unsure := self.flags.intersection(op.inputs):
            raise section.refusal(op, f"reads `{min(unsure)}`, which differs between tensor ranks.")
        declared = tuple(self.program.splits.get(name, WHOLE) for name in op.outputs)
        if op.type == "accumulate" and op.inputs[0] in self.zeros and given[1] is PARTIAL:
            given = (PARTIAL if given[0] is WHOLE else given[0], *given[1:])
        found = next(
            (
                each
                for each in self._strategies(op, given, declared)
                if each and each.inputs == given and _gives(each, op, declared)
            ),
            None,
        )
        if found is None:
            raise section.refusal(op, self._misfit(op, given, declared))
        self._check_seed(op, section, declared)
        self.zeros.difference_update(op.outputs)
        if op.type == "zero_bucket" or (op.type == "fill_constant" and not op.attrs["value"]):
            self.zeros.update(op.outputs)
        if op.type == "check_finite_and_unscale" and splits_among(given):
            self.flags.add(op.outputs[-1])
        for name, spread in zip(op.outputs, found.outputs):
            self.partial.pop(name, None)
            if name and spread is PARTIAL:
                self.partial[name] = op, section

    def _collective(self, op: Op, given: tuple[Spread, ...], section: RankSection) -> None:
        adds = op.type == "all_reduce" and op.attrs.get("reduce", "sum") == "sum"
        if op.type == "broadcast" and not self.rank.rings[op.attrs["ring_id"]].is_tensor_ring:
            raise section.refusal(op, "reaches tensor ranks and others. Use ring 0 for the first.")
        for name, spread in zip(op.inputs, given):
            if spread is not (PARTIAL if adds else WHOLE) or op.type == "all_gather_rows":
                problem = f"joins the tensor ranks' `{name}`, which is {_described(spread)}."
                raise section.refusal(op, problem)
            if name in self.flags and op.type != "all_reduce":
                raise section.refusal(op, f"keeps only one tensor rank's `{name}`.")
            self.partial.pop(name, None)
            self.flags.discard(name)

    def _strategies(
        self, op: Op, given: tuple[Spread, ...], declared: tuple[Spread, ...]
    ) -> Iterator[Strategy | None]:
        splits = splits_among(given + declared)
        if op.key is None and (own := self._inserted(op, given, declared)):
            yield from own
            return
        yield Strategy.all(op)
        if passes_partial_sums(op, self.program):
            yield Strategy.all(op, PARTIAL)
        # An update may be of a shard, which has other sizes than the original's operands.
        original = op if op.key is None or op.role == OPTIMIZE else self.originals[op.key]
        if op.key is None or original.role != BACKWARD or original.forward is None:
            for position, split in splits:
                found = following(original, position, split, self.rules)
                # Paddle's own cross entropy would take the softmax of a rank's classes alone.
                is_by_classes = found and rule_of(op.type).vocabulary == 0
                yield None if is_by_classes and found and found.inputs[1] is WHOLE else found
            return
        yield self.gradients.on_partial_sums(op.key)
        ties, forward = self.gradients.ties(op.key), self.gradients.forward[original.forward]
        if not ties:
            return
        for position, split in splits:
            for place in ties[position].positions:
                found = self.rules.around(forward, place, split)
                yield found and self.gradients.strategy(op.key, found)

    def _inserted(
        self, op: Op, given: tuple[Spread, ...], declared: tuple[Spread, ...]
    ) -> list[Strategy | None]:
        x, result = next(iter(given), WHOLE), next(iter(declared), WHOLE)
        if op.type in ANY_SPREAD:
            in_place = tuple(map(self._spread, op.outputs))
            return [None if PARTIAL in given else Strategy(given, in_place)]
        match op.type:
            case "take_part":
                return [Strategy((WHOLE,), declared) if isinstance(result, Split) else None]
            case "pad_part":
                return [Strategy(given, (PARTIAL,)) if isinstance(x, Split) else None]
            case "convert" if isinstance(x, Split):
                shapes = {self.program.types[name].shape for name in (*op.inputs, *op.outputs)}
                return [Strategy(given, given) if len(shapes) == 1 else None]
            case "as_addend":
                return [Strategy((WHOLE,), (PARTIAL,))]
            case "fast_layer_norm_grad" | "fast_gain_grad" if given[-1] is PARTIAL:
                return [
                    Strategy((*[WHOLE] * (len(given) - 1), PARTIAL), (PARTIAL,) * len(declared))
                ]
            case "accumulate" if x is PARTIAL:
                return [Strategy((PARTIAL, PARTIAL, WHOLE)[: len(given)], (PARTIAL,))]
            case "softmax_statistics" | "split_cross_entropy":
                *rest, classes = self.program.types[op.inputs[0]].shape
                split = Split(len(rest), (classes,), self.parts)
                results = (PARTIAL,) if op.type == "softmax_statistics" else (split, WHOLE)
                return [Strategy((split, WHOLE, WHOLE)[: len(given)], results)]
        return []

    def _check_seed(self, op: Op, section: RankSection, declared: tuple[Spread, ...]) -> None:
        if op.type == "seed":
            self.seed = op
        draws = op.random and section.key.section != Section.STARTUP
        if (
            draws
            and self.seed
            and self.seed.attrs.get("split", False) != bool(splits_among(declared))
        ):
            raise section.refusal(
                op, "must draw alike on the tensor ranks if it is whole, and apart if not."
            )

    def _misfit(self, op: Op, given: tuple[Spread, ...], declared: tuple[Spread, ...]) -> str:
        if partial := next((name for name in op.inputs if name in self.partial), None):
            return f"reads `{partial}`, of which each tensor rank has only a partial sum."
        pairs = zip(op.inputs + op.outputs, given + declared)
        listed = ", ".join(f"`{name}` {_described(spread)}" for name, spread in pairs if name)
        return f"cannot work with {listed}."


def _gives(strategy: Strategy, op: Op, declared: tuple[Spread, ...]) -> bool:
    made = (WHOLE if each is PARTIAL else each for each in strategy.outputs)
    return all(not name or own == wanted for name, own, wanted in zip(op.outputs, made, declared))


def _described(spread: Spread) -> str:
    if isinstance(spread, Split):
        return describe(spread)
    return "a partial sum" if spread is PARTIAL else "whole"
