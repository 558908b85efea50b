"""LoDTensor: its offsets, the NumPy calls that keep them, and ragged batches that are split."""

import pickle

import numpy as np
import pytest

import oarlock as ol
from tests.graph.tables import each, run, trainer_of
from tests.oracles import assert_as_plain, assert_gradients, assert_same_tree, ragged

rng = np.random.default_rng(0)
LENGTHS = [
    [2, 0, 4, 1, 0],
    [[2, 0], [], [1, 3, 2], [0]],
    [[[1], []], [], [[2, 0, 1], [3]]],
    [0, 0, 0],
    [[], [0], []],
    [],
]
# As many rows as columns, so that no shape can tell whether the rows were kept.
SQUARE = ragged(rng, [1, 0, 3], 4)
W = rng.normal(size=(4, 4))


def test_sequences_are_views_nested_as_deep_as_the_lod():
    data = np.arange(6)
    x = ol.LoDTensor(data, [[0, 2, 2, 3], [0, 2, 2, 6]])
    nested = [[inner.tolist() for inner in outer] for outer in x.sequences()]
    assert nested == [[[0, 1], []], [], [[2, 3, 4, 5]]]
    assert np.shares_memory(x.sequences()[2][0], data)
    assert (len(x), x.lengths.tolist()) == (3, [2, 0, 1])


@pytest.mark.parametrize("lengths", LENGTHS[:5], ids=str)
def test_from_sequences_undoes_sequences_and_so_does_pickle(lengths):
    x = ragged(rng, lengths, 2).astype(np.float32)
    assert_same_tree(ol.LoDTensor.from_sequences(x.sequences()), x)
    assert_same_tree(pickle.loads(pickle.dumps(x)), x)


@pytest.mark.parametrize(
    ("sequences", "data", "lod"),
    [
        ([[1, 2], [], [3]], [1, 2, 3], [[0, 2, 2, 3]]),
        ([[], np.ones((1, 2), np.int8)], np.ones((1, 2), np.int8), [[0, 0, 1]]),
        ((np.arange(n) for n in (1, 2)), [0, 0, 1], [[0, 1, 3]]),
        ([ol.LoDTensor([5, 6], [[0, 1, 2]])] * 2, [5, 6, 5, 6], [[0, 2, 4], [0, 1, 2, 3, 4]]),
        ([], np.zeros(0), [[0]]),
    ],
)
def test_from_lists_and_other_lod_tensors(sequences, data, lod):
    assert_same_tree(ol.LoDTensor.from_sequences(sequences), ol.LoDTensor(data, lod))


def test_the_lod_is_copied_on_the_way_in_and_out():
    level = np.array([0, 1, 3])
    x = ol.LoDTensor(np.zeros(3), [level])
    level[1] = x.lod[0][1] = 2
    assert x.lod == [[0, 1, 3]]


@pytest.mark.parametrize(
    ("lod", "message"),
    [
        ([[0, 4, 2, 5]], "from 4 to 2"),
        ([np.array([0, 4, 2, 5], np.uint8)], "from 4 to 2"),
        ([[0, 2, 4]], "ends at 4.* 5 rows"),
        ([[0, 2, 7]], "ends at 7.* 5 rows"),
        ([[1, 5]], "starts at 1"),
        ([[0, 3], [0, 2, 5]], "ends at 3.* 2 sequences"),
        ([[0, 2.5, 5]], "float64"),
        ([0, 2, 5], r"\[\[0, 2, 5\]\]"),
        ([[]], r"not \[\]"),
        (None, "not None"),
    ],
)
def test_bad_offsets(sim, lod, message):
    with pytest.raises(ol.OarlockError, match=message) as caught:
        ol.LoDTensor(np.zeros(5), lod)
    assert isinstance(caught.value, ValueError | TypeError)
    with pytest.raises(ol.OarlockError, match=message):
        run(sim, lambda x: ol.LoDTensor(x, lod), np.zeros(5))


def test_offsets_computed_on_a_device_are_checked_there(sim):
    pipe = ol.Pipeline(sim, lambda x, ends: ol.LoDTensor(x, [ends * 1]))
    for ends, message in [([0, 4, 2, 5], "from 4 to 2"), ([0, 1, 2, 4], "ends at 4.* 5 rows")]:
        with pytest.raises(ol.OpError, match=message):
            pipe(np.zeros(5), np.array(ends))
    assert pipe(np.zeros(5), np.array([0, 1, 1, 5])).lod == [[0, 1, 1, 5]]


