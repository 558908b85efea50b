"""Parameters, gradients and optimizer state lie in fused buffers, and train as if they did not."""

import random

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import oarlock as ol

X = np.random.default_rng(0).normal(size=7) + 2
SHAPES = [(), (3,), (0,), (5, 7), (1,), (2, 0, 3), (2, 3, 4), (9,)]
LAYOUTS = [{}, {"replicas": 2}, {"replicas": 3, "shard_optimizer": True}]


def parameters(shapes=SHAPES, dtypes=(np.float64,)):
    rng = np.random.default_rng(1)
    return {
        f"p{i}": rng.normal(size=shape).astype(dtypes[i % len(dtypes)])
        for i, shape in enumerate(shapes)
    }


def loss(params, x, used=None):
    """The gradient of each parameter that is used is `cos(p) * mean(x)`."""
    return np.mean(x * sum(np.sum(np.sin(params[name])) for name in used or params))


class Textbook:
    """An optimizer's formulas, on one dense parameter at a time."""

    def __init__(self, optimizer, params, clip_norm=None):
        self.optimizer, self.clip_norm = optimizer, clip_norm
        self.params = {name: np.array(p, float) for name, p in params.items()}
        self.moments = {name: np.zeros((2, *p.shape)) for name, p in self.params.items()}
        self.steps = dict.fromkeys(params, 0)

    def step(self, grads, rows=None):
        """`rows` says, for some parameters, which part of them moves."""
        norm = np.sqrt(sum(np.sum(g**2) for g in grads.values()))
        scale = min(1, self.clip_norm / (norm + 1e-6)) if self.clip_norm else 1
        for name, g in grads.items():
            self.steps[name] += 1
            at, p, moments = (rows or {}).get(name, ...), self.params[name], self.moments[name]
            p[at], moments[0, at], moments[1, at] = self._update(
                name, p[at], np.asarray(g)[at] * scale, moments[0, at], moments[1, at]
            )

    def _update(self, name, p, g, m, v):
        rule, t = self.optimizer, self.steps[name]
        decay = rule.weight_decay * (rule.decay is None or rule.decay(name, self.params[name]))
        if isinstance(rule, ol.optim.AdamW):
            p = p * (1 - rule.lr * decay)
        else:
            g = g + decay * p
        if isinstance(rule, ol.optim.SGD):
            m = rule.momentum * m + g
            return p - rule.lr * m, m, v
        m, v = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g * g
        return p - rule.lr * m / (1 - 0.9**t) / (np.sqrt(v / (1 - 0.999**t)) + rule.eps), m, v

    def check(self, trainer, atol=1e-10):
        for name, value in trainer.params().items():
            assert value.shape == self.params[name].shape
            assert_allclose(value, self.params[name], rtol=0, atol=atol, err_msg=name)


def step_both(trainer, textbook, used=None, x=X):
    trainer.step(x, ol.static(used))
    params = textbook.params
    textbook.step({name: np.cos(params[name]) * x.mean() for name in used or params})


def matrices(path, leaf):
    return leaf.ndim > 1


OPTIMIZERS = [
    ol.optim.SGD(0.1),
    ol.optim.SGD(0.1, 0.9, weight_decay=0.2, decay=matrices),
    ol.optim.Adam(0.1, weight_decay=0.3, decay=lambda path, leaf: path in ("p1", "p6")),
    ol.optim.AdamW(0.1, 0.5, decay=matrices),
]


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_any_shapes_and_selective_decay_follow_the_textbook(sim, optimizer, layout):
    trainer = ol.Trainer(sim, loss, parameters(), optimizer, clip_norm=5.0, **layout)
    textbook = Textbook(optimizer, parameters(), 5.0)
    for _ in range(3):
        step_both(trainer, textbook)
    textbook.check(trainer)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_mixed_dtypes_keep_their_own(cluster, layout):
    params = parameters(dtypes=(np.float32, np.float64, np.float32))
    textbook = Textbook(OPTIMIZERS[3], params)
    with ol.Trainer(cluster, loss, params, OPTIMIZERS[3], microbatches=2, **layout) as trainer:
        for _ in range(3):
            step_both(trainer, textbook)
        textbook.check(trainer, atol=1e-5)
        for found in (trainer.params(), trainer.gradients(X)[1]):
            assert [(v.dtype, v.shape) for v in found.values()] == [
                (v.dtype, v.shape) for v in params.values()
            ]


