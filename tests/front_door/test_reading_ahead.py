"""`fit` reads the next batch while a step runs, and nothing else shows that it does."""

import itertools
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import oarlock as ol
from tests.front_door.saved_runs import batch, train, trainer_on, undisturbed
from tests.front_door.test_resuming import EXAMPLES, Stateful, counter, fit, names

pytestmark = pytest.mark.oarlock(devices=2)


def test_the_next_batch_is_read_before_the_step_ends(cluster, tmp_path):
    @ol.op(out=lambda x: x)
    def wait_for_next(x):
        for _ in range(2000):
            if (tmp_path / str(int(x[0]) + 1)).exists():
                return x
            time.sleep(0.01)
        raise TimeoutError

    def batches():
        for number in itertools.count():
            (tmp_path / str(number)).touch()
            if number == 3:
                return
            yield np.full(2, float(number))

    with ol.Trainer(cluster, lambda w, x: np.mean(w * wait_for_next(x)), 1.0, ol.optim.SGD(0)) as t:
        assert t.fit(batches(), progress=False) == [0, 1, 2]


@pytest.mark.parametrize("on_a_thread", [False, True])
def test_a_source_finds_the_trainer_as_the_last_step_left_it(cluster, on_a_thread):
    def run(train):
        def look(number):
            facts = [lambda: trainer.steps, lambda: trainer.grad_norm, lambda: trainer.params()]
            facts += [lambda: trainer.evaluate(batch(0))]
            seen.append(repr(facts[number % 4]()))
            return batch(number)

        seen = []
        options = {"replicas": 2, "shard_optimizer": True}
        with trainer_on(cluster, **options) as trainer, ThreadPoolExecutor(1) as pool:
            source = (lambda n: pool.submit(look, n).result(60)) if on_a_thread else look
            return train(trainer, source), seen

    plain = run(lambda trainer, source: train(trainer, 5, source))
    assert run(lambda trainer, source: trainer.fit(source, steps=5, progress=False)) == plain


def test_progress_may_choose_the_next_batch(sim):
    waiting = [batch(0)]
    options = {"steps": 4, "progress": lambda steps, _: waiting.append(batch(steps))}
    assert trainer_on(sim).fit(lambda _: waiting.pop(), **options) == undisturbed(4)[0]


def test_a_sources_error_waits_for_the_step(sim):
    trainer = trainer_on(sim)
    with pytest.raises(ZeroDivisionError):
        trainer.fit(batch(n) / (1 / (2 - n)) for n in range(5))
    assert trainer.steps == 2


def test_a_failed_step_loses_no_batch_but_its_own(sim):
    trainer, batches = counter(sim), iter([*EXAMPLES[:3], np.array([99]), *EXAMPLES[3:]])
    with pytest.raises(ol.OpError):
        fit(trainer, batches, None)
    assert fit(trainer, batches, None) == [1] * 8


@pytest.mark.parametrize("presses", [1, 2])
@pytest.mark.parametrize("is_same_trainer", [False, True])
def test_ctrl_c_saves_the_place_of_the_step(cluster, tmp_path, presses, is_same_trainer):
    class Interrupted(Stateful):
        def __iter__(self):
            for example in super().__iter__():
                for _ in range(presses if interrupts and self.served == 4 else 0):
                    signal.raise_signal(signal.SIGINT)
                yield example

    trainer, loader, interrupts = counter(cluster), Interrupted(), True
    with pytest.raises(KeyboardInterrupt):
        fit(trainer, loader, tmp_path)
    assert names(tmp_path) == ["step-0", "step-3"]
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    interrupts = False
    trainer, loader = (trainer, loader) if is_same_trainer else (counter(cluster), Interrupted())
    assert fit(trainer, loader, tmp_path) == [1] * 8
