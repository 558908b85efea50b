"""`Microbatches` form a whole batch if they differ only in their rows, and otherwise none."""

import numpy as np
import pytest

import oarlock as ol
from tests.graph.batches import TABLE
from tests.graph.tables import assert_blames, assert_same, each, run, trainer_of

PIECES = [TABLE[:2], TABLE[2:7, :1], TABLE[7:10, :2]]
UNEQUAL = ol.Microbatches(PIECES)
ELEMENTS = np.concatenate([piece.ravel() for piece in PIECES])


def test_pieces_that_differ_only_in_rows_may_be_joined(cluster):
    def fn(x):
        return x - x.mean(0), np.sort(x, 0)[:3], len(x)

    assert_same(run(cluster, fn, ol.Microbatches(np.split(TABLE, [1, 1, 9]))), fn(TABLE))


def test_results_of_other_pieces_are_joined_combined_or_listed(cluster):
    def fn(x):
        return x.sum(1), x * 2, [x.sum(), x.mean(), x.max(), x.min()]

    sums, doubled, totals = run(cluster, fn, UNEQUAL, replicas=2)
    assert_same(sums, np.concatenate([piece.sum(1) for piece in PIECES]))
    assert_same(doubled, [piece * 2 for piece in PIECES])
    assert_same(totals, [ELEMENTS.sum(), ELEMENTS.mean(), ELEMENTS.max(), ELEMENTS.min()])


@each([lambda x: x - x.mean(), lambda x: x[::-1], lambda x: np.cumsum(x, 0)])
def test_a_join_that_leads_back_into_their_rows_must_be_marked(sim, fn):
    def meant(x):
        with ol.per_microbatch():
            return fn(x)

    with pytest.raises(ol.TraceError, match=r"form none.*per_microbatch") as caught:
        run(sim, fn, UNEQUAL)
    assert_blames(caught.value, fn)
    assert_same(run(sim, meant, UNEQUAL), [fn(piece) for piece in PIECES])


def mean_of_each(w, x):
    with ol.per_microbatch():
        return np.mean(w * x**2)


LOSSES = {
    "mean": (lambda w, x: np.mean(w * x**2), np.mean(ELEMENTS**2)),
    "sum": (lambda w, x: np.sum(w * x**2), np.sum(ELEMENTS**2)),
    "ol.Mean": (
        lambda w, x: ol.Mean(np.sum(w * x**2), np.sum(x > 0)),
        np.sum(ELEMENTS**2) / np.sum(ELEMENTS > 0),
    ),
    "rmse": (
        lambda w, x: np.sqrt(np.mean((w * x) ** 2)),
        sum(np.sqrt(np.mean(x**2)) * len(x) / 10 for x in PIECES),
    ),
    "marked": (mean_of_each, sum(np.mean(x**2) * len(x) / 10 for x in PIECES)),
}


@pytest.mark.parametrize("name", LOSSES)
def test_one_sum_or_mean_goes_by_elements_and_any_other_loss_by_rows(sim, name):
    loss, slope = LOSSES[name]
    assert trainer_of(sim, loss, 2.0).gradients(UNEQUAL) == pytest.approx((2 * slope, slope))


def test_pieces_for_which_python_goes_other_ways_cannot_be_combined(sim):
    def fn(x):
        return x.sum() if x.shape[1] > 1 else x.sum(1)

    with pytest.raises(ol.TraceError, match="Python goes different ways") as caught:
        run(sim, fn, UNEQUAL)
    assert_blames(caught.value, fn)


@pytest.mark.parametrize(("chosen", "mean"), [([1, 0, 1, 1], 8 / 3), ([0, 0, 1, 1], 3.5)])
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_mean_of_chosen_rows_after_a_carry_weighs_by_them(sim, chosen, mean):
    def loss(w, x, y):
        total = np.cumsum(x * w) + ol.carry("total", 0.0)
        ol.copy_cross_scope("total", total[-1])
        return total[y > 0].mean()

    trainer = ol.Trainer(sim, loss, 1.0, ol.optim.SGD(0), microbatches=2)
    assert trainer.gradients(np.ones(4), np.array(chosen)) == pytest.approx((mean, mean))
