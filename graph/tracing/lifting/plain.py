"""What the probes give the user's code: arrays and functions that can take traced values."""

import sys
from collections.abc import Callable, Iterator
from functools import partial
from types import BuiltinFunctionType, FunctionType
from typing import Any

import numpy as np

from oarlock.graph.tracing.advice import ContentsError, refusal_in, refusal_of_a_write
from oarlock.graph.tracing.traced import ANY_FUNCTION, FUNCTIONS, RULE_OF, Traced, TracedSize
from oarlock.handles.ir.sizes import hint

_MAKERS: dict[Any, Any] = {np.empty: np.zeros, np.ndarray: np.zeros, np.empty_like: np.zeros_like}
_MAKERS |= {function: function for function in (np.full, np.ones, np.zeros)}
_FUNCTION_TYPES = (FunctionType, BuiltinFunctionType, type, np.ufunc, type(np.sum))


def _is_traced(value: Any) -> bool:
    """Or holds a traced value. A size that NumPy can pin does not count."""
    if type(value) is TracedSize:
        return hint(value._dim) is None
    if type(value) is slice:
        return _is_traced((value.start, value.stop))
    if issubclass(type(value), list | tuple):
        return any(map(_is_traced, value))
    return issubclass(type(value), Traced)


def stand_in(array: np.ndarray[Any, Any]) -> Traced:
    """With the same contents, and memory of its own."""
    data = array.tobytes()
    if array.size and data == data[: array.itemsize] * array.size:  # it needs no constant
        traced: Traced = FUNCTIONS[np.full](array.shape, array.flat[0], array.dtype)
    else:
        traced = FUNCTIONS[np.array](array)
    traced.is_contiguous = array.flags.c_contiguous
    return traced


class _Indexed:
    """An array, or its `flat`, for the time of one subscript."""

    def __init__(self, array: Any) -> None:
        self._array = array

    def __getitem__(self, key: Any) -> Any:
        if not _is_traced(key):
            return self._array[key]
        return FUNCTIONS[np.asarray](np.asarray(self._array))[key]

    def __setitem__(self, key: Any, value: Any) -> None:
        if _is_traced((key, value)):
            raise refusal_of_a_write(self._array)
        self._array[key] = value


class _Joined:
    """`np.r_` or `np.c_`."""

    def __init__(self, joiner: Any) -> None:
        self._joiner = joiner

    def __getitem__(self, key: Any) -> Any:
        parts = key if isinstance(key, tuple) else (key,)
        if not _is_traced(parts) or any(isinstance(part, str) for part in parts):
            return self._joiner[key]
        parts = tuple(np.r_[part] if type(part) is slice else part for part in parts)
        return FUNCTIONS[type(self._joiner)](*parts)


def container(value: Any) -> Any:
    if type(value) is np.flatiter or (type(value) is np.ndarray and not value.dtype.hasobject):
        return _Indexed(value)
    return _Joined(value) if value is np.r_ or value is np.c_ else value


def is_maker(function: Any) -> bool:
    return type(function) in _FUNCTION_TYPES and function in _MAKERS


def maker(function: Any) -> Any:
    """One whose array is traced from the start, so that no size is pinned and no memory taken."""
    return partial(FUNCTIONS[ANY_FUNCTION], _MAKERS[function])


def callee(function: Any) -> Any:
    if function is type:
        return _type
    if function is hasattr or function is isinstance:
        return partial(_ask, function)
    if function is map:
        return lambda mapped, *args, **options: map(callee(mapped), *args, **options)
    if type(function) is partial:
        return partial(callee(function.func), *function.args, **function.keywords)
    rule = FUNCTIONS[RULE_OF](function) if type(function) in _FUNCTION_TYPES else None
    return function if rule is None else partial(_call, function, rule)


def _call(function: Any, rule: Callable[..., Any], /, *args: Any, **options: Any) -> Any:
    """The function itself, unless that asks for a stand-in's contents."""
    if function in (max, min):  # the rule must see all the items again
        args = tuple([*x] if isinstance(x, Iterator) else x for x in args)
    try:
        return function(*args, **options)
    except (ContentsError, ValueError, TypeError) as error:
        is_refused = isinstance(refusal_in(error), ContentsError)
        if not is_refused or (result := rule(*args, **options)) is NotImplemented:
            raise
        return result


def _type(*args: Any, **options: Any) -> Any:
    if len(args) == 3:  # a new class belongs to the module that calls `type`
        args = (*args[:2], {"__module__": sys._getframe(1).f_globals.get("__name__"), **args[2]})
    elif len(args) == 1 and issubclass(type(value := args[0]), Traced):
        _ = value.known_spec or value.spec  # which raises, if only a call can tell the type
        return value.__class__
    return type(*args, **options)


def _ask(question: Callable[[Any, Any], bool], value: Any, what: Any, /) -> bool:
    """A stand-in has an array's methods even where it is a number."""
    if issubclass(type(value), Traced) and value._is_scalar:  # which raises for an object
        value = value.__class__(0)
    return question(value, what)
