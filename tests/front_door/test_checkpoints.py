"""Saving and loading: a run that goes through a checkpoint is the run that did not."""

import dataclasses
import json
import math
import shutil
from pathlib import Path

import fsspec
import numpy as np
import pytest
from numpy.testing import assert_allclose
from safetensors.numpy import load_file

import oarlock as ol
from oarlock.checkpoints import shards
from oarlock.devices.base import tree
from tests.front_door.saved_runs import (
    ADAM,
    batch,
    bits,
    files,
    loss,
    manifest_of,
    train,
    trainer_on,
    undisturbed,
    weights,
)

VERSION_1 = Path(__file__).parent / "version_1"
SHARDED = {"replicas": 2, "shard_optimizer": True}


def assert_resumes(make, folder, batch=batch, saved=2, end=4):
    """`make(seed)` gives a trainer. A fresh one and a used one both go on as the first did."""
    first, fresh = make(0), make(1)
    train(first, saved, batch)
    first.save(folder)
    expected = train(first, end, batch), bits(first.params())
    for trainer in (fresh, first):
        trainer.load(folder)
        assert trainer.steps == saved
        assert (train(trainer, end, batch), bits(trainer.params())) == expected


def assert_close(got, want):
    for ours, theirs in zip(tree.flatten(got)[0], tree.flatten(want)[0], strict=True):
        assert_allclose(ours, theirs, rtol=1e-9)


def test_saving_disturbs_nothing_and_loading_gives_the_same_bits(cluster, tmp_path):
    trainer, other = trainer_on(cluster), trainer_on(cluster, 1)
    losses = train(trainer, 2)
    trainer.save(tmp_path / "new" / "folder", extra={"epoch": 7})
    assert other.load(tmp_path / "new" / "folder") == {"epoch": 7}
    for one in (trainer, other):
        assert (losses + train(one, 5), bits(one.params())) == undisturbed(5)


OPTIMIZERS = {
    "SGD": ol.optim.SGD(0.1),
    "momentum": ol.optim.SGD(0.1, 0.9, weight_decay=0.1),
    "Adam": ADAM,
    "AdamW": ol.optim.AdamW(0.1, decay=lambda path, leaf: leaf.ndim > 1),
}


@pytest.mark.parametrize("options", [{}, SHARDED], ids=["alone", "sharded"])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_each_optimizer_resumes(sim, tmp_path, name, options):
    options = options | {"microbatches": 2, "clip_norm": 0.5}
    assert_resumes(lambda seed: trainer_on(sim, seed, OPTIMIZERS[name], **options), tmp_path)


def test_sharded_state_resumes_on_actors(actors, tmp_path):
    made = []

    def make(seed):
        made.append(trainer_on(actors, seed, **SHARDED))
        return made[-1]

    assert_resumes(make, tmp_path)
    for trainer in made:
        trainer.close()


@pytest.mark.parametrize("options", [{}, SHARDED], ids=["alone", "sharded"])
@pytest.mark.oarlock(gpu=4)
def test_gpus_resume(sim, tmp_path, options):
    assert_resumes(lambda seed: trainer_on(sim, seed, **options), tmp_path)


@pytest.mark.parametrize("options", [{}, SHARDED], ids=["alone", "sharded"])
@pytest.mark.parametrize("lazy", [False, True])
def test_sparse_tables_resume(sim, tmp_path, lazy, options):
    def loss(params, ids):
        return np.mean(np.tanh(ol.embedding(params["table"], ids)) @ params["w"])

    def make(seed):
        params = {"table": batch(seed), "w": np.ones(3)}
        return ol.Trainer(sim, loss, params, ol.optim.Adam(0.1, lazy=lazy), **options)

    assert_resumes(make, tmp_path, lambda number: np.array([number, 0, 7, number + 1]))


