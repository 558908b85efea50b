"""Which splits the compiler chooses, and what they send."""

import re

import numpy as np
import pytest

import oarlock as ol
from tests.layouts.models import Llama, sent_among_devices

RNG = np.random.default_rng(0)


def splits_of(program):
    return {name: int(n) for name, n in re.findall(r"split: (\S+) on axis (\d)", program.explain())}


@pytest.mark.parametrize(("devices", "heads", "shared"), [(2, 8, 2), (4, 8, 4), (2, 9, 3)])
def test_a_llama_block_gets_megatrons_split(devices, heads, shared):
    model, rows, length = Llama(1, heads, shared, 16, 352), 4, 40
    params = {name: x for name, x in model.params(np.float32).items() if name != "table"}
    x = RNG.normal(size=(rows, length, model.width)).astype(np.float32)
    with ol.Simulator(devices) as sim:
        loss, options = lambda p, x: np.mean(model.block(p, x) ** 2), {"tensor_parallel": devices}
        trainer = ol.Trainer(sim, loss, params, ol.optim.SGD(0.1), **options)
        assert trainer.step(x) == pytest.approx(loss(params, x), rel=1e-5)
        columns = dict.fromkeys(["0.q", "0.k", "0.v", "0.gate", "0.up"], 0)
        assert splits_of(trainer) == columns | {"0.o": 1, "0.down": 1}
        assert sent_among_devices(sim) <= 4 * 2 * (devices - 1) * x.nbytes  # four all-reduces


def test_the_vocabulary_is_split_and_its_scores_are_never_gathered():
    model = Llama(0, words=5001)
    with ol.Simulator(2) as sim:
        trainer = ol.Trainer(sim, model, model.params(), ol.optim.SGD(0.1), tensor_parallel=2)
        for call in trainer.evaluate, trainer.step:
            assert call(model.batch()) == pytest.approx(model(model.params(), model.batch()))
            assert sent_among_devices(sim) < 6 * 7 * 5 * model.width * 8
        assert splits_of(trainer) == {"table": 0}


THIRDS = {
    "split": lambda x: np.split(x, 3, -1),
    "slices": lambda x: [x[..., at : at + 24] for at in (0, 24, 48)],
    "reshape": lambda x: [x.reshape(*x.shape[:2], 3, 24)[:, :, n] for n in range(3)],
}


@pytest.mark.parametrize("how", THIRDS)
def test_one_matrix_for_queries_keys_and_values_is_split_by_heads(how):
    def attend(p, x):
        heads = (y.reshape(*x.shape[:2], 3, 8).swapaxes(1, 2) for y in THIRDS[how](x @ p["qkv"]))
        return ol.nn.attention(*heads).swapaxes(1, 2).reshape(x.shape) @ p["out"]

    params = {"qkv": RNG.normal(size=(24, 72)), "out": RNG.normal(size=(24, 24))}
    x = RNG.normal(size=(2, 5, 24))
    with ol.Simulator(2) as sim:
        pipe = ol.Pipeline(sim, attend, params, tensor_parallel=2)
        np.testing.assert_allclose(pipe(x), attend(params, x))
        assert sent_among_devices(sim) == x.nbytes
        np.testing.assert_array_equal(pipe.params()["qkv"], params["qkv"])


@pytest.mark.parametrize(
    ("first", "hidden", "second", "wanted"),
    [
        ((), (), (), {"a": 1, "b": 0}),
        ((0,), (), (), {"a": 0, "b": 1}),
        ((), (), (-1,), {"a": 1, "b": 1}),
        ((None,), (), (), {"b": 1}),
        ((None,), (None,), (None,), {}),
    ],
)
def test_a_request_overrules_the_choice(sim, first, hidden, second, wanted):
    def asked(x, axes):
        return ol.shard(x, *axes) if axes else x

    def network(p, x):
        return asked(np.tanh(x @ asked(p["a"], first)), hidden) @ asked(p["b"], second)

    params, x = {"a": RNG.normal(size=(9, 51)), "b": RNG.normal(size=(51, 5))}, RNG.random((6, 9))
    pipe = ol.Pipeline(sim, network, params, tensor_parallel=2, microbatches=2)
    np.testing.assert_allclose(pipe(x), network(params, x))
    assert splits_of(pipe) == wanted


def test_shard_gives_its_argument_and_checks_the_axis():
    x = np.ones((2, 3))
    assert ol.shard(x, -2) is x
    with pytest.raises(ValueError, match="2 axes has no axis 2"):
        ol.shard(x, 2)


def test_a_cache_is_split_by_heads_and_each_session_has_its_own(cluster):
    def decode(p, x, at):
        p["cache"][:, at] = (x @ p["keys"]).reshape(4, 8)
        return p["cache"].sum(1).reshape(32) @ p["out"]

    params = {"keys": RNG.random((9, 32)), "cache": np.zeros((4, 6, 8)), "out": RNG.random((32, 9))}
    with ol.Pipeline(cluster, decode, params, tensor_parallel=2, placement=[0]) as pipe:
        for caller in pipe, pipe.session():
            plain = params | {"cache": params["cache"].copy()}
            for at, x in enumerate(RNG.random((3, 9))):
                np.testing.assert_allclose(caller(x, np.array(at)), decode(plain, x, at))
            np.testing.assert_allclose(caller.params()["cache"], plain["cache"])
        assert splits_of(pipe) == {"keys": 1, "cache": 0, "out": 0}


def test_another_function_may_read_the_parts_in_any_way():
    def loss(p, x):
        return np.mean(np.tanh(x @ p["a"]) @ p["b"])

    def other(p, x):
        looped, _ = ol.scan(lambda h, _: (np.tanh(h @ p["a"] @ p["b"]), None), x, length=3)
        return looped, np.linalg.inv(p["b"].T @ p["b"]), p["a"]

    params, x = {"a": RNG.normal(size=(4, 9)), "b": RNG.normal(size=(9, 4))}, RNG.random((6, 4))
    trainer = ol.Trainer(ol.Simulator(2), loss, params, ol.optim.SGD(0.1), tensor_parallel=2)
    trainer.step(x)
    for found, wanted in zip(
        trainer.evaluate(x, fn=other), other(trainer.params(), x), strict=True
    ):
        np.testing.assert_allclose(found, wanted)


def test_a_later_trace_keeps_to_the_splits_and_gathers_no_weight():
    def network(p, x):
        return np.tanh(x @ p["a"].T) @ ol.shard(p["b"], 0).T

    with ol.Simulator(2) as sim:
        params = {"a": RNG.normal(size=(64, 64)), "b": RNG.normal(size=(64, 64))}
        pipe = ol.Pipeline(sim, network, params, tensor_parallel=2)
        for x in RNG.random((2, 64)), RNG.random((2, 1, 64)):
            np.testing.assert_allclose(pipe(x), network(params, x))
            assert splits_of(pipe) == {"a": 0, "b": 0}
            assert sent_among_devices(sim) < 2 * x.nbytes


def test_a_table_of_dates_is_looked_up_though_its_rows_cannot_be_added(sim):
    days, ids = np.arange(9).astype("M8[D]"), np.array([8, 0])
    pipe = ol.Pipeline(sim, lambda p, ids: p[0][ids], [days], tensor_parallel=2)
    np.testing.assert_array_equal(pipe(ids), days[ids], strict=True)
