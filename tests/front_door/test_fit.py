"""`fit` does what a plain loop does, whatever happens to it."""

import itertools
import os
import re
import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import oarlock as ol
from tests.front_door.saved_runs import (
    ADAM,
    batch,
    bits,
    files,
    loss,
    train,
    trainer_on,
    undisturbed,
    weights,
)
from tests.processes import Script

pytestmark = pytest.mark.oarlock(devices=2)
STEPS = 7


class Loader:
    def __init__(self, batches):
        self.batches = batches

    def __iter__(self):
        yield from self.batches


class Dataset:
    def __getitem__(self, number):
        return [*map(batch, range(STEPS))][number]


def in_one_array():
    buffer = batch(0)
    for number in range(STEPS):
        buffer[...] = batch(number)
        yield buffer


SOURCES = {
    "function": lambda: (batch, STEPS),
    "list": lambda: ([(batch(n),) for n in range(STEPS)], None),
    "array": lambda: (np.array([*map(batch, range(STEPS + 2))]), STEPS),
    "loader": lambda: (Loader([*map(batch, range(STEPS))]), None),
    "dataset": lambda: (Dataset(), None),
    "endless iterator": lambda: (map(batch, itertools.count()), STEPS),
    "iterator that reuses its array": lambda: (in_one_array(), None),
    "loader around an iterator": lambda: (Loader(map(batch, range(STEPS))), None),
}


def fit(trainer, source="function", **options):
    batches, steps = SOURCES[source]()
    return trainer.fit(batches, **{"steps": steps, "every": 3, "progress": False} | options)


def kept(folder):
    return sorted(int(path.name.removeprefix("step-")) for path in folder.glob("step-*"))


def signal_at(step, number):
    return lambda steps, _: steps == step and signal.raise_signal(number)


@pytest.mark.parametrize("source", SOURCES)
def test_fit_is_the_plain_loop(sim, source):
    trainer = trainer_on(sim)
    assert (fit(trainer, source), bits(trainer.params())) == undisturbed(STEPS)


@pytest.mark.parametrize("source", SOURCES)
def test_fit_carries_on_after_lost_devices(sim, tmp_path, source, caplog):
    trainer = trainer_on(sim)
    sim.kill(0, step=2, at="B")
    sim.kill(1, step=5, at="update")
    sim.kill(0, step=STEPS, at="save")  # when the batches have run out
    losses = fit(trainer, source, checkpoint=tmp_path)
    assert (losses, bits(trainer.params())) == undisturbed(STEPS)
    assert re.findall(r"restart (\d) of at most 3: device cpu:(\d)", caplog.text) == [
        ("1", "0"),
        ("2", "1"),
        ("3", "0"),
    ]


@pytest.mark.parametrize("source", SOURCES)
def test_fit_resumes_at_the_right_batch_after_ctrl_c(sim, tmp_path, source):
    def interrupt(steps, _):
        if steps == 5:
            raise KeyboardInterrupt

    before = signal.getsignal(signal.SIGTERM)
    with pytest.raises(KeyboardInterrupt):
        fit(trainer_on(sim), source, checkpoint=tmp_path, progress=interrupt)
    assert (kept(tmp_path), signal.getsignal(signal.SIGTERM)) == ([0, 3, 5], before)
    trainer, (losses, params) = trainer_on(sim), undisturbed(STEPS)
    assert fit(trainer, source, checkpoint=tmp_path) == losses[5:]
    assert bits(trainer.params()) == params


@pytest.mark.oarlock(devices=4, seeds=6)
def test_fit_survives_kills_at_any_time(sim, tmp_path, caplog):
    options = {"replicas": 2, "shard_optimizer": True, "microbatches": 2}
    calm, rng = ol.Simulator(4), np.random.default_rng(sim.seed)
    reference, trainer = trainer_on(calm, **options), trainer_on(sim, **options)
    expected = train(reference, STEPS), bits(reference.params())
    for moment in rng.uniform(0, calm.now / 2, 4):
        sim.kill(rng.integers(4), after=moment)
    losses = fit(trainer, checkpoint=tmp_path, every=2, restarts=4)
    assert (losses, bits(trainer.params())) == expected
    assert "restart 1 " in caplog.text