@pytest.mark.parametrize("options", [{}, SHARDED], ids=["alone", "sharded"])
@pytest.mark.parametrize("saved", [0, 1, 3])
def test_each_parameter_keeps_its_own_count_of_updates(sim, tmp_path, saved, options):
    def loss(params, inputs):
        x, used = inputs
        return np.mean(np.tanh(x * params["always"] * params[used]))

    def make(seed):
        params = dict(zip(["always", "early", "late", "never"], batch(seed), strict=False))
        return ol.Trainer(sim, loss, params, ADAM, **options)

    turns = ["early", "early", "late", "late", "early"]
    assert_resumes(make, tmp_path, lambda number: (batch(number), turns[number]), saved, 5)


LAYOUTS = {
    "two devices": (2, 0, {}),
    "one device": (1, 0, {"microbatches": 3}),
    "swapped": (3, 1, {"placement": [2, 0], "bucket_bytes": 0}),
    "replicas": (4, 0, {"replicas": 2}),
    "two shards": (4, 0, SHARDED),
    "three shards": (3, 0, {"replicas": 3, "shard_optimizer": True, "bucket_bytes": 64}),
    "empty shards": (7, 0, {"replicas": 7, "shard_optimizer": True, "bucket_bytes": 0}),
}


@pytest.mark.parametrize("first", LAYOUTS)
def test_a_checkpoint_loads_under_any_layout(tmp_path, first):
    def make(layout, seed):
        devices, gpu, options = LAYOUTS[layout]
        return trainer_on(ol.Simulator(devices, gpu=gpu), seed, **options)

    source = make(first, 0)
    train(source, 2)
    source.save(tmp_path)
    saved = bits(source.params())
    train(source, 4)
    for layout in LAYOUTS:
        trainer = make(layout, 1)
        trainer.load(tmp_path)
        assert bits(trainer.params()) == saved
        train(trainer, 4)
        assert_close(trainer.params(), source.params())


@pytest.mark.parametrize("options", [{}, SHARDED], ids=["alone", "sharded"])
@pytest.mark.parametrize("moment", ["fresh", "used", "after gradients"])
def test_what_was_just_loaded_can_be_saved(sim, tmp_path, moment, options):
    first, between, last = trainer_on(sim), trainer_on(sim, 1, **options), trainer_on(sim, 2)
    train(first, 2)
    first.save(tmp_path)
    train(between, 3 * (moment == "used"))
    between.load(tmp_path)
    if moment == "after gradients":
        between.gradients(batch(0))
    between.save(tmp_path)
    last.load(tmp_path)
    train(last, 5)
    assert bits(last.params()) == undisturbed(5)[1]


@dataclasses.dataclass
class Layer:
    weight: np.ndarray
    heads: int


def odd_parameters(seed):
    x = batch(seed)
    return {
        "trained": [x[0].astype(np.float32), x[1].astype(np.float16), np.array(x[2, 0]), 0.5],
        "orders": (np.asfortranarray(x), x[::2, ::-1], x.astype(">f8")),
        "empty": [np.zeros((0, 3)), np.zeros(0, np.complex64)],
        "kinds": [x.astype(kind) for kind in ("?", "i1", "c16", "U3", "S2")],
        "more": [np.array([seed], "M8[s]"), np.array(2**64 - 1 - seed, np.uint64), x * np.nan],
        "rows": ol.SelectedRows([3, seed], x[:2], 9),
        "layer": Layer(x[3], 4),
        **{key: x + n for n, key in enumerate(["", "../up", "a@state", "a", "größe 名", 7, None])},
        **{key: x - n for n, key in enumerate(["__metadata__", "x.y", "a_state", "7", (1, 2)])},
        "x": {"y": x * 2},
    }


@pytest.mark.parametrize("options", [{}, SHARDED], ids=["alone", "sharded"])
@pytest.mark.parametrize("saved", [0, 2])
def test_odd_arrays_and_keys_come_back(sim, tmp_path, saved, options):
    def loss(params, x):
        used = [*params["trained"], *params["orders"], params["empty"][0], params["a@state"]]
        used += [params["a"], params["__metadata__"], params["x"]["y"], params["kinds"][1]]
        return np.mean(x * sum(np.sum(np.tanh(part * 1.0)) for part in used))

    def make(seed):
        return ol.Trainer(sim, loss, odd_parameters(seed), ol.optim.SGD(0.1, 0.9), **options)

    assert_resumes(make, tmp_path, saved=saved)


