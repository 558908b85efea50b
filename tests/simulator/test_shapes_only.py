"""A simulator of shapes: it agrees with real numbers, and takes models of any size."""

import math
import tracemalloc

import numpy as np
import pytest
from pytest import approx

import oarlock as ol
from oarlock.devices.base import tree
from tests.simulator.losses import CASES, RAGGED, WEIGHTS, X, counted, pooled
from tests.simulator.models import mlp, mlp_loss

H100 = ol.Topology.preset("8xH100")


def specs(values):
    def spec(x):
        return ol.Spec(x.shape, x.dtype) if isinstance(x, np.ndarray) else x

    return tree.map_leaves(spec, values)


def as_given(batch):
    return [x if isinstance(x, ol.LoDTensor) else specs(x) for x in batch]


def assert_alike(hollow, real, slack):
    assert hollow.step_time == approx(real.step_time, rel=0.03)
    assert hollow.peak_memory == approx(real.peak_memory, rel=0.02, abs=slack)
    assert hollow.link_bytes == approx(real.link_bytes, rel=0.02, abs=slack)


@pytest.mark.parametrize("name", CASES)
def test_a_step_costs_the_same_as_with_real_numbers(name):
    loss, batch, options = CASES[name]

    def report(shapes_only, weights, batch):
        count = 2 * options.get("replicas", 1)
        with ol.Simulator(count, topology=ol.Topology(), shapes_only=shapes_only) as sim:
            trainer = ol.Trainer(sim, loss, weights, ol.optim.Adam(0.1), microbatches=2, **options)
            losses = [trainer.step(*batch) for _ in range(2)]
            assert (math.isnan(losses[1]), trainer.steps) == (shapes_only, 2)
            return sim.report()

    hollow, real = report(True, specs(WEIGHTS), as_given(batch)), report(False, WEIGHTS, batch)
    assert_alike(hollow, real, 700 if batch[0] is RAGGED else 64)  # real offsets are pickled


@pytest.mark.oarlock(devices=4, shapes_only=True)
class TestResults:
    @pytest.mark.parametrize("name", CASES)
    def test_gradients_and_parameters_are_specs(self, sim, name):
        loss, batch, options = CASES[name]
        trainer = ol.Trainer(
            sim, loss, specs(WEIGHTS), ol.optim.SGD(0.1), microbatches=2, **options
        )
        _, gradients = trainer.gradients(*as_given(batch))
        assert [getattr(g, "height", None) or g.shape[0] for g in gradients] == [8, 8]
        assert trainer.params() == specs(WEIGHTS)

    @pytest.mark.parametrize("split", [(1, 1), (3, 1), (5, 2)], ids=str)
    def test_outputs_have_the_plain_calls_types(self, sim, split):
        def fn(w, x):
            y = mlp(w, x)
            return {"rows": y, "columns": y.T, "sum": y.sum(0), "max": y.max(), "once": w[0] * 2}

        pipe = ol.Pipeline(sim, fn, specs(WEIGHTS), microbatches=split[0], replicas=split[1])
        plain = {k: ol.Spec(v.shape, v.dtype) for k, v in fn(WEIGHTS, X).items()}
        assert pipe(specs(X)) == pipe(X) == plain

    def test_a_mean_comes_back(self, sim):
        result = ol.Pipeline(sim, counted, specs(WEIGHTS), microbatches=2)(specs(X))
        assert result.total == ol.Spec((), float)

    def test_a_lod_tensor_comes_back_with_its_shape(self, sim):
        result = ol.Pipeline(sim, mlp, specs(WEIGHTS), microbatches=2)(RAGGED)
        assert result.data.shape == X.shape

    def test_a_lod_tensor_may_hold_a_spec(self, sim):
        x = ol.LoDTensor(ol.Spec((2**30, 8), float), [[0, 2**29, 2**30]])
        ol.Trainer(sim, pooled, specs(WEIGHTS), ol.optim.SGD(0.1), microbatches=2).step(x)
        assert sim.report().peak_memory["cpu:0"] > 2**36

    def test_whole_arguments_and_pieces_may_be_specs(self, sim):
        pipe = ol.Pipeline(sim, lambda x, w: x @ w, microbatches=2)
        pieces = ol.Microbatches([ol.Spec((rows, 8), "f4") for rows in (3, 5)])
        assert pipe(pieces, ol.whole(ol.Spec((8, 2), "f4"))) == ol.Spec((8, 2), "f4")

    def test_a_result_can_be_the_next_calls_argument(self, sim):
        pipe = ol.Pipeline(sim, mlp, specs(WEIGHTS), microbatches=2)
        assert list(pipe.map([pipe(specs(X))] * 2)) == [specs(X)] * 2

    def test_no_op_is_called(self, sim):
        never = ol.op(lambda x: 1 / 0, out=lambda x: x, cost=7)
        assert ol.Pipeline(sim, never)(specs(X)) == specs(X)
        assert sim.report().step_time == approx(7, abs=0.01)

    def test_a_hand_built_graph_runs(self, sim):
        class Same(ol.OpHandle):
            def infer(self, spec):
                return spec

        graph = ol.Graph()
        graph.add(Same(), [graph.input("x", specs(X))], "y", stage=1)
        assert sim.run(graph, {"x": specs(X)}, "y") == specs(X)

    def test_a_spec_needs_all_its_sizes(self, sim):
        with pytest.raises(ol.OarlockError, match="needs every size"):
            ol.Pipeline(sim, np.sin)(ol.Spec((None, 2), float))

    def test_a_device_can_be_killed(self, sim):
        sim.kill(0, at="B")
        with pytest.raises(ol.DeviceLostError):
            ol.Trainer(sim, mlp_loss, specs(WEIGHTS), ol.optim.SGD(0.1)).step(specs(X))


