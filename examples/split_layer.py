"""Read handwritten digits with a network whose layers are split across all the devices.

    python examples/split_layer.py
    oarlock run --sim 4 examples/split_layer.py

The model is written for one device. With `tensor_parallel`, the compiler gives each device a part
of each large matrix, and adds the collectives that join their products.
"""

import numpy as np
from common import matrix, read_digits

import oarlock as ol

Params = dict[str, np.ndarray]

PIXELS, HIDDEN, CLASSES = 64, 256, 10
BATCH = 128


def predict(params: Params, images: np.ndarray) -> np.ndarray:
    x = ol.nn.relu(images @ params["first"])
    return ol.nn.relu(x @ params["second"]) @ params["last"]


def loss(params: Params, images: np.ndarray, labels: np.ndarray) -> np.floating:
    return ol.nn.cross_entropy(predict(params, images), labels)


def main(steps: int = 300) -> None:
    train, held_out = read_digits()
    rng = np.random.default_rng(0)
    params = {
        "first": matrix(rng, PIXELS, HIDDEN),
        "second": matrix(rng, HIDDEN, HIDDEN),
        "last": matrix(rng, HIDDEN, CLASSES),
    }
    with ol.connect() as cluster:
        adam, devices = ol.optim.Adam(0.003), len(cluster.devices)
        trainer = ol.Trainer(cluster, loss, params, adam, tensor_parallel=devices)
        trainer.fit(train.batches(BATCH, steps, rng))
        lines = trainer.explain().splitlines()
        print(*(line for line in lines if line.startswith(("split", "collective"))), sep="\n")
        scores, params = trainer.evaluate(held_out.images, fn=predict), trainer.params()

    difference = np.abs(scores - predict(params, held_out.images)).max()
    print(f"largest difference from the unsplit network {difference:.1e}")
    print(f"held-out accuracy {np.mean(scores.argmax(axis=1) == held_out.labels):.1%}")


if __name__ == "__main__":
    main()
