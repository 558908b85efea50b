"""The one promise: a cut batch gives the plain call's answer, or a TraceError that says why not."""

import math

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import oarlock as ol
from tests.graph.tables import (
    arguments,
    assert_blames,
    assert_same,
    differences,
    each,
    plain,
    run,
    trainer_of,
)

RNG = np.random.default_rng(0)
W = RNG.normal(size=(3, 3))
TABLE = RNG.normal(size=(16, 3))
# Rows and micro-batches: pieces as long as the features are wide, uneven ones, and single rows.
CUTS = [(6, 2), (7, 3), (3, 5)]


def batch(n):
    rng = np.random.default_rng(n)
    return {
        "x": rng.normal(size=(n, 3)),
        "v": rng.normal(size=n),
        "s": rng.normal(size=(n, 4, 3)),  # sequences
        "y": rng.integers(0, 3, n),  # classes
        "t": rng.integers(0, 3, (n, 4)),  # tokens
        "m": np.arange(n) % 3 != 1,
    }


def softmax(z):
    e = np.exp(z - z.max(-1, keepdims=True))
    return e / e.sum(-1, keepdims=True)


def layer_norm(s):
    return (s - s.mean(-1, keepdims=True)) / np.sqrt(s.var(-1, keepdims=True) + 1e-5)


def attention(s):
    n, length, _ = s.shape
    q, k, v = (
        part.reshape(n, length, 3, -1).transpose(0, 2, 1, 3)
        for part in np.split(s @ np.tile(W, (1, 6)), 3, axis=-1)
    )
    scores = q @ k.swapaxes(-1, -2) / math.sqrt(q.shape[-1])
    scores = np.where(np.tri(length, dtype=bool), scores, -1e9)
    return (softmax(scores) @ v).transpose(0, 2, 1, 3).reshape(n, length, -1)


def heads_folded_into_rows(s):
    n, length, heads = s.shape
    q = s.transpose(0, 2, 1).reshape(n * heads, length, 1)
    return (softmax(q @ q.mT) @ q).reshape(n, heads, length)


def rnn(s):
    h, states = np.zeros((len(s), 3)), []
    for step in range(s.shape[1]):
        h = np.tanh(h @ W + s[:, step])
        states.append(h)
    return np.stack(states, 1)


def time_major_rnn(s):
    h, states = ol.zeros((s.shape[0], 3)), []
    for step in s.transpose(1, 0, 2):
        h = np.tanh(h @ W + step)
        states.append(h)
    return np.stack(states)


def one_hot_by_assignment(y):
    hot = ol.zeros((y.shape[0], 3))
    hot[np.arange(len(y)), y] = 1
    return hot


def softmax_gradient(x, y):
    p = softmax(x)
    p[ol.arange(y.shape[0]), y] -= 1
    return p / y.shape[0]


def masked_assignment(x, m):
    x = x * 2
    x[m] = 0
    x[x < 0] *= 0.1
    return x


def histogram(y):
    counts = ol.zeros(3)
    np.add.at(counts, y, 1)
    return counts


def sums_by_class(x, y):
    sums = ol.zeros((3, 3))
    np.add.at(sums, y, x)
    return sums


def largest_by_class(x, y):
    largest = ol.zeros((3, 3)) - 9
    np.maximum.at(largest, y, x)
    return largest


def convolution(s, w):
    windows = sliding_window_view(np.pad(s, ((0, 0), (1, 1), (1, 1)), "reflect"), (3, 3), (1, 2))
    return np.einsum("nhwij,ij->nhw", windows[:, ::2], w)


