"""The models that the simulator is measured on, each spread evenly over `stages`."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

import oarlock as ol

Make = Callable[..., Any]  # a parameter of the given shape


def random(*shape: int) -> np.ndarray:
    return np.random.default_rng(shape).standard_normal(shape, np.float32) / shape[0] ** 0.5


def network(stages: int) -> Callable[..., Any]:
    def loss(weights: list[Any], x: np.ndarray, y: np.ndarray) -> np.floating:
        for number, weight in enumerate(weights):
            with ol.stage(number * stages // len(weights)):
                x = np.tanh(x @ weight)
        return np.mean((x - y) ** 2)

    return loss


def transformer_params(make: Make, layers: int, width: int, words: int) -> dict[str, Any]:
    square = dict.fromkeys(("query", "key", "value", "merge"), (width, width))
    shapes = square | {"up": (width, 4 * width), "down": (4 * width, width)}
    return {
        "embedding": make(words, width),
        "layers": [{name: make(*shape) for name, shape in shapes.items()} for _ in range(layers)],
        "readout": make(width, words),
    }


def transformer(stages: int, heads: int) -> Callable[..., Any]:
    def loss(params: dict[str, Any], tokens: np.ndarray, targets: np.ndarray) -> np.floating:
        with ol.stage(0):
            x = params["embedding"][tokens]
        for number, layer in enumerate(params["layers"]):
            with ol.stage(number * stages // len(params["layers"])):
                x = x + _attention(layer, _normalized(x), heads)
                x = x + np.maximum(_normalized(x) @ layer["up"], 0) @ layer["down"]
        chances = _softmax(_normalized(x) @ params["readout"])
        return -np.mean(np.log(np.take_along_axis(chances, targets[..., None], -1)))

    return loss


def _normalized(x: np.ndarray) -> np.ndarray:
    return x / np.sqrt(np.mean(x * x, -1, keepdims=True) + 1e-5)


def _softmax(x: np.ndarray) -> np.ndarray:
    weights = np.exp(x - ol.stop_gradient(x.max(-1, keepdims=True)))
    return weights / weights.sum(-1, keepdims=True)


def _attention(layer: dict[str, Any], x: np.ndarray, heads: int) -> np.ndarray:
    rows, length, width = x.shape
    query, key, value = (
        (x @ layer[name]).reshape(rows, length, heads, -1).swapaxes(1, 2)
        for name in ("query", "key", "value")
    )
    is_past = ol.arange(length)[:, None] >= ol.arange(length)
    scores = np.where(is_past, query @ key.mT / math.sqrt(width // heads), -np.inf)
    return (_softmax(scores) @ value).swapaxes(1, 2).reshape(x.shape) @ layer["merge"]
