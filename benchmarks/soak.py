"""Long runs and hard conditions: `python -m benchmarks.soak [TRIAL...]`.

A trial raises if a result is wrong or something grows, and else prints what it saw. Two of them
mount a small tmpfs in a namespace of their own, and one needs ipykernel and jupyter_client.
"""

import argparse
import gc
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import psutil
from numpy.testing import assert_allclose

import oarlock as ol
from benchmarks.memory import resident_mib
from benchmarks.report import table

WIDTH = 16
_SETTLE_SECONDS = 7  # for idle devices to give back their edges' memory


class Usage(NamedTuple):
    """Of one process. Every cache of Oarlock's is made of Python's objects."""

    private_mib: float
    shared_mib: float
    objects: int
    descriptors: int
    threads: int


_SLACK = Usage(private_mib=16, shared_mib=4, objects=20_000, descriptors=0, threads=0)


def own_usage(_: object = None) -> tuple[float, ...]:
    gc.collect()
    process = psutil.Process()
    memory = (resident_mib(process.pid, field) for field in ("RssAnon", "RssShmem"))
    return *memory, sys.getallocatedblocks(), process.num_fds(), process.num_threads()


def census(cluster: ol.Cluster) -> dict[str, Usage]:
    def everywhere(x: Any) -> list[Any]:
        return [ol.stage(i)(ol.op(own_usage))(x) for i in range(len(cluster.devices))]

    gc.collect()  # so that the devices hear of what has been dropped
    with ol.Pipeline(cluster, everywhere) as pipe:
        found = zip(cluster.devices, pipe(0), strict=True)
    return {"driver": Usage(*own_usage())} | {d.name: Usage(*usage) for d, usage in found}


