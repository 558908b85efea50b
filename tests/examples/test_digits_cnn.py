import re

import numpy as np
import pytest

import oarlock as ol
from examples import common, digits_cnn


def test_the_loss_its_slope_and_the_metric_are_the_plain_calls(cluster, monkeypatch):
    monkeypatch.setattr(digits_cnn, "DROPOUT", 0.0)
    rng = np.random.default_rng(0)
    params = {name: w.astype(float) for name, w in digits_cnn.initial_params(rng).items()}
    images = common.read_digits()[0].images[:7]
    labels = digits_cnn.predict(params, images).argmax(axis=1)
    labels[:2] = (labels[:2] + 1) % digits_cnn.CLASSES  # so five of the seven are right

    trainer = ol.Trainer(cluster, digits_cnn.loss, params, ol.optim.SGD(0.1), microbatches=2)
    plain = digits_cnn.loss(params, images, labels)
    assert trainer.evaluate(images, labels) == pytest.approx(plain)
    assert trainer.evaluation_metrics == {"accuracy": pytest.approx(5 / 7)}
    for name, gradient in trainer.gradients(images, labels)[1].items():
        nudge = 1e-8 * rng.normal(size=gradient.shape)
        nudged = digits_cnn.loss(params | {name: params[name] + nudge}, images, labels)
        assert nudged - plain == pytest.approx(np.sum(gradient * nudge), rel=1e-4)


def test_it_reads_held_out_digits(simulated, capsys):
    digits_cnn.main(steps=50)
    output = capsys.readouterr().out
    accuracy = float(re.search(r"held-out accuracy (\S+)%", output)[1])
    assert accuracy > 90
    assert accuracy == pytest.approx(100 * (1 - output.count("->") / 360), abs=0.05)
