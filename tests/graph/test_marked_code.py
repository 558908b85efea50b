"""Marked code gives what the plain function does piece by piece. All other code sees the batch."""

import numpy as np
import pytest

import oarlock as ol
from tests.graph.batches import SPLITS, W, batch
from tests.graph.tables import assert_blames, assert_same, differences, each, run, trainer_of
from tests.oracles import assert_as_plain, assert_same_tree, ragged

X = batch(7)["x"]
PIECES = np.array_split(X, 3)


def marked(fn):
    def block(*args):
        with ol.per_microbatch():
            return fn(*args)

    return block


def by_pieces(fn, x, count=3):
    return [fn(piece) for piece in np.array_split(x, count) if len(piece)]


def centred(x):
    return x - x.mean(0)


WITH_ROWS = [
    centred,
    lambda x: x / len(x),
    lambda x: x / x.shape[0],
    lambda x: x[::-1] * np.sqrt(len(x)),
    lambda x: np.cumsum(x, 0) + np.arange(len(x))[:, None],
    lambda x: (x @ x.T) @ x,
    lambda x: np.stack([row * len(x) for row in x]),
    lambda x: np.maximum.accumulate(x),
    lambda x: ol.op(centred, out=lambda x: x)(x),
    lambda x: ol.cond(x[:, 0] > 0, lambda rows: np.cumsum(rows, 0), np.negative, x),
]


@each(WITH_ROWS)
def test_a_block_sees_one_piece_and_the_code_around_it_the_batch(sim, fn):
    def around(x):
        h = marked(fn)(np.tanh(x) / len(x))
        return h, centred(h) * len(x), h.sum(0)

    for (rows, count), replicas in zip(SPLITS, (2, 1, 1), strict=True):
        x = batch(rows)["x"]
        h = np.concatenate(by_pieces(fn, np.tanh(x) / rows, count * replicas))
        got = run(sim, around, x, microbatches=count, replicas=replicas)
        assert_same(got, (h, centred(h) * rows, h.sum(0)))


@each(WITH_ROWS[:7])
def test_gradients_flow_through_a_block(sim, fn):
    def loss(w, x, block):
        return np.mean(np.sin(block(x @ w) + 1))

    def plain(w):
        return loss(w, X, lambda h: np.concatenate(by_pieces(fn, h)))

    trainer = trainer_of(sim, lambda w, x: loss(w, x, marked(fn)), W, microbatches=3)
    value, gradient = trainer.gradients(X)
    assert value == pytest.approx(plain(W))
    np.testing.assert_allclose(gradient, differences(plain, W), 1e-5, 1e-7)


def test_a_block_between_stages_and_over_calls_of_other_sizes(cluster):
    def fn(x):
        with ol.stage(0):
            h = x - x.max(0)
        with ol.stage(1), ol.per_microbatch():
            h, spread = centred(h) / len(h), h.std()
        with ol.stage(2):
            return h / len(x), spread

    with ol.Pipeline(cluster, fn, microbatches=3) as pipe:
        for x in (X, X[:6], X[:2], X):
            parts = by_pieces(np.copy, x - x.max(0))
            rows = np.concatenate([centred(h) / len(h) for h in parts]) / len(x)
            assert_same(pipe(x), (rows, np.stack([h.std() for h in parts])))


def test_row_offset_is_the_pieces_place_in_marked_code_and_0_elsewhere(sim):
    def fn(x):
        with ol.per_microbatch():
            starts = x * 0 + ol.row_offset()
            places = ol.row_offset() + ol.arange(x.shape[0])
        return starts, places, x * 0 + ol.row_offset()

    starts, places, outside = run(sim, fn, np.zeros(7), microbatches=2, replicas=2)
    assert starts.tolist() == [0, 0, 2, 2, 4, 4, 6]
    assert (places.tolist(), outside.tolist()) == ([*range(7)], [0] * 7)


def test_only_a_function_with_marked_code_is_traced_twice(sim):
    def sizes_seen(block):
        seen = []
        run(sim, lambda x: (seen.append(len(x)), block(x))[1], X[:6], microbatches=2)
        return seen

    assert (sizes_seen(centred), sizes_seen(marked(centred))) == ([6], [6, 3])


RESULTS = {
    "rows on axis 1": (lambda x: centred(x).T, lambda parts: np.concatenate(parts, 1)),
    "some rows": (lambda x: x[x[:, 0] >= x[:, 0].mean()], np.concatenate),
    "a statistic": (lambda x: x.std(0), np.stack),
    "a sum within the block": (lambda x: x.sum(0), np.stack),
    "one row": (lambda x: x[-1], np.stack),
    "unequal shapes": (lambda x: x @ x.T, list),
    "of no piece": (lambda x: np.asarray(W, like=x) * 2, lambda parts: parts[0]),
}