def test_a_lone_array_is_a_tree(sim, tmp_path):
    def make(seed):
        return ol.Trainer(sim, lambda w, x: np.mean((x * w) ** 2), batch(seed)[0], ADAM)

    assert_resumes(make, tmp_path)


def carrying_loss(params, x):
    with ol.stage(0):
        before = ol.carry("memory", {"sum": np.zeros(3), "seen": np.zeros((0, 3)), "count": 0})
        h = np.tanh(x * params + before["sum"] + np.sum(before["seen"]) + before["count"])
    with ol.stage(1):
        seen = np.concatenate([before["seen"], h[:1]])
        after = {"sum": np.mean(h, 0), "seen": seen, "count": before["count"] + 1}
        ol.copy_cross_scope("memory", after, to_main_scope=True)
        return np.mean(h**2)


@pytest.mark.parametrize("saved", [0, 2])
def test_carried_values_resume(cluster, tmp_path, saved):
    def make(seed):
        placement = [seed, 1 - seed]
        return ol.Trainer(
            cluster, carrying_loss, batch(seed)[0], ADAM, microbatches=2, placement=placement
        )

    assert_resumes(make, tmp_path, saved=saved)


@pytest.mark.oarlock(gpu=4)
def test_carried_values_resume_on_gpus(sim, tmp_path):
    assert_resumes(lambda seed: ol.Trainer(sim, carrying_loss, batch(seed)[0], ADAM), tmp_path)


def keeper_of(cluster, value):
    """A trainer that carries whatever an op makes."""

    def loss(w, x):
        ol.copy_cross_scope("kept", ol.op(lambda _: value)(x), to_main_scope=True)
        return np.mean(x * w)

    return ol.Trainer(cluster, loss, np.ones(3), ADAM)


def test_every_kind_of_carried_value_comes_back(tmp_path):
    value = {
        "numbers": [True, -3, 2**63, 0.1, math.inf, 1j, np.float32(0.1), np.bool_(True)],
        "text": ["größe", "", np.str_("a"), None],
        "arrays": (np.array(1.5), np.asfortranarray(batch(0)), np.ones(2, ">i2"), np.array([""])),
        (1, "key"): [ol.SelectedRows([4, 4], np.ones((2, 3)), 5), {}, [], ()],
    }
    saver, loader = ol.Simulator(1), ol.Simulator(1)
    first, second = keeper_of(saver, value), keeper_of(loader, None)
    first.step(batch(0))
    first.save(tmp_path)
    second.step(batch(0))
    second.load(tmp_path)
    assert bits(loader.devices[0].scope["kept"]) == bits(value)


def test_a_carried_lod_tensor_resumes(sim, tmp_path):
    def loss(w, x):
        before = ol.carry("last", x)
        ol.copy_cross_scope("last", x, to_main_scope=True)
        return np.mean(ol.sequence_pool(before, "max") * ol.sequence_pool(x, "sum") * w)

    def ragged(number):
        return ol.LoDTensor(batch(number), [[0, 1 + number, 8]])

    assert_resumes(lambda seed: ol.Trainer(sim, loss, batch(seed)[0], ADAM), tmp_path, ragged)


@pytest.mark.parametrize("value", [{1}, np.array([None]), np.zeros(1, "i4,f4")], ids=repr)
def test_what_would_need_pickle_is_refused_and_the_last_checkpoint_stays(sim, tmp_path, value):
    trainer = keeper_of(sim, value)
    trainer.save(tmp_path)
    before = files(tmp_path)
    trainer.step(batch(0))
    with pytest.raises(ol.CheckpointError, match=r"'kept' is .* holds only numbers"):
        trainer.save(tmp_path)
    assert files(tmp_path) == before


