import re

import numpy as np
import pytest

import oarlock as ol
from examples import finetune_smollm as smollm
from tests.examples.tiny_smollm import WORDS, write_model
from tests.graph.tables import differences

BATCHES = np.random.default_rng(0).integers(WORDS, size=(3, 4, 7))


@pytest.fixture
def folder(tmp_path):
    return write_model(tmp_path)


def test_the_loss_and_a_gradient_are_the_plain_calls(cluster, folder):
    model, name = smollm.Llama.of(folder), "model.layers.0.self_attn.k_proj.weight"
    with smollm.make_trainer(cluster, folder, microbatches=2) as trainer:
        loss, gradients = trainer.gradients(BATCHES[0])
        weights = {key: value.astype(float) for key, value in trainer.params().items()}
        assert len({op.place for op in trainer.graph.ops}) > 1
    assert loss == pytest.approx(model(weights, BATCHES[0]), 1e-5)
    wanted = differences(lambda w: model(weights | {name: w}, BATCHES[0]), weights[name])
    np.testing.assert_allclose(gradients[name], wanted, 1e-3, 1e-6)


def test_it_trains_as_transformers_does(sim, folder, torch):
    pytest.importorskip("transformers", reason="needs transformers, which the extra `peers` has")
    losses = [*map(smollm.make_trainer(sim, folder, microbatches=2).step, BATCHES)]
    smollm.check(folder, BATCHES, losses)
    with pytest.raises(SystemExit, match="should agree"):
        smollm.check(folder, BATCHES, [loss + 0.01 for loss in losses])


@pytest.mark.parametrize("gpu", [False, True])
def test_the_command_lowers_the_loss_and_saves(simulated, folder, monkeypatch, capsys, gpu):
    monkeypatch.setattr(smollm, "read_batches", lambda *_: BATCHES[[0, 0, 0]])
    monkeypatch.setattr(ol, "Cluster", lambda gpu: ol.Simulator(gpu, gpu=gpu))
    smollm.main(["--model", str(folder), "--save", str(folder / "saved"), *["--gpu"] * gpu])
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", capsys.readouterr().out)]
    assert losses[0] > losses[1] > losses[2]
    with smollm.make_trainer(ol.Simulator(1), folder) as trainer:
        trainer.load(folder / "saved")
        assert trainer.steps == 3
