"""scan, against Python's own loop, the plain call and finite differences."""

from functools import partial

import numpy as np
import pytest

import oarlock as ol
from oarlock.devices.base import tree
from tests.graph.tables import assert_same, each, gathers, run, run_split, trainer_of
from tests.oracles import assert_as_plain, assert_gradients, assert_same_tree, ragged

rng = np.random.default_rng(0)
PARAMS = {name: rng.normal(size=(2, 2)) for name in "wu"} | {"b": rng.normal(size=2)}
W, U, B = PARAMS.values()
X = rng.normal(size=(5, 4, 2))  # rows, steps and features
CUTS = [(1, 1), (3, 2)]


def by_python(body, state, xs=None, *, length=None):
    leaves, structure = tree.flatten(xs)
    ys = []
    for t in range(len(leaves[0]) if length is None else length):
        x = None if xs is None else tree.unflatten(structure, [leaf[t] for leaf in leaves])
        state, y = body(state, x)
        ys.append(tree.flatten(tree.map_leaves(lambda v: v if v is None else np.array(v), y)))
    columns = zip(*(leaves for leaves, _ in ys), strict=True)
    return state, tree.unflatten(ys[0][1], [c[0] if c[0] is None else np.stack(c) for c in columns])


def in_time(x):
    return x.swapaxes(0, 1)


def cell(p, h, x):
    h = np.tanh(x @ p["w"] + h @ p["u"] + p["b"])
    return h, h * x


def fibonacci(state, _):
    i, table = state
    before = table[i - 1].copy()
    table[i] += before + table[i - 2]
    return (i + 1, table), before


def shifting(s, x):
    s[1:] = s[:-1]
    s[0] = x[0]
    return s, s


@each(
    [
        lambda scan, x: scan(partial(cell, PARAMS), np.zeros((5, 2)), in_time(x)),
        lambda scan, x: scan(lambda s, x: (s + x, s), x[0] * 0, x),
        lambda scan, x: scan(lambda s, x: (s + x.sum(), None), 0.0, x.astype("f4")),
        lambda scan, x: scan(lambda s, x: (s + (x > 0).sum(dtype="i2"), s > 1), 0, x),
        lambda scan, x: scan(lambda s, _: (s / 2, None), 1, length=3),
        lambda scan, x: scan(lambda s, x: ((s[1], s[1] + x.max()), 1), (0, 0), x.astype("f4")),
        lambda scan, x: scan(lambda s, _: ((s[0] + 1, s[1] + x[:, s[0]]), s[0]), (0, x[:, 0]), B),
        lambda scan, x: scan(lambda s, v: ({"a": v[1], "b": s["a"]}, [v[0], None]), AB, (x, -x)),
        lambda scan, x: scan(lambda s, x: (s, x * 2), None, x),
        lambda scan, x: scan(lambda s, x: (x, s), x[:, 0], in_time(x), length=x.shape[1]),
        lambda scan, x: scan(lambda s, x: (B, s), x[0, 0], x),
        lambda scan, x: scan(fibonacci, (2, x.ravel().copy()), length=9),
        lambda scan, x: scan(fibonacci, (2, in_time(x).copy()), length=2),
        lambda scan, x: scan(shifting, x[0].copy(), x),
        lambda scan, x: scan(lambda s, x: (s - s.mean(0) + x, s.max()), x[:, 0], in_time(x)),
        lambda scan, x: scan(lambda s, x: (s + x.sum(), s), np.float64(0), in_time(x)),
        lambda scan, x: scan(lambda s, x: (s + x.sum(), None), np.float64(1), in_time(x)),
        lambda scan, x: scan(lambda s, x: (s * x, s), x[0, 0], x[x[:, 0, 0] > 0, 0]),
        lambda scan, x: scan(lambda s, x: scan(lambda t, v: (t * v, t), s, x), B, x),
    ]
)
def test_it_gives_what_pythons_loop_gives(sim, fn):
    x = X.copy()
    assert_as_plain(sim, partial(fn, ol.scan), x, want=fn(by_python, X), cuts=CUTS)
    assert_same(x, X)


AB = {"a": X[0], "b": X[1]}


