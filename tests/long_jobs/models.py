"""A model of any size on two stages, and ways to look at its checkpoints."""

import numpy as np

import oarlock as ol
from oarlock.checkpoints.folder import Folder

LAYOUTS = {
    "stages": {},
    "parts": {"tensor_parallel": 2},
    "shards": {"replicas": 2, "shard_parameters": True},
    "sharded state": {"replicas": 2, "shard_optimizer": True},
    "parts in shards": {"tensor_parallel": 2, "replicas": 2, "shard_parameters": True},
}


def loss(params, x):
    for number, weight in enumerate(params):
        with ol.stage(number * 2 // len(params)):
            x = np.tanh(x @ weight)
    with ol.stage(1):
        return np.mean((x - 0.5) ** 2)


def batch(number, width=64):
    return np.random.default_rng(number).normal(size=(12, width))


def trainer_on(cluster, width=64, layers=4, is_lazy=False, **options):
    def weight(seed):
        return np.random.default_rng(seed).normal(size=(width, width)) / width**0.5

    params = [
        ol.Lazy((width, width), float, lambda seed=seed: weight(seed)) if is_lazy else weight(seed)
        for seed in range(layers)
    ]
    return ol.Trainer(cluster, loss, params, ol.optim.Adam(0.01, eps=1e-3), **options)


def count_reads(monkeypatch):
    """A list that gets the bytes of each read of a tensor file in this process."""
    sizes, read = [], Folder.read

    def counted(folder, name, span=None):
        data = read(folder, name, span)
        sizes.extend([len(data)] if name.endswith(".safetensors") else [])
        return data

    monkeypatch.setattr(Folder, "read", counted)
    return sizes


def size_of(folder):
    return sum(file.stat().st_size for file in folder.glob("*.safetensors"))
