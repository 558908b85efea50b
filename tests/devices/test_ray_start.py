"""The private Ray keeps to this machine, and lasts as long as its program."""

import ipaddress
import re
from types import SimpleNamespace
from unittest import mock

import psutil
import pytest

import oarlock as ol
from tests.processes import Gate, Script, eventually, running


@pytest.fixture(scope="module")
def private(tmp_path_factory):
    """What a program had started and opened. It began on a thread, and left work running."""
    source = """
        import sys, time
        from concurrent.futures import ThreadPoolExecutor
        import numpy as np, oarlock as ol
        from oarlock.devices.base import machine
        from ray._private.authentication.authentication_utils import is_token_auth_enabled as asks
        from tests.processes import Gate

        machine.cores = lambda: 0.5
        with ThreadPoolExecutor(1) as pool:
            cluster = pool.submit(ol.Cluster, cpu=1).result()
        time.sleep(0.5)  # for the kernel to signal the thread's children
        print(asks(), ol.Pipeline(cluster, ol.op(lambda _: asks()))(0))
        print(*cluster._shell._threads.values())
        future = ol.Pipeline(cluster, Gate(sys.argv[1]).op).submit(np.ones(10_000))
        input()
    """
    home, gate = tmp_path_factory.mktemp("home"), tmp_path_factory.mktemp("gate")
    with Script(source, gate, HOME=home, RAY_AUTH_MODE="disabled") as script:
        assert Gate(gate).reached(), script.errors()
        started = script.descendants()
        pids = {process.pid for process in (script.process, *started)}
        sockets = [s for s in psutil.net_connections("inet") if s.pid in pids]
        seen = SimpleNamespace(home=home, sockets=sockets, commands=running(started))
        seen.asks_for_a_token, seen.threads = script.line(), script.line()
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


def test_it_asks_for_a_token_though_the_variable_says_otherwise(private):
    assert private.asks_for_a_token == "True True"


def test_half_a_core_is_enough(private):
    assert private.threads == "1"


def test_a_ray_that_could_not_be_kept_private_is_refused():
    source = """
        from unittest import mock
        import ray, oarlock as ol
        from ray._private import node
        from ray._private.authentication import authentication_utils as tokens
        from oarlock.devices.ray.ray_start import start_private

        ray.init, ray.shutdown, ray.get_runtime_context = mock.Mock(), mock.Mock(), mock.Mock()
        for change in [
            mock.patch.object(node, "Node", object),
            mock.patch.object(ray._private, "ray_constants", object()),
            mock.patch.object(tokens, "is_token_auth_enabled", lambda: False),
            mock.patch.object(ray.get_runtime_context(), "gcs_address", "192.0.2.1:6379"),
        ]:
            try:
                with change:
                    start_private()
            except ol.OarlockError as error:
                print(ray.init.call_count, ray.shutdown.call_count, error)
    """
    with Script(source) as script:
        for reason in ("metadata", "every network interface", "without a token"):
            assert re.match(f"0 0 .*{reason}", script.line())
        assert re.match("1 1 .*listened at 192.0.2.1, and has been ended", script.line())


@pytest.mark.parametrize(
    ("theirs", "advice"),
    [
        (("2.55.1", "3.11.7"), r"has Ray 2\.55\.1 on .* so run `pip install ray==2\.55\.1`\."),
        (("2.61.0", "3.12.1"), r"so use Python 3\.12\.1\."),
        (("2.9.3", "3.11.7"), r"has Ray 2\.9\.3, and Oarlock needs 2\.52 or later"),
    ],
)
def test_a_cluster_of_other_versions_is_named_with_what_to_install(monkeypatch, theirs, advice):
    import ray
    from ray._private import utils

    from oarlock.devices.ray import ray_start

    def init(**_):
        """Ray's own check, in its own words."""
        utils.check_version_info({"ray_version": theirs[0], "python_version": theirs[1]}, "here")

    monkeypatch.setattr(utils, "compute_version_info", lambda: ("2.61.0", "3.11.7"))
    monkeypatch.setattr(ray_start, "_loopback", mock.Mock())
    with (
        mock.patch.multiple(ray, init=init, is_initialized=lambda: False, shutdown=mock.Mock()),
        pytest.raises(ol.OarlockError, match=advice),
    ):
        ol.Cluster(cpu=1, address="head:6379")
