import itertools
import random
import re
import tracemalloc
from functools import cache
from xml.etree import ElementTree

import numpy as np
import pytest
from numpy.testing import assert_allclose

import oarlock as ol
from oarlock import Action
from tests.oracles import assert_same_tree, dense, numeric_gradients, plain_loss, ragged

NAMES = ("gpipe", "1f1b", "interleaved", "zb-h1", "zb-h2", "zb-v", "dualpipe-v", "auto")
COUNTS = (1, 2, 3, 5, 8)
SGD = ol.optim.SGD(0.1)
X = np.linspace(-1, 2, 24).reshape(8, 3)
every_schedule = pytest.mark.parametrize("name", NAMES)


def chain(stages):
    def loss(ws, x):
        for stage, w in enumerate(ws):
            with ol.stage(stage):
                x = np.tanh(x * w)
        return np.mean(x)

    return loss, [np.full(3, 1.0 + stage) for stage in range(stages)]


def trainer_of(cluster, stages, **options):
    return ol.Trainer(cluster, *chain(stages), SGD, **options)


def by_hand(*rows):
    """From each device's words, such as `BW2.0` for stage 2 and micro-batch 0."""
    words = (re.findall(r"([A-Z]+)(\d+)\.(\d+)", row) for row in rows)
    return ol.Schedule([[Action(kind, int(s), int(m)) for kind, s, m in row] for row in words])


def actions_run(cluster, trainer, *batch):
    """By each device that has any, in one step."""
    with cluster.profile() as profile:
        trainer.step(*batch)
    rows = (
        [Action(lap.kind, lap.stage, lap.microbatch) for lap in laps if lap.stage is not None]
        for laps in profile.laps.values()
    )
    return [row for row in rows if row]


def layer(stage, x, w):
    with ol.stage(stage):
        return np.tanh(x @ w)


def skips_and_ties(p, x, ids, seq):
    first = layer(0, x, p["a"])
    second = layer(1, first, p["b"])
    with ol.stage(2):
        h = np.sin(second @ p["c"] + first)
    with ol.stage(3):
        return np.mean((h @ p["a"].T + first * second) ** 2)


def revisits(p, x, ids, seq):
    for stage, name in zip((0, 2, 1, 2, 0, 3, 1), "abcabca", strict=True):
        x = layer(stage, x, p[name])
    return np.mean(x**2)


def branches(p, x, ids, seq):
    h = layer(0, x, p["a"])
    h = ol.cond(ids < 2, lambda r: layer(1, r, p["b"]), lambda r: layer(2, r, p["c"]), h)
    return np.mean(layer(3, h, p["b"]) ** 2)


def lookups_and_a_loop(p, x, ids, seq):
    def cell(state, row):
        state = np.tanh(state @ p["b"] + row @ p["c"])
        return state, state

    with ol.stage(0):
        h = x @ p["a"] + ol.embedding(p["table"], ids)
    with ol.stage(1):
        h, ys = ol.dynamic_rnn(cell, seq, h)
    with ol.stage(2):
        h = h * ol.sequence_pool(ys, "sum")
    with ol.stage(3):
        return np.mean((h + ol.embedding(p["table"], 4 - ids)) ** 2)


@ol.op(out=lambda x: x, rowwise=True)
class RunningSum:
    total = 0.0

    def __call__(self, x):
        sums = self.total + np.cumsum(x, axis=0)
        self.total = sums[-1]
        return sums


def state(p, x, ids, seq):
    with ol.stage(0):
        sums = np.cumsum(x, axis=0) + ol.carry("total", np.zeros(3))
    h = layer(1, layer(0, sums, p["a"]), p["b"])
    with ol.stage(2):
        h = h @ p["c"] + RunningSum()(x)
    with ol.stage(3):
        ol.copy_cross_scope("total", sums[-1])
        return np.mean(h**2)


