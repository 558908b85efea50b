"""A function may write to its parameters. The plain call on a copy of them is the reference."""

import copy
import dataclasses
import tracemalloc

import numpy as np
import pytest

import oarlock as ol
from tests.graph.tables import assert_same, each

X = np.random.default_rng(0).normal(size=(6, 4))


def start():
    return {"w": np.eye(4) + 0.1, "mean": np.ones(4), "cache": np.ones((8, 4)), "at": np.array(0)}


def running_mean(p, x):
    h = x @ p["w"]
    p["mean"] = 0.9 * p["mean"] + 0.1 * h.mean(0)
    return h - p["mean"]


def running_mean_in_place(p, x):
    p["mean"] *= 0.9
    p["mean"] += 0.1 * x.mean(0)
    return x - p["mean"]


def appended(p, x):
    p["cache"][p["at"]] = x[0]
    p["at"] += 1
    return x @ p["cache"].T


def read_between_writes(p, x):
    p["cache"][0] = x[0]
    y = x * p["cache"].sum(0)
    p["cache"][[1, 1, 2]] = y[:3]
    np.add.at(p["cache"], [3, 3], x[:2])
    return y + p["cache"][1]


def old_version_read_later(p, x):
    old = p["cache"].copy()
    p["cache"][:6] = x
    return old[:6] + p["cache"][1:7]


def old_version_returned(p, x):
    old = p["cache"][:2].copy()
    p["cache"][:6] += x
    return old


def shifted(p, x):
    p["cache"][1:] = p["cache"][:-1]
    p["cache"][0] = x.sum(0)
    return p["cache"] * 1


def through_a_view(p, x):
    row = p["cache"][2]
    row[1:3] += x[0, :2]
    return x + row


def swapped(p, x):
    p["mean"], p["cache"][0] = p["cache"][0] + x[0], p["mean"]
    return x * p["mean"]


def only_overwritten(p, x):
    p["mean"] = x.max(0)
    p["at"] = 3
    return x + 1


def read_on_another_stage(p, x):
    with ol.stage(0):
        h = x + p["cache"][:6]
    with ol.stage(1):
        p["cache"][2:] = h / 2
        return h + p["cache"][:6]


WRITERS = [running_mean, running_mean_in_place, appended, read_between_writes, shifted, swapped]
WRITERS += [old_version_read_later, old_version_returned, through_a_view, only_overwritten]
WRITERS += [read_on_another_stage]


def assert_follows_the_plain_call(pipe, fn, params):
    for x in (X, 2 * X, X[::-1]):
        assert_same(pipe(x), fn(params, x))
    assert_same(pipe.params(), {name: np.asarray(leaf) for name, leaf in params.items()})


@each(WRITERS)
@pytest.mark.parametrize("gpu", [0, 4])
@pytest.mark.parametrize("layout", [{}, {"microbatches": 3}, {"microbatches": 2, "replicas": 2}])
def test_writes_last_from_call_to_call(fn, layout, gpu):
    given = start()
    with ol.Simulator(4, gpu=gpu) as sim, ol.Pipeline(sim, fn, given, **layout) as pipe:
        assert_follows_the_plain_call(pipe, fn, start())
    assert_same(given, start())


@each([running_mean, read_between_writes, read_on_another_stage])
def test_calls_in_flight_see_each_others_writes(cluster, fn):
    params = start()
    with ol.Pipeline(cluster, fn, start(), microbatches=2) as pipe:
        assert_same(list(pipe.map([X] * 5)), [fn(params, X) for _ in range(5)])
        pipe.submit(X), fn(params, X)
        assert_same(pipe.params(), params)


@each([appended, running_mean])
@pytest.mark.parametrize("stage", [0, 1])
def test_a_call_that_fails_leaves_no_write(cluster, fn, stage):
    @ol.op(out=lambda y, fails: y)
    def check(y, fails):
        if fails:
            raise ValueError("asked for")
        return y

    def failing(p, x, fails):
        with ol.stage(0):
            y = fn(p, x)
        with ol.stage(stage):
            return check(y, fails)

    params = start()
    with ol.Pipeline(cluster, failing, start()) as pipe:
        futures = [pipe.submit(X, fails) for fails in (0, 1, 0, 1)]
        for future in futures[::2]:
            assert_same(future.result(), fn(params, X))
        assert all(isinstance(future.exception(), ol.OpError) for future in futures[1::2])
        assert_same(pipe.params(), params)


def test_a_session_starts_from_the_first_value_and_keeps_its_own(cluster):
    with ol.Pipeline(cluster, appended, start()) as pipe:
        early, own = pipe.session(), start()
        assert_follows_the_plain_call(pipe, appended, own)
        late = pipe.session()
        assert_same(late.params(), start())
        assert_follows_the_plain_call(early, appended, start())
        assert_follows_the_plain_call(late, appended, start())
        assert_follows_the_plain_call(pipe, appended, own)
        pipe.restart(start())
        assert_follows_the_plain_call(pipe, appended, start())


def test_a_write_allocates_only_what_it_writes(sim):
    def decode(p, x, at):
        for layer in range(2):
            p["keys"][layer, :, at] = x
            x = x + p["keys"][layer, :, :4].sum(1)
        return x

    keys = np.zeros((2, 6, 1 << 15, 4))
    with ol.Pipeline(sim, decode, {"keys": keys}) as pipe:
        assert_same(pipe(X, 0), decode({"keys": keys}, X, 0))
        tracemalloc.start()
        got = pipe(X, 1)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert_same(got, decode({"keys": keys}, X, 1))
    assert peak < keys.nbytes / 20


