"""A job that can be stopped and started again: it goes on from its last checkpoint.

oarlock run --cpu 2 train.py CHECKPOINTS       # on this machine
oarlock submit --cpu 4 train.py CHECKPOINTS    # on a cluster, whose nodes share that folder
"""

import argparse
from itertools import pairwise

import numpy as np

import oarlock as ol

WIDTHS = [8, 64, 64, 64, 1]
ROWS = 256


def loss(params: list[np.ndarray], x: np.ndarray, y: np.ndarray) -> np.ndarray:
    for stage, weights in enumerate(params[:-1]):
        with ol.stage(stage):
            x = np.tanh(x @ weights)
    with ol.stage(len(params) - 1):
        return np.mean((x @ params[-1] - y) ** 2)


def initial_params() -> list[np.ndarray]:
    rng = np.random.default_rng(0)
    return [rng.normal(size=shape) / shape[0] ** 0.5 for shape in pairwise(WIDTHS)]


def batches(step: int) -> tuple[np.ndarray, np.ndarray]:
    """A function of the step alone, so that a resumed run sees the rows that it would have seen."""
    x = np.random.default_rng([1, step]).normal(size=(ROWS, WIDTHS[0]))
    return x, np.sin(x[:, :1]) + x[:, 1:2] / 2


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("checkpoints", help="a folder that all nodes share, or an fsspec URL")
    parser.add_argument("--steps", type=int, default=2000)
    options = parser.parse_args(arguments)

    with ol.connect() as cluster:
        trainer = ol.Trainer(cluster, loss, initial_params(), ol.optim.Adam(1e-3), microbatches=4)
        trainer.fit(batches, steps=options.steps, checkpoint=options.checkpoints, every=200)
        unseen = loss(trainer.params(), *batches(options.steps))
        print(f"after {trainer.steps} steps, the loss on new rows is {unseen:.6f}")


if __name__ == "__main__":
    main()
