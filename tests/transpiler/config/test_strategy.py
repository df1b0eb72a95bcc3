"""Walks Paddle's DistributedStrategy: each field is honoured, harmless or refused by name."""

import re

import paddle
import pytest

from passes.settings import Settings
from transpiler import TranspileError, fleet
from transpiler.config.strategy import options_of

HONOURED = re.compile(
    r"amp|recompute|localsgd|gradient_merge|pipeline|sharding|fp16_allreduce|fuse_all_reduce_ops"
    r"|fuse_grad_size_in_MB|recompute_configs\.checkpoints|(localsgd|gradient_merge)_configs\..*"
    r"|amp_configs\.(?!use_optimizer_fp16).*"
    r"|pipeline_configs\.(micro_batch_size|accumulate_steps|schedule_mode)"
    r"|(sharding|hybrid)_configs\.(pp|dp|mp|sep|sharding)_degree|.*\.tensor_parallel_degree"
    r"|sharding_configs\.(stage|hybrid_dp|_dp_as_optimizer_sharding|gradient_merge_acc_step)"
    r"|sharding_configs\.optimize_offload|recompute_configs\.enable_offload"
)
# Fusions, streams, timers, buffer sizes and the choice of kernels.
HARMLESS = re.compile(
    r"a_sync|.*(nccl|cudnn|conv_work|hierarchical|overlap|calc_|release_grad|enable_timer).*"
    r"|fuse_grad_.*|last_comm_group_size_MB|find_unused_parameters|without_graph_optimization"
    r"|build_strategy\.(?!reduce_strategy|debug_graphviz_path).*|pipeline_configs\..*"
    r"|.*\.(segment_broadcast_MB|pp_allreduce_in_optimize|enable_optimizer_timer|scale_gradient)"
    r"|.*pp_configs\.(use_batch_p2p_comm|delay_scale_loss|enable_dynamic_shape|clear_every.*)"
    r"|sharding_configs\.(optimize_cast|.*segment_.*|enable_tuning)"
    r"|recompute_configs\.(enable_tuning|checkpoint_shape)"
    r"|tensor_parallel|.*\.tensor_init_seed|hybrid_configs\.mp_configs\..*"
)
VALID = {"schedule_mode": "ZBH1", "decr_ratio": 0.5, "dp_degree": 2}


def is_repeated(field):
    return field.is_repeated if hasattr(field, "is_repeated") else field.label == 3


def leaves(descriptor, prefix=""):
    for field in descriptor.fields:
        if field.message_type is None or is_repeated(field):
            yield prefix + field.name, field
        else:
            yield from leaves(field.message_type, f"{prefix}{field.name}.")


def change(message, path, field):
    for name in path.split(".")[:-1]:
        message = getattr(message, name)
    value = getattr(message, field.name)
    if is_repeated(field) and field.message_type is not None:
        value.add()
    elif is_repeated(field):
        value.append("name" if field.type == field.TYPE_STRING else 1)
    elif isinstance(value, bool):
        setattr(message, field.name, not value)
    else:
        other = value + ("x" if isinstance(value, str) else 1)
        setattr(message, field.name, VALID.get(field.name, other))


def read(strategy):
    return Settings.from_keywords(options_of(strategy, {}))


def verdict(path, field):
    strategy = fleet.DistributedStrategy()
    strategy.pipeline = True
    switch = path.partition("_configs.")[0]
    if switch != path and switch in strategy.strategy.DESCRIPTOR.fields_by_name:
        setattr(strategy.strategy, switch, True)
    try:
        before = read(strategy)
    except TranspileError as error:
        assert f"strategy.{switch} " in str(error)
        return "refused"
    change(strategy.strategy, path, field)
    try:
        return "harmless" if read(strategy) == before else "honoured"
    except TranspileError as error:
        assert path in str(error)
        return "refused"


def test_every_field_has_the_fate_that_it_should():
    fields = dict(leaves(fleet.DistributedStrategy().strategy.DESCRIPTOR))
    assert {"build_strategy.reduce_strategy", "gradient_scale_configs.scale_strategy"} < {*fields}
    expected = dict.fromkeys(fields, "refused")
    expected |= dict.fromkeys(filter(HARMLESS.fullmatch, fields), "harmless")
    expected |= dict.fromkeys(filter(HONOURED.fullmatch, fields), "honoured")
    assert {path: verdict(path, field) for path, field in fields.items()} == expected


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("build_strategy", paddle.static.BuildStrategy()),
        ("a_sync", False),
        ("dgc_configs", {"rampup_step": 3}),
        ("hybrid_configs", {"order": ["dp", "pp", "mp"], "mp_degree": 1}),
    ],
)
def test_settings_that_change_nothing(name, value):
    strategy = fleet.DistributedStrategy()
    setattr(strategy, name, value)
    assert read(strategy) == Settings(pipeline=False)


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("a_sync", True, "a_sync.*parameter-server"),
        ("with_coordinator", True, "with_coordinator.*parameter-server"),
        ("hybrid_configs", {"order": ["pp", "dp", "mp"]}, "order.*in that order"),
        ("gradient_scale_configs", {"scale_strategy": "sum"}, "Scale the loss"),
        ("lamb", True, "paddle.optimizer.Lamb"),
        ("fs_client_param", {"passwd": "secret"}, "passwd is not supported"),
    ],
)
def test_refusals_through_paddles_setters(name, value, message):
    strategy = fleet.DistributedStrategy()
    setattr(strategy, name, value)
    with pytest.raises(TranspileError, match=message):
        read(strategy)