@pytest.mark.parametrize("wrap", [list, Loader, np.array], ids=["list", "loader", "array"])
def test_what_can_be_repeated_is_repeated_up_to_steps(sim, tmp_path, wrap):
    batches, expected = wrap([*map(batch, range(3))]), train(trainer_on(sim), 8, cycled)
    options = {"checkpoint": tmp_path, "progress": False}
    assert trainer_on(sim).fit(batches, steps=4, **options) == expected[:4]
    assert trainer_on(sim).fit(batches, steps=8, **options) == expected[4:]


def cycled(number):
    return batch(number % 3)


def test_a_restart_repeats_the_batches_of_a_loader_that_shuffles(sim, tmp_path):
    class Shuffling:
        def __init__(self):
            self.rng = np.random.default_rng(0)

        def __iter__(self):
            return map(batch, self.rng.permutation(4))

    expected = trainer_on(sim).fit(Shuffling(), steps=STEPS, progress=False)
    with ol.Simulator(2) as shaky:
        shaky.kill(1, step=5)
        options = {"steps": STEPS, "checkpoint": tmp_path, "every": 3, "progress": False}
        assert trainer_on(shaky).fit(Shuffling(), **options) == expected


def test_too_few_batches_are_an_error(sim):
    trainer = trainer_on(sim)
    for batches, steps in [(iter([]), None), (batch, 0)]:
        assert trainer.fit(batches, steps=steps) == []
    for batches, count in [([], 0), (Loader([]), 0), (map(batch, range(2)), 2)]:
        with pytest.raises(ValueError, match=f"ended after {count} of steps=5"):
            trainer.fit(batches, steps=5)
    assert bits(trainer.params()) == undisturbed(2)[1]


def test_an_iterator_that_is_used_up_is_no_second_epoch(sim):
    trainer, batches = trainer_on(sim), map(batch, range(2))
    trainer.fit(batches)
    with pytest.raises(ValueError, match="used up"):
        trainer.fit(batches)


def test_a_trainer_that_has_taken_steps_counts_its_batches_from_there(sim, tmp_path):
    def later(number):
        return batch(2 + number)

    first, second = trainer_on(sim), trainer_on(sim)
    train(first, 2), train(second, 2)
    first.fit(later, steps=2, checkpoint=tmp_path, progress=False)
    second.fit(later, steps=5, checkpoint=tmp_path, progress=False)
    assert bits(second.params()) == undisturbed(STEPS)[1]


def test_a_finished_fit_says_that_it_has_nothing_to_do(sim, tmp_path, caplog):
    fit(trainer_on(sim), checkpoint=tmp_path)
    before, trainer = files(tmp_path), trainer_on(sim)
    assert caplog.text == ""
    assert fit(trainer, checkpoint=tmp_path) == []
    assert "has had 7 batches already" in caplog.text
    assert (files(tmp_path), bits(trainer.params())) == (before, undisturbed(STEPS)[1])


@pytest.mark.parametrize(("keep", "steps"), [(1, [7]), (3, [3, 6, 7]), (None, [0, 3, 6, 7])])
def test_the_last_few_checkpoints_are_kept(sim, tmp_path, keep, steps):
    (tmp_path / "log.txt").write_text("mine")
    trainer = trainer_on(sim)
    fit(trainer, checkpoint=tmp_path, keep=keep)
    assert (kept(tmp_path), (tmp_path / "log.txt").read_text()) == (steps, "mine")
    assert trainer.load(tmp_path / f"step-{steps[0]:08}") == {"batches": steps[0]}
    assert trainer.load(tmp_path) == {"batches": 7}