MODELS = (skips_and_ties, revisits, branches, lookups_and_a_loop, state)
rng = np.random.default_rng(0)
PARAMS = {name: rng.normal(size=(3, 3)) / 2 for name in "abc"} | {"table": rng.normal(size=(5, 3))}
# No count above 1 divides eleven rows.
BATCH = (
    rng.normal(size=(11, 3)),
    np.array([0, 1, 1, 4, 0, 3, 2, 2, 4, 1, 3]),
    ragged(rng, [2, 0, 1, 3, 1, 1, 2, 0, 2, 1, 3], 3),
)


@cache
def reference(model):
    return plain_loss(model, PARAMS, *BATCH), numeric_gradients(model, PARAMS, *BATCH)


def assert_plain_gradients(cluster, model, **options):
    with ol.Trainer(cluster, model, PARAMS, SGD, **options) as trainer:
        value, gradients = trainer.gradients(*BATCH)
    wanted_value, wanted = reference(model)
    assert value == pytest.approx(wanted_value)
    for name, gradient in gradients.items():
        assert_allclose(dense(gradient), wanted[name], 1e-5, 1e-7, err_msg=name)


@every_schedule
@pytest.mark.parametrize("model", MODELS)
def test_every_schedule_gives_the_plain_gradients(name, model):
    # Over the models, each schedule meets every count, both forms, and two and four devices.
    turn = NAMES.index(name) + MODELS.index(model)
    count, devices = COUNTS[turn % 5], (2, 4)[turn // 2 % 2]
    schedule = ol.schedule(name, devices, count) if turn % 2 else name
    with ol.Simulator(devices, seed=turn) as sim:
        assert_plain_gradients(sim, model, schedule=schedule, microbatches=count)


@every_schedule
def test_every_schedule_with_skips_ties_and_branches(cluster, name):
    assert_plain_gradients(cluster, skips_and_ties, schedule=name, microbatches=8)
    assert_plain_gradients(cluster, branches, schedule=ol.schedule(name, 2, 3))


@every_schedule
def test_replicas_with_empty_pieces(cluster, name):
    model = MODELS[NAMES.index(name) % 4]
    assert_plain_gradients(cluster, model, schedule=name, microbatches=6, replicas=2)


def random_loss(chance, stages):
    """Each stage's layers read any earlier values, and share the weights."""
    kinds = (
        lambda a, b, w: np.tanh(a @ w),
        lambda a, b, w: a * b + w[0],
        lambda a, b, w: ol.dropout(a, 0.3) @ np.sin(w) + b,
        lambda a, b, w: ol.stop_gradient(a) * np.cos(b @ w),
        lambda a, b, w: ol.cond(b[:, 0] > 0, lambda rows: rows @ w, np.sin, a),
    )
    route = sorted([*range(stages), *chance.choices(range(stages), k=2)])
    layers = [
        (stage, chance.choice(kinds), chance.choices(range(number + 1), k=2), chance.choice("abc"))
        for number, stage in enumerate(route)
    ]

    def loss(p, x, ids, seq):
        values = [x]
        for stage, kind, (a, b), name in layers:
            with ol.stage(stage):
                values.append(kind(values[a], values[b], p[name]))
        with ol.stage(stages - 1):
            return np.mean(sum(values) ** 2)

    return loss


def random_schedule(chance, stages, devices, microbatches):
    """Any order that a chain allows."""
    rows = [[] for _ in range(devices)]
    row_of = chance.choices(rows, k=stages)
    ready = [Action("F", 0, m) for m in range(microbatches)]
    while ready:
        kind, stage, m = action = ready.pop(chance.randrange(len(ready)))
        row_of[stage].append(action)
        if kind == "F":
            ready.append(Action("F", stage + 1, m) if stage + 1 < stages else Action("B", stage, m))
        elif kind == "B":
            ready += [Action("W", stage, m)] + [Action("B", stage - 1, m)] * (stage > 0)
    return ol.Schedule(rows)


@pytest.mark.parametrize("seed", range(2 * len(NAMES)))
def test_random_graphs_and_orders_give_one_device_s_gradients(seed):
    chance = random.Random(seed)
    stages, count = chance.randint(3, 5), chance.randint(2, 4)
    loss = random_loss(chance, stages)
    schedule = random_schedule(chance, stages, 2, count) if seed % 2 else NAMES[seed // 2]
    options = {"microbatches": count, "schedule": schedule, "recompute": seed % 3 == 0}
    with ol.Simulator(1) as one, ol.Simulator(2, seed=seed) as two:
        wanted = ol.Trainer(one, loss, PARAMS, SGD).gradients(*BATCH)
        assert_same_tree(ol.Trainer(two, loss, PARAMS, SGD, **options).gradients(*BATCH), wanted)


@pytest.mark.parametrize("name", NAMES[:-1])
def test_any_count_gives_a_complete_order_that_can_run(name):
    for devices, count, chunks in itertools.product((1, 2, 3), (1, 2, 3, 5, 6), (None, 4)):
        schedule = ol.schedule(name, devices, count, chunks=chunks)
        checked = ol.Schedule(schedule.actions)
        assert (len(checked.actions), checked.microbatches) == (devices, count)
        assert checked.timeline().span >= 3 * count * len(checked.placement) / devices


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
        (
            "zb-h1",
            [
                "F0 F1 F2 B0 W0 F3 B1 W1 B2 W2 B3 W3",
                "F0 F1 B0 F2 B1 W0 F3 B2 W1 B3 W2 W3",
                "F0 B0 F1 B1 F2 B2 W0 F3 B3 W1 W2 W3",
            ],
        ),
    ],
)
def test_known_orders(name, expected):
    lines = str(ol.schedule(name, 3, 4)).splitlines()
    assert [" ".join(line.split()[2:]) for line in lines] == expected


