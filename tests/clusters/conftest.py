import os

import pytest

from tests.hosts import Hosts


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    # The second of two workers begins in the middle of the list, and work is stolen from the far
    # end of a queue. So tests that stand there stay together, and the hosts start once.
    middle = len(items) // 2
    hosted = [item for item in items if "namespaces" in item.fixturenames]
    items[:] = [item for item in items if "namespaces" not in item.fixturenames]
    items[middle:middle] = hosted


@pytest.fixture(scope="session")
def namespaces():
    """For tests that make hosts. CI sets the variable, so that it cannot pass without them."""
    if reason := Hosts.unavailable():
        (pytest.fail if os.environ.get("OARLOCK_REQUIRE_HOSTS") else pytest.skip)(reason)


@pytest.fixture(scope="session")
def hosts(namespaces):
    """Two hosts of two CPUs each, which tests leave alive. `hosts[0]` is the head."""
    with Hosts(dashboard=True) as hosts:
        hosts.add(labels={"rack": "a"}, wait=False)
        hosts.add(labels={"rack": "b"}, resources={"disk": 2})
        yield hosts