def rnn(p, x):
    with ol.stage(0):
        x, u = in_time(x * p["b"]), p["u"] * 0.5
    with ol.stage(1):
        h, ys = ol.scan(partial(cell, p | {"u": u}), np.zeros_like(x[0]), x)
    return np.mean(h) + np.mean(np.sin(ys))


def counted(p, x):
    def body(state, _):
        i, h = state
        return (i + 1, cell(p, h, x[:, i])[0] / (i + 1)), None

    return np.mean(ol.scan(body, (0, np.zeros((len(x), 2))), length=4)[0][1])


def with_a_running_loss(p, x):
    def body(state, x):
        h, y = cell(p, state[0], x)
        return (h, state[1] + np.mean(y**2)), np.sum(h)

    (_, total), sums = ol.scan(body, (ol.zeros((x.shape[0], 2)), 0.0), in_time(x))
    return total + np.sum(sums**2) / 9


def with_a_state_that_has_no_rows(p, x):
    def body(state, x):
        return (cell(p, state[0], x * state[1])[0], np.sin(state[1] @ p["w"])), None

    return np.mean(ol.scan(body, (x[:, 0], p["b"]), in_time(x))[0][0])


def over_stacked_layers(p, x):
    layers = np.stack([p["w"], p["u"], p["w"]])
    return np.mean(ol.scan(lambda h, w: (np.tanh(h @ w), None), x, layers)[0])


def nested(p, x):
    def outer(h, x):
        return ol.scan(lambda h, _: cell(p, h, x), h * p["b"], length=2)

    return np.mean(ol.scan(outer, x[:, 0], in_time(x))[1] ** 2)


def with_a_branch(p, x):
    def body(state, x):
        i, h = state
        return (i + 1, ol.cond(i % 2, lambda h: cell(p, h, x)[0], lambda h: h * p["b"], h)), None

    return np.mean(ol.scan(body, (0, x[:, 0]), in_time(x))[0][1])


def with_branching_rows(p, x):
    def body(h, x):
        return ol.cond(x[:, 0] > 0, partial(cell, p), lambda h, x: (h * p["b"], x), h, x)

    return np.mean(ol.scan(body, x[:, 0], in_time(x))[1])


@each(
    [
        rnn,
        counted,
        with_a_running_loss,
        with_a_state_that_has_no_rows,
        over_stacked_layers,
        nested,
        with_a_branch,
        with_branching_rows,
    ]
)
def test_a_loop_that_keeps_rows_apart_is_split_and_has_gradients(sim, fn):
    assert_gradients(sim, fn, PARAMS, X, cuts=CUTS)
    assert_same(run_split(sim, fn, X, params=PARAMS, microbatches=2), fn(PARAMS, X))


@each(
    [
        lambda p, x: np.mean(ol.scan(partial(cell, p), p["b"], x[:, 0])[1]),
        lambda p, x: np.mean(ol.scan(lambda s, x: (s - s.mean(0) * x, s), x[:, 0] @ p["w"], W)[1]),
        lambda p, x: np.mean(ol.scan(lambda s, x: (p["b"], s * x), B, x)[1]),
        lambda p, x: np.mean(ol.scan(lambda s, x: (s * x, np.sqrt(s * 0)), p["b"], x[:, 0])[0]),
        lambda p, x: np.mean(ol.scan(fibonacci, (2, in_time(x) * p["b"]), length=2)[0][1]),
        lambda p, x: np.mean(ol.scan(shifting, x[0] @ p["u"], x @ p["w"])[1] ** 2),
        lambda p, x: np.sum(ol.scan(lambda s, v: ((s[0] * v, s[1] * v), s), (x, B), p["w"])[1][1]),
        lambda p, x: np.sum(ol.scan(partial(cell, p), x[:, 0] * p["b"], in_time(x)[:0])[0]),
    ]
)
def test_gradients(sim, fn):
    assert_gradients(sim, fn, PARAMS, X, cuts=CUTS)


@pytest.mark.parametrize("options", [{"recompute": True}, {"schedule": "zb-h1"}])
def test_gradients_under_other_plans(sim, options):
    assert_gradients(sim, rnn, PARAMS, X, cuts=[(2, 1)], **options)


def test_it_is_one_layer_to_the_automatic_cut(sim):
    def deep(p, x):
        ys = in_time(x)
        for _ in range(4):
            ys = ol.scan(partial(cell, p), x[:, 0], ys)[1]
        return np.mean(ys)

    assert_gradients(sim, deep, PARAMS, X, cuts=[(2, 1)], cut=ol.AutoCut(stages=2))


