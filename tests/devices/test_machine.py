"""Containers, and systems that are not Unix."""

import os
import subprocess
import sys

import pytest

from oarlock.devices.base import machine
from tests.processes import ROOT, environment

MIB = 1 << 20
NESTED = {
    "pod/memory.max": 300 * MIB,
    "pod/own/memory.max": "max",
    "pod/cpu.max": "max 100000",
    "pod/own/cpu.max": "50000 100000",
}
OLD = {
    "memory/memory.limit_in_bytes": 300 * MIB,
    "cpu/cpu.cfs_quota_us": 50000,
    "cpu/cpu.cfs_period_us": 100000,
}
NO_LIMITS = {"memory.max": "max", "cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100000}


@pytest.mark.parametrize(
    ("groups", "files"),
    [
        ("0::/", {"memory.max": 300 * MIB, "cpu.max": "50000 100000"}),
        ("0::/pod/own", NESTED),
        ("4:memory:/docker/unseen\n3:cpu,cpuacct:/docker/unseen\n0::/", OLD),
        ("3:cpu:/\n0::/", NO_LIMITS),
    ],
    ids=["version 2", "nested", "version 1", "no limits"],
)
def test_a_containers_limits_count(tmp_path, monkeypatch, groups, files):
    monkeypatch.setattr(machine, "ROOT", tmp_path)
    whole = machine.memory(), machine.cores()
    assert whole[0] > 300 * MIB and whole[1] == len(os.sched_getaffinity(0))
    named = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (named | {"proc/self/cgroup": groups}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert (machine.memory(), machine.cores()) == (
        whole if files is NO_LIMITS else (300 * MIB, 0.5)
    )


def test_free_memory_is_the_least_of_the_machines_and_the_containers(tmp_path, monkeypatch):
    def write(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")

    monkeypatch.setattr(machine, "ROOT", tmp_path)
    assert machine.free_memory() == 0
    write({"proc/meminfo": "MemFree: 1 kB\nMemAvailable: 8 kB", "proc/self/cgroup": "0::/"})
    assert machine.free_memory() == 8192
    own = {"max": 5000, "current": 4000, "stat": "active_file 7\ninactive_file 500"}
    write({f"sys/fs/cgroup/memory.{name}": text for name, text in own.items()})
    assert machine.free_memory() == 1500


@pytest.mark.parametrize(
    ("cores", "asked", "reserved", "threads"),
    [
        (0.5, None, None, 1),
        (7.5, None, None, 3),
        (1, 5, None, 5),
        (64, None, 1, 1),
        (64, None, 4.5, 4),
        (64, 8, 0.001, 1),
        (2.5, None, 4, 2),
    ],
)
def test_the_threads_of_one_of_two_devices(monkeypatch, cores, asked, reserved, threads):
    from oarlock.devices.ray.actor import Neighbourhood

    monkeypatch.setattr(machine, "cores", lambda: cores)
    assert Neighbourhood(64, 2, 2).threads(asked, reserved) == threads


WITHOUT_UNIX = """
import mmap, os, select, signal, _signal, socket, sys
import numpy, pytest, scipy.special  # which look at the platform's name, and so still need Unix

absent = {
    os: "sysconf fork register_at_fork sched_ getuid geteuid pread pwrite posix_ memfd_ killpg "
    "nice O_NONBLOCK O_DIRECTORY O_CLOEXEC",
    mmap: "MAP_ MADV_ PROT_",
    select: "poll epoll POLL PIPE_BUF",
    signal: "SIGALRM SIGKILL SIGHUP SIGUSR alarm pthread_",
    _signal: "SIGALRM",
    socket: "AF_UNIX TCP_USER_TIMEOUT TCP_CONGESTION",
}
import concurrent.futures.thread, logging, random, tempfile, asyncio, uuid
for module, prefixes in absent.items():
    for name in [name for name in vars(module) if name.startswith(tuple(prefixes.split()))]:
        delattr(module, name)
real_open = os.open
os.open = lambda path, *rest, **named: real_open(str(path).replace("/proc", "/no"), *rest, **named)
sys.modules.update(dict.fromkeys(["fcntl", "resource", "termios", "pwd", "grp", "ray"]))
sys.exit(pytest.main(["-p", "oarlock.pytest_plugin", "-q", "--basetemp=temp", sys.argv[1]]))
"""
USERS_TEST = """
import numpy as np, oarlock as ol

def loss(p, x):
    with ol.stage(0):
        h = np.tanh(x * p["w"] + 1) * x
    with ol.stage(1):
        return np.mean(h**2)

def test_training(cluster, tmp_path):
    x, params = np.ones((512, 512), np.float32), {"w": np.ones(512, np.float32)}
    trainer = ol.Trainer(cluster, loss, params, ol.optim.SGD(1), microbatches=2)
    first, second = trainer.fit([x, x], checkpoint=tmp_path / "fit", progress=False)
    trainer.export(tmp_path / "out")
    pipe = ol.Pipeline(cluster, loss, ol.open_safetensors(tmp_path / "out"))
    assert first > second > pipe(x)
"""


def test_the_simulator_and_the_plugin_need_no_unix(tmp_path):
    (tmp_path / "test_user.py").write_text(USERS_TEST)
    done = subprocess.run(
        [sys.executable, "-c", WITHOUT_UNIX, "test_user.py"],
        cwd=tmp_path,
        env=environment(PYTHONPATH=ROOT, PYTEST_DISABLE_PLUGIN_AUTOLOAD=1, OARLOCK_CACHE=tmp_path),
        capture_output=True,
        text=True,
    )
    assert "1 passed" in done.stdout, done.stdout + done.stderr