@pytest.mark.parametrize("name", RESULTS)
def test_how_a_result_comes_back(sim, name):
    fn, join = RESULTS[name]
    got, want = run(sim, marked(fn), X, microbatches=3), join(by_pieces(fn, X))
    assert type(got) is type(want)
    assert_same(got, want)


@pytest.mark.parametrize("fn", [np.sum, np.mean, np.max, np.min])
def test_one_reduction_outside_the_block_is_combined(sim, fn):
    got = run(sim, lambda x: fn(marked(np.cumsum)(x, 0), 0), X, microbatches=3)
    assert_same(got, fn(np.concatenate([np.cumsum(x, 0) for x in PIECES]), 0))


def test_what_reads_a_pieces_own_value_is_marked_too(sim):
    def fn(x):
        spread = marked(np.std)(x)
        return x / spread, np.exp(spread)

    rows, own = zip(*map(fn, PIECES), strict=True)
    assert_same(run(sim, fn, X, microbatches=3), (np.concatenate(rows), np.stack(own)))


def test_a_block_may_read_a_statistic_of_the_whole_batch(sim):
    def fn(x):
        mean = x.mean(0)
        with ol.per_microbatch():
            return np.cumsum(x - mean, 0)

    want = np.concatenate([np.cumsum(x - X.mean(0), 0) for x in PIECES])
    assert_same(run(sim, fn, X, microbatches=3), want)


def test_a_block_within_a_branch(sim):
    def fn(x):
        return ol.cond(x[:, 0] > 0, marked(lambda rows: np.cumsum(rows, 0)), np.negative, x)

    assert_same(run(sim, fn, X, microbatches=3), np.concatenate(by_pieces(fn, X)))


SEQUENCES = ragged(np.random.default_rng(0), [2, 3, 1, 4, 2], 3)


def test_a_block_within_a_cell(sim):
    def fn(x, init):
        return ol.dynamic_rnn(lambda h, row: (h + marked(centred)(row), h), x, init)[0]

    sequences = SEQUENCES.sequences()
    parts = [fn(ol.LoDTensor.from_sequences(sequences[at]), X[at]) for at in np.s_[:3, 3:5]]
    assert_same(run(sim, fn, SEQUENCES, X[:5], microbatches=2), np.concatenate(parts))


@each(
    [
        lambda x: ol.dropout(x, 0.5),
        lambda x: ol.dropout(x, 0.5) + ol.random.normal((len(x), 3)),
        lambda x: ol.cond(x[:, 0] > 0, lambda rows: ol.dropout(rows, 0.5), np.negative, x),
    ]
)
def test_a_block_draws_the_numbers_of_its_rows(sim, fn):
    assert_same_tree(run(sim, marked(fn), X, microbatches=3), run(sim, fn, X))


def test_the_pieces_of_a_block_do_not_share_a_mask(sim):
    masks = run(sim, marked(lambda x: ol.dropout(x[::-1], 0.5)), np.ones((4, 64)), microbatches=4)
    assert len(np.unique(masks, axis=0)) == 4


def test_a_function_that_takes_only_one_piece(sim):
    def fn(x):
        with ol.per_microbatch():
            h = x[::-1] + np.ones((2, 3))
        return h * 2, h.sum()

    rows, totals = zip(*by_pieces(fn, X[:6]), strict=True)
    assert_same(run(sim, fn, X[:6], microbatches=3), (np.concatenate(rows), sum(totals)))


def test_what_follows_from_a_carry_sees_one_piece(sim):
    def fn(x):
        h = x + ol.carry("last", np.zeros(3))
        ol.copy_cross_scope("last", x[-1])
        return centred(h) + h[0]

    lasts = [0, *(x[-1] for x in PIECES)]
    want = [centred(x) + x[0] + last for x, last in zip(PIECES, lasts, strict=False)]
    assert_same(run(sim, fn, X, microbatches=3), np.concatenate(want))


def test_what_leads_only_to_a_copy_sees_one_piece_and_other_code_the_batch(sim):
    def fn(x):
        ol.copy_cross_scope("mean", x.mean(0))
        return x * 0 + ol.carry("mean", np.zeros(3)), centred(x)

    means = [np.zeros(3), *(x.mean(0) for x in PIECES[:2])]
    assert_same(run(sim, fn, X, microbatches=3), (np.repeat(means, [3, 2, 2], 0), centred(X)))


def norm_before_a_carry(x, norm=centred):
    h = norm(x)
    ol.copy_cross_scope("last", h[-1])
    return h + ol.carry("last", np.zeros(3)), h


def test_a_join_that_leads_into_carrying_code_must_say_what_it_sees(cluster):
    with pytest.raises(ol.TraceError, match=r"not clear.*per_microbatch") as caught:
        run(cluster, norm_before_a_carry, X, microbatches=3)
    assert_blames(caught.value, centred)
    assert_as_plain(cluster, norm_before_a_carry, X, cuts=[(1, 1)])
    _, h = run(cluster, lambda x: norm_before_a_carry(x, marked(centred)), X, microbatches=3)
    assert_same(h, np.concatenate(by_pieces(centred, X)))


