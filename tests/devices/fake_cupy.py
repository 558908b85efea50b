"""A stand-in for CuPy, to check without a GPU that host and device memory are never confused.

Like CuPy it refuses NumPy arrays as operands, and has no scalars. A download shows its values only
once an event recorded after it has been waited for.
"""

import types

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin


def _unwrapped(value):
    if isinstance(value, np.ndarray):
        raise TypeError("a host array was passed to a device kernel")
    if isinstance(value, tuple | list):
        return type(value)(map(_unwrapped, value))
    return value.memory if isinstance(value, ndarray) else value


def _wrapped(value):
    if isinstance(value, tuple | list):
        return (list if isinstance(value, list) else tuple)(map(_wrapped, value))
    return ndarray(value) if isinstance(value, np.ndarray | np.generic) else value


class _Kernel:
    def __init__(self, function):
        self._function = function

    def __call__(self, *args, **options):
        options = {key: _unwrapped(value) for key, value in options.items()}
        return _wrapped(self._function(*_unwrapped(args), **options))

    def __getattr__(self, name):
        return _Kernel(getattr(self._function, name))


class ndarray(NDArrayOperatorsMixin):
    def __init__(self, memory):
        self.memory = np.asarray(memory)

    def __array__(self, *args, **options):
        raise TypeError("a device array was read by the host")

    def __array_ufunc__(self, ufunc, method, *args, **options):
        if not all(isinstance(x, ndarray | np.ndarray) or np.isscalar(x) for x in args):
            return NotImplemented
        return _Kernel(getattr(ufunc, method))(*args, **options)

    def __array_function__(self, function, kinds, args, options):
        if not set(kinds) <= {ndarray, np.ndarray}:
            return NotImplemented
        return _Kernel(function)(*args, **options)

    def __getattr__(self, name):
        if name.startswith("_"):
            raise AttributeError(name)
        found = getattr(self.memory, name)
        return _Kernel(found) if callable(found) else ndarray(found) if name == "T" else found

    def __getitem__(self, index):
        return ndarray(self.memory[_unwrapped(index)])

    def __setitem__(self, index, value):
        self.memory[_unwrapped(index)] = _unwrapped(value)

    def __len__(self):
        return len(self.memory)

    def __float__(self):
        return float(self.memory)

    def __int__(self):
        return int(self.memory)

    def __bool__(self):
        return bool(self.memory)

    def __reduce__(self):
        raise TypeError("a device array was sent to another process")

    def get(self, stream=None, blocking=True):
        host = np.zeros_like(self.memory)
        if blocking:
            return self.memory.copy()
        stream.downloads.append((host, self.memory.copy()))
        return host


class Stream:
    def __init__(self, non_blocking):
        self.downloads = []

    def use(self):
        pass


class Event:
    def __init__(self, block, disable_timing):
        self._downloads = []

    def record(self, stream):
        self._downloads, stream.downloads = stream.downloads, []

    def synchronize(self):
        for host, memory in self._downloads:
            host[...] = memory


def asarray(value, dtype=None, blocking=False):
    is_on_device = isinstance(value, ndarray)
    return ndarray(np.asarray(value.memory, dtype) if is_on_device else np.array(value, dtype))


cuda = types.SimpleNamespace(Stream=Stream, Event=Event)


def __getattr__(name):
    found = getattr(np, name)
    return found if isinstance(found, type) or not callable(found) else _Kernel(found)
