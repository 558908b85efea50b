import os
import threading

import numpy as np
import pytest

import oarlock as ol
from tests.oracles import assert_as_plain

X = np.arange(12.0).reshape(6, 2)


def test_an_op_runs_on_its_stages_device(actors):
    pid = ol.op(os.getpid)

    def where():
        with ol.stage(3):
            last = pid()
        with ol.stage(1):
            return last, pid()

    assert ol.Pipeline(actors, where)() == (actors.devices[3].pid, actors.devices[1].pid)


def test_any_picklable_object_passes_between_ops(cluster):
    describe = ol.op(lambda x, unit: {"rows": {len(x)}, "unit": unit, "first": x[0]})
    total = ol.op(lambda facts, extra: facts["first"].sum() + len(extra), out=ol.Spec((), float))

    def fn(x, extra):
        with ol.stage(0):
            facts = describe(x, unit="m")
        with ol.stage(2):
            return facts, total(facts, extra) * 2

    facts, doubled = ol.Pipeline(cluster, fn)(X, frozenset("abc"))
    assert (facts["rows"], facts["unit"], doubled) == ({6}, "m", 8)
    assert facts["first"].flags.writeable


def test_an_undeclared_result_cannot_feed_numpy(sim):
    with pytest.raises(ol.TraceError, match=r"(?s)ol\.Spec.*test_opaque\.py"):
        ol.Pipeline(sim, lambda x: ol.op(np.sort)(x) + 1)(X)


def test_an_op_sees_the_whole_batch(cluster):
    @ol.op(out=lambda x: (x, {"positive": ol.Spec((None,), x.dtype)}, ol.Spec((), float)))
    def declared(x):
        return x - x.mean(0), {"positive": x[x > 0]}, x.sum()

    def fn(x):
        return declared(x), ol.op(len)(x), ol.op(lambda x: x * 2)(x)

    assert_as_plain(cluster, fn, X, cuts=[(4, 1), (2, 2)])


def test_an_axis_declared_none_may_have_the_rows(sim):
    doubled = ol.op(lambda x: 2 * x, out=ol.Spec((None, 2), float))
    pipe = ol.Pipeline(sim, lambda x: doubled(x).T + 1, microbatches=4)
    np.testing.assert_array_equal(pipe(X), 2 * X.T + 1)


def test_a_size_from_the_data_reaches_other_devices(cluster):
    positive = ol.op(lambda x: x[x > 0], out=ol.Spec((None,), float))

    def fn(x):
        with ol.stage(0):
            kept = positive(x)
        with ol.stage(1):
            return ol.arange(kept.shape[0]), kept.mean()

    pipe = ol.Pipeline(cluster, fn)
    for x in (X, X - 8):
        numbers, mean = pipe(x)
        assert (len(numbers), mean) == ((x > 0).sum(), x[x > 0].mean())


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (lambda x: x[:1], r"declares float64 of shape \(6, 2\) but returned float64 of shape \(1,"),
        (lambda x: x.astype(np.float32), "returned float32"),
        (lambda x: None, "returned None"),
        (lambda x: np.add(x, 1, out=x), "read-only"),
        (lambda x: exit(3), "SystemExit"),
    ],
)
def test_an_op_is_held_to_its_declaration_and_cannot_write_its_input(sim, body, message):
    with pytest.raises(ol.OpError, match=message):
        ol.Pipeline(sim, lambda x: ol.op(body, out=lambda x: x)(x * 1))(X)


def test_an_exception_that_cannot_be_pickled_still_arrives(cluster):
    @ol.op
    def fail(x):
        raise ValueError("held", threading.Lock())

    with pytest.raises(ol.OpError, match=r"ValueError.*held") as caught:
        ol.Pipeline(cluster, lambda x: fail(x))(X)
    assert "in fail" in caught.value.__cause__.__notes__[0]


def test_ops_that_return_nothing_run_in_program_order(cluster, tmp_path):
    @ol.op
    def log(word, x):
        with open(tmp_path / "log", "a") as file:
            file.write(f"{word}{len(x)} ")

    def fn(x):
        for stage, word in [(2, "a"), (0, "b"), (1, "c")]:
            with ol.stage(stage):
                log(word, x)

    assert ol.Pipeline(cluster, fn)(X) is None
    assert (tmp_path / "log").read_text() == "a6 b6 c6 "


@ol.op(out=lambda x: x, rowwise=True)
class Numbering:
    def __init__(self, start):
        self.next = start
        self.lock = threading.Lock()  # so that it can only have been built on the device

    def __call__(self, x):
        self.next += len(x)
        return np.arange(self.next - len(x), self.next, dtype=x.dtype)


