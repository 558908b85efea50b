"""Virtual time, against the formulas of pipelines."""

import math
from dataclasses import replace

import numpy as np
import pytest
from pytest import approx

import oarlock as ol
from tests.simulator.models import FREE, INSTANT, free, taking, timed_chain, timed_loss

X = np.ones((8, 125))  # 1,000 bytes a row
GPU = replace(INSTANT, gpu=True)


def called(topology, fn, *batch, devices=2, **options):
    with ol.Simulator(devices, topology=topology) as sim:
        ol.Pipeline(sim, fn, **options)(*batch)
        return sim.report()


def timed_trainer(sim, *seconds, **options):
    weights = [np.ones(125)] * len(seconds)
    return ol.Trainer(sim, timed_loss(*seconds), weights, ol.optim.SGD(0.1), **options)


@pytest.mark.oarlock(devices=3, topology=FREE)
class TestFormulas:
    @pytest.mark.parametrize("microbatches", [1, 2, 8])
    @pytest.mark.parametrize("seconds", [(1, 1, 1), (1, 3, 2)], ids=str)
    def test_a_pipeline_fills_and_then_goes_at_its_slowest_stage(self, sim, seconds, microbatches):
        ol.Pipeline(sim, timed_chain(*seconds), microbatches=microbatches)(X)
        report, time = sim.report(), sum(seconds) + (microbatches - 1) * max(seconds)
        assert report.step_time == sim.now == time
        idle = [1 - microbatches * cost / time for cost in seconds]
        assert list(report.idle_share.values()) == approx(idle)

    @pytest.mark.parametrize("schedule", ["gpipe", "1f1b"])
    @pytest.mark.parametrize("microbatches", [1, 2, 8])
    def test_a_step_has_the_known_bubble(self, sim, schedule, microbatches):
        trainer = timed_trainer(sim, 1, 1, 1, microbatches=microbatches, schedule=schedule)
        for steps in (1, 2):
            trainer.step(X)
            report = sim.report()
            assert report.step_time == 2 * (microbatches + 2) == sim.now / steps
            assert list(report.idle_share.values()) == approx([2 / (microbatches + 2)] * 3)

    def test_stages_on_one_device_take_turns(self, sim):
        ol.Pipeline(sim, timed_chain(1, 2), microbatches=4, placement=[1, 1])(X)
        assert sim.report().step_time == 12
        assert sim.report().idle_share == {"cpu:0": 1, "cpu:1": 0, "cpu:2": 1}

    def test_replicas_share_the_rows(self, sim):
        ol.Pipeline(sim, timed_chain(lambda x: x.shape[0]), replicas=3)(X)
        assert sim.report().step_time == 3
        assert list(sim.report().idle_share.values()) == approx([0, 0, 1 / 3])

    def test_a_stream_of_calls_takes_its_slowest_stage_for_each(self, sim):
        list(ol.Pipeline(sim, timed_chain(1, 3, 2)).map([X] * 6, in_flight=4))
        assert (sim.now, sim.report().step_time) == (6 + 5 * 3, 3)
        assert list(sim.report().idle_share.values()) == approx([2 / 3, 0, 1 / 3])

    def test_a_submitted_call_runs_to_its_end_before_the_next(self, sim):
        pipe = ol.Pipeline(sim, timed_chain(1, 1, 1))
        assert all(pipe.submit(X).done() for _ in range(6))
        assert sim.now == 18

    def test_the_trace_has_each_run_at_its_time(self, sim):
        ol.Pipeline(sim, timed_chain(1, 2), microbatches=2, placement=[0, 1])(X)
        runs = {(e.device, e.microbatch): e[:2] for e in sim.trace if e.kind == "run"}
        assert runs == {
            ("cpu:0", 0): (0, 1),
            ("cpu:0", 1): (1, 2),
            ("cpu:1", 0): (1, 3),
            ("cpu:1", 1): (3, 5),
        }

    def test_the_report_is_still_the_steps_after_reading_parameters(self, sim):
        trainer = timed_trainer(sim, 1, 1, 1)
        trainer.step(X)
        before = sim.report()
        trainer.params()
        assert sim.devices[0].scope is not None
        assert sim.report() == before

    def test_a_branch_costs_by_its_rows_and_nothing_without_any(self, sim):
        per_row = taking(lambda x: x.shape[0])
        pipe = ol.Pipeline(sim, lambda x: ol.cond(x > 0, per_row, taking(100), x))
        for x, time in ((np.array([1.0, 1, -1]), 102), (np.ones(3), 3)):
            pipe(x)
            assert sim.report().step_time == time

    def test_a_cost_can_follow_a_size_that_the_data_decides(self, sim):
        pipe = ol.Pipeline(sim, lambda x: taking(lambda y: y.shape[0])(x[x > 0]))
        pipe(np.array([1.0, -1, 2, -2, -3]))
        assert sim.report().step_time == 2

    def test_a_cell_costs_once_for_each_step_of_the_longest_sequence(self, sim):
        def fn(x, init):
            return ol.dynamic_rnn(lambda h, x_t: (taking(1)(h + x_t),) * 2, x, init)[0]

        ol.Pipeline(sim, fn)(ol.LoDTensor(np.ones((12, 1)), [[0, 10, 11, 12]]), np.ones((3, 1)))
        assert sim.report().step_time == approx(10)

    def test_an_instance_and_a_handle_declare_costs_too(self, sim):
        @ol.op(out=lambda x: x, cost=2)
        class Same:
            def __call__(self, x):
                return x

        class Slow(ol.OpHandle):
            def run(self, x):
                return x

            def simulated_seconds(self, spec):
                return spec.shape[0]

        same = Same()
        ol.Pipeline(sim, lambda x: ol.bind(Slow(), same(x)))(X)
        assert sim.report().step_time == 10

    def test_a_cost_function_gets_keywords_and_constants_in_the_backward_pass_too(self, sim):
        scale = ol.op(
            lambda x, by, *, seconds: x * by,
            out=lambda x, by, seconds: x,
            grad=lambda g, x, by, seconds: (g * by, None),
            cost=lambda x, by, seconds: seconds * by,
        )
        loss = lambda w, x: np.mean(scale(w * x, 2, seconds=3))  # noqa: E731
        ol.Trainer(sim, loss, np.ones(125), ol.optim.SGD(0)).step(X)
        assert sim.report().step_time == 12

    @pytest.mark.parametrize("cost", [-1, math.nan, "slow"], ids=str)
    def test_a_bad_cost_is_refused(self, sim, cost):
        with pytest.raises(ol.OarlockError, match="cost must be"):
            taking(cost)
        with pytest.raises(ol.OarlockError, match="cost must be"):
            ol.Pipeline(sim, taking(lambda x: cost))(X)

    def test_there_is_no_report_before_a_call(self, sim):
        assert (sim.now, sim.trace) == (0, [])
        with pytest.raises(ol.OarlockError, match="before the first call"):
            sim.report()


