"""Keeps Paddle's own saving and loading right in a scope that holds only a share of a model.

Scripts often make these calls on one rank only, so none of them waits for another. They go by the
scope rather than the program, since a clone of the main program reads the same variables.
"""

import warnings
from collections.abc import Iterable, Mapping
from typing import Any

import paddle

from passes.errors import CheckpointError, TranspileWarning
from transpiler.bindings.arrays import converted
from transpiler.bindings.paddle_io import persistent_types
from transpiler.bindings.patching import Plain
from transpiler.checkpoint.holdings import holdings, optimizer_keys
from transpiler.checkpoint.refusals import some
from transpiler.checkpoint.weights import checked_array, share_of
from transpiler.compat import clones
from transpiler.runtime.pipeline import Pipeline


def save(plain: Plain, program: Any, *args: Any, **kwargs: Any) -> Any:
    _refuse_part("paddle.static.save", program)
    _warn_of_optimizer("paddle.static.save", program)
    return plain(program, *args, **kwargs)


def save_vars(plain: Plain, dirname: Any, program: Any, vars: Any, filename: Any) -> Any:
    if vars is None:
        saved = paddle.static.default_main_program() if program is None else program
        _refuse_part("save_vars", saved)
        _warn_of_optimizer("save_vars", saved)
    elif _pipelines():
        vars = list(vars)
        _refuse_names("save_vars", [value.name for value in vars])
    return plain(dirname, program, vars, filename)


def prune_for_inference(plain: Plain, *args: Any, **kwargs: Any) -> Any:
    pruned = clones.normalize(plain, *args, **kwargs)
    _refuse_part("save_inference_model", pruned)
    return pruned


def state_dict(plain: Plain, program: Any, mode: str = "all", scope: Any = None) -> Any:
    _refuse_part("Program.state_dict", program, scope)
    if mode != "param":
        _warn_of_optimizer("Program.state_dict", program)
    return plain(program, mode, scope)


def load(plain: Plain, program: Any, prefix: str, *args: Any) -> Any:
    if not _pipelines_of(program):
        return plain(program, prefix, *args)
    with open(f"{prefix}.pdparams", "rb"):  # without it, Paddle would try its legacy formats
        values = paddle.static.load_program_state(prefix)
    if missing := [name for name in persistent_types(program) if name not in values]:
        raise CheckpointError(
            f"{prefix}.pdparams lacks {some(missing)}. Load a file of the same model, or load a "
            "part with paddle.static.set_program_state."
        )
    _assign(program, values)
    return None


def set_program_state(plain: Plain, program: Any, state_dict: Mapping[str, Any]) -> Any:
    if not _pipelines_of(program):
        return plain(program, state_dict)
    if unused := _assign(program, state_dict):
        message = f"The program has nothing named {some(unused)}. They were left out."
        warnings.warn(message, TranspileWarning, stacklevel=3)
    return None


def set_state_dict(
    plain: Plain, program: Any, state_dict: Any, scope: Any, copy_tensor: bool = False
) -> Any:
    if not _pipelines_of(program, scope):
        return plain(program, state_dict, scope, copy_tensor)
    with paddle.static.scope_guard(scope):
        return set_program_state(plain, program, state_dict)


def _pipelines(scope: Any = None) -> list[Pipeline]:
    """Those that were started in the scope."""
    scope = paddle.static.global_scope() if scope is None else scope
    if not isinstance(scope, type(paddle.static.global_scope())):
        return []  # Paddle says what is wrong
    started = ((pipeline, pipeline.here.scope) for pipeline in Pipeline.alive)
    return [p for p, own in started if own is not None and own.raw_address() == scope.raw_address()]


def _pipelines_of(program: Any, scope: Any = None) -> list[Pipeline]:
    """Those in the scope that have placed some of the program's weights."""
    pipelines = _pipelines(scope)
    names = persistent_types(program) if pipelines else {}
    return [each for each in pipelines if not each.program.holders.keys().isdisjoint(names)]


def _refuse_part(call: str, program: Any, scope: Any = None) -> None:
    if _pipelines(scope):
        _refuse_names(call, persistent_types(program), scope)


def _refuse_names(call: str, names: Iterable[str], scope: Any = None) -> None:
    pipelines = _pipelines(scope)
    placed = (name for name in names if any(name in each.program.holders for each in pipelines))
    if elsewhere := sorted(
        n for n in placed if not any(each.here.holds_whole(n) for each in pipelines)
    ):
        raise CheckpointError(
            f"{call} would get only a part of the model, since other ranks hold {some(elsewhere)}. "
            "On every rank, call transpiler.save_checkpoint(directory, main), or "
            "transpiler.state_dict(main) for the weights."
        )


def _warn_of_optimizer(call: str, program: Any) -> None:
    pipeline = Pipeline.find(program)
    if pipeline is None:
        return
    changed = {name for op in pipeline.program.ops for name in op.overwrites}
    if any(s.kind == "optimizer" and n in changed for n, s in pipeline.program.state.items()):
        warnings.warn(
            f"{call} gets the weights, but not the optimizer's state, which a transpiled program "
            "keeps apart. To resume training, use transpiler.save_checkpoint.",
            TranspileWarning,
            stacklevel=3,
        )


def _assign(program: Any, values: Mapping[str, Any]) -> list[str]:
    """Takes this rank's share, and returns the names that mean nothing to the program.

    It checks the shares of other ranks too, so that all refuse the same values.
    """
    own = persistent_types(program)
    keys = optimizer_keys(name for name in values if name not in own)
    shares, used = [], set[str]()
    for pipeline in _pipelines_of(program):
        state = holdings(pipeline)
        known = {name: name for name in own if name in values and name in state}
        if pipeline.main is program:
            optimizers = {key for key, holding in state.items() if holding.kind == "optimizer"}
            known |= {name: key for name, key in keys.items() if key in optimizers}
        arrays = {key: checked_array(n, values[n], state[key].type) for n, key in known.items()}
        shares.append((pipeline, share_of(arrays, state, pipeline.here.rank)))
        used.update(known)
    # Another program may have weights of its own beside those that it shares with a pipeline.
    unplaced = {
        name: converted(checked_array(name, values[name], type), type.dtype)
        for name, type in own.items()
        if name in values and name not in used
    }
    for pipeline, share in shares:
        pipeline.here.write(share | unplaced)
    return [name for name in values if name not in used and name not in own]
