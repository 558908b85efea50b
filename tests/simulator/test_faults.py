"""Killed and slow devices, cut links, and memory that runs out."""

import math

import numpy as np
import pytest

import oarlock as ol
from tests.simulator.models import (
    FREE,
    mlp,
    mlp_data,
    mlp_loss,
    mlp_trainer,
    timed_chain,
    timed_loss,
)

pytestmark = pytest.mark.oarlock(devices=3)
X = np.ones((4, 2))
on_free_hardware = pytest.mark.oarlock(topology=FREE)


def updates(sim, weights, devices):
    """For each of these devices, which of the `weights` after 0, 1, ... updates it holds."""
    held = (sim.devices[d].scope.variables for d in devices)
    arrays = ([v for k, v in scope.items() if "@" not in k] for scope in held)
    return {
        next((n for n, ws in enumerate(weights) if any(np.allclose(a, w) for w in ws)), None)
        for found in arrays
        for a in found
    }


@pytest.fixture(scope="module")
def history():
    with ol.Simulator(1) as sim:
        trainer, x = mlp_trainer(sim, 3)
        return [(trainer.params(), trainer.step(x))[0] for _ in range(5)]


def faults(sim):
    return [event for event in sim.trace if event.kind == "fault"]


def test_a_killed_device_is_named_and_the_others_go_on(sim):
    pipe = ol.Pipeline(sim, timed_chain(0, 0, 0), restarts=0)
    pipe(X)
    sim.kill("cpu:1")
    for work in (lambda: pipe.submit(X).result(), lambda: pipe(X), lambda: sim.devices[1].scope):
        with pytest.raises(ol.DeviceLostError) as error:
            work()
        assert error.value.device == "cpu:1"
    assert ol.Pipeline(sim, timed_chain(0, 0), placement=[0, 2])(X).tolist() == X.tolist()
    assert sim.report().peak_memory["cpu:1"] == 0


@pytest.mark.parametrize("device", range(3))
@pytest.mark.parametrize("at", ["F", "B", "W", "update"])
def test_a_kill_in_a_step_leaves_the_survivors_in_step(sim, history, at, device):
    trainer, x = mlp_trainer(sim, 3, microbatches=2)
    sim.kill(device, step=1, at=at)
    with pytest.raises(ol.DeviceLostError, match=f"cpu:{device}"):
        for _ in range(3):
            trainer.step(x)
    assert trainer.steps == 1
    assert updates(sim, history, {0, 1, 2} - {device}) == {trainer.steps}


@on_free_hardware
@pytest.mark.parametrize(("at", "microbatch", "time"), [("F", 0, 1), ("F", 2, 3), ("B", 1, 8)])
def test_a_kill_comes_at_its_micro_batch(sim, at, microbatch, time):
    loss, weights = timed_loss(1, 1, 1), [np.ones(2)] * 3
    trainer = ol.Trainer(sim, loss, weights, ol.optim.SGD(0), microbatches=4, schedule="gpipe")
    sim.kill(1, at=at, microbatch=microbatch)
    with pytest.raises(ol.DeviceLostError):
        trainer.step(X)
    assert [(e.start, e.device) for e in faults(sim)] == [(time, "cpu:1")]


def test_a_pipeline_counts_its_calls_as_steps(sim):
    pipe = ol.Pipeline(sim, timed_chain(0, 0, 0))
    sim.kill(2, step=2)
    results = pipe.map([X] * 4, in_flight=1)
    assert [next(results).shape for _ in range(2)] == [X.shape] * 2
    with pytest.raises(ol.DeviceLostError):
        next(results)


def test_gradients_and_failed_steps_do_not_count_as_steps(sim):
    trainer, x = mlp_trainer(sim, 3)
    sim.kill(1, step=1)
    trainer.gradients(x)
    sim.limit_memory(2, 0)
    with pytest.raises(ol.OpError):
        trainer.step(x)
    sim.limit_memory(2, math.inf)
    trainer.step(x)
    trainer.gradients(x)
    with pytest.raises(ol.DeviceLostError):
        trainer.step(x)
    assert trainer.steps == 1


