import os

import pytest

from tests.hosts import Hosts


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    # Three workers begin a third of the list apart, and work is stolen from the far end of a queue.
    # So the shared hosts start once, and the tests that make their own wait beside those.
    hosted = [item for item in items if "namespaces" in item.fixturenames]
    sharing = [item for item in hosted if "hosts" in item.fixturenames]
    third = len(items) // 3
    items[:] = [item for item in items if item not in hosted]
    items[third + 1 : third + 1] = sharing
    items[2 * third + 1 : 2 * third + 1] = [item for item in hosted if item not in sharing]


@pytest.fixture(scope="session")
def namespaces():
    """For tests that make hosts. CI sets the variable, so that it cannot pass without them."""
    if reason := Hosts.unavailable():
        (pytest.fail if os.environ.get("OARLOCK_REQUIRE_HOSTS") else pytest.skip)(reason)


@pytest.fixture(scope="package")  # idle, they would still take a tenth of a core
def hosts(namespaces):
    """Two hosts of two CPUs each, which tests leave alive. `hosts[0]` is the head."""
    with Hosts(dashboard=True) as hosts:
        hosts.add(labels={"rack": "a"}, wait=False)
        hosts.add(labels={"rack": "b"}, resources={"disk": 2})
        yield hosts
