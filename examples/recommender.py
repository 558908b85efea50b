"""Predict ratings from a table of ten million users, which the driver never holds.

    oarlock run --cpu 4 examples/recommender.py

The table is in four parts, a stage each. They are `ol.Lazy`, so each device builds its own, and
writes and reads its own files in a checkpoint. Only ids and the rows that they name travel, and
only those rows are updated. The ratings are made up, from hidden tastes.
"""

import resource
import tempfile
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

import oarlock as ol

Params = dict[str, Any]

USERS, ITEMS, WIDTH, PARTS = 10_000_000, 200, 16, 4
ACTIVE, TASTES = 2000, 3  # as in life, most users never rate anything
BATCH = 2048


def random_rows(seed: int, shape: tuple[int, int], dtype: np.dtype) -> np.ndarray:
    rows = np.random.default_rng(seed).standard_normal(shape, dtype)
    rows *= 0.1
    return rows


def initial_params(users: int) -> Params:
    def table(seed: int, rows: int) -> ol.Lazy:
        return ol.Lazy((rows, WIDTH), np.float32, partial(random_rows, seed))

    # User u is row u // PARTS of part u % PARTS, so that neighbouring ids share the load.
    parts = [table(i, len(range(i, users, PARTS))) for i in range(PARTS)]
    return {"users": parts, "items": table(PARTS, ITEMS)}


def look_up(stage: int, part: np.ndarray, rows: np.ndarray) -> np.ndarray:
    with ol.stage(stage):
        return ol.embedding(part, rows)


def predict(params: Params, users: np.ndarray, items: np.ndarray) -> np.ndarray:
    parts = [partial(look_up, i, part) for i, part in enumerate(params["users"])]
    with ol.stage(0):
        vectors = ol.switch(users % PARTS, parts, users // PARTS)
        return np.sum(vectors * ol.embedding(params["items"], items), axis=1)


def loss(params: Params, users: np.ndarray, items: np.ndarray, ratings: np.ndarray) -> np.floating:
    return np.mean((predict(params, users, items) - ratings) ** 2)


def batches(users: int, rng: np.random.Generator) -> Iterator[tuple[np.ndarray, ...]]:
    """Users, items, and how well each item's traits suit its user's tastes."""
    ids = rng.choice(users, ACTIVE, replace=False)
    tastes = rng.standard_normal((ACTIVE, TASTES), np.float32)
    traits = rng.standard_normal((ITEMS, TASTES), np.float32) / TASTES**0.5
    while True:
        who, what = rng.integers(ACTIVE, size=BATCH), rng.integers(ITEMS, size=BATCH)
        yield ids[who], what, np.sum(tastes[who] * traits[what], axis=1)


def main(users: int = USERS, steps: int = 200) -> None:
    params, stream = initial_params(users), batches(users, np.random.default_rng(0))
    sample = next(stream)
    optimizer = ol.optim.Adam(0.03, lazy=True)
    # On several hosts, the folder would have to be one that they all see.
    with ol.connect() as cluster, tempfile.TemporaryDirectory() as folder:
        with ol.Trainer(cluster, loss, params, optimizer) as trainer:
            print(f"squared error at first {trainer.evaluate(*sample):.4f}")
            trainer.fit(stream, steps=steps)
            print(f"squared error when saved {trainer.evaluate(*sample):.4f}")
            trainer.save(folder)
        with ol.Trainer(cluster, loss, params, optimizer) as trainer:
            trainer.load(folder)
            print(f"squared error when loaded {trainer.evaluate(*sample):.4f}")

    table = sum(part.size * part.dtype.itemsize for part in params["users"])
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    print(f"The table has {table / 1e6:,.0f} MB, and Adam's state twice as many")
    print(f"This process never held more than {peak / 1e6:,.0f} MB")


if __name__ == "__main__":
    main()
