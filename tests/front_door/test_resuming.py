"""Which folder `fit` takes for its own run, and where in the data it goes on."""

import shutil
import signal
from pathlib import Path

import numpy as np
import pytest

import oarlock as ol
from tests.front_door.saved_runs import files

pytestmark = pytest.mark.oarlock(devices=2)
SGD = ol.optim.SGD
EXAMPLES = list(np.arange(8).reshape(8, 1))
VERSION_1 = Path(__file__).parent / "version_1"


def counter(cluster, start=0.0, optimizer=None, weight=1, **options):
    """Its parameter i counts the steps on example i."""
    start = start if isinstance(start, ol.Lazy) else np.full(8, start)
    optimizer = optimizer or SGD(1.0)
    return ol.Trainer(cluster, lambda w, i: -weight * np.sum(w[i]), start, optimizer, **options)


def fit(trainer, batches, folder, **options):
    trainer.fit(batches, checkpoint=folder, **{"progress": False} | options)
    return trainer.params().tolist()


def names(folder):
    return sorted(path.name.replace("0000000", "") for path in folder.iterdir())


class Shuffled:
    def __init__(self):
        self.rng = np.random.default_rng(0)

    def __iter__(self):
        return iter(self.rng.permutation(EXAMPLES))


class Stateful:
    """Only its state can bring its order back."""

    def __init__(self):
        self.order, self.served = [], 0

    def __iter__(self):
        self.order = self.order or [*np.random.default_rng().permutation(8)]
        while self.order:
            self.served += 1
            yield np.array([self.order.pop()])

    def state_dict(self):
        return {0: tuple(self.order)}

    def load_state_dict(self, state):
        self.order = [*state[0]]


class Sampled:
    def __init__(self):
        self.sampler, self.epoch, self.told = self, 0, []

    def set_epoch(self, epoch):
        self.epoch = epoch
        self.told.append(epoch)

    def __iter__(self):
        return iter(np.random.default_rng(self.epoch).permutation(EXAMPLES))


@pytest.mark.parametrize(
    ("other", "reason"),
    [
        ({"start": 100.0}, "other parameters"),
        ({"seed": 1}, "seed was 0"),
        ({"optimizer": SGD(0.5)}, "lr was 1.0"),
        ({"optimizer": SGD(1.0, weight_decay=0.1)}, "weight_decay"),
        ({"clip_norm": 5}, "clip_norm"),
        ({"weight": 2}, "first step had"),
        ({"weight": 2, "microbatches": 2}, "first step had"),
    ],
)
def test_another_experiments_folder_is_refused(sim, tmp_path, other, reason):
    fit(counter(sim), EXAMPLES, tmp_path, steps=2)
    before, trainer = files(tmp_path), counter(sim, **other)
    with pytest.raises(ol.CheckpointError, match=f'{reason}.*resume="always"'):
        fit(trainer, EXAMPLES, tmp_path)
    assert (files(tmp_path), trainer.steps) == (before, 0)
    assert trainer.params()[0] == other.get("start", 0)
    assert fit(trainer, EXAMPLES, tmp_path, steps=3, resume="always")[0] > 0.8
    fit(again := counter(sim, **other), EXAMPLES, tmp_path, steps=4)
    assert (trainer.steps, again.steps) == (3, 4)


def test_marked_code_resumes_under_another_split(sim, tmp_path):
    def loss(w, x):
        with ol.per_microbatch():
            return np.mean(w * x) * len(x)

    for steps in (1, 2):
        trainer = ol.Trainer(sim, loss, 1.0, SGD(0), microbatches=steps)
        assert trainer.fit([np.ones(4)], steps=steps, checkpoint=tmp_path) == [4 / steps]


