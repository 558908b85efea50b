import gc

import pytest

import oarlock as ol


def uses_actors(item):
    params = item.callspec.params.values() if hasattr(item, "callspec") else ()
    return "actors" in [*item.fixturenames, *(p for p in params if isinstance(p, str))]


def pytest_collection_modifyitems(items):
    # The first worker gets the head of the list, so the others need not start a Ray of their own.
    items.sort(key=uses_actors, reverse=True)
    gc.freeze()  # or every full collection walks all the modules and tests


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
