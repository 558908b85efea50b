"""How clusters start, are interrupted and end, and what they leave behind."""

import gc
import os
import random
import signal
import threading
import time
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor, wait
from unittest import mock

import numpy as np
import psutil
import pytest
import threadpoolctl

import oarlock as ol
from tests.processes import (
    DEADLINE,
    Gate,
    Script,
    descriptors,
    eventually,
    mapped_memfds,
    memfds,
    processes_of,
    running,
)

BIG = np.ones(20_000)  # travels through shared memory


def double(x):
    with ol.stage(0):
        h = x + x
    with ol.stage(1):
        return h * 1


def loss(params, x):
    for i, w in enumerate(params):
        with ol.stage(i):
            x = x + w
    return np.mean(x)


def counter(cluster):
    """A trainer each of whose parameters falls by 1 in a step."""
    return ol.Trainer(cluster, loss, [np.array(0.0)] * 2, ol.optim.SGD(1.0), microbatches=2)


def test_importing_and_simulating_load_neither_ray_nor_cupy():
    source = """
        import sys
        import numpy as np, oarlock as ol, oarlock.cli.commands

        ol.Pipeline(ol.Simulator(2), lambda x: x + 1)(np.ones(2))
        print(sorted({"ray", "cupy"} & sys.modules.keys()))
    """
    with Script(source) as script:
        assert script.line() == "[]"


def test_a_program_goes_on_after_ctrl_c_and_after_close_but_not_without_its_ray(tmp_path):
    """In one program, since a Ray takes seconds to start."""
    source = """
        import sys
        from unittest import mock
        import numpy as np, ray, oarlock as ol
        from tests.processes import Gate, memfds, processes_of, running

        x = np.ones(10_000)
        waits = [lambda p: p(x), lambda p: p.submit(x).result(), lambda p: list(p.map([x] * 3))]
        with ol.Cluster(cpu=1) as cluster:
            actors = processes_of(cluster)
            for wait, folder in zip([*waits, waits[0]], sys.argv[1:]):
                pipe = ol.Pipeline(cluster, Gate(folder).op)
                try:
                    wait(pipe)
                except KeyboardInterrupt:
                    print("interrupted")
                if folder != sys.argv[-1]:
                    print(pipe(2 * x)[0])
        print(running(actors), memfds())

        pipe = ol.Pipeline(ol.Cluster(cpu=1), lambda x: x + 1)
        print(pipe(np.ones(1)))
        ray.shutdown()
        with mock.patch.object(ray, "init"):  # none may be started in its place
            for work in (lambda: [pipe(np.ones(2)) for _ in iter(int, 1)], pipe.restart):
                try:
                    work()
                except ol.OarlockError as error:
                    print(type(error).__name__, repr(str(error)))
    """
    folders = [tmp_path / name for name in ("call", "future", "map", "never opened")]
    for folder in folders:
        folder.mkdir()
    with Script(source, *folders) as script:
        for gate in (gates := [*map(Gate, folders)]):
            assert gate.reached(), script.errors()
            script.interrupt()
            assert script.line(seconds=5) == "interrupted"
            if gate is not gates[-1]:
                gate.open()
                assert script.line() == "2.0"
        assert script.line() == "[] {}"
        assert script.line() == "[2.]"
        assert script.line().startswith("DeviceLostError")
        assert "shut down" in script.line()
        assert script.status() == 0
        assert "Traceback" not in script.errors()


@pytest.mark.parametrize("make", ["ol.Simulator(2)", "ol.Cluster(cpu=2)"])
def test_an_interrupted_step_applies_everywhere_or_nowhere_and_a_kill_leaves_no_process(make):
    source = f"""
        import numpy as np, oarlock as ol
        from tests.devices.test_lifecycle import counter

        trainer, x = counter({make}), np.zeros(4)
        trainer.step(x)
        while True:
            try:
                print("stepping")
                while True:
                    trainer.step(x)
            except KeyboardInterrupt:
                steps = trainer.steps
                print(steps, *(round(-float(w)) for w in trainer.params()), trainer.steps)
    """
    moments = random.Random(0)
    with Script(source) as script:
        for _ in range(300):
            assert script.line() == "stepping"
            time.sleep(moments.uniform(0.001, 0.004))
            script.process.send_signal(signal.SIGINT)
            counts = script.line().split()
            assert len(counts) == 4
            assert len(set(counts)) == 1
        started = script.descendants()
        assert any("raylet" in command for command in running(started)) == ("Cluster" in make)
        script.process.kill()
        assert eventually(lambda: not running(started), 20), running(started)


