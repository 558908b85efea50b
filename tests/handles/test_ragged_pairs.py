"""Two sets of rows whose numbers the data decides, in one op."""

import numpy as np
import pytest

import oarlock as ol

ROWS = np.arange(8.0).reshape(4, 2)
A, B = ol.LoDTensor(ROWS, [[0, 1, 4]]), ol.LoDTensor(ROWS + 1, [[0, 3, 4]])


@pytest.mark.parametrize(
    "fn",
    [
        lambda a, b: a.data * b.data,
        lambda a, b: np.where(a.data > 2, b.data, 0),
        lambda a, b: a.data[ol.arange(a.shape[0]), (b.data[:, 0] > 3) * 1],
    ],
)
def test_one_row_of_a_micro_batch_does_not_stretch_against_several(sim, fn):
    for count in (1, 2):
        pipe = ol.Pipeline(sim, fn, microbatches=count)
        for other in (A, B, A):
            np.testing.assert_array_equal(pipe(A, other), fn(A, other))


def test_nor_against_a_whole_array(sim):
    pipe = ol.Pipeline(sim, lambda x, w: np.sum(x.data * w), microbatches=2)
    x = ol.LoDTensor(np.ones(2), [[0, 1, 2]])
    assert pipe(x, ol.whole(np.array([1.0, 10.0]))) == 11
    assert pipe(x, ol.whole(np.array([3.0]))) == 6


@pytest.mark.parametrize(
    "fn",
    [
        lambda a, b: np.einsum("ij,ij->", a, b),
        lambda a, b: np.einsum("ij,ik->jk", a, b),
        lambda a, b: np.tensordot(a.data, b.data, ([0], [0])),
        lambda a, b: np.broadcast_arrays(a.data[:, :1], b.data),
        lambda a, b: a.reshape(b.shape),
    ],
)
def test_rows_of_two_arguments_combine(fn):
    assert ol.testing.check(fn, A, A * 2, seeds=1)


def test_a_value_of_each_sequence_spreads_over_its_rows():
    def centred(w, x):
        x = x * w
        return x - np.repeat(ol.sequence_pool(x, "mean"), x.lengths, axis=0)

    def loss(w, x):
        return np.mean(ol.sequence_pool(np.sin(centred(w, x)), "last"))

    assert ol.testing.check(centred, A, params=np.ones(2), seeds=1)
    ol.testing.check_gradients(loss, np.ones(2), A, microbatches=2)


def test_a_state_is_as_wide_from_the_first_step_as_the_cell_makes_it():
    def fn(x, init):
        return ol.dynamic_rnn(lambda state, x_t: (state + x_t, state * state), x, init)

    init = np.full((2, 2), 100, np.int8)
    assert fn(A, init)[1].data[0, 0] == 10_000
    assert ol.testing.check(fn, A, init, seeds=1)


def test_a_parameter_may_be_ragged(sim):
    trainer = ol.Trainer(sim, lambda p: ol.sequence_pool(p, "mean").sum(), A, ol.optim.SGD(1))
    gradient = trainer.gradients()[1]
    assert gradient.lod == A.lod
    np.testing.assert_allclose(gradient.data[:, 0], [1, 1 / 3, 1 / 3, 1 / 3])


def test_an_op_may_call_another(sim):
    inner = ol.op(lambda x: x + 1)
    assert ol.Pipeline(sim, ol.op(lambda x: inner(x) * 2))(np.ones(1)) == [4]
