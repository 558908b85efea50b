import pytest

import oarlock as ol


@pytest.fixture
def sim():
    with ol.Simulator(4) as simulator:
        yield simulator


@pytest.fixture(scope="session")
def actors():
    """Four real Ray actors, shared by all tests that leave them alive."""
    with ol.Cluster(cpu=4) as cluster:
        yield cluster


@pytest.fixture(params=["sim", "actors"])
def cluster(request):
    """Runs a test on the simulator, and again on real actors."""
    return request.getfixturevalue(request.param)
