"""Saves that are cut short, and checkpoints that must be refused."""

import errno
import hashlib
import itertools
import shutil

import numpy as np
import pytest
from fsspec.implementations.local import LocalFileSystem

import oarlock as ol
from oarlock.checkpoints import folder as folder_module
from tests.front_door.saved_runs import (
    ADAM,
    bits,
    files,
    loss,
    manifest_of,
    rewrite,
    train,
    trainer_on,
    undisturbed,
    weights,
)


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("original")
    with ol.Simulator(4) as sim:
        trainer = trainer_on(sim, 1, replicas=2, shard_optimizer=True)
        train(trainer, 1)
        trainer.save(folder)
    return folder


@pytest.fixture
def saved(original, tmp_path):
    return shutil.copytree(original, tmp_path / "saved")


def watch_files(monkeypatch, moment):
    """Calls `moment` before each operation on the disk, and in the middle of each write."""

    def watched(real):
        def operation(*args, **options):
            moment()
            if real.__name__ == "pipe_file":
                real(args[0], args[1], args[2][: len(args[2]) // 2])
                moment()
            return real(*args, **options)

        return operation

    for name in ("info", "ls", "cat_file", "makedirs", "pipe_file", "mv", "rm_file"):
        monkeypatch.setattr(LocalFileSystem, name, watched(getattr(LocalFileSystem, name)))
    monkeypatch.setattr(folder_module, "_flush", lambda *_: moment())


def steps_of_whole(reader, folder):
    """The folder must hold one of the run's checkpoints, and no mixture."""
    steps = reader.load(folder)
    assert steps == reader.steps
    train(reader, 5)
    assert bits(reader.params()) == undisturbed(5)[1]
    return steps


def test_a_crash_at_any_moment_of_a_save_leaves_the_old_checkpoint_or_the_new(
    sim, tmp_path, monkeypatch
):
    trainer, folder, states = trainer_on(sim), tmp_path / "live", []
    train(trainer, 3)
    trainer.save(folder, extra=3)
    train(trainer, 4)
    with monkeypatch.context() as patch:
        watch_files(patch, lambda: states.append(files(folder)))
        trainer.save(folder, extra=4)
    reader, found = trainer_on(sim, 1), []
    for number, (state, _) in enumerate(itertools.groupby(states)):
        (left := tmp_path / str(number)).mkdir()
        for name, data in state.items():
            (left / name).write_bytes(data)
        found.append(steps_of_whole(reader, left))
        reader.save(left)  # which clears up after the crash
        assert files(left).keys() == {"manifest.json", *manifest_of(left)["files"]}
    assert found == sorted(found) and found.count(3) > 10 and found.count(4) > 4


@pytest.mark.parametrize("kind", [OSError, KeyboardInterrupt])
def test_a_save_may_fail_at_any_operation(sim, tmp_path, monkeypatch, kind):
    trainer, reader, folder = trainer_on(sim), trainer_on(sim, 1), tmp_path / "live"
    train(trainer, 3)
    trainer.save(tmp_path / "old", extra=3)
    train(trainer, 4)
    failures = 0
    for fatal in itertools.count():
        shutil.copytree(tmp_path / "old", folder)
        countdown = itertools.count(fatal, -1)

        def moment(countdown=countdown):
            if next(countdown) == 0:
                raise kind(errno.ENOSPC, "No space left on device")

        with monkeypatch.context() as patch:
            watch_files(patch, moment)
            try:
                trainer.save(folder, extra=4)
                possible = {4}
            except (ol.CheckpointError, KeyboardInterrupt) as error:
                assert "No space left" in str(error)
                possible, failures = {3, 4}, failures + 1
        assert reader.load(folder) in possible
        assert bits(reader.params()) == undisturbed(reader.steps)[1]
        shutil.rmtree(folder)
        if next(countdown) >= 0:
            break
    assert failures > 20
    train(trainer, 5)
    assert bits(trainer.params()) == undisturbed(5)[1]


@pytest.mark.parametrize("victim", ["safetensors", "manifest"])
def test_a_full_disk_is_left_as_it_was(sim, saved, monkeypatch, victim):
    trainer, before, write = trainer_on(sim), files(saved), LocalFileSystem.pipe_file

    def fail(system, path, data):
        write(system, path, data)
        if path.endswith(victim):
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(LocalFileSystem, "pipe_file", fail)
    with pytest.raises(ol.CheckpointError, match=f"{victim}: cannot be written: No space left"):
        trainer.save(saved)
    assert files(saved) == before


@pytest.mark.parametrize("device", [0, 1])
@pytest.mark.oarlock(seeds=2)
def test_a_device_that_dies_in_a_save_leaves_the_last_checkpoint(sim, tmp_path, device):
    trainer = trainer_on(sim, placement=[0, 1])
    sim.kill(device, step=2, at="save")
    train(trainer, 1)
    trainer.save(tmp_path, extra=1)
    train(trainer, 3)
    with pytest.raises(ol.DeviceLostError, match=f"cpu:{device}"):
        trainer.save(tmp_path, extra=3)
    assert steps_of_whole(trainer, tmp_path) == 1


def test_a_path_that_the_devices_do_not_share_is_noticed(actors, tmp_path):
    url = f"memory://{tmp_path}"  # each process has its own
    with trainer_on(actors) as trainer:
        trainer.save(url, extra=0)  # the driver still holds everything
        train(trainer, 1)
        with pytest.raises(ol.CheckpointError, match=r"is not shared.*on cpu:\d"):
            trainer.save(url)
        assert steps_of_whole(trainer, url) == 0
    with trainer_on(actors) as trainer:
        with pytest.raises(ol.CheckpointError, match="is not shared"):
            trainer.fit([np.ones((2, 3))] * 50, checkpoint=f"{url}-fit", progress=False)
        assert trainer.steps == 1  # long before the first checkpoint that the devices write


def shard(folder):
    return folder / max(manifest_of(folder)["files"])


def edit(file, change):
    return lambda folder: file(folder).write_bytes(change(file(folder).read_bytes()))


def manifest(folder):
    return folder / "manifest.json"


def signed(change):
    return lambda folder: rewrite(folder, change)


def pointing_at(name):
    """The file is really there, and sound."""

    def damage(folder):
        old, new = shard(folder), name.format(outside=folder.parent)
        shutil.copy(old, folder.parent / "outside")
        text = manifest(folder).read_text()
        manifest(folder).write_text(text.replace(old.name, new))
        rewrite(folder, lambda _: None)

    return damage


def no_safetensors(folder):
    (file := shard(folder)).write_bytes(b"\x80\x04K\x01.")
    facts = {"bytes": 5, "sha256": hashlib.sha256(file.read_bytes()).hexdigest()}
    rewrite(folder, lambda m: m["files"].update({file.name: facts}))


def tensor(contents):
    return contents["parameters"]["out"]["tensor"]


def pieces(contents):
    return contents["state"]["out"]["arrays"]["mean"]


DAMAGE = {
    "flipped bit": (edit(shard, lambda x: x[:-1] + bytes([x[-1] ^ 1])), "safetensors: is damaged"),
    "short shard": (edit(shard, lambda x: x[:-1]), r"safetensors: has \d+ bytes"),
    "long shard": (edit(shard, lambda x: x + b"\n"), r"safetensors: has \d+ bytes"),
    "empty shard": (edit(shard, lambda x: b""), "safetensors: has 0 bytes"),
    "no shard": (lambda folder: shard(folder).unlink(), "safetensors: is missing"),
    "pickle": (no_safetensors, "is no safetensors file"),
    "no manifest": (lambda folder: manifest(folder).unlink(), "has no manifest.json"),
    "short manifest": (edit(manifest, lambda x: x[:-9]), "manifest.json: is damaged"),
    "empty manifest": (edit(manifest, lambda x: b""), "manifest.json: is damaged"),
    "binary manifest": (edit(manifest, lambda x: b"\xff\x80" * 9), "manifest.json: is damaged"),
    "deep manifest": (edit(manifest, lambda x: b"[" * 100_000), "manifest.json: is damaged"),
    "other digit": (edit(manifest, lambda x: x.replace(b'ps": 1', b'ps": 3')), "checksum"),
    "a list": (edit(manifest, lambda x: b"[]"), "not the manifest of"),
    "newer": (edit(manifest, lambda x: x.replace(b'on": 2', b'on": 3')), "version 3.*upgrade"),
    "older": (signed(lambda m: m.update(version=0)), "manifest.json: is damaged"),
    "parent": (pointing_at("../outside"), "outside its folder"),
    "absolute": (pointing_at("{outside}/outside"), "outside its folder"),
    "url": (pointing_at("file://{outside}/outside"), "outside its folder"),
    "unlisted": (signed(lambda m: tensor(m).update(file="../outside")), "malformed"),
    "objects": (signed(lambda m: tensor(m).update(dtype="O")), "malformed"),
    "other dtype": (signed(lambda m: tensor(m).update(dtype="int64")), "malformed"),
    "other size": (signed(lambda m: tensor(m).update(shape=[3])), "malformed"),
    "no steps": (signed(lambda m: m.pop("steps")), "malformed"),
    "bad steps": (signed(lambda m: m.update(steps=-1)), "malformed"),
    "bad place": (signed(lambda m: m["history"]["place"].update(batches="1")), "malformed"),
    "lost piece": (signed(lambda m: pieces(m).pop()), "malformed"),
    "swapped pieces": (signed(lambda m: pieces(m).reverse()), "malformed"),
    "carried parameter": (signed(lambda m: m.update(carried=m["parameters"])), "malformed"),
}


def test_damage_is_named_and_changes_nothing(cluster, original, tmp_path):
    trainer = trainer_on(cluster)
    losses = train(trainer, 2)
    for name, (damage, message) in DAMAGE.items():
        folder = shutil.copytree(original, tmp_path / name)
        damage(folder)
        with pytest.raises(ol.CheckpointError, match=message) as caught:
            trainer.load(folder)
        assert caught.value.path.startswith(str(folder))
    assert (losses + train(trainer, 5), bits(trainer.params())) == undisturbed(5)


MISMATCHES = {
    "more": ({"new": np.ones(1)}, ADAM, "lacks 'new'"),
    "fewer": ({"in": {"w": np.ones((3, 5))}}, ADAM, "has 'in.b' too"),
    "shape": ({"out": np.ones((2, 5))}, ADAM, r"'out' is .*5, ?2.*2, ?5"),
    "dtype": ({"out": np.ones((5, 2), np.float32)}, ADAM, "'out' is .*64.*32"),
    "optimizer": ({}, ol.optim.SGD(0.1, 0.9), "Adam.*velocity"),
}


@pytest.mark.parametrize("name", MISMATCHES)
def test_another_models_checkpoint_is_refused(sim, original, name):
    change, optimizer, message = MISMATCHES[name]
    trainer = ol.Trainer(sim, loss, weights() | change, optimizer)
    with pytest.raises(ol.CheckpointError, match=f"does not match.*{message}"):
        trainer.load(original)
    assert (trainer.steps, bits(trainer.params())) == (0, bits(weights() | change))


def test_a_bad_checkpoint_replaces_no_device(sim, saved):
    trainer = trainer_on(sim)
    train(trainer, 1)
    sim.kill(0)
    shard(saved).unlink()
    with pytest.raises(ol.CheckpointError):
        trainer.load(saved)
    assert trainer.load(saved / "nothing", missing_ok=True) is None
    with pytest.raises(ol.DeviceLostError):
        _ = sim.devices[0].scope


def test_missing_ok_excuses_only_a_checkpoint_that_is_not_there(sim, saved, tmp_path):
    trainer = trainer_on(sim)
    with pytest.raises(ol.CheckpointError, match="is no checkpoint"):
        trainer.load(tmp_path / "nothing")
    with pytest.raises(ol.CheckpointError, match="is a file"):
        trainer.load(manifest(saved), missing_ok=True)
    shard(saved).unlink()
    with pytest.raises(ol.CheckpointError, match="is missing"):
        trainer.load(saved, missing_ok=True)
    manifest(saved).unlink()  # as a crash in the first save leaves it
    for folder in (saved, tmp_path, tmp_path / "nothing"):
        assert trainer.load(folder, missing_ok=True) is None


@pytest.mark.parametrize("name", ["manifest.json", "manifest.json/inside"])
@pytest.mark.parametrize("text", ['{"name": "app"}', "// with a comment\n{}"], ids=["json", "text"])
def test_a_manifest_of_someone_elses_is_not_overwritten(sim, tmp_path, name, text):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text(text)
    with pytest.raises(ol.CheckpointError, match="stays as it is"):
        trainer_on(sim).save(tmp_path)
    assert files(tmp_path) == {name: text.encode()}


def test_a_damaged_checkpoint_may_be_overwritten_but_a_file_may_not(sim, saved):
    manifest(saved).write_text("{")
    trainer = trainer_on(sim)
    with pytest.raises(ol.CheckpointError, match="cannot be made a folder"):
        trainer.save(manifest(saved))
    assert manifest(saved).read_text() == "{"
    trainer.save(saved, extra=0)
    assert steps_of_whole(trainer, saved) == 0
