"""Parts of a tensor, as ranks hold them and as files have them."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from passes.splits import Split
from transpiler.checkpoint.regions import Region, region_of

parts = st.integers(1, 4)
splits = st.builds(Split, st.integers(0, 1), st.sampled_from([(12,), (6,), (4, 8), (7, 5)]), parts)


def test_a_fused_projection_gives_each_rank_some_of_every_segment():
    split = Split(1, (8, 4, 4), 2)
    assert split.ranges(1) == ((4, 8), (10, 12), (14, 16))
    assert split.between(8, 16, 16) == Split(1, (4,), 2)
    assert split.between(4, 16, 16) is None
    assert [Split(0, (7,), 3).local_shape(part, (7, 2))[0] for part in range(3)] == [3, 2, 2]


@settings(derandomize=True, deadline=None)
@given(splits, splits)
def test_any_part_can_be_read_from_the_parts_of_another_split(saved, wanted):
    whole = np.arange(144).reshape(12, 12)
    for part in range(wanted.parts):
        region = region_of(wanted, part, whole.shape)
        found = np.zeros(wanted.local_shape(part, whole.shape), int)
        for piece in (region_of(saved, each, whole.shape) for each in range(saved.parts)):
            for own, theirs in region.shared_with(piece, whole.shape):
                found[own] += piece.of(whole)[theirs]
        np.testing.assert_array_equal(found, region.of(whole))
        np.testing.assert_array_equal(region.inside(Region(), whole, whole.shape), found)
