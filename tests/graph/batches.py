"""A batch with an array of each kind, and layers, for the tests of a batch that is split."""

import math

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

import oarlock as ol

RNG = np.random.default_rng(0)
W = RNG.normal(size=(3, 3))
TABLE = RNG.normal(size=(16, 3))
# Rows and micro-batches: pieces as long as the features are wide, uneven ones, and single rows.
SPLITS = [(6, 2), (7, 3), (3, 5)]


def batch(n):
    rng = np.random.default_rng(n)
    return {
        "x": rng.normal(size=(n, 3)),
        "v": rng.normal(size=n),
        "s": rng.normal(size=(n, 4, 3)),  # sequences
        "y": rng.integers(0, 3, n),  # classes
        "t": rng.integers(0, 3, (n, 4)),  # tokens
        "m": np.arange(n) % 3 != 1,
    }


def softmax(z):
    e = np.exp(z - z.max(-1, keepdims=True))
    return e / e.sum(-1, keepdims=True)


def layer_norm(s):
    return (s - s.mean(-1, keepdims=True)) / np.sqrt(s.var(-1, keepdims=True) + 1e-5)


def attention(s):
    n, length, _ = s.shape
    q, k, v = (
        part.reshape(n, length, 3, -1).transpose(0, 2, 1, 3)
        for part in np.split(s @ np.tile(W, (1, 6)), 3, axis=-1)
    )
    scores = q @ k.swapaxes(-1, -2) / math.sqrt(q.shape[-1])
    scores = np.where(np.tri(length, dtype=bool), scores, -1e9)
    return (softmax(scores) @ v).transpose(0, 2, 1, 3).reshape(n, length, -1)


def rnn(s):
    h, states = np.zeros((len(s), 3)), []
    for step in range(s.shape[1]):
        h = np.tanh(h @ W + s[:, step])
        states.append(h)
    return np.stack(states, 1)


def heads_folded_into_rows(s):
    n, length, heads = s.shape
    q = s.transpose(0, 2, 1).reshape(n * heads, length, 1)
    return (softmax(q @ q.mT) @ q).reshape(n, heads, length)


def time_major_rnn(s):
    h, states = ol.zeros((s.shape[0], 3)), []
    for step in s.transpose(1, 0, 2):
        h = np.tanh(h @ W + step)
        states.append(h)
    return np.stack(states)


def one_hot_by_assignment(y):
    hot = ol.zeros((y.shape[0], 3))
    hot[np.arange(len(y)), y] = 1
    return hot


def softmax_gradient(x, y):
    p = softmax(x)
    p[ol.arange(y.shape[0]), y] -= 1
    return p / y.shape[0]


def convolution(s, w):
    windows = sliding_window_view(np.pad(s, ((0, 0), (1, 1), (1, 1)), "reflect"), (3, 3), (1, 2))
    return np.einsum("nhwij,ij->nhw", windows[:, ::2], w)
