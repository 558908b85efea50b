"""Read handwritten digits with a network whose every layer is split across the devices.

    python examples/split_layer.py
    oarlock run --sim 4 examples/split_layer.py

Each device holds a slice of each matrix, and collectives join the partial products. They have
gradients, so the backward pass and its traffic need no code here.
"""

import numpy as np
from common import matrix, read_digits

import oarlock as ol

Shard = dict[str, np.ndarray]

PIXELS, HIDDEN, CLASSES = 64, 256, 10
BATCH = 128
SPLIT_AXES = {"first": 1, "second": 0, "last": 0}  # by columns, then by rows


def initial_shards(rng: np.random.Generator, count: int) -> list[Shard]:
    whole = {
        "first": matrix(rng, PIXELS, HIDDEN),
        "second": matrix(rng, HIDDEN, HIDDEN),
        "last": matrix(rng, HIDDEN, CLASSES),
    }
    parts = {name: np.array_split(whole[name], count, axis) for name, axis in SPLIT_AXES.items()}
    return [{name: parts[name][i] for name in parts} for i in range(count)]


def predict(shards: list[Shard], images: np.ndarray) -> np.ndarray:
    # With its columns of the first matrix and its rows of the second, a device needs no other.
    terms = []
    for i, x in enumerate(ol.broadcast(images, range(len(shards)))):
        with ol.stage(i):
            terms.append(np.maximum(x @ shards[i]["first"], 0) @ shards[i]["second"])
    # The terms add up to the second layer, of which each device gets its own columns.
    scores = []
    for i, x in enumerate(ol.reduce_scatter(terms, axis=1)):
        with ol.stage(i):
            scores.append(np.maximum(x, 0) @ shards[i]["last"])
    return ol.all_reduce(scores)[0]


def predict_unsplit(shards: list[Shard], images: np.ndarray) -> np.ndarray:
    """The same network in one piece, to check against."""
    first, second, last = (
        np.concatenate([shard[name] for shard in shards], axis) for name, axis in SPLIT_AXES.items()
    )
    return np.maximum(np.maximum(images @ first, 0) @ second, 0) @ last


def loss(shards: list[Shard], images: np.ndarray, labels: np.ndarray) -> np.floating:
    return ol.nn.cross_entropy(predict(shards, images), labels)


def main(steps: int = 300) -> None:
    train, held_out = read_digits()
    rng = np.random.default_rng(0)
    with ol.connect() as cluster:
        shards = initial_shards(rng, len(cluster.devices))
        for device, shard in zip(cluster.devices, shards, strict=True):
            print(device.name, "holds", ", ".join(f"{name} {w.shape}" for name, w in shard.items()))
        trainer = ol.Trainer(cluster, loss, shards, ol.optim.Adam(0.003))
        for batch in train.batches(BATCH, steps, rng):
            trainer.step(*batch)
        shards = trainer.params()
        scores = ol.Pipeline(cluster, predict, shards)(held_out.images)

    difference = np.abs(scores - predict_unsplit(shards, held_out.images)).max()
    print(f"largest difference from the unsplit network {difference:.1e}")
    print(f"held-out accuracy {np.mean(scores.argmax(axis=1) == held_out.labels):.1%}")


if __name__ == "__main__":
    main()
