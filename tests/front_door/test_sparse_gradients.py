"""`embedding` gives a gradient of a few rows, which trains as its dense form would."""

import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import oarlock as ol
from tests.front_door.test_fused_buckets import Textbook
from tests.front_door.test_replicas import assert_mirrored
from tests.oracles import assert_as_plain, assert_gradients, dense

SGD = ol.optim.SGD(0.1)
rng = np.random.default_rng(0)
PARAMS = {"table": rng.normal(size=(8, 2)), "gain": rng.normal(size=2)}
TABLE = PARAMS["table"]
IDS = np.array([5, 1, 5, 5, 0, 1, 6])
BATCHES = [IDS, np.array([2]), np.array([1, 1, 3])]
LAYOUTS = [{"microbatches": 3}, {"replicas": 2}, {"replicas": 4, "shard_optimizer": True}]


def loss(params, ids, tied=False):
    with ol.stage(0):
        rows = ol.embedding(params["table"], ids)
    with ol.stage(1):
        return np.mean(np.sin(rows) * params["gain"]) + (np.sum(params["table"]) if tied else 0)


def gradients(params, ids, tied=False):
    rows = params["table"][ids]
    table = np.full(TABLE.shape, float(tied))
    np.add.at(table, ids, np.cos(rows) * params["gain"] / rows.size)
    return {"table": table, "gain": np.sin(rows).sum(0) / rows.size}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_gradient_holds_each_row_that_was_read_once(cluster, layout):
    with ol.Trainer(cluster, loss, PARAMS, SGD, **layout) as trainer:
        for ids in BATCHES:
            grad = trainer.gradients(ids)[1]["table"]
            assert (grad.rows.tolist(), grad.height) == (sorted({*ids}), 8)
            assert_allclose(grad.to_dense(), gradients(PARAMS, ids)["table"])


def optimizers(lazy):
    return [
        ol.optim.SGD(0.1, lazy=lazy),
        ol.optim.SGD(0.1, 0.9, lazy=lazy),
        ol.optim.SGD(0.1, weight_decay=0.2, lazy=lazy),
        ol.optim.Adam(0.1, lazy=lazy),
        ol.optim.AdamW(0.1, 0.5, decay=lambda path, leaf: path == "table", lazy=lazy),
    ]


