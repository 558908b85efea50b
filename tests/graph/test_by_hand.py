import numpy as np
import pytest

import oarlock as ol


class Scale(ol.OpHandle):
    def __init__(self, factor):
        self.factor = factor

    def run(self, x):
        return x * self.factor

    def infer(self, x):
        return x

    def grad(self, index, g, out, x):
        return g * self.factor


class Add(ol.OpHandle):
    def run(self, *values):
        return sum(values)


class Log(ol.OpHandle):
    def __init__(self, path, word):
        self.path, self.word = path, word

    def run(self, *values):
        with open(self.path, "a") as file:
            file.write(self.word)
        return 0


def test_each_write_makes_a_version(cluster):
    graph = ol.Graph()
    x = graph.input("x")
    first = graph.add(Scale(2), [x], "h", stage=0)
    second = graph.add(Scale(3), ["h"], "h", stage=2)
    assert [(v.name, v.version) for v in (first, second)] == [("h", 0), ("h", 1)]
    assert first.readers == [second.producer]
    values = cluster.run(graph, {"x": np.ones(2)}, [first, "h"])
    assert [value.tolist() for value in values] == [[2, 2], [6, 6]]


def test_a_writer_waits_for_the_last_versions_writer_and_readers(cluster, tmp_path):
    graph = ol.Graph()
    graph.add(Log(tmp_path / "log", "a"), [], "h", stage=3)
    graph.add(Log(tmp_path / "log", "b"), [], "h", stage=2)
    graph.add(Log(tmp_path / "log", "c"), ["h"], [], stage=1)
    last = graph.add(Log(tmp_path / "log", "d"), [], "h", stage=0)
    assert [type(edge) for edge in last.producer.waits] == [ol.DummyVarHandle] * 2
    cluster.run(graph)
    assert (tmp_path / "log").read_text() == "abcd"


def test_a_dummy_edge_may_reverse_the_order_of_adding_but_not_make_a_cycle(sim, tmp_path):
    graph = ol.Graph()
    a, b = (graph.add(Log(tmp_path / "log", word), stage=i) for i, word in enumerate("ab"))
    graph.order(b, a)
    sim.run(graph)
    graph.order(a, b)
    with pytest.raises(ol.ScheduleError, match="cycle"):
        sim.run(graph)
    assert (tmp_path / "log").read_text() == "ba"


def test_gather_and_copy_cross_scope_handles(cluster):
    graph = ol.Graph()
    zero = graph.constant(ol.SelectedRows([], np.zeros((0, 1)), 4))
    seen = graph.add(ol.CarryOpHandle("seen"), [zero], stage=0)
    graph.add(ol.GatherOpHandle(), [seen, graph.input("part")], "all", stage=1)
    graph.add(ol.CopyCrossScopeOpHandle("seen", to_main_scope=True), ["all"], stage=2)
    parts = [ol.SelectedRows([row], np.ones((1, 1)), 4) for row in (3, 1, 3)]
    first = cluster.run(graph, {"part": ol.Microbatches(parts[:2])}, "all")
    second = cluster.run(graph, {"part": parts[2]}, "all")
    assert [result.rows.tolist() for result in (*first, second)] == [[3], [3, 1], [3, 1, 3]]


def test_a_subclass_works_plain_traced_and_differentiated(sim):
    def loss(w, x):
        return np.mean(ol.bind(Scale(3), x * w))

    trainer = ol.Trainer(sim, loss, np.array(2.0), ol.optim.SGD(0.1), microbatches=2)
    assert trainer.gradients(np.ones(4)) == (loss(2.0, np.ones(4)), 3)


def test_an_error_names_the_line_that_added_the_op(sim):
    graph = ol.Graph()
    graph.add(Add(), [graph.input("a"), graph.input("b")], "sum", stage=1)
    with pytest.raises(ol.OpError, match=r"(?s)cpu:1.*graph\.add\(Add\(\)"):
        sim.run(graph, {"a": np.ones(2), "b": np.ones(3)}, "sum")
    assert sim.run(graph, {"a": 1, "b": 2}, "sum") == 3


@pytest.mark.parametrize(
    ("feed", "fetch", "message"),
    [
        ({}, "y", "lacks 'x'"),
        ({"z": 1}, "y", "no input 'z'"),
        ({"x": np.ones(2)}, "z", "no variable 'z'"),
        ({"x": np.ones((2, 2))}, "y", r"fed float64\[2, 2\]"),
    ],
)
def test_bad_feeds_and_fetches(sim, feed, fetch, message):
    graph = ol.Graph()
    graph.add(Scale(2), [graph.input("x", ol.Spec((None,), float))], "y")
    with pytest.raises(ValueError, match=message):
        sim.run(graph, feed, fetch)


def test_a_traced_graph_is_made_of_the_same_handles(sim):
    def fn(x):
        with ol.stage(0):
            h = x + 1
            h *= 2
        with ol.stage(1):
            return ol.gather([h, x])

    pipe = ol.Pipeline(sim, fn)
    pipe(np.ones(2))
    (gather,) = [op for op in pipe.graph.ops if isinstance(op, ol.GatherOpHandle)]
    h = gather.inputs[0]
    assert (h.version, str(h.place), str(h.producer.inputs[0].place)) == (1, "cpu:1", "cpu:0")
