"""The kinds of fault that random programs have found, each at its smallest."""

import numpy as np
import pytest

import oarlock as ol
from tests.oracles import assert_as_plain, ragged
from tests.random_programs.prelude import pack, trip, unpack

X = np.arange(10.0).reshape(5, 2)


def test_rows_that_an_op_declares_of_an_object_are_the_batchs(sim):
    def fn(x):
        rows = unpack(pack(x), x)
        return rows.sum(), rows.mean(0), rows[::-1]

    assert_as_plain(sim, fn, X, want=(np.float64(90), np.array([8.0, 10]), 2 * X[::-1]))


def test_a_ufunc_of_arrays_writes_into_a_lod_tensor(sim):
    def fn(x):
        y = x * 0
        np.add(x.data, 1, out=y)
        return y

    lod = [[0, 2, 2, 5]]
    assert_as_plain(sim, fn, ol.LoDTensor(X, lod), want=ol.LoDTensor(X + 1, lod))


def test_a_reshape_with_minus_one_suits_a_micro_batch_of_empty_sequences(sim):
    with ol.Pipeline(sim, lambda x: x.reshape(x.shape[0], -1, 2), microbatches=2) as pipe:
        for width in (0, 1, 2, 3):  # which becomes a symbol once it has changed
            x = ragged(np.random.default_rng(0), [3, 0], width, 4)
            np.testing.assert_array_equal(pipe(x).data, x.data.reshape(3, 2 * width, 2))


@pytest.mark.parametrize("key", [(slice(None), None), (slice(None, None, -1), None, None), ()])
def test_a_write_goes_through_any_view_of_a_vector(sim, key):
    def fn(x):
        y = x * 1
        view = y[key]
        view += 1
        return y

    assert_as_plain(sim, fn, X[0], cuts=[(1, 1)], want=X[0] + 1)


def test_the_whole_batchs_trace_may_have_more_constants(sim):
    ones = np.ones(2)

    def fn(x):
        again = ones if len(x) < 5 else ones.copy()
        return (x * ones + again) * 3, x.sum(0) / len(x)

    assert_as_plain(sim, fn, X, want=(3 * X + 3, X.mean(0)))


def test_a_constant_that_depends_on_the_rows_in_only_one_of_its_uses(sim):
    ones = np.ones(2)

    def fn(x):
        return x * (ones if len(x) < 5 else ones * 2) + ones

    assert_as_plain(sim, fn, X, want=2 * X + 1)


def test_equal_constants_at_one_address_are_not_taken_for_one(sim):
    def fn(x):
        rows = x[np.arange(len(x))]
        return rows * np.arange(2)

    assert_as_plain(sim, fn, X[:4], cuts=[(2, 1)], want=X[:4] * [0, 1])


def test_a_number_written_through_a_mask_leaves_the_rows_in_view_on_any_axis(sim):
    def fn(x):
        y = x.T * 1
        y[y > 4] = 0
        return y.sum(1)

    assert_as_plain(sim, fn, X, want=np.array([6.0, 4]))


def test_rows_of_length_zero_can_be_flattened_and_restored(sim):
    def fn(x):
        return np.sin(x.reshape(-1, 3)).reshape(x.shape).sum((0, 1))

    assert_as_plain(sim, fn, np.zeros((5, 0, 3)), want=np.zeros(3))


@pytest.mark.parametrize("joined", [lambda x: np.sort(x, None), lambda x: np.sort(x, 0).T])
def test_a_rowwise_op_is_not_split_by_an_argument_that_its_result_does_not_follow(sim, joined):
    assert_as_plain(sim, lambda x: trip(joined(x), x[:, 0] * 0), X, want=joined(X))


def test_a_size_that_varies_is_not_taken_for_the_one_row_of_a_piece(sim):
    def fn(x):
        with ol.per_microbatch():
            own = x.max(0)
        return np.cumsum(x - own + len(x), 0)

    with ol.Pipeline(sim, fn, microbatches=3) as pipe:
        for width in (2, 3):  # which becomes a symbol once it has changed
            np.testing.assert_array_equal(pipe(np.ones((3, width)))[:, 0], [3, 6, 9])


