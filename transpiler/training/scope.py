"""The scope that a trainer's pipelines share. Its memory is that of the script's own tensors."""

import contextlib
import warnings
import weakref
from collections.abc import Iterator, Mapping, Sequence, Set
from typing import Any

import numpy as np
import paddle

from passes.errors import TranspileError, TranspileWarning
from passes.ir import Type
from passes.rewrites.precision.keep_masters import MASTER
from transpiler.bindings import eager, eager_access, eager_memory, lifetimes, tensors
from transpiler.bindings.executor import Scope
from transpiler.checkpoint.holdings import Holdings, StatePlacement, holdings
from transpiler.checkpoint.refusals import some
from transpiler.checkpoint.weights import masters_of
from transpiler.cluster.all_gather import all_gather
from transpiler.devices import accelerator
from transpiler.runtime import freshness, startup
from transpiler.runtime.pipeline import Pipeline
from transpiler.tracing.weights import LayerWeights
from transpiler.training import draws, transfers
from transpiler.training.binding import Binding
from transpiler.training.home import Home, Kept, names_by_key, state_only
from transpiler.training.optimizer_state import OptimizerState, stem_of
from transpiler.training.own_steps import OwnStep
from transpiler.training.shares import WHOLE, Change, Share


class Use:
    """What one pipeline needs of the state."""

    def __init__(self, pipeline: Pipeline, needs_all: bool) -> None:
        program, names = pipeline.program, names_by_key(pipeline.program)
        used = {name for op in program.ops for name in op.inputs}
        self.state: Holdings = {
            key: placement
            for key, placement in holdings(pipeline).items()
            if placement.type.size and (needs_all or names[key] in used)
        }
        written = {name for op in program.ops for name in op.overwrites if name in program.state}
        self.changed = written & program.given
        self.offloaded = pipeline.here.offloaded
        self.written = [name for name in written if pipeline.here.holds(name)]
        self.read = used & program.given


