"""Automatic stages, against the plain call and against every cut made by hand."""

import bisect
import itertools
import math
import re
from contextlib import nullcontext
from functools import cache, partial

import numpy as np
import pytest

import oarlock as ol
from benchmarks.simulator import models
from tests.graph.tables import assert_same, each, run, trainer_of
from tests.oracles import assert_gradients, numeric_gradients, ragged

RNG = np.random.default_rng(0)
PARAMS = {name: RNG.normal(size=(2, 2)) for name in "abcde"}
X, IDS, SEQUENCES = RNG.normal(size=(7, 2)), RNG.integers(2, size=7), ragged(RNG, [2, 0, 3, 1], 2)
MIB = 1 << 20
sine = ol.op(np.sin, out=lambda x: x, grad=lambda g, x: g * np.cos(x), pure=True, rowwise=True)


def chain(p, x, order="abcde"):
    for name in order:
        x = np.tanh(x @ p[name])
    return np.mean(x**2)


def skips(p, x):
    first = h = np.tanh(x @ p["a"])
    for name in "bcde":
        h = np.tanh(h @ p[name]) + first
    return np.mean((h - x) ** 2)


def tied(p, ids):
    h = np.tanh(ol.embedding(p["a"], ids) @ p["b"]) @ p["c"] @ p["b"]
    return np.mean((h @ p["a"].T) ** 2)


def decayed(p, x):
    return sum(np.sum(w**2) for w in p.values()) + chain(p, x)


def branches(p, x):
    left, right = (lambda h: np.tanh(h @ p["b"]) @ p["c"]), (lambda h: h @ p["d"])
    return chain(p, ol.cond(x[:, 0] > 0, left, right, x @ p["a"]), "e")


def masked(p, x):
    h = np.tanh((x @ p["a"])[x[:, 0] > 0] @ p["b"]) @ p["c"]
    return ol.Mean(np.sum(h**2), np.sum(x[:, 0] > 0))


def recurrent(p, sequences):
    def cell(state, x):
        return (np.tanh(state @ p["b"] + x),) * 2

    h = sequences @ p["a"]
    last, y = ol.dynamic_rnn(cell, h, ol.sequence_pool(h, "sum") @ p["c"])
    return chain(p, ol.sequence_pool(y @ p["d"], "mean") + last, "e")


def opaque(p, x):
    return np.mean(sine(sine(x @ sine(p["a"])) @ p["b"]))


def batch_of(loss):
    return {tied: IDS, recurrent: SEQUENCES}.get(loss, X)


@cache
def gradients_of(loss):
    return numeric_gradients(loss, PARAMS, batch_of(loss))


def shaped(*shape):
    return ol.Spec(shape, np.float32)


def layers(*widths):
    return [shaped(*shape) for shape in itertools.pairwise(widths)]


def network(params, x, starts=None):
    """`starts` has the first layer of each stage but the first. A dict is a transformer's block."""
    for number, layer in enumerate(params):
        with nullcontext() if starts is None else ol.stage(bisect.bisect(starts, number)):
            if isinstance(layer, dict):
                x = x + models._attention(layer, x, heads=2)
                x = x + np.maximum(x @ layer["up"], 0) @ layer["down"]
            else:
                x = np.tanh(x @ layer)
    return np.mean(x**2)


def planned(devices, params, x, starts=None, topology=None, microbatches=8, **options):
    """A trainer after two steps on shapes alone, and the simulator's report of the second."""
    sim = ol.Simulator(devices, topology=topology, shapes_only=True)
    loss = partial(network, starts=starts)
    trainer = trainer_of(sim, loss, params, microbatches=microbatches, **options)
    trainer.step(x)
    trainer.step(x)
    return trainer, sim.report()


def stages_of(program, label="MatMul"):
    return [op.stage for op in program.graph.ops if op.label == label and not op.backward]


@each([chain, skips, tied, decayed, branches, masked, recurrent, opaque])
@pytest.mark.parametrize(
    "options",
    [
        {"schedule": "1f1b"},
        {"schedule": "zb-v", "recompute": True},
        {"schedule": "auto", "cut": ol.AutoCut(measure=True, stages=3)},
    ],
    ids=lambda options: options["schedule"],
)
def test_the_gradients_are_the_plain_call_s(sim, fn, options):
    want, cuts = gradients_of(fn), [(3, 1), (2, 2)]
    assert_gradients(sim, fn, PARAMS, batch_of(fn), cuts=cuts, want=want, **options)


@pytest.mark.parametrize("measure", [False, True])
def test_every_device_gets_a_stage_and_measuring_updates_nothing(cluster, measure):
    trainer = trainer_of(cluster, skips, PARAMS, microbatches=2, cut=ol.AutoCut(measure=measure))
    assert trainer.step(X) == pytest.approx(skips(PARAMS, X))
    assert {op.place.name for op in trainer.graph.ops} == {d.name for d in cluster.devices}
    for name, value in trainer.params().items():
        np.testing.assert_allclose(value, PARAMS[name] - 0.1 * gradients_of(skips)[name], 1e-6)


