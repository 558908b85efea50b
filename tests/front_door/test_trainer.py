import random
from dataclasses import dataclass

import numpy as np
import pytest

import oarlock as ol
from oarlock.devices.base import tree

SGD = ol.optim.SGD(0.1)
rng = np.random.default_rng(0)
X, Y = rng.normal(size=(7, 3)), rng.normal(size=(7, 3))


def random_model(seed):
    """Layers on random stages, so with revisits, that read random earlier layers and weights."""
    chance = random.Random(seed)
    layers = [(chance.randrange(5), chance.randrange(3), chance.randrange(i + 1)) for i in range(6)]

    def loss(ws, x, y):
        hidden = [x]
        for stage, weight, skip in layers:
            with ol.stage(stage):
                hidden.append(np.tanh(hidden[-1] @ ws[weight]) + hidden[skip])
        return np.mean((hidden[-1] - y) ** 2)

    return loss, list(np.random.default_rng(seed).normal(size=(3, 3, 3)) / 2)


def slope(loss, ws, direction):
    ends = [[w + h * d for w, d in zip(ws, direction, strict=True)] for h in (1e-6, -1e-6)]
    return (loss(ends[0], X, Y) - loss(ends[1], X, Y)) / 2e-6


def check_random_model(cluster, seed):
    loss, ws = random_model(seed)
    options = {"microbatches": 1 + seed % 9, "schedule": ["1f1b", "gpipe"][seed % 2]}
    direction = np.random.default_rng(seed).normal(size=(3, 3, 3))
    with ol.Trainer(cluster, loss, ws, SGD, **options) as trainer:
        for _ in range(2):
            value, grads = trainer.gradients(X, Y)
            assert value == pytest.approx(loss(ws, X, Y))
            assert np.vdot(grads, direction) == pytest.approx(slope(loss, ws, direction), 1e-5)
            assert trainer.step(X, Y) == value
            ws = [w - 0.1 * g for w, g in zip(ws, grads, strict=True)]
        np.testing.assert_allclose(trainer.params(), ws, atol=1e-12)


@pytest.mark.parametrize("seed", range(40))
def test_skips_tied_weights_and_revisits_give_the_whole_batchs_result(seed):
    check_random_model(ol.Simulator(1 + seed % 5, seed=seed), seed)


def test_the_same_on_actors(actors):
    for seed in range(10):
        check_random_model(actors, seed)


def test_results_repeat_bit_for_bit_whatever_the_timing(actors):
    def trained(cluster):
        with ol.Trainer(cluster, *random_model(3), ol.optim.Adam(0.1), microbatches=3) as trainer:
            return [trainer.step(X, Y) for _ in range(4)], np.array(trainer.params()).tobytes()

    clusters = [actors, actors, *(ol.Simulator(4, seed=seed) for seed in range(5))]
    first, *others = map(trained, clusters)
    assert all(other == first for other in others)


@dataclass
class Model:
    layers: list
    heads: int
    unused: np.ndarray
    scale: float


def test_any_tree_trains_and_what_has_no_gradient_stays(cluster):
    def loss(model, x):
        (w, frozen), order = model.layers
        h = x[:, order].reshape(x.shape[0], model.heads, -1)[:, :, 0]
        return np.mean(h * w * ol.stop_gradient(frozen)) * model.scale

    w = np.ones(3, np.float32)
    model = Model([(w, np.ones(3)), np.array([2, 0, 1])], 3, np.ones(2), 1.0)
    trainer = ol.Trainer(cluster, loss, model, ol.optim.AdamW(0.1, 0.5), microbatches=2)
    w += 100  # the trainer has its own copy
    grads = trainer.gradients(X)[1]
    assert [bool(np.any(leaf)) for leaf in tree.flatten(grads)[0]] == [1, 0, 0, 0, 0, 1]
    assert (grads.layers[0][0].dtype, trainer.steps) == (np.float32, 0)
    trainer.step(X)
    after = trainer.params()
    assert (after.heads, after.unused.tolist(), after.layers[0][1].tolist()) == (3, [1, 1], [1] * 3)
    np.testing.assert_allclose(abs(after.layers[0][0] - 0.95), 0.1, rtol=1e-4)