@pytest.mark.parametrize(
    ("sequences", "message"),
    [
        ([np.ones(2), np.ones(1, np.float32)], "sequence 1 has dtype float32, not float64"),
        ([np.ones((2, 3)), np.ones((1, 4))], r"sequence 1 .*\(4,\), not \(3,\)"),
        ([1, 2], "sequence 0 is the scalar 1"),
        ([[np.ones(2)], np.ones(2)], "different depths"),
        ([[[1, 2], [3]], [[4]]], r"\[\[1, 2\], \[3\]\] has rows of different lengths"),
        (7, "7"),
    ],
)
def test_bad_sequences(sequences, message):
    with pytest.raises(ol.OarlockError, match=message):
        ol.LoDTensor.from_sequences(sequences)


KEEP = [
    lambda x: np.tanh(2 * x + 1) - x**2,
    lambda x: W[0] * -x,
    lambda x: (x > 0) & ~(x > 1),
    lambda x: x @ W,
    lambda x: x @ W[0],
    lambda x: x.dot(W),
    lambda x: np.einsum("ij,jk->ik", x, W),
    lambda x: np.einsum("...j,jk->...k", x, W),
    lambda x: np.tensordot(x, W, 1),
    lambda x: x[:, :, None] @ x[:, None, :],
    lambda x: np.where(x > 0, x, 0.1),
    lambda x: np.clip(x, -1, 1).astype(np.float32),
    lambda x: x - x.max(-1, keepdims=True),
    lambda x: x.sum(1) + np.mean(x, axis=-1) + x.var(1),
    lambda x: np.linalg.norm(x, axis=1),
    lambda x: np.argmax(x, 1),
    lambda x: np.cumsum(x, 1),
    lambda x: np.add.reduce(x, 1),
    lambda x: np.sort(x),
    lambda x: x[:, 1:3],
    lambda x: x[..., 0],
    lambda x: x[:, [3, 0]],
    lambda x: np.take(x, [1, 1], axis=1),
    lambda x: np.take_along_axis(x, np.argmax(x, 1)[:, None], 1),
    lambda x: x.reshape(-1, 2, 2),
    lambda x: x.reshape(x.shape[0], 2, -1).swapaxes(1, 2),
    lambda x: x.reshape(-1, 2, 2).transpose(0, 2, 1),
    lambda x: x.reshape(-1, 2, 2).mT,
    lambda x: np.concatenate([x, 2 * x], axis=1),
    lambda x: np.stack([x, x], -1),
    lambda x: np.split(x, 2, axis=1)[1],
    lambda x: np.expand_dims(x, 1).squeeze(1),
    lambda x: np.tile(x, (1, 2)),
    lambda x: np.pad(x, ((0, 0), (1, 1))),
    lambda x: np.zeros_like(x),
    lambda x: ol.stop_gradient(x),
]
DROP = [
    lambda x: x.sum(),
    lambda x: x.sum(0),
    lambda x: np.max(x, axis=-2),
    lambda x: np.add.reduce(x),
    lambda x: np.cumsum(x, 0),
    lambda x: np.sort(x, 0),
    lambda x: np.flip(x),
    lambda x: np.transpose(x),
    lambda x: x.T @ x,
    lambda x: np.swapaxes(x, 0, 1),
    lambda x: W @ x,
    lambda x: x @ x,
    lambda x: x[:, 0] @ W,
    lambda x: np.einsum("ij,ik->jk", x, x),
    lambda x: np.einsum("ij->ji", x),
    lambda x: np.concatenate([x, x]),
    lambda x: np.stack([x, x]),
    lambda x: x.reshape(-1),
    lambda x: x[:, 0] * W,
    lambda x: x * np.ones((4, 4, 4)),
]


@each(KEEP)
def test_rowwise_calls_keep_the_lod(sim, fn):
    want = ol.LoDTensor(fn(SQUARE.data), SQUARE.lod)
    assert_as_plain(sim, fn, SQUARE, want=want, cuts=[(1, 1), (3, 1)])


@each(DROP)
def test_other_calls_work_on_the_data(sim, fn):
    assert_as_plain(sim, fn, SQUARE, want=fn(SQUARE.data), cuts=[(1, 1)])


