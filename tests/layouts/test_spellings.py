"""However a model is written, its layout keeps its result and saves memory."""

import numpy as np
import pytest

import oarlock as ol
from tests.layouts.models import assert_trees_close

SHARDS = {"replicas": 4, "shard_parameters": True}
PREPARED = {
    "transposed": lambda layer: layer["w"].T,
    "converted": lambda layer: layer["w"].astype(np.float16).astype(np.float32),
    "quantised": lambda layer: layer["codes"].astype(np.float32) * layer["a"][:, 0],
    "with an adapter": lambda layer: ol.stop_gradient(layer["w"]) + layer["a"] @ layer["a"].T,
}


def preparing_up_front(how):
    def loss(params, x):
        for w in [*map(PREPARED[how], params.values())]:
            x = np.tanh(x @ w)
        return np.mean(x[x[:, 0] > -2] ** 2)  # whose gradient needs a size that the loss does not

    return loss


def layers(count, width, make):
    types = {"w": (width, np.float32), "codes": (width, np.int8), "a": (2, np.float32)}
    return {n: {k: make((width, m), t) for k, (m, t) in types.items()} for n in range(count)}


@pytest.mark.parametrize("how", PREPARED)
def test_weights_that_are_prepared_up_front_are_held_a_few_at_a_time(how):
    def peak(devices, **layout):
        with ol.Simulator(devices, shapes_only=True) as sim:
            model = preparing_up_front(how), layers(24, 512, ol.Spec), ol.optim.Adam(0.1)
            ol.Trainer(sim, *model, **layout).step(np.ones((4, 512), "f"))
            return max(sim.report().peak_memory.values())

    assert peak(4, **SHARDS) < 0.3 * peak(1)


@pytest.mark.parametrize("how", PREPARED)
def test_they_train_as_on_one_device(how):
    rng = np.random.default_rng(0)
    params = layers(
        2, 33, lambda shape, t: (rng.normal(size=shape) / (1 + 4 * (t != np.int8))).astype(t)
    )
    x = rng.normal(size=(5, 33)).astype(np.float32)

    def run(devices, **layout):
        model = preparing_up_front(how), params, ol.optim.SGD(0.1)
        (trainer := ol.Trainer(ol.Simulator(devices), *model, **layout)).step(x)
        return trainer.params()[0]

    assert_trees_close(run(4, **SHARDS), run(1), 1e-4)


def test_explain_names_what_a_loop_keeps_whole():
    def model(p, x):
        return ol.scan(lambda h, w: (np.tanh(h @ w), None), x @ p["first"], p["stack"])[0]

    params = {"first": np.ones((8, 8)), "stack": np.ones((3, 8, 8))}
    pipe = ol.Pipeline(ol.Simulator(2), model, params, tensor_parallel=2)
    pipe(np.ones((2, 8)))
    assert "split: first on axis 1\nwhole: stack, for scan" in pipe.explain()


@pytest.mark.parametrize("layout", [{"tensor_parallel": 2}, {"shard_parameters": True}], ids=str)
def test_check_tries_the_layout_that_it_is_given(monkeypatch, layout):
    def check():
        options = {"microbatches": 1, "replicas": 2, "schedules": "1f1b", "seeds": 1, **layout}
        w, x = np.arange(1024.0).reshape(32, 32) / 1e4, np.ones((4, 32))
        return ol.testing.check(lambda w, x: np.mean(np.sin(x @ w)), x, params=w, **options)

    assert check() == 2
    monkeypatch.setattr("oarlock.program.program.part_of", lambda x, at: at.of(2 * x) if at else x)
    with pytest.raises(AssertionError, match=next(iter(layout))):
        check()
