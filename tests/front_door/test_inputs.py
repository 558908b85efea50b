"""Values and names as people really pass them give the clean result, or an error with the cause."""

import collections
import enum
import json
import re
import subprocess
from xml.dom import minidom

import numpy as np
import pytest

import oarlock as ol
from oarlock.devices.base import limits
from tests.graph.tables import run, trainer_of

X = np.arange(12.0).reshape(4, 3) % 2 * [0.5, 1, -3]
ONES = np.ones((4, 3))


@pytest.fixture
def pandas():
    return pytest.importorskip("pandas", reason="needs pandas")


def assert_taken_for_x_at_every_door(sim, value):
    given = ol.op(lambda x: value, out=lambda x: x)
    doors = {
        "argument": run(sim, np.positive, value, microbatches=2),
        "parameter": run(sim, np.positive, params=value),
        "lazy": run(sim, np.positive, params=ol.Lazy(X.shape, float, lambda: value)),
        "constant": run(sim, lambda x: np.where(x > 0, value, 0), ONES),
        "table": run(sim, lambda ids: ol.embedding(value, ids), np.arange(4)),
        "carried": run(sim, lambda x: x * ol.carry("first", value), ONES),
        "op": run(sim, given, ONES),
        "plain op": given(ONES),
        "sequences": ol.LoDTensor.from_sequences([value]).data,
        "rows": ol.SelectedRows(range(4), value, 4).to_dense(),
    }
    for door, got in doors.items():
        assert type(got) is np.ndarray, door
        np.testing.assert_array_equal(got, X, door, strict=True)

    tilted = ol.op(lambda w: w, out=lambda w: w, grad=lambda g, w: value)
    trainer = trainer_of(sim, lambda w, x: tilted(w).sum() * x.mean(), value)
    trainer.step(ONES)
    np.testing.assert_allclose(trainer.params(), 0.9 * X, strict=True)
    np.testing.assert_array_equal(run(sim, np.positive, value), X)  # it is still the caller's


def test_numpys_own_arrays(sim, tmp_path):
    np.save(tmp_path / "a b.npy", X)
    for value in (
        np.load(tmp_path / "a b.npy", mmap_mode="r"),
        np.ndarray(X.shape, float, b"?" + X.tobytes(), 1),  # read-only, and not aligned
        np.asfortranarray(X),
        X[::-1].repeat(2, 1)[::-1, ::2],
        X.astype(">f8"),
    ):
        assert_taken_for_x_at_every_door(sim, value)


def test_tables(sim, pandas):
    table = pandas.DataFrame(X, index=[3, 1, 2, 0])
    for value in (table, table.astype("Float64"), table.astype({1: bool})):
        assert_taken_for_x_at_every_door(sim, value)


def test_tensors(sim, torch):
    with_a_graph = torch.tensor(X.T.copy(), requires_grad=True).T
    with_a_pending_sign = (torch.tensor(-X) * 1j).conj().imag
    for value in (with_a_graph, with_a_pending_sign):
        assert_taken_for_x_at_every_door(sim, value)


def test_a_table_may_stand_left_of_a_traced_value(sim, pandas):
    table = pandas.DataFrame(X)
    got = run(sim, lambda x: (table - x, table[1].to_frame() * x), ONES)
    np.testing.assert_array_equal(got, [X - 1, X[:, 1:2] * ONES])


def test_a_tensor_that_numpy_cannot_hold_is_named(sim, torch):
    with pytest.raises(ol.OarlockError, match="to_dense"):
        run(sim, np.sin, torch.ones(2).to_sparse())


def test_a_mask_is_never_dropped(sim):
    masked = np.ma.masked_less(X, 0)
    for attempt in (
        lambda: run(sim, ol.op(lambda x: masked, out=lambda x: x), X),
        lambda: run(sim, np.sin, params=ol.Lazy(X.shape, float, lambda: masked)),
        lambda: ol.SelectedRows(range(4), masked, 4),
        lambda: ol.LoDTensor(masked, [[0, 4]]),
    ):
        with pytest.raises(ol.OarlockError, match="would lose its mask"):
            attempt()


