"""Ragged sequences, branches, fused buffers, sparse rows, collectives and replicas on CuPy."""

import numpy as np
import pytest

import oarlock as ol
from oarlock.devices.base import tree
from oarlock.devices.base.values import map_arrays
from tests.graph.tables import each, run
from tests.handles import test_coalesce, test_cond, test_steps
from tests.handles.paddle_results import assert_stored
from tests.oracles import assert_gradients, assert_same_tree, dense, numeric_gradients, ragged

rng = np.random.default_rng(0)
PARAMS = {"table": rng.normal(size=(4, 2)), "w": rng.normal(size=(2, 2)), "b": rng.normal(size=2)}
X = ragged(rng, [[2, 0], [], [1, 3, 2], [0], [2]], 2)
H = rng.normal(size=(5, 2))


def on(number, fn, *args):
    with ol.stage(number):
        return fn(*args)


def pooled(x):
    while isinstance(x, ol.LoDTensor):
        x = ol.sequence_pool(x, "sum")
    return x


def rowwise(p, x, h):
    y = np.where(x > 0, x @ p["w"], p["b"] * x)
    return pooled(np.concatenate([y, x], 1)[:, 1:3] - y.max(1, keepdims=True))


def lengths(p, x, h):
    return pooled(ol.LoDTensor(x.data * p["b"], x.lod)) * x.lengths[:, None]


def pools(p, x, h):
    hows = ("sum", "mean", "max", "first", "last")
    return sum(pooled(np.sin(ol.sequence_pool(x @ p["w"], how))) for how in hows)


def steps(p, x, h):
    table = ol.lod_rank_table(x)
    packed = on(0, ol.lod_tensor_to_array, x * p["b"], table)
    return pooled(np.sin(on(2, ol.array_to_lod_tensor, packed, table)))


def loops(p, x, h):
    def cell(h, x):
        h = ol.cond(x[:, 0] > 0, lambda h: np.tanh(h @ p["w"]), np.sin, h + x)
        return h, h * ol.embedding(p["table"], (x[:, 1] > 0) * 2)

    final, ys = ol.dynamic_rnn(lambda h, inner: ol.dynamic_rnn(cell, inner, h), x, h * p["b"])
    return final + pooled(ys)


def branches(p, x, h):
    fns = [lambda x, i=i: on(i, lambda: np.sin(x @ p["w"] + i)) for i in range(3)]
    by_sequence = ol.switch((h > 0).sum(1), fns, x * p["b"])
    return pooled(ol.cond(x[:, 0] > 0, *fns[::2], by_sequence))


def fused(p, x, h):
    (w, b), buffer = ol.coalesce_tensor([p["w"], p["b"]], copy_data=True, align_size=48)
    buffer *= 2
    w[0] += b
    return h @ w + np.sin(buffer).sum()


def sparse(p, x, h):
    looked_up = on(0, ol.embedding, p["table"], (x[:, 0] > 0) * 3)
    return pooled(looked_up * on(2, ol.embedding, p["table"], (x[:, 1] > 0) * 1))


def collectives(p, x, h):
    copies = ol.broadcast(h @ p["w"], range(3))
    parts = [on(i, np.sin, y * (i + 1)) for i, y in enumerate(copies)]
    joined = ol.all_gather(ol.reduce_scatter(parts, axis=1), axis=1)
    return ol.all_reduce(joined)[1] * joined[0] * p["b"]


OPERATORS = [rowwise, lengths, pools, steps, loops, branches, fused, sparse, collectives]


@each(OPERATORS)
def test_plain_calls_on_device_arrays(cupy, fn):
    got = fn(*map_arrays(cupy.asarray, (PARAMS, X, H)))
    assert isinstance(got, cupy.ndarray)
    assert_same_tree(got.get(), fn(PARAMS, X, H))