ROW_WISE = [
    largest_by_class,
    lambda s: convolution(s, W),
    lambda s: (np.linalg.solve(W, s.mT), np.linalg.slogdet(s.mT @ s), np.linalg.svdvals(s)),
    lambda x: (np.linalg.solve(W, x.T), np.fft.irfft(np.fft.rfft(x)), np.logaddexp.reduce(x, 1)),
    lambda x: (np.median(x, 1), np.quantile(x, [0.1, 0.9], 1), np.nanstd(x, 1), np.partition(x, 1)),
    lambda x, y: (np.isin(y, [0, 2]), np.interp(x, np.sort(W[0]), W[1]), np.cross(x, W[0])),
    lambda x, m: (x[m].max(initial=1), x.sum(0, where=m[:, None]), np.nansum(x)),
    layer_norm,
    attention,
    heads_folded_into_rows,
    rnn,
    time_major_rnn,
    one_hot_by_assignment,
    masked_assignment,
    histogram,
    sums_by_class,
    lambda x: np.maximum(x @ W + W[0], 0) @ W,
    lambda x: (W @ x.T).T,
    lambda x: W @ x.T,
    lambda x: x / np.linalg.norm(x, axis=1, keepdims=True),
    lambda x: (np.sort(x), np.argsort(x), x.argmax(1), np.cumsum(x, 1), x[:, ::-1]),
    lambda x: np.concatenate([x, np.ones((len(x), 1))], 1),
    lambda x: np.hstack([np.zeros((x.shape[0], 2)), x]),
    lambda x: np.pad(x, ((0, 0), (1, 2))),
    lambda x: x + np.full(x.shape, 2.0),
    lambda x: x + np.tile(W[0], (len(x), 1)),
    lambda x: x + np.broadcast_to(W[0], x.shape),
    lambda x: np.repeat(x, 2, axis=0),
    lambda x: np.stack([x, -x]),
    lambda x: np.stack([x, -x], 1).reshape(-1, 3),
    lambda x: x[: len(x)],
    lambda x: x[: x.shape[0]],
    lambda x: x if x.shape[0] > 0 else None,
    lambda x, y: x if x.shape[0] == y.shape[0] and len(x) == len(y) else None,
    lambda x: x[np.arange(len(x))],
    lambda x: x[:, :1].squeeze(),
    lambda x: x.ravel(),
    lambda x: x.T.ravel().reshape(3, -1),
    lambda x: np.einsum("ni,nj->nij", x, x),
    lambda x: np.einsum("ni,ij,nj->n", x, W, x),
    lambda x: np.ones(len(x)),
    lambda x: np.zeros_like(x),
    lambda x: ol.arange(x.shape[0]) + ol.row_offset(),
    lambda x: np.arange(len(x)) + ol.row_offset(),
    lambda x: x * (ol.row_offset() + ol.arange(x.shape[0]))[:, None],
    lambda x: (x, W, 3, x.shape[1]),
    lambda v: np.outer(v, W[0]),
    lambda v: np.searchsorted(np.sort(W[0]), v),
    lambda s: s.reshape(len(s), -1),
    lambda s: s.reshape(s.shape[0], -1),
    lambda s: s.reshape(-1, 12),
    lambda s: (s.reshape(-1, 3) @ W).reshape(s.shape),
    lambda s: (s.reshape(len(s) * 4, 3) @ W).reshape(len(s), 4, 3),
    lambda s: (s.swapaxes(0, 1).reshape(-1, 3) @ W).reshape(4, -1, 3),
    lambda s: np.tensordot(s, W, 1),
    lambda s: np.einsum("nti,ij->tnj", s, W),
    lambda s: np.einsum("nti,nui->ntu", s, s),
    lambda s: np.tril(s @ s.mT),
    lambda s: np.trace(s @ s.mT, axis1=1, axis2=2),
    lambda s: s + TABLE[: s.shape[1]],
    lambda s: np.concatenate([np.tile(W, (s.shape[0], 1, 1)), s], 1),
    lambda s: np.concatenate([np.repeat(np.asarray(W, like=s)[None], len(s), 0), s], 1),
    lambda s: np.concatenate([np.broadcast_to(W, (len(s), 3, 3)), s], 1),
    lambda s: s.reshape(np.prod(s.shape[:-1]), 3),
    lambda s, t: s[np.arange(len(s))[:, None], t],
    lambda s, y: s[np.arange(len(s)), y],
    lambda s, y: s * (ol.arange(s.shape[1]) <= y[:, None])[..., None],
    lambda s, t: s[np.arange(len(s))[:, None], np.arange(4), t],
    lambda s, t: np.take_along_axis(s, t[..., None], -1),
    lambda s, t: s.reshape(-1, 3)[np.arange(t.size), t.ravel()],
    lambda s, t: s.reshape(-1, 3)[ol.arange(t.size), t.ravel()],
    lambda s, t: s[t > 0],
    lambda x, y: x[np.arange(len(y)), y],
    lambda x, y: x[np.arange(y.shape[0]), y],
    lambda x, y: x[ol.arange(y.shape[0]), y],
    lambda x, y: x[range(len(y)), y],
    lambda x, y: x[ol.arange(y.shape[0]).astype(np.int32), y],
    lambda x, y: x.T[y, np.arange(len(y))],
    lambda x, y: x * (y[:, None] == np.arange(3)),
    lambda t: np.asarray(TABLE, like=t)[t],
    lambda x, m: x[m] @ W,
    lambda x, m: x[m].reshape(-1),
    lambda x, y, m: x[m][ol.arange(y[m].shape[0]), y[m]],
    lambda x: x[x > 0],
    lambda x, m: np.where(m[:, None], x, 0),
    # Reductions over the batch
    lambda x: (x.sum(), x.sum(0), x.sum(0, keepdims=True), x.mean(), x.mean(0)),
    lambda x: (x.max(), x.min(0), x.max(0).max(), (x > 1).any(0), (x > -1).all()),
    lambda x: x.sum() / len(x),
    lambda x: x.sum() / x.shape[0],
    lambda x: x.sum() / x.size,
    lambda x: x.sum() * x.shape[0] ** -1,
    lambda x: x.sum() / max(x.shape[0], 1),
    lambda x: x.sum() * (1.0 / len(x)),
    lambda x: x.sum() / float(x.size),
    lambda x: x.sum() / (2 * len(x)),
    lambda x: x.mean() * len(x),
    lambda x: (x / len(x)).sum(),
    lambda x: 2 * x.mean() - x[:, 0].mean() + 1,
    lambda x: x.mean(0) @ W,
    lambda x: x.T @ x,
    lambda x: x.T @ x / len(x),
    lambda x: np.ones(len(x)) @ x,
    lambda x: np.count_nonzero(x > 0),
    lambda x: np.stack([x.sum(), (x * x).sum()]),
    lambda x: x.shape[0],
    lambda x: x.size,
    lambda x: len(x),
    lambda x: np.ones_like(x).sum(),
    lambda v: v @ v,
    lambda s: np.einsum("nti,ntj->ij", s, s),
    lambda s: s.swapaxes(0, 1).reshape(-1, 3).mean(0),
    lambda x, y: np.mean(x.argmax(1) == y),
    lambda x, m: (x[m].sum(), x[m].shape[0], m.sum()),
    lambda x, m: x[m].sum() / len(x),
]


