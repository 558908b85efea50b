"""State that a function reaches by other ways than a name: files, identities, and within values."""

import enum
import io
import json
import os
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import numpy as np
import pytest
from scipy import interpolate, sparse

import oarlock as ol
from tests.graph.tables import assert_same, each, trainer_of

V = np.array([1.0, 2.0, 4.0, 8.0])


def a_text_file(folder):
    (path := folder / "scale").write_text("1")

    def fn(x):
        with open(f"{folder}/scale") as file:
            return x * json.load(file)

    return fn, lambda: path.write_text("2")


def a_file_of_arrays(folder):
    np.save(path := folder / "scale.npy", V)
    return (lambda x: x * np.load(path)), lambda: np.save(path, -V)


def a_mapped_file(folder):
    V.tofile(path := folder / "scale")
    return (lambda x: x * np.array(np.memmap(path, float, "r"))), lambda: (-V).tofile(path)


def whether_a_file_exists(folder):
    return (lambda x: -x if (folder / "flag").exists() else x), (folder / "flag").touch


def a_folders_names(folder):
    return (lambda x: x * len(os.listdir(folder))), (folder / "one").touch


def a_database(folder):
    database = sqlite3.connect(":memory:")

    def fn(x):
        return x * database.execute("pragma user_version").fetchone()[0]

    return fn, lambda: database.execute("pragma user_version = 2")


def another_thread(folder):
    config = {"scale": 1}

    def fn(x):
        with ThreadPoolExecutor(1) as pool:
            return x * pool.submit(lambda: config["scale"]).result()

    return fn, lambda: config.update(scale=2)


def an_enums_value(folder):
    kind = enum.Enum("Kind", {"A": [1.0], "B": [3.0]})
    return (lambda x: x * kind.A.value[0]), lambda: kind.A.value.insert(0, 2.0)


def an_enums_attribute(folder):
    kind = enum.IntEnum("Kind", ["A"])
    kind.A.gain = 1
    return (lambda x: x * kind["A"].gain), lambda: setattr(kind.A, "gain", 2)


def an_object_in_an_array(folder):
    table = np.array([{"gain": 1}, None])
    return (lambda x: x * table[0]["gain"]), lambda: table[0].update(gain=2)


def an_array_in_an_array(folder):
    ragged = np.array([np.ones(4), np.ones(2)], object)
    return (lambda x: x * np.sqrt(ragged[0])), lambda: ragged[0].fill(4)


def a_number_at_an_old_address(folder):
    table = np.array([float("1.5")], object)

    def change():
        table[0] = None
        table[0] = float("2.5")

    return (lambda x: x * table[0]), change


def an_arrays_shape(folder):
    table = np.zeros((2, 2))
    return (lambda x: x * table.shape[0]), lambda: table.resize(4, refcheck=False)


def a_mask(folder):
    table = np.ma.array(V, mask=[0, 0, 0, 1])
    return (lambda x: x * table.filled(0)), lambda: table.mask.fill(False)


def a_sparse_matrix(folder):
    matrix = sparse.csr_array(np.eye(4))
    return (lambda x: matrix.toarray() @ x), lambda: matrix.data.fill(2)


def a_polynomial(folder):
    polynomial = np.polynomial.Polynomial([1.0, 2.0])
    return (lambda x: x * polynomial(2.0)), lambda: polynomial.coef.fill(3)


def a_tables_labels(folder):
    pandas = pytest.importorskip("pandas")
    table = pandas.DataFrame({"a": [1.0], "b": [2.0]}, pandas.interval_range(0, 1))
    return (lambda x: x * table["a"].iloc[0]), lambda: setattr(table, "columns", ["b", "a"])


def a_spline(folder):
    spline = interpolate.CubicSpline([0, 1, 2], [1, 2, 5])
    return (lambda x: x * spline(0.5)), lambda: spline.c.fill(2)


def a_buffer(folder):
    view = memoryview(bytearray(b"1"))
    return (lambda x: x * view[0]), lambda: view.__setitem__(0, 2)


def a_record(folder):
    record = np.ones(1, [("gain", float)])[0]
    return (lambda x: x * record["gain"]), lambda: record.__setitem__("gain", 2)


def a_bound_method(folder):
    total = (table := np.ones(2)).sum
    return (lambda x: x * total()), lambda: table.fill(2)


def a_reloaded_function(folder):
    def layer(x):
        return np.asarray(x) * 1

    return (lambda x: layer(x)), lambda: setattr(layer, "__code__", (lambda x: -x).__code__)


def a_stream(folder):
    stream = io.StringIO()
    return (lambda x: x * len(stream.getvalue())), lambda: stream.write("a")


