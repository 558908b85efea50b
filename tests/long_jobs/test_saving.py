"""Saves take little memory, let `fit` go on, and write no frozen weights twice."""

import errno
import os
import shutil
import tracemalloc

import numpy as np
import pytest

import oarlock as ol
from oarlock.checkpoints import keeper, loading, room
from oarlock.checkpoints.folder import Folder
from oarlock.checkpoints.staging import Staging
from tests.front_door.saved_runs import bits, files, manifest_of
from tests.long_jobs.models import LAYOUTS, batch, loss, trainer_on
from tests.processes import eventually

FROZEN = ["0", "1", "3"]


@pytest.mark.parametrize("verb", ["save", "export"])
@pytest.mark.oarlock(devices=1)
def test_writing_makes_no_copy_of_a_tensor(sim, tmp_path, verb):
    weight = np.ones(1 << 22)
    trainer = ol.Trainer(sim, lambda w, x: np.sum(w[:2] * x), weight, ol.optim.SGD(0.1, 0.9))
    trainer.step(np.ones(2)), trainer.save(tmp_path / "warm")
    tracemalloc.start()
    try:
        trainer.save(tmp_path) if verb == "save" else trainer.export(tmp_path, dtype=np.float32)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < weight.nbytes / 2
    if verb == "save":
        saved = bits(trainer.params())
        trainer.step(np.ones(2)), trainer.load(tmp_path)
        assert bits(trainer.params()) == saved


def gated(folder, gate, fails=False):
    """A folder in which devices write the step 2 only once the file `gate` exists."""

    class Gated(Folder):
        def __truediv__(self, name):
            return Gated(self.path_of(name), self.patience)

        def write(self, name, data):
            if self.url.endswith("2") and name.endswith(".safetensors"):
                assert eventually(gate.exists)
                if fails:
                    raise ol.CheckpointError(name, "the disk is full")
            super().write(name, data)

    return Gated(folder)


@pytest.fixture
def in_background(monkeypatch):
    """However small the model is. It also lets `fit` take a Folder."""
    monkeypatch.setattr(keeper, "BRIEF_BYTES", 0)
    usual = ol.Trainer._folder
    monkeypatch.setattr(
        ol.Trainer, "_folder", lambda t, x, **k: x if isinstance(x, Folder) else usual(t, x, **k)
    )


@pytest.mark.usefixtures("in_background")
@pytest.mark.parametrize("layout", ["stages", "sharded state", "parts in shards"])
def test_steps_go_on_during_a_save_and_leave_it_as_it_was(actors, tmp_path, layout):
    def progress(steps, _):
        if steps == 2:
            expected.append(bits(trainer.params()))
        if steps == 3:
            assert not (tmp_path / "step-00000002/manifest.json").exists()
            (tmp_path / "gate").touch()

    expected, folder = [], gated(tmp_path, tmp_path / "gate")
    with trainer_on(actors, frozen=["1"], **LAYOUTS[layout]) as trainer:
        losses = trainer.fit(batch, steps=4, checkpoint=folder, every=2, progress=progress)
        trainer.load(tmp_path / "step-00000002")
        assert [bits(trainer.params())] == expected
        assert [trainer.step(batch(number)) for number in (2, 3)] == losses[2:]


@pytest.mark.usefixtures("in_background")
def test_a_save_is_finished_while_the_source_blocks(actors, tmp_path):
    def batches():
        yield from map(batch, range(2))
        assert eventually((tmp_path / "step-00000002/manifest.json").exists)

    with trainer_on(actors) as trainer:
        assert len(trainer.fit(batches(), checkpoint=tmp_path, every=2, progress=False)) == 2


@pytest.mark.usefixtures("in_background")
def test_a_failure_in_the_background_ends_fit(actors, tmp_path):
    folder = gated(tmp_path, tmp_path, fails=True)
    with trainer_on(actors) as trainer:
        with pytest.raises(ol.CheckpointError, match=r"the disk is full \(on cpu"):
            trainer.fit(batch, steps=9, checkpoint=folder, every=2, progress=False)
        assert trainer.steps <= 4 and trainer.load(tmp_path) == {"batches": 0}


@pytest.mark.usefixtures("in_background")
def test_with_no_room_for_copies_fit_waits_for_the_save(actors, tmp_path):
    def set_free_memory(figure):
        @ol.op
        def patch():
            own = vars(room.machine)
            own.setdefault("usual", own["free_memory"])
            own["free_memory"] = own.pop("usual") if figure is None else lambda: figure

        for device in range(4):
            with ol.Pipeline(actors, lambda: patch(), placement=[device]) as pipe:
                pipe()

    def progress(steps, _):
        assert (tmp_path / f"step-{steps:08}/manifest.json").exists()

    set_free_memory(0)
    try:
        with trainer_on(actors) as trainer:
            trainer.fit(batch, steps=3, checkpoint=tmp_path, every=1, progress=progress)
    finally:
        set_free_memory(None)


def test_the_memory_of_a_copy_is_used_again_only_once_nobody_reads_it():
    staging = Staging()
    view = staging.copier()(np.zeros(4))[1:]
    second = staging.copier()(np.ones(4))
    buffer = second.base
    del second
    third = staging.copier()(np.arange(4))
    assert third.base is buffer and third.tolist() == [0, 1, 2, 3] and not view.any()


@pytest.mark.usefixtures("in_background")
def test_fit_frees_the_memory_for_copies_when_it_ends(actors, tmp_path):
    def kept():
        return "the memory for saves" in repr(actors.devices[0].scope.variables)

    seen = []
    with trainer_on(actors) as trainer:
        options = {"checkpoint": tmp_path, "every": 2, "progress": lambda *_: seen.append(kept())}
        trainer.fit(batch, steps=4, **options)
        assert seen[2] and not kept()


