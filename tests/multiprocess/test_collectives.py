"""Collectives that stand inside tasks, on real processes."""

from dataclasses import replace

import numpy as np
import pytest

from passes.ir import Type
from passes.mesh import REPLICAS_RING
from passes.rewrites.comm.sync_streams import with_syncs
from passes.sharding import Shard, Sharding
from tests.support import models as m
from tests.support.harness import Case, assert_matches
from tests.support.programs import two_ways


def watch_norms(program):
    """Adds up a norm of each micro-batch's activations over the replicas."""
    ops, types = [], {}
    for op in program.ops:
        ops.append(op)
        if (op.type, op.section) == ("tanh", "F"):
            norm = f"{op.outputs[0]}@NORM"
            types[norm] = Type("float32", (1,))
            call = op.beside("all_reduce", [norm], norm, ring_id=REPLICAS_RING)
            ops += with_syncs([op.beside("squared_l2_norm", op.outputs, norm), call], program)
    return program.with_ops(ops, types)


def weights_from_parts(program):
    """Each product's weight is cut by rows, dealt out by columns, and gathered again."""
    ops, types, shardings = [], {}, dict(program.shardings)
    for op in program.ops:
        if op.section == "F" and op.type in ("linear", "matmul"):
            weight, ring = op.inputs[1], {"ring_id": REPLICAS_RING}
            rows, columns, whole = (f"{weight}@{each}" for each in ("ROWS", "COLUMNS", "AGAIN"))
            types |= dict.fromkeys((rows, columns, whole), program.types[weight])
            for dim, name in enumerate((rows, columns)):
                shardings[name] = Sharding(data=Shard(dim, (types[name].shape[dim],), 3))
            steps = [
                op.beside("reshard", [weight], rows, axis="data"),
                op.beside("all_to_all", [rows], columns, **ring),
                op.beside("all_gather", [columns], whole, **ring),
            ]
            ops += with_syncs(steps, program)
            op = op.reading({weight: whole})
        ops.append(op)
    return program.with_ops(ops, types, shardings=shardings)


UNEVEN = Case("", m.chain, m.vectors, 2, 2, rows=((8, 8), (7, 2), (0, 3)))
IN_TASKS = [
    replace(UNEVEN, name="norms", options={"passes": [watch_norms]}),
    replace(
        UNEVEN,
        name="weights",
        ranks=1,
        replicas=3,
        rows=((8, 8, 8), (7, 2, 1), (0, 3, 5)),
        options={"passes": [weights_from_parts], "pipeline": False},
    ),
]
TWO_WAYS = Case("two-ways", two_ways, m.vectors, ranks=1, tensor=3)
CASES = [*IN_TASKS, TWO_WAYS]


@pytest.mark.parametrize("case", IN_TASKS, ids=str)
def test_a_replica_with_an_empty_micro_batch_still_makes_its_calls(case, trained):
    assert_matches(case, trained(case))


def test_an_all_to_all_moves_a_split_to_another_dim(trained):
    results = trained(TWO_WAYS)
    expected = assert_matches(TWO_WAYS, results)
    for result in results:
        np.testing.assert_allclose(result["0/sum"], expected["0/sum"], rtol=1e-6)
