"""dynamic_rnn, against a loop over each sequence by itself."""

from functools import partial

import numpy as np
import pytest

import oarlock as ol
from tests.graph.tables import each, run, trainer_of
from tests.oracles import (
    assert_as_plain,
    assert_gradients,
    assert_same_tree,
    dense,
    numeric_gradients,
    ragged,
)

rng = np.random.default_rng(0)
PARAMS = {name: rng.normal(size=(2, 2)) for name in "wu"} | {"b": rng.normal(size=2)}
W, U, B = PARAMS.values()
LENGTHS = [[2, 0, 4, 1, 4], [3], [1, 1, 1], [0, 0, 3, 0], [0, 0], []]
X, H = ragged(rng, LENGTHS[0], 2), rng.normal(size=(5, 2))
DEEP = ragged(rng, [[2, 0], [], [1, 3, 2], [0], [2]], 2)


def cell(h, x):
    h = np.tanh(x @ W + h @ U)
    return h, h * x


def by_loop(cell, x, init):
    finals, ys = np.array(init), np.zeros_like(x.data)
    for number, start in enumerate(x.lod[0][:-1]):
        for row in range(start, x.lod[0][number + 1]):
            finals[[number]], ys[[row]] = cell(finals[[number]], x.data[[row]])
    return finals, ol.LoDTensor(ys, x.lod)


def staged(x, init):
    with ol.stage(0):
        x = x + 0
    with ol.stage(1):
        final, ys = ol.dynamic_rnn(cell, x, init)
    with ol.stage(0):
        return final + 0, ys + 0 * x


def test_any_lengths_under_any_split(cluster):
    for microbatches, replicas in [(1, 1), (3, 1), (2, 2)]:
        with ol.Pipeline(cluster, staged, microbatches=microbatches, replicas=replicas) as pipe:
            for lengths in LENGTHS:
                batch = ragged(rng, lengths, 2), rng.normal(size=(len(lengths), 2))
                assert_same_tree(staged(*batch), by_loop(cell, *batch))
                assert_same_tree(pipe(*batch), by_loop(cell, *batch))


def test_the_batch_shrinks_and_nothing_is_padded(sim):
    @ol.op(out=lambda x: x)
    def batch_size(x):
        return np.full_like(x, len(x))

    def fn(x, init):
        return ol.dynamic_rnn(lambda h, x: (h, batch_size(x[:, 0])), x, init)[1]

    want = ol.LoDTensor([4.0, 3, 4, 3, 2, 2, 4, 4, 3, 2, 2], X.lod)
    assert_as_plain(sim, fn, X, H, want=want, cuts=[(1, 1)])


def test_trees_of_states_inputs_and_outputs_of_any_dtype(sim):
    def counting(state, x):
        count = state["count"] + x["flag"]
        return {"count": count, "h": (state["h"][0] + x["x"],)}, [count > 1, None, state["h"][0]]

    def fn(x, init):
        state = {"count": np.zeros_like(init[:, 0], np.int16), "h": (init,)}
        final, (many, nothing, before) = ol.dynamic_rnn(
            counting, {"x": x, "flag": x[:, 0] > 0}, state
        )
        assert nothing is None
        return final, many, before

    counts = [np.cumsum(s[:, 0] > 0) for s in X.sequences()]
    final = {
        "count": np.array([max(c, default=0) for c in counts], np.int16),
        "h": (H + ol.sequence_pool(X, "sum"),),
    }
    before = [h + np.cumsum(s, 0) - s for h, s in zip(H, X.sequences(), strict=True)]
    ys = map(ol.LoDTensor.from_sequences, ([c > 1 for c in counts], before))
    assert_as_plain(sim, fn, X, H, want=(final, *ys))


@each(
    [
        lambda h, x: (x, h),
        lambda h, x: (h, x),
        lambda h, x: (h[:, ::-1], x[:, ::-1]),
        lambda h, x: (np.ones_like(h), np.zeros_like(x) + B),
        lambda h, x: (ol.zeros((h.shape[0], 2)) + x, h),
        lambda h, x: (h + x,) * 2,
        lambda h, x: (np.add(h, x, out=h), h),
        lambda h, x: (h, np.multiply(x, h, out=x)),
        lambda h, x: (ol.cond(x[:, 0] > 0, np.add, np.multiply, h, x), h),
    ]
)
def test_cells_that_pass_on_alias_or_overwrite_their_arguments(sim, fn):
    x, init = X.copy(), H.copy()
    want = by_loop(fn, x, init)
    assert_as_plain(sim, lambda x, h: ol.dynamic_rnn(fn, x, h), x, init, want=want, cuts=[(2, 1)])
    assert_same_tree((x, init), (X, H))


