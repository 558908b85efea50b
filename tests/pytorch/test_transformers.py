"""Unmodified architectures, over two stages with micro-batches, at sizes unlike the example's."""

import numpy as np
import pytest

from tests.pytorch.architectures import ARCHITECTURES, tiny_model
from tests.pytorch.reference import errors_of_model

# T5 takes the logarithm of a distance of 0, and discards it.
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


@pytest.mark.parametrize(
    ("kind", "where"), [*((kind, "sim") for kind in ARCHITECTURES), ("llama", "actors")]
)
def test_the_loss_and_gradients_are_pytorchs(request, kind, where):
    make, options = ARCHITECTURES[kind]
    model, rng = tiny_model(kind, make, options), np.random.default_rng(0)
    batches = [make(rng, 4, 9), make(rng, 6, 7)]
    errors = errors_of_model(request.getfixturevalue(where), model, make(rng, 2, 6), batches)
    assert (np.array(list(errors)) < [1e-5, 1e-3]).all()