@pytest.mark.parametrize("fault", ["kill", "cut", "cut from the driver"])
@pytest.mark.parametrize("options", [{}, {"replicas": 2, "shard_optimizer": True}], ids=["1", "2"])
def test_a_fault_at_any_moment_ends_in_an_error_and_tears_no_update(history, fault, options):
    count, seen = 3 * options.get("replicas", 1), set()
    for moment in range(6):
        with ol.Simulator(count, seed=moment, topology=ol.Topology(jitter=0.3)) as sim:
            trainer, x = mlp_trainer(sim, 3, microbatches=2, **options)
            trainer.step(x)
            victim, after = moment % 3, sim.report().step_time * moment / 4
            if fault == "kill":
                sim.kill(victim, after=after)
            else:
                sim.cut(1 if fault == "cut" else "driver", victim + (victim == 1), after=after)
            with pytest.raises(ol.DeviceLostError):
                for _ in range(4):
                    trainer.step(x)
            survivors = []
            for number, device in enumerate(sim.devices):
                try:
                    survivors += [number] * (device.scope is not None)
                except ol.DeviceLostError:
                    continue
            assert count - len(survivors) in ((1, 2) if fault == "cut" else (1,)), moment
            # A sharded update leaves a replica with its own chunks until they are shared.
            assert options or updates(sim, history, survivors) == {trainer.steps}, moment
            seen.add(trainer.steps)
    assert len(seen) > 1


@on_free_hardware
class TestOnTime:
    def test_a_kill_after_some_seconds_comes_then(self, sim):
        pipe = ol.Pipeline(sim, timed_chain(1, 1, 1))
        pipe(X)
        sim.kill(2, after=4.5)
        pipe(X)
        assert (sim.now, faults(sim)) == (6, [])
        with pytest.raises(ol.DeviceLostError):
            pipe(X)
        assert faults(sim)[0].start == 7.5

    def test_a_device_that_dies_in_an_op_never_sends_its_result(self, sim):
        sim.kill(0, after=0.5)
        with pytest.raises(ol.DeviceLostError):
            ol.Pipeline(sim, timed_chain(1, 1, 1))(X)
        assert {e.device for e in sim.trace if e.kind == "run"} == {"cpu:0"}

    def test_a_slow_device_sets_the_pace_until_it_recovers(self, sim):
        pipe = ol.Pipeline(sim, timed_chain(1, 1, 1), microbatches=4)
        sim.slow(1, 5, step=1)
        sim.slow(1, 1, step=2)
        times = [(pipe(X), sim.report().step_time)[1] for _ in range(3)]
        assert times == [6, 2 + 4 * 5, 6]

    def test_a_device_slows_from_a_micro_batch_on(self, sim):
        sim.slow("cpu:2", 10, microbatch=2)
        ol.Pipeline(sim, timed_chain(1, 1, 1), microbatches=4)(X)
        assert sim.report().step_time == 2 + 2 + 20

    def test_a_cut_is_noticed_five_seconds_after_the_first_lost_message(self, sim):
        sim.cut(2, 1)
        with pytest.raises(ol.DeviceLostError, match="link from cpu:1 to cpu:2 is cut") as error:
            ol.Pipeline(sim, timed_chain(1, 1, 1))(X)
        assert (error.value.device, sim.now) == ("cpu:2", 7)

    def test_a_cut_that_no_message_crosses_does_nothing(self, sim):
        sim.cut(0, 2)
        ol.Pipeline(sim, timed_chain(10, 10, 10))(X)
        assert sim.now == 30

    def test_a_deadline_far_away_does_not_move_the_clock(self, sim):
        sim.kill(0, after=1000)
        ol.Pipeline(sim, timed_chain(1, 1, 1))(X)
        assert (sim.now, faults(sim)) == (3, [])


@pytest.mark.parametrize("ask", ["scope", "params", "step"])
def test_a_device_cut_from_the_driver_is_lost_whatever_is_asked(sim, ask):
    trainer, x = mlp_trainer(sim, 3)
    trainer.step(x)
    sim.cut("driver", 1)
    asks = {"scope": lambda: sim.devices[1].scope, "params": trainer.params}
    with pytest.raises(ol.DeviceLostError, match="cpu:1"):
        asks.get(ask, lambda: trainer.step(x))()


@pytest.mark.parametrize(
    "when", [{}, {"step": 1, "at": "B"}, {"at": "F", "microbatch": 1}], ids=str
)
def test_memory_that_runs_out_fails_the_step_and_changes_nothing(sim, history, when):
    trainer, x = mlp_trainer(sim, 3, microbatches=2)
    trainer.step(x)
    sim.limit_memory(1, 100, **when)
    with pytest.raises(ol.OpError, match="cpu:1 is out of memory") as error:
        trainer.step(x)
    assert error.value.device == "cpu:1"
    assert isinstance(error.value.__cause__, MemoryError)
    sim.limit_memory(1, math.inf)
    trainer.step(x)
    np.testing.assert_allclose(trainer.params(), history[2])


