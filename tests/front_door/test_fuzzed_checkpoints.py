"""Checkpoints with random damage, also under sound checksums, and saves that meet."""

import hashlib
import itertools
import json
import shutil
import warnings
from contextlib import suppress

import numpy as np
import pytest
from fsspec.implementations.memory import MemoryFileSystem

import oarlock as ol
from oarlock.checkpoints import manifest
from oarlock.checkpoints.folder import Folder
from tests.damage import chances, damaged, disfigure
from tests.front_door import saved_runs
from tests.front_door.saved_runs import batch, bits, files, manifest_of, rewrite, train, trainer_on
from tests.front_door.test_bad_checkpoints import watch_files
from tests.processes import eventually

WORDS = ["array", "scalar", "number", "rows", "offsets", "json", "dict", "F8_E4M3", "BF16", "U8"]
WORDS += ["O", "V0", "U", "T", "f8,,", "(9,)f8", "M8[s]", ">f8", "uint8", "f8,O", "a3", "i8, ("]
KEPT = [ol.SelectedRows([1], np.ones((1, 2)), 3), ol.LoDTensor(np.ones(3), [[0, 1, 3]]).offsets]
KEPT += [{"text": "a", "numbers": (1, np.float32(2), np.ones(2, complex))}]


def loss(params, x):
    ol.copy_cross_scope("kept", ol.op(lambda _: KEPT)(x), to_main_scope=True)
    return saved_runs.loss(params, x)


def new_trainer(sim, is_lazy=False):
    params = saved_runs.weights()
    if is_lazy:
        params["out"] = ol.Lazy((5, 2), float, np.ones)
    return ol.Trainer(sim, loss, params, ol.optim.Adam(0.1), loss_scale=4)


def damage_bytes(folder, chance):
    file = chance.choice(sorted(folder.iterdir()))
    file.write_bytes(damaged(file.read_bytes(), chance))


def damage_manifest(folder, chance):
    rewrite(folder, lambda manifest: disfigure(manifest, chance, WORDS))


def damage_header(folder, chance):
    name = chance.choice([*manifest_of(folder)["files"]])
    data = (folder / name).read_bytes()
    end = 8 + int.from_bytes(data[:8], "little")
    if chance.random() < 0.5:
        data = damaged(data[:end], chance) + data[end:]
    else:
        disfigure(header := json.loads(data[8:end]), chance, WORDS)
        text = json.dumps(header).encode()
        data = len(text).to_bytes(8, "little") + text + data[end:]
    (folder / name).write_bytes(data)
    facts = {"bytes": len(data), "sha256": hashlib.sha256(data).hexdigest()}
    rewrite(folder, lambda manifest: manifest["files"].update({name: facts}))


@pytest.mark.parametrize("is_lazy", [False, True], ids=["arrays", "lazy"])
@pytest.mark.parametrize("damage", [damage_bytes, damage_manifest, damage_header])
def test_a_damaged_checkpoint_is_refused_or_can_be_trained_on(sim, tmp_path, damage, is_lazy):
    trainer = new_trainer(sim, is_lazy)
    train(trainer, 1)
    trainer.save(tmp_path)
    sound, saved, refused = files(tmp_path), bits(trainer.params()), 0
    for chance in chances(12):
        for name, data in sound.items():
            (tmp_path / name).write_bytes(data)
        damage(tmp_path, chance)
        before = trainer.steps, bits(trainer.params())
        try:
            trainer.load(tmp_path)
        except ol.CheckpointError:
            assert (trainer.steps, bits(trainer.params())) == before
            refused += 1
            continue
        assert damage is not damage_bytes or bits(trainer.params()) == saved
        with warnings.catch_warnings(action="ignore"):  # the numbers may be any
            trainer.step(batch(0))
    assert refused


def offsets(manifest):
    return manifest["carried"]["kept"]["items"][1]


FORGERIES = {
    "updates": lambda m: m["state"]["out"].update(updates=2**63),
    "steps": lambda m: m.update(steps=10**400),
    "scale": lambda m: m["guard"].update(loss_scale=10**400),
    "dtype": lambda m: offsets(m)["levels"][0].update(dtype="i8, ("),
    "rows": lambda m: offsets(m).update(rows=2**40),
    "one tensor many times": lambda m: m["carried"]["kept"]["items"].extend([offsets(m)] * 9),
    "a lazy tensor's key": lambda m: m["parameters"]["out"]["tensor"].update(key="other"),
}