class LayerScope:
    """Before a pipeline runs, each tensor that it uses is moved to where it needs it.

    Other tensors of the script, such as a table that the model only reads, stay whole on all ranks.
    """

    def __init__(
        self,
        first: Pipeline,
        weights: LayerWeights,
        optimizers: Sequence[Any],
        own: Sequence[OwnStep],
    ) -> None:
        """`optimizers` update in the graph, and the others have their `own` steps."""
        self._own_steps = own
        self._first, self._weights, self._here = first, weights, first.here
        self._optimizer_state = OptimizerState(optimizers, weights)
        self._scope = lifetimes.scope_for(self)
        self._uses: weakref.WeakKeyDictionary[Pipeline, Use] = weakref.WeakKeyDictionary()
        self._programs = [state_only(first.program)]  # those that have brought new state
        self._changed: set[str] = set()  # the weights and buffers that some program writes
        self._windows: dict[str, Any] = {}  # the gradients that gradient merge has gathered
        self._shares: dict[str, Share] = {}
        self._signature: Any = None  # of the tensors, when `_shares` was made
        self._versions: dict[str, tuple[int, int]] = {}  # of each 16-bit weight and its master
        self._binding: Binding | None = None
        self._bound: tuple[Use, int] | None = None  # for what, and at which `Share.epoch`
        self._checksums: dict[str, int | None] = {}  # of the weights as they were gathered
        self._last_trained = first
        self._is_gathered = self._gathers_optimizer = False
        self._start()

    @contextlib.contextmanager
    def lent_to(self, pipeline: Pipeline, call: str, ranks: Sequence[int]) -> Iterator[Scope]:
        """All of `ranks` call it, which are a replica or the world."""
        use = self._use_of(pipeline)
        self._settle(call, ranks)
        with self._lent(pipeline, use):
            yield self._scope

    @contextlib.contextmanager
    def training(self, pipeline: Pipeline) -> Iterator[Scope]:
        if pipeline is not self._last_trained:
            self._last_trained.here.free_gradients()
            self._last_trained = pipeline
        with self.lent_to(pipeline, "trainer.step", self._here.world) as scope:
            if not self._here.was_fed:
                self._warn_of_random_weights(pipeline)
            yield scope

    def note_gradients(self, pipeline: Pipeline, unused: Set[str]) -> None:
        """After a step of training. `unused` are parameters that its regions have not used."""
        Share.notice_freed_gradients()
        for name in pipeline.program.gradients.keys() - pipeline.imported.idle - unused:
            self._shares[name].has_gradient = True
        is_merging = bool(self._here.steps % pipeline.settings.gradient_merge_configs.k_steps)
        for name in pipeline.program.gradients.keys() - unused:
            self._shares[name].awaits_update = is_merging

    @contextlib.contextmanager
    def at_home(
        self, call: str, ranks: Sequence[int], expected: Mapping[str, Type], saves: bool = False
    ) -> Iterator[Home]:
        """`expected` is the optimizer's state that the block is to load, some of it new.

        Only if it `saves` or loads a checkpoint does it get the state of optimizers' own steps.
        """
        self._weights.refresh()
        self._settle(call, ranks)
        first = self._first.program
        kept = {
            key: (first.state[name].kind, first.types[name])
            for key, name in names_by_key(first).items()
            if not self._has_tensor(key, first.state[name].kind, first.types[name])
        }
        kept |= {key: (self._kind_of(key), share.type) for key, share in self._shares.items()}
        new = self._new_state(expected, kept)
        kept |= {key: ("optimizer", type) for key, type in new.items()}
        if len(ranks) < len(self._here.world):  # sharded state could not be moved
            kept = {key: each for key, each in kept.items() if each[0] != "optimizer"}
        constants = {key for key, share in self._shares.items() if self._is_constant(key, share)}
        own = [(each, *each.saved(expected)) for each in self._own_steps if saves]
        for step, types, _ in own:
            kept |= {key: ("optimizer", type) for key, type in types.items()}
            constants.update(filter(step.is_everywhere, types))
        home = Home(self._first, self._programs, kept, constants, self._weights, self._shares)
        use = Use(home, needs_all=True)
        with self._lent(home, use, initialise=False):
            home.write_rates()
            with _lending_own_state(own, home):
                yield home
            self._adopt({key: use.state[key] for key in new})

    @contextlib.contextmanager
    def gathered(self, optimizer: bool) -> Iterator[None]:
        if self._is_gathered:
            yield
            return
        call, world = "trainer.gathered", self._here.world
        with self.at_home(call, world, {}):  # which draws the lazy weights that are still empty
            self._is_gathered, self._gathers_optimizer = True, optimizer
        try:
            with contextlib.ExitStack() as stack:
                for each in self._own_steps if optimizer else ():
                    stack.enter_context(each.gathered())
                yield
        except Exception:
            with contextlib.suppress(TranspileError):  # the script's own error says more
                self._scatter()
            raise
        else:
            self._scatter()
        finally:
            self._is_gathered = False

    def shares(self) -> Mapping[str, Share]:
        """By key, for the tensors that the Layer and its optimizers have now."""
        signature = self._weights.generation, self._optimizer_state.signature()
        if signature != self._signature:
            weights = self._weights
            found = {name: t for name, t in weights.tensors.items() if weights.type_of(name).size}
            found.update(self._optimizer_state.tensors())
            found.update({k: t for k, t in self._windows.items() if stem_of(k, found)})
            self._shares = {key: Share.of(tensor, key) for key, tensor in found.items()}
            self._signature = weights.generation, self._optimizer_state.signature()
            self._bound = None
        return self._shares

    def _new_state(self, expected: Mapping[str, Type], kept: Kept) -> dict[str, Type]:
        """State of the kinds that there are, for parameters that have been frozen or unused."""
        owners = self._optimizer_state.owners()
        stems = {key: stem_of(key, owners) for key in kept if kept[key][0] == "optimizer"}
        kinds = {key.removeprefix(stem) for key, stem in stems.items() if stem}
        have_state = set(stems.values())
        return {
            key: type
            for key, type in expected.items()
            if (stem := stem_of(key, owners))
            and stem not in have_state
            and key.removeprefix(stem) in kinds
        }

    def _start(self) -> None:
        first, world = self._first, self._here.world
        with all_gather("parallelize", blame="Rank {}: ") as seeds:
            seeds.own = accelerator().initial_seed()
            use = self._uses[first] = Use(first, needs_all=True)
            self._changed |= use.changed
            self._check_optimizer_state(use.state)
        self._seed = seeds.all[0]
        eager_access.install(eager_access.FOR_GRADIENTS)
        if len(world) > 1 or any(key.endswith(MASTER) for key in use.state):
            eager_access.install(eager_access.FOR_CONTENTS)
        self._settle("parallelize", world, constants_too=True)
        binding = self._bind(use)
        bound = [name for name in first.program.state if binding.share_of(name)]
        binding.copy_constants()
        with eager.static_mode():
            startup.start(first, self._scope, given=bound)
        binding.take_back([name for name in bound if not binding.is_copy(name)])
        self._adopt_initialised(first, use.state)

    def _check_optimizer_state(self, state: Holdings) -> None:
        gradients = self._first.program.gradients
        for key, share in self.shares().items():
            if self._kind_of(key) != "optimizer":
                continue
            if key not in state and stem_of(key, self._weights.tensors) in gradients:
                raise TranspileError(
                    f"The optimizer has the state `{key}`, for which its update in a graph has "
                    "no place. Give parallelize a new optimizer."
                )
            if key in state and share.type != state[key].type:
                raise TranspileError(
                    f"The optimizer's `{key}` is {share.type}, but the model needs "
                    f"{state[key].type}. Load the state of the same model."
                )

    def _use_of(self, pipeline: Pipeline) -> Use:
        if pipeline not in self._uses:
            use = self._uses[pipeline] = Use(pipeline, needs_all=False)
            known = {
                (k, each.types[n]) for each in self._programs for k, n in names_by_key(each).items()
            }
            is_new = any((key, each.type) not in known for key, each in use.state.items())
            if pipeline.program.gradients and (is_new or not use.changed <= self._changed):
                self._programs.append(state_only(pipeline.program))
            self._changed |= use.changed
        return self._uses[pipeline]

    def _kind_of(self, key: str) -> str:
        if key not in self._weights.tensors:
            return "optimizer"
        return "parameter" if eager.is_parameter(self._weights.tensors[key]) else "buffer"

    def _has_tensor(self, key: str, kind: str, type: Type) -> bool:
        """The scope itself keeps what goes with no parameter, such as the loss scale."""
        is_own = kind == "optimizer" and not stem_of(key, self._first.program.given)
        return bool(type.size) and not is_own

    def _is_constant(self, key: str, share: Share) -> bool:
        is_trainers = key in self._weights.keyed or key in self._changed
        is_whole = share.has_value and not share.was_placed
        return key in self._weights.tensors and is_whole and not is_trainers

    def _settle(self, call: str, ranks: Sequence[int], constants_too: bool = False) -> None:
        with all_gather(call, ranks, blame="Rank {}: ") as changed:
            shares = self.shares()
            Share.notice_changes()
            if self._is_gathered:
                self._notice_changes_while_gathered()
            keys = [key for key, share in shares.items() if share.change and len(ranks) > 1]
            if not (constants_too or self._is_gathered):
                keys = [key for key in keys if not self._is_constant(key, shares[key])]
            changed.own = keys
        if keys := sorted({key for each in changed.all for key in each}):
            transfers.settle(call, keys, shares, ranks, self._here)

    @contextlib.contextmanager
    def _lent(self, pipeline: Pipeline, use: Use, initialise: bool = True) -> Iterator[None]:
        here = pipeline.here
        here.take_over(self._here)
        if self._binding is None or self._binding.is_empty or self._bound != (use, Share.epoch):
            self._bind(use)
            if initialise:
                self._initialise(pipeline, use)
            else:
                self._renew_masters(pipeline, use.state)
        binding = self._binding
        assert binding is not None
        binding.copy_constants()
        here.loaded.clear()
        try:
            yield
        finally:
            self._here.take_over(here)
            binding.take_back([*use.written, *here.loaded])
            for share in filter(None, map(binding.share_of, here.loaded)):
                share.is_drawn = False
            self._bound = use, Share.epoch
            if self._is_gathered:
                self._gather()

    def _bind(self, use: Use) -> Binding:
        binding = self._binding = Binding(self._scope, use.offloaded)
        rank, shares = self._here.rank, self.shares()
        for key, placement in use.state.items():
            if share := shares.get(key):
                if not self._is_constant(key, share):
                    self._place(key, share, placement)
                    if not binding.can_work_in(share, placement.parts):
                        share.hold_array(WHOLE, share.read())
                for part in placement.parts_on(rank):
                    binding.add(share, part)
        freshness.mark_fresh(self._scope, use.state)
        return binding

    def _place(self, key: str, share: Share, placement: StatePlacement) -> None:
        if not share.has_value:
            region = transfers.regions_of(placement, self._here).get(self._here.rank)
            dense = region and draws.drawn(share.tensor, placement.type, region, self._seed, key)
            share.hold(region, dense)
            share.place(placement)
            share.is_drawn = True
        elif share.type != placement.type:
            raise TranspileError(
                f"`{key}` is {share.type}, but the model now needs {placement.type}. Give "
                "parallelize a new optimizer."
            )
        transfers.move(key, share, placement, self._here)

    def _initialise(self, pipeline: Pipeline, use: Use) -> None:
        """Makes the state that is new with this pipeline, such as a thawed weight's moments."""
        here, program = pipeline.here, pipeline.program
        missing = [
            name
            for name in program.state.keys() - program.given
            if here.holds(name) and tensors.find(self._scope, name) is None
        ]
        with eager.static_mode():
            startup.initialise(pipeline, self._scope, missing)
        self._adopt_initialised(pipeline, use.state)

    def _adopt_initialised(self, pipeline: Pipeline, state: Holdings) -> None:
        self._adopt(state)
        self._renew_masters(pipeline, state)

    def _adopt(self, state: Holdings) -> None:
        """Gives the optimizer a tensor for each piece of its state that only the scope has."""
        assert self._binding is not None
        shares, owners = self.shares(), self._optimizer_state.owners()
        # A master comes first, since the other state of its weight is named after it.
        for key in sorted(state.keys() - shares.keys(), key=lambda k: (not k.endswith(MASTER), k)):
            placement = state[key]
            if (parameter := stem_of(key, owners)) is None:
                continue
            if key.startswith(f"{parameter}@"):
                tensor = self._windows[key] = eager_memory.without_data(key, placement.type)
            else:
                tensor = self._optimizer_state.add(
                    owners[parameter], parameter, key, placement.type
                )
            share, self._signature = Share.of(tensor, key), None
            share.place(placement)
            share.hold(None, None)
            for part in placement.parts_on(self._here.rank):
                share.hold(part.region, self._scope.var(part.name).get_tensor())
                self._binding.add(share, part)
        self.shares()

    def _renew_masters(self, pipeline: Pipeline, state: Holdings) -> None:
        """The optimizer would overwrite what the script set, from the weight's float32 copy."""
        here = pipeline.here
        for key in state:
            if key + MASTER in state and key + MASTER in self._shares:
                now = self._shares[key].version, self._shares[key + MASTER].version
                then, self._versions[key] = self._versions.get(key, now), now
                if now[0] != then[0] and now[1] == then[1] and here.holds(key):
                    here.write(masters_of({key: here.read(key)}, state, here.rank))

    def _gather(self) -> None:
        Binding(self._scope, ())  # so that the scope lets go of the parts
        self._checksums = {}
        for key, share in self.shares().items():
            if key in self._weights.tensors:
                transfers.move(key, share, None, self._here)
                if len(self._here.world) > 1:
                    self._checksums[key] = share.checksum()
            elif self._gathers_optimizer and key not in self._windows:
                transfers.move(key, share, None, self._here, paddle.CPUPlace())

    def _scatter(self) -> None:
        call, world = "the end of trainer.gathered", self._here.world
        self._weights.refresh()
        self._weights.note_views()
        self._settle(call, world)
        self._is_gathered = False
        with self.at_home(call, world, {}):
            pass

    def _notice_changes_while_gathered(self) -> None:
        for key, share in self._shares.items():
            if share.change or (
                key in self._checksums and self._checksums[key] != share.checksum()
            ):
                share.change = Change.FIRST_WINS

    def _warn_of_random_weights(self, pipeline: Pipeline) -> None:
        frozen = sorted(self._uses[pipeline].read - self._changed)
        held = (name for name in frozen if pipeline.here.holds(name) and name in self._shares)
        if drawn := [name for name in held if self._shares[name].is_drawn]:
            warnings.warn(
                f"{some(drawn)} were made under LazyGuard, are not trained and were never loaded, "
                "so they stay random. Load them with transpiler.load_weights, and give it layer= "
                "for a Layer outside the model.",
                TranspileWarning,
                stacklevel=5,
            )


@contextlib.contextmanager
def _lending_own_state(
    own: Sequence[tuple[OwnStep, Mapping[str, Type], Mapping[str, np.ndarray]]], home: Home
) -> Iterator[None]:
    """Puts copies of it in the scope, and takes back what is loaded there."""
    here, scope = home.here, home.here.started_scope("saving")
    for _, _, arrays in own:
        for key in filter(here.holds, arrays):
            tensors.store(scope, key, tensors.from_array(arrays[key], paddle.CPUPlace()))
    try:
        yield
        for step, types, _ in own:
            step.load({key: here.read(key) for key in here.loaded.intersection(types)})
    finally:
        for key in (key for _, types, _ in own for key in types):
            tensors.release(scope, key)
