"""Where a trainer's state is while it is saved, loaded or read as a whole."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from passes.ir import Program, State, Type
from passes.sharding import Sharding
from transpiler.checkpoint.holdings import optimizer_keys
from transpiler.runtime.pipeline import Pipeline
from transpiler.runtime.state import RankState
from transpiler.tracing.weights import LayerWeights
from transpiler.training.optimizer_state import stem_of
from transpiler.training.shares import Share

_TABLES = ("state", "types", "shardings")
Kept = Mapping[str, tuple[str, Type]]  # the kind and the type of each tensor, by its key


def names_by_key(program: Program) -> dict[str, str]:
    """Of a program's state."""
    names = program.state
    keys = optimizer_keys(name for name in names if program.state[name].kind == "optimizer")
    return {keys.get(name, name): name for name in sorted(names)}


def state_only(program: Program) -> Program:
    """Just what `Home` needs of a program, so that the rest can be freed."""
    writers = [op for op in program.ops if not program.state.keys().isdisjoint(op.overwrites)]
    tables: dict[str, Any] = {
        name: _only(getattr(program, name), program.state) for name in _TABLES
    }
    return Program(tuple(writers), **tables)


class Home(Pipeline):
    """A trainer's first pipeline, with all the state that the trainer has now. It does not run.

    A tensor is sharded as in the earliest of the programs that has it. Those that are `everywhere`
    are whole on each rank, and any other is with its parameter or on the first rank.
    """

    def __init__(
        self,
        first: Pipeline,
        programs: Sequence[Program],
        kept: Kept,
        everywhere: Collection[str],
        weights: LayerWeights,
        shares: Mapping[str, Share],
    ) -> None:
        vars(self).update(vars(first), id=first.id)
        self._weights, self._shares, self._rates = weights, shares, first.imported.schedulers
        tables: dict[str, Any] = {name: {} for name in _TABLES}
        left = dict(kept)
        for program in programs:
            for key, name in names_by_key(program).items():
                if key in left and key not in everywhere and program.types[name] == left[key][1]:
                    for table in _TABLES:
                        tables[table] |= _only(getattr(program, table), [name])
                    del left[key]
        all_ranks, shardings = tuple(range(first.mesh.pipeline)), tables["shardings"]
        for key, (kind, type) in sorted(left.items()):  # a parameter comes before its state
            beside = stem_of(key, shardings) if kind == "optimizer" else None
            tables["state"][key], tables["types"][key] = State(kind), type
            holders = shardings[beside].pipeline if beside else (0,)
            shardings[key] = Sharding(all_ranks if key in everywhere else holders)
        ops = tuple(op for program in programs for op in program.ops)
        given = frozenset(key for key, (kind, _) in kept.items() if kind != "optimizer")
        self.program = replace(first.program, ops=ops, given=given, **tables)
        schedulers = {name: rate.scheduler for name, rate in self._rates.items() if rate.scheduler}
        self.imported = replace(first.imported, graph=self.program, schedulers=schedulers)
        self.here = RankState(self.program, self.mesh, first.here.rank)
        self.attach(self)

    def name_of(self, tensor: Any) -> str | None:
        return self._weights.known_name(tensor)

    def write_rates(self) -> None:
        """`set_lr` may have changed one since the last step."""
        held = filter(self.here.holds, self._rates)
        self.here.write({n: np.array(self._rates[n](), self.program.types[n].dtype) for n in held})

    def with_gradients(self) -> list[str]:
        return [key for key, share in self._shares.items() if Share.has_gradient_for(share.tensor)]

    def resume(self, rates: Mapping[str, np.ndarray], with_gradients: Collection[str]) -> None:
        for name, rate in rates.items():
            # The shortest decimal that rounds to the saved rate is the one that the script gave.
            self._rates[name].optimizer.set_lr(float(str(rate)))
        Share.notice_freed_gradients()
        for key, share in self._shares.items():
            share.has_gradient, share.awaits_update = key in with_gradients, False


def _only(table: Mapping[str, Any], names: Collection[str]) -> dict[str, Any]:
    return {name: table[name] for name in names if name in table}
