"""The passes that wrap the update section, on small programs that are already placed."""

from collections import Counter
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from passes.analysis.partition import Update, partition
from passes.errors import TranspileError
from passes.ir import BACKWARD, Op, Program, Shard, State, Type
from passes.mesh import Mesh
from passes.rewrites.builder import at
from passes.rewrites.comm.sync_streams import SyncStreams
from passes.rewrites.update.average_parameters import AverageParameters
from passes.rewrites.update.dynamic_loss_scale import DynamicLossScale
from passes.rewrites.update.merge_gradients import MergeGradients
from passes.rewrites.update.shard_updates import ShardUpdates
from passes.schedules.tasks import Schedule
from passes.settings import AmpConfigs

BUCKET = 2**20


def placed(optimizer="adam_", distributed=(), **shapes):
    """One rank of two replicas. Each parameter has a moment of its shape and a scalar power."""
    ops = [Op("scale", ("weight",), ("seed",), {"scale": 0.5}, BACKWARD, "BW", 0)]
    types, state, startup = {"seed": Type("float32")}, {}, []
    for name, shape in shapes.items():
        own = f"{name}.moment", f"{name}.power"
        types |= dict.fromkeys((name, f"{name}@G", own[0]), Type("float32", shape))
        types[own[1]] = Type("float32", (1,))
        state |= {name: State("parameter", name in distributed)}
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
        holders=dict.fromkeys(state, (0,)),
        rings=Mesh(data=2).standard_rings(),
    )


def update_of(program, replica=0):
    ops = [op for op in program.ops if op.section == "update" and op.runs_on(replica)]
    return [" ".join((op.type, *op.inputs)) for op in ops]


def test_equal_parameters_go_whole_to_a_replica_each():
    program = ShardUpdates(2, BUCKET)(placed(a=(4, 4), b=(4, 4)))
    assert update_of(program, 1) == ["adam_ b b@G b.moment b.power", "broadcast a", "broadcast b"]
    assert [op.attrs["root"] for op in program.ops if op.type == "broadcast"] == [0, 1]
    assert program.shards["b.moment"] == (Shard("b.moment", 1),)
    assert [op.outputs for op in program.startup if op.runs_on(0)] == [("a.moment",), ("a.power",)]


def test_a_dominant_parameter_is_divided_by_rows():
    program = ShardUpdates(2, BUCKET)(placed(w=(100, 4)))
    assert update_of(program, 1) == [
        "take_rows w",
        "take_rows w",
        "take_rows w@G",
        "adam_ w@ROWS.1 w@G@ROWS.1 w.moment@ROWS.1 w.power",
        "broadcast w@ROWS.0",
        "broadcast w@ROWS.1",
        "join_rows w w@ROWS.0 w@ROWS.1",
    ]
    assert program.shards == {
        "w.moment": (Shard("w.moment@ROWS.0", 0, 0, 50), Shard("w.moment@ROWS.1", 1, 50, 100))
    }


def test_lamb_keeps_parameters_whole_and_distributed_ones_are_left_alone():
    program = ShardUpdates(2, BUCKET)(placed("lamb_", distributed=["b"], a=(100, 4), b=(100, 4)))
    assert program.shards == {name: (Shard(name, 0),) for name in ("a.moment", "a.power")}
    assert update_of(program, 1) == ["lamb_ b b@G b.moment b.power", "broadcast a"]


def test_state_that_joins_parameters_is_not_sharded_in_silence():
    program = placed(a=(4,), b=(4,))
    joint = at(0, "update").beside("add", ("a", "b"), "both")
    with pytest.raises(TranspileError, match=r"sharding cannot.*`add` joins"):
        ShardUpdates(2, BUCKET)(program.with_ops([*program.ops, joint]))


@settings(derandomize=True, deadline=None)
@given(
    st.integers(2, 16), st.lists(st.tuples(st.integers(10, 900), st.integers(1, 99)), min_size=1)
)
def test_every_replica_gets_its_share(replicas, shapes):
    shapes = {str(i): (rows * replicas + i % replicas, w) for i, (rows, w) in enumerate(shapes)}
    updates = [Update(name, (), (), r * w, (), r) for name, (r, w) in shapes.items()]
    loads = Counter()
    for name, parts in partition(updates, replicas).items():
        rows, width = shapes[name]
        taken = [range(rows)[part.start : part.stop] for part in parts]
        assert [row for each in taken for row in each] == list(range(rows))
        loads.update({part.replica: len(each) * width for part, each in zip(parts, taken)})
    share = sum(update.bytes for update in updates) / replicas
    assert all(0.9 * share <= loads[replica] <= 1.1 * share for replica in range(replicas))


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
