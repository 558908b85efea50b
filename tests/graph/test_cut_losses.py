"""A loss over a cut batch has the plain call's value and gradient, or is refused."""

import math
from pathlib import Path

import numpy as np
import pytest

import oarlock as ol
from tests.graph.batches import (
    CUTS,
    W,
    attention,
    batch,
    convolution,
    heads_folded_into_rows,
    layer_norm,
    one_hot_by_assignment,
    softmax,
    time_major_rnn,
)
from tests.graph.tables import (
    arguments,
    assert_blames,
    assert_same,
    differences,
    each,
    run,
    trainer_of,
)


def cross_entropy(w, x, y):
    return -np.log(softmax(x @ w)[np.arange(len(y)), y]).mean()


def token_cross_entropy(w, s, t):
    logits = (s @ w).reshape(-1, 3)
    shifted = logits - logits.max(1, keepdims=True)
    picked = shifted[np.arange(t.size), t.reshape(-1)]
    return np.mean(np.log(np.exp(shifted).sum(1)) - picked)


def loss_at_each_step(w, s):
    h, loss = np.zeros((len(s), 3)), 0.0
    for step in range(s.shape[1]):
        h = np.tanh(h @ w + s[:, step])
        loss += np.mean(h**2)
    return loss / s.shape[1]


MEANS = [
    cross_entropy,
    token_cross_entropy,
    loss_at_each_step,
    lambda w, s: np.mean(attention(layer_norm(s @ w)) ** 2),
    lambda w, s: np.mean(time_major_rnn(s @ w)),
    lambda w, s: np.mean(heads_folded_into_rows(s @ w) ** 2),
    lambda w, s: np.mean((s.swapaxes(0, 1).reshape(-1, 3) @ w) ** 2),
    lambda w, t: np.mean(w[t] ** 2),
    lambda w, s: np.mean(convolution(convolution(s, w), w) ** 2),
    lambda w, x: np.mean(abs(np.fft.rfft(x @ w))) + np.mean(np.linalg.solve(w, x.T) ** 2),
    lambda w, x: np.sum((x @ w) ** 2) / len(x),
    lambda w, x: 0.5 / x.shape[0] * np.sum((x @ w) ** 2),
    lambda w, x: np.sum((x @ w) ** 2 / x.size),
    lambda w, x: np.mean((x @ w) ** 2) + 0.1 * np.sum(w * w),
    lambda w, x: np.mean((x @ w) ** 2 + np.linalg.norm(w)),
    lambda w, x: np.mean(x @ w) * np.exp(w[0, 0]) + w[0, 0],
    lambda w, x: np.trace(w.T @ (x.T @ x) @ w) / len(x),
    lambda w, x: np.sum(w * w),
    lambda w, x, y: -np.take_along_axis(np.log(softmax(x @ w)), y[:, None], 1).mean(),
    lambda w, x, y: -np.sum(one_hot_by_assignment(y) * np.log(softmax(x @ w))) / len(y),
    lambda w, x, m: np.sum((x @ w)[m] ** 2) / m.shape[0],
    lambda w, x, m: ol.Mean(np.sum((x @ w)[m] ** 2), m.sum()),
    lambda w, x, m: ol.Mean(np.sum((x @ w)[m] ** 2), x[m].size),
    lambda w, x, v: ol.Mean((x @ w[0]) ** 2 @ abs(v), abs(v).sum()),
    lambda w, x: ol.Mean(np.sum((x @ w) ** 2), len(x)),
    lambda w, x: ol.Mean(np.sum((x @ w) ** 2), x.size),
]
SUMS = [
    lambda w, x: np.sum((x @ w) ** 2),
    lambda w, x: np.sum((x @ w) ** 2) / 2 - np.sum(x @ w[0]),
    lambda w, x: np.mean((x @ w) ** 2) * len(x),
    lambda w, x: np.sum((x @ w) ** 2) + x.shape[0] * np.sum(w * w),
    lambda w, x: np.sum((x @ w) ** 2, 0).mean(),
    lambda w, x, m: np.sum((x @ w)[m] ** 2),
]
NEITHER = [
    lambda w, x: np.sum((x @ w) ** 2) + np.sum(w * w),
    lambda w, x: np.mean((x @ w) ** 2) + np.sum(w * w) / len(x),
    lambda w, x: (np.sum((x @ w) ** 2) + np.sum(w * w)) / x.shape[0],
    lambda w, x: np.sqrt(np.mean((x @ w) ** 2)),
    lambda w, x: np.var(x @ w),
    lambda w, x: np.max(x @ w),
    lambda w, x: np.sum((x @ w) ** 2) / math.sqrt(len(x)),
    lambda w, x: np.mean((x @ w - (x @ w).mean(0)) ** 2),
    lambda w, x: np.mean((x @ w)[1:] * x[:-1]),
    lambda w, x: np.mean((x @ w)[1:] * x[:-1]) + np.sum(x @ w) / len(x),
    lambda w, x: np.sum(x[0] @ w) / len(x),
    lambda w, x: np.mean(np.log(softmax(x @ w @ x.T))),
    lambda w, x: np.mean(x @ w) * np.mean(x @ w),
    lambda w, x, m: np.mean((x @ w)[m] ** 2),
    lambda w, x, m: np.sum((x @ w[0]) * m) / m.sum(),
    lambda w, x, m: ol.Mean(np.mean((x @ w) ** 2), m.sum()),
    lambda w, x, m: ol.Mean(np.sum((x @ w) ** 2), m.sum() + 1e-3),
    lambda w, x, m: ol.Mean(np.sum((x @ w) ** 2), np.maximum(m.sum(), 1)),
    lambda w, x: ol.Mean(np.sum((x @ w) ** 2), 4),
]