def test_with_real_numbers_a_spec_is_refused_with_the_way_out(sim):
    with pytest.raises(ol.OarlockError, match="shapes_only"):
        ol.Pipeline(sim, mlp, WEIGHTS)(specs(X))
    with pytest.raises(ol.OarlockError, match="shapes_only"):
        ol.Trainer(sim, mlp_loss, specs(WEIGHTS), ol.optim.SGD(0.1)).step(X)


@pytest.mark.parametrize("name", ["chain", "sharded", "embedded replicas", "tied", "branched"])
def test_a_model_of_terabytes_takes_no_memory_here(name):
    loss, batch, options = CASES[name]
    width, rows = 2**20, 2**24
    weights = [ol.Spec((width, width), "f2")] * 2
    batch = [ol.Spec((rows, width), "f2") if x.ndim > 1 else ol.Spec((rows,), int) for x in batch]
    tracemalloc.start()
    try:
        with ol.Simulator(4, topology=H100, shapes_only=True) as sim:
            trainer = ol.Trainer(sim, loss, weights, ol.optim.AdamW(0.1), microbatches=2, **options)
            trainer.step(*batch)
            report = sim.report()
        assert tracemalloc.get_traced_memory()[1] < 2**23
    finally:
        tracemalloc.stop()
    assert max(report.peak_memory.values()) > 2**43
    assert not report.fits
    assert "does not fit" in str(report)


@pytest.mark.parametrize(("devices", "fits"), [(4, False), (16, True)])
def test_a_model_fits_once_it_has_enough_devices(devices, fits):
    weights, rows = [ol.Spec((2**16, 2**16), "f2")] * 16, 2**16  # 8 GiB each
    with ol.Simulator(devices, topology=H100, shapes_only=True) as sim:
        trainer = ol.Trainer(sim, mlp_loss, weights, ol.optim.SGD(0.1), microbatches=32)
        trainer.step(ol.Spec((rows, 2**16), "f2"))
        report = sim.report()
    assert report.fits is fits
    ideal = 6 * rows * 16 * 2**32 / (devices * H100.chip.half_flops)
    assert 1 < report.step_time / ideal < 2.2
