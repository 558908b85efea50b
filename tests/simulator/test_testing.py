"""ol.testing passes right programs, and says what is wrong with the others."""

import re
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pytest

import oarlock as ol
from oarlock.testing import calibrate, check, check_gradients
from oarlock.testing.calibration import fitted
from tests.front_door.stateful import Count
from tests.graph.tables import each
from tests.simulator.losses import CASES, IDS, RAGGED, WEIGHTS, X
from tests.simulator.models import mlp, mlp_data, mlp_loss, mlp_trainer

quick = partial(check, microbatches=[3], seeds=1, schedules=["1f1b"], placements=[[1, 0]])


@dataclass
class Pair:
    left: object
    right: object


def trees(pair, named):
    with ol.stage(0):
        total = pair.left + named["x"]
    with ol.stage(1):
        return {"pair": Pair(total, pair.right > 0), "rest": [total.sum(0), None, "text", 3]}


def marked(x, table, power, scale):
    return (x @ table) ** power * scale


@ol.op(out=lambda x: x, rowwise=True)
class Running:
    def __init__(self):
        self.total = 0

    def __call__(self, x):
        sums = self.total + np.cumsum(x, 0)
        self.total = sums[-1]
        return sums


def centred(x):
    with ol.per_microbatch():
        return x - np.mean(x, 0)


def summed(w, x):
    return np.sum(mlp(w, x) ** 2)


def own_sum(w, x):
    with ol.per_microbatch():
        return summed(w, x)


def cancelling(w, x):
    """The first weight's gradient is rounding alone, as that of attention's key bias is."""
    y = x @ w[1] + np.sum(w[0])
    return np.mean((y - np.mean(y, -1, keepdims=True)) ** 2)