@pytest.mark.filterwarnings("ignore::PendingDeprecationWarning")
def test_a_matrix_is_refused_wherever_the_plain_call_would_see_it(cluster):
    matrix = np.eye(3).view(np.matrix)
    for attempt in (
        lambda: run(cluster, lambda a: a * a, matrix),
        lambda: run(cluster, lambda a: a * a, ol.whole(matrix)),
        lambda: run(cluster, lambda p: p["a"] * p["a"], params={"a": matrix}),
        lambda: run(cluster, lambda x: x * matrix, X[:3]),
        lambda: run(cluster, lambda x: matrix * x, X[:3]),
        lambda: run(cluster, lambda x: (x @ matrix) * x, X[:3]),
    ):
        with pytest.raises(ol.OarlockError, match="is its matrix product"):
            attempt()
    given = ol.op(lambda x: matrix, out=lambda x: x)
    np.testing.assert_array_equal(run(cluster, lambda x: given(x) * x, X[:3]), np.eye(3) * X[:3])


def test_tables_whose_labels_disagree_are_refused(cluster, pandas):
    table = pandas.DataFrame(X, columns=[*"uvw"])
    swapped, means = table[[*"vuw"]], table.mean()
    pipe = ol.Pipeline(cluster, lambda a, b: a - b)
    for a, b in [(table, table), (table, means), (table["u"], table["w"])]:
        np.testing.assert_array_equal(pipe(a, b), a - b)
    for a, b in [
        (table, swapped),
        (table, ol.whole(swapped)),
        (table, table.set_axis([*"abc"], axis=1)),
        (table, table[["u"]]),
        (table, table[::-1]),
        (swapped, means),
        (table["u"], table["w"][::-1]),
        (means, means.set_axis([*"abc"])),
        (ol.Microbatches([table, swapped]), 1.0),
    ]:
        with pytest.raises(ValueError, match="labels of two tables disagree"):
            pipe(a, b)


def test_a_table_must_agree_with_parameters_and_constants_in_every_call(sim, pandas):
    table = pandas.DataFrame(X, columns=[*"uvw"])
    means = table.mean()
    for pipe in ol.Pipeline(sim, lambda x: x - means), ol.Pipeline(sim, lambda p, x: x - p, means):
        for _ in range(2):
            np.testing.assert_array_equal(pipe(table), table - means)
            with pytest.raises(ValueError, match=r"\['v', 'u', 'w'\] against \['u', 'v', 'w'\]"):
                pipe(table[[*"vuw"]])


@pytest.mark.parametrize("rows", [3, 4])
def test_features_and_targets_have_labels_of_their_own(sim, pandas, rows):
    table = pandas.DataFrame(X, columns=[*"uvw"])[:rows][::-1]
    means, targets = table.mean(), table["w"].rename("y")
    pipe = ol.Pipeline(sim, lambda x, y: (x - means).sum(1) - y.ravel())
    for y in targets, targets.to_frame():
        np.testing.assert_allclose(pipe(table, y), (table - means).sum(axis=1) - targets)


def test_parameters_that_would_never_be_trained_are_refused(tmp_path, sim):
    class Model:
        def __init__(self):
            self.w = ONES

    np.savez(tmp_path / "w.npz", w=ONES)
    with np.load(tmp_path / "w.npz") as saved:
        for params, cause in [
            (saved, "params is a NpzFile"),
            ({"b": 1.0, "inner": collections.ChainMap({"w": [ONES]})}, "inner is a ChainMap"),
            (Model(), r"params is a Model"),
        ]:
            with pytest.raises(TypeError, match=cause):
                trainer_of(sim, np.mean, params)
        assert run(sim, lambda p, x: (p["w"] * x).sum(), X, params=saved) == X.sum()