def test_a_state_takes_the_cells_wider_dtype(sim):
    init = np.zeros((5, 2), np.int32)
    assert_as_plain(sim, staged, X, init, want=by_loop(cell, X, init.astype(float)))


def test_no_state_and_no_outputs(sim):
    def fn(x, init):
        return (
            ol.dynamic_rnn(lambda _, x: ((), x * 2), x, ()),
            ol.dynamic_rnn(lambda h, x: (h + x, ()), x, init),
        )

    assert_as_plain(sim, fn, X, H, want=(((), X * 2), (H + ol.sequence_pool(X, "sum"), ())))


def test_a_loop_in_a_cell_walks_the_level_below(sim):
    def fn(x, init):
        return ol.dynamic_rnn(lambda h, inner: ol.dynamic_rnn(cell, inner, h), x, init)

    final, ys = by_loop(cell, ol.LoDTensor(DEEP.data, [[0, 2, 2, 8, 8, 10]]), H)
    assert_as_plain(sim, fn, DEEP, H, want=(final, ol.LoDTensor(ys.data, DEEP.lod)))


def test_a_cell_pools_the_level_below(sim):
    def fn(x, init):
        return ol.dynamic_rnn(lambda h, inner: cell(h, ol.sequence_pool(inner, "max")), x, init)

    assert_as_plain(sim, fn, DEEP, H, want=by_loop(cell, ol.sequence_pool(DEEP, "max"), H))


def test_new_lengths_do_not_trace_again(sim):
    traces = []

    def loss(params, x, init):
        traces.append(None)
        return recurrent(params, x, init)

    trainer, counts = trainer_of(sim, loss, PARAMS, microbatches=2), []
    for lengths in ([2, 1, 3, 4], [1, 1, 1, 1], [0, 0, 0, 0], [0, 9, 0, 1]):
        batch = ragged(rng, lengths, 2), H[:4]
        want = recurrent(trainer.params(), *batch)
        assert trainer.step(*batch) == pytest.approx(want)
        counts.append(len(traces))
    assert len(set(counts)) == 1


def scalar(final, ys):
    while isinstance(ys, ol.LoDTensor):
        ys = ol.sequence_pool(np.sin(ys), "sum")
    return np.mean(np.sin(final + ys))


def step(p, h, x):
    h = np.tanh(x @ p["w"] + h @ p["u"])
    return h, h * x


def recurrent(p, x, init):
    with ol.stage(0):
        x, init, u = x * p["b"], init + p["b"], p["u"] * 0.5
    with ol.stage(1):
        results = ol.dynamic_rnn(lambda h, x: step(p | {"u": u}, h, x), x, init)
    with ol.stage(0):
        return scalar(*results)


def only_the_outputs(p, x, init):
    ys = ol.dynamic_rnn(partial(step, p), x, init)[1]
    return ol.Mean(np.sum(ys**2), ys.shape[0])


def states_that_swap(p, x, init):
    def swapping(s, x):
        return (s[1], s[2], np.sin(s[0] + x * p["b"]), s[3] + 1), s[0] * s[3][:, None]

    final, ys = ol.dynamic_rnn(swapping, x, (init, init, init, np.zeros_like(init[:, 0], int)))
    return scalar(final[1], ys)


def one_value_as_state_and_outputs(p, x, init):
    def same(s, x):
        h = step(p, s[0] + s[1], x)[0]
        return (h, h), (h, h)

    final, ys = ol.dynamic_rnn(same, x, (init * p["b"],) * 2)
    return scalar(final[0] * final[1], ys[0] + ys[1])


def two_layers_with_tied_weights(p, x, init):
    for number in range(2):
        with ol.stage(number):
            init, x = ol.dynamic_rnn(partial(step, p), x, init)
    return scalar(init @ p["w"], x)


