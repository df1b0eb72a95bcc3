"""Decides, for one trace, which calls are regions, and what each is handed."""

import logging
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import takewhile
from types import FrameType
from typing import Any

import numpy as np
import paddle

from transpiler.bindings import pir
from transpiler.tracing.callers import is_users
from transpiler.tracing.python_state import PythonState
from transpiler.tracing.recording import Recording
from transpiler.tracing.regions import calls
from transpiler.tracing.regions.hand_over import (
    TracedCall,
    are_alike,
    frozen,
    handed_over,
    hides_values,
)
from transpiler.tracing.regions.plan import Cause, RegionPlan
from transpiler.tracing.regions.region import EagerRegion
from transpiler.tracing.regions.rehearsal import Rehearsal, Rehearser
from transpiler.tracing.regions.samples import samples
from transpiler.tracing.regions.signatures import Signature
from transpiler.tracing.regions.watching import Unfit, UsesWeights, Watch
from transpiler.tracing.slots import Slots, Variable
from transpiler.tracing.untraceable import Untraceable

_LOG = logging.getLogger("transpiler")
_MOST_ELEMENTS = 2**22  # of a region's operands


class TooLarge(BaseException):
    """A rehearsal with all rows would take long."""


@dataclass
class ChosenCall:
    cause: Cause
    handed: list[str]  # the sites, from the region's own on
    labels: Collection[str]  # of the variables that the trace has changed, and that it reads
    rehearsal: Rehearsal
    signature: Signature
    owner: Any  # the Layer whose other weights a rare branch might use
    hooked: Collection[str]  # its weights that have gradient hooks

    def shared(self, plan: RegionPlan) -> set[str]:
        """What no other region may touch, since that one might run on another rank."""
        own, names = self.rehearsal.volatile, self.rehearsal.names.loaded
        others = names - {each.name for each in own.values()}
        return {
            *self.hooked,
            *own,
            *(n for n, each in plan.volatile.items() if each.name in others),
        }


