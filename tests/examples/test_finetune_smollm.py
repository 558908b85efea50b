import json
import re

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

import oarlock as ol
from examples import finetune_smollm as smollm
from tests.graph.tables import differences

WORDS, WIDTH, HIDDEN, LAYERS = 20, 16, 24, 2
BATCHES = np.random.default_rng(0).integers(WORDS, size=(3, 4, 7))


@pytest.fixture
def folder(tmp_path):
    """A tiny random model, stored as the real one is."""
    shapes = {"model.embed_tokens": (WORDS, WIDTH), "model.norm": (WIDTH,)}
    for i in range(LAYERS):
        own = {"input_layernorm": (WIDTH,), "post_attention_layernorm": (WIDTH,)}
        own |= {f"self_attn.{name}_proj": (WIDTH // (1 + (name in "kv")), WIDTH) for name in "qkvo"}
        own |= {f"mlp.{name}_proj": (HIDDEN, WIDTH) for name in ("gate", "up")}
        own["mlp.down_proj"] = (WIDTH, HIDDEN)
        shapes |= {f"model.layers.{i}.{name}": shape for name, shape in own.items()}
    rng = np.random.default_rng(0)
    weights = {f"{name}.weight": rng.normal(size=shape) / 3 for name, shape in shapes.items()}
    stored = {name: value.astype(ml_dtypes.bfloat16) for name, value in weights.items()}
    save_file(stored, tmp_path / "model.safetensors", {"format": "pt"})
    config = {"model_type": "llama", "vocab_size": WORDS, "tie_word_embeddings": True}
    config |= {"hidden_size": WIDTH, "intermediate_size": HIDDEN, "num_hidden_layers": LAYERS}
    config |= {"num_attention_heads": 4, "num_key_value_heads": 2}
    config |= {"rope_theta": 100, "rms_norm_eps": 1e-5}
    (tmp_path / "config.json").write_text(json.dumps(config))
    return tmp_path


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