def test_plain_calls_build_from_device_arrays(cupy):
    x = ol.LoDTensor.from_sequences([cupy.ones((2, 3)), cupy.zeros((0, 3)), cupy.ones((1, 3))])
    assert ol.LoDTensor(x.data, [cupy.asarray([0, 2, 2, 3])]).lod == x.lod == [[0, 2, 2, 3]]
    table = ol.lod_rank_table(x)
    back = ol.array_to_lod_tensor(list(ol.lod_tensor_to_array(x, table)), table)
    routed = ol.cond([1, 0, 0], np.negative, np.positive, back)
    assert routed.data.get()[:, 0].tolist() == [-1, -1, 1]
    _, buffer = ol.coalesce_tensor([x.data, ol.Spec((1,), float)], set_constant=True, constant=2)
    assert buffer.get().tolist() == [2] * (2 * 256 // 8)


def test_paddles_results(mixed):
    with ol.Pipeline(mixed, test_steps.round_trip, placement=[1, 2, 1]) as pipe:
        for case in test_steps.CASES:
            results = pipe(test_steps.input_of(case), ol.static(case["level"]))
            test_steps.assert_matches(case, *results)

    def routed(mask, x):
        return ol.cond(
            mask, lambda x: on(1, lambda: 2 * x + 1), lambda x: x * x - 3, on(0, np.copy, x)
        )

    with ol.Pipeline(mixed, routed, placement=[1, 2]) as pipe:
        for case in test_cond.CASES:
            assert_stored(pipe(*test_cond.inputs_of(case)[:2]), case["out"])
    with ol.Pipeline(mixed, test_coalesce.paddles) as pipe:
        for case in (case for case in test_coalesce.CASES if case["attrs"]["align_size"] > 0):
            results = pipe(*test_coalesce.inputs_of(case), ol.static(case["attrs"]))
            test_coalesce.assert_matches(case, *results)


@each(OPERATORS)
def test_results_and_gradients_over_cpus_and_gpus(mixed, fn):
    def staged(*args):
        return on(1, fn, *args)

    def loss(*args):
        return on(2, np.mean, on(2, np.sin, staged(*args)))

    got = run(mixed, staged, X, H, params=PARAMS, microbatches=5, placement=[0, 1, 2])
    assert_same_tree(got, fn(PARAMS, X, H))
    want = numeric_gradients(loss, PARAMS, X, H)
    assert_gradients(mixed, loss, PARAMS, X, H, want=want, cuts=[(2, 1)])
    assert_gradients(mixed, loss, PARAMS, X, H, want=want, cuts=[(1, 2)], placement=[1, 1, 1])


@pytest.mark.parametrize("shard", [False, True])
@pytest.mark.parametrize(
    "optimizer", [ol.optim.SGD(0.1), ol.optim.AdamW(0.1), ol.optim.Adam(0.1, lazy=True)]
)
def test_replicas_on_gpus_train_as_one_cpu_does(mixed, optimizer, shard):
    def loss(*args):
        return np.mean(sparse(*args) * rowwise(*args))

    def trained(**options):
        trainer = ol.Trainer(mixed, loss, PARAMS, optimizer, clip_norm=0.5, **options)
        losses = [trainer.step(X, H) for _ in range(3)]
        gradients = trainer.gradients(X, H)[1]
        assert isinstance(gradients["table"], ol.SelectedRows)
        return tree.flatten([losses, gradients, trainer.params()])[0]

    ours = trained(replicas=2, placement=[1, 1, 1], microbatches=2, shard_optimizer=shard)
    for value, expected in zip(ours, trained(placement=[0, 0, 0]), strict=True):
        np.testing.assert_allclose(dense(value), dense(expected), rtol=1e-7, atol=1e-10)


def test_bad_values_on_a_gpu_are_named(mixed):
    def fn(index, ids):
        with ol.stage(0):
            return ol.switch(index, [np.sin, np.cos], ol.embedding(PARAMS["table"], ids))

    pipe = ol.Pipeline(mixed, fn, placement=[1])
    with pytest.raises(ol.OpError, match="row 4 is outside the height 4"):
        pipe(np.array([0]), np.array([4]))
    with pytest.raises(ol.OpError, match="index 2"):
        pipe(np.array([2]), np.array([3]))
