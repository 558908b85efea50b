"""Describing hardware, and what is refused as a description."""

import math
import pickle

import numpy as np
import pytest

import oarlock as ol
from oarlock import Chip, Link, Simulator, Topology

MALFORMED = [
    (lambda: Link(-1, 1e9), "latency must be finite and at least 0"),
    (lambda: Link(math.inf, 1e9), "latency must be finite"),
    (lambda: Link(0, 0), "bandwidth must be above 0"),
    (lambda: Link(0, math.nan), "bandwidth must be above 0"),
    (lambda: Link("1ms", 1e9), "latency must be a number"),
    (lambda: Chip(flops=0), "flops must be above 0"),
    (lambda: Chip(half_flops=-1), "half_flops must be above 0"),
    (lambda: Chip(memory="80GB"), "memory must be a number"),
    (lambda: Chip(op_time=True), "op_time must be a number"),
    (lambda: Chip(gpu=1), "gpu must be True or False"),
    (lambda: Topology([]), "chip must be a Chip"),
    (lambda: Topology("8xA100"), "chip must be a Chip"),
    (lambda: Topology([Chip(gpu=True), Chip()]), "CPUs come before"),
    (lambda: Topology(per_node=0), "per_node must be at least 1"),
    (lambda: Topology(per_node=2.5), "per_node must be an integer"),
    (lambda: Topology(link=(0, 1e9)), "link must be a Link"),
    (lambda: Topology(network=None), "network must be a Link"),
    (lambda: Topology(host=1e9), "host must be a Link"),
    (lambda: Topology(jitter=-0.1), "jitter must be"),
    (lambda: Topology(jitter=100), "jitter must be at most"),
    (lambda: Topology(call_time=math.nan), "call_time must be"),
    (lambda: Topology.preset("8xV100"), "there are 8xA100, 8xH100"),
    (lambda: Simulator(0), "devices must be at least 1"),
    (lambda: Simulator(2, seed=-1), "seed must be at least 0"),
    (lambda: Simulator(2, gpu=3), "more than the 2 devices"),
    (lambda: Simulator(2, topology={}), "must be an ol.Topology"),
    (lambda: Simulator(2, topology=Topology([Chip()] * 3)), "3 chips for 2 devices"),
    (lambda: Simulator(2, gpu=1, topology=Topology()), "has 0 GPUs"),
]


@pytest.mark.parametrize("number", range(len(MALFORMED)))
def test_a_malformed_topology_is_refused(number):
    build, words = MALFORMED[number]
    with pytest.raises(ol.OarlockError, match=words) as error:
        build()
    assert isinstance(error.value, ValueError | TypeError)


def test_a_topology_can_be_kept_as_text_or_pickled():
    for topology in (Topology([Chip(), Chip(gpu=True)], per_node=1), Topology.preset("8xH100")):
        assert eval(repr(topology), vars(ol) | {"inf": math.inf}) == topology
        assert hash(pickle.loads(pickle.dumps(topology))) == hash(topology)


def test_the_last_devices_are_the_gpus():
    with Simulator(3, gpu=2) as sim:
        assert [device.name for device in sim.devices] == ["cpu:0", "gpu:0", "gpu:1"]


@pytest.mark.parametrize(("name", "teraflops"), [("8xA100", 312), ("8xH100", 989)])
def test_a_preset_multiplies_large_matrices_somewhat_below_the_data_sheet(name, teraflops):
    n, half = 2**16, np.float16
    with Simulator(16, topology=Topology.preset(name), shapes_only=True) as sim:
        w = ol.Spec((n, n), half)
        ol.Pipeline(sim, lambda w, x: np.sum(w @ w) * x, w, placement=[9])(np.ones(1, half))
        report = sim.report()
        assert len({device.node for device in sim.devices}) == 2
    assert 0.6 < 2 * n**3 / report.step_time / (teraflops * 1e12) < 0.9
    assert report.memory == {f"gpu:{i}": 80e9 for i in range(16)}


@pytest.mark.oarlock(devices=2, topology=Topology.preset("8xA100"))
def test_a_preset_runs_real_numbers_too(sim):
    assert ol.Pipeline(sim, lambda x: x * 2, replicas=2)(np.arange(3)).tolist() == [0, 2, 4]
