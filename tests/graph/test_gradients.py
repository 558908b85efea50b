"""Gradients, against central differences of the plain call."""

import numpy as np
import pytest
from hypothesis import given
from numpy.lib.stride_tricks import sliding_window_view

import oarlock as ol
from tests.graph.numpy_table import DIFFERENTIABLE, pool, without_axes
from tests.graph.tables import (
    accepted,
    arguments,
    differences,
    each,
    label,
    names,
    parts,
    trainer_of,
)
from tests.graph.test_numpy import indexed, quick
from tests.oracles import numeric_gradients

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
HALVES = pool(3, 4, np.float16)


def scrambled(result):
    """A scalar in which each element of each result counts differently."""
    if isinstance(result, tuple | list):
        return sum((1 + i / 3) * scrambled(part) for i, part in enumerate(result))
    if np.iscomplexobj(result):
        return scrambled((result.real, result.imag))
    return np.sum(np.ravel(result) * np.cos(ol.arange(np.size(result)) * 1.7))


def is_float_array(x):
    return isinstance(x, np.ndarray) and x.dtype == float


def check(cluster, fn, *pools):
    """The arrays are arguments, so that their sizes vary; parameters scale each one's elements."""
    params = {name: np.linspace(0.95, 1.05, 7) for name in names(fn)}

    def loss(params, *args):
        scaled = [
            x * params[name][ol.arange(x.size).reshape(x.shape) % 7] if name in floats else x
            for name, x in zip(params, args, strict=True)
        ]
        return scrambled(fn(*scaled))

    floats = [name for name in params if is_float_array(pools[0][name])]
    trainer = trainer_of(cluster, loss, params)
    for args in (arguments(fn, arrays) for arrays in pools):
        value, gradients = trainer.gradients(*args)
        assert value == pytest.approx(loss(params, *args))
        for name in floats:
            want = differences(lambda p: loss(params | {name: p}, *args), params[name])  # noqa: B023
            np.testing.assert_allclose(gradients[name], want, 1e-5, 1e-6, err_msg=name)
    trainer.close()


@each(DIFFERENTIABLE)
def test_gradients_as_sizes_change(alone, fn):
    check(alone, fn, pool(3, 4), pool(4, 2))


@each(DIFFERENTIABLE)
def test_gradients_with_no_elements_or_no_axes(alone, fn):
    """Each array is a parameter."""
    for values in (pool(2, 0), without_axes(pool(3, 4))):
        params = {name: values[name] for name in names(fn) if is_float_array(values[name])}
        rest = {name: values[name] for name in names(fn) if name not in params}
        taken = [parts(fn)[number] for number in accepted(fn, arguments(fn, values))]
        taken = [part for part in taken if np.isfinite(scrambled(part(**params, **rest)))]

        def loss(params, rest, taken=taken):
            arrays = {name: x[...] for name, x in params.items()}  # a nudged one is a scalar
            return scrambled([part(**arrays, **rest) for part in taken])

        if taken:
            trainer = trainer_of(alone, loss, params)
            _, got = trainer.gradients(ol.whole(rest))
            trainer.close()
            for name, want in numeric_gradients(loss, params, rest).items():
                np.testing.assert_allclose(got[name], want, 1e-5, 1e-6, strict=True, err_msg=name)


def test_a_sample_of_the_table_on_every_cluster(cluster):
    for fn in DIFFERENTIABLE[::12]:
        check(cluster, fn, pool(3, 4))


def test_a_sample_of_the_table_on_a_simulated_gpu():
    with ol.Simulator(1, gpu=1) as gpu:
        for fn in [lambda z: z[()], lambda a: sliding_window_view(a, 2, 1), *DIFFERENTIABLE[5::16]]:
            check(gpu, fn, pool(3, 4))


# Beside its kth element, a partition's order depends on the dtype and on the processor.
@each([fn for fn in DIFFERENTIABLE[::3] if "np.partition" not in label(fn)])
def test_narrow_gradients_have_the_parameters_types_and_are_close(sim, fn):
    def loss(params, rest):
        return scrambled(fn(**params, **rest))

    # Half precision, except for linear algebra.
    dtype = np.float16 if len(accepted(fn, arguments(fn, HALVES))) == len(parts(fn)) else np.float32
    narrow = {k: HALVES[k].astype(dtype) for k in names(fn) if k in "abpcvuzst"}
    rest = {name: HALVES[name] for name in names(fn) if name not in narrow}
    _, got = trainer_of(sim, loss, narrow).gradients(ol.whole(rest))
    wide = {name: x.astype(float) for name, x in narrow.items()}
    for name, want in numeric_gradients(loss, wide, rest).items():
        assert got[name].dtype == dtype
        np.testing.assert_allclose(got[name], want, atol=0.03 * max(abs(want).max(), 1))


