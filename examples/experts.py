"""Read handwritten digits with a mixture of experts, an expert a device.

    python examples/experts.py
    oarlock run --sim 4 examples/experts.py

A gate chooses one expert for each image. `ol.switch` sends each row to that expert's device alone,
the experts work at the same time, and their answers come back in the order of the batch.
"""

from functools import partial
from typing import Any

import numpy as np
from common import matrix, read_digits

import oarlock as ol

Params = dict[str, Any]

PIXELS, HIDDEN, CLASSES = 64, 32, 10
BATCH, BALANCE = 128, 0.5


def initial_params(rng: np.random.Generator, experts: int) -> Params:
    return {
        "gate": matrix(rng, PIXELS, experts),
        "experts": [
            {"up": matrix(rng, PIXELS, HIDDEN), "down": matrix(rng, HIDDEN, CLASSES)}
            for _ in range(experts)
        ],
    }


def expert(stage: int, weights: Params, images: np.ndarray) -> np.ndarray:
    with ol.stage(stage):
        return np.maximum(images @ weights["up"], 0) @ weights["down"]


def predict(params: Params, images: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each image, a score for every digit and the gate's trust in every expert."""
    experts = [partial(expert, i, weights) for i, weights in enumerate(params["experts"])]
    with ol.stage(0):
        trust = ol.nn.softmax(images @ params["gate"])
        scores = ol.switch(trust.argmax(axis=1), experts, images)
        # A choice has no gradient, so the gate learns through this factor.
        return scores * trust.max(axis=1, keepdims=True), trust


def loss(params: Params, images: np.ndarray, labels: np.ndarray) -> np.floating:
    scores, trust = predict(params, images)
    # Least when the experts are trusted equally. Without it, the first to learn gets every image.
    imbalance = trust.shape[1] * np.sum(trust.mean(axis=0) ** 2)
    return ol.nn.cross_entropy(scores, labels) + BALANCE * imbalance


def main(steps: int = 500) -> None:
    train, held_out = read_digits()
    rng = np.random.default_rng(0)
    with ol.connect() as cluster:
        devices = [device.name for device in cluster.devices]
        trainer = ol.Trainer(cluster, loss, initial_params(rng, len(devices)), ol.optim.Adam(0.01))
        for batch in train.batches(BATCH, steps, rng):
            trainer.step(*batch)
        scores, trust = ol.Pipeline(cluster, predict, trainer.params())(held_out.images)

    print("Held-out images by digit, and the expert that read them")
    print(" " * 6, *(f"{digit:3}" for digit in range(CLASSES)))
    for i, device in enumerate(devices):
        counts = np.bincount(held_out.labels[trust.argmax(axis=1) == i], minlength=CLASSES)
        print(f"{device:6}", *(f"{count:3}" for count in counts))
    print(f"held-out accuracy {np.mean(scores.argmax(axis=1) == held_out.labels):.1%}")


if __name__ == "__main__":
    main()