@pytest.mark.parametrize("layout", LAYOUTS[:2])
def test_the_size_of_the_buckets_changes_no_bit(sim, layout):
    def bits(size):
        trainer = ol.Trainer(sim, loss, parameters(), OPTIMIZERS[3], bucket_bytes=size, **layout)
        losses = [trainer.step(X) for _ in range(3)]
        return losses, [value.tobytes() for value in trainer.params().values()]

    assert bits(0) == bits(100) == bits(1 << 22)


@pytest.mark.parametrize("shapes", [[(0,)], [(0,), (2, 0)], [()], [(), (0,)]])
def test_a_bucket_with_fewer_numbers_than_replicas(sim, shapes):
    params, optimizer = parameters(shapes), OPTIMIZERS[3]
    trainer = ol.Trainer(
        sim, loss, params, optimizer, replicas=4, shard_optimizer=True, clip_norm=1
    )
    textbook = Textbook(optimizer, params, 1)
    for _ in range(2):
        step_both(trainer, textbook)
    textbook.check(trainer)


@pytest.mark.parametrize("bucket_bytes", [0, 1 << 22])
def test_parameters_of_any_strides_and_one_array_under_two_names(sim, bucket_bytes):
    w = np.arange(12.0).reshape(3, 4)
    params = {"a": w, "again": w, "t": w.T, "cut": w[::-1, ::2], "b": np.broadcast_to(1.0, (2, 2))}
    trainer = ol.Trainer(sim, loss, params, OPTIMIZERS[1], bucket_bytes=bucket_bytes)
    textbook = Textbook(OPTIMIZERS[1], params)
    for used in (None, ("a", "t", "cut")):
        step_both(trainer, textbook, used)
    textbook.check(trainer)
    assert_array_equal(w.ravel(), np.arange(12))


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize(("dtype", "eps"), [(np.float16, 1e-8), (np.float64, 0)])
def test_the_room_between_parameters_is_no_cause_for_a_warning(sim, dtype, eps):
    params = {"a": np.zeros(3, dtype), "b": np.zeros(2, dtype)}
    trainer = ol.Trainer(sim, loss, params, ol.optim.Adam(0.1, eps=eps))
    trainer.step(X)
    assert_allclose(np.concatenate([*trainer.params().values()]), -0.1, atol=1e-3)


def test_parameters_and_their_state_are_views_of_one_buffer_each(sim):
    params = parameters([(), (3,), (5, 7), (2, 3)])
    trainer = ol.Trainer(sim, loss, params, ol.optim.Adam(0.1))
    trainer.step(X)
    trainer.params()
    # `device.scope` is a copy, in which nothing is a view.
    (program,) = sim._world.devices[0]._worker._programs.values()
    kinds = [[program.scope[name] for name in params]]
    kinds += [
        [program.scope[f"{name}@state"][key] for name in params] for key in ("mean", "square")
    ]
    for views in kinds:
        assert [view.shape for view in views] == [p.shape for p in params.values()]
        assert views[0].base is not None
        assert all(view.base is views[0].base for view in views)
    assert len({id(views[0].base) for views in kinds}) == 3


def test_what_the_caller_was_given_does_not_change_with_the_buffers(cluster):
    with ol.Trainer(cluster, loss, parameters(), OPTIMIZERS[1], replicas=2) as trainer:
        trainer.step(X)
        given = [*trainer.params().values(), *trainer.gradients(X)[1].values()]
        kept = [value.copy() for value in given]
        trainer.step(X * 2)
        after = trainer.gradients(X)[0]
        for value, copy in zip(given, kept, strict=True):
            assert_array_equal(value, copy)
            value[...] = np.nan
        assert trainer.step(X) == after


@pytest.mark.parametrize("layout", LAYOUTS)
def test_kernels_and_messages_do_not_grow_with_the_parameters(sim, monkeypatch, layout):
    def work(count, **options):
        params = parameters([(3,)] * count)
        trainer = ol.Trainer(sim, loss, params, ol.optim.Adam(0.1), **layout, **options)
        updates.clear()
        trainer.step(X)
        plans = trainer.explain()
        trainer.gradients(X)  # by which time every device has made its update
        return len(updates), plans.count("\nsend "), plans.count("\napply ")

    updates, replicas = [], layout.get("replicas", 1)
    monkeypatch.setattr(ol.optim.Adam, "update", lambda *_: updates.append(None))
    few = work(2)
    assert work(40) == few
    assert few[0] == replicas
    assert work(5, bucket_bytes=0)[0] == 5 * replicas