def test_room_is_half_of_the_free_memory(monkeypatch):
    free = [100 << 20]
    monkeypatch.setattr(room.machine, "free_memory", lambda: free[0])
    own = room.Room()
    assert own.has(40 << 20)
    free[0] -= 40 << 20
    assert not own.has(20 << 20)


def shared_files(first, second):
    return {x for x in second.iterdir() if any(map(x.samefile, first.iterdir()))}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("is_lazy", [False, True])
def test_frozen_weights_are_written_once_and_outlive_pruning(sim, tmp_path, layout, is_lazy):
    def progress(steps, _):
        if steps == 1:  # which also keeps the files' numbers from being used again
            shutil.copytree(
                tmp_path / "run/step-00000000", tmp_path / "first", copy_function=os.link
            )

    trainer = trainer_on(sim, is_lazy=is_lazy, frozen=FROZEN, **LAYOUTS[layout])
    trainer.fit(batch, steps=6, checkpoint=tmp_path / "run", every=2, keep=1, progress=progress)
    (last,) = (tmp_path / "run").iterdir()
    stored = manifest_of(last)["parameters"]
    frozen = {last / x["tensor"]["file"] for name, x in stored.items() if name[0] in FROZEN}
    assert frozen == shared_files(tmp_path / "first", last)
    shutil.copytree(last, tmp_path / "copy")
    shutil.rmtree(tmp_path / "run"), shutil.rmtree(tmp_path / "first")
    other = trainer_on(sim, frozen=FROZEN)
    other.load(tmp_path / "copy")
    assert bits(other.params()) == bits(trainer.params())


@pytest.mark.parametrize("layout", ["parts", "parts in shards"])
def test_weights_that_were_trained_before_may_be_frozen_and_divided(
    sim, tmp_path, monkeypatch, layout
):
    monkeypatch.setattr(loading, "SMALL_BYTES", 0)
    first, trainer = trainer_on(sim), trainer_on(sim, frozen=FROZEN, **LAYOUTS[layout])
    first.step(batch(0)), first.save(tmp_path / "base")
    trainer.load(tmp_path / "base")
    trainer.fit(batch, steps=2, checkpoint=tmp_path / "run", every=1, progress=False)
    first.load(tmp_path / "run")
    assert bits(first.params()) == bits(trainer.params())
    shared = shared_files(tmp_path / "run/step-00000001", tmp_path / "run/step-00000003")
    assert sum(x.stat().st_size for x in shared) > 3 * len(FROZEN) * first.params()[0].nbytes


def test_frozen_state_follows_the_optimizers_kinds(sim, tmp_path):
    def trainer_with(optimizer, frozen=()):
        return ol.Trainer(sim, loss, [np.eye(64)] * 2, optimizer, frozen=frozen)

    first = trainer_with(ol.optim.SGD(0.1))
    first.step(batch(0)), first.save(tmp_path)
    trainer = trainer_with(optimizer := ol.optim.SGD(0.1), ["0"])
    trainer.load(tmp_path), trainer.save(tmp_path)
    optimizer.momentum = 0.9
    trainer.step(batch(1)), trainer.save(tmp_path), first.load(tmp_path)
    assert bits(first.params()) == bits(trainer.params())


def test_what_has_no_gradient_is_shared_until_it_changes(sim, tmp_path):
    def loss(params, x, mode):
        if mode == "write":
            params["count"] += 1
        late = params["late"] if mode == "train" else ol.stop_gradient(params["late"])
        return np.mean((x * params["w"] * late) ** 2)

    params = {"w": np.ones(64), "late": np.ones(64), "count": np.zeros(())}
    trainer, reader = (ol.Trainer(sim, loss, params, ol.optim.SGD(0.1)) for _ in range(2))
    sharing = []
    for number, mode in enumerate(["", "", "write", "write", "train", "train"]):
        trainer.step(batch(number), mode)
        trainer.save(folder := tmp_path / str(number))
        reader.load(folder)
        assert bits(reader.params()) == bits(trainer.params())
        sharing += [bool(shared_files(tmp_path / str(number - 1), folder))] if number else []
    assert sharing == [True, False, True, False, False]


def damage(folder, monkeypatch, trainer):
    for file in folder.glob("*.safetensors"):
        file.write_bytes(file.read_bytes()[::-1])
        os.utime(file, (0, 0))


def forbid_links(folder, monkeypatch, trainer):
    def link(*_):
        raise OSError(errno.EXDEV, "Invalid cross-device link")

    monkeypatch.setattr(os, "link", link)


def load_other_weights(folder, monkeypatch, trainer):
    trainer_on(ol.Simulator(1), frozen=[]).fit(batch, steps=1, checkpoint=folder / "other")
    trainer.load(folder / "other")


@pytest.mark.parametrize(
    "event", [damage, forbid_links, load_other_weights, lambda folder, *_: shutil.rmtree(folder)]
)
def test_frozen_weights_are_written_again_if_need_be(sim, tmp_path, monkeypatch, event):
    trainer, reader = trainer_on(sim, frozen=FROZEN), trainer_on(sim)
    trainer.step(batch(0))
    trainer.save(tmp_path / "first")
    event(tmp_path / "first", monkeypatch, trainer)
    for _ in range(2):
        trainer.save(second := tmp_path / "second")
        reader.load(second)
        assert bits(reader.params()) == bits(trainer.params())
        assert files(second).keys() == {"manifest.json", *manifest_of(second)["files"]}