def test_other_lazy_parameters_and_another_schedule_are_refused(cluster, tmp_path):
    def run(make, slope, steps):
        start, optimizer = ol.Lazy(8, float, lambda: make(8)), SGD(lambda step: 1 + slope * step)
        return fit(counter(cluster, start, optimizer), EXAMPLES, tmp_path, steps=steps)

    run(np.zeros, 1, 2)
    with pytest.raises(ol.CheckpointError, match="first step had"):
        run(np.ones, 1, 4)
    with pytest.raises(ol.CheckpointError, match="last learning rate"):
        run(np.zeros, 2, 4)
    assert run(np.zeros, 1, 4)[:5] == [1, 2, 3, 4, 0]


@pytest.mark.parametrize(
    "batches", [EXAMPLES[::-1], [EXAMPLES[0], *EXAMPLES[2:]], np.arange(8).reshape(4, 2)]
)
def test_other_batches_are_not_skipped(sim, tmp_path, batches):
    fit(counter(sim), EXAMPLES, tmp_path, steps=2)
    with pytest.raises(ol.CheckpointError, match=r'batch.*resume="always"'):
        fit(counter(sim), batches, tmp_path)


def test_a_function_that_draws_from_a_seeded_generator_resumes(sim, tmp_path):
    def run(folder, steps):
        rng = np.random.default_rng(0)
        return fit(counter(sim), lambda _: rng.choice(8, 1), tmp_path / folder, steps=steps)

    run("a", 4)
    sim.kill(0, step=6)
    assert run("a", 8) == run("b", 8)


@pytest.mark.parametrize("wrap", [list, iter])
def test_a_second_fit_takes_all_of_new_data(cluster, tmp_path, wrap):
    trainer = counter(cluster)
    fit(trainer, wrap(EXAMPLES[:2]), tmp_path)
    assert fit(trainer, wrap(EXAMPLES[2:]), tmp_path) == [1] * 8
    with pytest.raises(ol.OarlockError, match="nothing left to do"):
        fit(trainer, wrap(EXAMPLES[2:]), tmp_path)


@pytest.mark.parametrize("make", [EXAMPLES.copy, EXAMPLES.__iter__, Shuffled, Stateful, Sampled])
def test_one_source_may_be_taken_in_several_fits(sim, tmp_path, make):
    trainer, source = counter(sim), make()
    for steps in (3, 5):
        assert sum(fit(trainer, source, tmp_path, steps=steps)) == steps
    assert fit(trainer, source, tmp_path) == [1] * 8


def test_a_script_with_several_fits_can_be_run_again(sim, tmp_path):
    for ends in [(2, 4, 5), (2, 4, 6, 8)]:
        trainer = counter(sim)
        for steps in ends:
            fit(trainer, EXAMPLES, tmp_path, steps=steps)
    assert trainer.params().tolist() == [1] * 8


@pytest.mark.parametrize("is_applied", [False, True])
@pytest.mark.parametrize("make", [EXAMPLES.copy, EXAMPLES.__iter__, Stateful])
def test_an_interrupted_step_has_its_batch_once(sim, tmp_path, monkeypatch, is_applied, make):
    def interrupted(batch):
        if trainer.steps < 3:
            return step(batch)
        is_applied and step(batch)
        raise KeyboardInterrupt

    trainer, source = counter(sim), make()
    step = trainer.step
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(trainer, "step", interrupted)
        fit(trainer, source, tmp_path)
    assert fit(trainer, source, tmp_path) == [1] * 8


def test_steps_taken_by_hand_stay(sim, tmp_path):
    trainer = counter(sim)
    fit(trainer, EXAMPLES[:2], tmp_path)
    trainer.step(EXAMPLES[7])
    assert fit(trainer, EXAMPLES[:2], tmp_path, steps=4) == [2, 2, 0, 0, 0, 0, 0, 1]


@pytest.mark.parametrize("url", ["{}", "memory://{}"])
def test_a_rollback_holds_and_what_it_undoes_can_still_be_loaded(sim, tmp_path, url):
    trainer, url, good = counter(sim), url.format(tmp_path), EXAMPLES[:2] + EXAMPLES[6:]
    fit(trainer, EXAMPLES[:6], url, every=2)
    trainer.load(f"{url}/step-00000002")
    fit(trainer, good, url, steps=3)
    assert fit(counter(sim), good, url) == [1, 1, 0, 0, 0, 0, 1, 1]
    assert trainer.load(f"{url}/undone-1-step-00000006") == {"batches": 6}