def test_an_instance_keeps_its_state_and_gets_the_whole_batch_if_called_twice(cluster):
    numbering = Numbering(10)

    def fn(x):
        with ol.stage(0):
            first = numbering(x)
        with ol.stage(1):
            shifted = first + 0
        with ol.stage(0):
            return first, numbering(shifted)

    for _ in range(2):  # each program has its own
        with ol.Pipeline(cluster, fn, microbatches=2) as pipe:
            assert np.array(pipe(np.zeros(4))).tolist() == [[10, 11, 12, 13], [14, 15, 16, 17]]
            assert pipe(np.zeros(1))[0].tolist() == [18]
            assert any(name.startswith("Numbering") for name in cluster.devices[0].scope)


def test_an_instance_built_inside_the_function_survives_a_new_trace(sim):
    pipe = ol.Pipeline(sim, lambda x: Numbering(0)(x))
    assert [pipe(np.zeros(2, dtype)).tolist() for dtype in "fd"] == [[0, 1], [2, 3]]


def test_an_instance_cannot_be_on_two_devices(sim):
    numbering = Numbering(0)

    def fn(x):
        first = numbering(x)
        with ol.stage(1):
            x = numbering(x)
        with ol.stage(0):
            return first + x

    with pytest.raises(ol.TraceError, match="lives on cpu:0 but is called on cpu:1"):
        ol.Pipeline(sim, fn)(np.zeros(2))


def test_a_declared_gradient(cluster):
    @ol.op(
        out=lambda x, power, w: x,
        grad=lambda g, x, k, w: (None, None, (g * x**k).sum(0)),
        rowwise=True,
    )
    def scaled(x, power, w):
        return x**power * w

    def loss(w, x):
        with ol.stage(1):
            return np.mean(scaled(x, 2, w))

    trainer = ol.Trainer(cluster, loss, np.ones(2), ol.optim.SGD(0.1), microbatches=4)
    np.testing.assert_allclose(trainer.gradients(X)[1], (X**2).mean(0) / 2)


def test_a_missing_gradient_is_refused_only_where_it_is_needed(sim):
    double = ol.op(lambda x: 2 * x, out=lambda x: x)
    fine = ol.Trainer(sim, lambda w, x: np.mean(double(x) * w), np.ones(()), ol.optim.SGD(1))
    assert fine.gradients(X)[1] == 11
    broken = ol.Trainer(sim, lambda w, x: np.mean(double(x * w)), np.ones(()), ol.optim.SGD(1))
    with pytest.raises(ol.TraceError, match=r"(?s)no gradient.*double\(x \* w\)"):
        broken.step(X)


def test_an_instance_built_from_other_arguments_is_another(sim):
    pipe = ol.Pipeline(sim, lambda x, start: Numbering(start)(x))
    assert [pipe(np.zeros(1), ol.static(start))[0] for start in (0, 10, 0)] == [0, 10, 1]


def test_gradients_leave_an_instance_as_it_was(cluster):
    @ol.op(out=ol.Spec((), float))
    class Calls:
        count = 0

        def __call__(self):
            self.count += 1
            return float(self.count)

    calls = Calls()
    trainer = ol.Trainer(cluster, lambda w: w * calls(), 1.0, ol.optim.SGD(0))
    losses = [trainer.gradients()[0], trainer.step(), trainer.gradients()[0], trainer.step()]
    assert losses == [1, 1, 2, 2]


class RangeError(Exception):
    def __init__(self, low, high):
        super().__init__(f"{low} to {high}")
        self.high = high


def test_an_exception_keeps_its_type_whatever_its_constructor_takes(cluster):
    @ol.op
    def fail():
        raise RangeError(1, 2)

    with pytest.raises(ol.OpError, match=r"fail raised .*RangeError: 1 to 2") as caught:
        ol.Pipeline(cluster, fail)()
    assert (type(caught.value.__cause__), caught.value.__cause__.high) == (RangeError, 2)


def test_a_dict_of_results_or_of_gradients_is_matched_by_its_keys(sim):
    @ol.op(
        out=lambda p: {"sum": p["a"], "a": p["a"]},
        grad=lambda g, p: {"b": 10 * g["sum"], "a": g["sum"] + g["a"]},
    )
    def mix(p):
        return {"a": p["a"], "sum": p["a"] + 10 * p["b"]}

    def loss(params, x):
        return np.mean(mix(params)["sum"] * x)

    trainer = ol.Trainer(sim, loss, {"a": np.ones(1), "b": np.ones(1)}, ol.optim.SGD(1))
    assert trainer.gradients(np.ones(1)) == (11, {"a": 1, "b": 10})
