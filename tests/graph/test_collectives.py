"""all_reduce, all_gather, reduce_scatter and broadcast, against NumPy on one device."""

import time

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import oarlock as ol
from tests.oracles import assert_as_plain, assert_gradients, assert_same_tree, bytes_sent
from tests.processes import DEADLINE

rng = np.random.default_rng(0)
X = rng.normal(size=(5, 7))
LARGE = rng.normal(size=(3, 3001))  # enough for all_reduce to scatter and then gather

# Each collective along the second axis, and what it stands for.
COLLECTIVES = {
    "all_reduce": (ol.all_reduce, lambda xs: [sum(xs)] * len(xs)),
    "all_gather": (lambda xs: ol.all_gather(xs, 1), lambda xs: [np.concatenate(xs, 1)] * len(xs)),
    "reduce_scatter": (
        lambda xs: ol.reduce_scatter(xs, axis=-1),
        lambda xs: np.array_split(sum(xs), len(xs), 1),
    ),
    "broadcast": (lambda xs: ol.broadcast(xs[-1], range(len(xs))), lambda xs: xs[-1:] * len(xs)),
}
every_collective = pytest.mark.parametrize("name", COLLECTIVES)


def spread(x, stages):
    parts = []
    for number, stage in enumerate(stages):
        with ol.stage(stage):
            parts.append(np.sin(x + number))
    return parts


def through(name, stages):
    return lambda x: COLLECTIVES[name][0](spread(x, stages))


@every_collective
@pytest.mark.parametrize("count", [1, 2, 3, 4])
def test_values(sim, name, count):
    for x in (LARGE, X[:, :2], X[:0]):
        want = COLLECTIVES[name][1](spread(x, range(count)))
        assert_as_plain(sim, through(name, range(count)), x, want=want, cuts=[(1, 1), (2, 2)])


@every_collective
def test_values_on_actors(actors, name):
    for x in (X, np.tile(LARGE, (2, 2))):
        want = COLLECTIVES[name][1](spread(x, range(4)))
        assert_as_plain(
            actors, through(name, range(4)), x, want=want, cuts=[(2, 2) if x is X else (1, 1)]
        )


@pytest.mark.parametrize("x", [X, LARGE], ids=["small", "large"])
@pytest.mark.parametrize("name", ["all_reduce", "all_gather", "reduce_scatter"])
def test_each_result_is_on_the_stage_of_its_part(sim, name, x):
    def fn(x):
        parts = spread(x, [2, 0, 3])
        with ol.stage(1):
            results = COLLECTIVES[name][0](parts)
        return [np.cos(result) for result in results]

    pipe = ol.Pipeline(sim, fn)
    pipe(x)
    assert [op.place.rank for op in pipe.graph.ops if op.label == "cos"] == [2, 0, 3]
    assert "# plan of cpu:1" not in pipe.explain()


def test_a_broadcast_reaches_the_stages_named_and_an_unmarked_op_follows_it(sim):
    pipe = ol.Pipeline(sim, lambda x: [np.cos(copy) for copy in ol.broadcast(x, [1, 3, 3])])
    assert_array_equal(pipe(X), [np.cos(X)] * 3)
    assert [op.place.rank for op in pipe.graph.ops if op.label == "cos"] == [1, 3, 3]


@pytest.mark.parametrize("x", [X, np.tile(LARGE, 2)], ids=["small", "large"])
def test_every_stage_gets_the_same_bits_whatever_the_timing(actors, x):
    results = set()
    for cluster in (actors, ol.Simulator(4, seed=1), ol.Simulator(3, seed=2)):
        with ol.Pipeline(cluster, through("all_reduce", range(4))) as pipe:
            results |= {result.tobytes() for result in pipe(x.astype(np.float32))}
    assert len(results) == 1


def test_a_large_all_reduce_sends_less_than_twice_a_part(sim):
    ol.Pipeline(sim, lambda x: [y.max() for y in through("all_reduce", range(4))(x)])(LARGE)
    assert all(LARGE.nbytes < sent < 2 * LARGE.nbytes for sent in bytes_sent(sim))


@every_collective
@pytest.mark.parametrize(("count", "x"), [(1, X), (4, X[:, :3]), (3, LARGE)])
def test_gradients(sim, name, count, x):
    def loss(params, x):
        parts = spread(x * params["gain"], range(count))
        results = COLLECTIVES[name][0]([p * params["parts"][i] for i, p in enumerate(parts)])
        rows = sum(np.sum(np.cos(y * (i + 1)), 1) for i, y in enumerate(results))
        return np.mean(rows) / x.shape[1]

    params = {"gain": np.array(0.7), "parts": np.linspace(0.5, 1, count)}
    assert_gradients(sim, loss, params, x, cuts=[(1, 1), (2, 2)])


