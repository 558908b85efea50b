"""Peak memory, against counts by hand and against what NumPy really allocates."""

import tracemalloc

import numpy as np
import pytest
from pytest import approx

import oarlock as ol
from tests.simulator.models import FREE, mlp_loss, timed_loss

MIB = 2**20
SGD = ol.optim.SGD(0.1)
SQUARE = ol.Spec((1024, 256), "f4")  # 1 MiB


def peaks(devices, loss, params, *batch, optimizer=SGD, **options):
    """In MiB, in a second step."""
    with ol.Simulator(devices, topology=FREE, shapes_only=True) as sim:
        trainer = ol.Trainer(sim, loss, params, optimizer, **options)
        for _ in range(2):
            trainer.step(*batch)
        return [peak / MIB for peak in sim.report().peak_memory.values()]


def activations(schedule, microbatches):
    """Each of the four stages keeps two values of 1 MiB for the backward pass."""
    x, weights = ol.Spec((microbatches, MIB // 4), "f4"), [np.ones((), "f4")] * 4
    return peaks(
        4, timed_loss(1, 1, 1, 1), weights, x, microbatches=microbatches, schedule=schedule
    )


def test_1f1b_holds_as_much_for_any_number_of_micro_batches():
    few, many = activations("1f1b", 8), activations("1f1b", 32)
    assert many[1:] == approx(few[1:], abs=0.01)
    assert many[0] - few[0] == approx(24, abs=0.01)  # the first is fed the whole batch
    assert many[1] > many[2] > many[3]


def test_gpipe_holds_every_micro_batch():
    growth = np.subtract(activations("gpipe", 32), activations("gpipe", 8))
    assert growth == approx([2 * 24] * 4, abs=0.01)


def wide(w, x):
    return np.mean(x @ w)


ROWS = ol.Spec((4, 1024), "f4")


@pytest.mark.parametrize(
    ("optimizer", "copies"), [(SGD, 3), (ol.optim.SGD(0.1, 0.9), 4), (ol.optim.Adam(0.1), 5)]
)
def test_a_device_holds_the_weight_its_gradient_the_state_and_one_product(optimizer, copies):
    assert peaks(1, wide, SQUARE, ROWS, optimizer=optimizer) == approx([copies], abs=0.05)


def test_sharding_divides_the_optimizers_state():
    whole, sharded = (
        peaks(4, wide, SQUARE, ROWS, optimizer=ol.optim.Adam(0.1), replicas=4, shard_optimizer=s)
        for s in (False, True)
    )
    assert np.subtract(whole, sharded) == approx([2 * 3 / 4] * 4, abs=0.3)


def test_a_lent_parameter_takes_room_on_the_borrower_and_does_not_pile_up():
    def tied(w, x):
        with ol.stage(0):
            h = x @ w
        with ol.stage(1):
            return np.mean(h @ w.T)

    owner, borrower = peaks(2, tied, SQUARE, ROWS, optimizer=ol.optim.Adam(0.1))
    assert borrower == approx(3, abs=0.1)  # the copy, its gradient, and one product
    assert 5 <= owner <= 6.1


def test_a_sparse_gradient_takes_only_its_rows():
    table, ids = ol.Spec((2**20, 256), "f4"), ol.Spec((1024,), int)
    (peak,) = peaks(1, lambda t, ids: np.mean(ol.embedding(t, ids) ** 2), table, ids)
    assert 1024 + 1 < peak < 1024 + 6


@pytest.mark.oarlock(devices=1, topology=FREE)
class TestOneDevice:
    X = np.ones((128, 128))

    def copies(self, sim, fn, params=None):
        pipe = ol.Pipeline(sim, fn, params)
        pipe(self.X)
        return round(sim.report().peak_memory["cpu:0"] / self.X.nbytes, 1), pipe

    def test_results_are_computed_in_place_and_views_are_free(self, sim):
        assert self.copies(sim, lambda x: np.exp(np.tanh(x * 2) + 1).T[1:])[0] == 2

    def test_programs_add_up_until_they_are_closed(self, sim):
        first, pipe = self.copies(sim, lambda w, x: w[0] + x, [self.X])
        second, other = self.copies(sim, lambda w, x: w[0] + x, [self.X])
        pipe.close()
        other.close()
        assert (first, second, self.copies(sim, np.sin)[0]) == (3, 4, 2)

    def test_a_captured_constant_takes_room(self, sim):
        constant = np.random.default_rng(0).normal(size=self.X.shape)
        assert self.copies(sim, lambda x: x + constant)[0] == 3

    def test_a_carried_value_stays(self, sim):
        def fn(x):
            ol.copy_cross_scope("kept", x + 1, to_main_scope=True)

        _, pipe = self.copies(sim, fn)
        for _ in range(3):
            pipe(self.X)
        assert self.copies(sim, np.sin)[0] == 3

    def test_an_undeclared_result_takes_room(self, sim):
        assert self.copies(sim, ol.op(lambda x: np.tile(x, 10)))[0] >= 11


def attention_loss(weights, x):
    q, k, v = (x @ w for w in weights)
    scores = q @ k.T
    scores = np.exp(scores - np.max(scores, -1, keepdims=True))
    return np.mean((scores / np.sum(scores, -1, keepdims=True) @ v + x) ** 2)


def norm_loss(weights, x):
    for w in weights:
        x = x - np.mean(x, -1, keepdims=True)
        x = np.maximum(x / np.sqrt(np.mean(x * x, -1, keepdims=True)) @ w, 0) + x
    return np.mean(x * x)


@pytest.mark.parametrize(
    ("loss", "rows", "width", "optimizer"),
    [
        (mlp_loss, 1024, 64, SGD),
        (mlp_loss, 8, 256, ol.optim.Adam(0.1)),
        (attention_loss, 384, 32, SGD),
        (norm_loss, 1024, 64, SGD),
    ],
)
def test_the_peak_is_what_numpy_allocates(loss, rows, width, optimizer, monkeypatch):
    monkeypatch.setenv("OARLOCK_KERNELS", "0")  # it counts every op's result
    weights, x = [np.eye(width) / 4] * 3, np.random.default_rng(0).normal(size=(rows, width))
    with ol.Simulator(1, topology=FREE) as sim:
        ol.Trainer(sim, loss, weights, optimizer).step(x[:2])  # imports and caches
    with ol.Simulator(1, topology=FREE) as sim:
        tracemalloc.start()
        try:
            trainer = ol.Trainer(sim, loss, weights, optimizer)
            trainer.step(x)
            sim.report()
            tracemalloc.reset_peak()
            trainer.step(x)
            peak = sim.report().peak_memory["cpu:0"]
            assert peak == approx(tracemalloc.get_traced_memory()[1], rel=0.1)
        finally:
            tracemalloc.stop()
