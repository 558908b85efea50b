"""A NumPy function with no rule runs forward, and never gives a wrong answer in silence."""

import numpy as np
import pytest

import oarlock as ol
from tests.graph.tables import assert_blames, assert_same, each, run, trainer_of

X = np.random.default_rng(0).normal(size=(6, 3))


def test_it_needs_no_gradient_unless_a_parameter_comes_before_it(sim):
    def loss(w, x):
        return np.mean(np.unwrap(x) * w * ol.stop_gradient(np.unwrap(w)))

    _, gradient = trainer_of(sim, loss, np.ones(3), microbatches=2).gradients(X)
    assert_same(gradient, np.unwrap(X).mean(0) / 3)


def test_rows_that_it_keeps_apart_are_followed_and_explain_says_on_what_grounds(sim):
    def fn(x):
        running = np.maximum.accumulate(x, 1)
        return running, running.mean(0), np.vander(x[:, 0], 2).T

    pipe = ol.Pipeline(sim, fn, microbatches=4)
    assert_same(pipe(X), fn(X))
    notes = [line for line in pipe.explain().splitlines() if line.startswith("unchecked")]
    assert "maximum.accumulate is taken to treat each row by itself" in notes[0]
    assert_blames(notes[0], fn)


MIXING = [
    lambda x: np.maximum.accumulate(x),
    lambda x: np.unwrap(x * 9, axis=0),
    lambda x: np.histogram(x, [-1, 0, 1])[0],
    lambda x: np.vander(x[:, 0]),
    lambda x: np.unwrap(x) - np.unwrap(x).mean(0),
    lambda x: x @ np.vander(np.asarray([1, 2, 3], like=x), len(x)),
]


@each(MIXING)
@pytest.mark.parametrize("microbatches", [2, 6])
def test_mixing_rows_is_refused(sim, fn, microbatches):
    with pytest.raises(ol.TraceError, match="per_microbatch") as caught:
        run(sim, fn, X, microbatches=microbatches)
    assert_blames(caught.value, fn)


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
