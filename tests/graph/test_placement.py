import numpy as np
import pytest

import oarlock as ol


def places(pipe, label):
    return [str(op.place) for op in pipe.graph.ops if op.label == label]


def through(stages):
    def fn(x):
        for stage in stages:
            with ol.stage(stage):
                x = np.sin(x)
        return x

    return fn


@pytest.mark.parametrize(
    ("stages", "placement", "ranks"),
    [
        (range(4), None, [0, 1, 2, 3]),
        (range(8), None, [0, 0, 1, 1, 2, 2, 3, 3]),
        ([0, 3, 0], None, [0, 3, 0]),
        (range(3), [3, "cpu:0", 3], [3, 0, 3]),
    ],
)
def test_stages_are_spread_in_order_unless_placed(sim, stages, placement, ranks):
    pipe = ol.Pipeline(sim, through(stages), placement=placement, microbatches=2)
    np.testing.assert_array_equal(pipe(np.ones(3)), through(stages)(np.ones(3)))
    assert places(pipe, "sin") == [f"cpu:{rank}" for rank in ranks]


def test_a_placement_that_does_not_fit(sim):
    with pytest.raises(ValueError, match="no device 'gpu:0'"):
        ol.Pipeline(sim, np.sin, placement=["gpu:0"])
    with pytest.raises(ValueError, match="stage 1 has no device"):
        ol.Pipeline(sim, through(range(2)), placement=[0])(np.ones(3))


def test_an_unmarked_op_joins_its_latest_input_else_its_first_consumer(sim):
    def fn(x):
        early = np.exp(x)
        with ol.stage(1):
            a = np.sin(x)
        with ol.stage(2):
            b = np.sin(early)
        return a * b

    pipe = ol.Pipeline(sim, fn)
    pipe(np.ones(3))
    assert places(pipe, "exp") + places(pipe, "multiply") == ["cpu:2", "cpu:2"]


def test_two_devices_that_need_each_others_value_compute_side_by_side(sim):
    def fn(x):
        with ol.stage(0):
            a = x * 7
        with ol.stage(1):
            b = x * 2
        with ol.stage(0):
            first = a - b
        with ol.stage(1):
            return first, b - a

    pipe = ol.Pipeline(sim, fn)
    assert pipe(1.0) == (5, -5)
    plans = [part.splitlines() for part in pipe.explain().split("\n\n") if "# plan" in part]
    steps = [[line.split()[0] for line in plan[1:]] for plan in plans]
    assert steps == [["run", "send", "wait", "run", "reply"]] * 2
