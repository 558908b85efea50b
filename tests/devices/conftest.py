import sys

import pytest

import oarlock as ol
from oarlock.devices import simulation
from oarlock.devices.cuda import CudaBackend
from oarlock.devices.place import places
from tests.devices import fake_cupy


def real_cupy():
    cupy = pytest.importorskip("cupy", reason="needs CuPy and a GPU")
    if not cupy.cuda.is_available():
        pytest.skip("needs a GPU")
    return cupy


@pytest.fixture(params=["stand-in", "gpu"])
def cupy(request, monkeypatch):
    """CuPy in this process, for plain calls."""
    if request.param == "gpu":
        return real_cupy()
    monkeypatch.setitem(sys.modules, "cupy", fake_cupy)
    return fake_cupy


@pytest.fixture(params=["stand-in", "gpu"])
def mixed(request, monkeypatch):
    """cpu:0, gpu:0 and gpu:1."""
    if request.param == "gpu":
        real_cupy()
        cluster = ol.Cluster(cpu=1, gpu=2, gpu_share=0.5)
    else:
        monkeypatch.setitem(sys.modules, "cupy", fake_cupy)
        monkeypatch.setattr("oarlock.cluster.places", lambda _: places(1, 2))
        backends = iter([simulation.Backend(), CudaBackend(), CudaBackend()])
        monkeypatch.setattr(simulation, "SimulatedBackend", lambda: next(backends))
        cluster = ol.Simulator(3)
    with cluster:
        yield cluster
