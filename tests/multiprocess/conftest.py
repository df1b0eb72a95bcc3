import pytest

from tests.support.harness import Jobs


@pytest.fixture(scope="module")
def trained(request, tmp_path_factory):
    """Gives each rank's results for one of the module's `CASES`."""
    return Jobs(request.module, tmp_path_factory.mktemp("jobs"))
