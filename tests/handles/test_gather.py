import numpy as np
import pytest

import oarlock as ol
from tests.handles.paddle_results import array, assert_stored, cases

CASES = cases("selected_rows")


def parts_of(case):
    return [ol.SelectedRows(p["rows"], array(p["value"]), case["height"]) for p in case["parts"]]


def assert_rows(actual, stored):
    assert (actual.rows.tolist(), actual.height) == (stored["rows"], stored["height"])
    assert_stored(actual.value, stored["value"])


def assert_matches(case, gathered, merged, dense):
    assert_rows(gathered, case["gathered"])
    assert_stored(dense, case["dense"])
    assert merged.rows.tolist() == sorted(set(case["gathered"]["rows"]))
    assert_stored(merged.to_dense(), case["dense"])
    if case["merged"] and case["merged"]["rows"]:
        order = np.argsort(case["merged"]["rows"])  # Paddle sorts only if a row repeats
        np.testing.assert_array_equal(merged.value, array(case["merged"]["value"])[order])


@pytest.mark.parametrize("case", CASES)
def test_paddles_results_in_a_plain_call(case):
    gathered = ol.gather(parts_of(case))
    assert_matches(case, gathered, gathered.merged(), gathered.to_dense())


def test_paddles_results_across_devices(cluster):
    def gathering(height, parts):
        made = []
        for stage, (rows, value) in enumerate(parts):
            with ol.stage(stage):
                made.append(ol.SelectedRows(rows, value, height))
        with ol.stage(0):
            gathered = ol.gather(made)
            return gathered, gathered.merged(), gathered.to_dense()

    for case in CASES:
        with ol.Pipeline(cluster, gathering) as pipe:
            parts = [(part.rows, part.value) for part in parts_of(case)]
            assert_matches(case, *pipe(ol.static(case["height"]), parts))


def test_selected_rows_as_arguments(cluster):
    pipe = ol.Pipeline(cluster, ol.gather, microbatches=2)
    for case in CASES[:5]:
        assert_rows(pipe(parts_of(case)), case["gathered"])


def test_all_parts_empty_keep_width_and_dtype():
    empty = ol.SelectedRows([], np.zeros((0, 3), np.float32), 5)
    for result in (ol.gather([empty, empty]), empty.merged()):
        assert (result.value.shape, result.value.dtype) == ((0, 3), np.float32)


def test_the_result_is_fresh_memory():
    part = ol.SelectedRows([1], np.ones((1, 2)), 3)
    assert not np.shares_memory(ol.gather([part]).value, part.value)


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (ol.SelectedRows([0], np.ones((1, 2)), 4), "height 4, not 3"),
        (ol.SelectedRows([0], np.ones((1, 5)), 3), r"\(1, 2\) and \(1, 5\)"),
        (ol.SelectedRows([0], np.ones((1, 2), np.float32), 3), "float32, not float64"),
        (np.ones((1, 2)), "one is dense"),
    ],
)
def test_parts_that_disagree(sim, other, message):
    parts = [ol.SelectedRows([1], np.ones((1, 2)), 3), other]
    with pytest.raises(ol.OarlockError, match=message):
        ol.gather(parts)
    with pytest.raises(ol.TraceError, match=message):
        ol.Pipeline(sim, ol.gather)(parts)


@pytest.mark.parametrize(
    ("rows", "message"),
    [([3], "row 3 is outside"), ([-1], "row -1"), ([0, 1], r"shape \(1, 2\)"), ([0.5], "float")],
)
def test_bad_rows(rows, message):
    with pytest.raises(ol.OarlockError, match=message):
        ol.SelectedRows(rows, np.ones((1, 2)), 3)


def test_split_rows_are_joined_and_their_dense_form_is_summed(sim):
    def sparse(rows, value):
        part = ol.SelectedRows(rows, 2 * value, 6)
        return part, part.to_dense()

    rows, value = np.array([1, 1, 4, 0, 4]), np.arange(10.0).reshape(5, 2)
    part, dense = ol.Pipeline(sim, sparse, microbatches=3)(rows, value)
    assert part.rows.tolist() == rows.tolist()
    np.testing.assert_array_equal(part.value, 2 * value)
    np.testing.assert_array_equal(dense, sparse(rows, value)[1])


def test_gradients_flow_back_to_each_part(cluster):
    def loss(params, scale):
        with ol.stage(0):
            first = ol.SelectedRows([2, 0], params["a"] * 2, 3)
        with ol.stage(1):
            second = ol.SelectedRows([2], params["b"], 3)
        with ol.stage(2):
            dense = ol.gather([params["a"], params["b"]])
            return np.sum(ol.gather([first, second]).merged().to_dense() * scale) + dense.sum()

    params = {"a": np.ones((2, 1)), "b": np.ones((1, 1))}
    trainer = ol.Trainer(cluster, loss, params, ol.optim.SGD(0.1))
    _, grads = trainer.gradients(np.array([[10.0], [20.0], [30.0]]))
    assert (grads["a"].ravel().tolist(), grads["b"].ravel().tolist()) == ([61, 21], [31])
