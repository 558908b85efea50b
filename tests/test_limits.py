"""Past a limit, the refusal is quick and clear."""

import sys

import numpy as np
import pytest

import oarlock as ol
from oarlock.devices.base import limits
from tests.processes import Script

X = np.ones((2, 2))


def nested(depth):
    tree = X
    for _ in range(depth):
        tree = [tree]
    return tree


def circular():
    tree = {}
    tree["self"] = tree
    return tree


def branches(x, depth=-1):
    return ol.cond(x[:, 0] > 0, lambda x: branches(x, depth - 1), np.negative, x) if depth else x


def cells(x):
    def cell(state, _):
        return cells(state), None

    return ol.dynamic_rnn(cell, ol.LoDTensor(np.ones(2), [[0, 1, 2]]), np.ones((2, 2)))[0]


def far_stage(x):
    with ol.stage(10**12):
        return x + 1


def step(function, **options):
    def loss(params, x):
        return np.mean(function(x * params))

    return ol.Trainer(ol.Simulator(2), loss, 1.0, ol.optim.SGD(1), **options).step(X)


def call(*args, params=None, **options):
    return ol.Pipeline(ol.Simulator(2), lambda *x: x, params, **options)(*args)


def save(extra):
    ol.Trainer(ol.Simulator(1), max, X, ol.optim.SGD(1)).save("memory://limits", extra=extra)


TOO_MUCH = [
    ("devices", lambda: ol.Simulator(10**12)),
    ("devices", lambda: ol.Cluster(cpu=10**12)),
    ("devices", lambda: ol.Cluster(gpu=10**400)),
    ("threads", lambda: ol.Cluster(cpu=1, threads=10**30)),
    ("micro-batches", lambda: call(X, microbatches=10**12)),
    ("micro-batches", lambda: step(abs, microbatches=limits.MICROBATCHES.most, replicas=2)),
    ("micro-batches", lambda: ol.schedule("auto", 2, 10**12)),
    ("stages", lambda: ol.schedule("1f1b", 10**12, 1, costs=ol.Costs(1, 1, 1))),
    ("stages", lambda: ol.schedule("interleaved", 2, 2, chunks=10**12)),
    ("stages", lambda: step(far_stage, schedule="interleaved")),
    ("forward passes", lambda: ol.schedule("gpipe", 10**5, 10**5)),
    ("nested", lambda: call(nested(10**4))),
    ("nested", lambda: call(circular())),
    ("nested", lambda: call(X, params=circular())),
    ("nested", lambda: ol.Pipeline(ol.Simulator(1), lambda x: circular())(X)),
    ("nested", lambda: step(branches)),
    ("nested", lambda: step(cells)),
    ("nested", lambda: save(extra=circular())),
]


def test_too_much_is_refused_under_a_cap_on_memory_and_time():
    source = """
        import resource
        import psutil, oarlock as ol
        from tests.test_limits import TOO_MUCH

        resource.setrlimit(resource.RLIMIT_AS, [psutil.Process().memory_info().vms + 2**29] * 2)
        resource.setrlimit(resource.RLIMIT_CPU, [30] * 2)
        for _, ask in TOO_MUCH:
            try:
                print(ask())
            except ol.OarlockError as error:
                print(repr(str(error)))
    """
    with Script(source) as script:
        for what, _ in TOO_MUCH:
            assert what in (line := script.line()) and "limit" in line


@pytest.mark.parametrize("where", ["step", "fit"])
def test_too_many_arguments_are_refused_before_any_is_looked_at(sim, tmp_path, monkeypatch, where):
    class Untouchable:
        def __array__(self, *_, **__):
            raise AssertionError

        __reduce__ = __array__

    monkeypatch.setattr(limits, "ARGUMENTS", limits.ARGUMENTS._replace(most=3))
    trainer = ol.Trainer(sim, lambda w, x: w * len(x), 1.0, ol.optim.SGD(0))
    assert trainer.step(["text"] * 4) == 4
    with pytest.raises(ValueError, match="limit is 3 arrays and numbers"):
        batch = [Untouchable()] * 4
        trainer.step(batch) if where == "step" else trainer.fit(iter([batch]), checkpoint=tmp_path)


def test_every_depth_of_a_tree_works_or_is_refused():
    limit, outcomes = sys.getrecursionlimit(), []
    sys.setrecursionlimit(250)  # which makes this quick
    try:
        for depth in range(70, 250, 3):
            try:
                outcomes.append(len(call(nested(depth), params=nested(depth))) == 2)
            except ol.OarlockError as error:
                assert "nested more deeply" in str(error)
                outcomes.append(False)
    finally:
        sys.setrecursionlimit(limit)
    assert outcomes[0] and not outcomes[-1] and outcomes == sorted(outcomes, reverse=True)


@pytest.mark.parametrize(
    "options",
    [{"gpu": 1, "gpu_share": 1e-5}, {"cpu": 1, "resources": {"disk": 1e-5}}],
    ids=["share", "resource"],
)
def test_less_than_ray_can_count_is_refused(options):
    with pytest.raises(ol.OarlockError, match=r"0\.0001.*not 1e-05"):
        ol.Cluster(**options)


def test_a_private_ray_starts_no_more_devices_than_fit_into_memory(actors, monkeypatch):
    monkeypatch.setattr(limits, "PRIVATE_DEVICES", limits.PRIVATE_DEVICES._replace(most=2))
    with pytest.raises(ValueError, match="limit is 2 devices on a private Ray"):
        ol.Cluster(cpu=3)


def test_a_loop_without_end_is_refused_at_its_line(sim, monkeypatch):
    monkeypatch.setattr(limits, "OPS", limits.OPS._replace(most=100))

    def endless(x):
        while True:
            x = x + 1

    with pytest.raises(ol.TraceError, match=r"(?s)limit is 100 ops.*x = x \+ 1"):
        ol.Pipeline(sim, endless)(X)


def test_a_message_past_the_limit_is_refused_and_the_program_goes_on(actors, monkeypatch):
    pipe = ol.Pipeline(actors, ol.op(lambda x: len(str(x))))
    with pytest.raises(ValueError, match="bytes in a message"):
        pipe(np.broadcast_to(0.0, 1 << 45))
    monkeypatch.setattr(limits, "FRAME_BYTES", limits.FRAME_BYTES._replace(most=10**5))
    with pytest.raises(ValueError, match="not arrays of numbers"):
        pipe(bytes(10**5))
    assert pipe(b"") == 3