@pytest.mark.parametrize("is_lost", [False, True])
def test_a_rollback_by_progress_outlasts_a_restart(sim, tmp_path, is_lost):
    def roll_back(steps, _):
        if steps == 7 and optimizer.lr == 1:
            trainer.load(tmp_path / "step-00000002")
            optimizer.lr = 2.0
            is_lost and sim.kill(0, step=3)

    trainer = counter(sim, optimizer=(optimizer := SGD(1.0)))
    assert fit(trainer, EXAMPLES, tmp_path, every=2, progress=roll_back) == [1, 1] + [2] * 6
    assert trainer.load(tmp_path / "undone-1-step-00000006") == {"batches": 6}


def test_a_rollback_skips_nothing_in_an_iterator(sim, tmp_path):
    trainer, source = counter(sim), iter(EXAMPLES)
    fit(trainer, source, tmp_path, steps=4, every=2)
    trainer.load(tmp_path / "step-00000002")
    assert fit(trainer, source, tmp_path) == [1, 1, 0, 0, 1, 1, 1, 1]


def test_a_save_by_the_source_counts_the_batch_of_the_running_step(sim, tmp_path):
    def source():
        yield from EXAMPLES[:3]
        trainer.save(tmp_path / "epoch")
        yield from EXAMPLES[3:]

    fit(trainer := counter(sim), source(), tmp_path / "run")
    trainer = counter(sim)
    trainer.load(tmp_path / "epoch")
    assert fit(trainer, EXAMPLES, tmp_path / "run") == [1] * 8


@pytest.mark.parametrize("every", [3, 100])
def test_a_rate_that_the_source_sets_outlasts_a_restart(sim, tmp_path, every):
    def source():
        for start in range(0, 8, 2):
            yield from EXAMPLES[start : start + 2]
            optimizer.lr *= 2

    sim.kill(0, step=5)
    trainer = counter(sim, optimizer=(optimizer := SGD(1.0)))
    assert fit(trainer, source(), tmp_path, every=every) == [1, 1, 2, 2, 4, 4, 8, 8]


@pytest.mark.parametrize("is_rerun", [False, True])
def test_a_rate_that_the_source_doubles_at_ctrl_c_is_doubled_once(sim, tmp_path, is_rerun):
    def script(interrupts):
        def source(optimizer):
            yield from EXAMPLES[:4]
            optimizer.lr *= 2
            interrupts and signal.raise_signal(signal.SIGINT)
            yield from EXAMPLES[4:]

        return counter(sim, optimizer=(optimizer := SGD(1.0))), source(optimizer)

    first = script(interrupts=True)
    with pytest.raises(KeyboardInterrupt):
        fit(*first, tmp_path)
    assert fit(*(script(interrupts=False) if is_rerun else first), tmp_path) == [1] * 4 + [2] * 4


def test_a_script_that_starts_from_a_checkpoint_resumes(sim, tmp_path):
    counter(sim, 5.0).save(tmp_path / "base")
    for steps, taken in [(3, 3), (8, 5)]:
        trainer = counter(sim, float(steps))
        trainer.load(tmp_path / "base")
        assert len(trainer.fit(EXAMPLES, steps=steps, checkpoint=tmp_path / "run")) == taken
    assert trainer.params().tolist() == [6] * 8


def test_a_trainer_from_elsewhere_keeps_its_weights(sim, tmp_path):
    fit(counter(sim), EXAMPLES, tmp_path, steps=2, keep=1)
    trainer = counter(sim)
    trainer.step(EXAMPLES[7])
    with pytest.raises(ol.CheckpointError, match="no part of"):
        fit(trainer, EXAMPLES[:1], tmp_path)
    assert fit(trainer, EXAMPLES[:1], tmp_path, resume="always") == [1, 0, 0, 0, 0, 0, 0, 1]
    assert names(tmp_path) == ["step-1", "step-2", "undone-1-step-2"]


