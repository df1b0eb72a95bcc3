from pathlib import Path
from types import SimpleNamespace

import pytest

from passes.errors import TranspileError
from transpiler.devices.sharing import check_not_shared, identity


def gpu(index):
    variables = ("CUDA_VISIBLE_DEVICES",)
    return SimpleNamespace(
        name="gpu", backend="nccl", index=index, visible_devices_variables=variables
    )


def test_a_device_is_known_by_its_number_on_the_host(monkeypatch):
    def seen(index, visible):
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
        return identity(gpu(index))

    check_not_shared(gpu(0), [seen(0, "0"), seen(0, "1"), seen(1, "3,2"), seen(3, "")])
    with pytest.raises(TranspileError, match=r"Ranks 0 and 2 .*TRANSPILER_BACKEND=gloo"):
        check_not_shared(gpu(0), [seen(0, "1"), seen(0, ""), seen(1, "0,1")])


def test_ranks_in_other_control_groups_may_each_have_their_own_device_0(monkeypatch):
    ours, read = identity(gpu(0)), Path.read_text
    monkeypatch.setattr(Path, "read_text", lambda p: "task_1" if p.name == "cgroup" else read(p))
    assert identity(gpu(0)) != ours