def test_a_half_precision_bias_gets_the_gradient_of_every_row(sim):
    trainer = trainer_of(sim, lambda w, x: (x + w).sum(dtype=np.float32), np.zeros(2, np.float16))
    assert trainer.gradients(np.zeros((5000, 2), np.float16))[1].tolist() == [5000, 5000]


@quick
@given(indexed())
def test_the_gradient_of_any_index_and_assignment(case):
    def fn(a):
        b, c = np.sin(a), a.copy()
        b[key] = a[key] ** 2
        np.add.at(c, key, a[key])
        return a[key], b, c

    x, key = case
    if len(x):
        with ol.Simulator(1) as sim:
            check(sim, fn, {"a": x / 10})


def test_of_repeated_writes_only_the_last_has_a_gradient(sim):
    def fn(v):
        b = np.zeros_like(v)
        b[[0, 1, 0]] = v[:3]
        return b

    check(sim, fn, pool(3, 4))


def test_a_symbolic_size_may_turn_out_to_broadcast(sim):
    shapes = [((2, 3), (2, 3)), ((3, 4), (3, 4)), ((3, 1), (3, 4)), ((3, 4), (1, 1))]
    pools = [{"a": pool(*a)["a"], "b": pool(*b)["b"]} for a, b in shapes]
    check(sim, lambda a, b: a * b, *pools)


@pytest.mark.parametrize("count", [0, 1, 3])
def test_a_size_that_depends_on_the_data_may_broadcast(sim, count):
    values = pool(3, 4) | {"m": np.arange(4) < count}
    check(sim, lambda v, m: v[m] * v[np.argsort(v) == 0], values)


EDGES = [
    lambda w: np.sum(w**2 + w**1 + w**0 + w ** np.array([2.0, 0.0, 1.0])),
    lambda w: np.sum(abs(w)) + np.maximum(w[0], w[1]) + np.minimum(w[0], w[1]),
    lambda w: np.max(w) + np.min(w),
    lambda w: np.sum(np.maximum(w, 0) + np.expm1(np.minimum(w, 0))),
    lambda w: np.sum(np.maximum(w, 0) + np.log1p(np.exp(-abs(w)))),
    lambda w: np.sum(np.clip(w, 0, 2)),
    lambda w: np.prod(w) + np.prod(w[1:]),
    lambda w: np.linalg.norm(w[:2]),
    lambda w: np.sum(np.logaddexp(w, -np.inf)),
    lambda w: np.exp(np.logaddexp(w - np.inf, -np.inf)).sum() + w[0],
    lambda w: np.exp(np.logaddexp.reduce(np.where([[True], [False]], w, -np.inf), 1)).sum(),
    lambda w: np.hypot(w[0], w[1]) + np.linalg.norm(w[:2], 3) + abs(w[0] + 1j * w[1]),
    lambda w: np.cumprod(w[::-1]).sum() + np.cumprod(w[[2, 0, 2]]).sum() + np.sinc(w).sum(),
    lambda w: np.linalg.eigh(np.diag(w))[0].sum() + np.max(w, initial=5),
]


@each(EDGES)
def test_gradients_at_zeros_and_ties(sim, fn):
    w = np.array([0.0, 0.0, 2.0])
    _, gradient = trainer_of(sim, lambda w, x: fn(w), w).gradients(np.ones(1))
    np.testing.assert_allclose(gradient, differences(fn, w), atol=1e-6)


def test_a_tie_with_a_number_is_split_too(sim):
    trainer = trainer_of(sim, lambda w, x: np.maximum(w, 0).sum(), np.array([-1.0, 0.0, 1.0]))
    assert trainer.gradients(np.ones(1))[1].tolist() == [0, 0.5, 1]


def test_stop_gradient_and_unused_parameters_give_zeros(sim):
    def loss(p, x):
        return np.sum(p["used"] * ol.stop_gradient(p["used"] + p["stopped"]) * x)

    params = {name: np.full(2, 3.0) for name in ("used", "stopped", "unused")}
    _, gradients = trainer_of(sim, loss, params).gradients(np.ones(2))
    assert {k: g.tolist() for k, g in gradients.items()} == {
        "used": [6, 6],
        "stopped": [0, 0],
        "unused": [0, 0],
    }