class Choices:
    def __init__(self, plan: RegionPlan, model: Any, roots: Mapping[str, Any], python: PythonState):
        self.plan, self._model, self._roots, self._python = plan, model, roots, python
        self.rehearser = Rehearser(model, roots)
        self.may_shrink = False  # the batch may yet be cut down to a few rows for rehearsals
        self.chosen: dict[str, ChosenCall] = {}  # by site
        self._unfit: dict[tuple[str, tuple[str, ...]], Unfit] = {}
        self._with_weights: set[tuple[str, tuple[str, ...]]] = set()
        self._watched: dict[str, Variable] = {}  # those that the trace changes, by label
        self._modes: dict[str, tuple[Variable, Any]] = {}  # and what `eval()` has changed

    def note_modes(self) -> None:
        changed = self._python.changed_variables().items()
        self._modes = {label: (each, frozen(each.get())) for label, each in changed}

    def state(self) -> dict[str, Any]:
        return {label: frozen(each.get()) for label, each in self._watched.items()}

    def widen(self, call: TracedCall, refusal: Untraceable) -> bool:
        """Whether the run has lacked something: a function to see, or a variable to watch."""
        layers = set(map(id, _layers_around(call)))
        running = (
            calls.function_of(frame)
            for frame in _inside(refusal.frames)
            if frame.f_code.co_name != "forward" or id(frame.f_locals.get("self")) not in layers
        )
        new = [each for each in dict.fromkeys(running) if each and each not in self.plan.functions]
        if new:  # which become a part of sites
            self.plan.functions += new
            self.chosen = {site: each for site, each in self.chosen.items() if not each.handed}
        unseen = {
            label: each
            for label, each in self._python.changed_variables().items()
            if label not in self._watched and not each.is_generator
            if label not in self._modes or not are_alike(each.get(), self._modes[label][1])
        }
        by_kind = defaultdict(list)  # the other blocks of a model are likely to do the same
        for slots in self._python.slots if unseen else ():
            by_kind[_kind_of(slots)].append(slots)
        for variable in unseen.values():
            alike = by_kind[_kind_of(variable.slots)] if variable.slots.label != "{}" else ()
            twins = (Variable.of(each, variable.key) for each in alike)
            self._watched |= {each.label: each for each in twins}
        self._watched |= unseen
        return bool(new or unseen)

    def choose(
        self,
        call: TracedCall,
        run: Recording,
        refusal: Untraceable,
        known: Mapping[int, np.ndarray],
    ) -> ChosenCall:
        """In dynamic mode. Raises Unfit if the call cannot be a region."""
        sites = _handed_sites(call, run, refusal)
        attempts = [(sites, False), *([([], False)] if sites else ())]
        if not call.site:  # noise in the weights may be what it fails on
            attempts.append(([], True))
        for handed, is_exact in attempts:
            key = call.site, tuple(handed)
            name = f"{call.site or 'The model'} after {len(handed)} calls"
            if is_exact or key not in self._unfit:
                try:
                    choice = self._try(call, run, Cause.of(refusal), handed, known, is_exact)
                except Unfit as unfit:
                    _LOG.debug(f"{name} cannot be a region: {unfit} {unfit.__cause__ or ''}")
                    self._unfit[key] = unfit
                    continue
                _LOG.debug(f"{name} is a region, because of {refusal}")
                self._adopt(call.site, choice)
                return choice
        raise self._unfit[key]

    def choose_without_weights(
        self,
        call: TracedCall,
        run: Recording,
        refusal: Untraceable,
        known: Mapping[int, np.ndarray],
    ) -> TracedCall | None:
        """Makes a region of the outermost call around this one whose rest uses no weight."""
        found, around, forbidden = None, [call], set(map(id, self._model.parameters()))
        while around[-1].parent:
            around.append(around[-1].parent)
        for each in around[1:]:
            sites = _handed_sites(each, run, refusal)
            key = each.site, tuple(sites)
            if key in self._with_weights:
                break
            if key not in self._unfit and (not each.site or refusal.is_held_by(each.start)):
                try:
                    choice = self._try(each, run, Cause.of(refusal), sites, known, False, forbidden)
                except Unfit as unfit:
                    self._unfit[key] = unfit
                except UsesWeights:
                    self._with_weights.add(key)
                    break
                else:
                    found = each, choice
        if found is None:
            return None
        _LOG.debug(f"{found[0].site or 'The model'} is one region from here on: {refusal}")
        self._adopt(found[0].site, found[1])
        return found[0]

    def region_of(
        self,
        call: TracedCall,
        run: Recording,
        handed: Sequence[str],
        labels: Collection[str] | None,
    ) -> EagerRegion:
        """With all the variables that the trace has changed, if `labels` is None."""

        def read(state: Mapping[str, Any]) -> dict[str, Any]:
            return {n: each for n, each in sorted(state.items()) if labels is None or n in labels}

        inner = {each.site.removeprefix(call.site): each for each in call}
        changed = {n: x for n, x in call.state.items() if not are_alike(x, self._watched[n].first)}
        given = {
            **call.arguments,
            "handed": {site: (inner[site].result, read(inner[site].changes)) for site in handed},
            "state": read({**{n: value for n, (_, value) in self._modes.items()}, **changed}),
        }
        variables = {n: each for n, (each, _) in self._modes.items()} | self._watched
        is_layer = isinstance(call.callee, paddle.nn.Layer)
        return EagerRegion(
            call.site,
            call.function,
            is_layer,
            given,
            variables,
            [*self.plan.functions],
            run.paths,
            call.has_grad,
        )

    def go_back(self, call: TracedCall, choice: ChosenCall) -> None:
        """Undoes what the trace did to Python's state after the last call that is handed over."""
        last = [each for each in call if each.site == call.site + "".join(choice.handed[-1:])][-1]
        for label, value in {**last.state, **last.changes}.items():
            if self._watched[label].slots.write and not are_alike(
                value, self._watched[label].get()
            ):
                self._watched[label].set(value)

    def forget_failures(self) -> None:
        self._unfit.clear()

    def doubt(self, source: str | None) -> None:
        for choice in self.chosen.values():
            if choice.cause.source == source:
                choice.signature = choice.signature.without_evidence()

    def add_idle_weights(self, run: Recording) -> None:
        """Those that nothing has used, such as an expert that the samples did not reach."""
        for choice in self.chosen.values():
            if choice.owner is not None and not choice.signature.has_evidence:
                own = map(run.weights.known_name, choice.owner.state_dict(use_hook=False).values())
                idle = {n for n in own if n and n not in run.state and run.weights.type_of(n).size}
                weights = sorted(idle.union(choice.signature.weights))
                choice.signature = replace(choice.signature, weights=weights)

    def _adopt(self, site: str, choice: ChosenCall) -> None:
        """It takes the place of the regions in it, unless a call that is handed over has them."""
        kept = tuple(f"{site}{each}/" for each in choice.handed)
        self.chosen = {
            other: each
            for other, each in self.chosen.items()
            if not other.startswith(f"{site}/") or f"{other}/".startswith(kept)
        }
        self.chosen[site] = choice

    def _try(
        self,
        call: TracedCall,
        run: Recording,
        cause: Cause,
        handed: list[str],
        known: Mapping[int, np.ndarray],
        is_exact: bool,
        forbidden: Collection[int] = (),
    ) -> ChosenCall:
        plan, region = self.plan, self.region_of(call, run, handed, None)
        if plan.lessons.get(call.site, True) is None:
            raise Unfit("Its result has another form at each step.")
        if hides_values(call.arguments) or hides_values(region.given["state"]):
            raise Unfit("It is given tensors inside of other objects.")
        if (
            self.may_shrink
            and sum(pir.type_of(each).size for each in region.values) > _MOST_ELEMENTS
        ):
            raise TooLarge
        now = PythonState(self._roots, self._python)
        try:
            self._python.restore()
            arrays = samples(run, region.values, known)
            rehearsal = self.rehearser.rehearse(region, run, arrays, Watch(is_exact, forbidden))
        except Unfit:
            raise
        except Exception as error:
            raise Unfit from error
        finally:
            now.restore()
        variables = region.variables.items()
        labels = {n for n, each in variables if rehearsal.names.may_read(each.name)}
        signature = rehearsal.signature
        if lesson := plan.lessons.get(call.site):
            if (merged := signature.merged(lesson)) is None and call.site:
                raise Unfit("Its result has another form at each step.")
            signature = merged or signature
        hooked = run.hooked.keys() & signature.weights
        is_named = cause.source in plan.refused or cause.source in plan.repeated
        if hooked or is_named or rehearsal.changed.keys() & plan.volatile.keys():
            signature = signature.without_evidence()
        plan.volatile |= {
            n: each for n, each in rehearsal.volatile.items() if not each.is_generator
        }
        run.weights.of_regions.update(
            (id(each.slots.read()), each.key)
            for each in rehearsal.changed.values()
            if each.slots.are_named
        )
        has_weights = region.is_layer or signature.weights
        owner = next(_layers_around(call), self._model) if has_weights else None
        return ChosenCall(cause, handed, labels, rehearsal, signature, owner, hooked)


def _handed_sites(call: TracedCall, run: Recording, refusal: Untraceable) -> list[str]:
    until = run.last_op if refusal.until is None else refusal.until
    found = handed_over(call, run, until, _inside(refusal.frames))
    return [each.site.removeprefix(call.site) for each in found]


def _layers_around(call: TracedCall | None) -> Iterator[Any]:
    while call:
        if isinstance(call.callee, paddle.nn.Layer):
            yield call.callee
        call = call.parent


def _inside(frames: Sequence[FrameType]) -> list[FrameType]:
    """The user's, from the innermost to the call of the model."""
    inner = takewhile(lambda frame: frame.f_code.co_name != "call_model", frames)
    return list(filter(is_users, inner))


def _kind_of(slots: Slots) -> tuple[Any, ...]:
    return re.sub(r"\d+", "", slots.label), slots.are_attributes, slots.are_named, not slots.write