def test_the_scope_shows_parameters_state_and_a_kid_for_each_micro_batch(cluster):
    def loss(params, x):
        with ol.stage(2):
            h = x @ params["tied"]
        with ol.stage(3):
            return np.mean(h @ params["tied"] * params["gain"])

    params = {"tied": np.eye(3), "gain": np.ones(3)}
    with ol.Trainer(cluster, loss, params, ol.optim.Adam(0.1), microbatches=5) as trainer:
        trainer.step(X)
        owner, borrower = (device.scope for device in cluster.devices[2:])
        np.testing.assert_array_equal(owner["tied"], trainer.params()["tied"])
        assert owner["tied@state"]["step"] == 1
        assert ("gain" in borrower, "tied" in borrower, "tied@grad" in owner) == (1, 0, 0)
        assert len(owner.kids) >= 5
        assert not any(list(kid) for kid in owner.kids)
    assert "tied" not in cluster.devices[2].scope


def test_a_parameter_that_a_later_trace_reads_elsewhere(sim):
    def loss(params, x, name, stage):
        with ol.stage(stage):
            return np.mean(x * params[name])

    trainer = ol.Trainer(sim, loss, {"a": 1.0, "b": 1.0}, SGD)
    for name, stage in [("a", 0), ("b", 1), ("a", 2)]:
        trainer.step(np.ones(2), name, ol.static(stage))
    assert trainer.params() == pytest.approx({"a": 0.8, "b": 0.9})


@pytest.mark.parametrize(
    ("loss", "batch", "message"),
    [
        (lambda w, x: x * w, X, r"scalar, not of shape \(7, 3\)"),
        (lambda w, x: None, X, "not None"),
        (lambda w, x: np.mean(x * w), X[:0], "0 rows"),
        (lambda w, x: ol.Mean(np.sum(x * w), np.sum(x > 99)), X, "count is 0"),
        (lambda w, x: ol.Mean(np.sum(x), np.sum(x * w)), X, "count depends on the parameters"),
    ],
)
def test_losses_and_batches_that_are_refused(sim, loss, batch, message):
    trainer = ol.Trainer(sim, loss, 1.0, SGD, microbatches=2)
    with pytest.raises(ol.OarlockError, match=message):
        trainer.step(batch)
    assert (trainer.steps, trainer.params()) == (0, 1)


def test_an_update_that_fails_on_a_device_is_never_passed_over(sim, monkeypatch):
    def broken(*args):
        raise MemoryError("no room for the state")

    monkeypatch.setattr(ol.optim.SGD, "update", broken)
    trainer = ol.Trainer(sim, lambda w, x: np.mean(x * w), 1.0, ol.optim.SGD(0.1))
    trainer.step(X)
    for use in (lambda: trainer.step(X), trainer.params):
        with pytest.raises(ol.OpError, match="no room for the state"):
            use()


@pytest.mark.parametrize(
    "options",
    [{"microbatches": 0}, {"microbatches": 1.5}, {"reduction": "max"}, {"clip_norm": -1}],
)
def test_bad_options(sim, options):
    with pytest.raises((ValueError, TypeError), match=next(iter(options))):
        ol.Trainer(sim, np.mean, 1.0, SGD, **options)


def test_a_mean_takes_a_factor_and_a_penalty(sim):
    def loss(w, x):
        kept = x > 0
        return 0.5 * w * w + 2 * ol.Mean(np.sum(w * x * kept), np.sum(kept)) - 1

    value, grad = ol.Trainer(sim, loss, 3.0, SGD, microbatches=3).gradients(X)
    assert (value, grad) == pytest.approx((float(loss(3.0, X)), 3 + 2 * X[X > 0].mean()))