@pytest.fixture(scope="module")
def troubled():
    """The lines of a program that is interrupted as it starts, and then forks."""
    source = """
        import os, signal, sys
        import numpy as np, oarlock as ol, psutil

        def interrupt(event, args):  # while Ray is imported, and while it starts
            if moments and event in ("import", "subprocess.Popen") and moments[0] in str(args[:2]):
                moments.pop(0)
                signal.raise_signal(signal.SIGINT)

        moments = ["ray.util", "raylet/raylet"]
        sys.addaudithook(interrupt)
        while moments:
            try:
                ol.Cluster(cpu=1)
            except KeyboardInterrupt:
                print("interrupted")
        pipe = ol.Pipeline(ol.Cluster(cpu=1), lambda x: x + 1)
        print([child.name() for child in psutil.Process().children()].count("gcs_server"))
        if (child := os.fork()) == 0:
            sys.exit(3)
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), pipe(np.ones(1)))
    """
    with Script(source) as script:
        return [script.line() for _ in range(4)]


def test_an_interrupted_start_can_be_repeated_and_leaves_one_ray(troubled):
    assert troubled[:3] == ["interrupted", "interrupted", "1"]


def test_a_forked_child_exits_with_its_status_and_leaves_ray_alone(troubled):
    assert troubled[3] == "3 [2.]"


def test_a_wait_for_the_place_of_lost_devices_ends_at_the_timeout_or_at_close(actors):
    from ray.util.placement_group import PlacementGroup

    with ThreadPoolExecutor(1) as thread, ol.Cluster(cpu=2, timeout=0) as cluster:
        pipe, group = ol.Pipeline(cluster, double), cluster._shell
        first, second = processes_of(cluster)
        with mock.patch.object(PlacementGroup, "wait", side_effect=lambda _: time.sleep(0.01)) as w:
            first.kill()
            assert eventually(lambda: group.dispatcher.lost)
            with pytest.raises(ol.OarlockError, match="waited 0 s for a node with room for cpu:0"):
                pipe.restart()
            second.kill()
            assert eventually(lambda: not group.dispatcher.living)
            group._options = group._options._replace(timeout=DEADLINE)
            w.reset_mock()
            restarting = thread.submit(pipe.restart)
            assert eventually(lambda: w.called)
            cluster.close()
        with pytest.raises(ol.OarlockError, match="closed"):
            restarting.result()


def test_nothing_outlives_close(actors):
    def held():
        gc.collect()
        ours = {t for t in descriptors().values() if t.startswith(("pipe:", "/memfd:"))}
        threads = {t for t in threading.enumerate() if not t.name.startswith("Dummy")}
        return ours | threads | set(memfds()) | mapped_memfds()

    before = held()
    with ol.Cluster(cpu=2) as cluster:
        started = processes_of(cluster)
        pipe = ol.Pipeline(cluster, double)
        kept = [pipe(BIG), pipe.submit(BIG).result(DEADLINE)]
        assert held() - before
    assert running(started) == []
    assert held() - before == set()
    assert all((result == 2).all() for result in kept)
    with pytest.raises(ol.OarlockError, match="closed"):
        pipe(BIG)


def test_a_dropped_cluster_finishes_its_work_and_then_ends(actors, tmp_path):
    gate, cluster = Gate(tmp_path), ol.Cluster(cpu=1)
    started, pipe = processes_of(cluster), ol.Pipeline(cluster, gate.op)
    future = pipe.submit(BIG)
    del cluster, pipe
    gc.collect()
    assert gate.reached()
    gate.open()
    assert (future.result(DEADLINE) == 1).all()
    assert eventually(lambda: not running(started))


def test_a_future_outlives_its_program(cluster):
    futures = [ol.Pipeline(cluster, double).submit(BIG * i) for i in range(10)]
    gc.collect()
    assert [future.result(DEADLINE)[0] for future in futures] == list(range(0, 20, 2))


def test_dropped_programs_give_their_shared_memory_back(actors):
    def in_use():
        pools = {k: v for device in actors.devices for k, v in memfds(device.pid).items()}
        return sum(pools.values())

    assert ol.Pipeline(actors, double)(np.ones(1 << 21)).all()
    assert in_use() >= 16 << 20
    assert eventually(lambda: in_use() == 0)


def test_threads_may_share_programs(cluster):
    pipe, trainer = ol.Pipeline(cluster, double), counter(cluster)

    def work(seed):
        inputs = [np.full(1 + 300 * (i % 3), 100 * seed + i) for i in range(30)]
        futures = [pipe.submit(x) for x in inputs]
        for x, future, mapped in zip(inputs, futures, pipe.map(inputs), strict=True):
            trainer.step(np.zeros(4))
            for result in (pipe(x), future.result(DEADLINE), mapped):
                assert np.array_equal(result, 2 * x)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4), timeout=DEADLINE))
    assert (trainer.steps, trainer.params()) == (120, [-120, -120])


def test_any_number_of_calls_may_be_submitted_before_one_is_read(cluster):
    pipe = ol.Pipeline(cluster, double)
    futures = [pipe.submit(np.full(100, i)) for i in range(1000)]
    assert [future.result(DEADLINE)[0] for future in futures] == list(range(0, 2000, 2))


