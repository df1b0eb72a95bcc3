"""Follows the calls of one run of the model, and makes a region of one that cannot be traced.

A run that finds a new region is spoilt, since it has traced a part of that call. It goes on to find
the others, and the next run stops each of those calls at the right place.
"""

import sys
import traceback
from dataclasses import replace
from typing import Any

import numpy as np
import paddle

from passes.errors import TranspileError
from transpiler.bindings import pir
from transpiler.bindings.patching import Plain
from transpiler.tracing.callers import users_line
from transpiler.tracing.recording import Recording
from transpiler.tracing.regions import building, calls
from transpiler.tracing.regions.building import BuiltRegion, NoEvidence
from transpiler.tracing.regions.choices import Choices, ChosenCall
from transpiler.tracing.regions.hand_over import TracedCall, are_alike, frozen, refuse_out_of_reach
from transpiler.tracing.regions.plan import Cause
from transpiler.tracing.regions.watching import Unfit
from transpiler.tracing.untraceable import START, Untraceable


class Again(BaseException):
    """The plan has changed, and the model is to be run anew."""


class _Break(BaseException):
    """The last call that is handed over has returned."""


class Fallback:
    def __init__(self, run: Recording, choices: Choices, may_choose: bool) -> None:
        self.run, self.choices, self.plan = run, choices, choices.plan
        self.may_choose, self.is_spoilt = may_choose, False
        self.regions: list[BuiltRegion] = []
        self._sites = calls.Sites(run.paths)
        self._current: TracedCall | None = None
        self._target: TracedCall | None = None  # the caller that a refusal is on its way to
        self._weights_seen = -1  # as many as the trace had used at the latest region
        self._breaks: set[str] = set()
        self._touched: dict[str, int] = {}  # what regions share, and the op of the first of them
        self._contents: dict[int, np.ndarray] = {}  # of the regions' results, as rehearsed

    def call_model(self, function: Plain, batch: Any) -> Any:
        with calls.intercepted(self.plan.functions, self._intercept):
            return self._call("", None, function, (batch,), {})

    def refuse_shared(self, label: str, cause: Cause) -> None:
        """The line must run eagerly, and in one region with any other that touches the variable."""
        since = self._touched.get(label)
        self.run.refuse(cause.text, source=cause.source, since=since, until=since and since - 1)

    def repeat(self, cause: Cause) -> None:
        """The line must run at each step, but the calls around it may stay traced."""
        if self.run.answer:
            raise NoEvidence
        assert self._current is not None
        self._current.repeats = self._current.repeats or cause

    def _intercept(self, callee: Any, function: Plain, args: Any, kwargs: Any) -> Any:
        if pir.current_block() != self.run.block:
            return function(*args, **kwargs)
        with self._sites.entered(callee) as site:
            result = self._call(site, callee, function, args, kwargs)
        if site in self._breaks:
            raise _Break
        return result

    def _call(self, site: str, callee: Any, function: Plain, args: Any, kwargs: Any) -> Any:
        run, arguments = self.run, {"args": args, "kwargs": kwargs}
        if run.refusal:  # the model has caught it
            raise run.refusal
        call = TracedCall(
            callee,
            function,
            site,
            self._current,
            frozen(arguments),
            self.choices.state(),
            paddle.is_grad_enabled(),
            run.last_op,
        )
        if call.parent:
            call.parent.children.append(call)
        self._current, tracer = call, sys.gettrace()
        try:
            result = self._follow(call, args, kwargs)
        except Exception as error:
            sys.settrace(tracer)  # Python turns off one that raises
            result = self._recover(call, error)
        finally:
            self._current = call.parent
        call.end, call.result = run.last_op, frozen(result)
        now = self.choices.state()
        call.changes = {n: new for n, new in now.items() if not are_alike(new, call.state[n])}
        call.may_be_skipped = are_alike(call.arguments, arguments) and not run.is_recomputing
        return result

    def _follow(self, call: TracedCall, args: Any, kwargs: Any) -> Any:
        run, choice = self.run, self.choices.chosen.get(call.site)
        if choice:
            if choice.handed:
                self._breaks.add(last := call.site + choice.handed[-1])
                try:
                    call.function(*args, **kwargs)
                    run.refuse("This takes another way when it is run again")
                except _Break:
                    pass
                finally:
                    self._breaks.discard(last)
            return self._build(call, choice)
        if not call.site and self.plan.whole:
            self._refuse(self.plan.whole, until=START)
        if (path := run.paths.get(id(call.callee))) in self.plan.forced:
            self._refuse(Cause(f"`eager` lists {path}", users_line()))
        result = call.function(*args, **kwargs)
        if not call.site:
            refuse_out_of_reach(result)
        if call.repeats and not run.refusal:
            self._refuse(call.repeats)
        if run.refusal:
            raise run.refusal
        return result

    def _refuse(self, cause: Cause, until: int | None = None) -> None:
        self.run.refuse(cause.text, source=cause.source, since=until, until=until)

    def _recover(self, call: TracedCall, error: Exception) -> Any:
        run, refusal = self.run, self.run.refusal_for(error)
        if not self.may_choose or not isinstance(refusal, Untraceable):
            raise error
        is_building = call.site in self.choices.chosen and not self._target
        if refusal.is_fault and is_building:
            self.is_spoilt, run.refusal = False, TranspileError(str(refusal))
            raise run.refusal from error
        with run.outside():
            if self.choices.widen(call, refusal):
                raise Again
            # Between regions with no weight in between, tracing would gain nothing.
            if not self._target and self._weights_seen == self._count_weights():
                self._target = self.choices.choose_without_weights(
                    call, run, refusal, self._contents
                )
        is_paddles = (
            call.site
            and not isinstance(call.callee, paddle.nn.Layer)
            and call.callee not in self.plan.functions
        )
        is_too_small = self._target not in (None, call) or is_paddles
        if is_too_small or (call.site and not refusal.is_held_by(call.start)):
            raise refusal from refusal.__cause__
        try:
            with run.outside():
                choice = (
                    self.choices.chosen[call.site]
                    if self._target
                    else self.choices.choose(call, run, refusal, self._contents)
                )
        except Unfit as unfit:
            if call.site and refusal.is_fault and unfit.__cause__:
                run.refusal = None  # eager code fails too, and its caller may expect that
                raise error from None
            if call.site:
                raise refusal from refusal.__cause__
            run.refusal = _final(refusal, unfit)
            raise run.refusal from unfit.__cause__
        run.refusal, self.is_spoilt, self._target = None, True, None
        self.choices.go_back(call, choice)
        for label in [n for n, start in self._touched.items() if start > call.start]:
            del self._touched[label]
        return self._build(call, choice)

    def _build(self, call: TracedCall, choice: ChosenCall) -> Any:
        run = self.run
        for label in choice.shared(self.plan):
            if label in self._touched:
                cause = f"This shares {label} with an earlier eager region"
                self.refuse_shared(label, Cause(cause, choice.cause.source))
        region = self.choices.region_of(call, run, choice.handed, choice.labels)
        built = BuiltRegion(region, choice.rehearsal, choice.signature, choice.cause)
        with run.within(self._path_of(call)):
            try:
                result = building.build(run, built, len(self.regions))
            except NoEvidence:
                self.choices.doubt(choice.cause.source)
                if not self.may_choose:
                    raise Again from None
                self.is_spoilt, built = True, replace(built, signature=choice.signature)
                result = building.build(run, built, len(self.regions))
        self.regions.append(built)
        self._weights_seen = self._count_weights()
        self._touched.update(dict.fromkeys(choice.shared(self.plan), built.op))
        for value, array in zip(
            built.results, map(choice.rehearsal.arrays.get, choice.rehearsal.dtypes)
        ):
            if array is not None and all(n in (-1, m) for n, m in zip(value.shape, array.shape)):
                self._contents[pir.identity(value)] = array
        if (path := run.paths.get(id(call.callee))) is not None:
            run.results[path] = result
        return result

    def _count_weights(self) -> int:
        return len(self.run.state.keys() & self.run.weights.keyed.keys())

    def _path_of(self, call: TracedCall | None) -> str:
        while call and id(call.callee) not in self.run.paths:
            call = call.parent
        return self.run.paths[id(call.callee)] if call else ""


def _final(refusal: Untraceable, unfit: Unfit) -> TranspileError:
    if (error := unfit.__cause__) is None:
        return TranspileError(
            f"{refusal.cause}, and cannot run eagerly either. {unfit}", refusal.source
        )
    line = users_line(reversed(list(traceback.walk_tb(error.__traceback__))))
    return TranspileError(
        f"The model fails here, in eager mode too.\n{type(error).__name__}: {error}",
        line or refusal.source,
    )
