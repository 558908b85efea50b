"""Checkpoints, exports and lazy parameters do not depend on the layout."""

import numpy as np
import pytest
from safetensors.numpy import save_file

import oarlock as ol
from oarlock.devices.base.regions import Region
from tests.layouts.models import Llama, assert_trees_close

MODEL = Llama(1, heads=6, shared=3)
ONE, PARTS = {"placement": [0]}, {"tensor_parallel": 2}
SHARDS = {"replicas": 3, "shard_parameters": True}
BOTH = PARTS | SHARDS | {"replicas": 2}
ZERO_1 = PARTS | {"replicas": 2, "shard_optimizer": True}


def trainer_of(cluster, layout, is_lazy=False):
    params = MODEL.params()
    if is_lazy:
        params = {name: ol.Lazy(x.shape, x.dtype, x.copy) for name, x in params.items()}
    return ol.Trainer(cluster, MODEL, params, ol.optim.Adam(0.01, eps=1e-3), **layout)


@pytest.mark.parametrize(
    ("saver", "loader", "is_lazy"),
    [(BOTH, ONE, False), (ONE, BOTH, True), (ZERO_1, SHARDS, True), (SHARDS, ZERO_1, False)],
)
def test_a_checkpoint_goes_on_under_another_layout(cluster, tmp_path, saver, loader, is_lazy):
    with trainer_of(cluster, saver, is_lazy) as first, trainer_of(cluster, loader, is_lazy) as then:
        first.step(MODEL.batch())
        first.save(tmp_path / "stepped")
        then.load(tmp_path / "stepped")
        then.save(tmp_path / "loaded")  # before any trace has chosen its splits
        for folder in "stepped", "loaded":
            first.load(tmp_path / folder)
            assert then.step(MODEL.batch(seed=1)) == pytest.approx(first.step(MODEL.batch(seed=1)))
            assert_trees_close(then.params(), first.params())
            then.load(tmp_path / folder)


@pytest.mark.parametrize("layout", [PARTS, SHARDS, BOTH], ids=["parts", "shards", "both"])
def test_an_export_has_whole_tensors(cluster, tmp_path, layout):
    with trainer_of(cluster, layout) as trainer:
        trainer.step(MODEL.batch())
        trainer.export(tmp_path, dtype=np.float32)
        stored = ol.open_safetensors(tmp_path)
        for name, x in trainer.params().items():
            np.testing.assert_array_equal(
                np.asarray(stored[name]), x.astype(np.float32), strict=True
            )


def test_a_lazy_is_made_once_though_it_is_divided(sim):
    def make():
        return np.full((64, 64), np.random.default_rng().random())

    params = [ol.Lazy((64, 64), float, make)]
    trainer = ol.Trainer(sim, lambda p, x: np.sum(x @ p[0]), params, ol.optim.SGD(0), **BOTH)
    trainer.step(np.ones((2, 64)))
    assert np.ptp(trainer.params()[0]) == 0


def test_each_device_takes_only_its_own_part_from_a_file(sim, tmp_path, monkeypatch):
    save_file({"w": (w := np.random.default_rng(0).random((64, 64)))}, tmp_path / "w.safetensors")
    built, build = [], ol.Lazy.__array__
    monkeypatch.setattr(ol.Lazy, "__array__", lambda x, **_: built.append(x.size) or build(x))
    params = ol.open_safetensors(tmp_path / "w.safetensors")
    trainer = ol.Trainer(sim, lambda p, x: np.sum(x @ p["w"]), params, ol.optim.SGD(0), **BOTH)
    assert trainer.step(np.ones((2, 64))) == pytest.approx(2 * w.sum())
    assert built == [w.size // 4] * 4


def test_fit_replaces_a_lost_device_and_ends_as_if_undisturbed(tmp_path):
    def run(folder, kills):
        with ol.Simulator(4) as sim:
            trainer = trainer_of(sim, BOTH)
            if kills:
                sim.kill(3, step=3, at="B")
            batches = lambda number: MODEL.batch(seed=number)  # noqa: E731
            trainer.fit(batches, steps=4, checkpoint=tmp_path / folder, every=2, progress=False)
            return trainer.params()

    assert_trees_close(run("disturbed", True), run("calm", False), 0)


def test_a_shard_of_a_part_counts_along_its_runs():
    part = Region.whole((12,)).narrowed(0, ((2, 4), (6, 8), (10, 12)), 6)
    assert part.narrowed(0, ((3, 7),), 4).of(np.arange(12)).tolist() == [7, 10, 11, 0]
