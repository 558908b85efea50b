"""Traced NumPy gives the values, shapes and dtypes of plain NumPy."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import oarlock as ol
from tests.graph.numpy_table import DIFFERENTIABLE, OTHERS, pool
from tests.graph.tables import arguments, assert_same, each, plain, run

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
quick = settings(max_examples=40, deadline=None, derandomize=True, database=None)
SHAPES = arrays.array_shapes(min_dims=1, max_dims=3, min_side=0, max_side=4)


def with_types(fn):
    """Also returns the shapes and dtypes that the function itself saw its results to have."""

    def leaves(x):
        is_nest = isinstance(x, tuple | list)
        return [leaf for item in x for leaf in leaves(item)] if is_nest else [x]

    def typed(*args):
        results = leaves(fn(*args))
        strong = [np.asarray(x, like=x) if hasattr(x, "spec") else np.asarray(x) for x in results]
        return results, [(x.shape, str(x.dtype)) for x in strong]

    return typed


def check(cluster, fn, *calls):
    """Where NumPy refuses a call, there is nothing to compare."""
    typed = with_types(fn)
    pipe = ol.Pipeline(cluster, typed)
    for args in calls:
        try:
            want = plain(typed, *args)
        except (TypeError, ValueError, IndexError, ZeroDivisionError, OverflowError):
            continue
        assert_same(pipe(*args), want)
    pipe.close()


@each(DIFFERENTIABLE + OTHERS)
def test_values_and_types_as_sizes_change(sim, fn):
    pipe = ol.Pipeline(sim, with_types(fn))
    for shape in [(3, 4), (4, 2), (5, 3)]:
        args = arguments(fn, pool(*shape))
        assert_same(pipe(*args), plain(with_types(fn), *args))


@each(DIFFERENTIABLE + OTHERS)
def test_sizes_of_one_and_zero(sim, fn):
    check(sim, fn, *[arguments(fn, pool(*shape)) for shape in [(3, 4), (1, 1), (0, 2), (2, 0)]])


@each(DIFFERENTIABLE + OTHERS)
def test_other_dtypes(sim, fn):
    dtypes = [np.float32, np.float16, np.int8, np.uint8, bool]
    check(sim, fn, *[arguments(fn, pool(3, 4, dtype)) for dtype in dtypes])


def test_complex_numbers(sim):
    def fn(a):
        return abs(a), a.var(), np.linalg.norm(a), np.vdot(a, a), np.vecdot(a, a), a @ a.T

    check(sim, fn, [pool(3, 4)["a"] + 1j * pool(3, 4)["b"]])


def test_a_sample_of_the_table_on_every_cluster(cluster):
    for fn in (DIFFERENTIABLE + OTHERS)[::12]:
        check(cluster, fn, arguments(fn, pool(3, 4, np.float32)))


@pytest.mark.parametrize("number", [True, 2, 2.5, 2j, np.float32(2), np.int64(2), np.array(2.0)])
@pytest.mark.parametrize("dtype", [bool, np.uint8, np.int32, np.float16, np.float32])
def test_a_number_promotes_alike_as_literal_and_as_argument(sim, number, dtype):
    def fn(x, n):
        return [(x * k, k + x, x / k, x * (k * k), np.where(x > 0, x, k)) for k in (n, number)]

    x = np.arange(3).astype(dtype)
    assert_same(run(sim, with_types(fn), x, number), with_types(fn)(x, number))


def test_half_precision_statistics_do_not_overflow(sim):
    x = np.full((2, 70_000), 0.5, np.float16)
    assert_same(run(sim, lambda x: x.mean(1), x), x.mean(1))


def numbered(shape):
    return np.arange(float(np.prod(shape))).reshape(shape)


def check_drawn(fn, *args):
    """Again with longer axes, and then with every size a symbol."""
    longer = [np.pad(x, (0, 1)) if np.ndim(x) and x.dtype == float else x for x in args]
    with ol.Simulator(1) as sim:
        assert_same(run(sim, fn, *args), plain(fn, *args))
        check(sim, fn, longer, args)


@st.composite
def indexed(draw):
    """An array and an index of integers, slices, new axes, arrays and masks."""
    shape = draw(SHAPES)
    key = []
    for size in shape:
        choices = [st.slices(size)]
        if size:
            places = st.integers(-size, size - 1)
            choices += [places, arrays.arrays(bool, size)]
            choices += [arrays.arrays(int, st.sampled_from([(2,), (2, 1)]), elements=places)]
        key += [None] * draw(st.booleans()) + [draw(st.one_of(choices))]
    start = draw(st.integers(0, len(key)))
    key[start : start + draw(st.integers(0, 1))] = [...] * draw(st.booleans())
    x = numbered(shape)
    try:
        x[tuple(key)]
    except IndexError:
        return x, ()
    return x, tuple(key)


@quick
@given(indexed())
def test_any_index(case):
    x, key = case
    check_drawn(lambda x: x[key], x)


@quick
@given(indexed(), st.booleans())
def test_any_assignment(case, add):
    def assigned(x):
        y = x.copy()
        if add:
            y[key] += 1
        else:
            y[key] = -x[key]
        return x, y

    x, key = case
    check_drawn(assigned, x)


@quick
@given(st.lists(st.text("ijkl", max_size=3), min_size=1, max_size=3), st.data())
def test_any_einsum(terms, data):
    sizes = {label: data.draw(st.integers(0, 3)) for label in "ijkl"}
    labels = data.draw(st.permutations(sorted(set("".join(terms)))))
    output = "->" + "".join(labels[: data.draw(st.integers(0, 4))])
    subscripts = ",".join(terms) + data.draw(st.sampled_from(["", output]))
    operands = [numbered([sizes[label] for label in term]) for term in terms]
    check_drawn(lambda *xs: np.einsum(subscripts, *xs), *operands)


@quick
@given(st.lists(st.integers(1, 3), min_size=1, max_size=4), st.data())
def test_any_reshape_is_exact_or_refused_when_cut(factors, data):
    x = numbered([4, *factors])
    order = data.draw(st.permutations(range(x.ndim)))
    sizes = data.draw(st.permutations([-1, *factors]))
    at = data.draw(st.integers(1, len(sizes)))
    shape = [max(int(np.prod(sizes[:at])), -1), *sizes[at:]]

    def fn(x):
        return x.transpose(order).reshape(shape)

    check_drawn(fn, x)
    with ol.Simulator(1) as sim:
        pipe = ol.Pipeline(sim, fn, microbatches=3)
        try:
            got = pipe(x)
        except ol.TraceError as error:
            assert "per_microbatch" in str(error)
        else:
            if "unchecked" not in pipe.explain():
                assert_same(got, fn(x))
