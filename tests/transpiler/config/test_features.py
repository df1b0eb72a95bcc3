"""Every field of the features' configs is honoured, checked or refused."""

from dataclasses import replace

import pytest
from paddle.distributed.fleet import DistributedStrategy

from passes.errors import TranspileError, TranspileWarning
from passes.layout import resolve_mesh
from passes.settings import (
    AmpConfigs,
    GradientMergeConfigs,
    HybridConfigs,
    LocalSgdConfigs,
    Settings,
    ShardingConfigs,
)
from transpiler.config.strategy import options_of


def options(**fields):
    strategy = DistributedStrategy()
    strategy.pipeline = True
    for name, value in fields.items():
        setattr(strategy, name, value)
    return Settings.from_keywords(options_of(strategy, {}))


def on(switch, **configs):
    return {switch: True, f"{switch}_configs": configs}


def degrees(**configs):
    return {"hybrid_configs": configs}


SCALING = {
    "init_loss_scaling": 8.0,
    "use_dynamic_loss_scaling": False,
    "incr_every_n_steps": 5,
    "decr_every_n_nan_or_inf": 3,
    "incr_ratio": 4.0,
    "decr_ratio": 0.25,
}


@pytest.mark.parametrize(
    ("fields", "changes"),
    [
        (on("amp"), {"amp": True}),
        (on("amp", **SCALING), {"amp": True, "amp_configs": AmpConfigs(8, False, 5, 3, 4, 0.25)}),
        (
            on("gradient_merge", k_steps=3, avg=False),
            {"gradient_merge": True, "gradient_merge_configs": GradientMergeConfigs(3, False)},
        ),
        (
            on("localsgd", k_steps=3, begin_step=5),
            {"localsgd": True, "localsgd_configs": LocalSgdConfigs(3, 5)},
        ),
        (on("sharding", stage=1), {"sharding": True}),
        (
            on("sharding", sharding_degree=1, dp_degree=2),
            {"hybrid_configs": HybridConfigs(2, 1), "sharding_configs": ShardingConfigs(2, 1)},
        ),
        (degrees(sharding_degree=2), {"sharding": True, "hybrid_configs": HybridConfigs(None, 2)}),
        ({"fp16_allreduce": True}, {"fp16_allreduce": True}),
    ],
)
def test_a_strategy_and_keywords_give_the_same_settings(fields, changes):
    expected = replace(Settings(), **changes)
    assert options(**fields) == expected
    assert Settings.from_keywords(fields) == expected


def test_old_names_map_to_sharding_and_gradient_merge():
    assert not options(**on("sharding", sharding_degree=1, dp_degree=2, hybrid_dp=True)).sharding
    for more in ({}, {"dp_degree": 2}):
        fields = on("sharding", sharding_degree=1, _dp_as_optimizer_sharding=True, **more)
        assert options(**fields).sharding
    merged = options(**on("sharding", gradient_merge_acc_step=4))
    assert merged.gradient_merge and merged.gradient_merge_configs == GradientMergeConfigs(4, True)
    with pytest.warns(TranspileWarning, match="no effect with a pipeline degree"):
        assert not options(**on("sharding", gradient_merge_acc_step=4, pp_degree=2)).gradient_merge


def test_offload_needs_a_device_with_memory_of_its_own():
    settings = options(**on("sharding", optimize_offload=True))
    assert not settings.offloads_optimizer and settings.on_device(False, False).offloads_optimizer
    assert options(**on("recompute", enable_offload=True)).enable_offload


def test_configs_need_their_switch():
    fields = {"gradient_merge_configs": {"k_steps": 3}}
    assert options(**fields) == Settings()  # as in Paddle
    with pytest.raises(TranspileError, match="gradient_merge=True"):
        Settings.from_keywords(fields)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        (on("amp", use_optimizer_fp16=True), "use_optimizer_fp16.*stay float32"),
        (on("amp", use_optimizer_fp16=True), "use_optimizer_fp16"),
        (on("amp", init_loss_scaling=0.0), "init_loss_scaling"),
        (on("amp", init_loss_scaling=float("nan")), "init_loss_scaling"),
        (on("amp", incr_ratio=0.5), "incr_ratio"),
        (on("amp", decr_ratio=1.0), "decr_ratio"),
        (on("gradient_merge", k_steps=0), "k_steps"),
        (on("localsgd", begin_step=-1), "begin_step"),
        (on("sharding", stage=4), "stage"),
        (on("sharding", gradient_merge_acc_step=2) | on("gradient_merge"), "in one place"),
        (on("sharding", mp_degree=4) | degrees(mp_degree=2), "mp_degree"),
        (on("sharding") | on("localsgd"), "localsgd cannot be combined with sharding"),
        (on("localsgd") | {"fp16_allreduce": True}, "with fp16_allreduce"),
        (on("sharding", sharding_degree=4) | degrees(sharding_degree=2), "different values"),
    ],
)
def test_refusals_name_the_field(fields, message):
    with pytest.raises(TranspileError, match=message):
        options(**fields)
    with pytest.raises(TranspileError, match=message):
        Settings.from_keywords(fields)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        (degrees(dp_degree=4), None),
        (degrees(dp_degree=1, sharding_degree=4), None),
        (on("sharding", sharding_degree=1, dp_degree=4), None),
        (on("sharding", sharding_degree=2, dp_degree=2), None),
        (on("sharding", sharding_degree=2, hybrid_dp=True), None),
        (on("sharding", sharding_degree=1, dp_degree=4, _dp_as_optimizer_sharding=True), None),
        (on("sharding", sharding_degree=2, dp_degree=3, hybrid_dp=True), "Start 12 ranks"),
        (degrees(dp_degree=1), "dp_degree is 1.*make 4 replicas"),
        (on("sharding", sharding_degree=2), None),
        (degrees(dp_degree=2, sharding_degree=2), None),
        (on("sharding", sharding_degree=3), "sharding_degree is 3.*Start 6 ranks"),
        (degrees(dp_degree=4, sharding_degree=2), "makes 8 replicas.*Start 16 ranks"),
    ],
)
def test_degrees_are_checked_against_the_layout(fields, message):
    settings, marks = options(**fields), {0, 1}
    assert resolve_mesh(marks, settings, 1).size == 1
    if message is None:
        assert resolve_mesh(marks, settings, 8).data == 4
    else:
        with pytest.raises(TranspileError, match=message):
            resolve_mesh(marks, settings, 8)


def test_fleets_fields_give_the_tensor_degree():
    own = on("tensor_parallel", tensor_parallel_degree=2)
    for fields in (own, degrees(mp_degree=2), on("sharding", mp_degree=2)):
        assert options(**fields).tensor_degree == 2
    assert options(**own | {"tensor_parallel": False}).tensor_degree == 1


def test_a_world_that_does_not_fit_the_degrees_is_told_those_that_do():
    settings = options(**degrees(mp_degree=4))
    assert resolve_mesh({0, 1}, settings, 1).size == 1
    with pytest.raises(TranspileError, match=r"Start 8, 16, 24, .* tensor_degree as 1 or 3\."):
        resolve_mesh({0, 1}, settings, 6)
