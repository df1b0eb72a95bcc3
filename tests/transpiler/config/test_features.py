"""Every field of the features' configs is honoured, checked or refused."""

from dataclasses import replace

import pytest
from paddle.distributed.fleet import DistributedStrategy

from passes.degrees import check_degrees
from passes.errors import TranspileError
from passes.layout import Layout
from passes.settings import LossScaling, Settings
from transpiler.config.options import Options
from transpiler.config.strategy import options_of


def options(**fields):
    strategy = DistributedStrategy()
    for name, value in fields.items():
        setattr(strategy, name, value)
    return Options.from_keywords(options_of(strategy, {}))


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
        (on("amp"), {"loss_scaling": LossScaling()}),
        (on("amp", **SCALING), {"loss_scaling": LossScaling(8, False, 5, 3, 4, 0.25)}),
        (on("gradient_merge", k_steps=3, avg=False), {"merge_steps": 3, "merge_average": False}),
        (on("localsgd", k_steps=3, begin_step=5), {"local_steps": 3, "local_begin": 5}),
        (on("sharding", stage=1), {"sharding": True}),
        (on("sharding", sharding_degree=1, dp_degree=2), {"sharding_degree": 1, "data_degree": 2}),
        (degrees(sharding_degree=2), {"sharding": True, "sharding_degree": 2}),
        ({"fp16_allreduce": True}, {"wire_dtype": "float16"}),
    ],
)
def test_a_strategy_and_keywords_give_the_same_settings(fields, changes):
    expected = replace(Settings(), **changes)
    assert options(**fields).with_features(Settings()) == expected
    assert Options.from_keywords(fields).with_features(Settings()) == expected


def test_configs_need_their_switch():
    fields = {"gradient_merge_configs": {"k_steps": 3}}
    assert options(**fields).with_features(Settings()) == Settings()  # as in Paddle
    with pytest.raises(TranspileError, match="gradient_merge=True"):
        Options.from_keywords(fields)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        (on("amp", use_pure_fp16=True), "use_pure_fp16.*stay float32"),
        (on("amp", use_optimizer_fp16=True), "use_optimizer_fp16"),
        (on("amp", init_loss_scaling=0.0), "init_loss_scaling"),
        (on("amp", init_loss_scaling=float("nan")), "init_loss_scaling"),
        (on("amp", incr_ratio=0.5), "incr_ratio"),
        (on("amp", decr_ratio=1.0), "decr_ratio"),
        (on("gradient_merge", k_steps=0), "k_steps"),
        (on("localsgd", begin_step=-1), "begin_step"),
        (on("sharding", stage=2), "only stage 1"),
        (on("sharding", mp_degree=2), "mp_degree"),
        (on("sharding", optimize_offload=True), "optimize_offload"),
        (on("sharding", gradient_merge_acc_step=2), "strategy.gradient_merge"),
        (degrees(mp_degree=2), "mp_degree"),
        (on("sharding") | on("localsgd"), "localsgd cannot be combined with sharding"),
        (on("localsgd") | {"fp16_allreduce": True}, "with fp16_allreduce"),
        (on("sharding", sharding_degree=4) | degrees(sharding_degree=2), "different values"),
    ],
)
def test_refusals_name_the_field(fields, message):
    with pytest.raises(TranspileError, match=message):
        options(**fields)
    with pytest.raises(TranspileError, match=message):
        Options.from_keywords(fields)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        (degrees(dp_degree=4), None),
        (degrees(dp_degree=1, sharding_degree=4), None),
        (on("sharding", sharding_degree=1, dp_degree=4), None),
        (degrees(dp_degree=1), "dp_degree is 1.*make 4 replicas"),
        (on("sharding", sharding_degree=2), "sharding_degree is 2.*Start 4 ranks"),
        (degrees(dp_degree=2, sharding_degree=2), "within groups"),
    ],
)
def test_degrees_are_checked_against_the_layout(fields, message):
    settings, layout = options(**fields).with_features(Settings(8)), Layout(2, 2, 4, False)
    check_degrees(replace(settings, world_size=1), Layout(2, 1, 1, False))
    if message is None:
        check_degrees(settings, layout)
        assert layout.replicas in (settings.data_degree, settings.sharding_degree)
    else:
        with pytest.raises(TranspileError, match=message):
            check_degrees(settings, layout)
