"""Short forms of benchmarks/soak.py. The devices' memory is counted in Python's objects."""

import numpy as np

import oarlock as ol
from benchmarks import soak
from oarlock.calls import runner, traces


def assert_flat(cluster, work, count):
    for number in range(count):
        work(number)
    before = soak.census(cluster)
    for number in range(count, 2 * count):
        work(number)
    for name, usage in soak.census(cluster).items():
        assert usage.objects - before[name].objects < 1000, name
        assert usage.descriptors <= before[name].descriptors, name


def test_dropped_programs_leave_nothing(actors):
    assert_flat(actors, lambda number: soak.use_and_drop_a_program(actors, number, width=16), 12)


def test_ever_new_shapes_and_traces_leave_the_caches_flat(actors, monkeypatch):
    for module, size in [(runner, "MAX_PLANS"), (runner, "MAX_SPLITS"), (traces, "MAX_TRACES")]:
        monkeypatch.setattr(module, size, 3)
    with soak.trainer_on(actors) as trainer:
        assert_flat(actors, lambda n: trainer.step(np.ones((64 + n, 16)), ol.static(n // 2)), 20)