@pytest.mark.parametrize("chip", [INSTANT, GPU], ids=["cpu", "gpu"])
def test_a_message_takes_its_latency_and_its_bytes_over_the_bandwidth(chip):
    report = called(free(chip, link=ol.Link(0.5, 1000)), timed_chain(1, 2), X)
    assert report.step_time == approx(1 + 0.5 + 8 + 2)
    a, b = report.idle_share
    assert report.link_bytes == {("driver", a): 8000, (a, b): 8000, (b, "driver"): 8000}


def test_a_gpus_transfers_queue_on_its_link_while_it_computes():
    report = called(free(GPU, link=ol.Link(0, 1000)), timed_chain(1, 1), X, microbatches=4)
    assert report.step_time == approx(1 + 4 * 2 + 1)


def test_only_edges_between_nodes_go_through_the_network():
    topology = free(per_node=2, link=ol.Link(1, math.inf), network=ol.Link(100, math.inf))
    chain = timed_chain(0, 0, 0, 0)
    assert called(topology, chain, X, devices=4).step_time == 1 + 100 + 1 + 100
    assert called(topology, chain, X, devices=4, placement=[0, 2, 3, 1]).step_time == 201
    with ol.Simulator(5, topology=topology) as sim:
        nodes = [device.node for device in sim.devices]
    assert [nodes.index(node) for node in nodes] == [0, 0, 2, 2, 4]


def test_senders_to_one_device_share_its_port():
    def fn(weights):
        parts = []
        for stage in range(1, 5):
            with ol.stage(stage):
                parts.append(weights[stage] * 2)
        with ol.stage(0):
            return np.sum(sum(parts))

    topology = free(per_node=1, network=ol.Link(0, X.nbytes))
    assert called(topology, fn, devices=5, params=[X] * 5).step_time == approx(4)


def test_the_clock_includes_the_last_update():
    with ol.Simulator(1, topology=free(replace(INSTANT, bandwidth=1000))) as sim:
        timed_trainer(sim, 1).step(X)
        assert sim.now == approx(sim.report().step_time) == approx(sim.trace[-1].end)


def test_the_driver_has_its_own_link_and_its_own_time():
    topology = free(host=ol.Link(0.25, 4000), call_time=10)
    assert called(topology, timed_chain(1), X, devices=1).step_time == approx(10 + 2 * 2.25 + 1)


