import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

import oarlock as ol
from oarlock.devices.base import limits

HARDWARE = ol.Topology(ol.Chip(flops=1e11), per_node=4)
WEIGHTS = [
    ol.Spec((2048, 2048), np.float32)
] * 8  # 128 MiB, and 512 with gradients and Adam's state
ADAM = ol.optim.Adam(0.1)


def loss(weights, x):
    for w in weights:
        x = np.tanh(x @ w)
    return np.mean(x)


def batch_of(rows):
    return ol.Spec((rows, 2048), np.float32)


def with_memory(mib):
    return replace(HARDWARE, chip=replace(HARDWARE.chip, memory=mib * 2**20))


def simulated(rows, topology, devices=8, **options):
    with ol.Simulator(devices, topology=topology, shapes_only=True) as sim:
        ol.Trainer(sim, loss, WEIGHTS, ADAM, **options).step(batch_of(rows))
        return sim.report()


@pytest.mark.parametrize(
    "fixed",
    [
        {"tensor_parallel": 4, "replicas": 1},
        {"tensor_parallel": 2, "replicas": 2, "shard_parameters": False},
        {"replicas": 8, "shard_parameters": True},
    ],
    ids=str,
)
def test_its_figures_are_near_those_of_all_the_devices(fixed):
    best, *_ = ol.plan(
        loss, WEIGHTS, ADAM, batch_of(512), devices=8, topology=HARDWARE, **fixed
    ).trials
    assert all(best.options.get(name, x) == x for name, x in fixed.items())
    report = simulated(512, HARDWARE, **best.options)
    assert best.step_time == pytest.approx(report.step_time, rel=0.2)
    assert best.peak_memory == pytest.approx(max(report.peak_memory.values()), rel=0.3)


@pytest.mark.parametrize("rows", [2, 4096])
def test_its_choice_fits_and_beats_the_plain_layouts(rows):
    topology = with_memory(200)
    ranking = ol.plan(loss, WEIGHTS, ADAM, batch_of(rows), devices=8, topology=topology)
    ours = simulated(rows, topology, **ranking.best)
    plain = [{"microbatches": 8}, {"tensor_parallel": 8}, {"replicas": 8, "shard_parameters": True}]
    assert ours.fits
    assert all(ours.step_time <= simulated(rows, topology, **x).step_time for x in plain)
    assert str(ranking).endswith(f"Pass to the Trainer: {ranking.trials[0]}")


@pytest.mark.parametrize(
    ("mib", "fixed", "message"),
    [
        (
            200,
            {"replicas": 8, "shard_parameters": False},
            "fits into 200.0 MiB .* One that fits is",
        ),
        (200, {"tensor_parallel": 3}, "tensor_parallel=3 divides 8 devices .* One that fits is"),
        (40, {}, r"The least is \d+.\d MiB, .* (16|32) devices would do"),
    ],
)
def test_what_cannot_work_is_refused_with_the_nearest_that_can(mib, fixed, message):
    with pytest.raises(ValueError, match=message):
        ol.plan(loss, WEIGHTS, ADAM, batch_of(8), devices=8, topology=with_memory(mib), **fixed)


def test_shards_that_need_too_many_messages_are_neither_run_nor_planned(monkeypatch):
    monkeypatch.setattr(limits, "SHARD_MESSAGES", limits.SHARD_MESSAGES._replace(most=800))
    many, job = {"replicas": 8, "shard_parameters": True}, (loss, WEIGHTS, ADAM, batch_of(8))
    with pytest.raises(ValueError, match="limit is 800 messages with shards in a step, and 8"):
        simulated(8, HARDWARE, **many)
    with pytest.raises(ValueError, match=r"limit is 800 messages .* One that fits is"):
        ol.plan(*job, devices=8, topology=HARDWARE, **many)


def test_a_function_that_carries_values_gets_no_replicas():
    def carrying(weights, x):
        ol.copy_cross_scope("seen", ol.carry("seen", 0.0) + 1)
        return loss(weights, x)

    ranking = ol.plan(carrying, WEIGHTS[:2], ADAM, batch_of(1 << 16), devices=2)
    assert not any("replicas" in trial.options for trial in ranking.trials)
    with pytest.raises(ValueError, match="replicas=2 can run: this passes state"):
        ol.plan(carrying, WEIGHTS[:2], ADAM, batch_of(4), devices=2, replicas=2)


@pytest.mark.parametrize(
    ("fixed", "message"),
    [
        ({"microbatches": 0}, "microbatches must be"),
        ({"tensor_parallel": "2"}, "tensor_parallel must be"),
        ({"schedule": "1fib"}, "gpipe"),
        ({"recompute": [0]}, "only as True or False"),
    ],
)
def test_a_bad_option_is_refused_as_such(fixed, message):
    with pytest.raises(ol.OarlockError, match=message):
        ol.plan(loss, WEIGHTS, ADAM, batch_of(8), devices=2, **fixed)


def test_the_command_plans_a_scripts_first_step_and_writes_nothing(tmp_path):
    (tmp_path / "train.py").write_text(
        "import sys, numpy as np, oarlock as ol\n"
        "weights = [ol.Lazy((4096, 4096), 'f', lambda: 1 / 0)] * int(sys.argv[1])\n"
        "loss = lambda p, x: np.mean(np.tanh(x @ p[0]) @ p[1])\n"
        "trainer = ol.Trainer(ol.connect(), loss, weights, ol.optim.SGD(0.1), replicas=9)\n"
        "trainer.fit([np.ones((1, 4096), 'f')], checkpoint='run')\n"
    )
    command = [sys.executable, "-m", "oarlock", "plan", "--devices", "2", "train.py", "2"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    assert done.stdout.endswith("Pass to the Trainer: tensor_parallel=2\n")
    assert not (tmp_path / "run").exists()