def test_parameters_kept_in_parts_are_gathered_and_reduced(cluster):
    def loss(params, x):
        with ol.stage(0):
            top = params["top"] * 1
        with ol.stage(1):
            bottom = params["bottom"] * 1
        ws, biases = ol.all_gather([top, bottom]), ol.all_reduce([params["a"], params["b"]])
        return np.mean(np.sin(x @ ws[0] + biases[1]) * (x @ ws[1] + biases[0]))

    params = {"top": X.T[:4, :2], "bottom": X.T[4:, :2], "a": X[0, :2], "b": X[1, :2]}
    assert_gradients(cluster, loss, {k: v.copy() for k, v in params.items()}, X, cuts=[(2, 2)])


@pytest.mark.parametrize("axis", [0, 1, -1])
def test_uneven_parts_scatter_and_gather_back_on_any_axis(sim, axis):
    def fn(x):
        scattered = ol.reduce_scatter(spread(x, range(3)), axis)
        return scattered, ol.all_gather(scattered, axis=axis)

    pipe = ol.Pipeline(sim, fn)
    for x in (X, X[:2, :4], X[:4, :1]):
        total = sum(spread(x, range(3)))
        assert_same_tree(pipe(x), (np.array_split(total, 3, axis), [total] * 3))


def test_a_large_all_reduce_takes_other_sizes_on_later_calls(sim):
    fn = through("all_reduce", range(3))
    pipe = ol.Pipeline(sim, fn)
    for x in (LARGE, LARGE[:, :2], LARGE[:2], LARGE.T, LARGE[:, :0], LARGE.ravel()):
        assert_same_tree(pipe(x), fn(x))


@pytest.mark.parametrize("collective", [ol.all_gather, ol.reduce_scatter])
def test_along_the_batch_they_see_all_its_rows(sim, collective):
    assert_as_plain(sim, lambda x: collective(spread(x, range(2))), X)


def test_scalars_integers_and_sums_over_the_batch(sim):
    def fn(x):
        parts = spread(x, range(3))
        counts = ol.all_reduce([(part > 0).astype(np.int8) for part in parts])
        sums = ol.all_reduce([part.sum() for part in parts])
        return counts, sums, ol.reduce_scatter([part.sum(0) for part in parts])

    assert_as_plain(sim, fn, X)
    assert fn(X)[0][0].dtype == np.int8


@every_collective
def test_trees_go_leaf_by_leaf(sim, name):
    def fn(x):
        return COLLECTIVES[name][0]([{"a": p, "b": (p[:, 1:] * 2,)} for p in spread(x, range(3))])

    parts, plain = spread(X, range(3)), COLLECTIVES[name][1]
    pairs = zip(plain(parts), plain([p[:, 1:] * 2 for p in parts]), strict=True)
    assert_as_plain(sim, fn, X, want=[{"a": a, "b": (b,)} for a, b in pairs], cuts=[(2, 2)])


@every_collective
def test_ragged_parts_keep_their_lod(sim, name):
    lod = [[0, 2, 2, 5]]
    want = [ol.LoDTensor(y, lod) for y in COLLECTIVES[name][1](spread(X, range(2)))]
    assert_as_plain(sim, through(name, range(2)), ol.LoDTensor(X, lod), want=want, cuts=[(2, 2)])


def sparse_parts(x):
    parts = []
    for stage, rows in enumerate([[1, 1, 4], [], [4, 0]]):
        with ol.stage(stage):
            parts.append(ol.SelectedRows(np.array(rows, int), x[: len(rows)] * (stage + 1), 6))
    return parts


@pytest.mark.parametrize("collective", [ol.all_reduce, ol.all_gather])
def test_selected_rows_stay_sparse(cluster, collective):
    def fn(x):
        return collective(sparse_parts(x))

    with ol.Pipeline(cluster, fn) as pipe:
        for result in [*fn(X), *pipe(X)]:
            assert result.rows.tolist() == [1, 1, 4, 4, 0]
            assert_allclose(result.to_dense(), sum(part.to_dense() for part in sparse_parts(X)))


def test_selected_rows_mix_with_dense_parts_and_have_gradients(sim):
    def loss(params, x):
        parts = sparse_parts(params["w"])
        whole = ol.all_reduce([*parts, np.ones((6, 2))])[1]
        copy = ol.broadcast(ol.all_reduce(parts)[2], [3])[0]
        return np.mean(x) * np.sum(np.sin(whole) * copy.to_dense())

    assert_gradients(sim, loss, {"w": X[:3, :2].copy()}, X, cuts=[(1, 1), (2, 2)])