def test_an_old_checkpoint_goes_without_the_users_files_in_it(sim, tmp_path):
    def note(steps, _):
        if steps == 3:
            (tmp_path / "step-00000003" / "sample.txt").write_text("mine")

    fit(trainer_on(sim), checkpoint=tmp_path, keep=1, progress=note)
    assert files(tmp_path / "step-00000003") == {"sample.txt": b"mine"}


@pytest.mark.parametrize("url", ["memory://{}/lr[0.1]", "simplecache::memory://{}"])
def test_fit_at_a_url(sim, tmp_path, url):
    trainer, url = trainer_on(sim), url.format(tmp_path)
    sim.kill(1, step=4)
    assert (fit(trainer, checkpoint=url, keep=1), bits(trainer.params())) == undisturbed(STEPS)
    assert trainer.load(f"{url}/step-00000006", missing_ok=True) is None
    assert trainer.load(url) == {"batches": 7}


@pytest.mark.parametrize("restarts", [0, 2])
def test_restarts_are_limited(sim, tmp_path, restarts):
    trainer = trainer_on(sim)
    for step in range(restarts + 1):
        sim.kill(0, step=step + 3)
    with pytest.raises(ol.DeviceLostError):
        fit(trainer, checkpoint=tmp_path, restarts=restarts)
    assert trainer.steps == restarts + 3
    assert fit(trainer, checkpoint=tmp_path) == undisturbed(STEPS)[0][3:]


def test_without_a_folder_there_is_no_restart(sim):
    trainer = trainer_on(sim)
    sim.kill(0, step=1)
    with pytest.raises(ol.DeviceLostError):
        fit(trainer)


def test_a_source_that_dies_with_a_device_is_not_taken_for_finished(sim, tmp_path):
    trainer, pipe = trainer_on(sim), ol.Pipeline(sim, lambda x: x + 0, restarts=0)
    options = {"checkpoint": tmp_path, "progress": lambda steps, _: steps == 2 and sim.kill(0)}
    with pytest.raises(ol.OarlockError, match="needs batch 2 again"):
        trainer.fit((pipe(batch(n)) for n in range(STEPS)), every=2, **options)


def test_an_ops_error_is_no_reason_to_restart(sim, tmp_path, caplog):
    trainer = ol.Trainer(sim, lambda w, ids: np.mean(w[ids]), np.ones(3), ADAM)
    with pytest.raises(ol.OpError):
        trainer.fit(np.array([[2], [3]]), checkpoint=tmp_path, progress=False)
    assert (trainer.steps, caplog.text) == (1, "")


@pytest.mark.parametrize("gpu", [0, 2])
@pytest.mark.parametrize("when", [{"step": 4}, {"after": 0}], ids=["in a step", "from the start"])
def test_fit_carries_on_after_a_stuck_device(tmp_path, caplog, gpu, when):
    sim = ol.Simulator(2, gpu=gpu)
    trainer = trainer_on(sim, deadline=10)
    sim.slow(0, 1e9, **when)
    losses = fit(trainer, checkpoint=tmp_path, restarts=1)
    assert (losses, bits(trainer.params())) == undisturbed(STEPS)
    assert "deadline of 10 s" in caplog.text


def test_a_damaged_checkpoint_is_passed_over_but_not_all_of_them(sim, tmp_path, caplog):
    fit(trainer_on(sim), checkpoint=tmp_path, keep=2)
    (tmp_path / "step-00000009").mkdir()  # a save that was cut short
    (tmp_path / "step-00000007" / "manifest.json").write_text("{")
    trainer, (losses, params) = trainer_on(sim), undisturbed(STEPS)
    with pytest.raises(ol.CheckpointError, match="step-00000007"):
        trainer.load(tmp_path)
    assert (fit(trainer, checkpoint=tmp_path), bits(trainer.params())) == (losses[6:], params)
    assert re.search("passing over .*step-00000007", caplog.text)
    before = files(tmp_path)
    other_model = ol.Trainer(sim, loss, weights() | {"new": np.ones(1)}, ADAM)
    with pytest.raises(ol.CheckpointError, match=r"step-00000007.*lacks 'new'"):
        fit(other_model, checkpoint=tmp_path)
    assert files(tmp_path) == before


