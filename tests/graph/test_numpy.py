"""Traced NumPy gives the values, shapes and dtypes of plain NumPy."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import oarlock as ol
from tests.graph import numpy_page
from tests.graph.numpy_table import (
    DIFFERENTIABLE,
    FORWARD_ONLY,
    HAS_ALL,
    OTHERS,
    ROWS,
    pool,
    without_axes,
)
from tests.graph.tables import (
    accepted,
    arguments,
    assert_same,
    each,
    names,
    parts,
    plain,
    run,
)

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


def check_row(cluster, fn, *pools):
    """On the first pool NumPy takes the whole row; on the others, each part that it takes."""
    typed = with_types(lambda numbers, *args: [parts(fn)[number](*args) for number in numbers])
    pipe = ol.Pipeline(cluster, typed)
    for values in pools:
        args = arguments(fn, values)
        numbers = tuple(range(len(parts(fn)))) if values is pools[0] else accepted(fn, args)
        if numbers:
            assert_same(pipe(ol.static(numbers), *args), plain(typed, numbers, *args))
    pipe.close()


TABLE = DIFFERENTIABLE + OTHERS
SIZES = [pool(*shape) for shape in [(3, 4), (4, 2), (5, 3), (1, 1), (0, 2), (2, 0)]]
DTYPES = [pool(3, 4, dtype) for dtype in (np.float32, np.float16, np.int8, np.uint8, bool)]


@each(TABLE)
def test_values_and_types_as_sizes_change_down_to_none(alone, fn):
    check_row(alone, fn, *SIZES, without_axes(SIZES[0]))


@each(TABLE)
def test_other_dtypes(alone, fn):
    calls = [arguments(fn, values) for values in DTYPES]
    taken = [parts(fn), *([parts(fn)[i] for i in accepted(fn, args)] for args in calls[1:])]

    @with_types
    def all_at_once(calls):
        return [part(*args) for row, args in zip(taken, calls, strict=True) for part in row]

    assert_same(run(alone, all_at_once, ol.whole(calls)), all_at_once(calls))


@each(FORWARD_ONLY)
def test_functions_with_no_rule(sim, fn):
    check_row(sim, fn, *SIZES[:2], DTYPES[0])


@each([fn for fn in TABLE + FORWARD_ONLY if ROWS & set(names(fn))])
def test_a_split_batch_gives_the_plain_answer(alone, fn):
    args = arguments(fn, SIZES[2])
    given = [x if k in ROWS else ol.whole(x) for k, x in zip(names(fn), args, strict=True)]
    assert_same(run(alone, fn, *given, microbatches=2), plain(fn, *args))


@pytest.mark.skipif(not HAS_ALL, reason="this NumPy lacks a part of the table")
def test_the_table_uses_every_rule_and_ufunc():
    assert numpy_page.left_out() == []


@pytest.mark.skipif(not HAS_ALL, reason="this NumPy lacks a part of the table")
def test_the_manual_lists_the_table():
    assert numpy_page.PAGE.read_text() == numpy_page.text(), "python -m tests.manual"


def test_complex_numbers(sim):
    def fn(a):
        return abs(a), a.var(), np.linalg.norm(a), np.vdot(a, a), np.vecdot(a, a), a @ a.T

    check(sim, fn, [pool(3, 4)["a"] + 1j * pool(3, 4)["b"]])


def test_a_sample_of_the_table_on_every_cluster(cluster):
    for fn in TABLE[::20] + FORWARD_ONLY[:1]:
        check_row(cluster, fn, DTYPES[0])


def test_a_sample_of_the_table_on_a_simulated_gpu():
    with ol.Simulator(1, gpu=1) as gpu:
        for fn in TABLE[1::7] + FORWARD_ONLY[1:2]:
            check_row(gpu, fn, DTYPES[0])


@pytest.mark.parametrize("number", [True, 2, 2.5, 2j, np.float32(2), np.int64(2), np.array(2.0)])
@pytest.mark.parametrize("dtype", [bool, np.uint8, np.int32, np.float16, np.float32])
def test_a_number_promotes_alike_as_literal_and_as_argument(sim, number, dtype):
    def fn(x, n):
        return [(x * k, k + x, x / k, x * (k * k), np.where(x > 0, x, k)) for k in (n, number)]

    x = np.arange(3).astype(dtype)
    assert_same(run(sim, with_types(fn), x, number), with_types(fn)(x, number))


def test_half_precision_statistics_do_not_overflow(sim):
    x = np.full((2, 70_000), 0.5, np.float16)
    x[:, ::2] = 0
    assert_same(run(sim, lambda x: (x.mean(1), x.std(1)), x), (x.mean(1), x.std(1)))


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
def test_any_reshape_is_exact_when_split(factors, data):
    x = numbered([4, *factors])
    order = data.draw(st.permutations(range(x.ndim)))
    sizes = data.draw(st.permutations([-1, *factors]))
    at = data.draw(st.integers(1, len(sizes)))
    shape = [max(int(np.prod(sizes[:at])), -1), *sizes[at:]]

    def fn(x):
        return x.transpose(order).reshape(shape)

    check_drawn(fn, x)
    with ol.Simulator(1) as sim:
        assert_same(run(sim, fn, x, microbatches=3), fn(x))
