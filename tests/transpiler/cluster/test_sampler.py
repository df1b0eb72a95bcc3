import numpy as np
import paddle
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from passes.errors import TranspileError
from transpiler.cluster.sampler import BatchSampler
from transpiler.cluster.session import pretend


def sampler(rank, size, rows, batch_size, **options):
    with pretend(rank, size):
        return BatchSampler(range(rows), batch_size, pipeline_degree=2, **options)


@settings(deadline=None, derandomize=True)
@given(st.integers(4, 60), st.integers(1, 7), st.integers(1, 4), st.booleans())
def test_every_row_goes_to_one_replica_and_to_all_its_ranks(rows, batch_size, replicas, shuffle):
    size = 2 * replicas
    ranks = [list(sampler(rank, size, rows, batch_size, shuffle=shuffle)) for rank in range(size)]
    assert ranks[::2] == ranks[1::2]
    assert len({len(batches) for batches in ranks}) == 1
    assert all(batch for batches in ranks for batch in batches)
    drawn = [row for step in zip(*ranks[::2]) for batch in step for row in batch]
    alone = sampler(0, 1, rows, batch_size * replicas, shuffle=shuffle)
    assert drawn == [row for batch in alone for row in batch]
    assert sorted(drawn) == list(range(rows))


def test_drop_last_keeps_only_full_batches():
    assert list(sampler(2, 4, 11, 2, drop_last=True)) == [[2, 3], [6, 7]]


def test_epochs_and_seeds_shuffle_differently_and_a_step_resumes():
    first = sampler(0, 2, 20, 4, shuffle=True)
    batches = [*first, *first, *first]
    assert batches[:5] != batches[5:10]
    assert batches[:5] != list(sampler(0, 2, 20, 4, shuffle=True, seed=1))
    resumed = sampler(1, 2, 20, 4, shuffle=True)
    resumed.set_step(7)
    assert [*resumed, *resumed] == batches[7:]


def test_a_data_loader_takes_it():
    rows = np.arange(6, dtype="float32").reshape(6, 1)
    with paddle.base.dygraph.guard():
        loader = paddle.io.DataLoader(rows, batch_sampler=sampler(3, 4, 6, 2))
        assert [np.array(batch).ravel().tolist() for batch in loader] == [[2, 3], [5]]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((0, 3, 9, 2), "3 ranks do not divide into pipelines of 2"),
        ((0, 2, 9, 0), "batch_size is 0"),
        ((0, 4, 1, 2), "1 rows make no batch for 2 replica"),
    ],
)
def test_refusals(arguments, message):
    with pytest.raises(TranspileError, match=message):
        sampler(*arguments)