def test_extra_comes_back_as_json_data(sim, tmp_path):
    trainer, state = trainer_on(sim), np.random.default_rng(0).bit_generator.state
    odd = [None, True, 1.0, 1e-300, math.nan, -math.inf, "größe \U0001f600 \udc80", {"": []}]
    trainer.save(tmp_path, extra={"rng": state, "odd": odd, "numpy": (np.int8(1), np.float32(2))})
    assert repr(trainer.load(tmp_path)) == repr({"rng": state, "odd": odd, "numpy": [1, 2.0]})
    trainer.save(tmp_path)
    assert trainer.load(tmp_path) is None


@pytest.mark.parametrize("extra", [{1: 2}, [np.ones(2)], {"a": {1}}, b"bytes"], ids=repr)
def test_extra_that_is_no_json_is_refused_before_anything_is_written(sim, tmp_path, extra):
    with pytest.raises(TypeError, match="JSON"):
        trainer_on(sim).save(tmp_path / "new", extra=extra)
    assert not (tmp_path / "new").exists()


@pytest.mark.parametrize(
    "url",
    [
        "memory://{}/run",
        "memory://{}/lr[0.1]/",
        "memory://{}/a*b",
        "simplecache::memory://{}/run",
        "file://{}/lr[0.1]",
        "dir::file://{}/run",
        "{}/größe :: [1] ",
        "relative",
        "~/run",
    ],
)
def test_a_checkpoint_may_be_at_any_url(sim, tmp_path, monkeypatch, url):
    monkeypatch.setattr(fsspec.filesystem("memory"), "store", {})
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    url, trainer, other = url.format(tmp_path), trainer_on(sim), trainer_on(sim, 1)
    for steps in (1, 2):
        train(trainer, steps)
        trainer.save(url, extra=steps)
        assert other.load(url) == steps
    train(other, 5)
    assert bits(other.params()) == undisturbed(5)[1]


