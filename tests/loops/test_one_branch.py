"""cond and switch on a scalar, against Python's `if`."""

from functools import partial

import numpy as np
import pytest

import oarlock as ol
from tests.graph.tables import assert_same, each, run, run_split
from tests.oracles import assert_as_plain, assert_gradients, ragged

rng = np.random.default_rng(0)
X, PARAMS = rng.uniform(1, 2, (5, 2)), {"w": rng.uniform(1, 2, (2, 2))}
CUTS = [(1, 1), (3, 2)]


def by_python(flag, true_fn, false_fn, *xs):
    return (true_fn if flag else false_fn)(*xs)


def clear_first(x):
    x[0] = 0
    return x


@each(
    [
        lambda cond, x: cond(x.sum() > 0, np.sin, np.cos, x),
        lambda cond, x: cond(x.sum() > 0, lambda: x, lambda: np.ones((5, 2))),
        lambda cond, x: cond(x[0, 0] > 0, np.sum, np.max, x),
        lambda cond, x: cond(x[0, 0] > 0, lambda: 1, lambda: 2) * x,
        lambda cond, x: cond(x.max() > 0, lambda a, n: a[:, :n], lambda a, n: a[:, n:], x, 1),
        lambda cond, x: cond(
            x.max() > 0, lambda: {"a": x, "b": None}, lambda: {"a": -x, "b": None}
        ),
        lambda cond, x: cond(x.max() > 0, clear_first, lambda x: x, x + 1),
        lambda cond, x: cond(x.max() > 0, partial(cond, x[0, 0] > 1.5, np.sin, np.cos), np.exp, x),
        lambda cond, x: cond(
            x.max() > 0, lambda: x[x.astype(int)], lambda: x[x.astype(int) * -4 - 4]
        ),
        lambda cond, x: cond(x.shape[1] > 1, np.sin, lambda x: x[9], x),
    ]
)
def test_it_gives_what_pythons_if_gives(sim, fn):
    for x in (X, -X):
        assert_as_plain(sim, partial(fn, ol.cond), x, want=fn(by_python, x), cuts=CUTS)


def test_a_write_stays_within_its_branch(sim):
    def fn(x, flag):
        return ol.cond(flag, clear_first, np.sin, x), ol.cond(True, clear_first, np.sin, x), x + 0

    assert_as_plain(sim, fn, X, True, cuts=[(1, 1)], want=(*[clear_first(X.copy())] * 2, X.copy()))


def test_a_python_number_takes_the_other_branchs_dtype(sim):
    def fn(x):
        return ol.cond(x.sum() > 0, lambda: 0.0, x.sum)

    assert_same(run(sim, fn, X.astype("f4")), np.float32(0))


def staged(p, x, number):
    def branch(stage, function):
        def run(h):
            with ol.stage(stage):
                return function(h @ p["w"])

        return run

    return np.mean(ol.switch(number, [branch(0, np.sin), branch(1, np.log), lambda h: h], x))


def test_branches_on_their_own_stages_stay_split(cluster):
    for number in range(3):
        assert_gradients(cluster, staged, PARAMS, X, number, cuts=[(2, 2)])
    run_split(cluster, staged, X, 1, params=PARAMS, microbatches=2)


@each(
    [
        lambda p, x: np.mean(ol.cond(x.sum() > 0, np.sqrt, np.square, x @ p["w"])),
        lambda p, x: ol.cond(x.sum() > 0, lambda: np.log(x @ p["w"]).sum(), lambda: 0.0),
        lambda p, x: np.sum(ol.cond(x.sum() > 0, lambda: p["w"], lambda: p["w"] ** 2) * x[0]),
        lambda p, x: np.mean(ol.cond(x.sum() > 0, lambda h: h, np.sin, x @ p["w"])),
        lambda p, x: np.mean(ol.cond(x.sum() > 0, lambda h: h + 1, lambda h: h + x, x @ p["w"])),
    ]
)
def test_the_other_branch_adds_nothing_to_the_gradient(sim, fn):
    with np.errstate(all="raise"):
        for x in (X, -X):
            assert_gradients(sim, fn, PARAMS, x, cuts=CUTS)


def test_ragged_values_go_whole(sim):
    def fn(x, flag):
        return ol.cond(flag, np.sin, np.cos, x)

    assert_as_plain(sim, fn, ragged(rng, [2, 0, 1], 2), False, cuts=CUTS)


@pytest.mark.parametrize(
    ("fn", "message"),
    [
        (lambda i, x: ol.cond(i, np.sin, lambda x: x[1:], x), r"\(4, 2\).*\(5, 2\)"),
        (lambda i, x: ol.cond(i, np.ravel, lambda x: x[x > 0], x), "whatever the data"),
        (lambda i, x: ol.cond(i, np.sin, lambda x: x.astype("f4"), x), "float32.* float64"),
        (lambda i, x: ol.cond(i, np.sin, lambda x: (x, x), x), "structure"),
        (lambda i, x: ol.cond(i, lambda: "a", lambda: "b"), "must be an array"),
        (lambda i, x: ol.cond(i, lambda: clear_first(x), lambda: x), "in a branch"),
        (lambda i, x: ol.switch(i + 1, [np.sin, np.cos], x), "index 2 names none"),
    ],
)
def test_bad_branches(sim, fn, message):
    with pytest.raises(ol.OarlockError, match=message):
        run(sim, fn, 1, X)