def test_shape_queries_answer_for_the_data():
    assert (np.shape(SQUARE), np.ndim(SQUARE), np.size(SQUARE), SQUARE.size) == ((4, 4), 2, 16, 16)


def test_writes_in_place_keep_the_lod(sim):
    def fn(x):
        y = x.copy()
        y *= 3
        y[:, 0] = x[:, 1]
        y[y < 0] = 0
        return y

    assert_as_plain(sim, fn, SQUARE, want=ol.LoDTensor(fn(SQUARE.data), SQUARE.lod))


@pytest.mark.parametrize("fn", [lambda x: x[0], lambda x: x[1:], np.asarray, list])
def test_what_could_mean_rows_or_sequences_is_refused(sim, fn):
    for call in (fn, ol.Pipeline(sim, lambda x: fn(x))):
        with pytest.raises(ol.OarlockError, match=r"\.data"):
            call(SQUARE)


def test_operands_whose_lods_differ(sim):
    a, b = ragged(rng, [1, 2]), ragged(rng, [2, 1])
    for call in (np.add, ol.Pipeline(sim, lambda a, b: a + b)):
        with pytest.raises(ol.OarlockError, match=r"\[0, 1, 3\].*\[0, 2, 3\]"):
            call(a, b)
        with pytest.raises(ol.OarlockError, match=r"depth 1 .* depth 2"):
            call(a, ragged(rng, [[1], [2]]))
        assert call(a, ol.LoDTensor(b.data, a.lod)).lod == a.lod


def across_stages(x, y):
    with ol.stage(0):
        h = np.tanh(x)
    with ol.stage(1):
        first = ol.LoDTensor(h.data[:, 0], h.lod)
        return {"h": h + x, "first": first, "rows": h.data, "y": y * x.lengths}


def test_a_ragged_batch_of_any_depth_is_split_and_joined(cluster):
    for microbatches, replicas in [(1, 1), (3, 1), (3, 2)]:
        split = {"microbatches": microbatches, "replicas": replicas}
        with ol.Pipeline(cluster, across_stages, **split) as pipe:
            for lengths in LENGTHS:
                batch = ragged(rng, lengths, 2), rng.normal(size=len(lengths))
                assert_same_tree(pipe(*batch), across_stages(*batch))


def test_a_batch_is_split_between_top_level_sequences(sim):
    def seen(x):
        with ol.per_microbatch():
            return ol.op(lambda x: str(x.lod))(x)

    x = ragged(rng, [[2, 0], [], [1, 3, 2]])
    pieces = run(sim, seen, x, microbatches=2)
    assert list(pieces) == ["[[0, 2, 2], [0, 2, 2]]", "[[0, 3], [0, 1, 4, 6]]"]


@each(
    [
        lambda x: x.sum(0),
        lambda x: x.max(),
        lambda x: x.data.min(0),
        lambda x: x.lengths.max(),
        lambda x: x.data.T @ x.data,
    ]
)
def test_reductions_over_all_rows_are_combined_though_a_piece_has_none(sim, fn):
    assert_as_plain(sim, fn, ragged(rng, [2, 0, 4], 2))


@each(
    [
        lambda x: x.mean(0),
        lambda x: x - x.sum(0),
        lambda x: x.data[1:],
        lambda x: np.cumsum(x, 0),
        lambda x: x.data[x.lod[0][:-1]],
        lambda x: x.data[:, 0] + (ol.arange(x.shape[0]) + ol.row_offset()),
        lambda x: x * x.shape[0],
        lambda x: x * len(x),
    ]
)
def test_ragged_rows_may_be_mixed(sim, fn):
    assert_as_plain(sim, fn, ragged(rng, [2, 1, 4, 1], 2))


def test_ragged_rows_meet_as_many_plain_rows_one_by_one(sim):
    x = ragged(rng, [2, 0, 1, 1, 1], 2)
    assert_as_plain(sim, lambda x, y: x + y, x, rng.normal(size=(5, 2)))


