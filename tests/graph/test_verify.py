"""The verifier runs after every pass, and finds each kind of damage to a graph."""

import numpy as np
import pytest

import oarlock as ol
from oarlock.graph import compile as compiler
from oarlock.graph.verify import InvalidGraphError
from tests.graph.tables import run
from tests.oracles import ragged

X = np.arange(12.0).reshape(4, 3)


def fn(x, sequences):
    kept = x[x > 3]
    final, _ = ol.dynamic_rnn(lambda h, row: (np.tanh(h + row), row), sequences, x)
    return np.exp(np.sin(x)), np.cumsum(x, 0), kept.shape[0], final


BATCH = X, ragged(np.random.default_rng(0), [2, 1, 3, 1], 3)


def op_of(graph, label):
    (found,) = (op for outer in graph.ops for op in outer.with_sub_graphs() if op.label == label)
    return found


def another_dtype(graph):
    op_of(graph, "exp").outputs[0].spec = ol.Spec(op_of(graph, "exp").outputs[0].shape, "f4")


def another_shape(graph):
    op_of(graph, "exp").outputs[0].spec = ol.Spec((5, 3), float)


def another_dtype_in_a_cell(graph):
    op_of(graph, "tanh").outputs[0].spec = ol.Spec(op_of(graph, "tanh").outputs[0].shape, "f4")


def second_producer(graph):
    op_of(graph, "exp").signals = [*op_of(graph, "sin").outputs]


def never_written(graph):
    op_of(graph, "exp").inputs = [ol.VarHandle("stray", op_of(graph, "sin").outputs[0].spec)]


def no_result(graph):
    graph.outputs.append(ol.VarHandle("stray"))


def a_piece_read_with_no_join(graph):
    op_of(graph, "cumsum").inputs = [*op_of(graph, "sin").outputs]


def a_size_that_is_not_awaited(graph):
    graph.outputs[2].producer.waits = []


DAMAGE = {
    another_dtype: "gives .*float64.* and not .*float32",
    another_shape: "gives .* and not",
    another_dtype_in_a_cell: "gives .*float64.* and not .*float32",
    second_producer: "is not the one producer",
    never_written: "reads stray before it is written",
    no_result: "nothing produces the result stray",
    a_piece_read_with_no_join: "from the wrong scope",
    a_size_that_is_not_awaited: "needs the sizes",
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_pass_that_breaks_the_graph_is_caught(sim, monkeypatch, damage):
    monkeypatch.setattr(compiler, "PASSES", [*compiler.PASSES, lambda c: damage(c.graph)])
    with pytest.raises(InvalidGraphError, match=DAMAGE[damage]):
        run(sim, fn, *BATCH, microbatches=2)