@pytest.mark.parametrize(("dtype", "seconds"), [("f2", 1 / 8), ("f4", 1), ("f8", 2)])
def test_a_product_takes_its_flops(dtype, seconds):
    chip = replace(INSTANT, flops=2 * 3 * 5 * 7, half_flops=8 * 2 * 3 * 5 * 7)
    x, w = np.ones((3, 5), dtype), np.ones((5, 7), dtype)
    assert called(free(chip), lambda w, x: x @ w, x, params=w).step_time == approx(seconds)


PRODUCTS = {
    "batched": (lambda a, b: a @ b, (2, 3, 5), (2, 5, 7), 2 * 3 * 5 * 7),
    "vector": (lambda a, b: a @ b, (3, 5), (5,), 3 * 5),
    "dot": (np.dot, (3, 5), (5, 7), 3 * 5 * 7),
    "einsum": (lambda a, b: np.einsum("bij,bkj->bik", a, b), (2, 3, 5), (2, 7, 5), 2 * 3 * 5 * 7),
    "tensordot": (lambda a, b: np.tensordot(a, b, 2), (3, 2, 5), (2, 5, 7), 2 * 3 * 5 * 7),
}


@pytest.mark.parametrize("name", PRODUCTS)
def test_every_kind_of_product_counts_two_flops_for_each_term(name):
    fn, a, b, terms = PRODUCTS[name]
    report = called(free(replace(INSTANT, flops=1)), fn, np.ones(a, "f4"), np.ones(b, "f4"))
    assert report.step_time == 2 * terms


def test_memory_traffic_and_functions_take_time_and_views_take_none():
    chip = replace(INSTANT, bandwidth=8000, functions=100)
    assert called(free(chip), lambda x, y: x + y, X, X).step_time == approx(3)
    assert called(free(chip), np.tanh, X).step_time == approx(2 + 10)
    assert called(free(chip), lambda x: x.reshape(-1, 5).T[1:], X).step_time == 0


def test_each_chip_has_its_own_speed():
    chips = [replace(INSTANT, functions=1000), replace(GPU, functions=250)]

    def fn(x):
        for stage in range(2):
            with ol.stage(stage):
                x = np.tanh(x)
        return x

    assert called(free(chips), fn, X).idle_share == approx({"cpu:0": 0.8, "gpu:0": 0.2})


@pytest.mark.parametrize(("chip", "time"), [(INSTANT, 10 * 4), (GPU, 10 * 3)], ids=["cpu", "gpu"])
def test_a_gpus_host_launches_while_its_kernels_run(chip, time):
    def fn(x):
        for _ in range(10):
            x = taking(3)(x)
        return x

    report = called(free(replace(chip, op_time=1)), fn, X, devices=1)
    assert report.step_time == approx(time, abs=1)


def test_gradients_cross_each_link_as_activations_do():
    with ol.Simulator(3, topology=FREE) as sim:
        timed_trainer(sim, 1, 1, 1, microbatches=4).step(X)
        between = {ends: n for ends, n in sim.report().link_bytes.items() if "driver" not in ends}
    pairs = [("cpu:0", "cpu:1"), ("cpu:1", "cpu:2")]
    assert between == dict.fromkeys([*pairs, *(pair[::-1] for pair in pairs)], 8000)


@pytest.mark.parametrize("shard", [False, True])
def test_a_reduction_sends_twice_the_other_replicas_share(shard):
    with ol.Simulator(4, topology=FREE) as sim:
        loss, w = lambda w, x: np.mean(x @ w), np.ones((125, 1024))
        ol.Trainer(sim, loss, w, ol.optim.Adam(0.1), replicas=4, shard_optimizer=shard).step(X)
        links = sim.report().link_bytes.items()
    assert sum(n for (a, b), n in links if a == "cpu:1" and b != "driver") == 1.5 * w.nbytes


def test_jitter_spreads_times_around_their_mean():
    with ol.Simulator(1, topology=free(jitter=0.3)) as sim:
        ol.Pipeline(sim, timed_chain(1), microbatches=400)(np.ones(400))
        times = [e.end - e.start for e in sim.trace if e.kind == "run"]
    assert (np.mean(times), np.std(np.log(times))) == approx((1, 0.3), abs=0.05)


def test_a_report_reads_as_a_table():
    chip = replace(INSTANT, memory=2**20)
    lines = str(called(free(chip), timed_chain(1, 3), X)).splitlines()
    assert lines[0] == "a step takes 4,000.000 ms"
    assert lines[2].split() == ["cpu:0", "75%", "15.6", "KiB", "1.0", "MiB", "7.8", "KiB"]
    assert str(called(FREE, timed_chain(1), X, devices=20)).endswith("4 more, with no higher peak")