SINGLE = [w.astype("f4") for w in WEIGHTS], X.astype("f4")
FUNCTIONS = {
    "trees": (trees, Pair(X, X), {"x": X}),
    "whole and static": (marked, X, ol.whole(WEIGHTS[0]), ol.static(2), 0.5),
    "ragged": (lambda x: (x * 2, ol.sequence_pool(x, "mean")), RAGGED),
    "sparse": (lambda ids, x: ol.SelectedRows(ids, x, 8), IDS, X),
    "filtered": (lambda x: x[x[:, 0] > 0], X),
    "not a number": (lambda x: x + np.array([np.nan, np.inf] * 4), X),
    "stateful": (lambda x: Running()(x), X),
    "per micro-batch": (centred, X),
    "joined": (lambda x: np.sort(x - x.mean(0), 0), X),
    "whole op": (ol.op(lambda x: x - x.mean(0), out=lambda x: x), X),
    "empty": (np.sin, X[:0]),
    "few rows": (np.sin, X[:1]),
}
LOSSES = {name: (loss, WEIGHTS, *batch) for name, (loss, batch, more) in CASES.items() if not more}
LOSSES |= {
    "tied": (CASES["tied"][0], WEIGHTS, IDS),
    "sum": (summed, WEIGHTS, X),
    "rmse": (lambda w, x: np.sqrt(mlp_loss(w, x)), WEIGHTS, X),
    "float32": (mlp_loss, *SINGLE),
    "cancelling": (cancelling, WEIGHTS, X),
    "other leaves": (lambda p, x: np.mean(x * p["w"]) * p["n"], {"w": 2.0, "n": 3, "u": X}, X),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_right_function_passes(name):
    assert quick(*FUNCTIONS[name]) == (1 if name == "stateful" else 2)


@pytest.mark.parametrize("name", LOSSES)
def test_a_right_loss_passes_with_its_gradients(name):
    loss, params, *batch = LOSSES[name]
    assert quick(loss, *batch, params=params) == (2 if name == "carrying" else 4)
    check_gradients(loss, params, *batch, directions=1)


def test_by_default_it_goes_over_placements_splits_and_seeds():
    assert check(mlp, X, params=WEIGHTS) == 3 * 3 * 2 * 2


def test_a_function_without_stages_is_checked_too():
    assert check(lambda x: np.tanh(x) + 1, X, microbatches=[2], replicas=[1], seeds=1) >= 1


def test_pieces_of_ones_own_are_checked_with_the_default_counts():
    assert check(np.sin, ol.Microbatches([X[:2], X[2:]]), seeds=1) >= 1


def test_on_gpus_host_code_is_found():
    assert quick(mlp_loss, X, params=WEIGHTS, gpu=True) == 4
    with pytest.raises(ol.OpError, match="host") as error:
        quick(ol.op(np.asarray, out=lambda x: x), X, gpu=True)
    assert "gpu=2" in error.value.__notes__[-1]


def test_an_op_that_mixes_rows_fails_with_the_place_and_a_setting_that_shows_it():
    mixing = ol.op(lambda x: x - x.mean(0), out=lambda x: x, rowwise=True)
    with pytest.raises(
        AssertionError, match=r"result.*centred.* is .*, not .* at \(0, 0\)"
    ) as error:
        check(lambda x: {"fine": x, "centred": mixing(x)}, X)
    assert re.search(r"rowwise=True may be untrue of <lambda> at .*test_testing", str(error.value))
    cluster, options = re.fullmatch(
        r"with ol\.Pipeline\((.*), \.\.\., (.*)\)", error.value.__notes__[-1]
    ).groups()
    with eval(cluster) as sim:
        assert not np.allclose(eval(f"ol.Pipeline(sim, mixing, {options})")(X), mixing(X))
        assert sim.seed == 0


FALSELY_ROWWISE = ol.op(lambda x: x[::-1], out=lambda x: x, rowwise=True)


@each(
    [
        lambda x: Count()(x),
        lambda x: ol.dropout(FALSELY_ROWWISE(x), 0.5),
    ]
)
def test_a_false_promise_is_found_where_there_is_no_plain_call(fn):
    with pytest.raises(AssertionError, match="rowwise=True may be untrue"):
        quick(fn, X)


def test_a_marked_loss_is_checked_under_the_reduction_that_it_takes():
    assert quick(own_sum, X, params=WEIGHTS) == 4


def test_a_gradient_that_mixes_rows_fails_when_split():
    mixing = ol.op(lambda x: x, out=lambda x: x, grad=lambda g, x: g[::-1], rowwise=True)
    with pytest.raises(AssertionError, match=r"gradient.*w") as error:
        quick(lambda p, x: np.mean(mixing(x @ p["w"]) ** 2), X, params={"w": WEIGHTS[0]})
    assert "schedule='1f1b'" in error.value.__notes__[-1]


def test_what_a_trace_refuses_is_raised_with_its_setting():
    with pytest.raises(ol.TraceError, match="rows as an axis") as error:
        quick(lambda x: x + ol.carry("last", np.zeros_like(x)), X)
    assert "microbatches=3" in error.value.__notes__[-1]


def test_an_op_that_changes_what_it_captured_fails():
    calls = []
    counting = ol.op(lambda x: (calls.append(1), x + len(calls))[1], out=lambda x: x, rowwise=True)
    with pytest.raises(AssertionError, match="result"):
        quick(counting, X)


@pytest.mark.parametrize("factor", [2, -1, 0, 1.01])
def test_a_wrong_gradient_is_found_and_its_parameter_named(factor):
    sine = ol.op(np.sin, out=lambda x: x, grad=lambda g, x: factor * g * np.cos(x))

    def loss(p, x):
        return np.mean(sine(x @ p["bad"]) @ p["good"])

    with pytest.raises(AssertionError, match=r"gradient of .*bad.* slope"):
        check_gradients(loss, {"good": WEIGHTS[0], "bad": WEIGHTS[1]}, X)


def test_a_gradient_that_is_not_a_number_is_found():
    broken = ol.op(lambda x: x, out=lambda x: x, grad=lambda g, x: g * np.nan)
    with pytest.raises(AssertionError, match="nan"):
        check_gradients(lambda w, x: np.mean(broken(x @ w)), WEIGHTS[0], X)


def test_options_reach_the_trainer():
    check_gradients(own_sum, WEIGHTS, X, devices=4, replicas=2, microbatches=2, reduction="sum")
    with pytest.raises(ol.TraceError, match="sum"):
        check_gradients(own_sum, WEIGHTS, X, microbatches=2)


def test_neither_check_changes_its_arguments():
    weights, x = mlp_data(2)
    quick(mlp_loss, x, params=weights)
    check_gradients(mlp_loss, weights, x)
    np.testing.assert_equal((weights, x), mlp_data(2))


@pytest.mark.parametrize(
    "options",
    [
        {"microbatches": []},
        {"microbatches": [0]},
        {"replicas": [0]},
        {"seeds": 0},
        {"placements": []},
        {"placements": [0, 1]},
        {"placements": [[]]},
        {"schedules": ["fastest"]},
        {"rtol": -1},
    ],
    ids=str,
)
def test_bad_settings_are_refused(options):
    with pytest.raises(ol.OarlockError, match=next(iter(options)).removesuffix("s")):
        quick(mlp, X, params=WEIGHTS, **options)


@pytest.mark.parametrize("options", [{"microbatches": 2}, {"schedules": "gpipe"}], ids=str)
def test_one_value_stands_for_a_list_of_it(options):
    assert quick(mlp_loss, X, params=WEIGHTS, **options) == 4


def test_there_must_be_a_gradient_to_check():
    with pytest.raises(ol.OarlockError, match="floating-point"):
        check_gradients(lambda n, x: np.mean(x * n), np.arange(8), X)


def job(rows, width, microbatches, cluster):
    trainer, x = mlp_trainer(cluster, 2, rows=rows, width=width, microbatches=microbatches)
    return partial(trainer.step, x)


def step_times(topology, jobs):
    times = []
    for make in jobs:
        with ol.Simulator(2, topology=topology, shapes_only=True) as sim:
            step = make(sim)
            step()
            step()
            times.append(sim.report().step_time)
    return times


def test_a_fit_predicts_a_made_up_machine():
    chip = replace(ol.Chip(), flops=1e10, functions=1.5e9, op_time=3e-6)
    truth = ol.Topology(chip, link=ol.Link(6e-5, 8e9), host=ol.Link(6e-5, 8e9))
    shapes = [(2, 2, 1), (4, 2, 4), (512, 512, 2), (16384, 8, 2), (64, 128, 2)]
    jobs, unseen = [partial(job, *shape) for shape in shapes], [partial(job, 600, 100, 3)]
    found = fitted(ol.Topology(), 2, jobs, step_times(truth, jobs))
    assert found.chip.flops == pytest.approx(1e10, rel=0.15)
    assert step_times(found, jobs + unseen) == pytest.approx(step_times(truth, jobs + unseen), 0.1)


def test_calibrating_real_actors_gives_a_topology_to_simulate(actors):
    jobs = [partial(job, 2, 2, 1)]
    (time,) = step_times(calibrate(actors, jobs, seconds=0.05), jobs)
    assert 0 < time < np.inf


def test_only_real_devices_can_be_calibrated(sim):
    for cluster in (sim, "cpu"):
        with pytest.raises(ol.OarlockError, match="calibrate"):
            calibrate(cluster)
