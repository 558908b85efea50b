"""A loss of two stages for each kind of operator, with its batch and a Trainer's options."""

import numpy as np

import oarlock as ol
from tests.simulator.models import mlp, mlp_data, mlp_loss

WEIGHTS, X = mlp_data(2, rows=12, width=8)
IDS = np.arange(12) % 8
RAGGED = ol.LoDTensor(X, [[0, 3, 6, 9, 12]])


def embedded(w, ids):
    with ol.stage(0):
        h = ol.embedding(w[0], ids)
    with ol.stage(1):
        return np.mean(h @ w[1])


def tied(w, ids):
    with ol.stage(0):
        h = ol.embedding(w[0], ids)
    with ol.stage(1):
        return np.mean(h @ w[0].T)


def branched(w, x, index):
    def expert(number):
        def fn(x):
            with ol.stage(number):
                return x @ w[number]

        return fn

    with ol.stage(0):
        return np.mean(ol.switch(index % 2, [expert(0), expert(1)], x))


def carrying(w, x):
    with ol.stage(0):
        h = x @ w[0] + ol.carry("h", np.zeros(8))
    with ol.stage(1):
        ol.copy_cross_scope("h", h[-1], to_main_scope=True)
        return np.mean(h @ w[1])


def pooled(w, x):
    with ol.stage(0):
        h = x @ w[0]
    with ol.stage(1):
        return np.mean(ol.sequence_pool(h, "max") @ w[1])


def recurrent(w, x):
    with ol.stage(0):
        init = ol.sequence_pool(x, "first")
        final, _ = ol.dynamic_rnn(lambda h, x_t: (np.tanh(h @ w[0] + x_t),) * 2, x, init)
    with ol.stage(1):
        return np.mean(final @ w[1])


def counted(w, x):
    y = mlp(w, x)
    return ol.Mean(np.sum(y), np.sum(x > 0))


def collective(w, x):
    parts = []
    for stage in range(2):
        with ol.stage(stage):
            parts.append(x @ w[stage])
    return np.mean(ol.all_reduce(parts)[1])


CASES = {
    "chain": (mlp_loss, [X], {}),
    "gpipe": (mlp_loss, [X], {"schedule": "gpipe"}),
    "uneven": (mlp_loss, [X[:3]], {"replicas": 2}),
    "clipped": (mlp_loss, [X], {"replicas": 2, "clip_norm": 1.0}),
    "sharded": (mlp_loss, [X], {"replicas": 2, "shard_optimizer": True}),
    "embedded": (embedded, [IDS], {}),
    "embedded replicas": (embedded, [IDS], {"replicas": 2, "clip_norm": 1.0}),
    "tied": (tied, [IDS], {"replicas": 2}),
    "branched": (branched, [X, IDS], {}),
    "carrying": (carrying, [X], {}),
    "pooled": (pooled, [RAGGED], {"replicas": 2}),
    "recurrent": (recurrent, [RAGGED], {}),
    "counted": (counted, [X], {}),
    "collective": (collective, [X], {}),
}
