"""Code that treats each row by itself gives the plain call's answer, and no rows are gathered."""

import numpy as np
import pytest

import oarlock as ol
from tests.graph.batches import (
    SPLITS,
    TABLE,
    W,
    attention,
    batch,
    convolution,
    heads_folded_into_rows,
    layer_norm,
    one_hot_by_assignment,
    rnn,
    time_major_rnn,
)
from tests.graph.tables import (
    arguments,
    assert_same,
    each,
    plain,
    run,
    run_split,
)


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


ROW_WISE = [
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
    for rows, microbatches in SPLITS:
        args = arguments(fn, batch(rows))
        assert_same(run_split(sim, fn, *args, microbatches=microbatches), plain(fn, *args))


@each([histogram, sums_by_class, largest_by_class])
def test_rows_may_be_added_into_a_table(sim, fn):
    for rows, microbatches in SPLITS:
        args = arguments(fn, batch(rows))
        assert_same(run(sim, fn, *args, microbatches=microbatches), fn(*args))


def test_a_closure_over_rows_must_fit_the_whole_batch(sim):
    x, target = batch(6)["x"], TABLE[:6]
    assert_same(run_split(sim, lambda x: x - target, x, microbatches=2), x - target)
    with pytest.raises(ValueError, match="broadcast"):  # though it fits each micro-batch
        run(sim, lambda x: x - target[:3], x, microbatches=2)


def test_whole_and_static_arguments_are_not_split(cluster):
    def fn(x, table, scale, how):
        return (x @ table.T * scale if how else x), table.sum(0)

    x, table = batch(6)["x"], TABLE[:6]
    got = run(cluster, fn, x, ol.whole(table), 0.5, ol.static(True), microbatches=4)
    assert_same(got, fn(x, table, 0.5, True))


@each(
    [
        lambda x, y, table: x @ table.T + y[:, None],
        lambda table, x, y: table[y] * x,
        lambda x, row: x + row,
        lambda y, weights: weights[y],
    ]
)
def test_an_argument_with_other_rows_than_the_batch_stays_whole(sim, fn):
    args = arguments(fn, batch(6) | {"table": TABLE, "row": W[:1], "weights": W[0]})
    assert_same(run_split(sim, fn, *args, microbatches=2), fn(*args))


@pytest.mark.parametrize("starts", [[1, 6], [0, 2, 2], [7]])
def test_pieces_of_ones_own_give_the_plain_answer(cluster, starts):
    def fn(x, y):
        return x[np.arange(len(y)), y], x.mean(0), x.max()

    x, y = arguments(fn, batch(7))
    assert_same(run(cluster, fn, ol.Microbatches(np.split(x, starts)), y), fn(x, y))


def test_an_empty_batch_runs_once(sim):
    x = np.zeros((0, 3))
    assert_same(run(sim, lambda x: (x @ W, x.sum(0)), x, microbatches=3), (x, np.zeros(3)))