@each(ROW_WISE)
def test_row_wise_code_gives_the_plain_answer(sim, fn):
    for rows, microbatches in CUTS:
        args = arguments(fn, batch(rows))
        assert_same(run(sim, fn, *args, microbatches=microbatches), plain(fn, *args))


def first_row_zeroed(x):
    x = x.copy()
    x[0] = 0
    return x


def last_of_each_class(x, y):
    last = ol.zeros((3, 3))
    last[y] = x
    return last


def added_to_a_start(x, y):
    sums = ol.zeros((3, 3)) + 1
    np.add.at(sums, y, x)
    return sums


def sum_written_into_ones(x):
    result = ol.zeros(2) + 1
    result[0] = x.sum()
    return result


def running_total_by_loop(x):
    totals = [x[0]]
    for row in x[1:]:
        totals.append(totals[-1] + row)
    return np.stack(totals)


def offset_does_not_excuse_the_count(x):
    positions = ol.row_offset() + ol.arange(x.shape[0])
    return x / math.sqrt(len(x)) + positions[:, None]


def offset_does_not_excuse_other_positions(x):
    return x * ol.arange(x.shape[0])[:, None], ol.row_offset() + ol.arange(x.shape[0])


def statistic_made_outside_the_block(x):
    mean = x.mean(0)
    with ol.per_microbatch():
        h = np.tanh(x)
    return h - mean


def mixing_after_the_block(x):
    with ol.per_microbatch():
        h = np.tanh(x)
    return h - h.mean(0)