def batch_norm(p, x):
    h = x @ p["w"]
    mean = h.mean(0) if ol.training() else p["mean"]
    if ol.training():
        p["mean"] = 0.9 * p["mean"] + 0.1 * mean
    return np.mean((h - mean) ** 3)


@pytest.mark.parametrize("layout", [{}, {"microbatches": 2, "replicas": 2}])
def test_only_a_step_changes_a_trainers_state(cluster, layout, tmp_path):
    def make():
        return ol.Trainer(cluster, batch_norm, start(), ol.optim.AdamW(0.1), **layout)

    with make() as trainer, make() as other:
        for _ in range(3):
            before = trainer.params()
            trainer.gradients(X), trainer.evaluate(X, fn=running_mean)
            assert np.isnan(trainer.step(X * np.nan))
            assert_same(trainer.params(), before)
            assert trainer.evaluate(X) == pytest.approx(
                np.mean((X @ before["w"] - before["mean"]) ** 3)
            )
            assert trainer.step(X) == pytest.approx(batch_norm(before, X))
            assert_same(trainer.params()["mean"], before["mean"])
        trainer.save(tmp_path)
        other.load(tmp_path)
        assert other.step(X) == trainer.step(X)
        assert_same(other.params(), trainer.params())


def test_state_that_the_loss_is_differentiated_through_must_be_frozen(sim):
    def loss(p, x):
        return np.mean(running_mean(p, x) ** 2)

    with pytest.raises(ol.TraceError, match=r"(?s)mean, which would be trained.*0\.9 \* p"):
        ol.Trainer(sim, loss, start(), ol.optim.SGD(0.1)).step(X)
    trainer = ol.Trainer(sim, loss, start(), ol.optim.SGD(0.1), frozen="mean", microbatches=2)
    step = np.full((4, 4), 1e-6)
    up, down = (loss(start() | {"w": start()["w"] + d}, X) for d in (step, -step))
    assert trainer.gradients(X)[1]["w"].sum() == pytest.approx((up - down) / 2e-6)


def test_converting_a_parameter_is_no_write(sim):
    def loss(p, x):
        p["w"] = p["w"].astype(np.float32)
        return np.mean(x @ p["w"])

    trainer = ol.Trainer(sim, loss, start(), ol.optim.SGD(1.0))
    trainer.step(X)
    np.testing.assert_allclose(trainer.params()["w"], start()["w"] - X.mean(0)[:, None] / 4, 1e-5)


def test_a_field_of_a_dataclass_is_state(sim):
    @dataclasses.dataclass
    class Total:
        value: np.ndarray

    def fn(p, x):
        p.value = p.value + x.sum()
        return p.value

    pipe = ol.Pipeline(sim, fn, Total(np.zeros(())), microbatches=2)
    assert [pipe(X), pipe(X), pipe.params().value] == pytest.approx(X.sum() * np.array([1, 2, 2]))


def grown(p, x):
    p["cache"] = np.concatenate([p["cache"], x])


def counted(p, x):
    p["calls"] += 1


def added(p, x):
    p["new"] = x


def rounded(p, x):
    p["at"] = x.sum()


def tied(p, x):
    p["twin"][0] = x[0]


def marked(p, x):
    with ol.per_microbatch():
        p["mean"] = x.mean(0)


@pytest.mark.parametrize(
    ("fn", "words"),
    [
        (grown, "must stay so"),
        (rounded, "must stay so"),
        (counted, "changes calls"),
        (added, "changes new"),
        (tied, "twice"),
        (marked, "each micro-batch would write its own"),
    ],
)
def test_writes_that_could_not_last_are_refused(sim, fn, words):
    params = start() | {"calls": 0}
    params["twin"] = params["w"]
    before = copy.deepcopy(params)
    with pytest.raises(ol.TraceError, match=words):
        ol.Pipeline(sim, fn, params, microbatches=2)(X)
    assert_same(params, before)


def test_state_on_a_simulator_of_shapes():
    with ol.Simulator(4, shapes_only=True) as sim:
        pipe = ol.Pipeline(sim, read_on_another_stage, start(), microbatches=2, replicas=2)
        assert pipe(X).shape == pipe(X).shape == X.shape


def test_a_cut_leaves_each_layers_cache_on_that_layers_device(sim):
    def decode(layers, x, at):
        for layer in layers:
            layer["keys"][:, at] = x @ layer["w"]
            x = x + layer["keys"].sum(1)
        return x

    layers = [{"w": np.eye(4), "keys": np.zeros((6, 4096, 4))} for _ in range(4)]
    pipe = ol.Pipeline(sim, decode, layers, cut=ol.AutoCut(stages=2))
    assert_same([pipe(X, at) for at in range(2)], [decode(layers, X, at) for at in range(2)])
    assert "stage 1 on" in (text := pipe.explain())
    assert (text.count("journaled("), text.count("@change")) == (4, 0)


def test_state_is_not_trained_in_a_step_that_only_reads_it(sim):
    def loss(p, x, updates):
        if updates:
            p["mean"] = x.mean(0)
        return np.mean(((x - p["mean"]) @ p["w"]) ** 3)

    early, late = (ol.Trainer(sim, loss, start(), ol.optim.SGD(0.1)) for _ in range(2))
    early.step(X, True), early.step(X, False), late.step(X, False)
    assert_same(early.params()["mean"], X.mean(0))
    with pytest.raises(ol.TraceError, match="has had a gradient"):
        late.step(X, True)
