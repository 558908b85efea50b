"""Train a small transformer to predict the next byte of a text, as a pipeline over two devices.

    python examples/byte_transformer.py [--text FILE] [--seconds 45]
    oarlock run --sim 2 examples/byte_transformer.py --steps 100

The model is ordinary NumPy with two `ol.stage` marks, and has no backward pass of its own. A
Trainer fits it, and then a Pipeline runs the same function to write a sample.
"""

import argparse
import math
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from pydoc_data.topics import topics
from statistics import fmean
from typing import Any

import numpy as np
from rich.progress import BarColumn, Progress, TaskProgressColumn, TimeElapsedColumn

import oarlock as ol

Params = dict[str, Any]

BYTES, WIDTH, HEADS, CONTEXT = 256, 96, 4, 32
BATCH, MICROBATCHES = 16, 4
PEAK_RATE, WARM_UP_STEPS = 4e-3, 30
REPORTS = 10


def initial_params(rng: np.random.Generator, width: int = WIDTH) -> Params:
    def matrix(rows: int, columns: int, scale: float) -> np.ndarray:
        return scale * rng.standard_normal((rows, columns), np.float32)

    def layer() -> Params:
        scale = width**-0.5
        return {
            "query": matrix(width, width, scale),
            "key": matrix(width, width, scale),
            "value": matrix(width, width, scale),
            "merge": matrix(width, width, scale / 4),
            "up": matrix(width, 4 * width, scale),
            "down": matrix(4 * width, width, scale / 8),
        }

    return {
        "embedding": matrix(BYTES, width, 0.5),
        "layers": [layer(), layer()],
        "readout": matrix(width, BYTES, 0.02),
    }


def normalize(x: np.ndarray) -> np.ndarray:
    return x / np.sqrt(np.mean(x * x, axis=-1, keepdims=True) + 1e-5)


def below_max(x: np.ndarray) -> np.ndarray:
    """Keeps `exp` from overflowing. A softmax ignores the shift, so it needs no gradient."""
    return x - ol.stop_gradient(x.max(axis=-1, keepdims=True))


def position_bias(length: int) -> np.ndarray:
    """Hides the future, and fades the past at a different rate for each head (ALiBi)."""
    distance = np.arange(length)[:, None] - np.arange(length)
    slopes = np.geomspace(2, 1 / 8, HEADS)[:, None, None]
    return np.where(distance >= 0, -slopes * distance, -np.inf).astype(np.float32)


