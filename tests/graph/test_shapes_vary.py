"""A new length does not trace again, unless Python has seen its number."""

import numpy as np
import pytest

import oarlock as ol
from tests.graph.tables import assert_same, differences, each, trainer_of


class Counted:
    """A function that counts how often it is traced."""

    def __init__(self, fn):
        self.fn, self.log = fn, []

    @property
    def calls(self):
        return len(self.log)

    def __call__(self, *args):
        self.log.append(None)
        return self.fn(*args)


def numbers(*shape):
    return np.random.default_rng(shape).normal(size=shape)


def new_traces(cluster, fn, shapes, **options):
    """For each shape in turn, whether it was traced. Each result is checked."""
    counted = Counted(fn)
    pipe = ol.Pipeline(cluster, counted, **options)
    traced = []
    for shape in shapes:
        before, x = counted.calls, numbers(*shape)
        assert_same(pipe(x), fn(x))
        traced.append(counted.calls > before)
    return traced


def causal_attention(x):
    n, length, width = x.shape
    steps = ol.arange(length)
    scores = np.where(steps <= steps[:, None], x @ x.mT / width**0.5, -np.inf)
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return (weights / weights.sum(-1, keepdims=True) @ x).reshape(n, length * width)


def test_rows_are_symbolic_at_once_and_other_sizes_once_they_change(cluster):
    shapes = [(2, 3, 4), (5, 3, 4), (5, 6, 4), (2, 7, 4), (9, 2, 4), (1, 1, 4), (4, 4, 4)]
    traced = new_traces(cluster, causal_attention, shapes)
    assert traced == [True, False, True, False, False, False, False]


