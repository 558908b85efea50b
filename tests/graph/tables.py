"""Tables of one-line functions, whose parameters' names say which arrays they take."""

import ast
import contextlib
import functools
import inspect
import linecache

import numpy as np
import pytest

import oarlock as ol


def each(table):
    return pytest.mark.parametrize("fn", table, ids=label)


def label(fn):
    code = fn.__code__
    if fn.__name__ != "<lambda>":
        return fn.__name__
    line = linecache.getline(code.co_filename, code.co_firstlineno)
    return line.strip().removeprefix("lambda ").removesuffix(",")


def names(fn):
    return list(inspect.signature(fn).parameters)


def arguments(fn, pool):
    return [pool[name] for name in names(fn)]


def plain(fn, *args):
    """The plain call, on copies that it may write to."""
    return fn(*[x.copy() if isinstance(x, np.ndarray) else x for x in args])


def assert_same(got, want):
    """The same structure, shapes and dtypes, and the same values up to rounding."""
    if isinstance(want, dict):
        assert [*got] == [*want]
        got, want = [*got.values()], [*want.values()]
    if isinstance(want, tuple | list):
        assert isinstance(got, tuple | list)
        for ours, theirs in zip(got, want, strict=True):
            assert_same(ours, theirs)
        return
    got, want = np.asarray(got), np.asarray(want)
    assert (got.shape, got.dtype) == (want.shape, want.dtype)
    if got.tobytes() == want.tobytes():  # as most are, and NumPy's assertions are slow
        return
    if want.dtype.kind in "fc":
        tolerance = 30 * float(np.finfo(want.dtype).resolution) if want.itemsize > 2 else 1e-2
        np.testing.assert_allclose(got, want, rtol=tolerance, atol=tolerance)
    else:
        np.testing.assert_array_equal(got, want)


def run(cluster, fn, *args, **options):
    pipe = ol.Pipeline(cluster, fn, **options)
    try:
        return pipe(*args)
    finally:
        pipe.close()


def gathers(program):
    """The lines on which the last call brought all the micro-batches' rows together."""
    return [line for line in program.explain().splitlines() if "rows are gathered" in line]


def run_split(cluster, fn, *args, **options):
    """As `run`, for code that must stay in micro-batches."""
    with ol.Pipeline(cluster, fn, **options) as pipe:
        result = pipe(*args)
        assert not gathers(pipe)
        return result


def trainer_of(cluster, loss, params, **options):
    return ol.Trainer(cluster, loss, params, ol.optim.SGD(0.1), **options)


def differences(f, x, step=1e-6):
    """The gradient of `f` at `x`, by central differences."""
    gradient = np.zeros(np.shape(x))
    for index in np.ndindex(gradient.shape):
        nudge = np.zeros(gradient.shape)
        nudge[index] = step
        gradient[index] = (float(f(x + nudge)) - float(f(x - nudge))) / (2 * step)
    return gradient


def assert_blames(error, fn):
    """The message names a line of `fn`."""
    code = fn.__code__
    lines = {number for *_, number in code.co_lines()}
    assert any(f"{code.co_filename}:{number}" in str(error) for number in lines), str(error)


@functools.cache
def parsed(file):
    return ast.parse("".join(linecache.getlines(file)))


@functools.cache
def syntax_of(fn):
    """Of a lambda that is a row of a table."""
    code = fn.__code__
    tables = (line.value for line in parsed(code.co_filename).body if isinstance(line, ast.Assign))
    rows = (row for table in tables if isinstance(table, ast.List) for row in table.elts)
    return next(row for row in rows if row.lineno == code.co_firstlineno)


@functools.cache
def parts(fn):
    """A function for each item of the tuple that a row returns."""
    row, file = syntax_of(fn), fn.__code__.co_filename
    items = row.body.elts if isinstance(row.body, ast.Tuple) else [row.body]
    trees = (ast.Expression(ast.copy_location(ast.Lambda(row.args, x), row)) for x in items)
    return [eval(compile(tree, file, "eval"), fn.__globals__) for tree in trees]


def accepted(fn, args):
    """The numbers of those parts of a row that NumPy does not refuse for these arguments."""
    numbers = []
    for number, part in enumerate(parts(fn)):
        with contextlib.suppress(TypeError, ValueError, IndexError, ArithmeticError):
            plain(part, *args)
            numbers.append(number)
    return tuple(numbers)
