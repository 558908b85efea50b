"""What the backward pass keeps, and what it need not compute."""

import itertools
import re

import numpy as np
import pytest

import oarlock as ol
from oarlock.graph.kernels.keeping import minimum_cut
from tests.kernels.cases import layer_norm, normal, softmax, unfused

N = 12  # rows and columns alike, so that an axis that is mistaken for the other still fits
X, LABELS = normal(N, N, dtype=float), np.arange(N) * 5 % N - 3


def gradient(function, *args, cluster=None, **options):
    def loss(w, x, *rest):
        return np.mean(np.sin(function(x @ w, *rest)))

    w = normal(N, N, 1, dtype=float)[..., 0] / 3
    trainer = ol.Trainer(cluster or ol.Simulator(1), loss, w, ol.optim.SGD(1), **options)
    return trainer.gradients(X, *args), trainer.explain()


def checked(function, *args, **options):
    """Returns its forward and its backward code."""
    found, text = gradient(function, *args, **options)
    with unfused():
        wanted, _ = gradient(function, *args, **options)
    for ours, theirs in zip(found, wanted, strict=True):
        np.testing.assert_allclose(ours, theirs, 1e-10, 1e-13)
    return text.partition("def backward")[::2]


def gelu(h):
    return 0.5 * h * (1 + np.tanh(0.7978845608 * (h + 0.044715 * h**3)))


@pytest.mark.parametrize("function", [gelu, softmax, lambda h: layer_norm(h, X[0], X[1])])
def test_one_whole_array_is_kept_for_a_fused_function(runs, function):
    _, backward = checked(function)
    body = backward.partition("\n\n")[0]
    kept = {*re.findall(r"micro.pop\('(v\d+)'\)", body)}
    with unfused():
        whole = {*re.findall(r"(v\d+) = .*# float64\[12, 12\]", gradient(function)[1])}
    assert len(kept & whole) <= 1 and len(kept) <= 3
    assert runs


@pytest.mark.parametrize("schedule", ["1f1b", "zb-h1"])
def test_each_stage_keeps_its_own(runs, sim, schedule):
    def function(h):
        first = gelu(h)
        with ol.stage(1):
            return gelu(softmax(first + h) @ X) * first

    checked(function, cluster=sim, microbatches=3, schedule=schedule)


def test_the_cut_is_the_cheapest_of_all():
    rng = np.random.default_rng(0)
    for _ in range(100):
        costs, needed = rng.integers(0, 9, 7).tolist(), rng.choice(7, 3, False).tolist()
        sources = [
            rng.choice(i, 2).tolist() if i and rng.random() < 0.8 else None for i in range(7)
        ]

        def cost(again, costs=costs, needed=needed, sources=sources):
            read = {*needed, *(source for i in again for source in sources[i])}
            return sum(costs[i] for i in read - {*again}), len(again)

        cheap = [i for i in range(7) if sources[i]]
        choices = (c for count in range(7) for c in itertools.combinations(cheap, count))
        found = minimum_cut(needed, sources.__getitem__, costs.__getitem__)
        assert cost(found) == min(map(cost, choices))


def top(h):
    return h.max(-1, keepdims=True)


def log_sum_exp(h):
    most = h.max(-1)
    return np.log(np.exp(h - most[:, None]).sum(-1)) + most


def log_softmax(h):
    h = h - top(h)
    return h - np.log(np.exp(h).sum(-1, keepdims=True))


def partly_constant(h):
    shares = np.exp(h - top(h))
    return shares / ol.stop_gradient(shares).sum(-1, keepdims=True)


def shifted_across(h):
    return softmax(h - h.max(-1) + top(h) * 0)


def summed_down(h):
    shares = np.exp(h - top(h))
    return shares / shares.sum(0)


def summed_twice(h):
    total = np.exp(h - top(h)).sum(-1)
    return total / total.sum(-1)


def divided_across(h):
    shares = np.exp(h - top(h))
    return shares / shares.sum(-1)


CANCEL = [softmax, log_sum_exp, log_softmax]
MATTER = [lambda h: h - top(h), lambda h: np.exp(h - top(h)).sum(-1), partly_constant]
MATTER += [shifted_across, summed_down, summed_twice, divided_across]


@pytest.mark.parametrize("function", CANCEL + MATTER)
def test_a_shift_has_no_gradient_only_if_it_cancels(runs, function):
    _, backward = checked(function)
    assert ("equal" in backward) == (function in MATTER)


def along_the_axis(h, labels):
    h = h - top(h)
    return np.log(np.exp(h).sum(-1)) - np.take_along_axis(h, labels[:, None], -1)[:, 0]


def by_counting(h, labels):
    return -log_softmax(h)[ol.arange(labels.shape[0]), labels]


def from_the_logits(h, labels):
    return log_sum_exp(h) - h[np.arange(len(h)), labels]


@pytest.mark.parametrize("entropy", [along_the_axis, by_counting, from_the_logits])
def test_cross_entropy_scatters_nothing(runs, entropy):
    _, backward = checked(entropy, LABELS)
    assert "add_at" not in backward and "row maximum" in backward
    with pytest.raises(ol.OpError, match="index 12 is out of bounds"):
        gradient(entropy, np.full(N, N))


def test_other_gathers_stay(runs):
    for rows in (np.arange(N)[::-1], np.arange(N)[:, None]):
        _, backward = checked(lambda h, labels, rows=rows: log_softmax(h)[rows, labels], LABELS)
        assert "add_at" in backward


@pytest.mark.parametrize(
    ("cuts", "is_joined"),
    [
        (np.s_[:4, 8:, 4:-4], True),
        (np.s_[:4, 4:8], False),
        (np.s_[:4, 4:8, 4:8], False),
        (np.s_[:4, 4:8, :7:-1], False),
    ],
)
def test_slices_that_cover_an_axis_have_one_gradient(cuts, is_joined):
    def function(h):
        return np.stack([np.cos(h[..., cut] * n) for n, cut in enumerate(cuts, 1)])

    def loss(w):
        return np.sum(function(w * 1))

    trainer = ol.Trainer(ol.Simulator(1), loss, X, ol.optim.SGD(1))
    _, found = trainer.gradients()
    wanted = np.zeros_like(X)
    for n, cut in enumerate(cuts, 1):
        wanted[..., cut] -= np.sin(X[..., cut] * n) * n
    np.testing.assert_allclose(found, wanted)
    assert ("xp.zeros((12, 12)" not in trainer.explain()) == is_joined