@every_schedule
@pytest.mark.parametrize("form", ["name", "object", "by hand"])
def test_a_chain_runs_exactly_the_actions(name, form):
    count = {"name": 3, "object": 5, "by hand": 2}[form]
    schedule = ol.schedule(name, 3, count)
    given = {"name": name, "object": schedule, "by hand": ol.Schedule(schedule.actions)}[form]
    with ol.Simulator(3) as sim:
        trainer = trainer_of(sim, len(schedule.placement), schedule=given, microbatches=count)
        rows = actions_run(sim, trainer, X)
    if given == "auto":  # which searches under the model's own costs
        assert ol.Schedule(rows).timeline().peak_memory <= 3
        assert list(map(sorted, rows)) == list(map(sorted, schedule.actions))
    else:
        assert rows == schedule.actions


@pytest.mark.parametrize(
    ("name", "devices"),
    [
        ("1f1b", [0, 0, 0, 1, 1, 1]),
        ("zb-h2", [0, 0, 1, 1]),
        ("interleaved", [0, 1, 0, 1]),
        ("interleaved", [0, 1, 0, 1, 0, 1]),
        ("zb-v", [0, 1, 1, 0]),
        ("dualpipe-v", [0, 1, 1, 0]),
        ("zb-v", [0, 0, 1, 1, 1, 1, 0, 0]),
    ],
    ids=str,
)
def test_where_the_stages_lie(name, devices):
    schedule = ol.schedule(name, 2, 2, chunks=len(devices) // 2)
    assert schedule.placement == dict(enumerate(devices))
    for given in (name, schedule):
        with ol.Simulator(2) as sim:
            trainer = trainer_of(sim, len(devices), schedule=given, microbatches=2)
            assert ol.Schedule(actions_run(sim, trainer, X)).placement == schedule.placement


def test_a_placement_overrules_a_named_schedule_s(sim):
    trainer = trainer_of(sim, 4, schedule="zb-v", microbatches=2, placement=[1, 0, 0, 0])
    assert ol.Schedule(actions_run(sim, trainer, X)).placement == {0: 1, 1: 0, 2: 0, 3: 0}


@pytest.mark.parametrize(
    "rows",
    [
        ("F1.1 F1.0 BW1.0 BW1.1", "F0.1 F0.0 BW0.0 BW0.1"),
        ("F0.0 F0.1 B0.1 B0.0 W0.0 W0.1", "F1.0 F1.1 B1.0 B1.1 W1.1 W1.0"),
        ("F0.0 F0.1 F2.0 F2.1 B2.0 B2.1 B0.0 B0.1 W0.1 W2.0 W0.0 W2.1", "F1.0 F1.1 BW1.0 BW1.1"),
        ("F0.0 F0.1 BW0.0 B0.1 W0.1", "F1.0 B1.0 F1.1 BW1.1 W1.0"),
    ],
    ids=["backwards", "split", "Ws in any order", "mixed"],
)
def test_a_hand_made_schedule_is_followed_and_places_the_stages(cluster, rows):
    schedule = by_hand(*rows)
    stages = len(schedule.placement)
    trainer = trainer_of(cluster, stages, schedule=schedule)
    assert_allclose(trainer.gradients(X)[1], trainer_of(cluster, stages).gradients(X)[1])

    def parts(row):  # beside any W, a BW runs as its B and then its W
        return [action._replace(kind=kind) for action in row for kind in action.kind]

    assert [*map(parts, actions_run(cluster, trainer, X))] == [*map(parts, schedule.actions)]


def marked(error):
    """The actions that have carets under them, each with its device."""
    return [
        f"{line.split(':')[0]} {line[slice(*carets.span())]}"
        for line, below in itertools.pairwise(str(error).splitlines())
        for carets in re.finditer(r"\^+", below)
    ]


def test_a_circular_order_is_refused_with_its_cycle(sim):
    schedule = by_hand("F0.0 BW0.0 F0.1 BW0.1", "F1.0 F1.1 BW1.0 BW1.1")
    trainer = trainer_of(sim, 2, schedule=schedule)
    with pytest.raises(ol.ScheduleError, match="cycle") as caught:
        trainer.step(X)
    assert "F of stage 0, micro-batch 1" in str(caught.value)
    assert marked(caught.value) == ["device 0 BW0", "device 0 F1", "device 1 F1", "device 1 BW0"]
    assert trainer.steps == 0
    with pytest.raises(ol.ScheduleError, match="cycle"):
        schedule.timeline()
    assert str(schedule) == "device 0: F0 BW0 F1 BW1\ndevice 1: F0 F1 BW0 BW1"
    assert schedule._repr_svg_() is None


@pytest.mark.parametrize(
    ("rows", "message", "places"),
    [
        (["F0.0"], "BW of stage 0, micro-batch 0 nowhere", ["device 0 F0"]),
        (["F0.0 BW0.0", "BW1.0"], "F of stage 1, .* missing on device 1", ["device 1 BW0"]),
        (["F0.0 B0.0"], " W of stage 0, micro-batch 0 nowhere", ["device 0 F0", "device 0 B0"]),
        (["F0.1 BW0.1"], "F of stage 0, micro-batch 0 nowhere", []),
        (["F0.0 BW0.0 F0.0"], "F of stage 0, micro-batch 0 2 times", ["device 0 F0"] * 2),
        (["F0.0 BW0.0 W0.0"], " W of stage 0, .* 2 times", ["device 0 BW0", "device 0 W0"]),
        (["F0.0", "BW0.0"], "devices 0 and 1", ["device 0 F0", "device 1 BW0"]),
        (["F0.0 W0.0 B0.0"], "cycle.* W of .* before B of", ["device 0 W0", "device 0 B0"]),
        (["BW0.0 F0.0"], "cycle.* BW of .* before F of", ["device 0 BW0", "device 0 F0"]),
        (["X0.0"], "not 'X'", []),
        ([""], "no actions", []),
    ],
)
def test_a_faulty_schedule_is_refused_with_the_place(rows, message, places):
    with pytest.raises(ol.ScheduleError, match=message) as caught:
        by_hand(*rows)
    assert marked(caught.value) == places


def test_schedules_that_do_not_fit_the_trainer(sim):
    two = by_hand("F0.0 BW0.0", "F1.0 BW1.0")
    for options, message in [
        ({"schedule": "fastest"}, "there are gpipe, 1f1b"),
        ({"schedule": ol.schedule("1f1b", 2, 4), "microbatches": 3}, "4 micro-batches, not 3"),
        ({"schedule": ol.schedule("zb-v", 5, 4)}, "5 devices, but the cluster has 4"),
        ({"schedule": two, "replicas": 3}, "for 3 replicas"),
        ({"schedule": two, "placement": [1, 0]}, "stage 0 on cpu:0, but the placement"),
    ]:
        with pytest.raises(ol.ScheduleError, match=message):
            trainer_of(sim, 2, **options)
    with pytest.raises(ol.OarlockError, match="stage 2 has no device"):
        trainer_of(sim, 3, schedule=two).step(X)


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: ol.schedule("zb", 2, 4), ol.ScheduleError, "no schedule is named 'zb'"),
        (lambda: ol.schedule("1f1b", 0, 4), ValueError, "devices must be at least 1"),
        (lambda: ol.schedule("1f1b", 2, 2.5), TypeError, "microbatches must be an integer"),
        (lambda: ol.schedule("auto", 2, 4, chunks=0), ValueError, "chunks must be at least 1"),
        (lambda: ol.schedule("zb-v", 2, 4, chunks=3), ol.ScheduleError, "even chunks"),
        (lambda: ol.schedule("auto", 2, 4, costs=(1, 1, 1)), TypeError, "must be an ol.Costs"),
        (lambda: ol.schedule("auto", 2, 4, costs=[ol.Costs(1, 1, 1)]), ValueError, "for 2 stages"),
        (lambda: ol.schedule("auto", 2, 4, memory=np.nan), ValueError, "memory must be"),
        (lambda: ol.schedule("auto", 2, 4, memory=0.9), ol.ScheduleError, "alone takes 1"),
        (lambda: ol.schedule("auto", 2, 4, chunks=3, memory=2), ol.ScheduleError, "alone takes 3"),
        (lambda: ol.schedule("zb-h2", 4, 8, memory=6), ol.ScheduleError, "up to 7 .* memory=6"),
        (
            lambda: ol.schedule("auto", 2, 4, costs=ol.Costs(1, 1, 1, 0, 1.5), memory=1),
            ol.ScheduleError,
            "alone takes 1.5",
        ),
        (lambda: ol.Costs(1, -1, 1), ValueError, "backward must be at least 0"),
        (lambda: ol.Schedule(3), TypeError, "a list of Actions for each device"),
        (lambda: ol.Schedule([[("F", 0, -1)]]), ValueError, "micro-batch must be at least 0"),
    ],
)
def test_bad_arguments(make, error, message):
    with pytest.raises(error, match=message) as caught:
        make()
    assert isinstance(caught.value, ol.OarlockError)


