"""Programs that check their own results, each open to some bug in the runtime."""

import numpy as np
import pytest

import oarlock as ol
from tests.simulator.models import mlp_data, mlp_loss, mlp_trainer

X = np.arange(8.0).reshape(4, 2) / 8


class Produce(ol.OpHandle):
    def run(self, x):
        return x + 1


class Consume(Produce):
    pass


class Rewrite(Produce):
    pass


def chain(sim):
    def fn(x):
        with ol.stage(0):
            h = np.sin(x)
        with ol.stage(1):
            return np.cos(h)

    np.testing.assert_array_equal(ol.Pipeline(sim, fn, microbatches=2)(X), fn(X))


def two_sources(sim):
    def fn(x):
        with ol.stage(0):
            a = np.sin(x)
        with ol.stage(1):
            b = np.exp(x)
        with ol.stage(2):
            return a - b

    np.testing.assert_array_equal(ol.Pipeline(sim, fn)(X), fn(X))


def two_in_a_message(sim):
    def fn(x):
        with ol.stage(0):
            a, b = np.sin(x), np.exp(x)
        with ol.stage(1):
            return a - b

    np.testing.assert_array_equal(ol.Pipeline(sim, fn)(X), fn(X))


def there_and_back(sim):
    def fn(x):
        for stage, function in zip((0, 1, 0, 1), (np.sin, np.cos, np.exp, np.tanh), strict=True):
            with ol.stage(stage):
                x = function(x)
        return x

    np.testing.assert_array_equal(ol.Pipeline(sim, fn)(X), fn(X))


def read_twice(sim):
    def fn(x):
        with ol.stage(0):
            h = np.sin(x)
            g = np.exp(h) * 2
        with ol.stage(1):
            g = np.tanh(g)
        with ol.stage(0):
            return np.maximum(g, h)

    np.testing.assert_array_equal(ol.Pipeline(sim, fn)(X), fn(X))


def received_and_read_twice(sim):
    def fn(x):
        with ol.stage(0):
            h = np.sin(x)
        with ol.stage(1):
            g = np.exp(h)
        with ol.stage(2):
            g = np.tanh(g)
        with ol.stage(1):
            return np.maximum(g, h)

    np.testing.assert_array_equal(ol.Pipeline(sim, fn)(X), fn(X))


def write_after_read(sim):
    graph = ol.Graph()
    graph.input("x")
    graph.add(Produce(), "x", "a", stage=0)
    graph.add(Consume(), "a", "b", stage=1)
    graph.add(Rewrite(), "x", "a", stage=2)
    np.testing.assert_array_equal(sim.run(graph, {"x": X}, ["b", "a"]), [X + 2, X + 1])


def ordered_by_hand(sim):
    graph = ol.Graph()
    graph.input("x")
    graph.order(graph.add(Produce(), "x", "a", stage=0), graph.add(Consume(), "x", "b", stage=1))
    np.testing.assert_array_equal(sim.run(graph, {"x": X}, ["a", "b"]), [X + 1, X + 1])


@ol.op(out=lambda x: x, rowwise=True)
class Tally:
    def __init__(self):
        self.calls = 0

    def __call__(self, x):
        self.calls += 1
        return x * 0 + self.calls


def stateful(sim):
    tally = Tally()

    def fn(x):
        with ol.per_microbatch():
            with ol.stage(0):
                x = tally(x)
            with ol.stage(1):
                x = x + 0
            with ol.stage(0):
                return x * 10 + tally(x)

    assert ol.Pipeline(sim, fn, microbatches=2)(np.zeros(2)).tolist() == [12, 34]


def carried(sim):
    def fn(x):
        with ol.stage(0):
            h = ol.carry("h", np.zeros(2)) + x
        with ol.stage(1):
            ol.copy_cross_scope("h", np.sum(h, 0))
            return h * 1

    np.testing.assert_array_equal(ol.Pipeline(sim, fn, microbatches=4)(X), np.cumsum(X, 0))


def training(sim):
    trainer, x = mlp_trainer(sim, 3, microbatches=2)
    assert trainer.step(x) == pytest.approx(mlp_loss(*mlp_data(3)))


def read_twice_in_a_segment(sim):
    def fn(x):
        h = np.sin(x)
        return np.maximum(np.exp(h), h)

    np.testing.assert_array_equal(ol.Pipeline(sim, fn)(X), fn(X))
