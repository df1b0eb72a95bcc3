"""The passes that decide where ops and state go."""

import pytest

from passes.errors import TranspileError
from passes.ir import State, Type
from passes.layout import resolve_layout, resolve_mesh
from passes.rewrites.placement.copy_shared import CopyShared
from passes.rewrites.placement.hold_state import HoldState
from passes.rewrites.placement.place_stages import PlaceStages
from passes.rewrites.placement.place_startup import PlaceStartup
from passes.rewrites.update.place_updates import PlaceUpdates
from passes.settings import Settings
from passes.sharding import Sharding
from tests.support.text_ir import lines, parse_ops, program, show


def test_unmarked_ops_join_a_neighbour_and_gradients_their_forward_op():
    before = """
        F a = f(x)
        F[0] b = g(a)
        F label = cast(x)
        F[1] c = h(b, label)
        F loss = add(b, c)
        BW seed = full_like(loss)
        BW b1, dc = add_grad(seed) {forward=4}
        BW b2 = h_grad(dc) {forward=3}
        BW db = add_n(b1, b2)
        BW da = g_grad(db) {forward=1}
    """
    stages = [op.stage for op in PlaceStages(2)(program(before)).ops]
    assert stages == [0, 0, 1, 1, 1, 1, 1, 1, 0, 0]


def test_a_value_cannot_flow_back():
    with pytest.raises(TranspileError, match=r"model.py:1: stage 0 uses `a`.*\(model.py:0\)"):
        PlaceStages(2)(program("F[1] a = f(x)\nF[0] b = g(a)"))


def test_gpu_all_is_copied_unless_it_is_random():
    before = """
        F[-1] mask = f(x)
        F[-1] noise = dropout(x)
        F[0] a = g(mask, noise)
        F[1] b = h(a, mask, noise)
    """
    after = """
        F[0] mask = f(x)
        F[1] mask@1 = f(x)
        F[0] noise = dropout(x)
        F[0] a = g(mask, noise)
        F[1] b = h(a, mask@1, noise)
    """
    assert show(CopyShared()(PlaceStages(2)(program(before))).ops) == lines(after)


def test_state_is_held_where_it_is_used_or_else_where_it_was_made():
    text = "F[0] a = f(x, tied)\nF[1] b = g(a, own)\nF[2] c = h(b, tied)"
    held = HoldState()(program(text, "tied own", 3, state={"idle": State("parameter", stage=1)}))
    assert held.holders == {"tied": (0, 2), "own": (1,), "idle": (1,)}


def test_a_global_norm_counts_a_shared_parameter_once():
    before = """
        update nt = squared_l2_norm(dt)
        update nv = squared_l2_norm(dv)
        update both = stack(nt, nv)
        update norm = sum(both)
        update ct = multiply(dt, norm)
        update t = sgd_(t, ct)
    """
    after = """
        update nt = squared_l2_norm(dt) {rank=0}
        update nt = squared_l2_norm(dt) {rank=1}
        update nv = squared_l2_norm(dv) {rank=1}
        update norm@PART = add_scalars(nt) {rank=0}
        update norm@PART = all_reduce(norm@PART, ring_id=3) {rank=0}
        update norm = convert(norm@PART) {rank=0}
        update norm@PART = add_scalars(nv) {rank=1}
        update norm@PART = all_reduce(norm@PART, ring_id=3) {rank=1}
        update norm = convert(norm@PART) {rank=1}
        update ct = multiply(dt, norm) {rank=0}
        update ct = multiply(dt, norm) {rank=1}
        update t = sgd_(t, ct) {rank=0}
        update t = sgd_(t, ct) {rank=1}
    """
    scalars = dict.fromkeys(("nt", "nv", "norm"), Type("float32"))
    fields = {
        "gradients": {"t": "dt", "v": "dv"},
        "shardings": {"t": Sharding((0, 1)), "v": Sharding((1,))},
    }
    assert show(PlaceUpdates(1)(program(before, "t v", 2, types=scalars, **fields)).ops) == lines(
        after
    )


def test_every_rank_draws_all_initial_values_but_keeps_its_own():
    startup = parse_ops("F a = uniform()\nF b = uniform()\nF c = full()")
    holders = {"a": (0,), "b": (1,), "c": (1,)}
    placed = PlaceStartup()(
        program(
            "F[0] y = f(x)",
            "a b c",
            2,
            startup=startup,
            shardings={name: Sharding(ranks) for name, ranks in holders.items()},
        )
    )
    outputs = [[op.outputs[0] for op in placed.startup if op.rank == rank] for rank in (0, 1)]
    assert outputs == [["a", "b@DROPPED"], ["a@DROPPED", "b", "c"]]


@pytest.mark.parametrize(
    ("marks", "world_size", "settings", "expected"),
    [
        ({0, 1}, 6, {}, (2, 2, 3)),
        ({0, 1, 2}, 1, {}, (3, 1, 1)),
        ({0, 1, 2, 3}, 2, {"schedule_mode": "ZBV"}, (4, 2, 1)),
        ({0, 1}, 4, {"pipeline": False}, (1, 1, 4)),
        (set(), 4, {}, (1, 1, 4)),
        (set(), 4, {"pipeline_degree": 2, "chunks": 3}, (6, 2, 2)),
    ],
)
def test_stages_ranks_and_replicas(marks, world_size, settings, expected):
    settings = Settings(**settings)
    layout = resolve_layout(marks, settings, resolve_mesh(marks, settings, world_size))
    assert (layout.stages, layout.mesh.pipeline, layout.mesh.data) == expected
