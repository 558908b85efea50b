"""A Llama in plain NumPy, and what a program sends."""

import numpy as np

import oarlock as ol


class Llama:
    def __init__(self, layers=2, heads=4, shared=2, size=8, hidden=88, words=101, dropout=0.0):
        self.layers, self.heads, self.shared, self.size = layers, heads, shared, size
        self.hidden, self.words, self.dropout, self.width = hidden, words, dropout, heads * size

    def shapes(self):
        width, narrow = self.width, self.shared * self.size
        layer = {"q": (width, width), "k": (narrow, width), "v": (narrow, width)}
        layer |= {"o": (width, width), "down": (width, self.hidden)}
        layer |= dict.fromkeys(("gate", "up"), (self.hidden, width))
        layer |= dict.fromkeys(("before", "between"), (width,))
        own = {f"{n}.{name}": x for n in range(self.layers) for name, x in layer.items()}
        return own | {"table": (self.words, width)}

    def params(self, dtype=float):
        rng = np.random.default_rng(0)
        shapes = self.shapes().items()
        return {
            k: (rng.normal(size=x) / x[-1] ** 0.5 + (len(x) == 1)).astype(dtype) for k, x in shapes
        }

    def batch(self, rows=6, length=7, seed=0):
        return np.random.default_rng(seed).integers(self.words, size=(rows, length + 1))

    def block(self, p, x, n=0):
        rows, length, _ = x.shape
        h = ol.nn.rms_norm(x, self.width, p[f"{n}.before"], 1e-5)
        q, k, v = (
            (h @ p[f"{n}.{name}"].T).reshape(rows, length, -1, self.size).swapaxes(1, 2)
            for name in "qkv"
        )
        mixed = ol.nn.attention(rotated(q), rotated(k), v, causal=True, dropout=self.dropout)
        x = x + mixed.swapaxes(1, 2).reshape(x.shape) @ p[f"{n}.o"].T
        h = ol.nn.rms_norm(x, self.width, p[f"{n}.between"], 1e-5)
        h = ol.nn.silu(h @ p[f"{n}.gate"].T) * (h @ p[f"{n}.up"].T)
        return x + ol.dropout(h, self.dropout) @ p[f"{n}.down"].T

    def scores(self, p, ids):
        x = ol.embedding(p["table"], ids)
        for n in range(self.layers):
            x = self.block(p, x, n)
        return x @ p["table"].T

    def __call__(self, p, text):
        scores = self.scores(p, text[:, :-1])
        return ol.nn.cross_entropy(scores.reshape(-1, self.words), text[:, 1:].ravel())


def rotated(x):
    a, b = np.split(x, 2, -1)
    angles = (ol.arange(x.shape[2])[:, None] * np.geomspace(1, 0.01, a.shape[-1])).astype(x.dtype)
    cos, sin = np.cos(angles), np.sin(angles)
    return np.concatenate([a * cos - b * sin, b * cos + a * sin], -1)


def sent_among_devices(sim):
    return sum(n for ends, n in sim.report().link_bytes.items() if "driver" not in ends)


def assert_trees_close(found, wanted, tolerance=1e-9):
    assert list(found) == list(wanted)
    for name, x in wanted.items():
        np.testing.assert_allclose(found[name], x, 0, tolerance, err_msg=name, strict=True)
