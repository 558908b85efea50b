"""Code that mixes rows gives the plain call's answer, however the batch is split."""

import math

import numpy as np
import pytest

import oarlock as ol
from tests.graph.batches import (
    SPLITS,
    TABLE,
    W,
    batch,
    softmax,
    softmax_gradient,
)
from tests.graph.tables import (
    arguments,
    assert_same,
    each,
    plain,
    run,
)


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


def positions_and_the_count(x):
    positions = ol.row_offset() + ol.arange(x.shape[0])
    return x / math.sqrt(len(x)) + positions[:, None]


def positions_with_and_without_the_offset(x):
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


def scattered(v):
    table = ol.zeros(8)
    table[np.argsort(v)] = v
    return table


MIXING = [
    lambda x: x.sum(initial=1),
    lambda x: (x * 3).sum(dtype=int) / len(x),
    lambda x: np.maximum(x.max(), np.ones(len(x))),
    lambda x: np.linalg.solve(x.T @ x + np.eye(3), W),
    lambda x: x + np.fft.fft(np.ones(len(x)), norm="forward").real[:, None],
    lambda x: x + np.fft.fft(np.asarray(np.ones(len(x)), like=x)).real[:, None],
    lambda x: x + np.convolve(np.asarray(np.ones(len(x)), like=x), [1, 1], "same")[:, None],
    lambda y: np.bincount(y, minlength=3),
    first_row_zeroed,
    added_to_a_start,
    sum_written_into_ones,
    softmax_gradient,
    positions_and_the_count,
    positions_with_and_without_the_offset,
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
    lambda x: sum(x),
    lambda x: (h := np.stack([row * 1 for row in x])) - h.mean(),
    lambda x: (np.exp(x.mean()), np.nanmax(x), abs(x).max() / 127, np.round(x.mean(), 2)),
    lambda x: ~np.isnan(x).any(),
    lambda x: (e := np.exp(x - x.max())) / e.sum(1, keepdims=True),
    lambda x: 0.7 * x + 0.3 * x[::-1],
    lambda x: (x.sum(), f"{len(x)} rows"),
    lambda v: (v.prod(), np.median(v), np.sort(v)[-3:], np.diff(v)),
    lambda v: np.histogram(v, np.linspace(-3, 3, 4))[0],
    lambda v, m: np.sum((v > -0.5) * m) / np.sum(v > -0.5),
    lambda x, v: np.linalg.solve(x.T @ x + np.eye(3), x.T @ v),
    lambda x, v: 1 - np.sum((x[:, 0] - v) ** 2) / np.sum((v - v.mean()) ** 2),
    lambda s: s.reshape(-1, 8 - len(s) % 2 * 4).sum(),
    scattered,
]


@each(MIXING)
def test_code_that_mixes_rows_gives_the_plain_answer(sim, fn):
    for (rows, microbatches), replicas in zip(SPLITS, (1, 2, 1), strict=True):
        args = arguments(fn, batch(rows))
        got = run(sim, fn, *args, microbatches=microbatches, replicas=replicas)
        assert_same(got, plain(fn, *args))


def test_a_list_beside_the_batch_goes_with_all_its_rows(sim):
    def weighted(x, weights):
        return np.stack([row * weight for row, weight in zip(x, weights, strict=True)])

    assert run(sim, weighted, np.ones(4), [1.0, 2, 3, 4], microbatches=2).tolist() == [1, 2, 3, 4]


@pytest.mark.parametrize("replicas", [1, 2])
def test_joins_between_stages(cluster, replicas):
    def fn(x):
        with ol.stage(0):
            h = x @ W
            h = h - h.mean(0)
        with ol.stage(1):
            return softmax(h @ h.T) @ x, np.sort(h, 0)[-2:], h.argmax()

    with ol.Pipeline(cluster, fn, microbatches=3, replicas=replicas) as pipe:
        batches = [batch(rows)["x"] for rows in (7, 2, 12)]
        assert_same(list(pipe.map(batches)), [fn(x) for x in batches])


def test_explain_names_each_join_with_its_line(sim):
    def fn(x):
        h = x - x.mean(0)
        return h.reshape(-1, 2, 3).sum(1)

    pipe, first = ol.Pipeline(sim, fn, microbatches=2), fn.__code__.co_firstlineno
    pipe(batch(6)["x"])
    totals, rows = (line for line in pipe.explain().splitlines() if line.startswith("join:"))
    assert "totals are combined" in totals and f"{__file__}:{first + 1}" in totals
    assert "rows are gathered" in rows and f"{__file__}:{first + 2}" in rows


def test_a_batch_that_is_not_split_has_no_joins(sim):
    pipe = ol.Pipeline(sim, lambda x: np.sort(x - x.mean(0), 0))
    pipe(batch(6)["x"])
    assert "join:" not in pipe.explain()