def test_running_out_of_memory_names_the_line_and_the_micro_batch(sim):
    weights, x = mlp_data(3, rows=64)
    sim.limit_memory(2, 1000)
    with pytest.raises(ol.OpError, match=r"models\.py:\d+") as error:
        ol.Pipeline(sim, mlp, weights)(x)
    assert (error.value.microbatch, "models.py" in str(error.value.line)) == (0, True)


@on_free_hardware
@pytest.mark.parametrize("optimizer", [ol.optim.SGD(0.1), ol.optim.Adam(0.1)], ids=["SGD", "Adam"])
def test_a_step_needs_just_the_peak_that_the_report_gives(sim, optimizer):
    trainer, x = mlp_trainer(sim, 3, optimizer, width=32, rows=2)
    trainer.step(x)
    peak = sim.report().peak_memory["cpu:1"]
    sim.limit_memory(1, peak)
    trainer.step(x)
    assert sim.report().fits
    sim.limit_memory(1, peak - 1)
    with pytest.raises(ol.OpError, match="out of memory"):
        trainer.step(x)


def test_failed_steps_leak_no_memory(sim):
    trainer, x = mlp_trainer(sim, 3, microbatches=4)
    for _ in range(4):
        sim.limit_memory(2, 0, at="B", microbatch=1)
        with pytest.raises(ol.OpError):
            trainer.step(x)
        sim.limit_memory(2, math.inf)
    trainer.close()
    ol.Pipeline(sim, np.sin, placement=[0])(X)
    assert list(sim.report().peak_memory.values()) == [2 * X.nbytes, 0, 0]


IMPOSSIBLE = [
    (lambda sim: sim.kill(3), "3"),
    (lambda sim: sim.kill("gpu:0"), "gpu:0"),
    (lambda sim: sim.kill("driver"), "driver"),
    (lambda sim: sim.kill(0, at="lunch"), "at must be one of"),
    (lambda sim: sim.kill(0, step=-1), "step must be at least 0"),
    (lambda sim: sim.kill(0, step=1.5), "step must be an integer"),
    (lambda sim: sim.kill(0, at="update", microbatch=0), "belongs to no micro-batch"),
    (lambda sim: sim.kill(0, step=1, after=1), "either"),
    (lambda sim: sim.kill(0, after=-1), "after must be"),
    (lambda sim: sim.kill(0, after=math.inf), "after must be"),
    (lambda sim: sim.slow(0, 0), "factor must be above 0"),
    (lambda sim: sim.slow(0, math.nan), "factor must be"),
    (lambda sim: sim.slow(0, "2"), "factor must be a number"),
    (lambda sim: sim.slow(0, 2, stpe=1), "not stpe"),
    (lambda sim: sim.cut(1, "cpu:1"), "to itself"),
    (lambda sim: sim.cut("driver", "driver"), "to itself"),
    (lambda sim: sim.limit_memory(0, -1), "nbytes must be"),
    (lambda sim: sim.limit_memory(0, "1GB"), "nbytes must be a number"),
    (lambda sim: (sim.kill(0), sim.slow(0, 2)), "lost already"),
    (lambda sim: (sim.kill(0), sim.kill(0, step=1)), "lost already"),
]


@pytest.mark.parametrize("number", range(len(IMPOSSIBLE)))
def test_an_impossible_fault_is_refused(sim, number):
    inject, words = IMPOSSIBLE[number]
    with pytest.raises(ol.OarlockError, match=words) as error:
        inject(sim)
    assert isinstance(error.value, ValueError | TypeError)


@pytest.mark.parametrize("device_and_when", [(1, {"microbatch": 2}), (2, {"at": "B"})], ids=str)
def test_a_fault_whose_moment_the_step_lacks_is_refused_and_dropped(sim, device_and_when):
    trainer, x = mlp_trainer(sim, 2, microbatches=2, placement=[0, 1])
    sim.kill(device_and_when[0], **device_and_when[1])
    with pytest.raises(ValueError, match="cannot happen"):
        trainer.step(x)
    assert trainer.step(x) == pytest.approx(mlp_loss(*mlp_data(2)))


def test_a_fault_in_a_step_that_is_over_is_refused(sim):
    trainer, x = mlp_trainer(sim, 3)
    for _ in range(3):
        trainer.step(x)
    with pytest.raises(ValueError, match="step"):
        sim.kill(0, step=1)
        trainer.step(x)


def test_a_closed_simulator_takes_no_fault(sim):
    sim.close()
    for inject in (lambda: sim.kill(0, step=1), lambda: sim.slow(0, 2), sim.report):
        with pytest.raises(ol.OarlockError, match="closed"):
            inject()
