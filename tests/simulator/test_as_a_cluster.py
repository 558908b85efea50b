"""The simulator takes whatever a real cluster takes, and its faults strike where they are meant."""

import threading
import time

import numpy as np
import pytest

import oarlock as ol
from tests.processes import DEADLINE

X = np.ones((4, 2))


def loss(weights, x):
    with ol.stage(0):
        h = x * weights[0]
    with ol.stage(1):
        return np.mean(h * weights[1])


def trainer_on(sim):
    return ol.Trainer(sim, loss, [1.0, 2.0], ol.optim.SGD(0.1), microbatches=2)


class Touchy(dict):
    __getattr__ = dict.__getitem__

    def __reduce__(self):
        return Touchy, ()


@pytest.mark.parametrize("make", [lambda: np.float32, Touchy], ids=["type", "touchy"])
def test_any_object_crosses_devices(sim, make):
    def fn(x):
        with ol.stage(0):
            thing = ol.op(lambda _: make())(x)
        with ol.stage(1):
            return ol.op(lambda thing: type(thing).__name__)(thing)

    assert ol.Pipeline(sim, fn)(X) == type(make()).__name__


def test_an_argument_may_be_called_locals(sim):
    assert ol.Pipeline(sim, lambda locals: locals[locals > 0])(X).shape == (8,)


def test_a_fault_strikes_while_another_thread_starts_a_call(sim):
    def slow(x):
        with ol.stage(0):
            x = ol.op(lambda x: time.sleep(0.1) or x, out=lambda x: x)(x)
        with ol.stage(1):
            return x + 1

    other, results = ol.Pipeline(sim, np.negative), []
    thread = threading.Timer(0.03, lambda: results.append(other(X)))
    pipe = ol.Pipeline(sim, slow)
    other(X)
    sim.kill(1, step=0)
    thread.start()
    with pytest.raises(ol.DeviceLostError):
        pipe(X)
    thread.join(DEADLINE)
    assert len(results) == 1


def test_a_trainers_fault_passes_over_pipelines_and_trainers_at_other_steps(sim):
    ahead, trainer, pipe = trainer_on(sim), trainer_on(sim), ol.Pipeline(sim, loss, [1.0, 2.0])
    for _ in range(2):
        ahead.step(X)
    sim.kill(1, step=1, at="B")
    assert [pipe(X) for _ in range(3)] == [2, 2, 2]
    ahead.step(X)
    trainer.step(X)
    with pytest.raises(ol.DeviceLostError):
        trainer.step(X)


def test_losing_a_spare_device_does_no_harm(sim):
    trainer = trainer_on(sim)
    sim.kill(3, step=1)
    assert trainer.step(X) > trainer.step(X) > trainer.step(X)
    with pytest.raises(ol.DeviceLostError):
        _ = sim.devices[3].scope


@pytest.mark.oarlock(seeds=3)
def test_looking_between_steps_does_not_change_the_trace(sim):
    watched = ol.Simulator(4, seed=sim.seed)
    first, second = trainer_on(sim), trainer_on(watched)
    for _ in range(3):
        first.step(X)
        second.step(X)
        watched.report()
    assert sim.trace == watched.trace


def test_a_result_that_cancels_passes_the_check():
    x = np.random.default_rng(0).normal(size=(8, 4)).astype(np.float32)
    assert ol.testing.check(np.mean, x - x.mean(), seeds=1)