def attention(layer: Params, x: np.ndarray) -> np.ndarray:
    rows, length, width = x.shape
    query, key, value = (
        (x @ layer[name]).reshape(rows, length, HEADS, -1).swapaxes(1, 2)
        for name in ("query", "key", "value")
    )
    scores = query @ key.mT / math.sqrt(width // HEADS) + position_bias(length)
    weights = np.exp(below_max(scores))
    mixed = weights @ value / weights.sum(axis=-1, keepdims=True)
    return mixed.swapaxes(1, 2).reshape(x.shape) @ layer["merge"]


def block(layer: Params, x: np.ndarray) -> np.ndarray:
    x = x + attention(layer, normalize(x))
    return x + np.maximum(normalize(x) @ layer["up"], 0) @ layer["down"]


def predict(params: Params, tokens: np.ndarray) -> np.ndarray:
    """At each position, a score for every byte that might come next."""
    with ol.stage(0):
        x = block(params["layers"][0], params["embedding"][tokens])
    with ol.stage(1):
        return normalize(block(params["layers"][1], x)) @ params["readout"]


def cross_entropy(params: Params, tokens: np.ndarray, targets: np.ndarray) -> np.floating:
    scores = below_max(predict(params, tokens))
    of_target = np.take_along_axis(scores, targets[..., None], axis=-1)
    return np.mean(np.log(np.exp(scores).sum(axis=-1, keepdims=True)) - of_target)


def read_text(path: Path | None) -> bytes:
    """The file as UTF-8 with plain line ends; without one, Python's own documentation."""
    if path is None:
        return "\n".join(topics.values()).encode()
    try:
        data = path.read_text("utf-8-sig").encode()
    except OSError as error:
        sys.exit(f"cannot read {path}: {error.strerror}")
    except UnicodeError as error:
        sys.exit(f"{path} is in another encoding, so save it as UTF-8: {error}")
    if not data:
        sys.exit(f"{path} is empty")
    if len(data) <= CONTEXT:
        sys.exit(f"{path} is too short: training needs {CONTEXT + 1} bytes, and it has {len(data)}")
    return data


def batches(text: bytes, rng: np.random.Generator) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Random stretches of the text, and the same stretches one byte later."""
    windows = np.lib.stride_tricks.sliding_window_view(np.frombuffer(text, np.uint8), CONTEXT + 1)
    while True:
        chosen = windows[rng.integers(len(windows), size=BATCH)]
        yield chosen[:, :-1], chosen[:, 1:]


@dataclass
class Budget:
    """How long to train: for `steps` if that is given, else for `seconds`."""

    seconds: float
    steps: int | None
    spent: float = 0.0  # from 0 to 1

    def note(self, steps: int, seconds: float) -> None:
        self.spent = min(steps / self.steps if self.steps else seconds / self.seconds, 1.0)

    def learning_rate(self, step: int) -> float:
        """Reaches zero as the budget runs out, so a slow machine too ends on a settled model."""
        return PEAK_RATE * min((step + 1) / WARM_UP_STEPS, 1 - self.spent)


def train(cluster: ol.Cluster, text: bytes, budget: Budget, rng: np.random.Generator) -> Params:
    optimizer = ol.optim.AdamW(budget.learning_rate, betas=(0.9, 0.98))
    params = initial_params(rng)
    trainer = ol.Trainer(cluster, cross_entropy, params, optimizer, microbatches=MICROBATCHES)
    columns = BarColumn(), TaskProgressColumn(), TimeElapsedColumn(), "{task.description}"
    stream, losses, reports, start = batches(text, rng), [], 0, time.perf_counter()
    with Progress(*columns, transient=True) as progress:
        bar = progress.add_task("", total=1)
        while budget.spent < 1:
            losses.append(trainer.step(*next(stream)))
            seconds = time.perf_counter() - start
            budget.note(trainer.steps, seconds)
            speed = trainer.steps * BATCH * CONTEXT / seconds
            status = f"loss {fmean(losses):.3f}  {speed:7,.0f} tokens/s"
            progress.update(bar, completed=budget.spent, description=status)
            # These lines stay when the bar has gone, and are all that a log file gets.
            if budget.spent * REPORTS >= reports:
                print(f"step {trainer.steps:5}  {status}", flush=True)
                losses, reports = [], int(budget.spent * REPORTS) + 1
    return trainer.params()


def sample(pipe: ol.Pipeline, prompt: bytes, rng: np.random.Generator, count: int = 400) -> bytes:
    tokens = list(prompt)
    for _ in range(count):
        scores = pipe(np.array([tokens[-CONTEXT:]]))[0, -1]
        # The best score after Gumbel noise is a draw from the softmax; less noise, a safer draw.
        tokens.append(int(np.argmax(scores + 0.6 * rng.gumbel(size=BYTES))))
    return bytes(tokens[len(prompt) :])


def printable(data: bytes) -> str:
    """A model can write any byte, even those that a terminal takes for commands."""
    return "".join(c if c.isprintable() or c == "\n" else " " for c in data.decode(errors="ignore"))


def parse_arguments(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        usage=argparse.SUPPRESS, description="Train a byte-level transformer on two devices."
    )
    parser.add_argument("--text", type=Path, metavar="FILE", help="default: Python's documentation")
    length = parser.add_mutually_exclusive_group()
    length.add_argument("--seconds", type=float, default=45, help="time to train for (default: 45)")
    length.add_argument("--steps", type=int, help="train for so many steps, which is repeatable")
    parser.add_argument("--gpu", action="store_true", help="run both stages on one GPU")
    args = parser.parse_args(argv)
    if not args.seconds > 0 or (args.steps is not None and args.steps < 1):
        parser.error("--seconds and --steps must be above 0")
    return args


def main(argv: list[str] | None = None) -> None:
    args = parse_arguments(argv)
    text, rng = read_text(args.text), np.random.default_rng(0)
    with ol.Cluster(gpu=2, gpu_share=0.5) if args.gpu else ol.connect() as cluster:
        devices = " and ".join(device.name for device in cluster.devices[:2])
        source = args.text or "Python's documentation"
        print(f"Training on {len(text):,} bytes of {source}, on {devices}", flush=True)
        params = train(cluster, text, Budget(args.seconds, args.steps), rng)
        written = sample(ol.Pipeline(cluster, predict, params), text[:CONTEXT], rng)
    print(f"A sample of what it has learnt to write:\n\n{printable(written)}")


if __name__ == "__main__":
    main()