MIXING = [
    lambda x: x.sum(initial=1),
    lambda x: (x * 3).sum(dtype=int) / len(x),
    lambda x: np.maximum(x.max(), np.ones(len(x))),
    lambda x: np.linalg.solve(x.T @ x, W),
    lambda x: x + np.fft.fft(np.ones(len(x)), norm="forward").real[:, None],
    lambda x: x + np.fft.fft(np.asarray(np.ones(len(x)), like=x)).real[:, None],
    lambda x: x + np.convolve(np.asarray(np.ones(len(x)), like=x), [1, 1], "same")[:, None],
    lambda y: np.bincount(y, minlength=3),
    first_row_zeroed,
    added_to_a_start,
    sum_written_into_ones,
    softmax_gradient,
    offset_does_not_excuse_the_count,
    offset_does_not_excuse_other_positions,
    statistic_made_outside_the_block,
    mixing_after_the_block,
    lambda x: x - x.mean(0),
    lambda x: x / x.max(),
    lambda x: x.std(0),
    lambda x: np.sqrt((x * x).mean()),
    lambda x: np.linalg.norm(x),
    lambda x: np.ptp(x, 0),
    lambda x: x.prod(0),
    lambda x: x.argmax(0),
    lambda x: x.argmax(),
    lambda x: -x.max(),
    lambda x: x.max(0).sum(),
    lambda x: x.max(0).min(),
    lambda x: x.sum(0).max(),
    lambda x: x.sum() + 1,
    lambda x: x.sum() + x.mean(),
    lambda x: x.sum() * x.sum(),
    lambda x: 1 / x.mean(),
    lambda x: x.sum().astype(int),
    lambda x: x.mean(dtype=int),
    lambda x: (x > 0).sum(dtype=bool),
    lambda x: (x > 0).T @ (x > 0),
    lambda x: ((x > 0).T @ (x > 0)) * 1.0,
    lambda x: np.full_like(np.asarray(W, like=x), x.sum(), int),
    lambda x: x + np.cumsum(np.broadcast_to(np.asarray(W[0], like=x), (len(x), 3)), 0),
    lambda x: np.concatenate([x.sum(0), W[0]]),
    lambda x: np.where(W[0] > 0, x.sum(0), 1.0),
    lambda x: x[0],
    lambda x: x[-1],
    lambda x: x[1:],
    lambda x: x[:2],
    lambda x: x[:3],
    lambda x: x[:5],
    lambda x: x[::2],
    lambda x: x[::-1],
    lambda x: x[[0]],
    lambda x: x[: len(x) // 2],
    lambda x: x[len(x) - 1],
    lambda x: x[:3].reshape(len(x[:3]), -1),
    lambda x: x[np.arange(len(x))[::-1]],
    lambda x: x[ol.arange(x.shape[0])[::-1]],
    lambda x: x[np.zeros(len(x), int)],
    lambda x: x[np.arange(len(x)) % 2 == 0],
    lambda x: x[np.argsort(x[:, 0])],
    lambda x: np.cumsum(x, 0),
    lambda x: np.cumsum(x),
    lambda x: np.sort(x, 0),
    lambda x: np.diff(x, axis=0),
    lambda x: np.roll(x, 1, 0),
    lambda x: np.roll(x, 1),
    lambda x: np.tril(x),
    lambda x: np.diagonal(x),
    lambda x: np.pad(x, 1),
    lambda x: np.tile(x, (2, 1)),
    lambda x: np.concatenate([x, -x]),
    lambda x: np.concatenate([x, W]),
    lambda x: np.concatenate([x, np.ones((len(x), 3))]),
    lambda x: np.stack([x, -x]).reshape(-1, 3),
    lambda x: x.T.ravel(),
    lambda x: x.ravel("F"),
    lambda x: x.reshape(3, -1),
    lambda x: x.T.reshape(-1, 3),
    lambda x: x.T.reshape(x.shape),
    lambda x: x.T.ravel() + x.ravel(),
    lambda x: x.ravel() + x.T.ravel(),
    lambda x: x.ravel() @ x.T.ravel(),
    lambda x: x @ x.T,
    lambda x: softmax(x @ x.T) @ x,
    lambda x: x @ (x.T @ x),
    lambda x: np.nonzero(x > 0),
    lambda x: x / len(x),
    lambda x: x / x.shape[0],
    lambda x: x * x.size,
    lambda x: x + len(x),
    lambda x: x / np.sqrt(x.shape[0]),
    lambda x: x / math.sqrt(len(x)),
    lambda x: x * (len(x) % 3),
    lambda x: x * (len(x) // 7),
    lambda x: x * min(len(x), 5),
    lambda x: x * (x.shape[0] > 3),
    lambda x: x if x.shape[0] > 3 else -x,
    lambda x: x if len(x) > 3 else -x,
    lambda x: x if len(x) > 6 else -x,
    lambda x: x if x.shape[0] == 1 else -x,
    lambda x: x.sum() / (len(x) + 1),
    lambda x: x.sum() / max(x.shape[0], 5),
    lambda x: x.sum() / len(x) ** 2,
    lambda x: x.mean() / x.shape[0],
    lambda x: x[:, : len(x)],
    lambda x: x[:, : x.shape[0]].sum(1),
    lambda x: x[:, x.shape[0] % 3],
    lambda x: x[:, len(x) % 3],
    lambda x: np.roll(x, len(x), 1),
    lambda x: x + np.arange(len(x))[:, None],
    lambda x: x + ol.arange(x.shape[0])[:, None],
    lambda x: x + np.linspace(0, 1, len(x))[:, None],
    lambda x: x + np.full((len(x), 1), len(x)),
    lambda x: x + TABLE[: len(x)],
    lambda x: x + np.asarray(TABLE, like=x)[: x.shape[0]],
    lambda x: x + np.asarray(TABLE, like=x)[ol.arange(x.shape[0])],
    lambda x: x + np.cumsum(np.ones_like(x), 0),
    lambda x: x + np.cumsum(np.ones((len(x), 1)), 0),
    lambda x: x + np.random.default_rng(0).normal(size=x.shape),
    lambda x: x * np.ones_like(x).sum(),
    lambda x: np.eye(len(x)) @ x,
    lambda x: np.ones((len(x), len(x))) @ x,
    lambda x: np.arange(len(x)),
    lambda x: ol.arange(x.shape[0]),
    lambda x: ol.zeros((x.shape[0], x.shape[0])),
    lambda x: x + ol.row_offset() * 0 + x.shape[0] % 2,
    lambda x: len(x) - 1,
    lambda x: x.shape[0] ** 2,
    lambda x: np.stack([row * 2 for row in x]),
    lambda v: v[:, None] - v,
    lambda v: (v[:, None] - v).sum(1),
    lambda v: softmax(v),
    lambda v: np.outer(v, v).sum(),
    lambda s: s.swapaxes(0, 1).reshape(-1, 3),
    lambda s: s.swapaxes(0, 1).reshape(s.shape),
    lambda s: s.reshape(4, -1, 3),
    lambda s: s.reshape(-1, 3)[1:],
    lambda s: s.reshape(-1, 3)[::4],
    lambda s: s.swapaxes(0, 1).reshape(-1, 3)[:, 0].cumsum(),
    lambda s: s.reshape(-1, 3)[ol.arange(s.shape[0])],
    lambda s, t: (s.swapaxes(0, 1).reshape(-1, 3)[:, 0] * t.ravel()).sum(),
    lambda x, y: x[y * 0],
    lambda x, y: x.ravel()[np.arange(len(y)) * 3 + y],
    lambda x, y: x.ravel()[y],
    lambda x, y: x[y * 0, ol.arange(y.shape[0]) % 3],
    lambda x, m: x[m].mean(),
    lambda x, m: x[m].max(),
    lambda x, m: x[m].sum() / m.sum(),
    lambda x, m: x[m] / x[m].shape[0],
    lambda x, m: x[m][:1],
    lambda x, m: x[ol.arange(x[m].shape[0])],
    lambda x, m: np.concatenate([x[m], x[~m]]),
    lambda x, v: np.average(x, 0, v * v),
]


@each(MIXING)
def test_code_that_mixes_rows_is_exact_or_refused(sim, fn):
    for rows, microbatches in CUTS:
        args = arguments(fn, batch(rows))
        pipe = ol.Pipeline(sim, fn, microbatches=microbatches)
        try:
            got = pipe(*args)
        except ol.TraceError as error:
            assert __file__ in str(error)
            assert "microbatch" in str(error) or "micro-batch" in str(error)
        else:
            assert_same(got, plain(fn, *args))


UNTRACKED = [
    last_of_each_class,
    running_total_by_loop,
    lambda x: np.concatenate([x, -x]).reshape(-1, 2, 3),
    lambda x: x.T[x.T > 0],
    lambda x: x.T.ravel()[x.T.ravel() > 0],
    lambda x: x.reshape(3, len(x)),
    lambda x: x[: min(len(x), 4)],
    lambda x: np.repeat(x, len(x), 1),
    lambda s: s.T.reshape(len(s), -1),
    lambda s: s.reshape(-1, len(s)),
    lambda x, y: x[np.arange(len(x))[:, None], y],
    lambda s: s.swapaxes(0, 1).reshape(-1, 3)[0],
    lambda s: s.reshape(-1, 3)[np.arange(len(s))],
    lambda s, t: s.swapaxes(0, 1)[t.T > 0],
]


@each(UNTRACKED)
def test_a_lost_axis_is_refused_or_named_by_explain(sim, fn):
    pipe = ol.Pipeline(sim, fn, microbatches=2)
    try:
        pipe(*arguments(fn, batch(6)))
    except ol.TraceError as error:
        assert_blames(error, fn)
    else:
        assert_blames([line for line in pipe.explain().splitlines() if "unchecked" in line], fn)


def test_a_loop_that_folds_the_rows_is_refused_and_one_that_maps_them_is_joined(sim):
    x = batch(7)["x"]
    with pytest.raises(ol.TraceError, match="mixes rows"):
        run(sim, lambda x: sum(x), x, microbatches=3)
    assert_same(run(sim, lambda x: np.stack([row * 2 for row in x]), x, microbatches=3), x * 2)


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
            assert __file__ in str(error)


@each(NEITHER)
def test_an_uncut_loss_may_be_anything(sim, fn):
    check_gradient(sim, fn, 5)


def test_a_cut_batch_is_exact_across_stages(cluster):
    def model(s, t):
        with ol.stage(0):
            h = attention(s)[..., :3]
        with ol.stage(1):
            return h, h.max(0), token_cross_entropy(W, h, t)

    args = arguments(model, batch(7))
    assert_same(run(cluster, model, *args, microbatches=3), model(*args))
    check_gradient(cluster, cross_entropy, 7, microbatches=3)


def test_a_refusal_names_the_line_and_the_fix(cluster):
    def centred(x):
        h = x @ W
        h = h - h.mean(0)
        return np.tanh(h)

    line = centred.__code__.co_firstlineno + 2
    with pytest.raises(ol.TraceError, match=rf"(?s)(?=.*py:{line}\b)(?=.*per_microbatch)"):
        run(cluster, centred, batch(6)["x"], microbatches=2)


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


def test_per_microbatch_mixes_within_each_piece(cluster):
    def normalised(x):
        with ol.per_microbatch():
            h, spread = x - x.mean(0), x.std()
        return np.tanh(h), spread

    x = batch(7)["x"]
    rows, spreads = zip(*map(normalised, np.array_split(x, 3)), strict=True)
    assert_same(
        run(cluster, normalised, x, microbatches=3), (np.concatenate(rows), np.stack(spreads))
    )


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


def test_values_of_unequal_shapes_are_listed(sim):
    def gram(x):
        with ol.per_microbatch():
            return x @ x.T

    x = batch(7)["x"]
    assert_same(run(sim, gram, x, microbatches=3), [gram(p) for p in np.array_split(x, 3)])


def test_explain_names_the_line_where_the_axis_was_lost(sim):
    def paired(x):
        return x.reshape(-1, 2, 3).sum(1)

    pipe = ol.Pipeline(sim, paired, microbatches=2)
    pipe(batch(8)["x"])
    lost = [line for line in pipe.explain().splitlines() if "batch axis" in line]
    assert f"py:{paired.__code__.co_firstlineno + 1}" in lost[0]


@pytest.mark.parametrize("rows", [3, 6])
def test_a_closure_over_rows_is_refused(sim, rows):
    """With 3 rows, the array happens to fit each micro-batch, though not the batch."""
    target = batch(rows)["x"]
    with pytest.raises(ol.TraceError, match="argument"):
        run(sim, lambda x: x - target, batch(6)["x"], microbatches=2)


def test_whole_and_static_arguments_are_not_cut(cluster):
    def fn(x, table, scale, how):
        return (x @ table.T * scale if how else x), table.sum(0)

    x, table = batch(6)["x"], TABLE[:6]
    got = run(cluster, fn, x, ol.whole(table), 0.5, ol.static(True), microbatches=4)
    assert_same(got, fn(x, table, 0.5, True))


def test_rows_that_disagree_are_refused(sim):
    with pytest.raises(ol.TraceError, match=r"x has 6 rows, table has 16 rows.*ol\.whole"):
        run(sim, lambda x, table: x @ table.T, batch(6)["x"], TABLE, microbatches=2)


@pytest.mark.parametrize("cuts", [[1, 6], [0, 2, 2], [7]])
def test_pieces_of_ones_own_give_the_plain_answer(cluster, cuts):
    def fn(x, y):
        return x[np.arange(len(y)), y], x.mean(0), x.max()

    x, y = arguments(fn, batch(7))
    assert_same(run(cluster, fn, ol.Microbatches(np.split(x, cuts)), y), fn(x, y))


def test_a_mean_over_pieces_of_other_widths_weighs_their_elements(sim):
    pieces = [TABLE[:2], TABLE[2:7, :1]]
    everything = np.concatenate([piece.ravel() for piece in pieces])
    assert_same(run(sim, lambda x: x.mean(), ol.Microbatches(pieces)), everything.mean())


def test_an_empty_batch_runs_once(sim):
    x = np.zeros((0, 3))
    assert_same(run(sim, lambda x: (x @ W, x.sum(0)), x, microbatches=3), (x, np.zeros(3)))
