"""Faults on real hosts. The benchmark `hosts` times them, and also leaves a link cut for good."""

import pytest

from tests.clusters import training
from tests.hosts import Host, Hosts
from tests.processes import eventually


@pytest.mark.timeout(600)  # it waits for Ray to give a node up
def test_fit_survives_a_killed_actor_a_cut_link_and_a_killed_node(namespaces):
    def cut(host, pid):
        cut_off.append(pid)
        host.cut()

    def heal(host):
        assert eventually(lambda: cut_off[0] not in host.processes())  # it has ended itself
        host.heal()

    def kill(host, _):
        host.kill()
        hosts.add(labels={"rack": "b"}, wait=False)

    cut_off = []
    with Hosts() as hosts:
        hosts.add(labels={"rack": "a"}, wait=False)
        hosts.add(labels={"rack": "b"})
        with training.running(hosts) as run:
            run.meet(Host.signal)
            run.meet(cut, heal)
            run.meet(kill)
