"""A stream of small items, whose calls are drawn, sent and passed on several at a time."""

import itertools
import threading
import time

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import oarlock as ol
from tests.processes import DEADLINE


def three_stages(x):
    for stage in range(3):
        with ol.stage(stage):
            x = x + 1
    return x


@pytest.mark.parametrize("size", [2, 2000])
def test_a_source_may_write_every_item_into_one_array(cluster, size):
    def items():
        buffer = np.empty(size)
        for i in range(300):
            buffer[:] = i
            yield buffer

    results = [*ol.Pipeline(cluster, three_stages).map(items())]
    assert_array_equal(results, np.arange(300)[:, None] + np.full(size, 3))


def ahead(pipe, item, count):
    """How many more items have been drawn than results given, at most."""
    drawn = []
    stream = pipe.map(drawn.append(1) or item for _ in itertools.count())
    return max(len(drawn) - given for given, _ in zip(range(count), stream, strict=False))


def test_only_light_calls_run_further_ahead(sim):
    least, small = 2 * len(sim.devices), np.ones(2)
    assert least < ahead(ol.Pipeline(sim, np.sin), small, 100) <= least + 25
    assert ahead(ol.Pipeline(sim, np.sin), np.ones(2000), 40) == least
    assert ahead(ol.Pipeline(sim, ol.op(lambda x: x)), small, 40) == least


def test_a_failure_in_a_run_comes_after_the_results_before_it(cluster):
    def lookup(table, ids):
        with ol.stage(0):
            rows = table[ids]
        with ol.stage(1):
            return rows * 2

    pipe, results = ol.Pipeline(cluster, lookup, np.arange(50.0)), []
    with pytest.raises(ol.OpError, match="out of bounds"):
        results.extend(pipe.map([np.array([i]) for i in range(90)], in_flight=64))
    assert_array_equal(np.ravel(results), 2 * np.arange(50))
    assert pipe(np.array([3])) == 6


def test_a_source_is_not_drawn_past_an_item_that_cannot_start(sim):
    items = iter([*[np.ones(2)] * 5, np.ones(3), "next"])
    with pytest.raises(ol.TraceError):
        list(ol.Pipeline(sim, lambda x: x + np.ones(2)).map(items, in_flight=16))
    assert next(items) == "next"


def test_nothing_is_kept_back_while_the_source_waits_for_a_result(actors):
    seen = threading.Semaphore(0)

    def items():
        for _ in range(10):
            yield from [np.ones(2)] * 5
            assert all(seen.acquire(timeout=DEADLINE) for _ in range(5))

    assert len([seen.release() for _ in ol.Pipeline(actors, three_stages).map(items())]) == 50


def test_a_device_keeps_nothing_back_while_an_op_blocks(actors, tmp_path):
    @ol.op
    def after_the_last_result(i):
        while i and not (tmp_path / str(i - 1)).exists():
            time.sleep(0.001)
        return i

    for i in ol.Pipeline(actors, after_the_last_result).map(range(6)):
        (tmp_path / str(i)).touch()
    assert len([*tmp_path.iterdir()]) == 6


def test_a_large_result_reuses_only_memory_that_nothing_refers_to(actors):
    pipe, x = ol.Pipeline(actors, np.negative), np.ones(1 << 19)
    views = [pipe(x * i)[1:] for i in range(3)]
    views[0] += 7
    assert len({pipe(x).ctypes.data for _ in range(4)}) < 4
    assert [np.unique(view).tolist() for view in views] == [[7], [-1], [-2]]


def test_a_run_that_ends_in_a_cancelled_call_keeps_nothing_back(actors, tmp_path):
    @ol.op
    def gate(name):
        while not (tmp_path / name).exists():
            time.sleep(0.001)

    slow, tiny = ol.Pipeline(actors, gate), ol.Pipeline(actors, np.negative)
    for name in ("first", "last"):  # so that nothing is left to install in between
        (tmp_path / name).touch()
        slow(name), tiny(np.ones(2)), slow(name)
        (tmp_path / name).unlink()
    slow.submit("first")
    wanted = tiny.submit(np.ones(2))
    tiny.submit(np.ones(2)).cancel()
    last = slow.submit("last")
    (tmp_path / "first").touch()
    try:
        assert_array_equal(wanted.result(DEADLINE), [-1, -1])
    finally:
        (tmp_path / "last").touch()
        last.result()


def test_a_source_sees_the_effects_of_all_earlier_calls(sim):
    def running_total(x, kept):
        total = ol.carry("total", np.zeros(1)) * kept + x
        ol.copy_cross_scope("total", total, to_main_scope=True)
        return total

    def documents():
        for _ in range(3):
            pipe(np.zeros(1), 0.0)
            yield from [(np.ones(1), 1.0)] * 3

    pipe = ol.Pipeline(sim, running_total)
    assert_array_equal(np.ravel([*pipe.map(documents())]), [1, 2, 3] * 3)


def test_a_stream_of_calls_that_give_nothing(sim):
    pipe = ol.Pipeline(sim, lambda x: None, microbatches=2)
    assert [*pipe.map([np.ones(4)] * 20)] == [None] * 20


@pytest.mark.parametrize("in_flight", [None, 1, 3])
@pytest.mark.parametrize("wrap", [list, iter])
def test_a_stream_goes_on_after_each_kind_of_failed_item(cluster, wrap, in_flight):
    pipe = ol.Pipeline(cluster, lambda table, ids: table[ids], np.arange(50))
    items = [np.array([i]) for i in range(12)]
    items[2], items[3], items[7], items[11] = np.array([50]), np.ones(1), np.ones(1), np.array([50])
    stream, found = pipe.map(wrap(items), in_flight=in_flight), []
    for _ in items:
        try:
            found.append(next(stream)[0])
        except ol.OarlockError as error:
            found.append("op" if isinstance(error, ol.OpError) else "trace")
    assert found == [0, 1, "op", "trace", 4, 5, 6, "trace", 8, 9, 10, "op"]
    assert [*stream] == []


def test_a_stream_goes_on_as_its_source_does_until_it_is_closed(sim):
    stream = ol.Pipeline(sim, np.negative).map(map(float, "12x456789"))
    assert [next(stream), next(stream)] == [-1, -2]
    with pytest.raises(ValueError, match="could not convert"):
        next(stream)
    assert next(stream) == -4
    stream.close()
    assert [*stream] == []