@pytest.mark.parametrize("measure", [False, True])
def test_instances_carried_values_and_objects_are_not_torn_apart(sim, measure):
    @ol.op(out=lambda x: x)
    class Counting:
        calls = 0

        def __call__(self, x):
            self.calls += 1
            return x + self.calls

    def fn(p, x):
        counting = Counting()
        h = counting(counting(x @ p["a"]) @ p["b"]) @ p["c"] + ol.carry("last", np.zeros(2))
        ol.copy_cross_scope("last", h[-1], to_main_scope=True)
        items = ol.op(lambda h: (row for row in h))(h)  # which cannot be pickled
        return ol.op(lambda items, h: np.stack([*items]) + h)(items, h @ p["d"] @ p["e"])

    cuts = ol.AutoCut(stages=1), ol.AutoCut(measure=measure)
    whole, parted = (ol.Pipeline(sim, fn, PARAMS, microbatches=2, cut=cut) for cut in cuts)
    for _ in range(2):
        assert_same(parted(X), whole(X))
    assert len(set(stages_of(parted))) > len(set(stages_of(whole))) == 1


def test_a_later_trace_leaves_the_parameters_where_they_are(sim):
    trainer = trainer_of(sim, chain, PARAMS, microbatches=2)
    for order, stages in [("abcd", [0, 1, 2, 3]), ("bde", [1, 3, 3]), ("cab", [2, 2, 2])]:
        gradients, want = trainer.gradients(X, order)[1], numeric_gradients(chain, PARAMS, X, order)
        np.testing.assert_allclose([*gradients.values()], [*want.values()], atol=1e-7)
        assert stages_of(trainer) == stages


def test_one_mark_turns_it_off(sim):
    trainer = trainer_of(sim, partial(network, starts=()), [*PARAMS.values()])
    trainer.step(X)
    assert set(stages_of(trainer)) == {0}
    assert "automatically" not in trainer.explain()


@pytest.mark.parametrize("fn", [lambda x: x, lambda x: 3, lambda x: x + 1], ids=["x", "3", "x+1"])
def test_a_function_may_have_nothing_to_cut(sim, fn):
    assert_same(run(sim, fn, X, cut=ol.AutoCut(measure=True, memory=MIB)), fn(X))


@pytest.mark.parametrize(
    ("options", "devices"),
    [
        ({"schedule": "interleaved"}, [0, 1, 0, 1]),
        ({"schedule": "zb-v"}, [0, 1, 1, 0]),
        ({"placement": [1, 0, 1]}, [1, 0, 1]),
        ({"cut": ol.AutoCut(stages=4)}, [0, 0, 1, 1]),
        ({"cut": ol.AutoCut(stages=50)}, [0, 0, 1, 1]),
        ({"replicas": 2}, [0]),
    ],
    ids=["interleaved", "zb-v", "placed", "four", "more than the layers", "replicas"],
)
def test_how_many_stages_there_are(options, devices):
    trainer, _ = planned(2, layers(*[64] * 5), shaped(64, 64), **options)
    found = re.findall(r"^stage \d+ on cpu:(\d)", trainer.explain(), re.MULTILINE)
    assert [*map(int, found)] == devices


HEAVY_OUTPUT = [*models.transformer_params(shaped, 4, 64, 1)["layers"], shaped(64, 2048)]
UNEVEN = layers(256, 1024, 1024, 512, 64, 128, 2048, 256)


@pytest.mark.parametrize(
    ("params", "x", "schedule"),
    [
        (HEAVY_OUTPUT, shaped(16, 32, 64), "1f1b"),
        (UNEVEN, shaped(1024, 256), "1f1b"),
        (UNEVEN, shaped(1024, 256), "zb-h1"),
    ],
    ids=["transformer", "uneven", "uneven, zb-h1"],
)
def test_it_is_within_5_percent_of_the_best_cut_between_layers(params, x, schedule):
    def step_time(starts):
        return planned(3, params, x, starts, schedule=schedule)[1].step_time

    best = min(map(step_time, itertools.combinations(range(1, len(params)), 2)))
    assert step_time(None) <= 1.05 * best


def test_a_faster_chip_gets_more_layers():
    topology = ol.Topology([ol.Chip(flops=1e9), ol.Chip(flops=3e9)])
    trainer, _ = planned(2, layers(*[512] * 9), shaped(512, 512), topology=topology)
    assert stages_of(trainer) == [0] * 2 + [1] * 6


def test_a_slow_link_moves_the_cut_to_where_few_bytes_cross():
    params, x = layers(512, 512, 512, 512, 512, 8, 512, 512), shaped(512, 512)
    slow = ol.Topology(link=ol.Link(1e-5, 1e7))
    assert stages_of(planned(2, params, x)[0]).index(1) == 3
    assert stages_of(planned(2, params, x, topology=slow)[0]).index(1) == 5
    assert stages_of(planned(2, params, x, cut=ol.AutoCut(topology=slow))[0]).index(1) == 5