def a_cell_that_names_its_stage(p, x, init):
    def remote(h, x):
        with ol.stage(1):
            return step(p, h, x)

    with ol.stage(0):
        return scalar(*ol.dynamic_rnn(remote, x @ p["w"], init))


def an_embedding_in_the_cell(p, x, init):
    def lookup(h, ids):
        return step(p | {"w": W}, h, ol.embedding(p["w"], ids))

    return scalar(*ol.dynamic_rnn(lookup, (x[:, 0] > 0) * 1, init))


def writes_in_the_cell(p, x, init):
    def writing(h, x):
        h = h * p["b"]
        h[:, 0] += x @ p["w"][0]
        return np.tanh(h), ol.stop_gradient(x) * h

    return scalar(*ol.dynamic_rnn(writing, x, init))


def a_branch_in_the_cell(p, x, init):
    def gated(h, x):
        return ol.cond(x[:, 0] > 0, partial(step, p), lambda h, x: (h * p["b"], x), h, x)

    return scalar(*ol.dynamic_rnn(gated, x, init))


def a_loop_in_each_branch(p, x, init):
    def looping(number):
        def branch(x, h):
            with ol.stage(number):
                return ol.dynamic_rnn(lambda h, x: step(p, h, x + number * p["b"]), x, h)

        return branch

    return scalar(*ol.cond(init[:, 0] > 0, looping(0), looping(1), x @ p["u"], init))


def nested(p, x, init):
    def outer(h, inner):
        scale = np.cos(p["b"])
        return ol.dynamic_rnn(lambda h, x: step(p, h, x * scale), inner, h * p["b"])

    return scalar(*ol.dynamic_rnn(outer, x @ p["u"], init))


@each(
    [
        recurrent,
        lambda p, x, init: np.mean(ol.dynamic_rnn(partial(step, p), x, init)[0]),
        only_the_outputs,
        lambda p, x, init: scalar(*ol.dynamic_rnn(cell, x, init * p["b"])),
        states_that_swap,
        lambda p, x, h: scalar(*ol.dynamic_rnn(lambda h, x: (x, h), x * p["b"], h @ p["w"])),
        one_value_as_state_and_outputs,
        two_layers_with_tied_weights,
        a_cell_that_names_its_stage,
        an_embedding_in_the_cell,
        writes_in_the_cell,
        a_branch_in_the_cell,
        a_loop_in_each_branch,
        nested,
    ]
)
def test_gradients(sim, fn):
    assert_gradients(sim, fn, PARAMS, DEEP if fn is nested else X, H, cuts=[(1, 1), (3, 2)])


@pytest.mark.parametrize("schedule", ["gpipe", "1f1b"])
def test_gradients_repeat_bit_for_bit_whatever_the_timing(schedule):
    found = []
    for seed in range(3):
        with ol.Simulator(4, seed=seed) as sim:
            options = {"microbatches": 2, "replicas": 2, "schedule": schedule}
            found.append(trainer_of(sim, a_loop_in_each_branch, PARAMS, **options).gradients(X, H))
    for name, want in numeric_gradients(a_loop_in_each_branch, PARAMS, X, H).items():
        np.testing.assert_allclose(found[0][1][name], want, atol=1e-7)
        assert len({gradients[name].tobytes() for _, gradients in found}) == 1


def test_training_on_actors_follows_the_plain_call(actors):
    trainer = trainer_of(actors, recurrent, PARAMS, microbatches=2, replicas=2)
    params = PARAMS
    for lengths in ([2, 0, 4, 1, 4], [0, 0, 0, 0, 0], [3, 1]):
        batch = ragged(rng, lengths, 2), H[: len(lengths)]
        assert trainer.step(*batch) == pytest.approx(recurrent(params, *batch))
        gradients = numeric_gradients(recurrent, params, *batch)
        params = {name: value - 0.1 * gradients[name] for name, value in params.items()}
    for name, value in trainer.params().items():
        np.testing.assert_allclose(value, params[name], atol=1e-7)
    trainer.close()


def test_an_embedding_in_a_cell_keeps_its_gradient_sparse(sim):
    trainer = trainer_of(sim, an_embedding_in_the_cell, PARAMS, microbatches=2)
    gradient = trainer.gradients(abs(X), H)[1]["w"]
    assert set(gradient.rows.tolist()) == {1}
    assert dense(gradient)[1].all()


