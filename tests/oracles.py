"""Simpler things to compare with: the plain call, and its finite differences."""

import numpy as np
import pytest

import oarlock as ol
from oarlock.devices.base import tree
from tests.graph.tables import assert_same, differences, run, trainer_of

# (microbatches, replicas). The last leaves some pieces of a small batch empty.
SPLITS = ((1, 1), (3, 1), (2, 2), (5, 2))


def dense(gradient):
    return gradient.to_dense() if isinstance(gradient, ol.SelectedRows) else gradient


def ragged(rng, lengths, *row):
    """A LoDTensor of normal rows. `lengths` is a list, nested as deep as the lod."""
    lod = []
    while any(isinstance(entry, list) for entry in lengths):
        lod.append(np.cumsum([0, *map(len, lengths)]).tolist())
        lengths = [inner for entry in lengths for inner in entry]
    lod.append(np.cumsum([0, *lengths]).tolist())
    return ol.LoDTensor(rng.normal(size=(lod[-1][-1], *row)), lod)


def assert_same_tree(got, want):
    """The same structure, lods, shapes and dtypes, and the same values up to rounding."""
    (ours, structure), (theirs, wanted) = (tree.flatten(x, ol.LoDTensor) for x in (got, want))
    assert structure == wanted
    for a, b in zip(ours, theirs, strict=True):
        assert isinstance(a, ol.LoDTensor) == isinstance(b, ol.LoDTensor), (a, b)
        if isinstance(b, ol.LoDTensor):
            assert a.lod == b.lod
            a, b = a.data, b.data
        assert_same(dense(a), dense(b))


def assert_as_plain(cluster, fn, *batch, cuts=SPLITS, want=None):
    """Under each split a Pipeline gives what the plain call does, and that is `want` if given."""
    plain = fn(*batch)
    if want is not None:
        assert_same_tree(plain, want)
    for microbatches, replicas in cuts:
        got = run(cluster, fn, *batch, microbatches=microbatches, replicas=replicas)
        assert_same_tree(got, plain)


def plain_loss(loss, params, *batch):
    value = loss(params, *batch)
    return float(value.total / value.count if isinstance(value, ol.Mean) else value)


def numeric_gradients(loss, params, *batch):
    """Central differences of the plain call, for a dict of parameters."""
    return {
        name: differences(lambda x, name=name: plain_loss(loss, params | {name: x}, *batch), value)
        for name, value in params.items()
    }


def assert_gradients(cluster, loss, params, *batch, cuts=SPLITS, want=None, **options):
    """Under each split a Trainer finds the plain loss, and `want` or its central differences."""
    value = plain_loss(loss, params, *batch)
    want = numeric_gradients(loss, params, *batch) if want is None else want
    for microbatches, replicas in cuts:
        split = {"microbatches": microbatches, "replicas": replicas}
        trainer = trainer_of(cluster, loss, params, **split, **options)
        try:
            got, gradients = trainer.gradients(*batch)
        finally:
            trainer.close()
        assert got == pytest.approx(value), split
        for name, gradient in gradients.items():
            np.testing.assert_allclose(
                dense(gradient), want[name], 1e-5, 1e-6, err_msg=f"{name} under {split}"
            )


def bytes_sent(sim):
    """By each device, in the last call."""
    links = sim.report().link_bytes.items()
    return [sum(n for (sender, _), n in links if sender == device.name) for device in sim.devices]
