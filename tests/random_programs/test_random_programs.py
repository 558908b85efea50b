"""A quick run of random programs, and proof that it can fail."""

from collections import Counter

import pytest

import oarlock as ol
from oarlock.graph.autodiff import grad
from oarlock.graph.partition import marks
from oarlock.graph.tracing.traced import Traced
from oarlock.handles.comm.copy_cross_scope import CopyCrossScopeOpHandle
from oarlock.handles.ir import op_handle
from oarlock.handles.ops.shapes import unbroadcast
from tests.random_programs.cases import Case


def checked(seeds, actors=None, **options):
    return sum((Case(seed, actors, **options).check() for seed in seeds), Counter())


def test_on_the_simulator():
    counts = checked(range(45, 85))
    assert min(counts[what] for what in ("results", "losses", "gradients", "updates")) > 20
    assert counts["failed ops"] and counts["lost devices"]
    kinds = "joins", "marked code", "carries", "no rules"
    assert all(counts[f"programs with {kind}"] > 2 for kind in kinds)
    excused = "batches with no plain answer", "ill-conditioned", "gradients with no sure slope"
    assert sum(counts[what] for what in excused) < 10
    assert counts["programs that do not trace"] < 3


def test_with_parameters_in_parts_and_shards():
    counts = checked(range(30), sharded=True)
    assert min(counts[what] for what in ("results", "gradients", "updates")) > 10
    assert min(counts["runs with parts"], counts["runs with shards"]) > 4


def test_on_actors(actors):
    counts = checked(range(15), actors)
    assert counts["results"] and counts["updates"]


def test_a_seed_decides_a_case_and_it_prints_as_python():
    text = str(Case(7))
    assert text == str(Case(7)) != str(Case(8)) and text.startswith("# Seed 7: python -m")
    exec(text, defined := {})
    assert callable(defined["fn"])


BUGS = {
    "ops along the rows are split": (
        op_handle,
        "labels_except",
        lambda var, _: range(len(var.shape)),
        "results|losses",
    ),
    "blocks see the whole batch": (marks, "is_in_block", lambda _: False, "results|losses"),
    "carries pass no gradient": (
        CopyCrossScopeOpHandle,
        "gradient",
        lambda _, zeros: zeros,
        "slope",
    ),
    "gradients are a little off": (
        grad,
        "unbroadcast",
        lambda *a: unbroadcast(*a) * 1.001,
        "slope",
    ),
    "views are copies": (Traced, "as_view_of", lambda self, *_: self, "results|losses"),
    "steps are a little long": (ol.optim.Optimizer, "rate", lambda o, _: o.lr * 1.01, "updated"),
    "sound programs are refused": (
        marks,
        "leads_to_carrying",
        lambda ops: {var for op in ops for var in op.outputs},
        "works across",
    ),
}
# Few programs show these, so their search starts near one.
FIRST_SEEDS = {"ops along the rows are split": 25, "carries pass no gradient": 51}


@pytest.mark.parametrize("bug", BUGS)
def test_a_planted_bug_is_found_and_its_program_shown(monkeypatch, bug):
    *planted, complaint = BUGS[bug]
    first = FIRST_SEEDS.get(bug, 0)
    monkeypatch.setattr(*planted)
    with pytest.raises((AssertionError, ol.TraceError), match=complaint) as caught:
        checked(range(first, first + 200))
    assert "def fn(p, " in caught.value.__notes__[-1]