@every_collective
@pytest.mark.parametrize("count", [1, 3])
def test_a_write_to_one_result_shows_nowhere_else(sim, name, count):
    def fn(x):
        parts = spread(x, [0] * count)
        results = COLLECTIVES[name][0](parts)
        results[0] *= 0
        return parts, results[1:]

    parts = spread(X, range(count))
    assert_as_plain(sim, fn, X, want=(parts, COLLECTIVES[name][1](parts)[1:]), cuts=[(1, 1)])


@pytest.mark.parametrize(
    ("fn", "error", "message"),
    [
        (lambda x: ol.all_reduce(x), TypeError, "all_reduce takes a list"),
        (lambda x: ol.all_gather([]), ValueError, "all_gather needs at least one"),
        (lambda x: ol.all_reduce([x, x[:, :1]]), ValueError, r"part 1 has shape \(5, 1\)"),
        (lambda x: ol.all_gather([x, x[:, :1]]), ValueError, r"part 1 has shape \(5, 1\)"),
        (lambda x: ol.reduce_scatter([x, x[0]]), ValueError, r"part 1 has shape \(7,\)"),
        (lambda x: ol.all_reduce([x, x.astype("f4")]), ValueError, "part 1 has dtype float32"),
        (lambda x: ol.all_reduce([x, None]), TypeError | ValueError, "part 1|structure"),
        (lambda x: ol.all_reduce([{"a": x}, {"b": x}]), ValueError, "one structure"),
        (lambda x: ol.all_gather([x, x], 2), ValueError, "axis 2"),
        (lambda x: ol.reduce_scatter([x, x], 1.0), TypeError, "axis"),
        (lambda x: ol.reduce_scatter(sparse_parts(x)), TypeError, "SelectedRows"),
        (lambda x: ol.all_gather(sparse_parts(x), 1), ValueError, "axis 1"),
        (lambda x: ol.all_gather([ol.LoDTensor(x, [[0, 5]])] * 2), ValueError, "LoDTensor's rows"),
        (lambda x: ol.broadcast(x, 2), TypeError, "list of stages"),
        (lambda x: ol.broadcast(x, [0, -1]), ValueError, "stage.*-1"),
    ],
)
def test_bad_input(sim, fn, error, message):
    for call in (fn, ol.Pipeline(sim, fn)):
        with pytest.raises(ol.OarlockError, match=message) as caught:
            call(X)
        assert isinstance(caught.value, error)


@pytest.mark.parametrize("collective", [ol.all_reduce, ol.reduce_scatter])
def test_parts_whose_sizes_turn_out_to_differ_are_not_broadcast(sim, collective):
    def fn(x):
        return collective([x[x > 2], x[x > 1]])

    for call in (fn, ol.Pipeline(sim, fn)):
        with pytest.raises(ol.OarlockError, match=r"part 1 (has|differs in) shape"):
            call(np.array([2, 2, 3]))


def test_the_parts_of_a_split_layer_run_at_the_same_time(actors, tmp_path):
    """Each part waits for all the others, in the forward pass and again in the backward."""

    def meet(value, phase, number):
        (tmp_path / f"{phase}{number}").touch()
        end = time.monotonic() + DEADLINE
        while len([*tmp_path.glob(f"{phase}*")]) < 4:
            if time.monotonic() > end:
                raise TimeoutError(f"part {number} is alone in the {phase} pass")
            time.sleep(0.005)
        return value

    @ol.op(
        out=lambda h, number: h,
        grad=lambda g, h, number: (meet(g, "backward", number), None),
        rowwise=True,
    )
    def together(h, number):
        return meet(h, "forward", number)

    def loss(params, x, meeting):
        with ol.stage(0):
            h = np.tanh(x * params["gain"])
        parts = []
        for i, copy in enumerate(ol.broadcast(h, range(4))):
            with ol.stage(i):
                hidden = np.tanh(copy @ params["up"][i])
                parts.append((together(hidden, i) if meeting else hidden) @ params["down"][i])
        return np.mean(ol.all_reduce(parts)[3] ** 2)

    ws = np.random.default_rng(1).normal(size=(4, 7, 2))
    params = {"gain": 0.5, "up": [*ws], "down": [w.T for w in ws]}
    with ol.Trainer(actors, loss, params, ol.optim.SGD(0.1)) as trainer:
        assert trainer.step(X, ol.static(True)) == pytest.approx(loss(params, X, False))
    assert len([*tmp_path.iterdir()]) == 8
