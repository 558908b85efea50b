"""Lost and stuck devices, and the programs that shared them."""

import os
import pickle
import signal
from concurrent.futures import CancelledError

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import oarlock as ol
from oarlock.devices.driver import watchdog
from tests.front_door.saved_runs import batch, bits, train, trainer_on, undisturbed
from tests.front_door.stateful import Count
from tests.processes import DEADLINE, Gate, eventually, processes_of, running

X = np.ones(2)


def scale(params, x):
    return x * params["gain"]


def running_sum(x):
    total = ol.carry("total", np.zeros(2)) + x
    ol.copy_cross_scope("total", total, to_main_scope=True)
    return total


def bystanders(cluster, device):
    """Pipelines that have been called once. The next call gives 2, if they keep what they hold."""
    count, on = Count(), {"placement": [device], "restarts": 0}
    pipes = [
        ol.Pipeline(cluster, lambda x: x * 2, **on),
        ol.Pipeline(cluster, scale, {"gain": np.array(2.0)}, **on),
        ol.Pipeline(cluster, running_sum, **on),
        ol.Pipeline(cluster, lambda x: count(x), **on),
    ]
    for pipe in pipes:
        pipe(X)
    return pipes


def assert_recovers(cluster, kill, folder):
    trainer = trainer_on(cluster, placement=[0, 1])
    safe, (stateless, *robbed) = bystanders(cluster, 0), bystanders(cluster, 1)
    train(trainer, 2)
    trainer.save(folder)
    train(trainer, 3)
    kill(1)
    x, before = batch(3), sorted(folder.iterdir())
    for work in (trainer.step, trainer.gradients, lambda _: trainer.params(), stateless):
        with pytest.raises(ol.DeviceLostError, match="cpu:1"):
            work(x)
    with pytest.raises(ol.DeviceLostError, match="cpu:1"):
        trainer.save(folder)
    assert (trainer.steps, sorted(folder.iterdir())) == (3, before)

    trainer.load(folder)
    losses, params = undisturbed(5)
    assert (train(trainer, 5), bits(trainer.params())) == (losses[2:], params)
    for pipe in [*safe, stateless]:
        assert_array_equal(pipe(X), 2 * X)
    for pipe in robbed * 2:
        with pytest.raises(ol.DeviceLostError, match=r"(?s)cpu:1.*without what it held"):
            pipe(X)
    scaled, *counters = robbed
    scaled.restart({"gain": np.array(3.0)})
    assert_array_equal(scaled(X), 3 * X)
    for pipe in counters:
        pipe.restart()
        assert_array_equal([pipe(X), pipe(X)], [X, 2 * X])


@pytest.mark.oarlock(seeds=3)
def test_load_replaces_a_lost_device_and_no_program_computes_without_its_state(sim, tmp_path):
    assert_recovers(sim, sim.kill, tmp_path)


def test_actors_are_replaced_when_killed_or_stuck(actors, tmp_path, caplog):
    with ol.Cluster(cpu=2) as cluster:
        first, second = seen = processes_of(cluster)
        assert_recovers(cluster, lambda rank: seen[rank].kill(), tmp_path / "saved")
        assert (cluster.devices[0].pid, running([second])) == (first.pid, [])

        def misbehave(steps, _):
            seen.extend(processes_of(cluster))
            if steps in signals:
                os.kill(cluster.devices[0].pid, signals.pop(steps))
            trainer.deadline = 0.3 if steps == 4 and "restart" not in caplog.text else None

        signals, trainer = {4: signal.SIGSTOP}, trainer_on(cluster)
        losses = trainer.fit(
            batch, steps=7, checkpoint=tmp_path / "fit", every=3, progress=misbehave
        )
        assert (losses, bits(trainer.params())) == undisturbed(7)
        assert "cpu:0 does not answer" in caplog.text and "cpu:1 waits for" in caplog.text
        assert running([first]) == []
    assert running(seen) == []


@pytest.mark.parametrize("at", ["F", "B", "W", "update"])
@pytest.mark.parametrize("lost", [[0], [3], [0, 1, 2, 3]], ids=str)
@pytest.mark.oarlock(gpu=4)
def test_any_devices_may_be_lost_at_any_point(sim, tmp_path, lost, at):
    options = {"replicas": 2, "shard_optimizer": True, "microbatches": 2, "schedule": "zb-h1"}
    trainer = trainer_on(sim, **options)
    train(trainer, 1)
    trainer.save(tmp_path)
    expected = train(trainer, 3), bits(trainer.params())
    trainer.load(tmp_path)
    sim.kill(lost[0], step=2, at=at)
    with pytest.raises(ol.DeviceLostError):
        train(trainer, 3)
    for device in lost[1:]:
        sim.kill(device)
    trainer.load(tmp_path)
    assert (train(trainer, 3), bits(trainer.params())) == expected


@pytest.mark.parametrize("end", [1, "driver"])
def test_load_mends_a_cut_link(sim, tmp_path, end):
    trainer = trainer_on(sim, placement=[0, 1])
    trainer.save(tmp_path)
    sim.cut(0, end, step=1)
    with pytest.raises(ol.DeviceLostError, match="is cut"):
        train(trainer, 5)
    trainer.load(tmp_path)
    assert (train(trainer, 5), bits(trainer.params())) == undisturbed(5)


@pytest.mark.parametrize("lost", [0, 3])
def test_a_second_trainer_refuses_until_it_loads_too(sim, tmp_path, lost):
    first, second, unused = (trainer_on(sim, replicas=2) for _ in range(3))
    train(first, 1), train(second, 1)
    first.save(tmp_path / "saved")
    sim.kill(lost)
    first.load(tmp_path / "saved")
    for work in (lambda: train(second, 2), second.params, lambda: second.save(tmp_path / "bad")):
        with pytest.raises(ol.DeviceLostError, match=f"cpu:{lost}"):
            work()
    second.load(tmp_path / "saved")
    assert train(first, 3) == train(second, 3) == train(unused, 3)[1:]


