"""Parts of a tensor, as ranks hold them and as files have them."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from passes.mesh import Mesh
from passes.sharding import REPLICATED, Shard, Sharding
from transpiler.runtime.regions import Region, joined

WHOLE = np.arange(144).reshape(12, 12)
dims, patterns = st.integers(0, 1), st.sampled_from([(12,), (6,), (4, 8), (7, 5)])
shardings = st.builds(
    Sharding,
    data=st.just(REPLICATED) | st.builds(Shard, dims, st.just((12,)), st.integers(1, 7)),
    tensor=st.just(REPLICATED) | st.builds(Shard, dims, patterns, st.integers(1, 4)),
)


def mesh_of(sharding):
    return Mesh(**{axis: shard.parts for axis, shard in sharding.shards()})


def regions_of(sharding):
    mesh = mesh_of(sharding)
    regions = (Region.held(sharding, mesh.coordinates(rank), WHOLE.shape) for rank in mesh.ranks())
    return {rank: region for rank, region in enumerate(regions) if not region.is_empty}


def test_a_fused_projection_gives_each_rank_some_of_every_segment():
    shard = Shard(1, (8, 4, 4), 2)
    assert shard.ranges(1) == ((4, 8), (10, 12), (14, 16))
    assert shard.between(8, 16, 16) == Shard(1, (4,), 2)
    assert shard.between(4, 16, 16) is None
    assert [Shard(0, (7,), 3).local_shape(part, (7, 2))[0] for part in range(3)] == [3, 2, 2]


def test_replicas_cut_what_a_tensor_rank_has_of_the_same_dim():
    sharding, mesh = Sharding(data=Shard(0, (12,), 2), tensor=Shard(0, (6,), 2)), Mesh(2, 1, 1, 2)
    rows = [sharding.ranges(mesh.coordinates(rank), (12,))[0] for rank in range(4)]
    assert rows == [((0, 3),), ((3, 6),), ((6, 9),), ((9, 12),)]


@settings(derandomize=True, deadline=None)
@given(shardings, shardings)
def test_any_part_can_be_read_from_the_parts_of_another_sharding(saved, wanted):
    for rank, region in regions_of(wanted).items():
        found = np.zeros(wanted.local_shape(mesh_of(wanted).coordinates(rank), WHOLE.shape), int)
        for piece in regions_of(saved).values():
            for own, theirs in region.shared_with(piece, WHOLE.shape):
                found[own] += piece.of(WHOLE)[theirs]
        np.testing.assert_array_equal(found, region.of(WHOLE))
        np.testing.assert_array_equal(region.inside(Region(), WHOLE, WHOLE.shape), found)
    parts = {rank: region.of(WHOLE) for rank, region in regions_of(saved).items()}
    np.testing.assert_array_equal(joined(parts, saved, mesh_of(saved), WHOLE.shape), WHOLE)
