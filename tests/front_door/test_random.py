import math

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import oarlock as ol
from tests.graph.tables import arguments, each, run, trainer_of
from tests.oracles import assert_same_tree, ragged

uniform, normal = ol.random.uniform, ol.random.normal
rng = np.random.default_rng(0)
X = rng.normal(size=(7, 4))
POOL = {
    "x": X,
    "seq": ragged(rng, [2, 0, 3, 1, 4, 2, 1], 4),
    "nested": ragged(rng, [[2, 1], [], [3], [0, 1], [1], [2, 2], [1]], 4),
}


def drop(x):
    return ol.dropout(x, 0.5)


def keep(x):
    return x


DRAWS = [
    lambda x: drop(x),
    lambda x: drop(x.T),
    lambda x: drop(x.reshape(-1, 2)),
    lambda x: (uniform(x.shape), normal(x.shape[0], np.float32)),
    lambda x: x @ normal((4, 4)) + uniform(),
    lambda x: x + uniform((len(x), 4)),
    lambda x: normal((len(x), 4)).sum(axis=0),
    lambda x: drop(x.reshape(len(x), 2, 2)),
    lambda x: x.reshape(len(x), 4) @ drop(np.ones((4, 4))),
    lambda x: ol.switch(np.zeros(len(x), int), [drop, keep], x),
    lambda x: ol.cond(x[:, 0] > 0, drop, lambda r: r + uniform(r.shape), x),
    lambda x: ol.cond(x[:, 0] < 1, lambda r: ol.cond(r[:, 1] > 0, drop, keep, r), keep, x),
    lambda x: x @ ol.cond(np.arange(4) > 1, drop, keep, uniform((4, 4))),
    lambda seq: drop(seq),
    lambda nested: drop(nested),
    lambda x, seq: ol.cond(x[:, 0] > 0, drop, keep, seq),
]


@each(DRAWS)
def test_no_split_or_kind_of_device_changes_a_draw(sim, fn):
    batch = arguments(fn, POOL)
    want = run(sim, fn, *batch)
    assert_same_tree(run(sim, fn, *batch, microbatches=4, replicas=2), want)
    with ol.Simulator(2, gpu=2) as gpus:
        assert_same_tree(run(gpus, fn, *batch, microbatches=3), want)


def twice(x):
    return np.concatenate([x, x])


@each(
    [
        lambda x: drop(x.T.reshape(-1)).reshape(4, -1).T,
        lambda x: drop(twice(x)).sum(axis=0),
        lambda x: np.sum(twice(x) * uniform(twice(x).shape)),
        lambda x: uniform(2 * len(x)).reshape(2, -1).T,
        lambda x: uniform((x.shape[0], x.shape[0])).sum(axis=1),
        lambda x: uniform((5, len(x))).T,
        lambda x: np.stack([drop(row) for row in x]),
    ]
)
def test_no_split_changes_a_draw_that_lies_across_the_rows(sim, fn):
    assert_same_tree(run(sim, fn, X, microbatches=3, replicas=2), run(sim, fn, X))


def noisy_loss(weights, x):
    for stage, w in enumerate(weights):
        with ol.stage(stage):
            x = ol.dropout(np.tanh(x @ w), 0.25) + normal(x.shape) / 10
    return np.mean(x**2)


def test_training_is_the_same_under_every_layout(cluster):
    def trained(**options):
        with trainer_of(cluster, noisy_loss, [np.eye(4)] * 2, **options) as trainer:
            return [trainer.step(X), trainer.step(X), *np.ravel(trainer.params())]

    want = trained(placement=[0, 0], seed=3)
    assert_allclose(trained(microbatches=3, placement=[3, 1], schedule="zb-h1", seed=3), want)
    assert_allclose(trained(microbatches=2, replicas=2, schedule="gpipe", seed=3), want)
    assert trained(placement=[0, 0], seed=4)[0] != want[0]


