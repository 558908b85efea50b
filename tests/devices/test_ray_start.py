"""The private Ray keeps to this machine, and lasts as long as its program."""

import ipaddress
from types import SimpleNamespace

import psutil
import pytest

from tests.processes import Gate, Script, eventually, running


@pytest.fixture(scope="module")
def private(tmp_path_factory):
    """What a program had started and opened. It began on a thread, and left work running."""
    source = """
        import sys, time
        from concurrent.futures import ThreadPoolExecutor
        import numpy as np, oarlock as ol
        from tests.processes import Gate

        with ThreadPoolExecutor(1) as pool:
            cluster = pool.submit(ol.Cluster, cpu=1).result()
        time.sleep(0.5)  # for the kernel to signal the thread's children
        future = ol.Pipeline(cluster, Gate(sys.argv[1]).op).submit(np.ones(10_000))
        input()
    """
    home, gate = tmp_path_factory.mktemp("home"), tmp_path_factory.mktemp("gate")
    with Script(source, gate, HOME=home) as script:
        assert Gate(gate).reached(), script.errors()
        started = script.descendants()
        pids = {process.pid for process in (script.process, *started)}
        sockets = [s for s in psutil.net_connections("inet") if s.pid in pids]
        seen = SimpleNamespace(home=home, sockets=sockets, commands=running(started))
        script.proceed()
        Gate(gate).open()
        seen.status, seen.errors = script.status(), script.errors()
        eventually(lambda: not running(started), 20)
        seen.survivors = running(started)
    return seen


def test_it_outlives_the_thread_that_started_it(private):
    assert any("raylet/raylet" in command for command in private.commands)


def test_it_ends_with_a_program_that_left_work_running(private):
    assert (private.status, private.survivors) == (0, [])
    assert "Traceback" not in private.errors


def is_loopback(address):
    ip = ipaddress.ip_address(address.ip)
    return (getattr(ip, "ipv4_mapped", None) or ip).is_loopback


def test_every_socket_is_on_loopback(private):
    assert any(s.status == psutil.CONN_LISTEN for s in private.sockets)
    ends = [end for s in private.sockets for end in (s.laddr, s.raddr) if end]
    assert [end for end in ends if not is_loopback(end)] == []


def test_the_process_that_reports_usage_is_not_started(private):
    assert any("raylet" in command for command in private.commands)
    assert [c for c in private.commands if "dashboard.py" in c or "ray-dashboard" in c] == []


def test_nothing_is_written_to_the_home_folder(private):
    assert list(private.home.iterdir()) == []


def test_a_missing_hook_is_warned_of_with_its_consequence():
    source = """
        import warnings
        from unittest import mock
        import ray
        from ray._private import node, ray_constants
        from oarlock.devices.ray.ray_start import start_private

        ray.init, ray.get_runtime_context = mock.Mock(), mock.Mock()

        def start():
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                start_private()
            print(ray.init.call_count, [str(warning.message) for warning in caught])

        start()
        with mock.patch.object(node, "Node", object):
            start()
        with mock.patch.object(ray._private, "ray_constants", object()):
            start()
    """
    with Script(source) as script:
        complete, no_server_hook, no_loopback_hook = (script.line() for _ in range(3))
    assert complete == "1 []"
    assert no_server_hook.startswith("2 ") and "metadata" in no_server_hook
    assert no_loopback_hook.startswith("3 ") and "every network interface" in no_loopback_hook
