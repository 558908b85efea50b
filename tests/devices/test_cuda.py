"""The CuPy back end: on simulated GPUs everywhere, and on a GPU where there is one."""

import sys

import numpy as np
import pytest

import oarlock as ol
from oarlock.devices import tree
from oarlock.devices.cuda import CudaBackend

rng = np.random.default_rng(0)
PARAMS = {"table": rng.normal(size=(9, 4)), "w": rng.normal(size=(4, 4)), "gain": np.array(1.5)}
IDS = rng.integers(9, size=(5, 3))


def attention_loss(params, ids, scale):
    with ol.stage(1):
        h = params["table"][ids] * scale * np.float32(2)
    with ol.stage(0):
        h = np.tanh(h @ params["w"])
    with ol.stage(2):
        scores = np.where(np.tril(np.ones((3, 3), bool)), h @ h.mT, -np.inf)
        weights = np.exp(scores - scores.max(-1, keepdims=True))
        logits = (weights / weights.sum(-1, keepdims=True)) @ h @ params["table"].T
        return np.mean(np.take_along_axis(logits, ids[..., None], -1)[:, 1:] * params["gain"])


@pytest.mark.parametrize("optimizer", [ol.optim.SGD(0.1, 0.9), ol.optim.AdamW(0.1)])
def test_training_over_cpus_and_gpus_agrees_with_cpus_alone(mixed, optimizer):
    def trained(cluster):
        options = {"microbatches": 2, "clip_norm": 1.0}
        trainer = ol.Trainer(cluster, attention_loss, PARAMS, optimizer, **options)
        losses = [trainer.step(IDS, 0.5) for _ in range(3)]
        return tree.flatten([losses, trainer.gradients(IDS, 0.5), trainer.params()])[0]

    ours = trained(mixed)
    for value, expected in zip(ours, trained(ol.Simulator(3)), strict=True):
        np.testing.assert_allclose(value, expected, rtol=1e-7, atol=1e-10)


def test_ops_get_device_arrays_and_gather_and_carry_cross_kinds(mixed):
    kind = ol.op(lambda x: type(x).__module__.split(".")[-1])
    on_host = ol.op(lambda x: np.ones(2), out=ol.Spec((2,), float))

    def fn(x):
        with ol.stage(0):
            first = ol.SelectedRows([2, 2], x + 0, 3)
        with ol.stage(1):
            total = ol.carry("total", 0.0) + x * on_host(x)
            ol.copy_cross_scope("total", total, to_main_scope=True)
            second = ol.SelectedRows([0, 2], total, 3)
        with ol.stage(2):
            return kind(x), ol.gather([first, second]).merged()

    pipe = ol.Pipeline(mixed, fn)
    pipe(np.ones(2))
    module, rows = pipe(np.ones(2))
    assert module.endswith("cupy")
    np.testing.assert_array_equal(rows.to_dense(), [2, 0, 4])
    np.testing.assert_array_equal(mixed.devices[1].scope["total"], [2, 2])


def test_without_cupy_the_error_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    with pytest.raises(ol.OarlockError, match="cuda12 or cuda13"):
        CudaBackend()
