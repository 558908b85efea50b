"""Train a network whose middle stage is a PyTorch module, between two stages of NumPy.

    pip install torch
    python examples/torch_stage.py

The module is one `@ol.op`, and PyTorch's autograd gives that op's gradient. Its weights are among
Oarlock's parameters, so one optimizer and one checkpoint serve the whole network. DLPack lends them
to PyTorch without a copy, and the op returns tensors as they are.
"""

from typing import Any

import numpy as np
import torch
from common import matrix, read_digits

import oarlock as ol

Params = dict[str, Any]
Weights = dict[str, np.ndarray]

PIXELS, WIDTH, CLASSES = 64, 48, 10
BATCH = 128

torch.manual_seed(0)
MODULE = torch.nn.Sequential(
    torch.nn.ReLU(inplace=True),
    torch.nn.Linear(WIDTH, WIDTH),
    torch.nn.LayerNorm(WIDTH),
    torch.nn.GELU(),
)


def tensor(array: np.ndarray) -> torch.Tensor:
    """On the same memory if that is in order. PyTorch cannot take a reversed view."""
    return torch.from_dlpack(np.asarray(array, order="C"))


def tensors(weights: Weights) -> dict[str, torch.Tensor]:
    return {name: tensor(weight) for name, weight in weights.items()}


def forward(weights: dict[str, torch.Tensor], x: torch.Tensor) -> torch.Tensor:
    # An op's inputs are read-only, but PyTorch ignores that. Without the clone, a layer that works
    # in place would overwrite an array that other ops, and other devices, still read.
    return torch.func.functional_call(MODULE, weights, x.clone())


def middle_gradients(g: np.ndarray, weights: Weights, x: np.ndarray) -> tuple[Any, ...]:
    _, backward = torch.func.vjp(forward, tensors(weights), tensor(x))
    return backward(tensor(g))


@ol.op(out=lambda weights, x: x, grad=middle_gradients, rowwise=True)
def middle(weights: Weights, x: np.ndarray) -> torch.Tensor:
    return forward(tensors(weights), tensor(x))


def initial_params(rng: np.random.Generator) -> Params:
    return {
        "first": matrix(rng, PIXELS, WIDTH),
        "middle": {name: np.from_dlpack(w) for name, w in MODULE.state_dict().items()},
        "last": matrix(rng, WIDTH, CLASSES),
    }


def predict(params: Params, images: np.ndarray) -> np.ndarray:
    with ol.stage(0):
        x = images @ params["first"]
    with ol.stage(1):
        x = middle(params["middle"], x)
    with ol.stage(2):
        return x @ params["last"]


def loss(params: Params, images: np.ndarray, labels: np.ndarray) -> np.floating:
    return ol.nn.cross_entropy(predict(params, images), labels)


def main(steps: int = 300) -> None:
    train, held_out = read_digits()
    rng = np.random.default_rng(0)
    with ol.connect() as cluster:
        trainer = ol.Trainer(
            cluster, loss, initial_params(rng), ol.optim.Adam(0.01), microbatches=2
        )
        trainer.fit(train.batches(BATCH, steps, rng))
        scores = trainer.evaluate(held_out.images, fn=predict)
    print(f"held-out accuracy {np.mean(scores.argmax(axis=1) == held_out.labels):.1%}")


if __name__ == "__main__":
    main()
