import os
import re

import numpy as np
import pytest

import oarlock as ol
from examples import recommender
from oarlock.devices.base import tree

USERS = 4001  # which the parts do not share evenly


def test_a_step_moves_the_rows_that_one_dense_table_would(cluster):
    params = recommender.initial_params(USERS)
    table, items = np.empty((USERS, recommender.WIDTH), np.float32), np.asarray(params["items"])
    for i, part in enumerate(params["users"]):
        table[i :: recommender.PARTS] = part
    who, what, ratings = batch = next(recommender.batches(USERS, np.random.default_rng(0)))
    errors = np.sum(table[who] * items[what], axis=1) - ratings

    trainer = ol.Trainer(cluster, recommender.loss, params, ol.optim.SGD(100), microbatches=2)
    gradients = trainer.gradients(*batch)[1]["users"]
    assert trainer.step(*batch) == pytest.approx(np.mean(errors**2), rel=1e-5)
    np.subtract.at(table, who, 100 * 2 * errors[:, None] * items[what] / len(who))
    for i, part in enumerate(trainer.params()["users"]):
        np.testing.assert_allclose(part, table[i :: recommender.PARTS], atol=1e-6)
        rows = gradients[i].merged().rows * recommender.PARTS + i
        assert rows.tolist() == sorted({*who[who % recommender.PARTS == i]})


def test_each_actor_builds_its_own_part_and_a_load_builds_none(actors, tmp_path):
    log = tmp_path / "builders"

    def noted(lazy):
        def make():
            with log.open("a") as file:
                print(os.getpid(), file=file)
            return np.asarray(lazy)

        return ol.Lazy(lazy.shape, lazy.dtype, make)

    params = recommender.initial_params(USERS)
    params["users"] = tree.map_leaves(noted, params["users"])
    batch = next(recommender.batches(USERS, np.random.default_rng(0)))
    optimizer = ol.optim.Adam(0.03, lazy=True)
    with ol.Trainer(actors, recommender.loss, params, optimizer) as trainer:
        trainer.step(*batch)
        trainer.save(tmp_path / "saved")
        losses = [trainer.step(*batch) for _ in range(2)]
    with ol.Trainer(actors, recommender.loss, params, optimizer) as trainer:
        trainer.load(tmp_path / "saved")
        assert [trainer.step(*batch) for _ in range(2)] == losses
    assert sorted(map(int, log.read_text().split())) == sorted(d.pid for d in actors.devices)


def test_it_learns_the_tastes_and_keeps_them_in_a_checkpoint(simulated, capsys):
    recommender.main(USERS, steps=40)
    output = capsys.readouterr().out
    first, saved, loaded = map(float, re.findall(r"squared error \D+(\S+)", output))
    assert loaded == saved < first / 2
