"""A checkpoint holds the state of ops, and the optimizer's settings that have been changed."""

from collections import deque

import numpy as np
import pytest

import oarlock as ol
from tests.front_door.saved_runs import batch, bits, trainer_on
from tests.front_door.stateful import Count

pytestmark = pytest.mark.oarlock(devices=2)
SGD, X = ol.optim.SGD, np.ones(2)


def linear(w, x):
    return np.mean(w * x)


def with_op(cluster, op):
    return ol.Trainer(cluster, lambda w, x: linear(w, op(x)), 1.0, SGD(0))


@ol.op(out=lambda x: x)
class Noisy:
    def __init__(self):
        self.rng, self.recent = np.random.default_rng(), deque(maxlen=2)
        self.function = lambda x: x

    def __call__(self, x):
        self.recent.append(self.rng.normal())
        return self.function(x) * sum(self.recent)


@ol.op(out=lambda x: x)
class Reader:
    def __init__(self):
        self.numbers = (n for n in range(99))

    def __call__(self, x):
        return x * next(self.numbers)


@ol.op(out=lambda x: x)
class Seeker:
    def __init__(self):
        self.load_state_dict(0)

    def __call__(self, x):
        self.at = next(self.numbers) + 1
        return x * self.at

    def state_dict(self):
        return self.at

    def load_state_dict(self, at):
        self.at, self.numbers = at, (n for n in range(at, 99))


@pytest.mark.parametrize("kind", [Count, Noisy, Seeker], ids=["count", "noisy", "seeker"])
def test_an_ops_state_is_saved(cluster, tmp_path, kind):
    first, second, third = (with_op(cluster, kind()) for _ in range(3))
    first.step(X), first.step(X)
    first.save(tmp_path / "a")
    expected = [first.step(X), first.step(X)]
    second.load(tmp_path / "a")
    second.save(tmp_path / "b")  # before any trace has shown the instance
    third.load(tmp_path / "b")
    first.load(tmp_path / "a")
    for trainer in (first, second, third):
        assert trainer.evaluate(X) == expected[0]
        assert [trainer.step(X), trainer.step(X)] == expected


def test_instances_of_one_class_keep_their_own_states(sim, tmp_path):
    def make(count=2):
        ops = [Count() for _ in range(count)]
        return with_op(sim, lambda x: ops[0](ops[0](x)) + 100 * sum(op(x) for op in ops[1:]))

    first, second, other = make(), make(), make(3)
    first.step(X)
    first.save(tmp_path)
    second.load(tmp_path), other.load(tmp_path)
    assert second.step(X) == first.step(X) == 212
    with pytest.raises(ValueError, match="2 instances of Count"):
        other.step(X)


def test_fit_restarts_with_an_ops_state(sim, tmp_path):
    trainer = with_op(sim, Count())
    sim.kill(0, step=3)
    assert trainer.fit([X] * 5, checkpoint=tmp_path, every=2) == [1, 2, 3, 4, 5]
    assert with_op(sim, Count()).fit([X] * 7, checkpoint=tmp_path) == [6, 7]


def test_state_that_cannot_be_saved_ends_a_fit_at_once(sim, tmp_path):
    trainer = with_op(sim, Reader())
    with pytest.raises(ol.CheckpointError, match=r"Reader\.numbers.*state_dict"):
        trainer.fit([X] * 50, checkpoint=tmp_path)
    assert trainer.steps == 1


@pytest.mark.parametrize(
    ("make", "name", "value"),
    [
        (SGD, "weight_decay", 0.5),
        (SGD, "momentum", 0.5),
        (lambda lr: SGD(lr, 0.9), "momentum", 0.0),
        (ol.optim.Adam, "betas", (0.5, 0.6)),
        (ol.optim.AdamW, "eps", 0.1),
    ],
)
@pytest.mark.parametrize("options", [{}, {"replicas": 2, "shard_optimizer": True}])
def test_a_changed_setting_holds_from_the_next_step(sim, tmp_path, make, name, value, options):
    optimizer = make(0.1)
    trainers = [ol.Trainer(sim, linear, X, own, **options) for own in (optimizer, make(0.1))]
    param, state = X.copy(), {}
    for step in (1, 2, 3):
        if step == 2:
            setattr(optimizer, name, value)
            trainers[0].save(tmp_path)
            trainers[1].load(tmp_path)
        state = {key: state.get(key, np.zeros(2)) for key in optimizer.state_names}
        optimizer.update(param, X * step / 2, state, step, 0.1, optimizer.weight_decay)
        for trainer in trainers[:step]:
            trainer.step(np.full((2, 2), float(step)))
            np.testing.assert_allclose(trainer.params(), param)


