"""Optimizers that users write."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import oarlock as ol


def normed(param, grad, mean, step, lr):
    mean = 0.5 * mean + grad
    return param - lr * mean / np.linalg.norm(mean) / step, mean


class Normed(ol.optim.SGD):
    """Its parent may be given many parameters at once, but it may not."""

    state_names = ("mean",)

    def update(self, param, grad, state, step, lr, decay):
        param, state["mean"] = normed(param, grad, state["mean"], step, lr)
        return param


def test_it_sees_each_parameter_whole_and_its_state_is_saved(cluster, tmp_path):
    def loss(params, x):
        return np.mean(x) * sum(np.sum(p**2) for p in params) / 2

    params, means = [np.array(2.0), np.arange(3.0), np.eye(2)], [0, 0, 0]
    with ol.Trainer(cluster, loss, params, Normed(0.1), replicas=2) as trainer:
        for step in (1, 2):
            trainer.step(np.ones(3))
            trainer.save(tmp_path)
            trainer.load(tmp_path)
            pairs = [normed(p, p, m, step, 0.1) for p, m in zip(params, means, strict=True)]
            params, means = zip(*pairs, strict=True)
        for found, wanted in zip(trainer.params(), params, strict=True):
            assert_allclose(found, wanted)
    with pytest.raises(ValueError, match="elementwise"):
        ol.Trainer(cluster, loss, params, Normed(0.1), replicas=2, shard_optimizer=True)


def test_a_lazy_one_sees_all_the_rows_at_once(sim):
    table, optimizer = np.zeros((101, 100)), Normed(100.0, lazy=True)
    trainer = ol.Trainer(sim, lambda t, ids: np.mean(ol.embedding(t, ids)), table, optimizer)
    trainer.step(np.arange(100))
    assert_allclose(trainer.params()[:, 0], [-1] * 100 + [0])


def test_the_step_whose_update_raises_says_so_and_a_load_mends_it(cluster, tmp_path):
    class Fussy(ol.optim.Optimizer):
        def update(self, param, grad, state, step, lr, decay):
            if grad.sum() > 5:
                raise FloatingPointError("too steep")
            return param - grad if grad.sum() else np.zeros(())

    with ol.Trainer(cluster, np.dot, np.zeros(2), Fussy(1.0)) as trainer:
        trainer.save(tmp_path)
        for refused in (lambda: trainer.step(np.full(2, 9.0)), trainer.params):
            with pytest.raises(ol.OpError, match=r"too steep.*load it") as caught:
                refused()
            assert type(caught.value.__cause__) is FloatingPointError
        trainer.load(tmp_path)
        trainer.step(np.ones(2))
        assert trainer.params().tolist() == [-1, -1]
        with pytest.raises(ol.OpError, match=r"shape \(\) for \(2,\)"):
            trainer.step(np.zeros(2))


@pytest.mark.parametrize(
    ("body", "problem"),
    [
        ({}, "must define update"),
        ({"update": lambda self, param, grad: None}, "too many positional"),
        ({"__init__": lambda self, lr: None}, "has no lr"),
    ],
)
def test_one_that_cannot_work_is_refused_at_once(sim, body, problem):
    with pytest.raises(TypeError, match=problem):
        ol.Trainer(sim, np.dot, np.zeros(2), type("Mine", (ol.optim.Optimizer,), body)(0.1))
