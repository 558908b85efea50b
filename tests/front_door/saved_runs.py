"""A small model for the tests of checkpoints, whose every step depends on all that one holds."""

import functools
import hashlib
import json

import numpy as np

import oarlock as ol
from oarlock.devices.base import tree
from oarlock.devices.base.offsets import Offsets

ADAM = ol.optim.Adam(lambda step: 0.1 / (1 + step))


def loss(params, x):
    with ol.stage(0):
        h = ol.dropout(np.tanh(x @ params["in"]["w"] + params["in"]["b"]), 0.25)
    with ol.stage(1):
        return np.mean((h @ params["out"] - 1) ** 2)


def weights(seed=0):
    normal = np.random.default_rng(seed).normal
    return {"in": {"w": normal(size=(3, 5)), "b": normal(size=5)}, "out": normal(size=(5, 2))}


def batch(number):
    return np.random.default_rng(100 + number).normal(size=(8, 3))


def trainer_on(cluster, seed=0, optimizer=ADAM, **options):
    """Trainers of different seeds share neither their weights nor their draws."""
    return ol.Trainer(cluster, loss, weights(seed), optimizer, seed=seed, **options)


def train(trainer, until, batch=batch):
    return [trainer.step(batch(number)) for number in range(trainer.steps, until)]


@functools.cache
def undisturbed(steps):
    """The losses of a plain loop, and the bits of its parameters."""
    with ol.Simulator(2) as cluster:
        trainer = trainer_on(cluster)
        return train(trainer, steps), bits(trainer.params())


def bits(value):
    """Equal only for trees of the same types, shapes and bytes."""

    def of_leaf(leaf):
        if isinstance(leaf, ol.SelectedRows):
            return bits([leaf.rows, leaf.value, leaf.height])
        if isinstance(leaf, Offsets):
            return bits([leaf.levels, leaf.rows])
        if isinstance(leaf, np.ndarray | np.generic):
            return type(leaf), leaf.dtype, leaf.shape, leaf.tobytes()
        return repr(leaf)

    leaves, structure = tree.flatten(value)
    return structure, [*map(of_leaf, leaves)]


def files(folder):
    """The bytes of all that is in it, by path."""
    paths = [path for path in folder.rglob("*") if path.is_file()]
    return {str(path.relative_to(folder)): path.read_bytes() for path in paths}


def manifest_of(folder):
    return json.loads((folder / "manifest.json").read_text())


def rewrite(folder, change):
    """Change a manifest, and give it the checksum that the manual describes."""
    manifest = manifest_of(folder)
    del manifest["sha256"]
    change(manifest)
    canonical = json.dumps(manifest, sort_keys=True, separators=(",", ":"))
    manifest["sha256"] = hashlib.sha256(canonical.encode()).hexdigest()
    (folder / "manifest.json").write_text(json.dumps(manifest))
