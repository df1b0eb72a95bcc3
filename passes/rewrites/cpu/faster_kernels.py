from dataclasses import dataclass, replace

from passes.ir import Op, Program, Trait
from passes.ops.fast_forms import is_full_precision
from passes.rewrites.cpu.patterns import second_is_vector

# Below these sizes, one slow op beats several fast ones.
_WIDE_NORM, _LARGE_NORM, _LARGE_PARAMETER = 128, 8192, 2048
_ADAM_SETTINGS = ("beta1", "beta2", "epsilon")


@dataclass(frozen=True)
class FasterKernels:
    """Replaces ops whose CPU kernels are not vectorised by equal ones, built from kernels that are.

    Before: layer_norm_grad(...)    multiply_grad(x, gain, g)    adamw_(...)
    After:  fast_layer_norm_grad(...)    fast_gain_grad(x, gain, g)    fast_adam(...)
    """

    def __call__(self, program: Program) -> Program:
        return program.with_ops(_faster(op, program) for op in program.ops)


def _faster(op: Op, program: Program) -> Op:
    if Trait.MAY_BE_EMPTY in op.traits:  # `affine_channel` divides by its number of rows
        return op
    if op.type == "layer_norm_grad" and _is_large_last_axis_norm(op, program):
        attrs = {"epsilon": op.attrs["epsilon"]}
        return replace(op, type="fast_layer_norm_grad", attrs=attrs, key=None)
    if op.type == "multiply_grad" and _is_large_gain(op, program):
        return replace(op, type="fast_gain_grad", attrs={}, key=None)
    if op.type in ("adam_", "adamw_") and _is_large_plain_adam(op, program):
        attrs = {name: op.attrs[name] for name in _ADAM_SETTINGS}
        attrs["decay"] = op.attrs["coeff"] if op.attrs.get("with_decay") else 0.0
        return replace(op, type="fast_adam", attrs=attrs, key=None)
    return op


def _is_large_last_axis_norm(op: Op, program: Program) -> bool:
    x = program.types[op.inputs[0]]
    complete = len(op.inputs) == 6 and len(op.outputs) == 3 and all(op.outputs)
    last_axis = op.attrs["begin_norm_axis"] == len(x.shape) - 1 and x.shape[-1] > 0
    large = x.shape[-1] >= _WIDE_NORM or x.size >= _LARGE_NORM
    whole = _has_whole_features(op, program)
    return complete and last_axis and large and whole and is_full_precision(op, program.types)


def _is_large_gain(op: Op, program: Program) -> bool:
    complete = len(op.inputs) == 3 and len(op.outputs) == 2 and all(op.outputs)
    whole = _has_whole_features(op, program)
    is_gain = complete and whole and second_is_vector(op, program.types)
    return is_gain and program.types[op.inputs[1]].size >= _WIDE_NORM


def _has_whole_features(op: Op, program: Program) -> bool:
    shards = (shard for name in op.inputs for _, shard in program.sharding_of(name).shards())
    return all(shard.length for shard in shards)


def _is_large_plain_adam(op: Op, program: Program) -> bool:
    special = any(op.attrs.get(name) for name in ("amsgrad", "use_global_beta_pow"))
    plain = len(op.inputs) == 7 and not special and op.attrs.get("lr_ratio", 1) == 1
    constant = all(name in op.attrs for name in _ADAM_SETTINGS)
    large = program.types[op.inputs[0]].size >= _LARGE_PARAMETER
    single = {program.types[name].dtype for name in op.inputs} == {"float32"}
    return plain and constant and large and single
