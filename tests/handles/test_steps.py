"""The rank table, and ragged sequences turned into steps and back."""

import numpy as np
import pytest

import oarlock as ol
from tests.graph.tables import run
from tests.handles.paddle_results import array, assert_stored, cases
from tests.oracles import assert_as_plain, assert_gradients, assert_same_tree, ragged

CASES = cases("lod")
rng = np.random.default_rng(0)
X = ol.LoDTensor(np.arange(7.0), [[0, 2, 5, 7]])
STEPS = [np.array([2.0, 0, 5]), np.array([3.0, 1, 6]), np.array([4.0])]
LEVELS = [
    ([2, 0, 4, 1, 4], 0),
    *(([[2, 0], [], [1, 3, 2], [0]], level) for level in range(2)),
    *(([[[1], []], [], [[2, 0, 1], [3]]], level) for level in range(3)),
    ([0, 0], 0),
    ([[0, 0], [0]], 0),
    ([[0, 0], [0]], 1),
    ([], 0),
]


def round_trip(x, level):
    with ol.stage(0):
        table = ol.lod_rank_table(x, level)
    with ol.stage(1):
        steps = ol.lod_tensor_to_array(x, table)
    with ol.stage(2):
        return table, steps, ol.array_to_lod_tensor(steps, table)


def assert_lod(actual, stored):
    assert actual.lod == stored["lod"]
    assert_stored(actual.data, stored["tensor"])


def assert_matches(case, table, steps, restored):
    assert table.items == [tuple(item) for item in case["rank_table"]]
    assert len(steps) == case["max_sequence_len"]
    for step, stored in zip(steps, case["steps"], strict=True):
        assert_lod(step, stored)
    assert_lod(restored, case["restored"])


def input_of(case):
    return ol.LoDTensor(array(case["x"]), case["lod"])


@pytest.mark.parametrize("case", CASES)
def test_paddles_results_in_a_plain_call(case):
    table, steps, restored = round_trip(input_of(case), case["level"])
    assert_matches(case, table, steps, restored)
    stored = [ol.LoDTensor(array(step["tensor"]), step["lod"]) for step in case["steps"]]
    assert_lod(ol.array_to_lod_tensor(stored, table), case["restored"])


def test_paddles_results_across_devices(cluster):
    with ol.Pipeline(cluster, round_trip) as pipe:
        for case in CASES:
            assert_matches(case, *pipe(input_of(case), ol.static(case["level"])))


@pytest.mark.parametrize("case", CASES)
def test_a_cell_sees_paddles_reordered_and_shrinking_memory(case):
    seen = []

    def cell(memory, x_t):
        seen.append(memory)
        return memory, None

    x = ol.LoDTensor(array(case["x"]), case["lod"][case["level"] :])
    final, _ = ol.dynamic_rnn(cell, x, array(case["memory"]))
    assert_stored(final, case["memory"])
    for memory, rows in zip(seen, case["memory_rows_at_step"], strict=True):
        np.testing.assert_array_equal(memory, array(case["memory_reordered"])[:rows])


def as_lists(nest):
    return nest.tolist() if isinstance(nest, np.ndarray) else [as_lists(x) for x in nest]


@pytest.mark.parametrize(("lengths", "level"), LEVELS, ids=str)
def test_steps_against_a_loop_over_sequences(sim, lengths, level):
    x = ragged(rng, lengths, 2)
    sequences = as_lists(x.sequences())
    for _ in range(level):
        sequences = [inner for outer in sequences for inner in outer]
    ranked = sorted(enumerate(sequences), key=lambda pair: -len(pair[1]))
    longest = max(map(len, sequences), default=0)
    want = [[s[t] for _, s in ranked if len(s) > t] for t in range(longest)]
    for table, steps, back in (round_trip(x, level), run(sim, round_trip, x, ol.static(level))):
        assert table.items == [(index, len(s)) for index, s in ranked]
        assert [as_lists(step.sequences()) for step in steps] == want
        assert_same_tree(back, x)


@pytest.mark.parametrize(("lengths", "level"), LEVELS, ids=str)
def test_the_round_trip_and_the_table_of_a_split_batch(sim, lengths, level):
    x = ragged(rng, lengths, 2)
    for split in ({"microbatches": 3}, {"microbatches": 2, "replicas": 2}):
        table, back = run(sim, lambda x: round_trip(x, level)[::2], x, **split)
        assert table.items == ol.lod_rank_table(x, level).items
        assert_same_tree(back, x)


def test_steps_that_leave_or_enter_are_the_whole_batchs(sim):
    table, steps, _ = round_trip(X, 0)
    got = run(sim, lambda x: round_trip(x, 0)[1], X, microbatches=2)
    assert_same_tree([*got], [*steps])
    assert_as_plain(sim, ol.array_to_lod_tensor, steps, table, want=X)