@pytest.mark.parametrize("p", [2, 3, 5])
def test_bubbles_and_memory_under_even_costs(p):
    m = 3 * p
    for name, idle, memory in [
        ("gpipe", 3 * (p - 1), m),
        ("1f1b", 3 * (p - 1), p),
        ("interleaved", 3 * (p - 1), 3 * p - 1),
        ("zb-h1", p - 1, p),
        ("zb-h2", 0, 2 * p - 1),
        ("zb-v", 0, 2 * p),
        ("dualpipe-v", p - 1, 2 * p + 1),
    ]:
        schedule = ol.schedule(name, p, m, memory=memory)
        timeline, work = schedule.timeline(), 3 * m * len(schedule.placement) / p
        assert (timeline.span - work, timeline.peak_memory) == (idle, memory), name
        assert timeline.bubble_rate == pytest.approx(idle / (work + idle)), name


def test_a_timeline_under_each_stage_s_costs():
    costs = [ol.Costs(1, 2, 3, comm=0.5), ol.Costs(4, 5, 6, comm=100)]
    schedule = ol.schedule("zb-h1", 2, 1, costs=costs)
    timeline = schedule.timeline()
    assert [[slot[1:] for slot in row] for row in timeline.slots] == [
        [(0, 1), (11, 13), (13, 16)],
        [(1.5, 5.5), (5.5, 10.5), (10.5, 16.5)],
    ]
    assert timeline.summary == "length 16.5, span 16, bubble rate 0.3438, peak memory 1"
    assert schedule.timeline(ol.Costs(1, 1, 1)).length == 5
    assert schedule.timeline(ol.Costs(0, 0, 0)).bubble_rate == 0


