"""Two builds of Paddle in one environment."""

import pytest

from transpiler import TranspileError, TranspileWarning
from transpiler.devices.builds import check_one_build


def test_a_gpu_build_under_the_cpus_does_not_train_on_the_cpu_in_silence(tmp_path, monkeypatch):
    monkeypatch.delenv("TRANSPILER_DEVICE", raising=False)
    check_one_build("cpu")
    (record := tmp_path / "paddlepaddle_gpu-3.3.1.dist-info").mkdir()
    (record / "METADATA").write_text("Name: paddlepaddle-gpu\nVersion: 3.3.1\n")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(TranspileError, match=r"would train on the CPU.*pip uninstall"):
        check_one_build("cpu")
    monkeypatch.setenv("TRANSPILER_DEVICE", "cpu")
    with pytest.warns(TranspileWarning, match="both installed"):
        check_one_build("cpu")