def test_a_list_is_a_tree_and_its_errors_say_so(sim, monkeypatch):
    def loss(w, x, y):
        return np.mean((x @ w - y) ** 2)

    w, labels = np.ones(3), [1, 0, 2, 1]
    assert trainer_of(sim, loss, w).step(X.tolist(), labels) == loss(w, X, labels)
    trainer = trainer_of(sim, loss, w, microbatches=2)
    assert trainer.step(X, labels) == pytest.approx(loss(w, X, labels))
    with pytest.raises(ol.TraceError, match="unpack it"):
        trainer.step([X, np.array(labels)])
    assert trainer.evaluate(X, range(4)) == pytest.approx(loss(trainer.params(), X, range(4)))
    monkeypatch.setattr(limits, "ARGUMENTS", limits.ARGUMENTS._replace(most=15))
    with pytest.raises(ValueError, match=r"15 arrays and numbers.* 16 is past.*np.array"):
        trainer.step(X.tolist(), labels)
    listed = ol.op(lambda w: w, out=lambda w: w, grad=lambda g, w: [g.tolist()])
    with pytest.raises(ol.OpError, match="A list is not taken for an array"):
        trainer_of(sim, lambda w, x: np.mean(x @ listed(w)), w).step(X)


def test_a_part_of_a_complex_array_cannot_be_assigned(sim):
    def fn(x):
        z = x * 1j
        z.real = x

    with pytest.raises(ol.TraceError, match=re.escape("write `z = x + 1j * z.imag`")):
        run(sim, fn, X)


NAMES = ["a'b\"", "a.b", "é", "e\u0301", "a\n1/0", "a\r1/0", "", "\\", "{x}%s", "<b>&amp;", "\0"]
NAMES += ["__metadata__", "xp", "main", "class", "0"]
KEYS = [*NAMES, "a@state", 0, 1.5, None, (1, "a"), b"x", enum.Enum("Layer", "FIRST").FIRST]


def named_loss(params, batch):
    with ol.stage(0):
        parts = [batch[key] @ params[key] * (1 + i) for i, key in enumerate(KEYS)]
    with ol.stage(1):
        for i, name in enumerate(NAMES):
            function = lambda x: x / 2  # noqa: E731
            function.__name__ = name
            parts[i] = ol.op(function, out=lambda x: x, grad=lambda g, x: g / 2, rowwise=True)(
                parts[i]
            )
            ol.metric(name, np.mean(parts[i]))
        return np.mean(sum(parts))


def test_names_stay_names_in_code_files_and_pictures(sim, tmp_path):
    params = {key: np.full(3, float(i)) for i, key in enumerate(KEYS)}
    batch = dict.fromkeys(KEYS, X)
    trainer = trainer_of(sim, named_loss, params, microbatches=2)
    with sim.profile() as profile:
        assert trainer.step(batch) == pytest.approx(named_loss(params, batch))
    assert list(trainer.metrics) == NAMES

    folder = tmp_path / "run [1] #é %20*"
    trainer.save(folder, extra={'é\n"': np.int64(1)})
    other = trainer_of(sim, named_loss, params)
    assert other.load(folder) == {'é\n"': 1}
    for i, key in enumerate(KEYS):
        slope = (1 + i) / (2 if i < len(NAMES) else 1)
        np.testing.assert_allclose(other.params()[key], i - 0.1 * slope * X.mean(0))

    profile.save(folder / "a b.json")
    assert json.loads((folder / "a b.json").read_bytes())["traceEvents"]
    try:
        svg = subprocess.check_output(["dot", "-Tsvg"], input=trainer.graph.dot().encode())
    except FileNotFoundError:
        pytest.skip("the rest needs Graphviz")
    texts = minidom.parseString(svg).getElementsByTagName("text")
    assert {"<b>&amp;", "a'b\"", "\\"} <= {text.firstChild.data for text in texts}