SYMBOLIC = [
    lambda x: (x.mean(1), x.var(1, ddof=1), x.max(1), np.cumsum(x, 1), np.sort(x, 1)),
    lambda x: (x[:, 1:] - x[:, :-1], x[:, -1], x[:, ::2], x[:, : x.shape[1] // 2]),
    lambda x: x.reshape(x.shape[0], -1) / x.shape[1],
    lambda x: x.reshape(-1, 2).reshape(x.shape),
    lambda x: np.concatenate([x, ol.zeros((x.shape[0], 1, 2)), x], 1),
    lambda x: np.einsum("nti,nui->ntu", x, x),
    lambda x: np.tril(x @ x.mT),
    lambda x: np.pad(x, ((0, 0), (1, 0), (0, 0))),
    lambda x: np.roll(x, 1, 1),
    lambda x: x + np.asarray(numbers(16, 2), like=x)[: x.shape[1]],
    lambda x: x[x > 0],
    lambda x: x if x.shape[1] > 2 else -x,
]


@each(SYMBOLIC)
@pytest.mark.parametrize("microbatches", [1, 3])
def test_new_lengths_share_one_trace(sim, fn, microbatches):
    shapes = [(4, 3, 2), (4, 5, 2), (7, 4, 2), (2, 9, 2), (11, 11, 2), (1, 3, 2)]
    assert not any(new_traces(sim, fn, shapes, microbatches=microbatches)[2:])


PINNING = [
    lambda x: x * len(x.T),
    lambda x: sum(x[:, t] for t in range(x.shape[1])),
    lambda x: x + np.arange(x.shape[1]),
    lambda x: x + np.ones(x.shape[1]),
    lambda x: x + np.tri(x.shape[1])[0],
    lambda x: x + np.eye(x.shape[1])[0],
    lambda x: x + np.linspace(0, 1, x.shape[1]),
    lambda x: x * [1.0, 2.0, 3.0, 4.0, 5.0, 6.0][x.shape[1]],
    lambda x: x * {2: 1.0, 3: 2.0, 4: 3.0, 5: 4.0}[x.shape[1]],
    lambda x: x * ([2.0] * x.shape[1]),
    lambda x: x * int(f"{x.shape[1]}"),
    lambda x: x * float(x.shape[1]),
    lambda x: x * np.prod(x.shape[1:]),
    lambda x: x * np.float32(x.shape[1]),
]


@each(PINNING)
def test_a_size_that_python_takes_gets_a_trace_for_each_value(sim, fn):
    shapes = [(6, 2), (6, 3), (6, 4), (6, 5), (6, 3), (6, 4), (6, 2)]
    assert new_traces(sim, fn, shapes) == [True] * 4 + [False] * 3


SIZES_AS_INTEGERS = [
    lambda x: x * isinstance(x.shape[1], int),
    lambda x: x * (x.shape[1] in (3, 5)),
    lambda x: x * (x.shape == (6, 4)),
    lambda x: x if x.shape[1] / 2 > 1.6 else -x,
    lambda x: x if x.shape[1] > 3.5 else -x,
    lambda x: x[:, : int(x.shape[1] * 0.7)],
    lambda x: x[:, : round(x.shape[1] / 2)],
    lambda x: x[:, : x.shape[1] >> 1],
    lambda x: x * int(np.sqrt(x.shape[1])),
    lambda x: x * x.shape[1].bit_length(),
    lambda x: x * int(repr(x.shape[1])),
    lambda x: x * len(str(x.shape)),
    lambda x: ol.zeros((x.shape[1] ** 2, abs(-x.shape[1]))),
    lambda x: x.astype(np.float32) * (x.shape[1] * np.int64(2)),
    lambda x: x * (x.shape[1] + True),
]


@each(SIZES_AS_INTEGERS)
def test_a_symbolic_size_acts_as_an_integer(sim, fn):
    assert new_traces(sim, fn, [(6, 2), (6, 3), (6, 4), (6, 5)])[0]


def test_a_branch_on_a_size_gets_a_trace_for_each_side(sim):
    def fn(x):
        return x[:, :4] if x.shape[1] > 4 else -x

    shapes = [(2, 2), (2, 3), (2, 4), (2, 5), (2, 9), (2, 1)]
    assert new_traces(sim, fn, shapes) == [True, True, False, True, False, False]


def test_each_microbatch_picks_its_own_trace(cluster):
    def fn(x):
        return x + np.zeros((len(x), 3))

    shapes = [(5, 3), (9, 3), (5, 3), (9, 3)]
    assert new_traces(cluster, fn, shapes, microbatches=2) == [True, True, False, False]


@pytest.fixture
def caches_of_four(monkeypatch):
    for limit in ("traces.MAX_TRACES", "runner.MAX_PLANS", "runner.MAX_SPLITS"):
        monkeypatch.setattr(f"oarlock.calls.{limit}", 4)


def test_the_oldest_trace_is_forgotten(cluster, caches_of_four):
    shapes = [(n,) for n in range(1, 8)]
    traced = new_traces(cluster, lambda x: x * len(x), [*shapes, shapes[-2], shapes[0]])
    assert traced[-2:] == [False, True]


def test_one_call_may_need_more_traces_than_are_kept(sim, caches_of_four):
    pieces = [numbers(n) for n in range(1, 8)]
    pipe = ol.Pipeline(sim, lambda x: x + np.ones(len(x)))
    for _ in range(2):
        assert_same(pipe(ol.Microbatches(pieces)), np.concatenate(pieces) + 1)


def test_sizes_that_began_equal_may_part(sim):
    pipe = ol.Pipeline(sim, lambda a, b: (a.T @ a).sum() + b.mean(1))
    for a, b in [((2, 2), (2, 2)), ((3, 3), (3, 3)), ((3, 4), (3, 5)), ((2, 5), (4, 1))]:
        a, b = numbers(*a), numbers(*b)
        assert_same(pipe(a, b), (a.T @ a).sum() + b.mean(1))


def test_numbers_are_inputs_but_static_values_and_types_trace_anew(sim):
    counted = Counted(lambda x, k: x * k)
    pipe, x, calls = ol.Pipeline(sim, counted), np.arange(3), []
    for k, given in [(2, 2), (3, 3), (0.5, 0.5), (2, ol.static(2)), (3, ol.static(3)), (4, 4)]:
        assert_same(pipe(x, given), x * k)
        calls.append(counted.calls)
    assert calls == [1, 1, 2, 3, 4, 4]


def test_training_on_new_lengths_does_not_trace_again(cluster):
    def loss(w, x):
        with ol.stage(0):
            h = x @ w
        with ol.stage(1):
            return np.mean(causal_attention(h) ** 2)

    w, counted, calls = numbers(2, 2), Counted(loss), []
    trainer = trainer_of(cluster, counted, w, microbatches=2)
    for shape in [(4, 3, 2), (5, 4, 2), (3, 7, 2), (1, 1, 2)]:
        x = numbers(*shape)
        _, gradient = trainer.gradients(x)
        np.testing.assert_allclose(gradient, differences(lambda w, x=x: loss(w, x), w), 1e-5)
        calls.append(counted.calls)
    assert calls == [1, 2, 2, 2]
