"""A NumPy function with no rule runs forward, on the whole batch."""

import numpy as np
import pytest

import oarlock as ol
from tests.graph.tables import assert_blames, assert_same, each, gathers, run, run_split, trainer_of

X = np.random.default_rng(0).normal(size=(6, 3))


def test_it_needs_no_gradient_unless_a_parameter_comes_before_it(sim):
    def loss(w, x):
        return np.mean(np.unwrap(x) * w * ol.stop_gradient(np.unwrap(w)))

    _, gradient = trainer_of(sim, loss, np.ones(3), microbatches=2).gradients(X)
    assert_same(gradient, np.unwrap(X).mean(0) / 3)


def test_it_is_a_join_even_if_it_keeps_the_rows_apart(sim):
    def fn(x):
        running = np.maximum.accumulate(x, 1)
        return running, running.mean(0), np.vander(x[:, 0], 2).T

    pipe = ol.Pipeline(sim, fn, microbatches=4)
    assert_same(pipe(X), fn(X))
    assert_blames(gathers(pipe), fn)


def test_in_a_rowwise_op_it_is_pipelined(sim):
    running = ol.op(lambda x: np.maximum.accumulate(x, 1), out=lambda x: x, rowwise=True)
    assert_same(run_split(sim, running, X, microbatches=4), running(X))


MIXING = [
    lambda x: np.maximum.accumulate(x),
    lambda x: np.unwrap(x * 9, axis=0),
    lambda x: np.unwrap(x[:, 0] * 300, period=360),
    lambda x: np.histogram(x, [-1, 0, 1])[0],
    lambda x: np.vander(x[:, 0]),
    lambda x: np.unwrap(x) - np.unwrap(x).mean(0),
    lambda x: x @ np.vander(np.asarray([1, 2, 3], like=x), len(x)),
]


@each(MIXING)
@pytest.mark.parametrize("microbatches", [2, 6])
def test_it_may_mix_rows(sim, fn, microbatches):
    assert_same(run(sim, fn, X, microbatches=microbatches), fn(X))


def test_a_size_that_the_data_decides_may_change(sim):
    def fn(x):
        common = np.intersect1d(x[:3], x[3:])
        return common * 2, common.shape[0], np.unwrap(x[x > 1]) + x[x > 1]

    pipe = ol.Pipeline(sim, fn)
    for x in ([1.0, 2, 3, 3, 2, 1], [1.0, 2, 3, 4, 5, 6], [0.0] * 6):
        assert_same(pipe(np.array(x)), fn(np.array(x)))


def test_a_shape_that_no_sample_showed_is_an_error(sim):
    def fn(x):
        return np.apply_along_axis(lambda row: row[row < 100], 1, x).mean()

    pipe = ol.Pipeline(sim, fn)
    assert_same(pipe(X), fn(X))
    with pytest.raises(ol.OpError, match=r"float64\[6, 2\], but float64\[6, 3\].*@ol.op") as caught:
        pipe(X + np.array([0, 0, 200]))
    assert_blames(caught.value, fn)


def test_sizes_alone_make_a_plain_call(sim):
    def fn(x):
        return x * np.linspace(0, x.shape[0], x.shape[1]) @ np.eye(x.shape[1], like=x)

    pipe = ol.Pipeline(sim, fn)
    for x in (X, X[:4, :2], X[:5, :1]):
        assert_same(pipe(x), fn(x))


def test_code_for_the_array_api_traces(sim):
    def fn(x):
        xp = x.__array_namespace__()
        y = xp.zeros(x.shape, dtype=x.dtype, device=x.device)
        y[:, 0] = xp.linalg.vector_norm(xp.asarray(x), axis=1)
        return xp.concat([y[xp.arange(x.shape[0])], xp.pow(x, 2) + xp.arange(1, 4)], axis=1)

    assert_same(run(sim, fn, X, microbatches=2), fn(X))
