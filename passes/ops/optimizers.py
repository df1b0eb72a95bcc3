"""The steps of optimizers."""

from passes.ir import Op
from passes.ops.dims import Dims, Types, labels_for
from passes.ops.registry import fixed, rule


@rule(
    "sgd_ momentum_ adam_ adamw_ adamax_ adagrad_ adadelta_ rmsprop_ nadam_ radam_ rprop_",
    update=True,
    elementwise_update=True,
)
@rule("fast_adam", elementwise_update=True)
def _elementwise(op: Op, types: Types) -> Dims:
    """All that has the parameter's shape goes with it. The rest are settings."""
    shape = types[op.inputs[0]].shape
    operands, results = (
        [
            labels_for(len(shape)) if name and types[name].shape == shape else ("*",)
            for name in names
        ]
        for names in (op.inputs, op.outputs)
    )
    if op.type == "rprop_":
        operands[-1] = ("*",)  # the two bounds of its rates
    return Dims(tuple(operands), tuple(results))


fixed("lamb_ lars_momentum_ asgd_ merged_adam_ merged_momentum_", "* -> *", update=True)
fixed("dpsgd", "* -> *", update=True, random=True)
fixed("average_accumulates_ merge_selected_rows get_tensor_from_selected_rows", "* -> *")
