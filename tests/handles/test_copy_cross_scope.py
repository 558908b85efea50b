import numpy as np
import pytest

import oarlock as ol
from tests.handles.paddle_results import array, assert_stored, cases

CASES = cases("copy_cross_scope")


def scope_of(micro, main):
    scope = ol.Scope()
    scope["x"] = main
    for value in micro:
        scope.new_scope()["x"] = value
    return scope


@pytest.mark.parametrize("case", CASES)
def test_paddles_results(case):
    scope = scope_of(map(array, case["micro"]), array(case["main"]))
    options = {name: case[name] for name in ("num_micro_batches", "to_main_scope")}
    if case["kind"] == "copy":
        scope.copy_cross_scope("x", case["id"], **options)
    else:  # Paddle does nothing here, silently
        with pytest.raises(ValueError, match="out of range"):
            scope.copy_cross_scope("x", case["id"], **options)
    for kid, stored in zip(scope.kids, case["micro_after"], strict=True):
        assert_stored(kid["x"], stored)
    assert_stored(scope["x"], case["main_after"])


@pytest.mark.parametrize(("to_main_scope", "main"), [(False, 0), (True, 2)])
def test_the_last_micro_batch_reaches_only_the_main_scope(to_main_scope, main):
    scope = scope_of([1, 2], 0)
    scope.copy_cross_scope("x", 1, num_micro_batches=2, to_main_scope=to_main_scope)
    assert [scope["x"], *(kid["x"] for kid in scope.kids)] == [main, 1, 2]


@pytest.mark.parametrize(("id", "count"), [(-1, 2), (2, 2), (7, 2), (0, 3)])
def test_a_bad_id_or_count_changes_nothing(id, count):
    scope = scope_of([1, 2], 0)
    with pytest.raises(ValueError, match=str(id if count == 2 else count)):
        scope.copy_cross_scope("x", id, num_micro_batches=count, to_main_scope=True)
    assert [scope["x"], *(kid["x"] for kid in scope.kids)] == [0, 1, 2]


def test_lookups_are_local_and_the_copy_is_a_copy():
    scope = scope_of([np.ones(2)], np.zeros(2))
    bare, last = scope.new_scope(), scope.new_scope()
    with pytest.raises(KeyError, match="micro-batch 1 has no variable 'x'"):
        scope.copy_cross_scope("x", 1, num_micro_batches=3)
    scope.copy_cross_scope("x", 0, num_micro_batches=3)
    scope.kids[0]["x"] += 1
    assert [bare["x"][0], last["x"][0], scope["x"][0]] == [1, 0, 0]


def running_sum(x, reads_on=0, writes_on=1, to_main_scope=True):
    with ol.stage(reads_on):
        y = np.cumsum(x, axis=0) + ol.carry("total", 0.0)
    with ol.stage(writes_on):
        ol.copy_cross_scope("total", y[-1] * 1, to_main_scope=to_main_scope)
    return y


@pytest.mark.parametrize("stages", [(0, 0), (0, 2), (3, 1)])
@pytest.mark.parametrize("microbatches", [1, 3, 9])
def test_a_running_sum_goes_on_across_micro_batches_and_calls(cluster, stages, microbatches):
    x = np.arange(40, dtype=np.float32).reshape(20, 2)
    with ol.Pipeline(cluster, lambda x: running_sum(x, *stages), microbatches=microbatches) as pipe:
        result = np.concatenate(list(pipe.map([x[:7], x[7:8], x[8:]])))
    np.testing.assert_array_equal(result, np.cumsum(x, axis=0), strict=True)


def test_without_to_main_scope_each_call_starts_anew(sim):
    pipe = ol.Pipeline(sim, lambda x: running_sum(x, to_main_scope=False), microbatches=2)
    assert [pipe(np.ones(4)).tolist() for _ in range(2)] == [[1, 2, 3, 4]] * 2


def test_a_plain_call_gets_init():
    assert [running_sum(np.ones(2)).tolist() for _ in range(2)] == [[1, 2]] * 2


def test_a_failed_call_carries_nothing_even_with_later_calls_in_flight(cluster):
    @ol.op(out=lambda x: x, rowwise=True)
    def refuse_large(x):
        if x.max() > 100:
            raise ValueError("too large")
        return x

    def guarded(x):
        y = running_sum(x)
        with ol.stage(2):
            return refuse_large(y)

    with ol.Pipeline(cluster, guarded, microbatches=2) as pipe:
        values = [500.0, 1.0, 500.0, 1.0]
        futures = [pipe.submit(np.full(2, value)) for value in values]
        assert [type(futures[i].exception()) for i in (0, 2)] == [ol.OpError] * 2
        assert [futures[i].result().tolist() for i in (1, 3)] == [[1, 2], [3, 4]]
        assert cluster.devices[0].scope["total"] == 4


def test_a_carried_tree_may_grow_without_tracing_again(sim):
    traces = []

    def remember(x):
        traces.append(1)
        past = ol.carry("past", {"rows": np.zeros((0, 2)), "calls": 0})
        rows = np.concatenate([past["rows"], x])
        ol.copy_cross_scope("past", {"rows": rows, "calls": past["calls"] + 1}, to_main_scope=True)
        return rows.sum(0), past["calls"]

    pipe = ol.Pipeline(sim, remember)
    results = [pipe(np.ones((n, 2))) for n in range(1, 7)]
    assert [(total[0], calls) for total, calls in results][-2:] == [(15, 4), (21, 5)]
    assert len(traces) == 2


def test_a_filter_keeps_its_tail(sim):
    def smooth(x):
        window = np.concatenate([ol.carry("tail", np.zeros(2)), x])
        ol.copy_cross_scope("tail", window[-2:], to_main_scope=True)
        return window[2:] + window[1:-1] + window[:-2]

    x = np.arange(11.0)
    pipe = ol.Pipeline(sim, smooth, microbatches=4)
    np.testing.assert_array_equal(np.concatenate([pipe(x[:5]), pipe(x[5:])]), smooth(x))


def test_in_training_only_a_step_keeps_what_is_carried_and_no_gradient_crosses_calls(cluster):
    def loss(w, x):
        last = ol.carry("last", 1.0)
        with ol.stage(1):
            ol.copy_cross_scope("last", w * x[-1], to_main_scope=True)
            return np.mean(w * x * last)

    with ol.Trainer(cluster, loss, np.array(2.0), ol.optim.SGD(0.0), microbatches=2) as trainer:
        x = np.array([1.0, 3.0])
        assert [trainer.gradients(x) for _ in range(2)] == [(7, 6.5)] * 2
        assert [trainer.step(x) for _ in range(2)] == [7, 12]
        assert trainer.gradients(x) == (12, 9)  # of (6 w + 3 w ** 2) / 2, with the 6 as a constant