def test_a_grid_shows_the_waits_and_names_stages_where_a_device_has_several():
    schedule = ol.schedule("1f1b", 2, 2)
    assert repr(schedule) == "<Schedule 1f1b: 2 devices, 2 stages, 2 micro-batches>"
    assert str(schedule).splitlines() == [
        "device 0: F0 F1       BW0      BW1",
        "device 1:    F0 BW0   F1 BW1",
    ]
    assert str(schedule.timeline()).splitlines() == [
        "device 0: F0 F1 ..... BW0-- .. BW1--",
        "device 1: .. F0 BW0-- F1 BW1--",
    ]
    folded = ol.schedule("zb-v", 2, 3)
    assert by_hand(*str(folded).splitlines()).actions == folded.actions


@every_schedule
@pytest.mark.parametrize("costs", [ol.Costs(3, 2, 1, 0.5), ol.Costs(0, 0, 0)], ids=["some", "none"])
def test_the_picture_has_a_box_for_each_action(name, costs):
    schedule = ol.schedule(name, 2, 3, costs=costs)
    picture = ElementTree.fromstring(schedule.svg())
    boxes = [box for box in picture.findall("{*}rect") if len(box)]
    tips = [box[0].text.split(":")[0] for box in boxes]
    assert tips == [str(action) for row in schedule.actions for action in row]
    ends = [float(box.get("x")) + float(box.get("width")) for box in boxes]
    assert max(ends) <= float(picture.get("width"))
    assert schedule._repr_svg_() == schedule.svg()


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

    assert peak("1f1b", 24) < 1.25 * peak("1f1b", 6)
    assert peak("gpipe", 24) > 3 * peak("gpipe", 6)