@each(
    [
        lambda h, x: (h - h.mean(0), x),
        lambda h, x: (h, x[::-1]),
        lambda h, x: (h, np.cumsum(x, 0)),
        lambda h, x: (h, x @ (x.T @ x)),
        lambda h, x: (h, x * x.shape[0]),
        lambda h, x: (h, x + ol.arange(x.shape[0])[:, None]),
    ]
)
def test_a_cell_that_mixes_rows_sees_the_whole_batch_unless_it_is_marked(sim, fn):
    def mixing(x, init):
        return ol.dynamic_rnn(fn, x, init)

    def meant(x, init):
        with ol.per_microbatch():
            return mixing(x, init)

    assert_as_plain(sim, mixing, X, H, cuts=[(1, 1), (2, 1), (2, 2)])
    first = mixing(ol.LoDTensor.from_sequences(X.sequences()[:3]), H[:3])[1]
    assert_same_tree(run(sim, meant, X, H, microbatches=2)[1].data[:6], first.data)


@pytest.mark.parametrize(
    ("fn", "message"),
    [
        (lambda x, h: ol.dynamic_rnn(cell, x, H[:4]), r"5.*\(4, 2\)|4 rows.* 5"),
        (lambda x, h: ol.dynamic_rnn(cell, x, 0.0), "init"),
        (lambda x, h: ol.dynamic_rnn(cell, x.data, h), "takes a LoDTensor"),
        (lambda x, h: ol.dynamic_rnn("cell", x, h), "not 'cell'"),
        (lambda x, h: ol.dynamic_rnn(lambda h, x: h, x, h), "pair"),
        (lambda x, h: ol.dynamic_rnn(lambda h, x: ([h], x), x, h), "structure"),
        (lambda x, h: ol.dynamic_rnn(lambda h, x: (h[:, :1], x), x, h), r", 1\)"),
        (lambda x, h: ol.dynamic_rnn(lambda h, x: (h, 1.5), x, h), "not 1.5"),
        (lambda x, h: ol.dynamic_rnn(lambda h, x: (h, x.sum(0)), x, h), r"2 rows|\(2,\)"),
        (lambda x, h: ol.dynamic_rnn(lambda s, x: (s, h), x, h), r"5 rows|\(.*, 2\)"),
        (lambda x, h: ol.dynamic_rnn(lambda h, x: (h, x[0]), (x, DEEP), h), r"\[0, 2, 2, 5, 6, 7"),
    ],
)
def test_bad_arguments_and_cells(sim, fn, message):
    for call in (fn, ol.Pipeline(sim, fn)):
        with pytest.raises(ol.OarlockError, match=message):
            call(X, H)


def test_a_value_cannot_leak_from_a_cell(sim):
    def fn(x, init):
        seen = []
        ol.dynamic_rnn(lambda h, x: (seen.append(h * 2) or h, x), x, init)
        return seen[0] + 1

    with pytest.raises(ol.TraceError, match="changes seen"):
        run(sim, fn, X, H)


def test_a_cell_cannot_write_to_what_it_shares(sim):
    def fn(x, init):
        total = init.sum(0)
        ol.dynamic_rnn(lambda h, x: (h, x + np.add(total, 1, out=total)), x, init)
        return total

    with pytest.raises(ol.TraceError, match="a cell"):
        run(sim, fn, X, H)


def test_a_cell_runs_on_one_stage(sim):
    def split(h, x):
        return ol.broadcast(h + x, [0, 1])

    with pytest.raises(ol.TraceError, match="one stage"):
        run(sim, lambda x, init: ol.dynamic_rnn(split, x, init), X, H)


def test_an_error_in_a_cell_names_its_line_and_leaves_the_program_usable(sim):
    def lookup(h, ids):
        return h + ol.embedding(W, ids), None

    pipe = ol.Pipeline(sim, lambda ids, init: ol.dynamic_rnn(lookup, ids, init)[0])
    with pytest.raises(ol.OpError, match=r"(?s)row 7 .*ol\.embedding\(W, ids\)"):
        pipe(ol.LoDTensor([0, 7], [[0, 2]]), H[:1])
    assert_same_tree(pipe(ol.LoDTensor([0, 1], [[0, 2]]), H[:1]), H[:1] + W.sum(0))
