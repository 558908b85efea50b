"""What a program must give: its plain call, that call's slopes, and the textbook's updates."""

import copy
import types
import warnings

import numpy as np

import oarlock as ol
from oarlock.calls.runner import draw_key
from oarlock.handles.ops.draw import draw
from oarlock.program.batches import as_plain, map_values
from tests.random_programs.prelude import numbered


class Undefined(Exception):
    """The plain call has no answer for this batch, as for the maximum of no rows."""


class Reference:
    """Runs a program in this process. It stands in for `ol`, to give the plain call a state.

    `split` gives the sizes of the pieces of so many rows, which only marked code gets to see. With
    `widened` it computes in float64 throughout.
    """

    def __init__(self, program, split, widened=False):
        self._program, self._split = program, split
        self.state = {}  # the carried values and tallies from the calls that were kept
        self.step = 0  # of the draws
        self.metrics = {}
        self.random = types.SimpleNamespace(uniform=self._uniform)
        self._held, self._replayed = [], None
        own = dict.fromkeys(["f16", "f32"], np.float64) if widened else {}
        own |= {"by_pieces": self._by_pieces, "reduced": self._reduced}
        self._fn = program.load(ol=self, Tally=self._tally, RowTally=self._row_tally, **own)["fn"]

    def __getattr__(self, name):
        return getattr(ol, name)

    def __call__(self, params, batch, replays=False):
        """With `replays`, what gets no gradient is as it was in the last call without."""
        self._replayed = iter(self._held) if replays else None
        self._held = self._held if replays else []
        self._next, self._kept = dict(self.state), dict(self.state)
        self._offset = self._draws = 0
        self._sizes = [size for size in self._split(len(batch[0])) if size] or [0]
        try:
            with warnings.catch_warnings(action="error", category=RuntimeWarning):
                result = self._fn(*copy.deepcopy((params, *as_plain(batch))))
                self._to_keep = self._to_keep if replays else self._kept
                return float(result) if self._program.reduction else result
        except (ArithmeticError, ValueError, IndexError, RuntimeWarning) as error:
            raise Undefined from error

    def keep(self):
        self.state, self.step = self._to_keep, self.step + 1

    def _each_piece(self, marked, args):
        if any(len(x) != sum(self._sizes) for x in args):
            raise Undefined  # a size that was the batch's only by chance
        draws, results = self._draws, []
        for size in self._sizes:
            self._last, self._draws = dict(self._next), draws
            results.append(marked(*(rows_of(x, self._offset, self._offset + size) for x in args)))
            self._offset += size
        self._offset = 0
        return results

    def _by_pieces(self, marked, *args):
        return np.concatenate(self._each_piece(marked, args))

    def _reduced(self, marked, *args):
        losses = self._each_piece(marked, args)
        is_mean = self._program.reduction == "mean"
        return np.average(losses, weights=self._sizes) if is_mean else np.sum(losses)

    def switch(self, index, fns, *xs):
        """A branch that no row takes must still suit the shapes, since it is traced."""
        for fn in fns if self._replayed is None else ():
            held, self._held = self._held, []
            fn(*copy.deepcopy([x.data if isinstance(index, ol.LoDTensor) else x for x in xs]))
            self._held = held
        return ol.switch(index, fns, *xs)

    def cond(self, mask, true_fn, false_fn, *xs):
        return self.switch(mask == 0, [true_fn, false_fn], *xs)

    def stop_gradient(self, x):
        if self._replayed is not None:
            return copy.deepcopy(next(self._replayed))
        self._held.append(copy.deepcopy(x))
        return copy.deepcopy(x)

    def carry(self, name, init):
        return copy.deepcopy(self._last.get(name, init))

    def copy_cross_scope(self, name, value, to_main_scope=False):
        self._next[name] = copy.deepcopy(value)
        if to_main_scope:
            self._kept[name] = self._next[name]

    def _counted(self, key, count):
        self._next[key] = self._kept[key] = self._next.get(key, 0) + count
        return self._next[key]

    def _tally(self):
        key = object()
        return lambda x: x + self._counted(key, 1) % 3

    def _row_tally(self):
        key = object()
        return lambda x: numbered(x, self._counted(key, len(x)))

    def metric(self, name, value):
        self.metrics[name] = float(value)

    def row_offset(self):
        return self._offset

    def _uniform(self, shape, dtype):
        places = [self._offset + np.arange(shape[0]), *map(np.arange, shape[1:])]
        number, self._draws = self._draws, self._draws + 1
        return draw(np, draw_key(0, self.step), places, number=number, dtype=np.dtype(dtype))

    def dropout(self, x, rate):
        return x * (self._uniform(x.shape, np.float32) >= rate) * (1 / (1 - rate))


def rows_of(x, start, stop):
    if not isinstance(x, ol.LoDTensor):
        return x[start:stop] if isinstance(x, np.ndarray) else x
    lod = []
    for level in x.lod:
        lod.append([offset - level[start] for offset in level[start : stop + 1]])
        start, stop = level[start], level[stop]
    return ol.LoDTensor(x.data[start:stop], lod)


def map_floats(function, value):
    def mapped(x):
        return function(x) if isinstance(x, np.ndarray) and x.dtype.kind == "f" else x

    return map_values(mapped, value)


def slope(reference, params, batch, name, direction, step):
    """By central differences, around the reference's last call."""
    rises = [
        reference(params | {name: params[name] + sign * step * direction}, batch, replays=True)
        for sign in (1, -1)
    ]
    return (rises[0] - rises[1]) / (2 * step)


class Optimizer:
    """PyTorch's SGD, Adam and AdamW, as its manual gives them."""

    def __init__(self, rule, clip_norm):
        self._rule, self._clip_norm = rule, clip_norm
        self._means, self._squares, self._steps = {}, {}, 0

    def updated(self, params, gradients):
        self._steps += 1
        norm = np.sqrt(sum(np.sum(np.square(g, dtype=float)) for g in gradients.values()))
        scale = min(1, self._clip_norm / (norm + 1e-6)) if self._clip_norm else 1
        return {
            name: np.asarray(self._moved(name, w, gradients[name] * scale), w.dtype)
            for name, w in params.items()
        }

    def _moved(self, name, w, g):
        rule, mean = self._rule, self._means.get(name, 0)
        if isinstance(rule, ol.optim.AdamW):
            w = w * (1 - rule.lr * rule.weight_decay)
        else:
            g = g + rule.weight_decay * w
        if isinstance(rule, ol.optim.SGD):
            self._means[name] = rule.momentum * mean + g
            return w - rule.lr * self._means[name]
        first, second = rule.betas
        mean = self._means[name] = first * mean + (1 - first) * g
        square = self._squares[name] = second * self._squares.get(name, 0) + (1 - second) * g * g
        mean, square = mean / (1 - first**self._steps), square / (1 - second**self._steps)
        return w - rule.lr * mean / (np.sqrt(square) + rule.eps)
