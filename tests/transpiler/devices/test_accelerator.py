import time

import numpy as np
import paddle
import pytest

from passes.errors import TranspileError
from transpiler.bindings.device_collectives import Collectives
from transpiler.bindings.tensors import from_array
from transpiler.devices import accelerator, registry


@pytest.fixture(autouse=True)
def fresh_choice():
    registry._of_process.cache_clear()
    registry._of_kind.cache_clear()
    yield
    registry._of_process.cache_clear()
    registry._of_kind.cache_clear()


def draw():
    with paddle.base.dygraph.guard():
        return paddle.rand([5]).numpy()


def register(folder, monkeypatch, target):
    """Installs a package whose entry point names `target` for the device "toy"."""
    info = folder / "toy-1.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Name: toy\nVersion: 1\n")
    (info / "entry_points.txt").write_text(f"[transpiler.accelerators]\ntoy = {target}\n")
    monkeypatch.syspath_prepend(folder)


def test_all_ranks_share_the_cpu(monkeypatch):
    monkeypatch.setenv("FLAGS_selected_cpus", "5")
    device = accelerator()
    device.select(5)
    assert (device.name, device.count, device.backend) == ("cpu", 1, "gloo")
    assert isinstance(device.place, paddle.CPUPlace)
    assert device is accelerator("CPU")
    assert "float32" in device.dtypes and "float16" not in device.dtypes


@pytest.mark.parametrize(
    ("name", "advice"),
    [
        ("gpu", "install paddlepaddle-gpu"),
        ("cuda", "install paddlepaddle-gpu"),
        ("xpu", "install paddlepaddle-xpu"),
        ("intel_hpu", "Install its Paddle plug-in"),
        ("gpu:1", "Give the kind alone"),
        (0, "named by a string"),
    ],
)
def test_an_absent_device_is_refused(name, advice):
    with pytest.raises(TranspileError, match=advice):
        accelerator(name)


@pytest.mark.parametrize(
    ("variable", "value"), [("TRANSPILER_DEVICE", "gpu"), ("TRANSPILER_BACKEND", "nccl")]
)
def test_a_bad_setting_is_refused_by_name(monkeypatch, variable, value):
    monkeypatch.setenv(variable, value)
    with pytest.raises(TranspileError, match=f"{variable} is '{value}'"):
        accelerator()


def test_a_backend_that_paddle_lacks_is_refused():
    with pytest.raises(TranspileError, match="no nccl backend"):
        Collectives("nccl", paddle.CPUPlace(), None, 0, 2, 1)


def test_seeding_matches_paddles():
    paddle.seed(7)
    assert accelerator().initial_seed() == 7
    expected = draw()
    accelerator().manual_seed(7)
    np.testing.assert_array_equal(draw(), expected)


def test_a_saved_random_state_replays_draws_and_restores_the_seed():
    device = accelerator()
    device.manual_seed(3)
    draw()
    state, expected = device.get_rng_state(), draw()
    for _ in range(2):
        device.manual_seed(4)
        device.set_rng_state(state)
        np.testing.assert_array_equal(draw(), expected)
    assert device.initial_seed() == 3


def test_memory_counts_a_tensor():
    tensor = from_array(np.zeros(8 << 20, np.uint8), paddle.CPUPlace())
    held = accelerator().memory()
    del tensor
    assert held.peak_allocated >= held.allocated >= accelerator().memory().allocated + (8 << 20)


def test_host_events_measure_milliseconds():
    device = accelerator()
    start, end = device.current_stream().record_event(), device.event(enable_timing=True)
    with pytest.raises(TranspileError, match="Record both"):
        start.elapsed_time(end)
    time.sleep(0.01)
    end.record(device.stream())
    assert end.query() and start.elapsed_time(end) >= 10


def test_a_package_registers_a_device(tmp_path, monkeypatch):
    register(tmp_path, monkeypatch, "transpiler.devices.kinds:Cpu")
    monkeypatch.setenv("TRANSPILER_DEVICE", "toy")
    assert accelerator().name == "toy"


@pytest.mark.parametrize(
    ("target", "cause"), [("no_such_module:Toy", "did not load"), ("json:loads", "a subclass")]
)
def test_a_broken_registration_is_named(tmp_path, monkeypatch, target, cause):
    register(tmp_path, monkeypatch, target)
    with pytest.raises(TranspileError, match=f"{target}, .*{cause}"):
        accelerator("toy")
