import gc
import os
import signal
import sys
import time
from contextlib import suppress

import numpy as np
import pytest

import oarlock as ol
from tests.processes import Script

DEADLINE = 30


def counter(x):
    with ol.stage(0):
        count = ol.carry("count", 0.0) + x
        ol.copy_cross_scope("count", count, to_main_scope=True)
    with ol.stage(1):
        return count * 1


def gated(path):
    @ol.op
    def wait_for_the_file(x):
        while not path.exists():
            time.sleep(0.001)
        return x

    return wait_for_the_file


def test_a_callback_may_wait_on_another_future_or_exit(actors, tmp_path):
    pipe = ol.Pipeline(actors, gated(tmp_path / "go"))
    first, second, third = map(pipe.submit, range(3))
    seen = []
    first.add_done_callback(lambda _: seen.append(second.result(DEADLINE)))
    first.add_done_callback(lambda _: sys.exit())
    third.add_done_callback(lambda future: seen.append(future.result()))
    (tmp_path / "go").touch()
    end = time.monotonic() + DEADLINE
    while len(seen) < 2 and time.monotonic() < end:  # only the background thread reads
        time.sleep(0.01)
    assert sorted(seen) == [1, 2]


def test_a_wait_on_a_future_honours_its_timeout(actors, tmp_path):
    future = ol.Pipeline(actors, gated(tmp_path / "go")).submit(1)
    with pytest.raises(TimeoutError):
        future.result(0.05)
    (tmp_path / "go").touch()
    assert future.result(DEADLINE) == 1


def test_a_call_is_cancelled_or_carries_but_never_both(actors):
    with ol.Pipeline(actors, counter) as pipe:
        expected = pipe(1.0)
        for delay in range(1000):
            future = pipe.submit(1.0)
            time.sleep(delay % 20 * 1e-5)
            expected += not future.cancel()
        assert pipe(0.0) == expected


def test_a_callback_that_submits_sees_the_carried_shape(actors):
    def grow(x):
        rows = np.concatenate([ol.carry("rows", np.ones(1)), x])
        ol.copy_cross_scope("rows", rows, to_main_scope=True)
        return rows.mean()

    with ol.Pipeline(actors, grow) as pipe:
        for _ in range(20):
            pipe.submit(np.ones(1)).add_done_callback(lambda _: pipe.submit(np.ones(1)))
            assert pipe(np.ones(1)) == 1


def test_a_dropped_stream_finishes_its_calls(cluster):
    with ol.Pipeline(cluster, counter) as pipe:
        taken = []
        stream = pipe.map((taken.append(1) or 1.0 for _ in range(9)), in_flight=3)
        next(stream)
        del stream
        gc.collect()
        assert pipe(0.0) == len(taken)


def test_a_functions_stop_iteration_does_not_end_the_stream_quietly(sim):
    pipe = ol.Pipeline(sim, lambda x: x * next(k for k in [2] if len(x) == k))
    with pytest.raises(RuntimeError, match="StopIteration"):
        list(pipe.map([np.ones(2), np.ones(3)]))


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_is_refused_and_harms_nothing(actors):
    with ol.Pipeline(actors, counter) as pipe:
        pipe(1.0)
        if (child := os.fork()) == 0:
            try:
                pipe(100.0)
            except ol.OarlockError as error:
                os._exit(7 if "fork" in str(error) else 1)
            finally:
                os._exit(1)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7
        assert pipe(1.0) == 2


@pytest.mark.timeout(method="thread")  # the test needs the alarm itself
def test_an_alarm_that_raises_at_any_moment_leaves_whole_steps(cluster):
    def loss(params, x):
        with ol.stage(0):
            h = x + params[0]
        with ol.stage(1):
            return np.mean(h + params[1])

    def ring(*_):
        raise TimeoutError

    previous = signal.signal(signal.SIGALRM, ring)
    try:
        with ol.Trainer(cluster, loss, [0.0, 0.0], ol.optim.SGD(1), microbatches=2) as trainer:
            trainer.step(np.ones(2))
            gc.collect()  # an alarm that lands in a finalizer is only reported
            for delay in range(600):
                with suppress(TimeoutError):
                    signal.setitimer(signal.ITIMER_REAL, 1e-3 + delay * 3e-6)
                    while signal.getitimer(signal.ITIMER_REAL)[0]:
                        trainer.step(np.ones(2))
                    time.sleep(1e-3)  # the timer reads 0 a moment before it rings
            assert trainer.params() == [-trainer.steps] * 2
    finally:
        signal.signal(signal.SIGALRM, previous)


def writer(folder):
    @ol.op
    def write(number):
        time.sleep(0.002)
        (folder / str(number)).touch()
        return number

    return write


@pytest.mark.parametrize("kind", ["pipeline", "session", "sessions' pipeline"])
def test_leaving_a_block_waits_for_calls_and_for_those_of_callbacks(cluster, tmp_path, kind):
    pipe = ol.Pipeline(cluster, writer(tmp_path))
    caller = pipe if kind == "pipeline" else pipe.session()
    with caller if kind == "session" else pipe:
        futures = [*map(caller.submit, range(9))]
        futures[-1].add_done_callback(
            lambda _: time.sleep(0.02) or futures.append(caller.submit(9))
        )
    assert [future.result(0) for future in futures] == [*range(10)]
    assert len([*tmp_path.iterdir()]) == 10


def test_a_block_waits_for_no_other_program_and_an_error_cancels(actors, tmp_path):
    with suppress(KeyError), ol.Pipeline(actors, gated(tmp_path / "go")) as pipe:
        future = pipe.submit(1)
        with pipe.session():
            pass
        raise KeyError
    (tmp_path / "go").touch()
    assert future.cancelled()


def test_a_cpu_cluster_finishes_its_calls_at_the_end_of_its_block_and_at_exit(tmp_path):
    source = """
        import pathlib, sys
        import oarlock as ol
        from tests.front_door.test_futures import writer

        write = writer(pathlib.Path(sys.argv[1]))
        with ol.Cluster(cpu=1) as cluster:
            [*map(ol.Pipeline(cluster, write).submit, range(20))]
        [*map(ol.Pipeline(ol.Cluster(cpu=1), write).submit, range(20, 40))]
    """
    with Script(source, tmp_path) as script:
        assert script.status() == 0, script.errors()
    assert len([*tmp_path.iterdir()]) == 40
