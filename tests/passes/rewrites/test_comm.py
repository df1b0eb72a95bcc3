"""The passes that insert transfers, collectives and syncs."""

from passes.mesh import Mesh, Ring
from passes.rewrites.comm.all_reduce import AllReduce
from passes.rewrites.comm.broadcast import Broadcast
from passes.rewrites.comm.send_recv import SendRecv
from passes.rewrites.comm.sync_streams import SyncStreams
from passes.sharding import OWN, Sharding, placed
from tests.support.text_ir import lines, parse_ops, program, show


def rings_used(ops):
    return [(op.rank, op.inputs, op.attrs["ring_id"]) for op in ops if "ring_id" in op.attrs]


def test_a_skip_goes_direct_and_a_cut_is_one_message():
    result = SendRecv()(program("F[0] a, b = f(x)\nF[1] c = g(a, b)\nF[2] d = h(a, c)", ranks=3))
    after = """
        SEND[0] send_v2(a, b, ring_id=20, peer=1) {peer_stage=1}
        RECV[1] a, b = recv_v2(ring_id=20, peer=0) {peer_stage=0}
        SEND[0] send_v2(a, ring_id=21, peer=1) {peer_stage=2}
        RECV[2] a = recv_v2(ring_id=21, peer=0) {peer_stage=0}
        SEND[1] send_v2(c, ring_id=22, peer=1) {peer_stage=2}
        RECV[2] c = recv_v2(ring_id=22, peer=0) {peer_stage=1}
    """
    assert show(result.ops[3:]) == lines(after)
    pairs = {ring.id: ring.pipeline_ranks for ring in result.rings if ring.pair}
    assert pairs == {20: (0, 1), 21: (0, 2), 22: (1, 2)}


def test_a_rank_gets_a_value_once_and_none_from_itself():
    text = "F[0] a = f(x)\nF[1] b = g(a)\nF[2] c = g(a)\nF[3] d = g(a)"
    result = SendRecv()(program(text, ranks=2, chunks=2))
    assert show(result.ops[4:]) == [
        "SEND[0] send_v2(a, ring_id=20, peer=1) {peer_stage=1}",
        "RECV[1] a = recv_v2(ring_id=20, peer=0) {peer_stage=0}",
    ]


def two_by_two(**fields):
    holders = {"a": (0,), "b": (0,), "t": (0, 1), "d": (1,)}
    return program(
        "update a = f(da, db, dt, dd)",
        "a b t d",
        ranks=2,
        replicas=2,
        gradients={name: f"d{name}" for name in "abtd"},
        shardings=placed({"d": Sharding(data=OWN)}, "pipeline", holders),
        **fields,
    )


def test_gradients_are_reduced_in_buckets_over_all_copies():
    result = AllReduce(replicas=2, bucket_bytes=128)(two_by_two())
    assert rings_used(result.ops) == [(0, ("da", "db"), 2), (0, ("dt",), 4), (1, ("dt",), 4)]
    assert Mesh(data=2, pipeline=2).groups(result.rings[-1]) == [(0, 1, 2, 3)]
    assert len(rings_used(AllReduce(replicas=2, bucket_bytes=127)(two_by_two()).ops)) == 4


def test_one_replica_reduces_and_broadcasts_only_what_is_tied():
    before = two_by_two(startup=parse_ops("F a, b, t, d = uniform()"))
    result = Broadcast(1, 128)(AllReduce(1, 128)(before))
    assert rings_used(result.ops) == [(0, ("dt",), 4), (1, ("dt",), 4)]
    assert rings_used(result.startup) == [(0, ("t",), 4), (1, ("t",), 4)]
    assert result.rings[-1] == Ring(4, (0, 1))


def test_streams_are_synced_before_sending_and_before_reading():
    sent = SendRecv()(program("F[0] a = f(x)\nF[1] b = g(a)", ranks=2))
    after = """
        F[0] a = f(x)
        F[1] b = g(a)
        SEND[0] a = c_sync_calc_stream(a) {peer_stage=1}
        SEND[0] send_v2(a, ring_id=20, peer=1) {peer_stage=1}
        RECV[1] a = recv_v2(ring_id=20, peer=0) {peer_stage=0}
        RECV[1] a = c_sync_comm_stream(a, ring_id=20) {peer_stage=0}
        reduce c_sync_comm_stream(ring_id=20) {rank=0}
    """
    assert show(SyncStreams()(sent).ops) == lines(after)
