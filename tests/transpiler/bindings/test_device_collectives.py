"""No build here has NCCL or BKCL, so the calls are held against Paddle's own."""

from unittest import mock

import paddle
import pytest
from paddle.base import core
from paddle.distributed.collective import _new_process_group_impl

from transpiler.bindings.device_collectives import Collectives


@pytest.mark.parametrize("backend", ["nccl", "bkcl"])
def test_a_group_is_made_as_paddle_makes_it(backend):
    with mock.patch.object(core, f"ProcessGroup{backend.upper()}", create=True) as group:
        Collectives(backend, paddle.CPUPlace(), "store", 1, 2, 77)
        _new_process_group_impl(backend, "store", 1, 2, "name", None, 77)
    ours, paddles = group.create.call_args_list
    assert ours == paddles
