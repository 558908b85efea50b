"""Programs that share a cluster do not harm each other."""

import ctypes
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import oarlock as ol
from oarlock.devices.driver import dispatcher, watchdog
from tests.front_door.saved_runs import bits, train, trainer_on, undisturbed
from tests.processes import DEADLINE, Gate, eventually, processes_of
from tests.simulator.models import free, taking, timed_chain

X = np.ones(2)


def outcomes(stream):
    while True:
        try:
            next(stream)
            yield "done"
        except ol.StuckError:
            yield "stuck"
        except StopIteration:
            return


def with_backlog(pipe, count):
    """A stream whose first call has ended, with the others in flight."""
    stream = pipe.map([X] * count, in_flight=count)
    next(stream)
    return stream


def test_a_deadline_counts_from_the_call():
    pipe = ol.Pipeline(ol.Simulator(1, topology=free()), timed_chain(1), deadline=2.5)
    assert [*outcomes(pipe.map([X] * 5, in_flight=5))] == ["done"] * 2 + ["stuck"] * 3


def test_requests_to_a_frozen_device_time_out_together():
    sim = ol.Simulator(1, topology=free())
    pipe = ol.Pipeline(sim, timed_chain(1e6), deadline=1)
    assert [*outcomes(pipe.map([X] * 20, in_flight=20))] == ["stuck"] * 20
    assert sim._dispatcher.clock() == 1


def test_a_frozen_actor_fails_all_requests_in_one_look_and_restart_replaces_it(actors, monkeypatch):
    monkeypatch.setattr(watchdog, "_ANSWER_SECONDS", 0.2)
    with ol.Cluster(cpu=1) as cluster:
        pipe = ol.Pipeline(cluster, np.negative)
        pipe(X)
        (frozen,) = processes_of(cluster)
        frozen.suspend()
        futures = [pipe.submit(X) for _ in range(20)]
        time.sleep(0.1)
        pipe.deadline = 0.1
        futures[0].exception(DEADLINE)
        assert cluster._dispatcher.tidy()  # none is left
        assert all("does not answer" in str(future.exception(DEADLINE)) for future in futures)
        pipe.deadline = None
        pipe.restart()
        assert (pipe(X)[0], frozen.is_running()) == (-1, False)


def test_tracing_is_no_part_of_a_deadline(actors):
    slow = np.vectorize(lambda seconds: time.sleep(seconds))
    with ol.Pipeline(actors, lambda x, wait: (slow(0.3) if wait else None, x)[1] + 1) as pipe:
        pipe(X, False)
        began = time.monotonic()
        future = pipe.submit(X, True)
        assert future._call.began >= began + 0.3


@pytest.mark.parametrize("device", [0, 1])
def test_a_backlog_costs_another_program_one_call_at_most(device):
    """The second device only waits for the first."""
    sim = ol.Simulator(2, topology=free())
    other = ol.Pipeline(sim, np.negative, placement=[device])
    backlog = with_backlog(ol.Pipeline(sim, timed_chain(1, 0)), 10)
    assert other(X)[0] == -1
    assert sim._dispatcher.clock() == [2, 1][device]
    assert len([*backlog]) == 9


def test_a_full_backlog_blocks_nobody_on_an_idle_actor(actors, tmp_path, monkeypatch):
    monkeypatch.setattr(dispatcher, "MAX_IN_FLIGHT", 4)
    gate = Gate(tmp_path)

    with (
        ol.Pipeline(actors, gate.two_stages, placement=[0, 1]) as pipe,
        ThreadPoolExecutor(2) as threads,
    ):
        try:
            futures = [pipe.submit(X) for _ in range(4)]
            fifth = threads.submit(pipe.submit, X)
            with trainer_on(actors, placement=[1, 2]) as trainer:
                losses = threads.submit(train, trainer, 2).result(DEADLINE)
                assert (losses, bits(trainer.params())) == undisturbed(2)
            assert not any(future.done() for future in [*futures, fifth])
        finally:
            gate.open()
        assert [f.result(DEADLINE)[0] for f in [*futures, fifth.result(DEADLINE)]] == [2] * 5


@pytest.mark.oarlock(seeds=10)
def test_programs_that_cross_each_other_give_their_own_results(sim):
    def summing(params, x):
        with ol.stage(0):
            h = x * 2
        with ol.stage(1):
            params["total"] += h.sum()
            total = params["total"] * 1
        with ol.stage(0):
            return total + 1

    pipes = [
        ol.Pipeline(sim, summing, {"total": np.array(0.0)}, placement=placement, microbatches=2)
        for placement in ([0, 1], [1, 0], [1, 2])
    ]
    streams = [with_backlog(pipe, 8) for pipe in (*pipes, pipes[0].session())]
    trainer = trainer_on(sim, placement=[2, 1])
    assert (train(trainer, 3), bits(trainer.params())) == undisturbed(3)
    assert [[*stream] for stream in streams] == [[*range(9, 37, 4)]] * 4