FILES = [a_text_file, a_file_of_arrays, a_mapped_file, whether_a_file_exists, a_folders_names]
WITHIN = [an_enums_value, an_enums_attribute, an_object_in_an_array, an_array_in_an_array]
WITHIN += [a_number_at_an_old_address, an_arrays_shape, a_mask, a_sparse_matrix, a_polynomial]
WITHIN += [a_tables_labels, a_spline, a_buffer, a_record, a_bound_method, a_reloaded_function]


def assert_change_is_seen(cluster, fn, change):
    with ol.Pipeline(cluster, fn) as pipe:
        for _ in range(3):
            assert_same(pipe(V), before := fn(V))
        change()
        assert not np.array_equal(fn(V), before)
        assert_same(pipe(V), fn(V))


@each([*FILES, a_stream, a_database, another_thread])
def test_what_no_guard_can_see_is_read_in_each_call(sim, tmp_path, caplog, fn):
    assert_change_is_seen(sim, *fn(tmp_path))
    (warning,) = caplog.messages
    assert "every call traces it again" in warning
    assert __file__ in warning


def test_a_loss_follows_a_file(cluster, tmp_path):
    scaled, change = a_text_file(tmp_path)
    trainer = trainer_of(cluster, lambda w, x: scaled(w * x).sum(), 1.0)
    assert trainer.gradients(V)[1] == V.sum()
    change()
    assert trainer.gradients(V)[1] == 2 * V.sum()


def test_a_file_that_is_cached_or_only_written_is_not_read_again(sim, tmp_path, caplog):
    np.save(tmp_path / "scale.npy", V)
    load = cache(lambda: np.load(tmp_path / "scale.npy"))

    def fn(x):
        with open(tmp_path / "log", "a") as log:
            log.write("x")
        return x * load()

    with ol.Pipeline(sim, fn) as pipe:
        pipe(V), pipe(V)
        traces = (tmp_path / "log").read_text()
        assert_same(pipe(V), V * V)
    assert (tmp_path / "log").read_text() == traces
    assert not caplog.messages


@each(WITHIN)
def test_a_change_within_a_value_is_seen(sim, tmp_path, caplog, fn):
    assert_change_is_seen(sim, *fn(tmp_path))
    assert not caplog.messages


def test_a_change_within_an_argument_is_seen(sim):
    kind, table = enum.Enum("Kind", {"A": [1.0]}), np.array([{"gain": 1}])

    def fn(x, member, objects):
        return x * member.value[0] * objects[0]["gain"]

    with ol.Pipeline(sim, fn) as pipe:
        for change in (
            lambda: 0,
            lambda: kind.A.value.insert(0, 2),
            lambda: table[0].update(gain=3),
        ):
            change()
            assert_same(pipe(V, kind.A, ol.static(table)), fn(V, kind.A, table))


class Token:
    pass


W, TOKEN, BATCH = V.copy(), Token(), {"x": V}


def by_a_local_name(a, b):
    known = W
    return V * (a is known)


IDENTITIES = [
    (lambda a, b: a + b if a is b else a * b, [(V, W), (V, V), (W, V), (W, W)]),
    (lambda a, b: a + b if a is b else a * b, [(V, V), (V, W)]),
    (lambda a, b: a * (1 + (id(a) == id(b["x"]))), [(V, BATCH), (W, BATCH)]),
    (lambda a, b: a["x"] * (1 + (a is b)), [(BATCH, BATCH), (BATCH, {"x": V})]),
    (lambda a, b: a * (1 + (b is W)), [(V, V), (V, W), (V, W.copy())]),
    (lambda a, b: a * (1 + (b is TOKEN)), [(V, TOKEN), (V, Token()), (V, TOKEN)]),
    (lambda a, b: a * (1 + (b is BATCH)), [(W, {"x": V}), (W, BATCH)]),
    (lambda a, b: V * (a is b), [(Token(), Token()), (TOKEN, TOKEN), (Token(), Token())]),
    (by_a_local_name, [(V, 1), (W, 1)]),
]


@pytest.mark.parametrize(("fn", "calls"), IDENTITIES, ids=range(len(IDENTITIES)))
def test_is_answers_as_in_the_plain_call(sim, fn, calls):
    with ol.Pipeline(sim, fn, microbatches=2) as pipe:
        for args in calls * 2:
            assert_same(pipe(*args), fn(*args))


def test_a_loss_can_tell_self_attention(cluster):
    def loss(w, query, key):
        return np.sum(w * query * (2 if key is query else key))

    trainer = trainer_of(cluster, loss, 1.0, microbatches=2)
    assert trainer.gradients(V, V)[1] == 2 * V.sum()
    assert trainer.gradients(V, W)[1] == V @ W