@pytest.mark.parametrize("stop", [3, 8, 11])
def test_a_loader_goes_on_from_its_state(sim, tmp_path, stop):
    fit(counter(sim), Stateful(), tmp_path, steps=stop)
    assert fit(counter(sim), loader := Stateful(), tmp_path, steps=16) == [2] * 8
    assert loader.served <= 16 - stop + 3


@pytest.mark.parametrize("is_loaded", [False, True])
def test_a_state_is_not_given_to_a_loader_of_other_data(sim, tmp_path, is_loaded):
    class Reversed(Stateful):
        def __iter__(self):
            return (7 - example for example in super().__iter__())

    def loader(kind, first):
        made = type("Loader", (kind,), {})()
        made.order = [*range(8)][:: 1 if first else -1]
        return made

    fit(counter(sim), loader(Stateful, 1), tmp_path, steps=3)
    trainer = counter(sim)
    is_loaded and trainer.load(tmp_path)
    with pytest.raises(ol.CheckpointError, match="other batches"):
        fit(trainer, loader(Reversed, 1), tmp_path)
    with pytest.raises(ol.CheckpointError, match="first step had"):
        fit(counter(sim, weight=2), loader(Stateful, 1), tmp_path)
    assert fit(trainer, loader(Stateful, 0), tmp_path) == [1] * 8


def test_a_loader_gets_its_state_back_after_a_lost_device(sim, tmp_path):
    trainer = counter(sim)
    sim.kill(0, step=5)
    assert fit(trainer, Stateful(), tmp_path, every=3) == [1] * 8
    assert fit(counter(sim), Stateful(), tmp_path) == [1] * 8


def test_a_sampler_is_told_each_epoch(sim, tmp_path):
    trainer, loader = counter(sim), Sampled()
    whole = fit(trainer, loader, None, steps=12)
    fit(trainer, loader, None)
    loader.epoch = 7
    fit(trainer, loader, None)
    assert loader.told == [0, 1, 2, 7]
    fit(counter(sim), loader := Sampled(), tmp_path, steps=10)
    assert fit(counter(sim), loader, tmp_path, steps=12) == whole


def test_a_data_loader_has_a_new_order_in_each_epoch(sim, tmp_path, torch):
    def run(steps):
        sampler = torch.utils.data.DistributedSampler(EXAMPLES, num_replicas=1, rank=0)
        loader = torch.utils.data.DataLoader(EXAMPLES, 1, sampler=sampler)
        return fit(counter(sim), loader, tmp_path, steps=steps)

    first, later = run(4), run(12)
    assert (np.array(later) - 1).tolist() != first
    assert run(16) == [2] * 8


@pytest.mark.parametrize("crashes", [False, True])
def test_a_rate_that_progress_lowers_survives(sim, tmp_path, crashes):
    def run(steps):
        def halve(*_):
            optimizer.lr /= 2

        trainer = counter(sim, optimizer=(optimizer := SGD(1.0)))
        return fit(trainer, EXAMPLES, tmp_path, steps=steps, every=2, progress=halve)

    run(4) if crashes else sim.kill(0, step=3)
    assert run(8) == [0.5**n for n in range(8)]


def test_a_folder_of_version_1_resumes(cluster, tmp_path):
    def loss(p, x):
        return np.mean((ol.dropout(x, 0.25) @ p["w"] + p["b"] - 1) ** 2)

    def run(steps):
        trainer = ol.Trainer(cluster, loss, {"w": np.ones(3), "b": 0.5}, ol.optim.Adam(0.1))
        batches = (np.arange(12.0).reshape(4, 3) / 10 - n / 4 for n in range(7))
        return trainer.fit(batches, steps=steps, checkpoint=folder, progress=False)

    # Release 0.1.0 wrote it after four steps with seed 3, and had these losses when it went on.
    folder = shutil.copytree(VERSION_1 / "fit", tmp_path / "run")
    expected = [2.865649005136401, 2.8954647575279044, 3.0964020981806315]
    assert run(6) + run(7) == pytest.approx(expected, rel=1e-12)