def check_changing_use(cluster, seed):
    chance = random.Random(seed)
    optimizer, layout = OPTIMIZERS[1 + seed % 3], LAYOUTS[seed // 3 % 3]
    params, clip_norm = parameters(), chance.choice([None, 2.0])
    textbook = Textbook(optimizer, params, clip_norm)
    options = {"clip_norm": clip_norm, "bucket_bytes": chance.choice([200, 1 << 22]), **layout}
    uses = [tuple(chance.sample(sorted(params), count)) for count in (6, 2, 4)]
    with ol.Trainer(cluster, loss, params, optimizer, **options) as trainer:
        for used in [*uses, uses[0], None, uses[1]]:
            before = trainer.params()
            step_both(trainer, textbook, used)
            textbook.check(trainer)
            for name, value in trainer.params().items():
                assert name in (used or params) or value.tobytes() == before[name].tobytes()
        scope = cluster.devices[0].scope
        assert {name: scope[f"{name}@state"]["step"] for name in params} == textbook.steps
        grads = trainer.gradients(X, ol.static(("p1",)))[1]
        assert [name for name, grad in grads.items() if grad.any()] == ["p1"]


@pytest.mark.parametrize("seed", range(9))
def test_a_parameter_is_updated_and_counted_only_in_steps_that_use_it(sim, seed):
    check_changing_use(sim, seed)


def test_the_same_on_actors(actors):
    check_changing_use(actors, 7)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_step_after_a_failed_one_and_after_a_look_at_the_gradients(sim, layout):
    @ol.op(out=lambda x: x, rowwise=True)
    def positive(x):
        if np.any(x < 0):
            raise ValueError("negative")
        return x

    def checked(params, x, used):
        return loss(params, positive(x), used)

    trainer = ol.Trainer(sim, checked, parameters(), OPTIMIZERS[3], microbatches=2, **layout)
    textbook = Textbook(OPTIMIZERS[3], parameters())
    for _ in range(2):
        with pytest.raises(ol.OpError, match="negative"):
            trainer.step(np.append(np.full(6, np.nan), -1), None)
        textbook.check(trainer)
        trainer.gradients(X * np.nan, None)
        step_both(trainer, textbook)
    textbook.check(trainer)


@pytest.mark.parametrize("replicas", [1, 2, 3, 4])
def test_a_sharded_optimizer_holds_its_share_of_the_state_and_gives_the_same_bits(replicas):
    def loss(p, x):
        return np.mean(np.tanh(x @ p["w"] + p["b"]) * p["gain"])

    def held(scope):
        return sum(scope[f"{name}@state"]["mean"].size for name in params)

    def run(shard):
        options = {"replicas": replicas, "shard_optimizer": shard}
        with ol.Trainer(sim, loss, params, ol.optim.Adam(0.1), **options) as trainer:
            seen = []
            for _ in range(3):
                trainer.step(x)
                value, grads = trainer.gradients(x)
                assert value == pytest.approx(loss(trainer.params(), x))
                seen += [leaf.tobytes() for leaf in (*grads.values(), *trainer.params().values())]
            return seen, [held(device.scope) for device in sim.devices]

    sim, x = ol.Simulator(replicas), np.random.default_rng(2).normal(size=(11, 3))
    params = {"w": np.linspace(-1, 1, 303).reshape(3, 101), "b": np.zeros(101), "gain": 2.0}
    (whole, all_state), (sharded, shares) = run(False), run(True)
    assert sharded == whole
    assert (all_state, sum(shares)) == ([405] * replicas, 405)
    assert max(shares) <= 405 / replicas + 16


@pytest.mark.parametrize(("size", "error"), [(-1, ValueError), (1.5, TypeError), ("1", TypeError)])
def test_bad_bucket_sizes(sim, size, error):
    with pytest.raises(error, match="bucket_bytes"):
        ol.Trainer(sim, loss, parameters(), OPTIMIZERS[0], bucket_bytes=size)
