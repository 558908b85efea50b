"""The private Ray keeps to this machine."""

import ipaddress
from types import SimpleNamespace

import psutil
import pytest

from tests.processes import Script, running


@pytest.fixture(scope="module")
def private(tmp_path_factory):
    """What a program with a private Ray had started and opened, and the home folder that it had."""
    source = """
        import numpy as np, oarlock as ol

        with ol.Cluster(cpu=1) as cluster:
            print(ol.Pipeline(cluster, lambda x: x + 1)(np.ones(1)))
            input()
    """
    home = tmp_path_factory.mktemp("home")
    with Script(source, HOME=home) as script:
        assert script.line() == "[2.]"
        processes = [script.process, *script.descendants()]
        pids = {process.pid for process in processes}
        sockets = [s for s in psutil.net_connections("inet") if s.pid in pids]
        commands = running(processes[1:])
        script.proceed()
        assert script.status() == 0
    return SimpleNamespace(home=home, sockets=sockets, commands=commands)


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
        from oarlock.devices.ray_start import start_private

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
