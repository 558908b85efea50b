"""Train a transformer on the words of Python's documentation, with all that a long run needs.

    python examples/train_transformer.py [--half] [--lion]
    oarlock run --sim 2 examples/train_transformer.py

It has tied embeddings, frozen positions, dropout, clipping, warm-up, weight decay for matrices
alone, accumulation, metrics and evaluation. `--half` computes in float16, which is quick on a GPU
and slow on a CPU. `--lion` takes the optimizer that is written below.
"""

import argparse
import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count
from typing import Any

import numpy as np
from common import END, matrix, read_sentences

import oarlock as ol

Params = dict[str, Any]

WORDS, WIDTH, HEADS, CONTEXT, LAYERS = 500, 64, 4, 16, 2
BATCH, MICROBATCHES, ACCUMULATED = 16, 2, 2
WARM_UP_STEPS, CLIP_NORM, LOSS_SCALE, REPORTS = 20, 1.0, 2.0**20, 5


def initial_params(rng: np.random.Generator) -> Params:
    def layer() -> Params:
        return {
            "gains": [np.ones(WIDTH, np.float32), np.ones(WIDTH, np.float32)],
            "attend": matrix(rng, WIDTH, 3 * WIDTH),
            "merge": matrix(rng, WIDTH, WIDTH) / 4,
            "up": matrix(rng, WIDTH, 4 * WIDTH),
            "down": matrix(rng, 4 * WIDTH, WIDTH) / 4,
        }

    angles = np.outer(np.arange(CONTEXT), np.geomspace(1, 0.01, WIDTH // 2))
    return {
        "embedding": matrix(rng, WORDS, WIDTH),
        "positions": np.hstack([np.sin(angles), np.cos(angles)], dtype=np.float32) / WIDTH**0.5,
        "layers": [layer() for _ in range(LAYERS)],
        "gain": np.ones(WIDTH, np.float32),
    }


def normalize(x: np.ndarray, gain: np.ndarray) -> np.ndarray:
    return ol.nn.rms_norm(x, WIDTH, gain, eps=1e-5)


def linear(x: np.ndarray, weight: np.ndarray) -> np.ndarray:
    """The parameter stays float32, and so does its gradient: only this copy is rounded."""
    return x @ weight.astype(x.dtype)


def attention(layer: Params, x: np.ndarray) -> np.ndarray:
    query, key, value = (
        part.reshape(-1, CONTEXT, HEADS, WIDTH // HEADS).swapaxes(1, 2)
        for part in np.split(linear(x, layer["attend"]), 3, axis=-1)
    )
    mixed = ol.nn.attention(query, key, value, causal=True)
    return linear(mixed.swapaxes(1, 2).reshape(x.shape), layer["merge"])


@dataclass(frozen=True)
class Loss:
    dtype: type = np.float32
    dropout: float = 0.1

    def __call__(self, params: Params, text: np.ndarray) -> np.floating:
        """How surprised the model is by each word of a row, given those before it."""
        with ol.stage(0):
            x = (params["embedding"][text[:, :-1]] + params["positions"]).astype(self.dtype)
        for stage, layer in enumerate(params["layers"]):
            with ol.stage(stage):
                x = x + ol.dropout(attention(layer, normalize(x, layer["gains"][0])), self.dropout)
                hidden = ol.nn.silu(linear(normalize(x, layer["gains"][1]), layer["up"]))
                x = x + ol.dropout(linear(hidden, layer["down"]), self.dropout)
        with ol.stage(LAYERS - 1):
            # One table at both ends: its device adds up the gradients of the two.
            scores = linear(normalize(x, params["gain"]), params["embedding"].T)
            scores, targets = scores.reshape(-1, WORDS).astype(np.float32), text[:, 1:].ravel()
            ol.metric("accuracy", np.mean(scores.argmax(axis=1) == targets))
            return ol.nn.cross_entropy(scores, targets)


class Lion(ol.optim.Optimizer):
    """Moves every weight by the same amount (Chen et al., 2023). It runs where the weights live."""

    state_names = ("momentum",)

    def update(
        self, param: np.ndarray, grad: np.ndarray, state: Params, step: int, lr: float, decay: float
    ) -> np.ndarray:
        direction = np.sign(0.9 * state["momentum"] + 0.1 * grad)
        state["momentum"] = 0.99 * state["momentum"] + 0.01 * grad
        return param - lr * (direction + decay * param)


def make_trainer(cluster: ol.Cluster, loss: Loss, params: Params, lion: bool = False) -> ol.Trainer:
    kind, rate = (Lion, 1e-3) if lion else (ol.optim.AdamW, 3e-3)
    optimizer = kind(
        lambda step: rate * min((step + 1) / WARM_UP_STEPS, 1),
        weight_decay=0.1,
        decay=lambda path, leaf: leaf.ndim == 2 and path != "embedding",
    )
    return ol.Trainer(
        cluster,
        loss,
        params,
        optimizer,
        microbatches=MICROBATCHES,
        clip_norm=CLIP_NORM,
        frozen=["positions"],
        # Small gradients vanish in float16. A scale that overflows is halved, and its step skipped.
        loss_scale=LOSS_SCALE if loss.dtype is np.float16 else None,
    )


def step(trainer: ol.Trainer, batches: Iterator[np.ndarray]) -> float:
    """One update from several batches, as if they had been one."""
    losses = [trainer.accumulate(next(batches)) for _ in range(ACCUMULATED)]
    trainer.update(1 / ACCUMULATED)
    return sum(losses) / ACCUMULATED


def read_text() -> tuple[Iterator[np.ndarray], np.ndarray]:
    """Endless batches to train on, and one that is held out. A row is a stretch of word ids."""
    words = np.concatenate([[*sentence, END] for sentence in read_sentences(WORDS)[0]])
    held_out, rest = np.split(words, [8 * BATCH * (CONTEXT + 1)])
    stretches = np.lib.stride_tricks.sliding_window_view(rest, CONTEXT + 1)
    rng = np.random.default_rng(0)
    return (rng.choice(stretches, BATCH) for _ in count()), held_out.reshape(-1, CONTEXT + 1)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Train a transformer on two devices.")
    parser.add_argument("--steps", type=int, default=300, help="default: 300")
    parser.add_argument("--half", action="store_true", help="compute in float16")
    parser.add_argument("--lion", action="store_true", help="use Lion in place of AdamW")
    args = parser.parse_args(argv)

    batches, held_out = read_text()
    loss = Loss(np.float16 if args.half else np.float32)
    with ol.connect() as cluster:
        trainer = make_trainer(cluster, loss, initial_params(np.random.default_rng(0)), args.lion)
        for done in range(1, args.steps + 1):
            value = step(trainer, batches)
            if (args.steps - done) % math.ceil(args.steps / REPORTS) == 0:
                unseen = trainer.evaluate(held_out)  # which turns dropout off
                print(
                    f"step {done:4}  loss {value:.3f}, accuracy {trainer.metrics['accuracy']:.1%}"
                    f"  held out {unseen:.3f}, {trainer.evaluation_metrics['accuracy']:.1%}",
                    flush=True,
                )
        if args.half:
            print(f"skipped {trainer.skipped} steps; the loss scale is {trainer.loss_scale:.0f}")


if __name__ == "__main__":
    main()