def check_training(cluster, optimizer, layout, ties=(False, False, False)):
    textbook = Textbook(optimizer, PARAMS, clip_norm=0.3)
    with ol.Trainer(cluster, loss, PARAMS, optimizer, clip_norm=0.3, **layout) as trainer:
        for ids, tied in zip(BATCHES, ties, strict=True):
            trainer.step(ids, ol.static(tied))
            rows = {"table": np.unique(ids)} if optimizer.lazy and not tied else None
            textbook.step(gradients(textbook.params, ids, tied), rows)
            textbook.check(trainer)
        devices = len(cluster.devices)
        owners = range(0, devices, devices // layout.get("replicas", 1))
        assert_mirrored(cluster, "table", [*owners])
        return trainer.params()["table"]


@pytest.mark.parametrize("layout", LAYOUTS[::2])
@pytest.mark.parametrize("optimizer", optimizers(False) + optimizers(True))
def test_updates_are_those_of_the_dense_form_or_of_the_rows_alone(sim, optimizer, layout):
    table = check_training(sim, optimizer, layout)
    if optimizer.lazy or not optimizer.weight_decay:
        assert_array_equal(table[[4, 7]], TABLE[[4, 7]])


@pytest.mark.parametrize(("replicas", "shard"), [(9, False), (11, True), (12, True)])
def test_many_replicas_reduce_rows_and_buckets_alike(replicas, shard):
    sim, ids = ol.Simulator(replicas, seed=replicas), np.arange(replicas + 2) % 7
    options = {"replicas": replicas, "shard_optimizer": shard, "clip_norm": 0.3}
    trainer = ol.Trainer(sim, loss, PARAMS, ol.optim.Adam(0.1), **options)
    textbook = Textbook(ol.optim.Adam(0.1), PARAMS, clip_norm=0.3)
    for batch in (ids, ids[:2]):
        trainer.step(batch)
        textbook.step(gradients(textbook.params, batch))
    textbook.check(trainer)
    for name in PARAMS:
        assert_mirrored(sim, name, [*range(replicas)])


@pytest.mark.parametrize("lazy", [False, True])
def test_the_same_on_actors(actors, lazy):
    check_training(actors, ol.optim.Adam(0.1, lazy=lazy), LAYOUTS[1])


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("ties", [(False, True, False), (True, False, True)])
def test_a_table_whose_gradient_is_sparse_in_some_steps_and_dense_in_others(sim, ties, layout):
    check_training(sim, ol.optim.Adam(0.1), layout, ties)
    lazily = ol.optim.Adam(0.1, lazy=True)
    if ties[0] and "shard_optimizer" in layout:
        with pytest.raises(ValueError, match=r"table.*shard_optimizer or lazy"):
            check_training(sim, lazily, layout, ties)
    else:
        check_training(sim, lazily, layout, ties)


def on_two_stages(params, ids):
    with ol.stage(0):
        first = ol.embedding(params["table"], ids)
    with ol.stage(1):
        return np.mean(np.sin(first * ol.embedding(params["table"], ids // 2)) * params["gain"])


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    ("fn", "optimizer"),
    [(loss, SGD), (loss, ol.optim.AdamW(0.1, lazy=True)), (on_two_stages, SGD)],
)
def test_a_step_takes_no_memory_like_the_tables(sim, fn, optimizer, layout):
    params = PARAMS | {"table": np.ones((250_000, 2))}
    trainer = ol.Trainer(sim, fn, params, optimizer, clip_norm=0.1, **layout)
    trainer.step(IDS)
    trainer.gradients(IDS)
    tracemalloc.start()
    try:
        trainer.step(IDS * 1000)
        trainer.gradients(IDS)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < params["table"].nbytes / 10


def test_a_table_that_several_stages_read_keeps_a_sparse_gradient(cluster):
    assert_gradients(cluster, on_two_stages, PARAMS, IDS)
    with ol.Trainer(cluster, on_two_stages, PARAMS, SGD, replicas=2) as trainer:
        for ids in BATCHES:
            before, (value, grads) = trainer.params(), trainer.gradients(ids)
            assert grads["table"].rows.tolist() == sorted({*ids, *(ids // 2)})
            assert trainer.step(ids) == value == pytest.approx(on_two_stages(before, ids))
            assert_allclose(
                trainer.params()["table"], before["table"] - 0.1 * dense(grads["table"])
            )


@pytest.mark.parametrize(("sparse", "whole"), [(0, 0), (0, 1), (1, 0)])
def test_sparse_plus_dense_is_dense(sim, sparse, whole):
    def tied(params, ids):
        with ol.stage(whole):
            keys = np.tanh(params["table"]).T
        with ol.stage(sparse):
            return np.mean(np.sin(ol.embedding(params["table"], ids) @ keys))

    assert_gradients(sim, tied, PARAMS, IDS)
    grads = ol.Trainer(sim, tied, PARAMS, SGD, replicas=2).gradients(IDS)[1]
    assert type(grads["table"]) is np.ndarray


def test_one_replicas_gradient_is_sparse_and_anothers_dense(sim):
    def either(table, ids):
        return np.mean(ol.embedding(table, ids) if ids.ndim == 1 else table[ids])

    trainer = ol.Trainer(sim, either, np.zeros(4), ol.optim.SGD(1.0), replicas=2)
    trainer.step(ol.Microbatches([np.array([0, 0, 1]), np.array([[1, 3]])]))
    assert_allclose(trainer.params(), [-0.4, -0.4, 0, -0.2])
    assert_mirrored(sim, "params", [0, 2])


@pytest.mark.parametrize(
    ("ids", "row"),
    [
        (IDS.astype(np.uint8), ()),
        (IDS.astype(np.uint64), (2, 2)),
        (IDS.astype(np.int16), (17,)),
        (IDS, (0,)),
        (np.arange(12, dtype=np.int32).reshape(3, 2, 2) % 5, (2,)),
        (np.zeros((3, 0), int), (2,)),
    ],
)
def test_ids_and_rows_of_any_shape_and_integer_type(sim, ids, row):
    def total(params, ids):
        return np.sum(np.sin(ol.embedding(params["table"], ids)))

    table = np.random.default_rng(1).normal(size=(7, *row))
    want = np.zeros_like(table)
    np.add.at(want, ids, np.cos(table[ids]))
    assert_as_plain(sim, lambda ids: ol.embedding(table, ids), ids, want=table[ids], cuts=[(2, 2)])
    with ol.Trainer(sim, total, {"table": table}, SGD, replicas=2, reduction="sum") as trainer:
        assert trainer.gradients(ids)[1]["table"].value.shape == (len(np.unique(ids)), *row)
        trainer.step(ids)
        assert_allclose(trainer.params()["table"], table - 0.1 * want)


@pytest.mark.parametrize("ids", [3, np.int8(3), [3, 3, 0], [], ol.whole(IDS)])
def test_ids_that_are_no_part_of_the_batch(sim, ids):
    def shifted(params, x, ids):
        return np.mean(np.sin(x + np.sum(ol.embedding(params["table"], ids))))

    x, plain = np.arange(5.0), IDS if not isinstance(ids, int | np.int8 | list) else ids
    want = np.zeros_like(TABLE)
    np.add.at(want, plain, np.mean(np.cos(x + TABLE[plain].sum())))
    trainer = ol.Trainer(sim, shifted, PARAMS, SGD, replicas=2, microbatches=2)
    value, grads = trainer.gradients(x, ids)
    assert value == pytest.approx(shifted(PARAMS, x, plain))
    assert_allclose(grads["table"].to_dense(), want)


def test_ids_that_a_mask_picks_may_leave_a_replica_none(sim):
    def masked(params, ids):
        return np.sum(np.sin(ol.embedding(params["table"], ids[ids < 2])))

    assert_gradients(sim, masked, PARAMS, IDS, reduction="sum")
    assert_gradients(sim, masked, PARAMS, IDS + 2, reduction="sum", cuts=[(1, 2)])


def test_a_float32_table_in_a_float64_loss_stays_float32(sim):
    params = PARAMS | {"table": TABLE.astype(np.float32)}
    trainer = ol.Trainer(sim, loss, params, SGD, replicas=2, clip_norm=9.0)
    grad = trainer.gradients(IDS)[1]["table"]
    trainer.step(IDS)
    assert (grad.value.dtype, trainer.params()["table"].dtype) == (np.float32, np.float32)
    assert_allclose(grad.to_dense(), gradients(params, IDS)["table"], 1e-5)


@pytest.mark.parametrize("outside", [8, -1])
def test_an_id_outside_the_height_is_named_and_changes_nothing(cluster, outside):
    ids, message = np.append(IDS, outside), f"row {outside} is outside the height 8"
    with pytest.raises(ValueError, match=message):
        loss(PARAMS, ids)
    with ol.Trainer(cluster, loss, PARAMS, SGD, replicas=2, microbatches=2) as trainer:
        with pytest.raises(ol.OpError, match=message):
            trainer.step(ids)
        assert_array_equal(trainer.params()["table"], TABLE)
        trainer.step(BATCHES[1])
        want = TABLE - 0.1 * gradients(PARAMS, BATCHES[1])["table"]
        assert_allclose(trainer.params()["table"], want)


@pytest.mark.parametrize(
    ("table", "ids", "message"),
    [
        (TABLE, IDS * 1.0, "ids must be integers, not float64"),
        (TABLE, IDS > 1, "ids must be integers, not bool"),
        (TABLE, None, "ids must be an array"),
        (np.array(1.0), IDS, "table is a scalar"),
    ],
)
def test_bad_tables_and_ids(sim, table, ids, message):
    for call in (ol.embedding, lambda table, ids: ol.Pipeline(sim, ol.embedding, table)(ids)):
        with pytest.raises(ol.OarlockError, match=message) as caught:
            call(table, ids)
        assert isinstance(caught.value, ValueError | TypeError)


@pytest.mark.parametrize(
    "table_of",
    [
        lambda p: np.tanh(p["table"]) * p["gain"],
        lambda p: ol.embedding(p["table"], np.arange(8)[::-1]),
        lambda p: ol.broadcast(p["table"], [1])[0],
        lambda p: ol.stop_gradient(TABLE),
    ],
)
def test_a_table_that_is_computed_or_constant(sim, table_of):
    def indirect(params, ids):
        return loss(params | {"table": table_of(params)}, ids)

    assert_gradients(sim, indirect, PARAMS, IDS, cuts=[(1, 1), (2, 2)])


def test_a_table_may_be_the_batch(sim):
    assert_as_plain(sim, lambda x: ol.embedding(x, [1]), TABLE, want=TABLE[[1]])
