"""What a seed decides, what it must not, and that devices share no memory."""

import gc
import random
import threading

import numpy as np
import pytest

import oarlock as ol
from tests.simulator.models import mlp, mlp_data, mlp_trainer


def trained(seed, gpu=0):
    with ol.Simulator(4, seed=seed, gpu=gpu) as sim:
        trainer, x = mlp_trainer(sim, 2, ol.optim.Adam(0.1), microbatches=2, replicas=2)
        losses = [trainer.step(x) for _ in range(2)]
        return (losses, [w.tobytes() for w in trainer.params()]), sim.trace


@pytest.mark.parametrize("gpu", [0, 4])
def test_seeds_differ_in_their_order_and_agree_in_every_bit(gpu):
    runs = [trained(seed, gpu) for seed in range(5)]
    assert all(bits == runs[0][0] for bits, _ in runs)
    assert len({tuple(event[2:] for event in trace) for _, trace in runs}) == 5
    assert trained(3, gpu) == runs[3]


def test_a_device_does_one_thing_at_a_time():
    trace = trained(1)[1]
    for device in {event.device for event in trace}:
        work = [e for e in trace if e.device == device and e.kind in ("run", "apply")]
        times = [time for event in work for time in event[:2]]
        assert times == sorted(times)


def with_dropped_programs(seed, between):
    weights, x = mlp_data(3)
    with ol.Simulator(3, seed=seed) as sim:
        trainer, _ = mlp_trainer(sim, 3, microbatches=2)
        kept = []
        for rows in (8, 5, 3):
            kept.append(ol.Pipeline(sim, mlp, weights, microbatches=2))
            kept[-1](x[:rows])
            trainer.step(x[:rows])
            between(kept)
        return sim.trace, sim.now


def collected(programs):
    programs.clear()
    gc.collect(1)


@pytest.mark.parametrize("seed", range(4))
def test_the_trace_does_not_depend_on_when_programs_are_collected(seed):
    assert with_dropped_programs(seed, collected) == with_dropped_programs(seed, lambda _: None)


def test_overlapping_calls_replay():
    def run():
        weights, x = mlp_data(3)
        with ol.Simulator(3, seed=5) as sim:
            pipe = ol.Pipeline(sim, mlp, weights)
            futures = [pipe.submit(x * i) for i in range(4)]
            streamed = list(pipe.map([x] * 4, in_flight=3))
            return [y.tobytes() for y in (*(f.result() for f in futures), *streamed)], sim.trace

    assert run() == run()


def test_the_simulator_leaves_the_global_generators_alone():
    before = random.getstate(), np.random.get_state()[1].tobytes()
    trained(0)
    assert (random.getstate(), np.random.get_state()[1].tobytes()) == before


@pytest.mark.oarlock(devices=2)
class TestAddressSpaces:
    def test_each_device_has_its_own_copy_of_what_an_op_captures(self, simulator):
        seen = []

        @ol.op
        def note(*_):
            seen.append(1)
            return len(seen)

        pipe = ol.Pipeline(simulator, lambda x: note(x))
        assert (pipe(np.ones(2)), pipe(np.ones(2)), seen) == (1, 2, [])

    def test_an_object_is_copied_on_its_way(self, simulator):
        @ol.op
        class Keeper:
            def __init__(self):
                self.items = []

            def __call__(self, x):
                return self.items

        @ol.op
        def spoil(items):
            items.append(1)
            return len(items)

        keeper = Keeper()

        def fn(x):
            with ol.stage(0):
                items = keeper(x)
            with ol.stage(1):
                return spoil(items)

        pipe = ol.Pipeline(simulator, fn)
        assert [pipe(np.ones(2)) for _ in range(3)] == [1, 1, 1]

    def test_an_op_that_captures_a_lock_is_refused(self, simulator):
        lock = threading.Lock()
        locked = ol.op(lambda x: lock.locked())
        with pytest.raises(ol.OarlockError, match="pickle"):
            ol.Pipeline(simulator, locked)(np.ones(2))

    def test_a_lock_stays_on_its_device_and_cannot_leave_it(self, simulator):
        make, use = ol.op(lambda x: threading.Lock()), ol.op(lambda lock: lock.locked())

        def fn(x):
            with ol.stage(0):
                lock = make(x)
            with ol.stage(1):
                return use(lock)

        assert ol.Pipeline(simulator, fn, placement=[0, 0])(np.ones(2)) is False
        with pytest.raises(ol.OpError, match="pickle"):
            ol.Pipeline(simulator, fn)(np.ones(2))

    def test_arguments_and_parameters_are_copied_at_the_call(self, simulator):
        w, x = np.ones(4096), np.ones(4096)
        pipe = ol.Pipeline(simulator, lambda w, x: w + x, w)
        future = pipe.submit(x)
        w[:] = x[:] = 7
        assert set(future.result()) == {2}
