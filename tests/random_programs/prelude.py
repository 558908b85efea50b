"""What a program's source may name: dtypes, opaque ops, and its data."""

import copy

import numpy as np

import oarlock as ol

f16, f32, f64 = np.float16, np.float32, np.float64
FORWARD, BACKWARD = 1, 2  # where an alarm makes `trip` raise


def by_pieces(marked, *args):
    """The reference has its own, which calls `marked` on each piece and joins the rows."""
    return marked(*args)


reduced = by_pieces  # for a loss, which the reference combines by the reduction


@ol.op(out=lambda x: x, grad=lambda g, x: g * np.cos(x), rowwise=True)
def sine(x):
    return np.sin(x)


@ol.op(out=lambda x: x, grad=lambda g, x: g * np.cos(x))
def whole_sine(x):
    return np.sin(x)


@ol.op(out=lambda x: x, grad=lambda g, x: g, pure=True, rowwise=True)
def same(x):
    return x


@ol.op(out=lambda x: x, rowwise=True)
def sign(x):
    return np.sign(x - 0.137)


@ol.op(out=lambda x, w: x, grad=lambda g, x, w: (g * w, np.sum(g * x)), rowwise=True)
def scaled(x, w):
    return (x * w).astype(x.dtype)


@ol.op(
    out=lambda x: (x, x),
    grad=lambda g, x: g[0] * np.cos(x) - g[1] * np.sin(x),
    pure=True,
    rowwise=True,
)
def sine_and_cosine(x):
    return np.sin(x), np.cos(x)


@ol.op(out=lambda x: x, grad=lambda g, x: np.cumsum(g[::-1], 0)[::-1], pure=True)
def running_sum(x):
    return np.cumsum(x, 0)


@ol.op(out=lambda x: ol.Spec(x.shape[1:], x.dtype), grad=lambda g, x: np.broadcast_to(g, x.shape))
def sum_of_rows(x):
    return x.sum(0)


@ol.op(out=lambda x: x)
def ranks(x):
    return np.sin(np.cumsum(x > 0.137, 0)).astype(x.dtype)


@ol.op(out=lambda x: ol.Spec((None,), x.dtype))
def positives(x):
    return x[x > 0.137]


@ol.op
def pack(x):
    return {"doubled": x * 2}


@ol.op(out=lambda packed, like: like)
def unpack(packed, like):
    return packed["doubled"]


def _unless(alarm, where, value):
    if (alarm == where).any():
        raise ZeroDivisionError("the alarm went off")
    return value


@ol.op(
    out=lambda x, alarm: x,
    grad=lambda g, x, alarm: (_unless(alarm, BACKWARD, g), None),
    rowwise=True,
)
def trip(x, alarm):
    return _unless(alarm, FORWARD, x)


@ol.op(out=lambda x: x, grad=lambda g, x: g)
class Tally:
    def __init__(self):
        self.calls = 0

    def __call__(self, x):
        self.calls += 1
        return x + self.calls % 3


@ol.op(out=lambda x: x, grad=lambda g, x: g, rowwise=True)
class RowTally:
    def __init__(self):
        self.rows = 0

    def __call__(self, x):
        self.rows += len(x)
        return numbered(x, self.rows)


def numbered(x, end):
    return (x.T + (np.arange(end - len(x), end, like=x) % 3).astype(x.dtype)).T


class Data:
    """Seeded arrays for a batch of `rows`, with `length` for the other size that varies.

    `entries` says how many entries each level of its ragged values has in all.
    """

    def __init__(self, seed, rows=0, length=0, entries=(0, 0), alarm=0):
        self.rows, self.length, self._entries, self._alarm = rows, length, entries, alarm
        self._random = np.random.default_rng(seed)
        self._lod = [
            np.cumsum([0, *self._random.multinomial(total, self._random.dirichlet([1] * count))])
            if count
            else [0]
            for count, total in zip((rows, entries[0]), entries, strict=True)
        ]

    def array(self, shape, dtype, scale=1):
        """Now and then in Fortran's order, or with a negative stride."""
        if np.dtype(dtype).kind == "f":
            x = np.asarray(self._random.normal(0, scale, shape), dtype)
        else:
            x = self._random.integers(0, 2 if dtype is bool else 5, shape).astype(dtype)
        layout = self._random.integers(12) if x.ndim else None
        return x.copy("F") if layout == 0 else x[::-1] if layout == 1 else x

    def ragged(self, depth, row, dtype):
        return ol.LoDTensor(self.array((self._entries[depth - 1], *row), dtype), self._lod[:depth])

    def number(self):
        return round(self._random.uniform(0.5, 1.5), 2)

    def alarm(self):
        return self._alarm * (np.arange(self.rows) == self._random.integers(max(self.rows, 1)))


def own_copy(x):
    """A program writes in place, which `map` and a Trainer refuse for an argument."""
    return copy.deepcopy(x) if isinstance(x, np.ndarray | ol.LoDTensor) else x
