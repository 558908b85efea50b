"""`ol.nn` against its definitions. tests/pytorch/test_nn.py compares it with PyTorch."""

import ml_dtypes
import numpy as np
import pytest
from scipy import signal

import oarlock as ol
from oarlock import nn

RNG = np.random.default_rng(0)
IMAGES = RNG.normal(size=(6, 2, 7, 8))
LABELS = np.array([0, 2, 1, -100, 2, 0])


def test_a_convolution_is_a_sum_of_correlations():
    weight = RNG.normal(size=(3, 2, 3, 2))
    padded = np.pad(IMAGES, [(0, 0), (0, 0), (1, 1), (1, 1)])
    wanted = [[signal.correlate(x, w, "valid")[0, ::2, ::3] for w in weight] for x in padded]
    np.testing.assert_allclose(nn.conv2d(IMAGES, weight, stride=(2, 3), padding=1), wanted)


def network(p, x, labels):
    with ol.stage(0):
        x = nn.conv2d(x, p["filters"], padding="same")
        x = nn.max_pool2d(nn.gelu(nn.batch_norm(x, None, None, training=True)), 2)
    with ol.stage(1):
        x = nn.layer_norm(nn.attention(x, x, x, causal=True), 4)
        return nn.cross_entropy(nn.conv1d(x.mean(2), p["head"])[..., 0], labels)


PARAMS = {"filters": RNG.normal(size=(4, 2, 3, 3)), "head": RNG.normal(size=(3, 4, 4))}


def test_layers_give_the_plain_call_and_its_slopes():
    ol.testing.check(network, IMAGES, LABELS, params=PARAMS, microbatches=(1, 4), seeds=1)
    ol.testing.check_gradients(network, PARAMS, IMAGES, LABELS, microbatches=2)


def test_layers_run_on_a_simulated_gpu():
    with ol.Simulator(2, gpu=2) as sim, ol.Trainer(sim, network, PARAMS, ol.optim.SGD(1)) as gpu:
        found = gpu.gradients(IMAGES, LABELS)
    with ol.Simulator(2) as sim, ol.Trainer(sim, network, PARAMS, ol.optim.SGD(1)) as cpu:
        wanted = cpu.gradients(IMAGES, LABELS)
    assert found[0] == pytest.approx(wanted[0])
    np.testing.assert_allclose(found[1]["filters"], wanted[1]["filters"], atol=1e-12)


def test_running_statistics_are_the_whole_batchs(cluster):
    def loss(p, x):
        return (
            nn.batch_norm(x, p["mean"], p["var"], p["scale"], training=ol.training()) ** 3
        ).sum()

    params = {"mean": np.zeros(2), "var": np.ones(2), "scale": np.ones(2)}
    with ol.Trainer(cluster, loss, params, ol.optim.SGD(0), microbatches=2, replicas=2) as trainer:
        trainer.step(IMAGES)
        fixed, after = trainer.evaluate(IMAGES), trainer.params()
    np.testing.assert_allclose(after["mean"], 0.1 * IMAGES.mean((0, 2, 3)))
    np.testing.assert_allclose(after["var"], 0.9 + 0.1 * IMAGES.var((0, 2, 3), ddof=1))
    scaled = (IMAGES.T - after["mean"][:, None]) / np.sqrt(after["var"][:, None] + 1e-5)
    assert fixed == pytest.approx((scaled**3).sum())


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_half_precision_is_computed_in_float32_and_rounded_once(dtype):
    x = (IMAGES * 200).astype(dtype)  # whose squares overflow float16
    found = nn.rms_norm(x, 8)
    assert found.dtype == dtype
    np.testing.assert_array_equal(found, nn.rms_norm(x.astype(np.float32), 8).astype(dtype))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: nn.conv2d(x, np.ones((3, 5, 2, 2))), "does not fit an input with 2 channels"),
        (lambda x: nn.conv2d(x, np.ones((3, 2, 9, 2))), "larger than the padded input"),
        (lambda x: nn.conv2d(x, np.ones((3, 2, 2, 2)), np.ones(1)), "bias must have the shape"),
        (lambda x: nn.max_pool2d(x, 2, padding=2), "more than half"),
        (lambda x: nn.layer_norm(x, 7), "input must have the shape"),
        (lambda x: nn.batch_norm(x, None, None), "needs running_mean"),
        (lambda x: nn.attention(x, x, x, mask=np.ones((7, 7), int)), "mask != 0"),
        (lambda x: nn.cross_entropy(x[:, 0, 0], LABELS[:, None]), "target must have the shape"),
        (lambda x: nn.cross_entropy(x[:, 0, 0], LABELS - 1), "-1"),
    ],
)
def test_bad_arguments_are_named_in_a_plain_call_and_in_a_trace(sim, call, message):
    with pytest.raises((ValueError, TypeError, IndexError), match=message):
        call(IMAGES)
    with pytest.raises(ol.OarlockError, match=message):
        ol.Pipeline(sim, call)(IMAGES)