def test_it_nests_with_a_ragged_loop(sim):
    def loss(p, x, h):
        def inner(h, x):
            return ol.scan(lambda h, _: cell(p, h, x), h, length=2)[0], None

        return np.mean(ol.scan(lambda h, _: (ol.dynamic_rnn(inner, x, h)[0], h), h, length=2)[0])

    assert_gradients(sim, loss, PARAMS, ragged(rng, [2, 0, 1], 2), X[:3, 0], cuts=CUTS)


def test_training_on_actors_follows_the_plain_call(actors):
    assert_gradients(actors, rnn, PARAMS, X, cuts=[(2, 2)])


def test_on_simulated_gpus():
    with ol.Simulator(2, topology=ol.Topology(ol.Chip(gpu=True))) as sim:
        assert_gradients(sim, with_a_running_loss, PARAMS, X, cuts=[(2, 1)])
        assert_gradients(sim, with_a_branch, PARAMS, X, cuts=[(1, 1)])
        fn = partial(ol.scan, fibonacci, length=9)
        assert_as_plain(sim, lambda x: fn((2, x.ravel())), X, cuts=[(1, 1)])


def test_the_body_is_traced_once_for_all_lengths(sim):
    traces = []

    def body(s, x):
        traces.append(None)
        return s + (1 if x is None else x), s

    def fn(x, n):
        return ol.scan(body, x.sum(0), x), ol.scan(body, B, length=n)

    pipe, counts = ol.Pipeline(sim, fn), []
    for n in (3, 2, 5, 4, 0, 1):
        want, before = fn(X[:n, 0], n), len(traces)
        assert_same(pipe(X[:n, 0], n), want)
        counts.append(len(traces) - before)
    assert counts[0] == 2 and counts[2:4] == [0, 0]
    with pytest.raises(ol.OpError, match="at least 0, not -1"):
        pipe(X[:3, 0], -1)


def test_python_may_ask_for_a_length_that_is_an_argument(sim):
    def fn(x, n):
        return list(ol.scan(lambda s, _: (s * 2, s), x, length=n)[1])

    assert_as_plain(sim, fn, X, 3, cuts=[(1, 1)])


def test_no_steps_give_the_types_that_steps_would(sim):
    def fn(x):
        return ol.scan(lambda s, x: (s + x.sum(), (s, x > 0)), 0.0, in_time(x).astype("f4"))

    want = np.float32(0), (np.zeros(0, "f4"), np.zeros((0, 5, 2), bool))
    assert_as_plain(sim, fn, X[:, :0], want=want, cuts=CUTS)


def test_a_write_changes_only_the_loops_own_state(sim):
    def body(state, x):
        state[0][0] += 1
        x[0] = 0
        return (state[1], state[1]), state[0] + x

    def fn(x):
        return ol.scan(body, (x[0],) * 2, x), x

    assert_as_plain(sim, fn, X, cuts=CUTS)
    assert_same(fn(X)[0][0], (X[0], X[0]))


def test_each_step_draws_anew_whatever_the_split(sim):
    def fn(x):
        def inner(h, _):
            return h + ol.random.normal(h.shape), ol.random.uniform(h.shape)

        return ol.scan(lambda h, _: ol.scan(inner, h, length=3), x[:, 0], length=2)

    whole = run(sim, fn, X)
    assert_same(run_split(sim, fn, X, microbatches=2, replicas=2), whole)
    for draws in (whole[1], fn(X)[1]):
        assert len(np.unique(draws)) == draws.size == 60


@pytest.mark.parametrize("rowwise", [False, True])
def test_a_users_op_in_the_body(sim, rowwise):
    @ol.op(out=lambda x: x, grad=lambda g, x: g * np.cos(x), rowwise=rowwise)
    def sine(x):
        return np.sin(x)

    def loss(p, x):
        return np.mean(ol.scan(lambda h, x: (sine(h @ p["w"] + x), None), x[:, 0], in_time(x))[0])

    assert_gradients(sim, loss, PARAMS, X, cuts=CUTS)
    with trainer_of(sim, loss, PARAMS, microbatches=2) as trainer:
        trainer.step(X)
        assert bool(gathers(trainer)) != rowwise