def test_an_op_that_leads_into_carrying_code_is_told_of_rowwise(sim):
    def through(**options):
        double = ol.op(lambda x: x * 2, out=lambda x: x, **options)
        return run(sim, lambda x: norm_before_a_carry(x, double)[1], X, microbatches=3)

    with pytest.raises(ol.TraceError, match="say rowwise=True"):
        through()
    assert_same(through(rowwise=True), X * 2)


@each(
    [
        lambda x: x + ol.carry("h", np.zeros_like(x)),
        lambda x: x + ol.carry("h", np.zeros((len(x), 3))),
        lambda x: x + ol.carry("h", ol.zeros((3, x.shape[0]))).T,
    ]
)
def test_an_init_with_the_batchs_rows_is_refused_only_when_they_are_split(sim, fn):
    assert_same(run(sim, fn, X), X)
    with pytest.raises(ol.TraceError, match="init of 'h' has the batch's rows") as caught:
        run(sim, fn, X, microbatches=2)
    assert_blames(caught.value, fn)


def test_a_branch_cannot_have_both_a_join_and_a_block(sim):
    def branch(rows):
        return marked(np.cumsum)(rows - rows.mean(0), 0)

    with pytest.raises(ol.TraceError, match="within a branch or a cell") as caught:
        run(sim, lambda x: ol.cond(x[:, 0] > 0, branch, np.negative, x), X, microbatches=2)
    assert __file__ in str(caught.value)


def test_a_block_cannot_read_what_has_no_part_for_each_piece(sim):
    def fn(x):
        gram = x @ x.T
        with ol.per_microbatch():
            return gram @ x

    with pytest.raises(ol.TraceError, match="computes one of shape") as caught:
        run(sim, fn, X, microbatches=3)
    assert_blames(caught.value, fn)


OWN_LOSSES = [
    (lambda w, x: np.var(x @ w), "mean"),
    (lambda w, x: np.std(x @ w), "sum"),
    (lambda w, x: np.mean(np.cumsum(x @ w, 0) ** 2), "mean"),
    (lambda w, x: np.sum((x @ w) ** 2) / len(x), "mean"),
    (lambda w, x: np.sum(np.cumsum(x @ w, 0) ** 2), "sum"),
]


@pytest.mark.parametrize(("own", "reduction"), OWN_LOSSES)
def test_a_pieces_own_loss_is_combined_by_reduction_and_a_penalty_counts_once(sim, own, reduction):
    def loss(w, x):
        return marked(own)(w, x) + np.sum(w * w)

    def plain(w):
        weights = [len(x) / 7 if reduction == "mean" else 1 for x in PIECES]
        return np.dot(weights, [own(w, x) for x in PIECES]) + np.sum(w * w)

    value, gradient = trainer_of(sim, loss, W, microbatches=3, reduction=reduction).gradients(X)
    assert value == pytest.approx(plain(W))
    np.testing.assert_allclose(gradient, differences(plain, W), 1e-5)


@pytest.mark.parametrize(("given", "visible"), [("mean", "sum"), ("sum", "mean")])
def test_the_wrong_reduction_names_the_right_one(sim, given, visible):
    def loss(w, x):
        with ol.per_microbatch():
            return getattr(np, visible)(x @ w)

    with pytest.raises(ol.TraceError, match=f'Pass reduction="{visible}"') as caught:
        trainer_of(sim, loss, W, microbatches=2, reduction=given).step(X)
    assert_blames(caught.value, loss)


def test_both_parts_of_a_marked_mean_are_summed(sim):
    def loss(w, x, reduce=np.sum):
        with ol.per_microbatch():
            return ol.Mean(reduce(centred(x @ w) ** 2), np.sum(x > 0))

    want = sum(loss(W, x).total for x in PIECES) / np.sum(X > 0)
    assert trainer_of(sim, loss, W, microbatches=3).step(X) == pytest.approx(want)
    with pytest.raises(ol.TraceError, match=r"both parts of an ol\.Mean are summed"):
        trainer_of(sim, lambda w, x: loss(w, x, np.mean), W, microbatches=3).step(X)


def test_the_whole_batchs_total_is_not_summed_once_for_each_piece(sim):
    def loss(w, x):
        total = np.sum(x @ w)
        with ol.per_microbatch():
            return np.var(x @ w) + total

    with pytest.raises(ol.TraceError, match="would count once for each") as caught:
        trainer_of(sim, loss, W, microbatches=3, reduction="sum").step(X)
    assert_blames(caught.value, loss)


def test_empty_rows_that_are_reshaped_may_lead_into_carrying_code(sim):
    def fn(x):
        y = x + np.repeat(x[:, :0], 2, 1).sum(1, keepdims=True)
        return y, y + ol.carry("last", 0.0), ol.copy_cross_scope("last", y[-1, 0])

    assert_same(run(sim, fn, X, microbatches=2)[0], X)
