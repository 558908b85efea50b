"""Kinds of fault in replicas, sparse rows and fused buffers that users have met elsewhere."""

import os

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import oarlock as ol
from tests.front_door.test_replicas import assert_mirrored

SGD = ol.optim.SGD(1.0)
sharded_or_not = pytest.mark.parametrize("shard_optimizer", [False, True])


@sharded_or_not
@pytest.mark.parametrize("microbatches", [1, 2])
def test_fewer_rows_than_replicas(cluster, microbatches, shard_optimizer):
    options = {"replicas": 4, "microbatches": microbatches, "shard_optimizer": shard_optimizer}
    with ol.Trainer(cluster, lambda w, x: np.mean(w * x), np.ones(1), SGD, **options) as trainer:
        assert trainer.step(np.array([1.0, 2.0, 6.0])) == pytest.approx(3)
        assert_allclose(trainer.params(), -2)
        # The replica that had no rows has kept up, and those that now have none add nothing old.
        assert trainer.step(np.ones(8)) == pytest.approx(-2)
        assert trainer.step(np.array([5.0])) == pytest.approx(-15)
        assert_allclose(trainer.params(), -8)
        assert_mirrored(cluster, "params", [0, 1, 2, 3])


def test_a_pipeline_with_fewer_rows_than_replicas(cluster):
    with ol.Pipeline(cluster, lambda x: (x * 2, x.mean(), x.min(), x.sum()), replicas=4) as pipe:
        doubled, *statistics = pipe(np.array([1.0, 2.0, 6.0]))
    assert (doubled.tolist(), statistics) == ([2, 4, 12], [3, 1, 9])


def test_a_replica_with_rows_but_no_counted_token_weighs_nothing(cluster):
    def loss(w, losses, counts):
        return ol.Mean(np.sum(w * losses), np.sum(counts))

    with ol.Trainer(cluster, loss, 1.0, SGD, replicas=4) as trainer:
        assert trainer.gradients(np.array([4.0, 0, 0]), np.array([1, 3, 0])) == (1, 1)


def test_a_weight_tied_across_stages_is_one_weight_in_every_replica(cluster):
    def loss(w, x):
        with ol.stage(0):
            h = x * w
        with ol.stage(1):
            return np.mean(h * w)

    with ol.Trainer(cluster, loss, 3.0, ol.optim.SGD(0.1), replicas=2) as trainer:
        assert trainer.step(np.array([2.0])) == 18
        assert trainer.step(np.array([1.0, 3.0])) == pytest.approx(2 * 1.8**2)
        assert_mirrored(cluster, "params", [0, 2])


ROWS = ol.Microbatches([np.array([1, 1, 4]), np.array([4, 7]), np.zeros(0, int)])
VALUES = ol.Microbatches([np.array([1.0, 2, 5]), np.array([10.0, 1]), np.zeros(0)])
MERGED = np.array([0, 3, 0, 0, 15, 0, 0, 1.0])


def weighted_rows(table, ids, values):
    return np.sum(ol.embedding(table, ids) * values)


@pytest.mark.parametrize(
    ("optimizer", "clip_norm", "change"),
    [
        (SGD, None, MERGED),
        (SGD, 1.0, MERGED / np.linalg.norm(MERGED)),
        (ol.optim.Adam(1.0, eps=1.0), None, MERGED / (MERGED + 1)),
        (ol.optim.Adam(1.0, eps=1.0, lazy=True), None, MERGED / (MERGED + 1)),
    ],
)
def test_sparse_gradients_merge_before_any_norm_or_update(cluster, optimizer, clip_norm, change):
    options = {"replicas": 3, "reduction": "sum", "clip_norm": clip_norm}
    with ol.Trainer(cluster, weighted_rows, np.zeros(8), optimizer, **options) as trainer:
        grad = trainer.gradients(ROWS, VALUES)[1]
        assert (grad.rows.tolist(), grad.value.tolist()) == ([1, 4, 7], [3, 15, 1])
        trainer.step(ROWS, VALUES)
        assert_allclose(trainer.params(), -change, 1e-6)
        assert_mirrored(cluster, "params", [0, 1, 2])


def test_sparse_rows_on_three_devices_are_reduced_on_each(cluster):
    def fn(rows, values):
        parts = []
        for stage in range(3):
            with ol.stage(stage):
                parts.append(ol.SelectedRows(rows[stage], values[stage], 8))
        return [total.to_dense() for total in ol.all_reduce(parts)]

    with ol.Pipeline(cluster, fn) as pipe:
        assert_array_equal(pipe(ROWS.pieces, VALUES.pieces), [MERGED] * 3)


def nan_filled(allocate):
    def prefilled(*args, **kwargs):
        array = allocate(*args, **kwargs)
        if array.dtype.kind == "f":
            array.fill(np.nan)
        return array

    return prefilled


@sharded_or_not
def test_fused_buffers_hold_no_stale_bytes(cluster, monkeypatch, shard_optimizer):
    @ol.op(out=lambda p: p, grad=lambda g, p: np.array(g * 2))
    def doubled(p):
        return p * 2

    def loss(params, x):
        return np.mean(x) * sum(np.sum(doubled(p) if p.ndim == 1 else p * p) for p in params)

    for allocate in (np.empty, np.empty_like):  # on the simulator, this is the devices' memory too
        monkeypatch.setattr(np, allocate.__name__, nan_filled(allocate))
    params = [np.full(shape, 0.5, dtype) for dtype in "fd" for shape in [(), (3,), (5, 7)]]
    options = {"replicas": 2, "clip_norm": 1.0, "shard_optimizer": shard_optimizer}
    with ol.Trainer(cluster, loss, params, SGD, **options) as trainer:
        for _ in range(2):
            # This leaves NaN in every gradient's slot.
            assert np.isnan(trainer.gradients(np.full(3, np.nan))[1][1]).all()
            grads = [np.full(3, 2.0) if p.ndim == 1 else 2 * p for p in params]
            norm = np.sqrt(sum(np.sum(g * g) for g in grads))
            params = [p - g / norm for p, g in zip(params, grads, strict=True)]
            trainer.step(np.ones(3))
            for found, wanted in zip(trainer.params(), params, strict=True):
                assert_allclose(found, wanted, 1e-5)


def test_a_slot_that_this_step_does_not_write_adds_nothing_to_the_norm(cluster):
    def loss(params, x, name):
        return np.mean(x) * (params["a"] + params[name])

    with ol.Trainer(cluster, loss, {"a": 0.0, "b": 0.0}, SGD, replicas=2, clip_norm=1) as trainer:
        trainer.gradients(np.full(2, 1e9), "b")
        trainer.step(np.full(2, 0.25), "a")
        assert trainer.params() == {"a": -0.5, "b": 0}


def test_an_actor_that_dies_in_one_replica_updates_nothing_in_the_other(actors):
    @ol.op(out=lambda x: x, rowwise=True)
    def fragile(x):
        return os._exit(1) if np.isnan(x).any() else x

    def loss(w, x):
        return np.mean(fragile(x) * w)

    with ol.Cluster(cpu=2) as doomed:
        optimizer = ol.optim.Adam(0.1)
        trainer = ol.Trainer(doomed, loss, np.ones(4), optimizer, replicas=2, shard_optimizer=True)
        trainer.step(np.ones((2, 1)))
        saved = trainer.params()
        with pytest.raises(ol.DeviceLostError, match="cpu:1"):
            trainer.step(np.array([[1.0], [np.nan]]))
        np.testing.assert_array_equal(doomed.devices[0].scope["params"], saved)
        assert trainer.steps == 1 and saved[0] < 1
