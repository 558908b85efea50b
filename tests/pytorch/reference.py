"""What PyTorch gives, and how near we must come."""

import numpy as np
import pytest

import oarlock as ol
from oarlock.devices.base import tree

torch = pytest.importorskip("torch", reason="needs PyTorch, which the extra `torch` has")


def as_tensors(nest):
    return tree.map_leaves(lambda x: torch.tensor(x) if isinstance(x, np.ndarray) else x, nest)


def as_arrays(nest):
    return tree.map_leaves(lambda x: x.detach().numpy() if torch.is_tensor(x) else x, nest)


def gradients_of(module, loss):
    """By the names of `from_torch`. What the loss does not reach gets zeros."""
    module.zero_grad()
    loss.backward()
    named = module.named_parameters()
    return as_arrays({k: torch.zeros_like(p) if p.grad is None else p.grad for k, p in named})


def gradient_error(found, wanted):
    """The worst, against the tensor's own size or a small share of the largest."""
    floor = 1e-3 * max(np.abs(g).max(initial=0) for g in wanted.values())
    return max(
        np.abs(found[name] - g).max(initial=0) / max(np.abs(g).max(initial=0), floor)
        for name, g in wanted.items()
    )


def errors_of_model(cluster, model, example, batches, **options):
    """For each batch, the errors of the loss and of the gradients of a `transformers` model."""
    fn, params = ol.from_torch(model, **example)
    options = {"microbatches": 2, "cut": ol.AutoCut(stages=2)} | options

    def loss(p, batch):
        return fn(p, **batch)["loss"]

    with ol.Trainer(cluster, loss, params, ol.optim.SGD(0.1), **options) as trainer:
        for batch in batches:
            found, gradients = trainer.gradients(batch)
            wanted = model(**as_tensors(batch)).loss
            error = gradient_error(gradients, gradients_of(model, wanted))
            yield abs(found / wanted.item() - 1), error
