"""Evaluation, and metrics."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import oarlock as ol
from tests.front_door.saved_runs import batch, bits, train, trainer_on, undisturbed, weights
from tests.front_door.stateful import Count
from tests.simulator.models import mlp, mlp_data, mlp_loss

SGD = ol.optim.SGD(0.1)


def predict(params, x):
    with ol.stage(0):
        h = np.tanh(x @ params["in"]["w"] + params["in"]["b"])
    with ol.stage(1):
        return h @ params["out"]


def test_it_reads_the_present_weights_with_dropout_off(cluster):
    x = batch(9)[:7]
    with trainer_on(cluster, replicas=2, microbatches=2, shard_optimizer=True) as trainer:
        for steps in range(3):
            train(trainer, steps)
            plain = predict(trainer.params(), x)
            assert_allclose(trainer.evaluate(x, fn=predict), plain)
            assert trainer.evaluate(x) == pytest.approx(np.mean((plain - 1) ** 2))
        assert not np.allclose(plain, predict(weights(), x))


def test_it_does_not_disturb_training(sim):
    trainer, losses = trainer_on(sim), []
    for steps in range(1, 4):
        trainer.evaluate(batch(9))
        losses += train(trainer, steps)
    assert (losses, bits(trainer.params())) == undisturbed(3)


def test_it_sees_carried_values_and_instances_but_changes_neither(cluster):
    count = Count()

    def loss(w, x):
        with ol.stage(1):
            total = ol.carry("total", np.zeros(())) + np.sum(count(x))
            ol.copy_cross_scope("total", total, to_main_scope=True)
            return w * total

    x = np.ones(1)
    with ol.Trainer(cluster, loss, 1.0, ol.optim.SGD(0)) as trainer:
        assert trainer.evaluate(x, fn=lambda w, x: count(x)) == 1
        calls = [trainer.evaluate, trainer.step, trainer.evaluate, trainer.evaluate, trainer.step]
        assert [call(x) for call in calls] == [1, 1, 3, 3, 3]


def unmarked(weights, x):
    for weight in weights:
        x = np.tanh(x @ weight)
    return np.mean(x**2)


@pytest.mark.parametrize(
    ("loss", "fn", "options"),
    [
        (unmarked, lambda p, x: x @ p[3], {}),
        (mlp_loss, lambda p, x: mlp(p[:3], x), {}),
        (mlp_loss, unmarked, {"schedule": "zb-v"}),
    ],
    ids=["automatic", "fewer stages", "unmarked"],
)
def test_one_before_the_first_step_has_no_say_in_the_layout(loss, fn, options):
    def layout(is_evaluated):
        sim = ol.Simulator(4)
        trainer = ol.Trainer(sim, loss, params, SGD, microbatches=2, **options)
        if is_evaluated:
            assert_allclose(trainer.evaluate(x, fn=fn), fn(params, x))
        trainer.step(x)
        found = trainer.explain().split("\n\n")[0], bits(trainer.params())
        homes = [[str(n) in device.scope for n in range(8)] for device in sim.devices]
        assert_allclose(trainer.evaluate(x, fn=fn), fn(trainer.params(), x))
        return found, homes

    params, x = mlp_data(8)
    assert layout(True) == layout(False)


def test_a_measured_cut_may_follow_one(sim):
    params, x = mlp_data(4)
    params[0] = ol.Lazy((4, 4), float, np.ones)
    trainer = ol.Trainer(sim, unmarked, params, SGD, cut=ol.AutoCut(measure=True))
    assert trainer.evaluate(x) == pytest.approx(trainer.step(x))
    assert "measured" in trainer.explain()


METRICS = {
    "mean": np.mean,
    "sum": np.sum,
    "max": np.max,
    "any": lambda h: (h > 7).any(),
    "rows": len,
    "constant": lambda h: 3,
    "share": lambda h: np.mean(h > 3),
}


def noting(w, x):
    with ol.stage(0):
        h = w * x
        for name, of in METRICS.items():
            ol.metric(name, of(h))
        ol.metric("large", ol.Mean(np.sum(h * (h > 3)), np.sum(h > 3)))
    with ol.stage(1):
        return np.mean(h)


@pytest.mark.parametrize(("microbatches", "replicas"), [(1, 1), (3, 2)])
def test_metrics_are_those_of_the_whole_batch(cluster, microbatches, replicas):
    def plain(h):
        return pytest.approx(
            {n: float(f(h)) for n, f in METRICS.items()} | {"large": h[h > 3].mean()}
        )

    x = np.array([1.0, 1, 2, 8, 1, 4, 0])
    options = {"microbatches": microbatches, "replicas": replicas, "loss_scale": 8}
    with ol.Trainer(cluster, noting, 1.0, ol.optim.SGD(0), **options) as trainer:
        assert trainer.step(x) == pytest.approx(noting(1.0, x))
        trainer.evaluate(x[4:])
        assert (trainer.metrics, trainer.evaluation_metrics) == (plain(x), plain(x[4:]))


@pytest.mark.parametrize(
    ("note", "problem"),
    [
        (lambda x: ol.metric("m", x), "'m' must be a scalar"),
        (lambda x: [ol.metric("m", x.sum()) for _ in "12"], "'m' is noted twice"),
    ],
    ids=["array", "twice"],
)
def test_a_metric_is_a_scalar_that_is_noted_once(sim, note, problem):
    def loss(w, x):
        note(x)
        return np.mean(w * x)

    with pytest.raises(ol.TraceError, match=problem):
        ol.Trainer(sim, loss, 1.0, SGD, microbatches=2).step(np.ones(4))


def test_a_simulator_of_shapes_evaluates_and_accumulates():
    params, x = [ol.Lazy((4, 4), float, lambda: 1 / 0)] * 4, ol.Spec((6, 4), float)
    trainer = ol.Trainer(ol.Simulator(4, shapes_only=True), mlp_loss, params, SGD, replicas=2)
    assert trainer.evaluate(x, fn=lambda p, x: x @ p[3]) == x
    trainer.accumulate(x)
    trainer.update()
    assert (trainer.steps, trainer.skipped) == (1, 0)


def test_a_metric_is_the_whole_batchs_unless_it_is_a_micro_batchs_own(cluster):
    positive = ol.op(lambda x: np.sum(x > 0), out=ol.Spec((), int))

    def loss(w, x):
        ol.metric("spread", np.std(x))
        ol.metric("positive", positive(x))
        with ol.per_microbatch():
            ol.metric("own", np.ptp(x))
        return np.mean(w * x)

    x = np.array([1.0, 2, 4, 8, 16])
    with ol.Trainer(cluster, loss, 1.0, SGD, microbatches=2) as trainer:
        trainer.step(x)
        own = (3 * 3 + 8 * 2) / 5
        assert trainer.metrics == pytest.approx({"spread": x.std(), "positive": 5, "own": own})