@pytest.mark.parametrize("work", ["step", "update"])
def test_a_deadline_and_a_restart_spare_anothers_long_work(work):
    sim = ol.Simulator(1, topology=free(ol.Chip()))
    hasty = ol.Pipeline(sim, np.negative, deadline=1)
    if work == "step":
        other = ol.Pipeline(sim, lambda w, x: taking(100)(x) * w, np.array(3.0), restarts=0)
        backlog = with_backlog(other, 2)
    else:
        other = trainer_on(sim)
        sim.slow(0, 1e9, step=0, at="update")
        train(other, 1)
    with pytest.raises(ol.StuckError):
        hasty(X)
    hasty.restart()
    if work == "step":
        assert_array_equal(next(backlog), 3 * X)
    else:
        assert bits(other.params()) == undisturbed(1)[1]


@pytest.mark.parametrize("holds_the_gil", [False, True])
def test_a_restart_spares_an_actor_in_anothers_step(actors, tmp_path, monkeypatch, holds_the_gil):
    monkeypatch.setattr(watchdog, "_ANSWER_SECONDS", 0.2)
    reached, opened = tmp_path / "reached", tmp_path / "opened"

    @ol.op(out=lambda x: x)
    def long(x):
        libc = (ctypes.PyDLL if holds_the_gil else ctypes.CDLL)(None)
        libc.system(f"touch {reached}; until [ -e {opened} ]; do sleep 0.02; done".encode())
        return x

    pid, gate = actors.devices[0].pid, Gate(tmp_path)
    with (
        ol.Trainer(actors, lambda w, x: np.mean(long(x) * w), 5.0, ol.optim.SGD(1)) as trainer,
        ol.Pipeline(actors, np.negative, deadline=0.05) as hasty,
        ThreadPoolExecutor(1) as thread,
    ):
        step = thread.submit(trainer.step, X)
        try:
            assert gate.reached()
            with pytest.raises(ol.StuckError):
                hasty(X)
            hasty.restart()
        finally:
            gate.open()
        assert (step.result(DEADLINE), actors.devices[0].pid) == (5, pid)


def test_a_replacement_during_a_first_trace_loses_nothing(sim, monkeypatch):
    other, trainer = ol.Pipeline(sim, np.negative), trainer_on(sim)
    lower = trainer._program.lower

    def overtaken(*args, **options):
        monkeypatch.undo()
        sim.kill(0)
        other(X)
        return lower(*args, **options)

    monkeypatch.setattr(trainer._program, "lower", overtaken)
    assert (train(trainer, 2), bits(trainer.params())) == undisturbed(2)


def test_a_deadline_runs_while_anothers_device_is_replaced(actors):
    with (
        ol.Pipeline(actors, np.negative) as pipe,
        trainer_on(actors) as trainer,
        ThreadPoolExecutor(4) as threads,
    ):
        pipe(X), train(trainer, 1)
        pipe.deadline = trainer.deadline = 0.2
        actors._dispatcher._lost[2] = "it is only said to be"
        try:
            with actors._dispatcher.mending():
                calls = [
                    *(threads.submit(pipe, X) for _ in range(3)),
                    threads.submit(train, trainer, 2),
                ]
                errors = [str(call.exception(5)) for call in calls]
        finally:
            del actors._dispatcher._lost[2]
        assert all("is being replaced" in error for error in errors)
        trainer.deadline = None
        assert train(trainer, 2) == undisturbed(2)[0][1:]


def test_a_stuck_actor_is_sent_only_so_many_calls(actors, tmp_path, monkeypatch):
    monkeypatch.setattr(dispatcher, "MAX_IN_FLIGHT", 4)
    gate, channel = Gate(tmp_path), actors._dispatcher._channel
    with ol.Pipeline(actors, lambda x: gate.op(x), deadline=0.1) as pipe:
        try:
            for future in [pipe.submit(X) for _ in range(4)]:
                future.exception(DEADLINE)
            sent = channel.bytes_sent
            assert isinstance(pipe.submit(X).exception(DEADLINE), ol.StuckError)
            assert channel.bytes_sent == sent
        finally:
            gate.open()
        assert eventually(lambda: pipe.submit(X).exception(DEADLINE) is None)