def test_a_setting_may_change_at_every_step(cluster):
    trainer = ol.Trainer(cluster, linear, 1.0, optimizer := SGD(1.0))
    for step in range(12):
        optimizer.weight_decay = step / 100
        trainer.accumulate(0 * X)
        trainer.update()
    assert trainer.params() == pytest.approx(np.prod(1 - np.arange(12) / 100))
    optimizer.weight_decay = -1
    with pytest.raises(ValueError, match="weight_decay"):
        trainer.step(X)


def test_the_users_own_choice_of_a_setting_stands(sim, tmp_path):
    trainer = ol.Trainer(sim, linear, 0.0, first := SGD(1.0))
    first.lr = 0.01
    trainer.save(tmp_path)
    optimizers = [SGD(1.0), SGD(0.5), SGD(1.0)]
    trainers = [ol.Trainer(sim, linear, 0.0, optimizer) for optimizer in optimizers]
    optimizers[2].lr = 0.25
    for trainer in trainers:
        trainer.load(tmp_path)
    assert [optimizer.lr for optimizer in optimizers] == [0.01, 0.5, 0.25]


def test_a_function_that_was_assigned_must_be_assigned_again(sim, tmp_path):
    first, second = SGD(1.0), SGD(1.0)
    saver, loader = (ol.Trainer(sim, linear, 0.0, own) for own in (first, second))
    first.lr = lambda step: 0.5
    saver.save(tmp_path)
    with pytest.raises(ValueError, match=r"optimizer\.lr had been changed"):
        loader.load(tmp_path)
    second.lr = first.lr
    loader.load(tmp_path)
    loader.step(X)
    assert loader.params() == -0.5


@pytest.mark.parametrize("cache", ["blockcache", "filecache", "simplecache"])
def test_a_caching_url_gives_the_last_save(sim, tmp_path, cache):
    trainer, url = trainer_on(sim), f"{cache}::memory://{tmp_path}"
    for step in range(2):
        trainer.step(batch(step))
        trainer.save(url, extra=step)
        assert (other := trainer_on(sim)).load(url) == step
        assert bits(other.params()) == bits(trainer.params())


def test_an_evaluation_elsewhere_does_not_take_the_loaded_state(sim, tmp_path):
    @ol.op(out=lambda x: x)
    class Counter:
        calls = 0

        def __call__(self, x):
            self.calls += 1
            return x * self.calls

    def loss(w, x):
        with ol.stage(1):
            return np.mean(w * counter(x))

    counter = Counter()
    first, second = (ol.Trainer(sim, loss, 1.0, SGD(0)) for _ in range(2))
    first.step(X), first.save(tmp_path), second.load(tmp_path)
    assert second.evaluate(X, fn=lambda _, x: counter(x).mean()) == second.step(X) == 2


def test_an_optimizer_may_keep_nothing_on_itself(sim):
    class Counting(ol.optim.Optimizer):
        def __init__(self):
            super().__init__(0.1)
            self.calls = 0

        def update(self, param, grad, state, step, lr, decay):
            self.calls += 1
            return param - lr * grad / self.calls

    with pytest.raises(TypeError, match=r"changes self\.calls"):
        ol.Trainer(sim, linear, 1.0, Counting())


def test_no_checkpoint_goes_where_ray_would_delete_it(sim, tmp_path, monkeypatch):
    (copy := tmp_path / "runtime_resources/working_dir_files/_ray_pkg_0").mkdir(parents=True)
    monkeypatch.chdir(copy)
    trainer = ol.Trainer(sim, linear, 1.0, SGD(0.1))
    for write in (trainer.save, lambda path: trainer.fit([X], checkpoint=path)):
        with pytest.raises(ol.CheckpointError, match="Ray deletes"):
            write("run")
    assert trainer.steps == 0
