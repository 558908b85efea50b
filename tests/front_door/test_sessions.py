"""Calls with state of their own, sources that block, and futures that are awaited."""

import asyncio
import gc
import threading
from concurrent.futures import CancelledError, ThreadPoolExecutor

import numpy as np
import pytest

import oarlock as ol
from tests.front_door.stateful import Count
from tests.processes import DEADLINE, Gate, eventually
from tests.simulator.models import timed_chain


@ol.op(out=lambda x: x, rowwise=True)
def positive(x):
    if (x < 0).any():
        raise ValueError("negative")
    return x


def running(scale, x, check=positive):
    """Two devices keep a value each, and a third may fail after they have."""
    with ol.stage(0):
        total = ol.carry("total", np.zeros(1)) + x * scale
        ol.copy_cross_scope("total", total, to_main_scope=True)
    with ol.stage(1):
        count = ol.carry("count", np.zeros(1)) + 1
        ol.copy_cross_scope("count", count, to_main_scope=True)
    with ol.stage(2):
        return np.concatenate([total, count, check(x * (total * count * 0 + 1))])[:2]


def one(number):
    return np.array([float(number)])


def test_each_session_keeps_what_its_own_good_calls_carried(cluster):
    rng = np.random.default_rng(getattr(cluster, "seed", 0))
    with ol.Pipeline(cluster, running, ol.Lazy((), float, lambda: 2.0)) as pipe:
        sessions = [pipe.session(), pipe, pipe.session()]
        calls = [(rng.integers(3), rng.integers(-3, 7)) for _ in range(40)]
        futures = [sessions[who].submit(one(x)) for who, x in calls]
        expected = np.zeros((3, 2))
        for (who, x), future in zip(calls, futures, strict=True):
            if x < 0:
                assert isinstance(future.exception(DEADLINE), ol.OpError)
            else:
                expected[who] += 2 * x, 1
                assert future.result(DEADLINE).tolist() == expected[who].tolist()


def test_a_cancelled_call_is_undone_and_holds_up_no_other_session_meanwhile(actors, tmp_path):
    gate = Gate(tmp_path)

    def fn(scale, x, how):
        if how == "short":
            return x * scale
        return running(scale, x, gate.op if how == "slow" else positive)

    with ol.Pipeline(actors, fn, np.array(1.0)) as pipe:
        first, second = pipe.session(), pipe.session()
        first(one(1), "quick")
        doomed, following = first.submit(one(10), "slow"), first.submit(one(100), "quick")
        assert gate.reached()
        try:
            assert doomed.cancel()
        finally:
            gate.open()
        assert following.result(DEADLINE).tolist() == [101, 2]
        (tmp_path / "opened").unlink()
        slow = first.submit(one(1), "slow")
        try:  # the first device has voted on that call, and goes on without the verdict
            assert second.submit(one(7), "short").result(DEADLINE) == 7
        finally:
            gate.open()
        assert slow.result(DEADLINE).tolist() == [102, 3]


def test_threads_may_each_have_a_session_with_a_growing_cache_and_an_instance(cluster):
    count = Count()

    def fn(x):
        with ol.stage(0):
            h = count(x)
        with ol.stage(1):
            cache = np.concatenate([ol.carry("cache", np.zeros(0)), h])
            ol.copy_cross_scope("cache", cache, to_main_scope=True)
            return cache

    def request(number):
        with pipe.session() as session:
            return [session(one(number)) for _ in range(4)][-1].tolist()

    with ol.Pipeline(cluster, fn) as pipe, ThreadPoolExecutor(4) as pool:
        pipe(one(9))
        assert [*pool.map(request, range(6))] == [[n, 2 * n, 3 * n, 4 * n] for n in range(6)]
        assert pipe(one(9)).tolist() == [9, 18]


def held(sim):
    gc.collect()
    sim._dispatcher.tidy()
    sim._world.settle()
    workers = [device._worker for device in sim._world.devices]
    return [len(t) for w in workers for t in (w._programs, w._plans, w._modules, w._ahead)]


def test_closed_and_dropped_sessions_leave_nothing(sim):
    pipe = ol.Pipeline(sim, running, np.array(1.0))
    for _ in range(2):
        pipe(one(1))
    pipe.session().close()
    before = held(sim)
    closed = pipe.session()
    closed(one(1))
    closed.close()
    pipe.session()(one(1))
    assert held(sim) == before
    kept = pipe.session()
    kept(one(1))
    pipe.close()
    assert not any(held(sim))
    with pytest.raises(ol.OarlockError, match="closed"):
        kept(one(1))


def test_a_restart_closes_the_sessions_that_a_lost_device_has_broken(sim):
    pipe = ol.Pipeline(sim, running, np.array(1.0))
    session = pipe.session()
    session(one(1))
    sim.kill(1)
    with pytest.raises(ol.DeviceLostError):
        session(one(1))
    pipe.restart(np.array(3.0))
    with pytest.raises(ol.OarlockError, match="closed"):
        session(one(1))
    assert pipe.session()(one(1)).tolist() == [3, 1]


def test_results_come_while_the_source_blocks_and_its_error_comes_last(cluster):
    seen = threading.Semaphore(0)

    def source():
        for number in range(2):
            yield one(number)
            assert seen.acquire(timeout=DEADLINE)
        yield one(2)
        raise KeyError("dry")

    results = []
    with ol.Pipeline(cluster, timed_chain(0, 0)) as pipe, pytest.raises(KeyError, match="dry"):
        for result in pipe.map(source()):
            results.append(result[0])
            seen.release()
    assert results == [0, 1, 2]


def test_a_dropped_stream_ends_its_thread_and_one_stream_may_feed_another(cluster):
    before = {*threading.enumerate()}
    with ol.Pipeline(cluster, lambda x: x + 1) as pipe:
        stream = pipe.map(pipe.map(one(number) for number in range(10**9)))
        assert [next(stream)[0] for _ in range(20)] == [*range(2, 22)]
        del stream
        assert eventually(
            lambda: all(t in before for t in threading.enumerate() if t.name == "oarlock-map")
        )


def test_futures_can_be_awaited(cluster):
    async def main(pipe):
        calls = (pipe.submit(one(number)) for number in (1, -1, 2))
        return await asyncio.gather(*calls, return_exceptions=True)

    with ol.Pipeline(cluster, positive) as pipe:
        first, error, last = asyncio.run(main(pipe))
    assert (first, type(error), last) == (1, ol.OpError, 2)


def test_a_wait_that_asyncio_gives_up_cancels_the_call(actors, tmp_path):
    gate = Gate(tmp_path)
    with ol.Pipeline(actors, gate.op) as pipe:
        future = pipe.submit(one(1))
        try:
            with pytest.raises(TimeoutError):
                asyncio.run(asyncio.wait_for(future, 0.01))
        finally:
            gate.open()
        with pytest.raises(CancelledError):
            future.result(DEADLINE)