def test_a_done_callback_may_call_and_submit(cluster):
    pipe, last = ol.Pipeline(cluster, double), Future()

    def again(future):
        x = pipe(future.result())
        if x[0] < 4**10:
            pipe.submit(x).add_done_callback(again)
        else:
            last.set_result(x[0])

    pipe.submit(np.ones(1)).add_done_callback(again)
    assert last.result(DEADLINE) == 4**10


def test_a_pending_future_can_be_cancelled_or_hear_of_a_death(actors, tmp_path):
    gate = Gate(tmp_path)

    with ol.Cluster(cpu=2) as cluster:
        pipe = ol.Pipeline(cluster, gate.two_stages, restarts=0)
        first, second, third = futures = [pipe.submit(BIG * i) for i in range(3)]
        assert gate.reached()
        assert second.cancel()
        gate.open()
        assert not wait(futures, DEADLINE).not_done
        assert (first.result()[0], third.result()[0]) == (1, 3)
        with pytest.raises(CancelledError):
            second.result()

        psutil.Process(cluster.devices[1].pid).suspend()
        pending = pipe.submit(BIG)
        os.kill(cluster.devices[1].pid, signal.SIGKILL)
        assert pending.exception(DEADLINE).device == "cpu:1"
        assert ol.Pipeline(cluster, gate.two_stages, placement=[0, 0])(BIG)[0] == 2


@pytest.mark.parametrize("device", [1, "cpu:1"])
def test_a_killed_simulated_device_is_lost_and_the_others_are_not(sim, device):
    pipe = ol.Pipeline(sim, double, placement=[0, 1], restarts=0)
    pipe(BIG)
    sim.kill(device)
    for use in (lambda: pipe(BIG), lambda: list(pipe.map([BIG])), lambda: sim.devices[1].scope):
        with pytest.raises(ol.DeviceLostError, match="cpu:1"):
            use()
    assert ol.Pipeline(sim, double, placement=[0, 2])(BIG)[0] == 2
    with pytest.raises(ValueError, match="no device 4"):
        sim.kill(4)


def test_a_warm_step_makes_no_ray_call(actors):
    import ray

    trainer, pipe = counter(actors), ol.Pipeline(actors, double)
    trainer.step(BIG)
    pipe(BIG)
    with mock.patch.object(ray._private.worker.global_worker, "core_worker") as core:
        trainer.step(BIG)
        assert pipe(BIG)[0] == pipe.submit(BIG).result(DEADLINE)[0] == 2
    assert core.mock_calls == []


def test_an_idle_device_uses_no_cpu(actors):
    def seconds():  # of the main threads, where the loops run; Ray has others for its heartbeats
        threads = [t for p in processes_of(actors) for t in p.threads() if t.id == p.pid]
        return sum(thread.user_time + thread.system_time for thread in threads)

    counter(actors).step(BIG)
    before = seconds()
    time.sleep(1)
    assert seconds() - before < 0.05


def test_threads_sets_the_blas_threads_and_by_default_cores_are_shared_out(actors):
    @ol.op
    def blas_threads(_):
        pools = threadpoolctl.threadpool_info()
        return {pool["num_threads"] for pool in pools if pool["user_api"] == "blas"}

    share = max(1, len(os.sched_getaffinity(0)) // len(actors.devices))
    assert ol.Pipeline(actors, blas_threads)(BIG) == {share}
    with ol.Cluster(cpu=1, threads=3) as cluster:
        assert ol.Pipeline(cluster, blas_threads)(BIG) == {3}


@pytest.mark.parametrize(
    "options",
    [{}, {"cpu": -1}, {"cpu": 1.5}, {"gpu": 1, "gpu_share": 0}, {"cpu": 1, "threads": 0}],
)
def test_bad_options_are_refused(options):
    with pytest.raises((ValueError, TypeError)) as caught:
        ol.Cluster(**options)
    assert isinstance(caught.value, ol.OarlockError)


def test_a_request_that_can_never_fit_does_not_wait(actors):
    with pytest.raises(ValueError, match="1000 GPUs"):
        ol.Cluster(gpu=1000, timeout=10_000)


def test_waiting_for_resources_ends_at_the_timeout(actors):
    import ray

    def groups(state):
        return [g for g in ray.util.placement_group_table().values() if g["state"] == state]

    node = {f"node:{ray.util.get_node_ip_address()}": 1}  # all that there is
    rival = ray.util.placement_group([node])
    try:
        assert rival.wait(DEADLINE)
        with pytest.raises(ol.OarlockError, match=r"waited 0\.3 s"):
            ol.Cluster(cpu=1, timeout=0.3, resources=node)
        assert eventually(lambda: not groups("PENDING"))
    finally:
        ray.util.remove_placement_group(rival)


@pytest.mark.parametrize("address", ["127.0.0.1:1", "auto"])
def test_an_address_that_is_not_the_ray_in_use_is_refused(actors, address):
    with pytest.raises(ValueError, match="conflicts"):
        ol.Cluster(cpu=1, address=address)