@pytest.mark.parametrize("backward", [["BW"], ["B", "W"]], ids=" ".join)
@pytest.mark.parametrize("turns", ["12 12", "12 21", "21 12", "21 21"])
def test_independent_stages_of_one_device_take_any_turns_by_hand(sim, turns, backward):
    def diamond(weights, x):
        with ol.stage(0):
            h = np.tanh(x @ weights[0])
        with ol.stage(1):
            left = np.tanh(h @ weights[1] + h)
        with ol.stage(2):
            right = np.sin(h @ weights[2] * h)
        with ol.stage(3):
            return np.mean(left * right @ weights[3])

    def row(forward, back):
        passes = [("F", stage) for stage in forward] + [(k, s) for k in backward for s in back]
        return [ol.Action(kind, int(stage), m) for m in range(2) for kind, stage in passes]

    weights, x = list(np.random.default_rng(0).normal(size=(4, 3, 3))), np.eye(4, 3)
    schedule, sgd = ol.Schedule([row("03", "30"), row(*turns.split())]), ol.optim.SGD(0)
    found = ol.Trainer(sim, diamond, weights, sgd, schedule=schedule).gradients(x)[1]
    np.testing.assert_allclose(found, ol.Trainer(sim, diamond, weights, sgd).gradients(x)[1])