def test_actors_find_a_relative_path_where_the_driver_does(actors, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with trainer_on(actors) as trainer:
        train(trainer, 1)
        trainer.save("here")
    assert manifest_of(tmp_path / "here")["files"].keys() < files(tmp_path / "here").keys()


def test_saving_again_replaces_our_files_and_no_others(sim, tmp_path):
    theirs = {"notes.txt": b"1", "model.safetensors": b"2", "logs/0123456789abcdef-mark": b"3"}
    theirs["0123456789abcdef-lora-1.safetensors"] = b"4"
    (tmp_path / "logs").mkdir()
    for name, data in theirs.items():
        (tmp_path / name).write_bytes(data)
    trainer = trainer_on(sim)
    for steps in range(3):
        train(trainer, steps)
        trainer.save(tmp_path)
    ours = {"manifest.json", *manifest_of(tmp_path)["files"]}
    assert {name: x for name, x in files(tmp_path).items() if name not in ours} == theirs


def test_the_weights_are_plain_safetensors_by_tree_path(sim, tmp_path, monkeypatch):
    monkeypatch.setattr(shards, "_FILE_BYTES", 130)  # so that no two share a file
    trainer = trainer_on(sim)
    train(trainer, 1)
    trainer.save(tmp_path)
    params, stored = trainer.params(), manifest_of(tmp_path)["parameters"]
    found = {name: load_file(tmp_path / x["tensor"]["file"]) for name, x in stored.items()}
    wanted = {"in.w": params["in"]["w"], "in.b": params["in"]["b"], "out": params["out"]}
    for name, array in wanted.items():
        assert bits(found[name]) == bits({name: array})
    trainer.load(tmp_path)
    train(trainer, 5)
    assert bits(trainer.params()) == undisturbed(5)[1]


EDITS = {
    "BOM": lambda text: text.encode("utf-8-sig"),
    "UTF-16": lambda text: text.encode("utf-16"),
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    "reindented": lambda text: json.dumps(json.loads(text), indent="\t", sort_keys=True).encode(),
    "unescaped": lambda text: json.dumps(json.loads(text), ensure_ascii=False).encode(),
}


@pytest.mark.parametrize("edit", EDITS)
def test_a_copy_whose_manifest_an_editor_has_saved_loads(sim, tmp_path, edit):
    trainer_on(sim).save(tmp_path / "first", extra="größe")
    manifest = shutil.move(tmp_path / "first", tmp_path / "moved") / "manifest.json"
    manifest.write_bytes(EDITS[edit](manifest.read_text()))
    trainer = trainer_on(sim, 1)
    assert trainer.load(manifest.parent) == "größe"
    assert bits(trainer.params()) == bits(weights())


def test_bad_arguments_are_refused(sim, tmp_path):
    trainer = trainer_on(sim)
    for call in (trainer.save, trainer.load):
        with pytest.raises(TypeError, match="a path or a URL"):
            call(None)
        with pytest.raises(ValueError, match="empty"):
            call("")
        with pytest.raises(ol.CheckpointError, match="nonesuch"):
            call("nonesuch://folder")
    hollow = ol.Trainer(ol.Simulator(2, shapes_only=True), loss, weights(), ADAM)
    with pytest.raises(ValueError, match="no numbers"):
        hollow.save(tmp_path)
    trainer.close()
    with pytest.raises(ol.OarlockError, match="closed"):
        trainer.save(tmp_path)


# Both were saved after two steps on rows of X, from w = [1, 2, 3] and b = 4, with lr 0.5 and
# momentum 0.5. Every number is exact, so they can be checked on paper. Never write them anew.
X = np.array([[1, 2, 4]] * 2, np.float32)


def linear(params, x):
    return np.mean(x @ params["w"] + params["b"])


def linear_and_carrying(params, x):
    total = ol.carry("total", np.zeros(3, np.float32)) + x[0]
    ol.copy_cross_scope("total", total, to_main_scope=True)
    return linear(params, x) + np.sum(total)


@pytest.mark.parametrize(
    ("name", "function", "next_loss"),
    [("sharded", linear, -6.5), ("carried", linear_and_carrying, 14.5)],
    ids=["sharded", "carried"],
)
def test_version_1_stays_readable(sim, name, function, next_loss):
    params = {"w": np.zeros(3, np.float32), "b": np.zeros((), np.float32)}
    trainer = ol.Trainer(sim, function, params, ol.optim.SGD(0.5, momentum=0.5))
    assert trainer.load(VERSION_1 / name) == {"place": [1, 0.5, "größe"]}
    assert (trainer.steps, trainer._seed) == (2, 7)
    assert tree.map_leaves(np.ndarray.tolist, trainer.params()) == {
        "w": [-0.25, -0.5, -2],
        "b": 2.75,
    }
    assert trainer.step(X) == next_loss
    assert tree.map_leaves(np.ndarray.tolist, trainer.params()) == {
        "w": [-1.125, -2.25, -5.5],
        "b": 1.875,
    }


def test_version_1_float16_state_is_widened(sim):
    optimizer = ol.optim.SGD(0.5, momentum=0.5)
    trainer = ol.Trainer(sim, lambda w, x: np.mean(x @ w), np.zeros(2, np.float16), optimizer)
    trainer.load(VERSION_1 / "float16")
    trainer.step(np.array([[1, 2]], np.float16))
    assert trainer.params().tolist() == [-0.25, -0.5]


def test_paths_that_coincide_keep_their_values_whatever_the_dicts_order(sim, tmp_path):
    def trainer_of(params):
        return ol.Trainer(sim, lambda p, x: np.mean(p["a.b"] * x), params, ol.optim.SGD(1))

    trainer_of({"a.b": 1.0, "a": {"b": 2.0}}).save(tmp_path)
    trainer = trainer_of({"a": {"b": 0.0}, "a.b": 0.0})
    trainer.load(tmp_path)
    assert trainer.params() == {"a.b": 1, "a": {"b": 2}}