def test_a_sound_checksum_excuses_nothing(sim, tmp_path):
    trainer = new_trainer(sim, is_lazy=True)
    train(trainer, 1)
    trainer.save(tmp_path / "sound")
    for name, forge in FORGERIES.items():
        rewrite(folder := shutil.copytree(tmp_path / "sound", tmp_path / name), forge)
        with pytest.raises(ol.CheckpointError, match="malformed"):
            trainer.load(folder)


def test_strange_names_in_a_series_cost_no_checkpoint(sim, tmp_path):
    for name in ["step-000000002", "step-2", "step-" + "٣" * 8, "step-" + "9" * 200]:
        (tmp_path / name).mkdir()
    (tmp_path / "step-00000001").write_text("a file")
    trainer_on(sim).fit(batch, steps=2, checkpoint=tmp_path, keep=1, progress=False)
    assert trainer_on(sim).load(tmp_path) == {"batches": 2}


def test_a_save_at_any_moment_of_another_leaves_one_of_them_whole(tmp_path, monkeypatch):
    trainers = [trainer_on(ol.Simulator(1), seed) for seed in range(3)]
    for trainer in trainers:
        train(trainer, 1)
    (first, second, reader), outcomes = trainers, set()
    for meeting in itertools.count():
        countdown = itertools.count(meeting, -1)

        def moment(countdown=countdown):
            if next(countdown) == 0:
                second.save(tmp_path, extra=1)

        with monkeypatch.context() as patch:
            watch_files(patch, moment)
            try:
                first.save(tmp_path, extra=0)
                gave_way = False
            except ol.CheckpointError as error:
                assert "another trainer" in str(error)
                gave_way = True
        winner = reader.load(tmp_path)
        assert bits(reader.params()) == bits(trainers[winner].params())
        assert files(tmp_path).keys() == {"manifest.json", *manifest_of(tmp_path)["files"]}
        outcomes.add((gave_way, winner))
        if next(countdown) >= 0:
            break
    assert outcomes == {(False, 0), (True, 1), (False, 1)}


@pytest.mark.parametrize("moment", ["before its commit", "within its copy"])
def test_saves_that_meet_a_commit_in_a_store_leave_one_whole(tmp_path, monkeypatch, moment):
    trainers, url = [trainer_on(ol.Simulator(1), seed) for seed in range(3)], f"memory://{tmp_path}"
    first, second, reader = trainers

    def others_save():
        monkeypatch.undo()
        second.save(url, extra=1), second.save(url, extra=1)

    def slow_copy(system, source, target):
        data = system.cat_file(source)
        others_save()
        system.pipe_file(target, data)

    def late_commit(*args):
        others_save()
        manifest.commit(*args)

    if moment == "within its copy":
        monkeypatch.setattr(MemoryFileSystem, "cp_file", slow_copy)
    else:
        monkeypatch.setattr(manifest, "commit", late_commit)
    with suppress(ol.CheckpointError):
        first.save(url, extra=0)
    assert bits(trainers[reader.load(url)].params()) == bits(reader.params())
    assert {*Folder(url).names()} == {"manifest.json", *manifest.read(Folder(url))["files"]}


def test_a_device_that_writes_on_after_its_save_was_given_up_leaves_nothing(actors, tmp_path):
    class Faulty(Folder):
        def write(self, name, data):
            reached, mark = tmp_path / "reached", tmp_path / "saved" / f"{name[:16]}-mark"
            if name.endswith("-0-0.safetensors"):
                assert eventually(reached.exists)
                raise ol.CheckpointError(name, "the disk is full")
            if name.endswith("-1-0.safetensors"):
                reached.touch()
                assert eventually(lambda: not mark.exists())
            super().write(name, data)

    with trainer_on(actors, placement=[0, 1]) as trainer:
        train(trainer, 1)
        with pytest.raises(ol.CheckpointError, match="the disk is full"):
            trainer._keeper.save(Faulty(tmp_path / "saved"), {})
        train(trainer, 2)
    assert eventually(lambda: not any((tmp_path / "saved").iterdir()))
