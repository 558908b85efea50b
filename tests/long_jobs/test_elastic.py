"""`fit` goes on with fewer replicas when devices are lost for good."""

import numpy as np
import pytest

import oarlock as ol
from oarlock.checkpoints import loading
from tests.long_jobs.models import batch, trainer_on

STEPS = 6
# Devices, the trainer's options, the devices that go, and the replicas that are left.
CASES = {
    "one of three": (3, {"replicas": 3}, [1], 2),
    "the first": (4, {"replicas": 2, "microbatches": 2}, [0], 1),
    "halves of two": (6, {"replicas": 3}, [0, 3], 2),
    "sharded state": (4, {"replicas": 4, "shard_optimizer": True}, [2], 3),
    "shards": (4, {"replicas": 4, "shard_parameters": True, "is_lazy": True}, [0, 1], 2),
    "shards to one": (2, {"replicas": 2, "shard_parameters": True}, [0], 1),
    "parts": (6, {"replicas": 3, "tensor_parallel": 2, "shard_parameters": True}, [1], 2),
    "placed": (5, {"replicas": 2, "placement": [1, 0]}, [0], 2),
    "placed parts": (8, {"replicas": 2, "tensor_parallel": 2, "placement": [1, 0]}, [2], 1),
    "scheduled": (6, {"replicas": 3, "schedule": ol.schedule("zb-h1", 2, 2)}, [1], 2),
}


def fit(trainer, folder, **options):
    batches = map(batch, range(STEPS))
    return trainer.fit(batches, checkpoint=folder, every=2, progress=False, **options)


@pytest.fixture(scope="module")
def undisturbed():
    trainer = trainer_on(ol.Simulator(1))
    return fit(trainer, None), trainer.params()


@pytest.mark.parametrize("case", CASES)
def test_the_losses_are_the_undisturbed_runs(tmp_path, undisturbed, monkeypatch, caplog, case):
    devices, options, lost, left = CASES[case]
    monkeypatch.setattr(loading, "SMALL_BYTES", 0 if len(case) % 2 else 1 << 30)
    sim = ol.Simulator(devices)
    trainer = trainer_on(sim, deadline=1e6, **options)
    for device in lost:
        sim.kill(device, step=3, for_good=True)
    np.testing.assert_allclose(fit(trainer, tmp_path, min_replicas=1), undisturbed[0], 1e-9)
    np.testing.assert_allclose(trainer.params(), undisturbed[1], 0, 1e-9)
    assert (trainer.replicas, trainer.deadline) == (left, 1e6)
    assert f"going on with {left} of" in caplog.text
    assert trainer.load(tmp_path) == {"batches": STEPS}


def test_it_shrinks_twice_and_still_replaces_what_it_can(sim, tmp_path, undisturbed):
    trainer = trainer_on(sim, replicas=4, shard_optimizer=True)
    sim.kill(3, step=1, for_good=True), sim.kill(1, step=3), sim.kill(0, step=5, for_good=True)
    np.testing.assert_allclose(fit(trainer, tmp_path, min_replicas=2), undisturbed[0], 1e-9)
    assert trainer.replicas == 2


@pytest.mark.parametrize("options", [{}, {"microbatches": 3, "shard_parameters": True}], ids=str)
def test_marked_code_keeps_its_micro_batches(tmp_path, options):
    def ghost_variance(weight, x):
        with ol.per_microbatch():
            return np.var(ol.dropout(x @ weight, 0.1))

    def losses(is_lost):
        sim, weight = ol.Simulator(3), np.ones((64, 64))
        is_lost and sim.kill(0, step=3, for_good=True)
        trainer = ol.Trainer(sim, ghost_variance, weight, ol.optim.SGD(0.1), replicas=3, **options)
        return fit(trainer, tmp_path / str(is_lost), min_replicas=2)

    np.testing.assert_allclose(losses(True), losses(False), 1e-9)


def test_gpus_are_replaced_by_gpus(tmp_path, undisturbed):
    sim = ol.Simulator(5, gpu=2)
    trainer = trainer_on(sim, replicas=2, placement=["gpu:0", "cpu:0"])
    sim.kill("gpu:0", step=3, for_good=True)
    np.testing.assert_allclose(fit(trainer, tmp_path, min_replicas=1), undisturbed[0], 1e-9)
    assert "stage 0 on gpu:1\n" in trainer.explain()


@pytest.mark.parametrize(("least", "message"), [(None, "no node with room"), (2, "can hold 1")])
def test_too_few_are_an_error_and_a_later_fit_may_go_on(sim, tmp_path, undisturbed, least, message):
    trainer = trainer_on(sim, replicas=2)
    sim.kill(0, step=3, for_good=True)
    with pytest.raises(ol.OarlockError, match=message):
        fit(trainer, tmp_path, min_replicas=least)
    np.testing.assert_allclose(fit(trainer, tmp_path, min_replicas=1), undisturbed[0][2:], 1e-9)


@pytest.mark.parametrize(
    "options",
    [
        {"min_replicas": 0},
        {"min_replicas": 3},
        {"min_replicas": 1.5},
        {"restarts": 0},
        {"checkpoint": None},
    ],
    ids=str,
)
def test_bad_arguments_are_refused(sim, tmp_path, options):
    options = {"checkpoint": tmp_path, "min_replicas": 1} | options
    with pytest.raises((TypeError, ValueError), match="min_replicas"):
        trainer_on(sim, replicas=2).fit([batch(0)], **options)
