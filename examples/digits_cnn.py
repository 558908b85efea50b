"""Read handwritten digits with a small convolutional network.

    python examples/digits_cnn.py
    oarlock run --sim 2 examples/digits_cnn.py

The layers that NumPy lacks come from `ol.nn`, with PyTorch's layouts.
The held-out images are scored where the weights are.
"""

import numpy as np
from common import matrix, read_digits

import oarlock as ol

Params = dict[str, np.ndarray]

SIDE, KERNEL, CLASSES = 8, 3, 10
NARROW, WIDE = 16, 32  # channels
BATCH, DROPOUT = 64, 0.2


def initial_params(rng: np.random.Generator) -> Params:
    return {
        "first": matrix(rng, KERNEL**2, NARROW).T.reshape(NARROW, 1, KERNEL, KERNEL),
        "second": matrix(rng, NARROW * KERNEL**2, WIDE).T.reshape(WIDE, NARROW, KERNEL, KERNEL),
        "last": matrix(rng, (SIDE // 4) ** 2 * WIDE, CLASSES),
    }


def layer(x: np.ndarray, filters: np.ndarray) -> np.ndarray:
    """It halves the height and the width of `(images, channels, height, width)`."""
    return ol.nn.relu(ol.nn.max_pool2d(ol.nn.conv2d(x, filters, padding="same"), 2))


def predict(params: Params, images: np.ndarray) -> np.ndarray:
    with ol.stage(0):
        x = layer(images.reshape(-1, 1, SIDE, SIDE), params["first"])
    with ol.stage(1):
        x = layer(x, params["second"])
        return ol.dropout(x.reshape(x.shape[0], -1), DROPOUT) @ params["last"]


def loss(params: Params, images: np.ndarray, labels: np.ndarray) -> np.floating:
    scores = predict(params, images)
    ol.metric("accuracy", np.mean(scores.argmax(axis=1) == labels))
    return ol.nn.cross_entropy(scores, labels)


def main(steps: int = 600) -> None:
    train, held_out = read_digits()
    rng = np.random.default_rng(0)
    optimizer = ol.optim.AdamW(lambda step: 0.02 * (1 - step / steps))
    with ol.connect() as cluster:
        trainer = ol.Trainer(cluster, loss, initial_params(rng), optimizer, microbatches=2)
        trainer.fit(train.batches(BATCH, steps, rng))
        print(f"last batch's accuracy {trainer.metrics['accuracy']:.1%}")
        surprise = trainer.evaluate(*held_out)  # with dropout off
        print(
            f"held-out accuracy {trainer.evaluation_metrics['accuracy']:.1%}, loss {surprise:.3f}"
        )
        guesses = trainer.evaluate(held_out.images, fn=predict).argmax(axis=1)

    wrong = guesses != held_out.labels
    print("misread:", *map("{}->{}".format, held_out.labels[wrong], guesses[wrong]))


if __name__ == "__main__":
    main()
