"""A GPT as a NumPy user writes it, for any namespace like NumPy's."""

import math
from typing import Any, NamedTuple

import numpy as np

LAYERS, HEADS, VOCABULARY = 4, 4, 1024
LR, WEIGHT_DECAY = 1e-4, 0.01


class Case(NamedTuple):
    width: int
    sequences: int
    tokens: int


def problem(case: Case) -> tuple[dict[str, Any], tuple[np.ndarray, np.ndarray]]:
    """The same start and the same batch for every contender."""
    rng, width = np.random.default_rng(0), case.width

    def matrix(*shape: int) -> np.ndarray:
        return 0.02 * rng.standard_normal(shape, np.float32)

    def linear(inputs: int, outputs: int) -> dict[str, np.ndarray]:
        return {"w": matrix(inputs, outputs), "b": np.zeros(outputs, np.float32)}

    def norm() -> dict[str, np.ndarray]:
        return {"w": np.ones(width, np.float32), "b": np.zeros(width, np.float32)}

    def layer() -> dict[str, Any]:
        attention = {"n1": norm(), "qkv": linear(width, 3 * width), "out": linear(width, width)}
        mlp = {"n2": norm(), "up": linear(width, 4 * width), "down": linear(4 * width, width)}
        return attention | mlp

    tables = {"wte": matrix(VOCABULARY, width), "wpe": matrix(case.tokens, width)}
    params = tables | {"layers": [layer() for _ in range(LAYERS)], "n": norm()}
    tokens = rng.integers(VOCABULARY, size=(case.sequences, case.tokens + 1))
    return params, (tokens[:, :-1].copy(), tokens[:, 1:].copy())


def loss(p: dict[str, Any], ids: Any, targets: Any, xp: Any = np) -> Any:
    def linear(q: dict[str, Any], x: Any) -> Any:
        return x @ q["w"] + q["b"]

    def norm(q: dict[str, Any], x: Any) -> Any:
        x = x - x.mean(-1, keepdims=True)
        return x / xp.sqrt((x * x).mean(-1, keepdims=True) + 1e-5) * q["w"] + q["b"]

    rows, length = ids.shape
    x, visible = p["wte"][ids] + p["wpe"][:length], np.tri(length, dtype=bool)
    for q in p["layers"]:
        parts = xp.split(linear(q["qkv"], norm(q["n1"], x)), 3, -1)
        query, key, value = (t.reshape(rows, length, HEADS, -1).swapaxes(1, 2) for t in parts)
        scores = query @ key.swapaxes(-1, -2) / math.sqrt(query.shape[-1])
        scores = xp.where(visible, scores, -np.inf)
        shares = xp.exp(scores - scores.max(-1, keepdims=True))
        mixed = shares / shares.sum(-1, keepdims=True) @ value
        x = x + linear(q["out"], mixed.swapaxes(1, 2).reshape(x.shape))
        h = linear(q["up"], norm(q["n2"], x))
        h = 0.5 * h * (1 + xp.tanh(0.7978845608 * (h + 0.044715 * h * h * h)))
        x = x + linear(q["down"], h)
    logits = norm(p["n"], x) @ p["wte"].T
    logits = logits - logits.max(-1, keepdims=True)
    chosen = xp.take_along_axis(logits, targets[..., None], -1)[..., 0]
    return (xp.log(xp.exp(logits).sum(-1)) - chosen).mean()
