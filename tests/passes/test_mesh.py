"""Ranks, coordinates and rings."""

import re
from pathlib import Path

import pytest

from passes import mesh as module
from passes.mesh import Axes, Mesh, Ring

MESH = Mesh(data=2, pipeline=3)


def rings_of(mesh):
    return [(ring.id, group) for ring in mesh.standard_rings() for group in mesh.groups(ring)]


def test_the_ranks_of_a_pipeline_are_consecutive():
    assert [MESH.coordinates(rank) for rank in (0, 2, 4)] == [
        Axes(0, 0, 0, 0),
        Axes(0, 2, 0, 0),
        Axes(1, 1, 0, 0),
    ]
    assert [MESH.rank_at(MESH.coordinates(rank)) for rank in MESH.ranks()] == list(range(6))
    assert (MESH.along(4, "pipeline"), MESH.along(4, "data")) == ((3, 4, 5), (1, 4))
    assert MESH.rank_at(Axes(data=3, pipeline=3)) == 3


def test_rings_have_their_numbers_and_their_direction():
    replicas = [(2, (0, 3)), (2, (1, 4)), (2, (2, 5))]
    assert rings_of(MESH) == [(1, (0, 1, 2, 3, 4, 5)), *replicas, (3, (0, 1, 2)), (3, (3, 4, 5))]
    assert MESH.groups(Ring(20, (2, 1), pair=True)) == [(2, 1), (5, 4)]
    assert rings_of(Mesh()) == []


def test_tensor_ranks_are_consecutive_and_share_ring_0():
    mesh = Mesh(data=2, pipeline=2, tensor=2)
    assert [mesh.coordinates(rank) for rank in (1, 6)] == [Axes(0, 0, 0, 1), Axes(1, 1, 0, 0)]
    assert sorted(g for number, g in rings_of(mesh) if not number) == [
        (0, 1),
        (2, 3),
        (4, 5),
        (6, 7),
    ]
    assert sorted(mesh.groups(Ring(20, (0, 1), pair=True))) == [(0, 2), (1, 3), (4, 6), (5, 7)]


@pytest.mark.parametrize(("world", "expected"), [(6, MESH), (1, Mesh()), (4, None), (2, None)])
def test_replicas_fill_the_world(world, expected):
    assert Mesh.filling(world, pipeline=3) == expected


def test_a_new_axis_is_one_line():
    source = Path(module.__file__).read_text()
    namespace = {"__name__": module.__name__}
    exec(re.sub(r"(    pipeline: int = 1\n)", r"\1    inner: int = 1\n", source), namespace)
    mesh = namespace["Mesh"].filling(8, pipeline=2, inner=2)
    assert (mesh.along(5, "inner"), mesh.along(5, "pipeline")) == ((4, 5), (5, 7))
    assert mesh.groups(Ring(20, (0, 1), pair=True)) == [(0, 2), (1, 3), (4, 6), (5, 7)]
    assert [g for number, g in rings_of(mesh) if number == 2] == [(0, 4), (1, 5), (2, 6), (3, 7)]
