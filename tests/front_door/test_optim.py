import numpy as np
import pytest

import oarlock as ol

START = {"weight": np.array([1.0, -2.0]), "bias": np.array(0.5)}
TARGETS = np.array([[3.0, 1.0], [0.0, -1.0], [2.0, 2.0]])


def loss(params, target):
    with ol.stage(0):
        error = params["weight"] - target
    with ol.stage(1):
        return np.mean((error + params["bias"]) ** 2)


def gradients(params):
    error = 2 * (params["weight"] - TARGETS + params["bias"]) / TARGETS.size
    return {"weight": error.sum(0), "bias": error.sum()}


def sgd(lr, momentum=0.0, decay=0.0):
    def update(p, g, state, step):
        state["v"] = momentum * state.get("v", 0) + g + decay * p
        return p - (lr(step - 1) if callable(lr) else lr) * state["v"]

    return update


def adam(lr, betas=(0.9, 0.999), eps=1e-8, decay=0.0, shrink=0.0):
    def update(p, g, state, step):
        g = g + decay * p
        m = state["m"] = betas[0] * state.get("m", 0) + (1 - betas[0]) * g
        v = state["v"] = betas[1] * state.get("v", 0) + (1 - betas[1]) * g * g
        m, v = m / (1 - betas[0] ** step), v / (1 - betas[1] ** step)
        return p * (1 - lr * shrink * p.ndim) - lr * m / (np.sqrt(v) + eps)

    return update


def matrices_only(path, leaf):
    return path == "weight" and leaf.ndim == 1


@pytest.mark.parametrize(
    ("optimizer", "update"),
    [
        (ol.optim.SGD(0.1), sgd(0.1)),
        (ol.optim.SGD(0.1, 0.9, weight_decay=0.2), sgd(0.1, 0.9, 0.2)),
        (ol.optim.SGD(lambda step: 0.1 * step), sgd(lambda step: 0.1 * step)),
        (ol.optim.Adam(0.1), adam(0.1)),
        (ol.optim.Adam(0.1, betas=(0.5, 0.6), eps=0.1), adam(0.1, (0.5, 0.6), 0.1)),
        (ol.optim.Adam(0.1, weight_decay=0.3), adam(0.1, decay=0.3)),
        (ol.optim.AdamW(0.1, decay=matrices_only), adam(0.1, shrink=0.01)),
        (ol.optim.AdamW(0.1, 0.5, decay=matrices_only), adam(0.1, shrink=0.5)),
    ],
)
def test_updates_follow_the_textbook(cluster, optimizer, update):
    params, states = START, {name: {} for name in START}
    with ol.Trainer(cluster, loss, START, optimizer, microbatches=2) as trainer:
        for step in range(1, 6):
            assert trainer.step(TARGETS) == pytest.approx(loss(params, TARGETS))
            grads = gradients(params)
            params = {k: update(params[k], grads[k], states[k], step) for k in params}
        for name, value in trainer.params().items():
            np.testing.assert_allclose(value, params[name], rtol=1e-12)


@pytest.mark.parametrize("name", ["SGD", "Adam", "AdamW"])
def test_defaults_are_pytorchs(sim, name, torch):
    theirs = {key: torch.tensor(value, requires_grad=True) for key, value in START.items()}
    optimizer = getattr(torch.optim, name)(theirs.values(), lr=0.1)
    trainer = ol.Trainer(sim, loss, START, getattr(ol.optim, name)(0.1), clip_norm=1.0)
    for _ in range(10):
        optimizer.zero_grad()
        ((theirs["weight"] - torch.tensor(TARGETS) + theirs["bias"]) ** 2).mean().backward()
        torch.nn.utils.clip_grad_norm_(theirs.values(), 1.0)
        optimizer.step()
        trainer.step(TARGETS)
    for key, value in trainer.params().items():
        np.testing.assert_allclose(value, theirs[key].detach().numpy(), rtol=1e-10)


@pytest.mark.parametrize(
    "make",
    [
        lambda: ol.optim.SGD(-1),
        lambda: ol.optim.SGD("0.1"),
        lambda: ol.optim.SGD(float("nan")),
        lambda: ol.optim.Adam(0.1, betas=(0.9, 1.0)),
        lambda: ol.optim.AdamW(0.1, decay=0.1),
    ],
)
def test_bad_settings(make):
    with pytest.raises(ol.OarlockError) as caught:
        make()
    assert isinstance(caught.value, ValueError | TypeError)


def test_a_bucket_of_several_blocks_gets_the_bits_of_one_update(sim):
    optimizer = ol.optim.AdamW(0.1)
    param, grad = np.random.default_rng(0).normal(size=(2, 300_001))
    trainer = ol.Trainer(sim, np.dot, param, optimizer)
    state = {name: np.zeros_like(param) for name in optimizer.state_names}
    for step in (1, 2):
        trainer.step(ol.whole(grad))
        optimizer.update(param, grad.copy(), state, step, 0.1, 0.01)
    np.testing.assert_array_equal(trainer.params(), param)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("last", "moves"), [(1e30, True), (np.inf, False), (np.nan, False)])
def test_a_gradient_is_finite_though_its_square_is_not(sim, last, moves):
    start, sgd = np.ones(3, np.float32), ol.optim.SGD(1.0)
    trainer = ol.Trainer(sim, np.dot, start, sgd)
    trainer.step(ol.whole(np.array([1, 1, last], np.float32)))
    assert trainer.params()[0] == (0 if moves else 1)


@pytest.mark.parametrize("size", [3, 1 << 16])
@pytest.mark.parametrize("options", [{}, {"replicas": 2, "shard_optimizer": True}])
@pytest.mark.parametrize("kind", [ol.optim.SGD, ol.optim.AdamW])
def test_lr_scale_is_a_rate_for_each_parameter(cluster, tmp_path, kind, options, size):
    def loss(p, ids):
        return sum(np.mean(p[key] ** 2) for key in "abc") + np.mean(ol.embedding(p["t"], ids) ** 2)

    def trained(lr, **scale):
        params = {key: np.linspace(1, 2, size) for key in scales}
        optimizer = kind(lambda step: lr / (1 + step), weight_decay=0.1, **scale)
        with ol.Trainer(cluster, loss, params, optimizer, **options) as trainer:
            trainer.step(np.array([0, 2]))
            trainer.save(tmp_path), trainer.load(tmp_path)
            trainer.step(np.array([1, 2]))
            return trainer.params()

    scales = {"a": 1, "b": 0.25, "c": 0, "t": 0.25}
    got, slow = trained(0.5, lr_scale=lambda path, leaf: scales[path]), trained(0.125)
    for key in "bt":
        np.testing.assert_allclose(got[key], slow[key])
    assert (got["a"] < slow["a"]).all() and (got["c"] == np.linspace(1, 2, size)).all()


def test_a_bad_lr_scale_is_refused(sim):
    def trainer_with(optimizer):
        return ol.Trainer(sim, lambda p, x: np.mean(p["w"] * x), {"w": 1.0}, optimizer)

    with pytest.raises(TypeError, match="lr_scale must be a function"):
        ol.optim.SGD(0.1, lr_scale=0.5)
    with pytest.raises(TypeError, match="the lr_scale of w"):
        trainer_with(ol.optim.SGD(0.1, lr_scale=lambda path, leaf: None))
    trainer = trainer_with(optimizer := ol.optim.SGD(0.1))
    optimizer.lr_scale = lambda path, leaf: 2
    with pytest.raises(ValueError, match="lr_scale has changed"):
        trainer.step(np.ones(2))