def test_whole_and_own_pieces(sim):
    def fn(x, table):
        return x * ol.sequence_pool(table, "sum").sum(0)

    x, table = ragged(rng, [2, 0, 4, 1], 2), ragged(rng, [1, 3, 2], 2)
    assert_same_tree(run(sim, fn, x, ol.whole(table), microbatches=2, replicas=2), fn(x, table))
    parts = [ol.LoDTensor.from_sequences(x.sequences()[at]) for at in (np.s_[:1], np.s_[1:])]
    got = run(sim, fn, ol.Microbatches(parts), ol.whole(table), microbatches=2)
    assert_same_tree(got, fn(x, table))
    got = run(sim, lambda x, table: table * 2, x, ol.whole(table), microbatches=2)
    assert_same_tree(got, table * 2)


def test_own_pieces_split_the_arrays_beside_them_and_weigh_by_sequences(sim):
    def loss(w, x, y):
        return np.mean(ol.sequence_pool(x @ w, "sum") * y)

    x, y = ragged(rng, [5, 0, 1, 1], 2), rng.normal(size=4)
    parts = [ol.LoDTensor.from_sequences(x.sequences()[at]) for at in (np.s_[:1], np.s_[1:])]
    trainer = trainer_of(sim, loss, np.ones(2), microbatches=2)
    value, gradient = trainer.gradients(ol.Microbatches(parts), y)
    assert value == pytest.approx(loss(np.ones(2), x, y))
    np.testing.assert_allclose(gradient, y @ ol.sequence_pool(x, "sum") / 4)


def test_sequence_counts_must_agree_as_in_the_plain_call(sim):
    with pytest.raises(ol.TraceError, match=r"\(4,\) and \(3,\) do not broadcast"):
        run(sim, across_stages, SQUARE, np.ones(4), microbatches=2)


@pytest.mark.parametrize("microbatches", [1, 2])
def test_new_lengths_do_not_trace_again(sim, microbatches):
    traces = []

    def fn(x, y):
        traces.append(None)
        return across_stages(x, y)

    pipe, counts = ol.Pipeline(sim, fn, microbatches=microbatches), []
    for lengths in ([2, 1, 3, 4], [1, 1, 1, 1], [0, 0, 0, 0], [0, 9, 0, 1], [1] * 6, [3, 0] * 5):
        batch = ragged(rng, lengths, 2), np.ones(len(lengths))
        assert_same_tree(pipe(*batch), across_stages(*batch))
        counts.append(len(traces))
    assert counts[0] == counts[3]
    assert counts[4] == counts[5]


def test_python_cannot_walk_traced_sequences(sim):
    with pytest.raises(ol.TraceError, match="dynamic_rnn"):
        run(sim, lambda x: x.sequences(), SQUARE)


def test_an_op_takes_and_gives_lod_tensors(cluster):
    reverse = ol.op(lambda x: ol.LoDTensor.from_sequences([s[::-1] for s in x.sequences()]))
    assert_as_plain(cluster, lambda x: reverse(x * 2), SQUARE, cuts=[(1, 1)])
    declared = ol.op(lambda x: reverse(x), out=lambda x: x, rowwise=True)
    assert_as_plain(cluster, lambda x: ol.sequence_pool(declared(x) * 2, "last"), SQUARE)


def errors(params, x):
    with ol.stage(0):
        h = np.tanh(x @ params["w"])
    with ol.stage(1):
        return (h * params["v"]).sum(1) ** 2


PARAMS = {"w": rng.normal(size=(2, 3)), "v": rng.normal(size=3)}


@pytest.mark.parametrize("lengths", LENGTHS[:3], ids=str)
def test_losses_over_ragged_rows(sim, lengths):
    x = ragged(rng, lengths, 2)
    assert_gradients(sim, lambda p, x: errors(p, x).sum(), PARAMS, x, reduction="sum")
    assert_gradients(sim, lambda p, x: ol.Mean(errors(p, x).sum(), x.shape[0]), PARAMS, x)


def test_a_mean_over_ragged_rows_weighs_each_row_alike(sim):
    assert_gradients(sim, lambda p, x: np.mean(errors(p, x)), PARAMS, ragged(rng, [2, 0, 4, 1], 2))


def test_a_trainer_refuses_no_sequences_but_takes_empty_ones(sim):
    trainer = trainer_of(sim, lambda p, x: errors(p, x).sum(), PARAMS, reduction="sum")
    with pytest.raises(ol.OarlockError, match=r"empty|no rows"):
        trainer.step(ragged(rng, [], 2))
    assert trainer.step(ragged(rng, [0, 0], 2)) == 0
    assert_same_tree(trainer.params(), PARAMS)
