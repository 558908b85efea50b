"""The code of a loop's body: its kernels, and the arrays that it writes into."""

import re
from functools import partial

import numpy as np

import oarlock as ol
from benchmarks import solver
from tests.graph.tables import assert_same, each
from tests.loops.test_scan import B, X, fibonacci, rng
from tests.oracles import assert_as_plain, assert_gradients

GRID = rng.normal(size=(300, 300))  # large enough for kernels


def test_a_write_into_the_state_copies_it_only_before_the_first_step(sim):
    pipe = ol.Pipeline(sim, lambda x: ol.scan(fibonacci, (2, x), length=2))
    pipe(X)
    before, body = pipe.explain().split("def cell(")
    assert before.count("xp.array(") == 1 and "assign(" in body and "xp.array(" not in body


def test_a_large_body_is_fused(sim):
    def loss(p, x):
        return np.mean(ol.scan(lambda s, _: (np.tanh(s * p["b"] + 1) - s, None), x, length=3)[0])

    x = rng.normal(size=(40_000, 2))
    assert_gradients(sim, loss, {"b": B}, x, cuts=[(1, 1)])
    pipe = ol.Pipeline(sim, loss, {"b": B})
    pipe(x)
    assert "fuses 1 multiply, 1 add, 1 tanh, 1 subtract" in pipe.explain()


def smoothed(u):
    y = 2 * u
    y[1:] -= u[:-1]
    y[:-1] -= np.sin(u[1:]) * 0.5
    return y


def overlapping(u):
    u[1:] += u[:-1] * 0.5
    u[:-1] -= np.sin(u[1:]) * u[:-1]
    u[:, 1:] *= u[:, :-1]
    return np.tanh(u)


def read_again(u):
    before = u[1:].copy()
    u[1:] = moved = u[1:] + 1
    u[:-1] += before * moved
    return np.tanh(u)


@each([smoothed, overlapping, read_again])
def test_a_write_through_a_view(sim, fn):
    def repeated(u):
        return ol.scan(lambda u, _: (fn(u), u[0]), u, length=3), u

    for u in (GRID, X[0]):
        assert_as_plain(sim, repeated, u, cuts=[(1, 1)])


def test_an_update_of_a_view_needs_no_array_of_its_own(sim):
    pipe = ol.Pipeline(sim, partial(ol.scan, lambda u, _: (smoothed(u), None), length=2))
    pipe(X)
    assert len(re.findall(r"subtract\((\w+), \w+, \1\)", pipe.explain())) == 2


def test_a_kernel_writes_each_new_state_over_an_old_one(sim):
    def fn(u):
        return ol.scan(lambda s, _: ((s[0] + s[1] * 0.5, s[1] - s[0]), None), (u, u), length=3), u

    pipe = ol.Pipeline(sim, fn)
    assert_same(pipe(GRID)[0][0], fn(GRID)[0][0])
    assert re.search(r"kernel\(.*out=\[\w+, \w+\]", pipe.explain())


def test_conjugate_gradient_on_an_actor(actors):
    b = solver.problem()
    with ol.Pipeline(actors, solver.solve) as pipe:
        np.testing.assert_allclose(pipe(b), solver.solve_in_place(b), atol=1e-5)