def test_the_gradient_has_the_step_s_mask_and_only_a_step_moves_on(sim):
    def loss(w, x):
        return np.sum(drop(x * w))

    ones = np.ones((1, 64))
    trainer = ol.Trainer(sim, loss, ones, ol.optim.SGD(0), reduction="sum")
    value, mask = trainer.gradients(ones)
    assert set(mask.flat) == {0, 2}
    assert_array_equal(trainer.gradients(ones)[1], mask)
    assert trainer.step(ones) == value == mask.sum()
    assert (trainer.gradients(ones)[1] != mask).any()


def test_seeds_calls_ops_and_rows_draw_independently(sim):
    def two(x):
        return uniform(x.shape), uniform(x.shape)

    def calls(seed):
        with ol.Pipeline(sim, two, seed=seed, microbatches=2) as pipe:
            return np.array(list(pipe.map([np.ones((2, 10_000))] * 2)))

    draws = np.array([calls(0), calls(1)])
    assert_array_equal(calls(0), draws[0])
    assert_allclose(np.corrcoef(draws.reshape(16, -1)), np.eye(16), atol=0.05)  # five deviations


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_distributions_and_dtypes(sim, dtype):
    def fn(x):
        return uniform(x.shape, dtype), normal(x.shape, dtype), ol.dropout(x, 0.2)

    results = run(sim, fn, np.ones((200, 200), dtype), microbatches=2)
    assert {(y.dtype.name, y.shape) for y in results} == {(dtype, (200, 200))}
    flat, bell, dropped = (y.astype(float) for y in results)
    assert 0 <= flat.min() < flat.max() < 1
    for point in (0.1, 0.5, 0.9):
        assert np.mean(flat < point) == pytest.approx(point, abs=0.01)
    for point in (-2, -1, 0, 1, 2):
        assert np.mean(bell < point) == pytest.approx(math.erfc(-point / 2**0.5) / 2, abs=0.01)
    assert set(dropped.flat) == {0, 1.25}
    assert np.mean(dropped == 0) == pytest.approx(0.2, abs=0.01)


def test_rates_of_0_and_1_and_one_given_at_run_time(sim):
    with ol.Pipeline(sim, lambda x, rate: ol.dropout(x, rate), microbatches=2) as pipe:
        for call in (pipe, ol.dropout):
            assert_array_equal(call(X, 0.0), X)
            assert_array_equal(call(X, 1.0), 0 * X)
            assert set((call(np.ones((9, 9)), 0.5)).flat) == {0, 2}


def test_a_plain_call_draws_afresh():
    assert uniform().shape == ()
    assert (uniform(9) != uniform(9)).all()
    assert (normal((2, 0)).shape, normal(3, np.float32).dtype) == ((2, 0), np.float32)
    dropped = drop(POOL["nested"])
    assert dropped.lod == POOL["nested"].lod
    assert set((dropped.data / POOL["nested"].data).flat) == {0, 2}


@each([lambda seq: drop(seq.data).sum(), lambda x: drop(x[x[:, 0] > 0]).sum()])
def test_nor_one_for_rows_whose_places_the_data_decides(sim, fn):
    batch = arguments(fn, POOL)
    assert_same_tree(run(sim, fn, *batch, microbatches=2), run(sim, fn, *batch))


def test_a_draw_in_a_cell_is_refused(sim):
    def fn(x, seq):
        return ol.dynamic_rnn(lambda state, row: (drop(state + row), row), seq, x)

    with pytest.raises(ol.TraceError, match="the same in every step"):
        run(sim, fn, X, POOL["seq"])


@pytest.mark.parametrize(
    ("fn", "error", "message"),
    [
        (lambda x: ol.dropout(x, 1.5), ValueError, "at most 1"),
        (lambda x: ol.dropout(x, -0.1), ValueError, "at least 0"),
        (lambda x: ol.dropout(x, "half"), TypeError, "must be a number"),
        (lambda x: drop({"x": x}), TypeError, "an array or a LoDTensor"),
        (lambda x: uniform(x.shape, int), TypeError, "floating dtype"),
        (lambda x: normal((2, -1)), ValueError, "negative size"),
    ],
)
def test_bad_arguments(sim, fn, error, message):
    for call in (fn, ol.Pipeline(sim, fn)):
        with pytest.raises(error, match=message) as caught:
            call(X)
        assert isinstance(caught.value, ol.OarlockError)
