"""A loss over a split batch has the plain call's value and gradient."""

import math

import numpy as np
import pytest

import oarlock as ol
from tests.graph.batches import (
    SPLITS,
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
    gathers,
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


def batch_norm(w, x):
    h = x @ w
    return np.mean(np.tanh((h - h.mean(0)) / np.sqrt(h.var(0) + 1e-5) + 1))


def contrastive(w, x, s):
    scores = x @ w @ s[:, 0].T
    return np.mean(np.log(np.exp(scores).sum(1)) - np.diag(scores))


def masked_mean_beside_a_step_counter(w, x, m):
    ol.copy_cross_scope("steps", ol.carry("steps", 0) + 1, to_main_scope=True)
    return np.sum((x @ w[0]) ** 2 * m) / np.sum(m)


# Only totals pass between the micro-batches.
OF_TOTALS = [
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
    lambda w, x: np.sum((x @ w) ** 2),
    lambda w, x: np.sum((x @ w) ** 2) / 2 - np.sum(x @ w[0]),
    lambda w, x: np.mean((x @ w) ** 2) * len(x),
    lambda w, x: np.sum((x @ w) ** 2) + x.shape[0] * np.sum(w * w),
    lambda w, x: np.sum((x @ w) ** 2, 0).mean(),
    lambda w, x, m: np.sum((x @ w)[m] ** 2),
    lambda w, x: np.sum((x @ w) ** 2) + np.sum(w * w),
    lambda w, x: np.mean((x @ w) ** 2) + np.sum(w * w) / len(x),
    lambda w, x: (np.sum((x @ w) ** 2) + np.sum(w * w)) / x.shape[0],
    lambda w, x: np.sqrt(np.mean((x @ w) ** 2)),
    lambda w, x: np.var(x @ w),
    lambda w, x: np.sum((x @ w) ** 2) / math.sqrt(len(x)),
    lambda w, x: np.mean((x @ w - (x @ w).mean(0)) ** 2),
    lambda w, x: np.mean(x @ w) * np.mean(x @ w),
    lambda w, x, m: np.mean((x @ w)[m] ** 2),
    lambda w, x, m: np.sum((x @ w[0]) * m) / m.sum(),
    lambda w, x, m: ol.Mean(np.mean((x @ w) ** 2), m.sum()),
    lambda w, x, m: ol.Mean(np.sum((x @ w) ** 2), m.sum() + 1e-3),
    lambda w, x, m: ol.Mean(np.sum((x @ w) ** 2), np.maximum(m.sum(), 1)),
    lambda w, x: ol.Mean(np.sum((x @ w) ** 2), 4),
    lambda w, x, m: np.sum((x @ w)[:, 0] * m) / np.sum(m) + np.mean((x @ w) ** 2),
    lambda w, x: np.sum(np.exp(x @ w).mean(0) * (x > 0).mean(0)),
    lambda w, x: np.sqrt(np.mean((x @ w) ** 2)) + np.mean(x @ w),
    lambda w, x: np.log(np.sum(np.exp(x @ w))) + np.sum(w * w),
    batch_norm,
]
OF_ROWS = [
    contrastive,
    lambda w, x: np.max(x @ w),
    lambda w, x: np.mean((x @ w)[1:] * x[:-1]),
    lambda w, x: np.mean((x @ w)[1:] * x[:-1]) + np.sum(x @ w) / len(x),
    lambda w, x: np.sum(x[0] @ w) / len(x),
    lambda w, x: np.mean(np.log(softmax(x @ w @ x.T))),
    lambda w, x: sum(np.sum((row @ w) ** 2) for row in x) / len(x),
    lambda w, x: np.mean(np.cumsum(x @ w, 0) ** 2),
    lambda w, x: np.sum(np.sort(x @ w, 0)[-2:]),
    lambda w, s: np.mean((s @ w).reshape(2, -1).T @ np.array([1.0, -1.0])) + 100 * w[0, 0],
]


def check_gradient(cluster, fn, rows, **options):
    """Returns the lines on which rows were gathered."""
    args = arguments(fn, batch(rows) | {"w": W})[1:]
    with trainer_of(cluster, fn, W, **options) as trainer:
        loss, gradient = trainer.gradients(*args)
        assert loss == pytest.approx(float(fn(W, *args)))
        np.testing.assert_allclose(gradient, differences(lambda w: fn(w, *args), W), 1e-5, 1e-6)
        return gathers(trainer)


@each(OF_TOTALS)
def test_a_loss_of_totals_is_exact_and_gathers_no_rows(sim, fn):
    for (rows, microbatches), replicas in zip(SPLITS, (1, 2, 1), strict=True):
        assert not check_gradient(sim, fn, rows, microbatches=microbatches, replicas=replicas)


@each(OF_ROWS)
def test_a_loss_that_mixes_rows_is_exact(sim, fn):
    for (rows, microbatches), replicas in zip(SPLITS, (1, 2, 1), strict=True):
        lines = check_gradient(sim, fn, rows, microbatches=microbatches, replicas=replicas)
        assert_blames(lines, fn)


@each([cross_entropy, batch_norm, contrastive, lambda w, x: np.sum((x @ w) ** 2)])
def test_reduction_has_no_say_in_the_whole_batchs_loss(sim, fn):
    check_gradient(sim, fn, 7, microbatches=3, reduction="sum")


@pytest.mark.parametrize("rows", [4, 6])
def test_a_reshape_to_pairs_keeps_the_whole_gradient_and_one_penalty(sim, rows):
    def loss(w, x):
        return np.sum((x @ w).reshape(-1, 2) @ np.array([1.0, -3.0])) + 100 * w[0, 0]

    check_gradient(sim, loss, rows, microbatches=2)


def test_an_unrelated_carry_changes_no_loss(sim):
    assert not check_gradient(sim, masked_mean_beside_a_step_counter, 7, microbatches=3)


def test_a_split_batch_is_exact_across_stages(cluster):
    def model(s, t):
        with ol.stage(0):
            h = attention(s)[..., :3]
        with ol.stage(1):
            return h, h.max(0), token_cross_entropy(W, h, t)

    args = arguments(model, batch(7))
    assert_same(run(cluster, model, *args, microbatches=3), model(*args))
    check_gradient(cluster, cross_entropy, 7, microbatches=3)
