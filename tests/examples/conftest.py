import sys

import pytest
from threadpoolctl import threadpool_limits

import oarlock as ol
from tests.processes import ROOT

# As it is when an example runs as a script, so that it finds `common`.
sys.path.append(str(ROOT / "examples"))


@pytest.fixture(autouse=True)
def one_blas_thread():
    """On a busy machine, BLAS threads spend small products waiting for each other."""
    with threadpool_limits(1):
        yield


@pytest.fixture
def simulated(monkeypatch):
    """An example's ol.connect() gets two simulated devices."""
    monkeypatch.setattr(ol, "connect", lambda: ol.Simulator(2))