def test_progress_is_printed_or_passed_on(sim, capsys):
    losses, seen = undisturbed(STEPS)[0], []
    fit(trainer_on(sim), progress=lambda *facts: seen.append(facts))
    assert (seen, capsys.readouterr().err) == ([*enumerate(losses, 1)], "")
    fit(trainer_on(sim), progress=True)
    first, *_, last = capsys.readouterr().err.splitlines()
    assert first.startswith(f"step 1: loss {losses[0]:.6g}, ")
    assert last.startswith(f"step 7: loss {losses[6]:.6g}, ")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batches": (batch(0), batch(1))}, "looks like one"),
        ({"batches": {"x": batch(0)}}, "looks like one"),
        ({"batches": 5}, "iterable or a function"),
        ({"batches": batch}, "pass steps="),
        ({"steps": -1}, "steps"),
        ({"every": 0}, "every"),
        ({"keep": 0}, "keep"),
        ({"restarts": 1.5}, "restarts"),
        ({"progress": "yes"}, "progress"),
        ({"checkpoint": True}, "a path or a URL"),
    ],
)
def test_bad_arguments_are_refused(sim, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        trainer_on(sim).fit(**{"batches": [batch(0)]} | options)


def test_a_checkpoint_is_no_folder_for_fit(sim, tmp_path):
    trainer = trainer_on(sim)
    trainer.save(tmp_path)
    with pytest.raises(ol.CheckpointError, match="is a checkpoint itself"):
        fit(trainer, checkpoint=tmp_path)


def test_fit_runs_on_any_thread(sim, tmp_path):
    with ThreadPoolExecutor(1) as pool:
        losses = pool.submit(fit, trainer_on(sim), checkpoint=tmp_path).result()
    assert losses == undisturbed(STEPS)[0]


def test_the_programs_own_handler_gets_sigterm_after_the_save(sim, tmp_path):
    seen = []
    before = signal.signal(signal.SIGTERM, lambda *_: seen.append(kept(tmp_path)))
    try:
        losses = fit(trainer_on(sim), checkpoint=tmp_path, progress=signal_at(4, signal.SIGTERM))
    finally:
        signal.signal(signal.SIGTERM, before)
    assert (seen, losses) == ([[0, 3, 4]], undisturbed(4)[0])


@pytest.mark.parametrize("kind", ["sim", "actors"])
def test_sigterm_saves_and_another_process_goes_on(sim, tmp_path, kind):
    source = """
        import itertools, sys
        import oarlock as ol
        from tests.front_door.saved_runs import batch, trainer_on

        def wait(steps, loss):
            if steps == 4:
                print("waiting")
                input()

        with ol.Simulator(2) if sys.argv[2] == "sim" else ol.Cluster(cpu=2) as cluster:
            batches = map(batch, itertools.count())
            trainer_on(cluster).fit(batches, checkpoint=sys.argv[1], progress=wait)
    """
    with Script(source, tmp_path, kind) as script:
        assert script.line() == "waiting"
        script.descendants()
        os.killpg(script.process.pid, signal.SIGTERM)  # as `timeout` and Slurm do
        script.proceed()
        assert script.status() == (143 if kind == "sim" else 15)  # Ray has a handler of its own
        assert "SIGTERM: ending, with step 4 saved" in script.errors()
        assert "Traceback" not in script.errors()
    trainer, (losses, params) = trainer_on(sim), undisturbed(STEPS)
    assert fit(trainer, "endless iterator", checkpoint=tmp_path) == losses[4:]
    assert bits(trainer.params()) == params