def test_an_effect_happens_once_in_each_step(sim, capsys):
    @ol.op(out=())
    def say(*values):
        print(*values)

    def fn(x):
        return ol.scan(lambda s, x: (say(s[0]), say(), ((s[0] + 1, x), x))[2], (0, x), [x[None]][0])

    run(sim, fn, X, microbatches=2)
    assert capsys.readouterr().out == "0\n\n"


def test_a_carried_state_goes_on_in_the_next_micro_batch(sim):
    def fn(x):
        last, ys = ol.scan(lambda s, x: (s * 0.5 + x,) * 2, ol.carry("s", np.zeros((4, 2))), x)
        ol.copy_cross_scope("s", last)
        return ys

    assert_as_plain(sim, fn, X, cuts=[(3, 1)])


def test_a_parameter_is_written_through_the_state(sim):
    def fn(p, x):
        (_, p["table"]), ys = ol.scan(fibonacci, (2, p["table"]), length=3)
        return x + ys.sum()

    params = {"table": np.ones(5)}
    pipe = ol.Pipeline(sim, fn, params, microbatches=2)
    for _ in range(2):
        assert_same(pipe(X), fn(params, X))
    assert_same_tree(pipe.params(), params)


def test_the_simulator_counts_every_step():
    def cost(steps):
        def loss(w, x):
            return np.mean(ol.scan(lambda h, _: (np.tanh(h @ w), None), x, length=steps)[0])

        with ol.Simulator(1, shapes_only=True) as sim:
            trainer = trainer_of(sim, loss, ol.Spec((512, 512), "f4"))
            trainer.step(ol.Spec((512, 512), "f4"))
            return np.array([sim.report().step_time, *sim.report().peak_memory.values()])

    np.testing.assert_allclose(cost(400) / cost(100), 4, rtol=0.2)


@pytest.mark.parametrize(
    ("fn", "message"),
    [
        (lambda x: ol.scan(3, 0, x), "function, not 3"),
        (lambda x: ol.scan(lambda s, x: s, 0, x), "pair"),
        (lambda x: ol.scan(divmod, 0), "needs arrays in `xs`, or a `length`"),
        (lambda x: ol.scan(divmod, 0, [1, 2]), "0 in xs is a scalar"),
        (lambda x: ol.scan(divmod, 0, (x, x[1:])), r"one length.*\[5, 4\]"),
        (lambda x: ol.scan(divmod, 0, x, length=4), r"one length.*\[5, 4\]"),
        (lambda x: ol.scan(lambda s, x: (s, s), 0, (x, x[x[:, 0, 0] > 9])), r"one length.*5, 0"),
        (lambda x: ol.scan(divmod, 0, length=-1), "at least 0"),
        (lambda x: ol.scan(divmod, 0, length=x.sum()), "must be an integer"),
        (lambda x: ol.scan(divmod, {"a": "b"}, x), "a in the state must be an array"),
        (lambda x: ol.scan(lambda s, x: (s, "y"), 0, x), "y must be an array"),
        (lambda x: ol.scan(lambda s, x: ([s], s), 0, x), "structure of the state"),
        (lambda x: ol.scan(lambda s, x: (None, s), 0, x), "structure of the state"),
        (lambda x: ol.scan(lambda s, x: (s + x, s), 0.0, x), r"np.zeros\(\(4, 2\)"),
        (lambda x: ol.scan(lambda s, x: (s[1:], 0), x, x), r"\(5, 4, 2\).*\(4, 4, 2\)"),
        (lambda x: ol.scan(lambda s, x: (s / 2, 0), np.int64(1), x), "int64.*float64"),
        (lambda x: ol.scan(lambda s, x: (x.argmax(), 0), 0.5, x), "Python float.*int64"),
        (lambda x: ol.scan(lambda s, x: (s, x[x > 0]), 0, x), "one shape to be stacked"),
        (lambda x: ol.scan(lambda s, x: (s[s > 0], 0), x[x > -9], x), "shape"),
    ],
)
def test_bad_arguments_and_bodies(sim, fn, message):
    for call in (fn, ol.Pipeline(sim, fn)):
        with pytest.raises(ol.OarlockError, match=message):
            call(X)