def test_marked_code_keeps_its_rows_where_one_piece_has_them_all(sim):
    def fn(x):
        rows = np.stack(list(x))
        with ol.per_microbatch():
            return rows * 2

    assert_as_plain(sim, fn, X[:1], want=2 * X[:1])


def doubled_in_a_block(x):
    with ol.per_microbatch():
        return x * 2


def test_a_reshape_that_suits_only_some_pieces_is_a_join_in_all(sim):
    def fn(x):
        pairs = np.concatenate([x, x]).reshape(-1, 2)
        return doubled_in_a_block(pairs) / len(x)

    assert_as_plain(sim, fn, X[:, :1], cuts=[(2, 1)])


def sine_for_each_row(x):
    for _ in x:
        x = np.sin(x)
    return x


def rows_in_a_block(x):
    with ol.per_microbatch():
        return np.stack([row * 2 for row in x])


@pytest.mark.parametrize("block", [doubled_in_a_block, rows_in_a_block])
@pytest.mark.parametrize(
    "before",
    [
        sine_for_each_row,
        lambda x: x * 2 if len(x) > 4 else x + 1,
        lambda x: x * 2 if len(x) > 4 else x,
        lambda x: x if len(x) > 4 else x * 2,
    ],
)
def test_marked_code_reads_what_python_computed_for_the_whole_batch(sim, before, block):
    assert_as_plain(sim, lambda x: block(before(x)), X, want=2 * before(X))


def test_marked_code_in_a_loop_over_the_whole_batchs_rows_is_refused(sim):
    def fn(x):
        for _ in x:
            x = doubled_in_a_block(np.sin(x))
        return x

    with pytest.raises(ol.TraceError, match="runs this line differently"):
        ol.Pipeline(sim, fn, microbatches=2)(X)


def test_what_reads_a_blocks_value_has_the_batchs_rows_though_no_data_leads_to_it(sim):
    def fn(x):
        ones = ol.zeros(x.shape) + 1
        with ol.per_microbatch():
            first = ones[0]
        return (ones * first).cumsum(0)

    assert_as_plain(sim, fn, X)


def test_marked_code_finds_the_rows_of_a_joined_value_after_a_reshape_by_len(sim):
    def fn(x):
        return doubled_in_a_block(np.sort(x, 0).reshape(len(x), -1)).cumsum(0)

    assert_as_plain(sim, fn, X)


def test_a_recurrence_may_stand_beside_marked_code_with_pinned_rows(sim):
    def fn(x):
        final, _ = ol.dynamic_rnn(lambda h, step: (h + step, h), x, np.zeros((len(x), 2)))
        return doubled_in_a_block(final)

    assert_as_plain(sim, fn, ol.LoDTensor(X, [[0, 2, 2, 5]]))


def joined_steps(x):
    return ol.dynamic_rnn(lambda h, step: (h, step - step.mean(0)), x, x.lengths)[1]


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: doubled_in_a_block(joined_steps(x)),
        lambda x: ol.cond(x.lengths[::-1] > 0, doubled_in_a_block, np.sin, x.lengths * 1.0),
    ],
)
def test_marked_code_does_not_give_each_piece_all_the_rows_that_the_data_decided(sim, fn):
    with pytest.raises(ol.TraceError, match=r"needs its own rows|within a branch"):
        ol.Pipeline(sim, fn, microbatches=2)(ol.LoDTensor(X, [[0, 2, 2, 5]]))


def test_a_reshape_by_len_leaves_a_batch_of_one_piece_its_rows(sim):
    def fn(x):
        y = ol.cond(x[:, 0] > 0, np.sin, np.cos, x)
        y = y.reshape(len(y), -1) - ol.carry("last", np.zeros(1))
        ol.copy_cross_scope("last", y[-1])
        return y

    assert_as_plain(sim, fn, X[:1, :1], cuts=[(2, 1)])


def test_a_fused_maximum_of_rows_that_are_pinned_to_one():
    def fn(x):
        y = np.stack([np.tanh(row) for row in x])
        with ol.per_microbatch():
            y = np.tanh(y + y / y.shape[0] * np.cos(np.arange(y.shape[-1])))
        return np.max(y, -1)

    with ol.Simulator(1, gpu=1) as gpu:
        got = ol.Pipeline(gpu, fn, microbatches=len(X))(X)
    np.testing.assert_allclose(got, np.concatenate([fn(row[None]) for row in X]))
