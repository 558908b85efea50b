"""`oarlock doctor`: on real clusters, and its judgement of made-up surveys."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from oarlock.cli.doctor import findings
from tests.hosts import Hosts
from tests.processes import environment

OARLOCK = Path(sys.executable).with_name("oarlock")


def faults(report):
    return [
        line.removeprefix("FAULT: ") for line in report.splitlines() if line.startswith("FAULT")
    ]


def test_this_machine_is_sound(tmp_path):
    command = [OARLOCK, "doctor", "--path", "."]
    done = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path, env=environment())
    assert done.returncode == 0, done.stdout + done.stderr
    assert "(private, on this machine), nodes: 1" in done.stdout
    assert list(tmp_path.iterdir()) == []


def test_two_hosts_are_described_and_a_closed_port_and_a_private_folder_are_found(hosts):
    head, other = hosts[0], hosts[1]
    # A firewall on the head, which Ray's own ports pass.
    rule = ["to", other.ip, "ipproto", "tcp", "dport", "20000-20002", "prohibit"]
    head.run(["ip", "rule", "add", *rule], check=True)
    try:
        command = [OARLOCK, "doctor", "--address", hosts.jobs_address, "--path", hosts.private]
        done = other.run(command, timeout=100, OARLOCK_PORTS="20000-20002")
    finally:
        head.run(["ip", "rule", "del", *rule], check=True)

    assert done.returncode == 1, done.stderr
    about_other = done.stdout.partition(f"\n{other.name} ({other.ip})\n")[2].partition("\n\n")[0]
    assert "of 2, GPU 0 of 0, disk 2 of 2" in about_other
    assert "rack=b" in about_other
    assert f"nice {min(os.nice(0) + 15, 19)}" in done.stdout
    assert "no token" not in done.stdout
    link, path = faults(done.stdout)
    assert link.startswith(f"host2 ({other.ip}) cannot be reached from the driver, host1")
    assert path.startswith(f"{hosts.private} is not shared")
    assert [list(host.path(hosts.private).glob(".oarlock*")) for host in (head, other)] == [[], []]


@pytest.mark.usefixtures("namespaces")
def test_it_gives_up_on_a_server_that_never_answers():
    listen = "import socket; server = socket.create_server(('', 6379)); print(); input()"
    with Hosts() as hosts, (host := hosts.add_without_ray()).script(listen) as server:
        server.line()
        done = host.run([OARLOCK, "doctor", "--timeout", 2])
    assert (done.returncode, faults(done.stdout)) == (
        1,
        [f"no full answer from {hosts.address} within 2 s"],
    )


def survey(versions=None, missing=None, nice=0, node=None, **whole):
    """A sound cluster of the nodes a and b, but for what is given. Only b is changed."""
    from oarlock.cli.survey import Machine, Survey

    usual = {"Python": "3.11.7", "numpy": "2.3.1", "oarlock": "0123abcd"}
    sound = {"versions": usual, "missing": {}, "cores": 2, "nice": 0}
    facts = sound | {"versions": usual | (versions or {}), "missing": missing or {}, "nice": nice}
    a = Machine("a", resources={"CPU": 2}, facts=sound)
    b = Machine("b", **{"resources": {"CPU": 2}, "facts": facts} | (node or {}))
    return Survey("", Machine("the driver", facts=sound), [a, b], path="/data", **whole)


@pytest.mark.parametrize(
    ("change", "is_fault", "problem", "remedy"),
    [
        ({"versions": {"Python": "3.12.1"}}, True, "3.11.7 on the driver, a; 3.12.1 on b", "same"),
        ({"versions": {"numpy": "2.3.2"}}, False, "numpy differs", "same"),
        ({"versions": {"numpy": "1.26.4"}}, True, "numpy 1.26.4 on b is too old", "--pip"),
        ({"versions": {"cupy": "13.6.0"}}, True, "cupy 13.6.0 on b is too old", "14.2"),
        ({"versions": {"oarlock": "4567cdef"}}, True, "oarlock differs", "same"),
        ({"missing": {"oarlock": "absent"}}, True, "oarlock is unusable on b", "oarlock submit"),
        ({"missing": {"cupy": "no driver"}}, True, "cupy is unusable on b: no driver", "cuda12"),
        ({"missing": {"safetensors": "absent"}}, False, "safetensors", "--pip safetensors"),
        ({"nice": 15}, False, "actors on b run at nice 15", "RAY_worker_niceness=0"),
        ({"node": {"resources": {"CPU": 8}}}, False, "b offers 8 CPUs", "--num-cpus"),
        ({"node": {"facts": None, "silence": "waited"}}, True, "an actor on b", "ray status"),
        ({"node": {"deafness": "in use"}}, True, "no port to listen on for b", "OARLOCK_PORTS"),
        ({"node": {"unwritable": "denied"}}, True, "/data cannot be written on b", "user"),
        ({"dead": [("c", "no heartbeat")]}, False, "c is dead: no heartbeat", "ray start"),
        ({"has_token": False}, False, "no token", "RAY_AUTH_MODE=token"),
    ],
)
def test_each_flaw_is_found_with_its_remedy(change, is_fault, problem, remedy):
    assert list(findings(survey())) == []
    (found,) = (finding for finding in findings(survey(**change)) if problem in finding.problem)
    assert found.is_fault == is_fault
    assert remedy in found.remedy
