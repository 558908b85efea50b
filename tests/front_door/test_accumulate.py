"""Accumulation over calls, frozen parameters, and steps that are skipped."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import oarlock as ol
from oarlock.stepping import guard
from tests.front_door.saved_runs import batch, bits, trainer_on
from tests.oracles import dense
from tests.simulator.models import mlp_data, mlp_loss

SGD = ol.optim.SGD(1.0)
RNG = np.random.default_rng(0)
PARAMS = {name: RNG.normal(size=(3, 3)) for name in ("table", "tied", "rare", "rows")}
IDS = RNG.integers(0, 3, 7)


def loss(params, ids, is_dense):
    with ol.stage(0):
        h = ol.embedding(params["table"], ids) @ params["tied"] + ol.embedding(params["rows"], ids)
    with ol.stage(1):
        h = np.tanh(h) @ params["tied"]
        h = h @ params["table"] @ params["rare"] if is_dense else h
        return ol.Mean(np.sum(h**2), np.sum(ids + 1))


@pytest.mark.parametrize("first_is_dense", [False, True])
def test_an_update_takes_the_clipped_sum_of_sparse_and_dense_gradients(cluster, first_is_dense):
    options = {"replicas": 2, "microbatches": 2, "shard_optimizer": True, "loss_scale": 64}
    optimizer = ol.optim.SGD(1.0, momentum=1e-12)  # with state to shard
    params, batches = PARAMS, [(IDS, first_is_dense), (IDS[:1], not first_is_dense), (IDS[2:], 0)]
    with ol.Trainer(cluster, loss, params, optimizer, clip_norm=0.1, **options) as trainer:
        for series in (batches, batches[2:]):
            plain, total = ol.Trainer(ol.Simulator(1), loss, params, SGD), dict.fromkeys(params, 0)
            for ids, is_dense in series:
                value, grads = plain.gradients(ids, ol.static(is_dense))
                assert trainer.accumulate(ids, ol.static(is_dense)) == pytest.approx(value)
                total = {name: total[name] + dense(grads[name]) for name in params}
            trainer.update(0.5)
            norm = np.linalg.norm([*total.values()])
            params = {name: params[name] - 0.1 * total[name] / norm for name in params}
            assert_allclose([*map(trainer.params().get, params)], [*params.values()], atol=1e-5)


def linear(w, x):
    with ol.stage(0):
        h = w * x
    with ol.stage(1):
        return np.mean(ol.op(np.asarray_chkfinite, out=lambda x: x, rowwise=True)(x) * 0 + h)


def test_a_failed_call_adds_nothing_and_a_load_drops_the_sums(sim, tmp_path):
    trainer = ol.Trainer(sim, linear, 0.0, SGD, microbatches=2)
    trainer.save(tmp_path)
    with pytest.raises(ol.OarlockError, match="call accumulate first"):
        trainer.update()
    trainer.accumulate(np.ones(2))
    with pytest.raises(ol.OpError):
        trainer.accumulate(np.array([100, np.nan]))
    for refused in (lambda: trainer.step(np.ones(2)), lambda: trainer.save(tmp_path)):
        with pytest.raises(ol.OarlockError, match="call update before"):
            refused()
    trainer.update()
    assert trainer.params() == -1
    trainer.accumulate(np.full(2, 10.0))
    sim.kill(0)
    with pytest.raises(ol.DeviceLostError):
        trainer.update()
    trainer.load(tmp_path)
    trainer.accumulate(np.full(2, 3.0))
    trainer.update()
    assert (trainer.params(), trainer.steps) == (-3, 1)


def test_each_accumulated_call_draws_afresh_and_the_first_as_a_step_does(sim):
    trainer = trainer_on(sim)
    losses = [trainer.accumulate(batch(0)) for _ in range(3)]
    assert len({*losses}) == 3 and losses[0] == trainer_on(sim).step(batch(0))


@pytest.mark.parametrize("frozen", ["1", lambda path, leaf: path == "1"], ids=["path", "function"])
def test_a_frozen_parameter_passes_gradients_on_but_neither_moves_nor_counts(cluster, frozen):
    weights, x = mlp_data(3)
    grads = np.array(ol.Trainer(ol.Simulator(1), mlp_loss, weights, SGD).gradients(x)[1])[::2]
    options = {"frozen": frozen, "clip_norm": 0.01, "recompute": True, "microbatches": 2}
    optimizer = ol.optim.SGD(1.0, weight_decay=0.5)
    with ol.Trainer(cluster, mlp_loss, weights, optimizer, **options) as trainer:
        assert not trainer.gradients(x)[1][1].any()
        trainer.step(x)
        after = trainer.params()
    assert bits(after[1]) == bits(weights[1])
    wanted = np.array(weights[::2]) / 2 - 0.01 * grads / np.linalg.norm(grads)
    assert_allclose(after[::2], wanted, atol=1e-6)


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        ({"frozen": ["tab"]}, "no parameter 'tab'"),
        ({"frozen": {"table": False}}, "frozen must be paths"),
        ({"loss_scale": True}, "loss_scale must be a number"),
        ({"loss_scale": 0.5}, "at least 1"),
    ],
)
def test_bad_options_are_refused(sim, options, problem):
    with pytest.raises(ol.OarlockError, match=problem):
        ol.Trainer(sim, loss, PARAMS, SGD, **options)


def test_fit_resumes_behind_a_skipped_batch_with_the_scale_that_it_had(sim, tmp_path, monkeypatch):
    def run(steps):
        optimizer = ol.optim.SGD(lambda step: 10**step)
        trainer = ol.Trainer(sim, lambda w, x: np.mean(w * x), 0.0, optimizer, loss_scale=3)
        trainer.fit(batches, steps=steps, checkpoint=tmp_path, every=1, progress=False)
        return trainer.params(), trainer.steps, trainer.skipped, trainer.loss_scale

    monkeypatch.setattr(guard, "_CALM_STEPS", 2)
    batches = [np.full(2, x) for x in (1, np.nan, np.nan, 2, 3)]
    assert run(2) == (-1, 1, 1, 1.5)
    assert run(4) == (-21, 2, 2, 1)
    assert run(5) == (-321, 3, 2, 2)
