"""sequence_pool, against NumPy's reductions of each sequence."""

import itertools

import numpy as np
import pytest

import oarlock as ol
from tests.graph.tables import run, trainer_of
from tests.oracles import assert_as_plain, assert_gradients, assert_same_tree, ragged

rng = np.random.default_rng(0)
REDUCTIONS = {
    "sum": lambda rows: rows.sum(0),
    "mean": lambda rows: rows.mean(0),
    "max": lambda rows: rows.max(0),
    "first": lambda rows: rows[0],
    "last": lambda rows: rows[-1],
}
LENGTHS = [[0, 2, 0, 7, 1, 0], [1, 1], [[2, 0], [], [1, 3]], [[[1], []], [], [[2, 0]]], [0, 0], []]


def by_loop(x, how):
    zeros = REDUCTIONS[how](np.zeros((1, *x.shape[1:]), x.dtype))
    sequences = [x.data[start:stop] for start, stop in itertools.pairwise(x.lod[-1])]
    rows = np.stack([zeros, *(REDUCTIONS[how](s) if len(s) else zeros for s in sequences)])[1:]
    return rows if len(x.lod) == 1 else ol.LoDTensor(rows, x.lod[:-1])


def all_pools(x):
    with ol.stage(0):
        x = x.copy()
    with ol.stage(1):
        return {how: ol.sequence_pool(x, how) for how in REDUCTIONS}


def all_loops(x):
    return {how: by_loop(x, how) for how in REDUCTIONS}


@pytest.mark.parametrize("row", [(), (3,), (4, 5), (0,)], ids=str)
@pytest.mark.parametrize("lengths", LENGTHS, ids=str)
def test_any_depth_and_row_shape(lengths, row):
    x = ragged(rng, lengths, *row) - 5  # so that a maximum is below an empty sequence's zeros
    assert_same_tree(all_pools(x), all_loops(x))


def test_across_devices_and_micro_batches(cluster):
    with ol.Pipeline(cluster, all_pools, microbatches=2, replicas=2) as pipe:
        for x in (ragged(rng, lengths, 3) for lengths in LENGTHS):
            assert_same_tree(pipe(x), all_loops(x))


@pytest.mark.parametrize("dtype", [bool, np.int8, np.uint8, np.float16, np.float32, np.complex64])
@pytest.mark.parametrize("width", [2, 20])
def test_dtypes_are_those_of_numpys_reductions(sim, dtype, width):
    x = ol.LoDTensor(rng.integers(120, size=(9, width)).astype(dtype), [[0, 5, 5, 6, 9]])
    assert_as_plain(sim, all_pools, x, want=all_loops(x), cuts=[(2, 1)])


@pytest.mark.parametrize("width", [1, 20])
def test_nan_and_infinity_stay_in_their_sequence(width):
    data = np.array([np.nan, 1, 2, 3, -np.inf, -np.inf, 1e30, 1e-30])[:, None] * np.ones(width)
    x = ol.LoDTensor(data, [[0, 2, 4, 6, 7, 8]])
    for how in REDUCTIONS:
        np.testing.assert_array_equal(ol.sequence_pool(x, how), by_loop(x, how))


@pytest.mark.parametrize("width", [2, 20])
def test_a_long_half_precision_sum_is_rounded_once(width):
    x = ol.LoDTensor(np.ones((5000, width), np.float16), [[0, 5000]])
    assert_same_tree(ol.sequence_pool(x, "sum"), np.full((1, width), 5000, np.float16))


def test_the_result_is_fresh_memory():
    x = ragged(rng, [1, 1], 2)
    assert not any(np.shares_memory(pooled, x.data) for pooled in all_pools(x).values())


@pytest.mark.parametrize("how", REDUCTIONS)
def test_gradients_through_two_levels(sim, how):
    def loss(params, x, y):
        with ol.stage(0):
            inner = ol.sequence_pool(np.tanh(x @ params["w"]), how)
        with ol.stage(1):
            return np.mean((ol.sequence_pool(inner * params["v"], how).sum(1) - y) ** 2)

    params = {"w": rng.normal(size=(2, 2)), "v": rng.normal(size=2)}
    x = ragged(rng, [[2, 0], [], [1, 3, 2], [0], [4]], 2)
    assert_gradients(sim, loss, params, x, rng.normal(size=5))


def test_equal_maxima_share_the_gradient(sim):
    def loss(rows, x):
        return ol.sequence_pool(ol.LoDTensor(rows, x.lod), "max").sum()

    rows = np.array([3, 1, 3, 0, 0], np.float32)
    _, gradient = trainer_of(sim, loss, rows).gradients(ragged(rng, [3, 0, 2]))
    assert_same_tree(gradient, np.array([0.5, 0, 0.5, 0.5, 0.5], np.float32))


def test_a_mean_over_inner_sequences_weighs_each_alike(sim):
    def loss(p, x):
        return np.mean(ol.sequence_pool(x * p["w"], "sum"))

    assert_gradients(sim, loss, {"w": np.ones(1)}, ragged(rng, [[1], [2, 3]], 1))


@pytest.mark.parametrize(
    ("fn", "message"),
    [
        (lambda x: ol.sequence_pool(x, "median"), "not 'median'"),
        (lambda x: ol.sequence_pool(x, np.sum), "how must be one of sum"),
        (lambda x: ol.sequence_pool(x.data, "sum"), "takes a LoDTensor"),
        (lambda x: ol.sequence_pool(ol.LoDTensor(x.data, []), "sum"), "no levels"),
    ],
)
def test_bad_arguments(sim, fn, message):
    x = ragged(rng, [1, 2])
    with pytest.raises(ol.OarlockError, match=message):
        fn(x)
    with pytest.raises(ol.TraceError, match=message):
        run(sim, fn, x)
