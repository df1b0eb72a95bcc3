"""The passes that wrap the update section, on small programs that are already placed."""

from dataclasses import replace

from hypothesis import given, settings
from hypothesis import strategies as st

from passes.ir import BACKWARD, Op, Program, State, Type
from passes.mesh import FIRST, Mesh, ShardGroup
from passes.rewrites.builder import at
from passes.rewrites.comm.all_reduce import AllReduce
from passes.rewrites.comm.sync_streams import SyncStreams
from passes.rewrites.sharding.optimizer import ShardUpdates
from passes.rewrites.update.average_parameters import AverageParameters
from passes.rewrites.update.dynamic_loss_scale import DynamicLossScale
from passes.rewrites.update.merge_gradients import MergeGradients
from passes.schedules.tasks import Schedule
from passes.settings import AmpConfigs
from passes.sharding import OWN, REPLICATED, Shard, Sharding

BUCKET = 2**20


def placed(optimizer="adam_", distributed=(), **shapes):
    """One rank of two replicas. Each parameter has a moment of its shape and a scalar power."""
    ops = [Op("scale", ("weight",), ("seed",), {"scale": 0.5}, BACKWARD, "BW", 0)]
    types, state, startup = {"seed": Type("float32")}, {}, []
    for name, shape in shapes.items():
        own = f"{name}.moment", f"{name}.power"
        types |= dict.fromkeys((name, f"{name}@G", own[0]), Type("float32", shape))
        types[own[1]] = Type("float32", (1,))
        state |= {name: State("parameter")}
        state |= dict.fromkeys(own, State("optimizer"))
        startup += [Op("full", (), (each,), rank=0) for each in own]
        ops.append(at(0, "update").beside(optimizer, (name, f"{name}@G", *own), name, *own))
    return Program(
        tuple(ops),
        types,
        state=state,
        startup=tuple(startup),
        loss_gradient="seed",
        gradients={name: f"{name}@G" for name in shapes},
        schedule=Schedule((0,), ((),)),
        shardings={n: Sharding((0,), OWN if n in distributed else REPLICATED) for n in state},
        rings=Mesh(data=2).standard_rings(),
    )


def update_of(program, section="update"):
    return [" ".join((op.type, *op.inputs)) for op in program.ops if op.section == section]


def sharded(program, replicas=2):
    return AllReduce(replicas, BUCKET)(ShardUpdates(ShardGroup("data", replicas), BUCKET)(program))


def test_stage_1_is_a_reduce_scatter_and_an_all_gather():
    program = sharded(placed(a=(4, 4), b=(5,), gain=(1,)))
    assert update_of(program, "reduce") == ["reduce_scatter a@G b@G", "all_reduce gain@G"]
    assert update_of(program) == [
        "view_shards a b",
        "adam_ a@SHARD a@G@SHARD a.moment a.power",
        "adam_ b@SHARD b@G@SHARD b.moment b.power",
        "adam_ gain gain@G gain.moment gain.power",
        "all_gather_into a b a@SHARD b@SHARD",
    ]
    assert program.shardings["b.moment"] == Sharding((0,), data=Shard(0, (5,), 2))
    assert not program.sharding_of("b.power").is_sharded


def test_the_ops_are_the_same_for_any_number_of_replicas():
    few, many = (sharded(placed(a=(4, 4), b=(3, 512), c=(300,)), n) for n in (2, 256))
    assert (few.startup, few.ops) == (many.startup, many.ops)


def test_lamb_gets_its_state_gathered_and_distributed_parameters_are_left_alone():
    program = sharded(placed("lamb_", distributed=["b"], a=(100, 4), b=(100, 4)))
    assert update_of(program, "reduce") == ["all_reduce a@G"]
    assert update_of(program) == [
        "all_gather a.moment",
        "lamb_ a a@G a.moment@WHOLE a.power",
        "reshard a.moment@WHOLE",
        "overwrite a.moment a.moment@WHOLE@PART",
        "lamb_ b b@G b.moment b.power",
    ]


@settings(derandomize=True, deadline=None)
@given(st.integers(2, 16), st.lists(st.sampled_from([1, 3, 8]), max_size=2), st.integers(320, 999))
def test_no_replica_holds_much_more_than_its_share(replicas, leading, width):
    program = sharded(placed(w=(*leading, width)), replicas)
    held = program.types_on(FIRST)["w.moment"].size
    assert held <= 1.05 * program.types["w"].size / replicas


def test_the_features_nest_and_every_collective_is_waited_for_before_a_gate():
    program = placed(w=(4,))
    rewrites = (
        DynamicLossScale(AmpConfigs()),
        MergeGradients(4),
        AverageParameters(2, 8, 4, BUCKET),
    )
    for rewrite in (*rewrites, SyncStreams()):
        program = rewrite(program)
    assert update_of(program) == [
        "accumulate w@GRAD@WINDOW w@G",
        "ratio w@G @loss_scale",
        "skip_unless_due",
        "overwrite w@G w@GRAD@WINDOW",
        "scale w@G",
        "fill_ w@GRAD@WINDOW",
        "check_finite_and_unscale w@G @found_inf @loss_scale",
        "c_sync_calc_stream @found_inf",
        "all_reduce @found_inf",
        "c_sync_comm_stream @found_inf",
        "update_loss_scaling @loss_scale @good_steps @bad_steps @found_inf",
        "skip_if @found_inf",
        "adam_ w w@G w.moment w.power",
        "skip_unless_due",
        "c_sync_calc_stream w",
        "all_reduce w",
        "c_sync_comm_stream w",
        "scale w",
    ]


def test_a_fixed_scale_in_a_world_of_one_is_neither_updated_nor_reduced():
    program = DynamicLossScale(AmpConfigs(128, False))(replace(placed(w=(4,)), rings=()))
    types = [line.split()[0] for line in update_of(program)]
    assert types == ["check_finite_and_unscale", "skip_if", "adam_"]
    assert [op.attrs["value"] for op in program.startup if "@loss_scale" in op.outputs] == [128]


def test_local_sgd_leaves_distributed_parameters_apart():
    program = AverageParameters(2, 4, 1, BUCKET)(placed(distributed=["b"], a=(4,), b=(4,)))
    assert update_of(program)[2:] == ["skip_unless_due", "all_reduce a", "scale a"]
