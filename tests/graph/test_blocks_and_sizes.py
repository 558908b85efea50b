"""Python may run a block otherwise for a piece than for the batch, by the number of rows."""

import numpy as np
import pytest

import oarlock as ol
from tests.graph.batches import W
from tests.graph.tables import assert_same, differences, each, run, trainer_of
from tests.graph.test_marked_code import X, by_pieces, centred, marked


def less_the_first_row(x):
    return np.stack([row - x[0] for row in x])


def halved_for_each_row(x):
    for _ in range(len(x)):
        x = x / 2
    return x


def by_the_number_of_rows(x):
    if len(x) > 3:
        return np.sin(x)
    return np.cos(x)


def only_if_many(x):
    return x / 2 if len(x) > 3 else x


def only_if_few(x):
    return x / 2 if len(x) <= 3 else x


def more_if_few(x):
    return only_if_few(np.sin(x))


BY_THEIR_NUMBER = [less_the_first_row, halved_for_each_row, by_the_number_of_rows]
BY_THEIR_NUMBER += [only_if_many, only_if_few, more_if_few]


@each(BY_THEIR_NUMBER)
def test_the_result_of_a_block_whose_ops_follow_from_the_number_of_rows(sim, fn):
    got = run(sim, lambda x: marked(fn)(x + 1), X[:6], microbatches=2)
    assert_same(got, np.concatenate(by_pieces(fn, X[:6] + 1, 2)))


@each(BY_THEIR_NUMBER)
def test_the_gradient_through_a_block_whose_ops_follow_from_the_number_of_rows(sim, fn):
    def loss(w, x, block):
        return np.mean(centred(block(x @ w)) ** 2)

    def plain(w):
        return loss(w, X[:6], lambda h: np.concatenate(by_pieces(fn, h, 2)))

    trainer = trainer_of(sim, lambda w, x: loss(w, x, marked(fn)), W, microbatches=2)
    np.testing.assert_allclose(trainer.gradients(X[:6])[1], differences(plain, W), 1e-5, 1e-7)


@each(BY_THEIR_NUMBER)
def test_rows_are_joined_after_a_block_whose_ops_follow_from_their_number(sim, fn):
    """Each piece has as many rows as a row has columns."""
    got = run(sim, lambda x: centred(marked(fn)(x)), X[:6], microbatches=2)
    assert_same(got, centred(np.concatenate(by_pieces(fn, X[:6], 2))))


def a_block_for_each_row(x):
    for _ in x:
        x = marked(np.square)(x)
    return x


@each(
    [
        a_block_for_each_row,
        lambda x: marked(centred)(x) if len(x) > 5 else x * 1,
        lambda x: marked(np.add)(x, np.arange(len(x))[:, None]),
        lambda x: marked(np.divide)(x, len(x)),
    ]
)
def test_a_block_that_depends_on_len_outside_it_is_refused(sim, fn):
    with pytest.raises(ol.TraceError, match="number of rows outside it"):
        run(sim, fn, X, microbatches=2)


def test_a_block_reads_the_whole_batchs_size_from_outside(sim):
    def fn(x):
        rows = x.shape[0]
        with ol.per_microbatch():
            own = x.shape[0]
            y = x.reshape(rows, -1) / (2 * rows) + (rows - own)
        return y * own

    parts = by_pieces(lambda x: (x / (2 * len(X)) + len(X) - len(x)) * len(x), X, 2)
    assert_same(run(sim, fn, X, microbatches=2), np.concatenate(parts))


def test_a_mean_in_a_block_after_a_loop_over_the_rows(sim):
    got = run(sim, lambda x: marked(centred)(np.stack([2 * row for row in x])), X, microbatches=2)
    assert_same(got, np.concatenate(by_pieces(centred, 2 * X, 2)))
