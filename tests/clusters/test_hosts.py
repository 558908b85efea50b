"""The harness itself, without Ray: other tests prove nothing unless the hosts are truly apart."""

import signal
from pathlib import Path

import pytest

from tests.hosts import Hosts
from tests.processes import Script, eventually, running

pytestmark = pytest.mark.usefixtures("namespaces")

LISTEN = """
import os, socket
server = socket.create_server(("", 7000))
print(os.getpid())
input()
"""
CALL = "import socket, sys; socket.create_connection((sys.argv[1], 7000), float(sys.argv[2]))"


def test_hosts_share_only_a_folder_and_a_link_that_can_be_cut():
    with Hosts() as hosts:
        one, two = hosts.add_without_ray(), hosts.add_without_ray()
        assert [line.split()[0] for line in one.run(["ip", "route"]).stdout.splitlines()] == [
            "10.99.0.0/24"
        ]
        files = [hosts.shared / "x", hosts.private / "x", Path("/dev/shm", hosts.folder.name)]
        one.run(["touch", *files], check=True)
        assert [two.path(file).exists() for file in files] == [True, False, False]

        with one.script(LISTEN) as server:
            pid = int(server.line())
            assert one.processes()[pid].pid == server.process.pid != pid
            one.cut()
            assert two.run(["python", "-c", CALL, one.ip, 0.2]).returncode == 1
            one.heal()
            two.run(["python", "-c", CALL, one.ip, 30], check=True)
            one.signal(pid, signal.SIGTERM)
            assert server.status() == -signal.SIGTERM

        two.run(["sh", "-c", "setsid sleep 100 >/dev/null 2>&1 &"], check=True)
        processes = two.processes().values()
        two.kill()
        assert processes
        assert running(processes) == []
    assert not hosts.folder.exists()


def test_nothing_is_left_when_the_hosts_owner_is_killed():
    source = """
    from tests.hosts import Hosts

    with Hosts() as hosts:
        hosts.add_without_ray().popen(["sleep", "100"])
        print(hosts.folder)
        input()
    """
    with Script(source) as script:
        folder, processes = Path(script.line()), script.descendants()
        assert folder.exists()
        script.process.kill()
        assert eventually(lambda: not running(processes) and not folder.exists())
