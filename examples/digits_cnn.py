"""Read handwritten digits with a small convolutional network.

    python examples/digits_cnn.py
    oarlock run --sim 2 examples/digits_cnn.py

A convolution is NumPy's sliding windows and a product, and pooling is a reshape and a maximum.
Their gradients come from the trace. The held-out images are scored where the weights are.
"""

import numpy as np
from common import cross_entropy, matrix, read_digits
from numpy.lib.stride_tricks import sliding_window_view

import oarlock as ol

Params = dict[str, np.ndarray]

SIDE, KERNEL, CLASSES = 8, 3, 10
NARROW, WIDE = 16, 32  # channels
BATCH, DROPOUT = 64, 0.2


def initial_params(rng: np.random.Generator) -> Params:
    return {
        "first": matrix(rng, KERNEL**2, NARROW).reshape(1, KERNEL, KERNEL, NARROW),
        "second": matrix(rng, NARROW * KERNEL**2, WIDE).reshape(NARROW, KERNEL, KERNEL, WIDE),
        "last": matrix(rng, (SIDE // 4) ** 2 * WIDE, CLASSES),
    }


def convolve(x: np.ndarray, kernels: np.ndarray) -> np.ndarray:
    """`x` is (images, height, width, channels), and keeps its height and width."""
    border = (KERNEL // 2, KERNEL // 2)
    padded = np.pad(x, [(0, 0), border, border, (0, 0)])
    windows = sliding_window_view(padded, (KERNEL, KERNEL), axis=(1, 2))
    return np.tensordot(windows, kernels, axes=3)


def pool(x: np.ndarray) -> np.ndarray:
    """The largest of every 2 x 2 pixels."""
    images, height, width, channels = x.shape
    return x.reshape(images, height // 2, 2, width // 2, 2, channels).max(axis=(2, 4))


def predict(params: Params, images: np.ndarray) -> np.ndarray:
    with ol.stage(0):
        x = np.maximum(pool(convolve(images.reshape(-1, SIDE, SIDE, 1), params["first"])), 0)
    with ol.stage(1):
        x = np.maximum(pool(convolve(x, params["second"])), 0)
        return ol.dropout(x.reshape(x.shape[0], -1), DROPOUT) @ params["last"]


def loss(params: Params, images: np.ndarray, labels: np.ndarray) -> np.floating:
    scores = predict(params, images)
    ol.metric("accuracy", np.mean(scores.argmax(axis=1) == labels))
    return cross_entropy(scores, labels).mean()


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