def test_steps_of_your_own_set_the_width_and_dtype(sim):
    def fn(steps, x):
        return ol.array_to_lod_tensor(steps, ol.lod_rank_table(x))

    steps = [np.stack([step, -step], 1).astype(np.int8) for step in STEPS]
    want = ol.LoDTensor(np.stack([X.data, -X.data], 1).astype(np.int8), X.lod)
    assert_as_plain(sim, fn, steps, X, want=want, cuts=[(1, 1)])
    assert_as_plain(sim, fn, STEPS, X, want=X, cuts=[(1, 1)])


def test_steps_index_like_a_list_and_share_nothing_with_their_source():
    _, steps, back = round_trip(X, 0)
    assert steps[-1].data.tolist() == [4]
    assert [step.data.tolist() for step in steps[:2]] == [[2, 0, 5], [3, 1, 6]]
    with pytest.raises(IndexError):
        steps[3]
    assert not np.shares_memory(steps[0].data, X.data)
    assert not np.shares_memory(back.data, X.data)


def test_no_steps_give_no_rows_where_their_shape_is_known():
    x = ragged(rng, [0, 0], 3)
    table = ol.lod_rank_table(x)
    assert_same_tree(ol.array_to_lod_tensor([np.zeros((0, 3))], table), x)
    with pytest.raises(ol.OarlockError, match="empty"):
        ol.array_to_lod_tensor([], table)


@pytest.mark.parametrize(
    ("steps", "message"),
    [
        (STEPS[:2], "2 steps.* length 3"),
        ([*STEPS, np.ones(1)], "4 steps.* length 3"),
        ([STEPS[0], np.ones(2), STEPS[2]], "step 1 has 2 elements, but 3"),
        ([*STEPS[:2], np.ones(2)], "step 2 has 2 elements, but 1"),
        ([*STEPS[:2], np.ones(1, np.float32)], "step 2 has dtype float32, not float64"),
        ([*STEPS[:2], np.ones((1, 2))], r"step 2 has rows of shape \(2,\)"),
        ([*STEPS[:2], ol.LoDTensor(np.ones(1), [[0, 1]])], "step 2 has 1 levels"),
        (round_trip(ragged(rng, [1, 3, 3]), 0)[1], "step 1 has 2 elements, but 3"),
    ],
)
def test_steps_that_do_not_fit_their_table(sim, steps, message):
    def fn(steps, x):
        return ol.array_to_lod_tensor(steps, ol.lod_rank_table(x))

    for call in (fn, ol.Pipeline(sim, fn)):
        with pytest.raises(ol.OarlockError, match=message):
            call(steps, X)


@pytest.mark.parametrize(
    ("fn", "message"),
    [
        (lambda x, y: ol.lod_rank_table(x, 1), "no level 1"),
        (lambda x, y: ol.lod_rank_table(x, -1), "-1"),
        (lambda x, y: ol.lod_rank_table(x.data), "takes a LoDTensor"),
        (lambda x, y: ol.lod_tensor_to_array(x, [(0, 2)]), r"\[\(0, 2\)\]"),
        (lambda x, y: ol.lod_tensor_to_array(x, ol.lod_rank_table(y)), r"\[0, 1, 2, 3\]"),
        (lambda x, y: ol.lod_tensor_to_array(x, ol.lod_rank_table(y, 1)), "level 1"),
    ],
)
def test_bad_levels_and_tables(sim, fn, message):
    for call in (fn, ol.Pipeline(sim, fn)):
        with pytest.raises(ol.OarlockError, match=message):
            call(X, ragged(rng, [[2], [3], [2]]))


@pytest.mark.parametrize("look", [lambda t, s: t.items, lambda t, s: len(s), lambda t, s: s[0]])
def test_python_cannot_count_traced_steps(sim, look):
    with pytest.raises(ol.TraceError, match="dynamic_rnn"):
        run(sim, lambda x: look(*round_trip(x, 0)[:2]), X)


@pytest.mark.parametrize(("lengths", "level"), LEVELS[:-1], ids=str)
def test_gradients_of_the_round_trip(sim, lengths, level):
    def loss(params, x):
        return np.sum(np.sin(round_trip(x * params["w"], level)[2]) * x)

    params = {"w": np.array([0.5, -1.0])}
    x = ragged(rng, lengths, 2)
    assert_gradients(sim, loss, params, x, reduction="sum", cuts=[(1, 1), (2, 2)])


def test_the_gradient_of_each_is_the_other(cluster):
    def loss(params, x):
        with ol.stage(0):
            table = ol.lod_rank_table(x)
            steps = ol.lod_tensor_to_array(ol.LoDTensor(params["rows"], x.lod), table)
        with ol.stage(1):
            back = ol.array_to_lod_tensor([params[t] for t in "012"], table)
            return np.sum(back * x) + np.sum(steps.packed.data * np.concatenate(STEPS))

    params = {"rows": np.ones(7), **{str(t): np.ones_like(s) for t, s in enumerate(STEPS)}}
    want = {"rows": X.data, **{str(t): step for t, step in enumerate(STEPS)}}
    assert_gradients(cluster, loss, params, X, want=want, cuts=[(1, 1)])
