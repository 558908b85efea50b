"""`open_safetensors` gives the whole model as it was when opened, or an error."""

import json
import os
import shutil
import socket
import tracemalloc

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from safetensors.numpy import save, save_file

import oarlock as ol

INDEX = "model.safetensors.index.json"
SHARDS = {f"model-0000{i}-of-00003.safetensors": key for i, key in enumerate("abc", 1)}


def write(folder, files, index=None, value=1):
    for name, keys in files.items():
        save_file({key: np.full(2, value) for key in keys}, folder / name)
    if index:
        places = {key: name for name, keys in files.items() for key in keys}
        (folder / index).write_text(json.dumps({"weight_map": places}))


def read(path):
    return {key: np.asarray(lazy[0]).item() for key, lazy in ol.open_safetensors(path).items()}


def test_an_index_is_followed(cluster, tmp_path):
    write(tmp_path, SHARDS, INDEX, value=2)
    write(tmp_path, {"consolidated.safetensors": "ax"})
    for path in tmp_path, tmp_path / INDEX:
        pipe = ol.Pipeline(cluster, lambda p: sum(p.values()), ol.open_safetensors(path))
        assert pipe().tolist() == [6, 6]


@pytest.mark.parametrize("index", [INDEX, None])
@pytest.mark.parametrize("name", SHARDS)
def test_a_missing_shard_is_named(tmp_path, name, index):
    write(tmp_path, SHARDS, index)
    assert read(tmp_path) == dict.fromkeys("abc", 1)
    (tmp_path / name).unlink()
    with pytest.raises(ol.OarlockError, match=name):
        ol.open_safetensors(tmp_path)


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("{", "is no index"),
        ('{"weight_map": []}', "is no index"),
        ('{"weight_map": {"a": 1}}', "is no index"),
        ('{"weight_map": {}}', "lists no tensor"),
        ('{"weight_map": {"b": "a.safetensors"}}', "'b' in a.safetensors, which has no such"),
        ('{"weight_map": {"a": "../a.safetensors"}}', "outside its folder"),
    ],
)
def test_a_bad_index_is_refused(tmp_path, text, problem):
    write(tmp_path, {"a.safetensors": "a"})
    (tmp_path / INDEX).write_text(text)
    with pytest.raises(ol.OarlockError, match=problem):
        ol.open_safetensors(tmp_path)


@pytest.mark.parametrize("plain", [(SHARDS, INDEX), (SHARDS,), ({"model.safetensors": "abc"},)])
@pytest.mark.parametrize(
    "variant",
    [
        ({"model.fp16.safetensors": "abc"}, None),
        ({"model.fp16-00001-of-00001.safetensors": "abc"}, "model.safetensors.index.fp16.json"),
        ({"model-00001-of-00001.fp16.safetensors": "abc"}, "model.fp16.safetensors.index.json"),
    ],
)
def test_a_variant_is_taken_if_it_is_named_or_alone(tmp_path, plain, variant):
    write(tmp_path, *variant, value=2)
    assert read(tmp_path) == dict.fromkeys("abc", 2)
    write(tmp_path, *plain)
    assert read(tmp_path) == dict.fromkeys("abc", 1)
    assert read(tmp_path / (variant[1] or min(variant[0]))) == dict.fromkeys("abc", 2)


def test_only_what_repeats_a_plain_file_is_a_variant(tmp_path):
    write(tmp_path, {"model.safetensors": "a", "model.head.safetensors": "b"})
    assert read(tmp_path) == {"a": 1, "b": 1}
    write(tmp_path, {"other.safetensors": "a"}, "other.safetensors.index.json")
    write(tmp_path, {"model.safetensors": "a"}, INDEX)
    with pytest.raises(ol.OarlockError, match="several indexes"):
        read(tmp_path)
    for index in tmp_path.glob("*.json"):
        index.unlink()
    with pytest.raises(ol.OarlockError, match=r"model\.safetensors and other\.safetensors"):
        read(tmp_path)


@pytest.mark.parametrize("name", ["float8_e4m3fn", "float8_e5m2", "float8_e8m0fnu", "bfloat16"])
def test_narrow_floats(cluster, tmp_path, name):
    if name == "float8_e8m0fnu":
        pytest.importorskip("safetensors", "0.7", "needs a safetensors that writes it")
    weight = np.array([[0.5, 2], [64, 0.125]]).astype(getattr(ml_dtypes, name))
    save_file({"w": weight}, tmp_path / "model.safetensors")
    stored = ol.open_safetensors(tmp_path)["w"]
    assert stored.dtype == weight.dtype
    params = [stored.astype(np.float32).T, stored]
    pipe = ol.Pipeline(cluster, lambda p: p[0].T + p[1].astype(np.float32), params)
    assert pipe().tolist() == [[1, 4], [128, 0.25]]


@pytest.mark.parametrize("in_place", [False, True])
def test_a_file_that_has_changed_is_not_mixed_in(cluster, tmp_path, in_place):
    file = tmp_path / "model.safetensors"
    write(tmp_path, {file.name: "ab"})
    pipe = ol.Pipeline(cluster, lambda p, key: p[key] + 0, ol.open_safetensors(file))
    assert pipe("a").tolist() == [1, 1]
    if not in_place:
        file.unlink()
    file.write_bytes(save({key: np.full(2, 2) for key in "ab"}))
    with pytest.raises(ol.OpError, match="has changed since it was opened"):
        pipe("b")
    assert pipe("a").tolist() == [1, 1]


def test_another_node_may_have_a_copy_but_not_other_numbers(tmp_path, monkeypatch):
    for name, value in [("copy", 1), ("other", 2), ("own", 1)]:
        (tmp_path / name).mkdir()
        write(tmp_path / name, {"model.safetensors": "a"}, value=value)
    os.utime(tmp_path / "copy/model.safetensors", (1, 1))
    stored = ol.open_safetensors(tmp_path / "own")["a"]
    monkeypatch.setattr(socket, "gethostname", lambda: "another")
    shutil.rmtree(tmp_path / "own")
    (tmp_path / "copy").rename(tmp_path / "own")
    assert_array_equal(np.asarray(stored), [1, 1])
    shutil.rmtree(tmp_path / "own")
    (tmp_path / "other").rename(tmp_path / "own")
    with pytest.raises(ol.OarlockError, match="has changed"):
        np.asarray(stored)


def test_a_slice_takes_only_its_own_memory(tmp_path):
    weight = np.arange(1 << 18, dtype=np.float32).reshape(512, 512)
    save_file({"w": weight, "empty": np.ones((0, 2))}, tmp_path / "model.safetensors")
    stored = ol.open_safetensors(tmp_path)
    tracemalloc.start()
    part = np.asarray(stored["w"].astype(float).T[:4])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert_array_equal(part, weight.T[:4])
    assert peak < weight.nbytes / 4
    assert np.asarray(stored["empty"]).shape == (0, 2)
