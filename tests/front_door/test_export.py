"""`export` writes the weights for other programs, and never leaves a mix of two models."""

import json

import fsspec
import ml_dtypes
import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import load, save_file

import oarlock as ol
from oarlock.checkpoints import exporting
from oarlock.checkpoints.folder import Folder
from tests.front_door.saved_runs import batch, bits, files, train, trainer_on

pytestmark = pytest.mark.oarlock(devices=2)
SGD, X = ol.optim.SGD(0.5), np.ones((2, 2))
WHOLE, INDEX = "model.safetensors", "model.safetensors.index.json"
SHARDS = [f"model-0000{n}-of-00002.safetensors" for n in (1, 2)]


def exported(folder):
    return {key: np.asarray(lazy) for key, lazy in sorted(ol.open_safetensors(folder).items())}


def flat(trainer):
    params = trainer.params()
    return {"in.b": params["in"]["b"], "in.w": params["in"]["w"], "out": params["out"]}


def holding(cluster, params, **options):
    return ol.Trainer(cluster, lambda p, x: np.mean(x @ p["w"]), params, SGD, **options)


@pytest.mark.parametrize(
    ("options", "names"),
    [({}, [*SHARDS, INDEX]), ({"replicas": 2, "shard_optimizer": True}, [WHOLE])],
)
def test_each_device_writes_its_weights(cluster, tmp_path, options, names):
    with trainer_on(cluster, **options) as trainer:
        train(trainer, 2)
        trainer.export(tmp_path)
        assert bits(exported(tmp_path)) == bits(flat(trainer))
    assert sorted(files(tmp_path)) == names
    with safe_open(tmp_path / names[0], "np") as opened:
        assert opened.metadata() == {"format": "pt"}


def test_an_export_replaces_the_last_and_nothing_else(sim, tmp_path, monkeypatch):
    others = ["config.json", "manifest.json", "model.fp16.safetensors"]
    for name in others:
        (tmp_path / name).write_text("{}")
    trainer = trainer_on(sim)
    trainer.export(tmp_path)  # the driver still has the weights
    assert sorted(files(tmp_path)) == [*others, WHOLE]
    trainer.step(batch(0))
    for limit, count in [(100, 3), (1000, 2)]:
        monkeypatch.setattr(exporting, "SHARD_BYTES", limit)
        trainer.export(tmp_path)
        assert len(files(tmp_path)) == len(others) + count + 1
        assert bits(exported(tmp_path)) == bits(flat(trainer))
    assert json.loads((tmp_path / INDEX).read_text())["metadata"] == {"total_size": 240}
    trainer_on(sim).export(tmp_path)
    assert sorted(files(tmp_path)) == [*others, WHOLE]


@pytest.mark.parametrize("verb", ["stream", "delete", "rename"])
@pytest.mark.parametrize("successes", [0, 1])
def test_a_failed_export_leaves_no_mix(sim, tmp_path, monkeypatch, verb, successes):
    def failing(folder, name, *args):
        if next(countdown, None) is None and (verb != "delete" or name.startswith("model")):
            raise ol.CheckpointError(name, "no space")
        return real(folder, name, *args)

    trainer, real, countdown = trainer_on(sim), getattr(Folder, verb), iter(range(successes))
    train(trainer, 1), trainer.export(tmp_path), train(trainer, 2)
    before = files(tmp_path)
    monkeypatch.setattr(Folder, verb, failing)
    with pytest.raises(ol.CheckpointError, match="no space"):
        trainer.export(tmp_path)
    if verb == "rename":
        with pytest.raises(ValueError, match=r"no safetensors file|lacks the shard"):
            exported(tmp_path)
    else:
        assert files(tmp_path).items() <= before.items()
        assert verb == "delete" or files(tmp_path) == before


def test_a_url(sim, tmp_path):
    trainer, system = trainer_on(sim), fsspec.filesystem("memory")
    for steps in (0, 1):
        train(trainer, steps), trainer.export(f"memory://{tmp_path}")
    assert system.find(str(tmp_path)) == [f"{tmp_path}/{name}" for name in (*SHARDS, INDEX)]
    assert bits(load(system.cat(f"{tmp_path}/{SHARDS[1]}"))["out"]) == bits(flat(trainer)["out"])


@pytest.mark.parametrize("dtype", ["bfloat16", ml_dtypes.bfloat16, np.float16, float])
def test_only_floats_are_converted(sim, tmp_path, dtype):
    params = {
        "a.0.ids": np.arange(3, dtype=np.int8),
        "empty": np.ones((0, 2), np.float32),
        "gain": 0.3,
        "mask": np.array([True, False]),
        "narrow": np.array([1.5, -np.inf], ml_dtypes.bfloat16),
        "w": ol.Lazy((2, 3), np.float32, lambda: np.arange(6.0).reshape(3, 2).T / 7),
    }
    holding(sim, params).export(tmp_path, dtype=dtype)
    arrays = {key: np.asarray(x) for key, x in params.items()}
    wanted = {key: x if x.dtype.kind in "bi" else x.astype(dtype) for key, x in arrays.items()}
    assert bits(exported(tmp_path)) == bits(wanted)


def test_only_trained_leaves_out_what_training_does_not_change(cluster, tmp_path):
    def loss(p, x):
        p["calls"] += 1
        return np.mean(x @ (p["base"] + ol.stop_gradient(p["stopped"]) + p["lora"]))

    save_file({"base": X}, tmp_path / WHOLE)
    params = ol.open_safetensors(tmp_path) | {"stopped": X, "lora": 0 * X, "calls": np.array(0)}
    with ol.Trainer(cluster, loss, params, SGD, frozen=["base"]) as trainer:
        trainer.step(X)
        trainer.export(tmp_path / "adapter", only_trained=True)
        with pytest.raises(ol.CheckpointError, match=r"holds base.*would lose"):
            trainer.export(tmp_path, only_trained=True)
        trainer.export(tmp_path)
    assert bits(exported(tmp_path / "adapter")) == bits({"calls": np.array(1), "lora": -X / 4})
    assert [*exported(tmp_path)] == ["base", "calls", "lora", "stopped"]


@pytest.mark.parametrize(
    ("params", "options", "problem"),
    [
        ({}, {"dtype": np.int8}, "must be a float"),
        ({}, {"dtype": "bf16"}, "must be a float"),
        ({"big": np.array([1, 1e5])}, {"dtype": np.float16}, "big holds 100000.0, which float16"),
        ({"a.b": X, "a": {"b": X}}, {}, "'a.b' is taken"),
        ({"z": X * 1j}, {}, "z is complex128"),
        ({"s": ol.SelectedRows([0], [1.0], 3)}, {}, "safetensors cannot hold"),
    ],
)
def test_what_cannot_be_exported_is_named(sim, tmp_path, params, options, problem):
    with pytest.raises(ol.OarlockError, match=problem):
        holding(sim, {"w": X} | params).export(tmp_path, **options)
    assert not files(tmp_path)