def check_gradient(cluster, fn, rows, **options):
    args = arguments(fn, batch(rows) | {"w": W})[1:]
    loss, gradient = trainer_of(cluster, fn, W, **options).gradients(*args)
    assert loss == pytest.approx(float(fn(W, *args)))
    np.testing.assert_allclose(gradient, differences(lambda w: fn(w, *args), W), 1e-5, 1e-6)


@each(MEANS + SUMS)
def test_a_loss_and_its_gradient_do_not_depend_on_the_cut(sim, fn):
    reduction = "sum" if fn in SUMS else "mean"
    for rows, microbatches in CUTS:
        check_gradient(sim, fn, rows, microbatches=microbatches, reduction=reduction)


@each(MEANS + SUMS + NEITHER)
def test_any_other_loss_is_exact_or_refused(sim, fn):
    for reduction in ["mean"] * (fn not in MEANS) + ["sum"] * (fn not in SUMS):
        try:
            check_gradient(sim, fn, 7, microbatches=3, reduction=reduction)
        except ol.TraceError as error:
            assert str(Path(__file__).parent) in str(error)


@each(NEITHER)
def test_an_uncut_loss_may_be_anything(sim, fn):
    check_gradient(sim, fn, 5)


@pytest.mark.parametrize(
    ("fn", "given", "fix"), [(SUMS[0], "mean", "sum"), (MEANS[0], "sum", "mean")]
)
def test_the_wrong_reduction_names_the_right_one(sim, fn, given, fix):
    with pytest.raises(ol.TraceError, match=f'Pass reduction="{fix}"') as caught:
        check_gradient(sim, fn, 6, microbatches=2, reduction=given)
    assert_blames(caught.value, fn)


def test_a_mean_over_selected_rows_points_to_mean(sim):
    with pytest.raises(ol.TraceError, match=r"ol\.Mean"):
        check_gradient(sim, lambda w, x, m: (x @ w)[m].mean(), 6, microbatches=2)


def test_a_per_microbatch_loss_is_weighted_by_rows(sim):
    def loss(w, x):
        with ol.per_microbatch():
            return np.var(x @ w)

    def weighted(w):
        return sum(loss(w, piece) * len(piece) / 7 for piece in np.array_split(x, 3))

    x = batch(7)["x"]
    value, gradient = trainer_of(sim, loss, W, microbatches=3).gradients(x)
    assert value == pytest.approx(weighted(W))
    np.testing.assert_allclose(gradient, differences(weighted, W), 1e-5)


def test_a_cut_batch_is_exact_across_stages(cluster):
    def model(s, t):
        with ol.stage(0):
            h = attention(s)[..., :3]
        with ol.stage(1):
            return h, h.max(0), token_cross_entropy(W, h, t)

    args = arguments(model, batch(7))
    assert_same(run(cluster, model, *args, microbatches=3), model(*args))
    check_gradient(cluster, cross_entropy, 7, microbatches=3)