def _flat(cluster: ol.Cluster, work: Callable[[int], object], count: int) -> str:
    """The first fifth fills the caches."""
    seen, start = [], time.monotonic()
    for number in range(count):
        work(number)
        if (number + 1) % (count // 5) == 0:
            time.sleep(_SETTLE_SECONDS)
            seen.append(census(cluster))
    rows, grown = [], []
    for name in seen[0]:
        columns = Usage(*zip(*(usages[name] for usages in seen), strict=True))
        rows.append([name, *(f"{c[0]:,.0f} to {c[-1]:,.0f}" for c in columns)])
        grown += [
            (name, field, column)
            for field, column, slack in zip(Usage._fields, columns, _SLACK, strict=True)
            if column[-1] > max(column[:2]) + slack
        ]
    header = [
        f"From {count // 5:,} to {count:,}",
        *(f.replace("_mib", " MiB") for f in Usage._fields),
    ]
    text = f"{time.monotonic() - start:.0f} s\n\n{table(header, rows)}\n"
    assert not grown, f"{grown} grew, in {text}"
    return text


def loss(params: Any, x: Any, scale: float = 1.0) -> Any:
    for number, weight in enumerate(params):
        with ol.stage(number):
            x = np.tanh(x @ weight)
    return np.mean((x * scale - 0.5) ** 2)


def _random(*shape: int, seed: int = 0) -> np.ndarray:
    return np.random.default_rng(seed).normal(0, 0.3, shape)


def trainer_on(cluster: ol.Cluster, stages: int = 2, width: int = WIDTH, **options: Any) -> Any:
    weights = list(_random(stages, width, width))
    return ol.Trainer(cluster, loss, weights, ol.optim.Adam(1e-3), microbatches=2, **options)


def _checked_step(trainer: ol.Trainer, x: np.ndarray) -> None:
    expected = loss(trainer.params(), x)
    assert_allclose(trainer.step(x), expected)


@ol.op(out=lambda x: x)
def _refuse(x: Any) -> Any:
    raise ValueError("as planned")


def steps(count: int = 100_000, share_memory: bool = True) -> str:
    """More shapes and traces than the caches hold, with failures and checkpoints in between."""
    data, chance = _random(64, 200, WIDTH), np.random.default_rng(0)
    with (
        ol.Cluster(cpu=2, address="local", share_memory=share_memory) as cluster,
        tempfile.TemporaryDirectory() as folder,
    ):
        trainer, failing = trainer_on(cluster), ol.Pipeline(cluster, _refuse)

        def step(number: int) -> None:
            x = data[: chance.integers(1, 65), : int(200 ** chance.random())]
            if number % (count // 1000):  # so that the traces soon outnumber their cache
                trainer.step(x)
                return
            trainer.step(x, ol.static(1 + number / count))
            assert_allclose(trainer.evaluate(x), loss(trainer.params(), x))
            assert isinstance(failing.submit(x).exception(), ol.OpError)
            if number % (count // 100) == 0:
                trainer.save(folder)
                trainer.load(folder)

        text = _flat(cluster, step, count)
        assert trainer.steps == count
    return text


def use_and_drop_a_program(cluster: ol.Cluster, number: int, width: int = 256) -> None:
    """Of several kinds. Some are closed, and the others only forgotten."""
    x, bias = _random(8, width), _random(width, width, seed=number)
    if number % 2:
        program = trainer_on(cluster, width=width, schedule=["1f1b", "zb-v"][number % 4 // 2])
        _checked_step(program, x)
        program.evaluate(x, fn=lambda params, x: x @ params[0] @ bias)
    else:
        program = ol.Pipeline(cluster, lambda p, x: loss(p, x @ bias), [bias] * 2, microbatches=2)
        assert_allclose(program.session().submit(x).result(), loss([bias] * 2, x @ bias))
    if number % 3 == 0:
        program.close()


def programs(count: int = 200) -> str:
    with ol.Cluster(cpu=2, address="local") as cluster:
        return _flat(cluster, partial(use_and_drop_a_program, cluster), count)


def _there_and_back(cluster: ol.Cluster, mib: int) -> str:
    def through(x: Any) -> Any:
        with ol.stage(0):
            x = x + 1
        with ol.stage(1):
            return x + 1

    # Bytes, so that there are also more elements than an int32 counts. No power of two is a period.
    row = np.arange(1 << 20).astype(np.uint8)[1:]
    start = time.monotonic()
    with ol.Pipeline(cluster, through) as pipe:
        result = pipe(np.broadcast_to(row, (mib, len(row))))
    seconds = time.monotonic() - start
    assert len(result) == mib and all(np.array_equal(part, row + 2) for part in result)
    return f"{result.nbytes / 2**30:.2f} GiB crossed three edges in {seconds:.1f} s"


def large(share_memory: bool = True) -> str:
    with ol.Cluster(cpu=2, address="local", share_memory=share_memory) as cluster:
        text = _there_and_back(cluster, 2100)
        time.sleep(_SETTLE_SECONDS)
        most = max(usage.private_mib + usage.shared_mib for usage in census(cluster).values())
    assert most < 500, most
    return f"{text}; once idle, no process held more than {most:.0f} MiB"


def crowd(count: int = 1000) -> str:
    """Eight devices on two cores, with the simulator's bits."""
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
    x, found = _random(32, WIDTH), []
    for cluster in (ol.Simulator(8), ol.Cluster(cpu=8, address="local")):
        with cluster:
            trainer, start = trainer_on(cluster, stages=4, replicas=2), time.monotonic()
            found.append([trainer.step(x) for _ in range(count)])
            each = (time.monotonic() - start) / count
    assert found[0] == found[1]
    return f"{count:,} steps of 4 stages and 2 replicas, {each * 1e3:.1f} ms each"


def _mount(folder: str, mib: int) -> None:
    ours, parents = (os.readlink(f"/proc/{pid}/ns/mnt") for pid in ("self", os.getppid()))
    assert ours != parents, "this trial needs a mount namespace of its own"
    subprocess.run(["mount", "-t", "tmpfs", "-o", f"size={mib}m", "tmpfs", folder], check=True)


def small_shm() -> str:
    _mount("/dev/shm", 64)
    with ol.Cluster(cpu=2, address="local") as cluster:
        _checked_step(trainer_on(cluster), _random(100_000, WIDTH))
        return _there_and_back(cluster, 512)


def full_disk() -> str:
    """With ever more room, until the save fits."""
    folder, x, refusals = Path(tempfile.gettempdir(), "oarlock-soak"), _random(4, 64), []
    folder.mkdir(exist_ok=True)
    _mount(str(folder), 1)
    with ol.Cluster(cpu=2, address="local") as cluster:
        trainer, reader = trainer_on(cluster, width=64), trainer_on(cluster, width=64)
        trainer.step(x)
        trainer.save(folder)
        with suppress(OSError):
            (filler := folder / "filler").write_bytes(bytes(1 << 20))
        before = sorted(folder.iterdir())
        while True:
            _checked_step(trainer, x)  # behind which no device is still writing
            assert sorted(folder.iterdir()) == before
            try:
                trainer.save(folder)
                break
            except ol.CheckpointError as error:
                assert "No space left" in str(error)
                refusals.append(error)
            reader.load(folder)
            assert reader.steps == 1
            os.truncate(filler, filler.stat().st_size - 4096)
        reader.load(folder)
        assert np.array_equal(reader.params(), trainer.params())
    subprocess.run(["umount", folder], check=True)
    folder.rmdir()
    return f"{len(refusals)} saves were refused, and each left the earlier checkpoint whole"


def fork() -> str:
    """Children that use the cluster, exit as a script does, work in a pool, or outlive it."""
    x = _random(10_000, WIDTH)
    cluster = ol.Cluster(cpu=2, address="local")
    trainer = trainer_on(cluster)
    _checked_step(trainer, x)
    for _ in range(20):
        if (child := os.fork()) == 0:
            with suppress(ol.OarlockError), cluster, trainer:
                trainer.step(x)
                sys.exit(1)
            _checked_step(trainer_on(ol.Simulator(2)), x)
            sys.exit(0)
        _checked_step(trainer, x)
        assert os.waitpid(child, 0)[1] == 0
    with multiprocessing.get_context("fork").Pool(2) as pool:
        for batch in pool.imap(partial(_random, 100), [WIDTH] * 100):
            _checked_step(trainer, batch)
        cluster.close()
        with ol.Cluster(cpu=2, address="local") as second:
            _checked_step(trainer_on(second), x)
    return "20 children were refused and exited, and a pool fed 100 steps; Ray lived on"


_FIRST_CELL = """
import numpy as np, oarlock as ol
import time

def loss(params, x):
    for number, weight in enumerate(params):
        with ol.stage(number):
            x = x + weight
    return np.mean(x)
"""
_STARTING_CELL = """
print("running", flush=True)
cluster = ol.Cluster(cpu=2, address="local")
"""
_TRAINING_CELL = """
trainer = ol.Trainer(cluster, loss, [0.0, 0.0], ol.optim.SGD(1), microbatches=2)
print("running", flush=True)
while True:
    trainer.step(np.zeros(10_000))
"""
_CHECKING_CELL = """
trainer.step(np.zeros(4))
np.testing.assert_allclose(trainer.params(), -trainer.steps)
"""


def notebook(count: int = 50) -> str:
    """Jupyter's stop button: while the cluster starts, while it traces, and while it trains."""
    from jupyter_client.manager import KernelManager

    def run(cell: str, interrupt_after: float | None = None) -> None:
        def watch(message: dict[str, Any]) -> None:
            if interrupt_after is not None and "running" in message["content"].get("text", ""):
                time.sleep(interrupt_after)
                kernel.interrupt_kernel()

        reply = client.execute_interactive(cell, output_hook=watch, timeout=60, stop_on_error=False)
        due = None if interrupt_after is None else "KeyboardInterrupt"
        assert reply["content"].get("ename") == due, reply["content"]

    with tempfile.TemporaryDirectory() as folder:
        kernel = KernelManager(transport="ipc", ip=f"{folder}/kernel")
        kernel.start_kernel()
        (client := kernel.client()).start_channels()
        try:
            client.wait_for_ready(60)
            run(_FIRST_CELL)
            for delay in (0.2, 0.5, 0.02, 0.1, 0.3, 1):
                run(f"{_STARTING_CELL}time.sleep(60)", delay)
            run(_STARTING_CELL)
            for delay in np.geomspace(1e-4, 0.3, count):
                run(_TRAINING_CELL, delay)
                run(_CHECKING_CELL)
            started = psutil.Process(kernel.provisioner.pid).children(recursive=True)
            left = Counter(process.name() for process in started)
        finally:
            client.stop_channels()
            kernel.shutdown_kernel()
    lingering = psutil.wait_procs(started, 20)[1]
    assert not lingering, lingering
    assert (left["raylet"], left["ray::DeviceActor.serve"]) == (1, 2), left
    return f"6 starts and {count} loops were interrupted and run again, and nothing was left over"


TRIALS: dict[str, Callable[[], str]] = {
    "steps": steps,
    "steps-tcp": partial(steps, 10_000, share_memory=False),
    "programs": programs,
    "large": large,
    "large-tcp": partial(large, share_memory=False),
    "crowd": crowd,
    "small-shm": small_shm,
    "full-disk": full_disk,
    "fork": fork,
    "notebook": notebook,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trials", nargs="*", metavar="TRIAL", help=", ".join(TRIALS))
    names = parser.parse_args().trials or [*TRIALS]
    if unknown := set(names) - TRIALS.keys():
        parser.error(f"there is no trial {min(unknown)!r}")
    statuses = []
    for name in names:  # each in a process of its own
        source = f"from benchmarks.soak import TRIALS; print('{name}:', TRIALS['{name}']())"
        apart = ["unshare", "--mount", *["--map-root-user"] * bool(os.geteuid())]
        needs_mounts = TRIALS[name] in (small_shm, full_disk)
        statuses.append(subprocess.call([*apart * needs_mounts, sys.executable, "-c", source]))
    sys.exit(any(statuses))


if __name__ == "__main__":
    main()
