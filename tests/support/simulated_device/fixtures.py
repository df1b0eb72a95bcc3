import pytest

from tests.support import simulated_device


@pytest.fixture(scope="session")
def plug_in(request, tmp_path_factory):
    """The folder of the compiled device, kept between runs in pytest's cache."""
    if not simulated_device.can_build():
        pytest.skip("the simulated device needs g++")
    cache = getattr(request.config, "cache", None)
    folder = cache.mkdir("simulated_device") if cache else tmp_path_factory.mktemp("device")
    return simulated_device.build(folder)
