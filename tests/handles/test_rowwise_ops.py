"""Which rows an `@ol.op` is given: all at once, or with `rowwise=True` a micro-batch's."""

import numpy as np
import pytest
from scipy import signal

import oarlock as ol
from tests.graph.tables import assert_same, run, run_split, trainer_of
from tests.oracles import assert_as_plain, assert_gradients

X = np.arange(14.0).reshape(7, 2)


def rows_given(x):
    return np.full(len(x), len(x))


def a_number_a_row(x, *_):
    return ol.Spec((x.shape[0],), int)


@pytest.mark.parametrize(("rowwise", "want"), [(False, [7] * 7), (True, [2] * 6 + [1])])
def test_only_a_rowwise_op_is_split(cluster, rowwise, want):
    op = ol.op(rows_given, out=a_number_a_row, rowwise=rowwise)
    assert run(cluster, op, X, microbatches=2, replicas=2).tolist() == want


def test_only_arguments_whose_first_size_out_uses_are_split(sim):
    op = ol.op(lambda x, w: rows_given(x) * 10 + len(w), out=a_number_a_row, rowwise=True)
    pipe = ol.Pipeline(sim, lambda w, x: op(x, w), X, microbatches=2)
    assert pipe(X).tolist() == [47] * 4 + [37] * 3


@pytest.mark.parametrize("out", [None, ol.Spec((None,), int), ol.Spec((7,), int)], ids=str)
def test_a_result_that_does_not_show_the_rows_gets_the_whole_batch(sim, out):
    assert run(sim, ol.op(rows_given, out=out, rowwise=True), X, microbatches=2).tolist() == [7] * 7


def test_per_microbatch_calls_any_op_for_each_piece(sim):
    def fn(x):
        with ol.per_microbatch():
            return ol.op(len)(x)

    assert run(sim, fn, X, microbatches=4).tolist() == [2, 2, 2, 1]


def test_a_filter_runs_over_the_whole_signal(sim):
    running = ol.op(lambda x: signal.lfilter([1], [1, -1], x), out=lambda x: x)
    assert_as_plain(sim, running, X[:, 0], want=np.cumsum(X[:, 0]))


def test_rows_that_an_op_loads_may_be_mixed(sim):
    load = ol.op(lambda ids: X[ids, 0], out=ol.Spec((None,), float))

    def loss(p, ids):
        h = load(ids) * p["w"]
        return np.mean((h - h.mean()) ** 2)

    assert_gradients(sim, loss, {"w": np.ones(())}, np.arange(7))


def test_the_gradient_of_an_op_that_mixes_rows_sees_them_all(sim):
    reverse = ol.op(lambda x: x[::-1], out=lambda x: x, grad=lambda g, x: g[::-1])
    assert_gradients(sim, lambda p, x: np.mean(reverse(x * p["w"]) * x), {"w": np.ones(2)}, X)


class Numbering:
    """Each row gets the number of the call that saw it."""

    calls = 0

    def __call__(self, x):
        self.calls += 1
        return x * 0 + self.calls


@pytest.mark.parametrize(("rowwise", "want"), [(False, [1] * 5), (True, [1, 1, 2, 2, 3])])
def test_a_rowwise_instance_sees_the_micro_batches_in_order(cluster, rowwise, want):
    numbering = ol.op(Numbering, out=lambda x: x, rowwise=rowwise)()
    assert run(cluster, numbering, np.zeros(5), microbatches=3).tolist() == want


class Scale:
    def __init__(self, factor):
        self.factor = factor

    def __call__(self, x):
        return x * self.factor


@pytest.mark.parametrize("rowwise", [False, True])
def test_a_class_needs_one_replica_unless_it_is_pure(cluster, rowwise):
    def scale(pure):
        return ol.op(Scale, out=lambda x: x, rowwise=rowwise, pure=pure)(3.0)

    call = run_split if rowwise else run
    assert_same(call(cluster, scale(True), X, microbatches=2, replicas=2), X * 3)
    with pytest.raises(ol.TraceError, match="replicas=1"):
        run(cluster, scale(False), X, replicas=2)


def test_a_pure_class_trains_with_replicas(sim):
    scale = ol.op(Scale, out=lambda x: x, grad=lambda g, x: 3 * g, rowwise=True, pure=True)(3.0)
    trainer = trainer_of(sim, lambda w, x: np.mean(scale(w * x)), 2.0, replicas=2, recompute=True)
    assert trainer.gradients(X) == pytest.approx((6 * X.mean(), 3 * X.mean()))