def test_a_graph_built_by_hand_runs_on_the_new_device(sim):
    class Double(ol.OpHandle):
        def run(self, x):
            return 2 * x

    graph = ol.Graph()
    doubled = graph.add(Double(), [graph.input("x")], "doubled", stage=0)
    sim.run(graph, {"x": X}, doubled)
    sim.kill(0)
    ol.Pipeline(sim, running_sum).restart()
    assert_array_equal(sim.run(graph, {"x": X}, doubled), 2 * X)


def test_a_restarted_pipeline_is_as_good_as_new(cluster):
    def function(params, x):
        return running_sum(x * params["gain"]) + ol.random.uniform(x.shape)

    params = {"gain": np.array(2.0)}
    pipe = ol.Pipeline(cluster, function, params)
    first = [pipe(X), pipe(X)]
    pipe.restart(params)
    params["gain"][...] = 0
    assert_array_equal([pipe(X), pipe(X)], first)


@pytest.mark.parametrize(
    ("params", "message"),
    [
        (None, "lacks 'gain'"),
        ({"gain": np.ones(3), "power": 2}, "'gain' is"),
        ({"gain": np.ones(2), "power": 3}, "'power' is 3, and not 2"),
        ({"gain": np.ones(2)}, "'power' is None, and not 2"),
    ],
)
def test_restart_refuses_other_parameters_and_changes_nothing(sim, params, message):
    pipe = ol.Pipeline(sim, lambda p, x: scale(p, x) ** p["power"], {"gain": 3 * X, "power": 2})
    pipe(X)
    with pytest.raises(ValueError, match=message):
        pipe.restart(params)
    assert_array_equal(pipe(X), 9 * X)


def test_restart_cancels_the_calls_in_flight(actors, tmp_path):
    gate = Gate(tmp_path)
    with ol.Pipeline(actors, lambda x: running_sum(gate.op(x))) as pipe:
        gate.open()
        pipe(X)  # or the next but one would wait to learn the carried value's type
        for name in ("opened", "reached"):
            (tmp_path / name).unlink()
        futures = [pipe.submit(X), pipe.submit(X)]
        assert gate.reached()
        pipe.restart()
        gate.open()
        for future in futures:
            with pytest.raises(CancelledError):
                future.result(DEADLINE)
        assert_array_equal(pipe(X), X)


def through(op):
    def loss(w, x):
        with ol.stage(0):
            h = op(x)
        with ol.stage(1):
            return np.mean(h * w)

    return loss


def test_a_deadline_says_what_each_actor_is_doing_and_the_step_changes_nothing(actors, tmp_path):
    gate, sgd = Gate(tmp_path), ol.optim.SGD(1)
    with ol.Trainer(actors, through(gate.op), 5.0, sgd, placement=[0, 1]) as trainer:
        gate.open()
        trainer.step(X)  # which may be slow, for being the first
        trainer.save(tmp_path / "saved")
        (tmp_path / "opened").unlink()
        trainer.deadline, pids = 0.3, [device.pid for device in actors.devices]
        try:
            with pytest.raises(ol.StuckError, match=r"deadline of 0\.3 s") as caught:
                trainer.step(X)
        finally:
            gate.open()
        doing, trainer.deadline = caught.value.devices, None
        assert "in gate" in doing["cpu:0"] and "test_recovery.py" in doing["cpu:0"]
        assert doing["cpu:1"].startswith("waits for")
        assert (trainer.steps, trainer.step(X)) == (1, 4)
        for name in ("opened", "reached"):
            (tmp_path / name).unlink()
        with ol.Pipeline(actors, lambda x: gate.op(x), placement=[0]) as other:
            future = other.submit(X)
            try:
                assert gate.reached()
                trainer.load(tmp_path / "saved")  # the device has been free since, and so stays
            finally:
                gate.open()
            assert_array_equal(future.result(DEADLINE), X)
        assert (trainer.step(X), [device.pid for device in actors.devices]) == (4, pids)


def test_a_long_call_is_reported_and_goes_on(actors, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(watchdog, "FIRST_WARNING_SECONDS", 0.05)
    gate = Gate(tmp_path)
    with ol.Pipeline(actors, through(gate.op), np.array(5.0), placement=[0, 1]) as pipe:
        future = pipe.submit(X)
        try:
            assert eventually(lambda: "in gate" in caplog.text and "cpu:1 waits" in caplog.text)
        finally:
            gate.open()
        assert future.result(DEADLINE) == 5
    assert "a call has taken" in caplog.text


def test_a_deadline_runs_on_virtual_time(sim, tmp_path):
    trainer = trainer_on(sim, placement=[0, 1], deadline=10)
    train(trainer, 1)
    trainer.save(tmp_path)
    sim.slow(0, 1e9, step=2)
    with pytest.raises(ol.StuckError, match=r"10 s:\n  cpu:0 runs .*\n  cpu:1 waits") as caught:
        train(trainer, 5)
    assert trainer.steps == 2 and isinstance(caught.value, TimeoutError)
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)
    with pytest.raises(ol.StuckError):
        trainer.save(tmp_path)
    trainer.load(tmp_path)
    train(trainer, 5)
    assert bits(trainer.params()) == undisturbed(5)[1]


@pytest.mark.parametrize("deadline", [0, -1, float("nan"), "1"])
def test_a_deadline_is_a_positive_number(sim, deadline):
    with pytest.raises((TypeError, ValueError), match="deadline"):
        trainer_on(sim, deadline=deadline)
