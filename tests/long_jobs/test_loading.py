"""Devices read their own tensors, once, and check them before anything changes."""

import numpy as np
import pytest

import oarlock as ol
from oarlock.checkpoints import loading, room
from oarlock.program.program import Program
from tests.front_door.saved_runs import bits, manifest_of, rewrite
from tests.long_jobs.models import LAYOUTS, batch, count_reads, size_of, trainer_on


@pytest.fixture(autouse=True)
def none_is_small(monkeypatch):
    monkeypatch.setattr(loading, "SMALL_BYTES", 0)


def saved(cluster, folder, **options):
    """The next loss."""
    with trainer_on(cluster, **options) as trainer:
        trainer.step(batch(0))
        trainer.save(folder)
        return trainer.step(batch(1))


@pytest.mark.parametrize("saver", ["stages", "sharded state", "parts in shards"])
@pytest.mark.parametrize("loader", LAYOUTS)
def test_each_byte_is_read_once_under_any_layout(sim, tmp_path, monkeypatch, saver, loader):
    expected, reads = saved(sim, tmp_path, **LAYOUTS[saver]), count_reads(monkeypatch)
    trainer = trainer_on(sim, is_lazy=saver == "stages", **LAYOUTS[loader])
    for _ in ("fresh", "used"):
        trainer.load(tmp_path)
        assert trainer.step(batch(1)) == pytest.approx(expected)
        assert sum(reads) == size_of(tmp_path)
        reads.clear()


@pytest.mark.parametrize("layout", ["stages", "parts in shards"])
def test_fit_reads_each_byte_once_when_it_resumes(sim, tmp_path, monkeypatch, layout):
    def fit(steps):
        trainer = trainer_on(sim, is_lazy=True, **LAYOUTS[layout])
        return trainer.fit(batch, steps=steps, checkpoint=tmp_path, progress=False)

    fit(2)
    reads = count_reads(monkeypatch)
    assert len(fit(3)) == 1 and sum(reads) == size_of(tmp_path / "step-00000002")


def test_the_driver_reads_only_the_headers(actors, tmp_path, monkeypatch):
    expected, reads = saved(actors, tmp_path), count_reads(monkeypatch)
    with trainer_on(actors) as trainer:
        trainer.load(tmp_path)
        assert trainer.step(batch(1)) == expected
    assert sum(reads) < size_of(tmp_path) / 100


def test_a_folder_that_only_the_driver_sees_still_loads(actors, tmp_path):
    expected = saved(ol.Simulator(2), url := f"memory://{tmp_path}")
    with trainer_on(actors) as trainer:
        trainer.load(url)
        assert trainer.step(batch(1)) == expected


@pytest.mark.parametrize("layout", ["parts", "parts in shards"])
@pytest.mark.parametrize("first", [lambda trainer: None, ol.Trainer.params], ids=["new", "built"])
def test_the_same_tensor_degree_takes_its_parts_up_at_once(
    sim, tmp_path, monkeypatch, layout, first
):
    expected, sizes, build = saved(sim, tmp_path, **LAYOUTS[layout]), [], ol.Lazy.__array__
    first(trainer := trainer_on(sim, is_lazy=True, **LAYOUTS[layout]))
    monkeypatch.setattr(Program, "_take_back", None)
    monkeypatch.setattr(ol.Lazy, "__array__", lambda x, *a, **_: sizes.append(x.size) or build(x))
    trainer.load(tmp_path)
    assert trainer.step(batch(1)) == expected
    assert max(sizes) <= 64 * 64 // 2


def test_a_forged_split_is_refused(sim, tmp_path):
    saved(sim, tmp_path, tensor_parallel=2)
    rewrite(tmp_path, lambda manifest: manifest["splits"]["of"]["0"].update(units=7))
    with pytest.raises(ol.CheckpointError, match=r"malformed.*0 cannot be split"):
        trainer_on(sim, tensor_parallel=2).load(tmp_path)


def flip(folder, at=-1):
    file = folder / max(manifest_of(folder)["files"])
    data = bytearray(file.read_bytes())
    data[at] ^= 1
    file.write_bytes(data)
    return file


@pytest.mark.parametrize("has_room", [True, False])
@pytest.mark.parametrize("at", [0, 20, -1], ids=["length", "header", "tensor"])
def test_damage_changes_nothing(sim, tmp_path, monkeypatch, has_room, at):
    monkeypatch.setattr(room.Room, "has", lambda *_: has_room)
    expected, trainer = saved(sim, tmp_path), trainer_on(sim, is_lazy=has_room)
    trainer.step(batch(5))
    before, file = bits(trainer.params()), flip(tmp_path, at)
    with pytest.raises(ol.CheckpointError, match="is damaged") as caught:
        trainer.load(tmp_path)
    assert (caught.value.path, bits(trainer.params())) == (str(file), before)
    flip(tmp_path, at)
    trainer.load(tmp_path)
    assert trainer.step(batch(1)) == expected


def test_fit_passes_over_damage_that_only_a_device_finds(sim, tmp_path, caplog):
    def fit(cluster):
        batches = map(batch, range(4))
        return trainer_on(cluster).fit(batches, checkpoint=tmp_path, every=2, progress=False)

    losses = fit(ol.Simulator(4))
    flip(tmp_path / "step-00000004")
    sim.kill(0, step=3)
    np.testing.assert_array_equal(fit(sim), losses[2:])
    assert "passing over" in caplog.text and "restart 1" in caplog.text


def test_every_replica_gets_the_state_of_a_closure(sim, tmp_path):
    calls = []
    ramp = ol.op(lambda x: calls.append(0) or x * len(calls), out=lambda x: x)
    trainer = ol.Trainer(sim, lambda w, x: (ramp(x) * w).mean(), 1.0, ol.optim.SGD(0), replicas=2)
    trainer.step(batch(0)), trainer.save(tmp_path)
    expected = trainer.step(batch(1))
    trainer.load(tmp_path)
    assert trainer.step(batch(1)) == expected
