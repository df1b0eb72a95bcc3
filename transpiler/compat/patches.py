"""Every attribute of Paddle's that we patch. docs/patches.md shows this table."""

import functools

from transpiler.bindings import autodiff, eager_access, guards, in_place, lifetimes, steady_draws
from transpiler.bindings.patching import Patch
from transpiler.compat import clones, executor_run, idioms, plain_training
from transpiler.compat import paddle_calls as calls
from transpiler.config.graph_values import assign_configs
from transpiler.tracing import eager_ops, narrow_ops, python_state
from transpiler.tracing.regions import calls as region_calls
from transpiler.tracing.regions import watching

_EXECUTOR, _PROGRAM = "paddle.static.Executor", "paddle.pir.Program"
# The public calls look these modules' functions up each time, so earlier imports are covered too.
_IO, _PIR_IO = "paddle.static.io", "paddle.static.pir_io"
_LOADERS = "paddle.base.reader.DataLoader paddle.io.DataLoader"  # Paddle 2 had it in both
_STRATEGY = "paddle.distributed.fleet.base.distributed_strategy"
_UNMARKED = "A stage mark on this op would make the program impossible to save."
_WRITES = "Gives a write in place its eager gradient, in any program."
_DATASET = "Names its replacement, for a transpiled program."
_BLOCK, _WHILE = "paddle.pir.Block", "paddle.base.libpaddle.pir.WhileOp"
_COPIES = "Gives copies, since an argument that outlives its block corrupts later programs."
_WHOLE, _SHARE = "Refuses to take only a part of a model.", "Loads only this rank's share."

AT_IMPORT = (
    Patch(_EXECUTOR, "run", executor_run.run, "Runs a transpiled program as a pipeline."),
    Patch("paddle.base.framework", "switch_device", guards.switch_device, "Marks ops' stages."),
    Patch("paddle.pir.core", "parameter", guards.build_unmarked, _UNMARKED),
    Patch("paddle.pir.core", "set_parameter", guards.build_unmarked, _UNMARKED),
    Patch("paddle.pir.Value", "__setitem__", in_place.set_item, _WRITES),
    Patch("paddle._C_ops", "assign_out_", in_place.assign_out, _WRITES),
    Patch("paddle.autograd.ir_backward", "calc_gradient_helper", in_place.differentiate, _WRITES),
    Patch(_BLOCK, "args", lifetimes.own_arguments, _COPIES),
    Patch(_BLOCK, "kwargs", lifetimes.own_arguments, _COPIES),
    Patch(_WHILE, "block_arguments", lifetimes.own_arguments, _COPIES),
    Patch(_PROGRAM, "__getattr__", idioms.missing_attribute, "Explains old attributes."),
    Patch("paddle.static.CompiledProgram", "__init__", idioms.compiled_program, "Takes pipelines."),
    Patch(_LOADERS, "from_generator", idioms.from_generator, "Explains `iterable=False`."),
    Patch(_EXECUTOR, "train_from_dataset", idioms.from_dataset, _DATASET),
    Patch(_EXECUTOR, "infer_from_dataset", idioms.from_dataset, _DATASET),
    Patch(_STRATEGY, "assign_configs_value", assign_configs, "Takes values as checkpoints."),
    Patch(_PROGRAM, "clone", clones.clone, "Remembers the original, and explains `for_test`."),
    Patch(_PROGRAM, "set_is_test_attr", clones.set_is_test_attr, "Makes a clone forward-only."),
    Patch(_IO, "normalize_pir_program", clones.normalize, "Makes the result forward-only."),
    Patch(_PIR_IO, "normalize_pir_program", calls.prune_for_inference, _WHOLE),
    Patch(_IO, "save_pir", calls.save, _WHOLE),
    Patch(_IO, "save_vars_pir", calls.save_vars, _WHOLE),
    Patch(_PROGRAM, "state_dict", calls.state_dict, _WHOLE),
    Patch(_IO, "load_pir", calls.load, _SHARE),
    Patch(f"{_IO} paddle.static", "set_program_state", calls.set_program_state, _SHARE),
    Patch(_PROGRAM, "set_state_dict", calls.set_state_dict, _SHARE),
)
UNDER_THE_CLI = (
    Patch("paddle.optimizer.Optimizer", "minimize", plain_training.minimize, "Notes a plain call."),
    Patch(_EXECUTOR, "run", plain_training.run, "Stops the script after such a call."),
)
PATCHES = {
    "From the import on": AT_IMPORT,
    "During `minimize`": autodiff.PATCHES,
    "While `parallelize` traces a Layer": (
        *eager_ops.PATCHES,
        *narrow_ops.PATCHES,
        *python_state.PATCHES,
    ),
    "While it looks for eager regions, and while the rest of a function runs": region_calls.PATCHES,
    "While it rehearses an eager region": watching.PATCHES,
    "From the first `parallelize` on": eager_access.FOR_GRADIENTS,
    "From then on, with several ranks or 16-bit weights": eager_access.FOR_CONTENTS,
    "While `dump`, `check` or `plan` runs a script": UNDER_THE_CLI,
    "While `check --run` trains": steady_draws.PATCHES,
}


@functools.cache
def install() -> None:
    guards.first_op_id()  # ops from here on can have marks
    for patch in AT_IMPORT:
        patch.apply()
