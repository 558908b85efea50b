"""A quick run of random programs, and proof that it can fail."""

from collections import Counter

import pytest

import oarlock as ol
from oarlock.graph.autodiff import grad
from oarlock.graph.partition import batch_axis
from oarlock.graph.tracing.traced import Traced
from oarlock.handles.ops.shapes import unbroadcast
from oarlock.stepping.losses import LossRunner
from tests.random_programs.cases import Case


def checked(seeds, actors=None):
    return sum((Case(seed, actors).check() for seed in seeds), Counter())


def test_on_the_simulator():
    counts = checked(range(40))
    assert min(counts[what] for what in ("results", "losses", "gradients", "updates")) > 20
    assert counts["failed ops"] and counts["lost devices"]
    excused = "batches with no plain answer", "ill-conditioned", "gradients with no sure slope"
    assert sum(counts[what] for what in excused) < 10


def test_on_actors(actors):
    counts = checked(range(40, 55), actors)
    assert counts["results"] and counts["updates"]


def test_a_seed_decides_a_case_and_it_prints_as_python():
    text = str(Case(7))
    assert text == str(Case(7)) != str(Case(8)) and text.startswith("# Seed 7: python -m")
    exec(text, defined := {})
    assert callable(defined["fn"])


def even_weights(self, layout, choices):
    return dict.fromkeys(layout.rows, 1 / len(layout.rows) if self._reduction == "mean" else 1)


BUGS = {
    "micro-batches weigh the same": (LossRunner, "_weights", even_weights, "losses is"),
    "gradients are a little off": (
        grad,
        "unbroadcast",
        lambda *a: unbroadcast(*a) * 1.001,
        "slope",
    ),
    "views are copies": (Traced, "as_view_of", lambda self, *_: self, "results|losses"),
    "steps are a little long": (ol.optim.Optimizer, "rate", lambda o, _: o.lr * 1.01, "updated"),
    "sound programs are refused": (batch_axis, "_orders_differ", lambda _: True, "mixes rows"),
}


@pytest.mark.parametrize("bug", BUGS)
def test_a_planted_bug_is_found_and_its_program_shown(monkeypatch, bug):
    *planted, complaint = BUGS[bug]
    monkeypatch.setattr(*planted)
    with pytest.raises((AssertionError, ol.TraceError), match=complaint) as caught:
        checked(range(200))
    assert "def fn(p, " in caught.value.__notes__[-1]
