"""Python sees a call's arguments as in the plain call, and its writes reach the caller."""

import enum

import numpy as np
import pytest

import oarlock as ol
from tests.graph.tables import assert_same

V = np.array([1.0, 2.0, 4.0, 8.0])


class Mode(enum.Enum):
    TRAIN, TEST = 1, 2


class Options:
    def __init__(self, **fields):
        vars(self).update(fields)


def caught(x, k):
    try:
        return x * [1, 2, 3][k]
    except Exception:
        return x


@pytest.mark.parametrize(
    ("fn", "values"),
    [
        (lambda x, flag: x * 1 if flag is False else x * 2, [False, True]),
        (lambda x, mode: x * 2 if mode is Mode.TRAIN else x * 1, list(Mode)),
        (lambda x, act: act(x) if callable(act) else x * 1, [np.tanh, 0, np.sum]),
        (lambda x, k: x * {"layer2": 3.0}.get(f"layer{k}", 1.0), [2, 3]),
        (lambda x, axis: x.reshape(2, 2).sum(axis), [0, 1, np.int64(0), np.array(1)]),
        (lambda x, n: x + sum(range(n)), [2, 3]),
        (lambda x, t: x / t if t > 0 else x * 1, [0.0, 0.5]),
        (lambda x, k: x * (2 if type(k) is int else 3), [1, 1.0]),
        (lambda x, c: x * getattr(c, "scale", 1), [Options(), Options(scale=2)]),
        (lambda x, dtype: x.astype(dtype), [np.float32, np.dtype(int)]),
        (caught, [1, 2, 7]),
    ],
)
def test_python_sees_arguments_as_in_the_plain_call(sim, fn, values):
    pipe = ol.Pipeline(sim, fn, microbatches=2)
    for value in values * 2:
        assert_same(pipe(V, value), fn(V, value))


def test_a_number_that_only_numpy_uses_is_traced_once(cluster):
    traces = []

    def fn(x, scale, n):
        traces.append(1)
        return x * scale + sum(range(n))

    with ol.Pipeline(cluster, fn) as pipe:
        pipe(V, 0.5, 3)
        count = len(traces)
        assert_same([pipe(V, scale, 3) for scale in (1.0, 2.0)], [V + 3, 2 * V + 3])
    assert len(traces) == count


def accumulates(x, state):
    state["total"] += x
    state["last"] = x.sum()
    state["seen"].append(state.pop("label", None))
    return state["total"] * 2


def test_writes_to_arguments_reach_the_caller(cluster):
    ours, theirs = ({"total": np.zeros(4), "seen": [], "label": "a"} for _ in range(2))
    total = ours["total"]
    with ol.Pipeline(cluster, accumulates, microbatches=2) as pipe:
        for _ in range(2):
            assert_same(pipe(V, ours), accumulates(V, theirs))
            assert_same(ours, theirs)
    assert ours["total"] is total


def test_a_write_that_could_not_reach_the_caller_is_refused(sim):
    def halves(x, y):
        x /= 2
        return np.mean(x * y)

    x, pipe = V.copy(), ol.Pipeline(sim, halves)
    for call in (
        lambda: pipe.submit(x, V),
        lambda: list(pipe.map([(x, V)])),
        lambda: pipe(x, x[::-1]),
        lambda: ol.Pipeline(sim, lambda given: halves(given, x))(x),
        lambda: pipe(np.broadcast_to(1.0, 4), V),
        lambda: ol.Trainer(sim, lambda w, x: halves(x, w), V, ol.optim.SGD(1.0)).step(x),
    ):
        with pytest.raises(ol.TraceError, match=r"(?s)writes to argument 1.*x = x \+ 1.*x /= 2"):
            call()
    assert_same(x, V)


def test_what_the_caller_ignores_is_ignored_on_the_devices(cluster):
    with ol.Pipeline(cluster, ol.op(lambda _: np.geterr()["divide"])) as pipe:
        for how in ("warn", "ignore", "warn"):
            with np.errstate(divide=how):
                assert pipe(np.ones(1)) == how


def test_the_callers_errstate_holds_on_the_devices(cluster):
    with ol.Pipeline(cluster, lambda x: 1 / x) as pipe, np.errstate(divide="ignore"):
        assert pipe(np.ones(1)) == 1
        with np.errstate(all="raise"), pytest.raises(FloatingPointError) as caught:
            pipe(np.zeros(1))
        assert isinstance(caught.value, ol.OpError)