def test_between_two_layers_the_cut_is_at_the_thinnest_value(sim):
    def fn(p, x):
        wide = np.repeat(x @ p["a"], 50, axis=1)
        return np.tile(np.tanh(wide)[:, ::50].max(1, keepdims=True), 2) @ p["b"]

    assert_same(run(sim, fn, PARAMS, X), fn(PARAMS, X))
    pipe = ol.Pipeline(sim, fn, PARAMS)
    pipe(X)
    assert sim.report().link_bytes["cpu:0", "cpu:1"] == X[:, :1].nbytes


def test_measuring_sees_what_estimates_do_not():
    def fn(p, x):
        for name in "abcd":
            x = x @ p[name]
        return x

    for measure, stages in [(False, [0, 0, 1, 1]), (True, [0, 1, 1, 1])]:
        with ol.Simulator(2, topology=ol.Topology()) as sim:
            sim.slow(0, 3)
            pipe = ol.Pipeline(sim, fn, PARAMS, cut=ol.AutoCut(measure=measure))
            pipe(X)
            assert stages_of(pipe) == stages


@pytest.mark.parametrize("given", ["to the cut", "to the chip"])
def test_it_gives_up_balance_to_fit(given):
    params, x, limit = layers(*[128] * 13), shaped(8192, 128), 8.5 * MIB
    assert max(planned(4, params, x)[1].peak_memory.values()) > limit
    options = {"cut": ol.AutoCut(memory=limit)}
    if given == "to the chip":
        options = {"topology": ol.Topology(ol.Chip(memory=limit))}
    assert max(planned(4, params, x, **options)[1].peak_memory.values()) <= limit


@pytest.mark.parametrize(
    "options",
    [{}, {"schedule": "gpipe"}, {"schedule": "zb-v"}, {"recompute": True}],
    ids=["1f1b", "gpipe", "zb-v", "recompute"],
)
@pytest.mark.parametrize(("rows", "width"), [(64, 1024), (8192, 128)])
def test_the_memory_that_it_expects_is_near_the_simulator_s(rows, width, options):
    trainer, report = planned(3, layers(*[width] * 13), shaped(rows, width), **options)
    held = re.findall(r"holds ([\d.]+) MiB", trainer.explain())[:3]
    for mebibytes, peak in zip(held, report.peak_memory.values(), strict=True):
        assert 0.97 < float(mebibytes) * MIB / peak < 1.4


def test_what_the_backward_pass_computes_again_needs_no_room():
    def loss(weights, x):
        for w in weights:
            x = np.sin(np.sin(np.sin(np.sin(x @ w) * x) * x) * x)
        return np.mean(x)

    def peak(**options):
        with ol.Simulator(2, shapes_only=True) as sim:
            weights = [shaped(256, 256)] * 8
            trainer_of(sim, loss, weights, microbatches=8, **options).step(shaped(8192, 256))
            return max(sim.report().peak_memory.values())

    memory = 1.4 * peak()
    assert peak(cut=ol.AutoCut(memory=memory)) <= memory


@pytest.mark.parametrize(("devices", "memory"), [(1, 100), (3, 100), (3, 1e-300)])
def test_what_cannot_fit_is_refused(devices, memory):
    with ol.Simulator(devices) as sim:
        trainer = trainer_of(sim, chain, PARAMS, cut=ol.AutoCut(memory=memory))
        with pytest.raises(ValueError, match=rf"(?s)no cut into {devices} stage.*does not fit"):
            trainer.step(X)


def test_a_smaller_batch_may_follow_one_that_was_refused(sim):
    trainer = trainer_of(sim, chain, PARAMS, cut=ol.AutoCut(memory=10_000))
    with pytest.raises(ValueError, match="no cut"):
        trainer.step(np.ones((1000, 2)))
    assert trainer.step(X) == pytest.approx(chain(PARAMS, X))


def test_explain_names_the_user_s_lines(sim):
    def loss(p, x):
        x = x @ p["a"]
        for name in "bc":
            x = np.tanh(x @ p[name])
        return np.mean(x)

    trainer = trainer_of(sim, loss, PARAMS)
    trainer.step(X)
    first = loss.__code__.co_firstlineno
    looped = f"{__file__}:{first + 3}: x = np.tanh(x @ p[name])"
    assert re.findall(r"^  from (.*)", trainer.explain(), re.MULTILINE) == [
        f'MatMul (next parameter: a) at {__file__}:{first + 1}: x = x @ p["a"]',
        f"MatMul 1 of 2 (next parameter: b) at {looped}",
        f"MatMul 2 of 2 (next parameter: c) at {looped}",
    ]


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("stages", 0),
        ("stages", 1.5),
        ("memory", 0),
        ("memory", math.nan),
        ("memory", "1 GiB"),
        ("measure", "no"),
        ("topology", "8xH100"),
    ],
)
def test_bad_options_are_named(name, value):
    with pytest.raises(ol.OarlockError, match=name):
        ol.AutoCut(**{name: value})


def test_a_cut_is_an_auto_cut(sim):
    with pytest.raises(TypeError, match="AutoCut"):
        ol.Pipeline(sim, chain, PARAMS, cut=2)
