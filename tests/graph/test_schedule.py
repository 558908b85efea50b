import re
import tracemalloc

import numpy as np
import pytest

import oarlock as ol
from oarlock import Action


def chain(stages):
    def loss(ws, x):
        for stage, w in enumerate(ws):
            with ol.stage(stage):
                x = np.tanh(x * w)
        return np.mean(x)

    return loss, [np.full(3, 1.0 + stage) for stage in range(stages)]


def trainer_of(cluster, stages, **options):
    return ol.Trainer(cluster, *chain(stages), ol.optim.SGD(0.1), **options)


def orders(trainer):
    """What each device runs, in the notation of a printed Schedule."""
    plans = [part for part in trainer.explain().split("\n\n") if part.startswith("# plan")]
    runs = [re.findall(r"run +(\w)\w+ in micro\[(\d+)\]", plan) for plan in plans]
    return [" ".join({"f": "F", "b": "BW"}[kind] + m for kind, m in row) for row in runs]


X = np.linspace(-1, 1, 24).reshape(8, 3)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("gpipe", ["F0 F1 F2 F3 BW0 BW1 BW2 BW3"] * 3),
        (
            "1f1b",
            [
                "F0 F1 F2 BW0 F3 BW1 BW2 BW3",
                "F0 F1 BW0 F2 BW1 F3 BW2 BW3",
                "F0 BW0 F1 BW1 F2 BW2 F3 BW3",
            ],
        ),
    ],
)
def test_a_chain_runs_the_named_schedule_exactly(sim, name, expected):
    schedule = ol.schedule(name, 3, 4)
    assert [" ".join(line.split()[2:]) for line in str(schedule).splitlines()] == expected
    for given in (name, schedule, ol.Schedule(schedule.actions)):
        trainer = trainer_of(sim, 3, schedule=given, microbatches=4)
        trainer.step(X)
        assert orders(trainer) == expected


def test_a_hand_made_schedule_is_followed_and_places_the_stages(cluster):
    def row(stage):
        return [Action(k, stage, m) for k, m in [("F", 1), ("F", 0), ("BW", 0), ("BW", 1)]]

    trainer = trainer_of(cluster, 2, schedule=ol.Schedule([row(1), row(0)]))
    np.testing.assert_allclose(trainer.gradients(X)[1], trainer_of(cluster, 2).gradients(X)[1])
    assert orders(trainer) == ["F1 F0 BW0 BW1"] * 2
    assert "stage 0 on cpu:1" in trainer.explain()


def test_a_circular_order_is_refused_with_its_cycle(sim):
    first = [Action(kind, 0, m) for m in (0, 1) for kind in ("F", "BW")]
    second = [Action(kind, 1, m) for kind in ("F", "BW") for m in (0, 1)]
    trainer = trainer_of(sim, 2, schedule=ol.Schedule([first, second]))
    with pytest.raises(ol.ScheduleError, match="cycle") as caught:
        trainer.step(X)
    assert "F of stage 0, micro-batch 1" in str(caught.value)
    assert trainer.steps == 0


@pytest.mark.parametrize(
    ("actions", "message"),
    [
        ([[Action("F", 0, 0)]], "BW of stage 0, micro-batch 0 nowhere"),
        ([[Action("F", 0, 0)] * 2], "2 times"),
        ([[Action("F", 0, 0)], [Action("BW", 0, 0)]], "devices 0 and 1"),
        ([[Action("X", 0, 0)]], "not 'X'"),
        ([[]], "no actions"),
    ],
)
def test_incomplete_schedules(actions, message):
    with pytest.raises(ol.ScheduleError, match=message):
        ol.Schedule(actions)


def test_schedules_that_do_not_fit_the_trainer(sim):
    with pytest.raises(ol.ScheduleError, match="there are gpipe, 1f1b"):
        trainer_of(sim, 2, schedule="fastest")
    with pytest.raises(ol.ScheduleError, match="4 micro-batches, not 3"):
        trainer_of(sim, 2, schedule=ol.schedule("1f1b", 2, 4), microbatches=3)


@pytest.mark.parametrize("route", [(0, 1, 2, 3), (0, 1, 0, 1), (0, 1, 2, 3, 4, 5, 6, 7)])
def test_activation_memory_grows_with_the_micro_batches_under_gpipe_only(route):
    def loss(w, x):
        for stage in route:
            with ol.stage(stage):
                x = np.tanh(x * w)
        return np.mean(x)

    def peak(schedule, microbatches):
        options = {"schedule": schedule, "microbatches": microbatches}
        trainer = ol.Trainer(ol.Simulator(4), loss, np.ones(2048), ol.optim.SGD(0.1), **options)
        x = np.ones((16 * microbatches, 1))
        trainer.step(x)
        tracemalloc.start()
        try:
            trainer.step(x)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak("1f1b", 32) < 1.25 * peak("1f1b", 8)
    assert peak("gpipe", 32) > 3 * peak("gpipe", 8)
