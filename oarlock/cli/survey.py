"""Gathers what `oarlock doctor` judges, with a probe on every node and one in the driver."""

import secrets
import socket
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import ray
from ray._private.authentication.authentication_utils import is_token_auth_enabled
from ray._private.state import available_resources_per_node
from ray.core.generated.common_pb2 import NodeDeathInfo  # type: ignore[attr-defined]
from ray.exceptions import RayError

from oarlock.cli import probe
from oarlock.devices.base.errors import OarlockError
from oarlock.devices.ray import ray_start

_CONNECT_SECONDS = 5
_ON_PURPOSE = (NodeDeathInfo.EXPECTED_TERMINATION, NodeDeathInfo.AUTOSCALER_DRAIN_IDLE)


@dataclass(eq=False)
class Machine:
    """A node, or the driver, which may have another Python, user or container than its node."""

    name: str
    ip: str = ""
    resources: dict[str, float] = field(default_factory=dict)
    free: dict[str, float] = field(default_factory=dict)
    labels: dict[str, str] = field(default_factory=dict)
    facts: probe.Facts | None = None
    silence: str | None = None  # why its probe did not answer
    deafness: str | None = None  # why it cannot listen
    unreached: dict[str, str | None] = field(default_factory=dict)  # why it cannot call each other
    unwritable: str | None = None
    sees_all_files: bool = True


@dataclass
class Survey:
    title: str
    driver: Machine
    nodes: list[Machine]
    dead: list[tuple[str, str]] = field(default_factory=list)  # name and reason
    has_token: bool = True
    path: str | None = None


def take_survey(address: str | None, path: str | None, ports: range, patience: float) -> Survey:
    """`patience` is the seconds that a node has for each question."""
    _join(address)
    listed = sorted(ray.nodes(), key=lambda node: (node["NodeManagerAddress"], node["NodeID"]))
    living = {node["NodeID"]: node for node in listed if node["Alive"]}
    free = available_resources_per_node()  # type: ignore[no-untyped-call, unused-ignore]
    alike = Counter(map(_name, living.values()))
    nodes = {
        node_id: Machine(
            _name(node) + (f" {node_id[:8]}" if alike[_name(node)] > 1 else ""),
            node["NodeManagerAddress"],
            node["Resources"],
            free.get(node_id, {}),
            node["Labels"],
        )
        for node_id, node in living.items()
    }
    driver = Machine("the driver", ray.util.get_node_ip_address())
    probes = _Probes(driver, nodes, patience)
    for machine, facts in probes.ask("facts", lambda m: [m.resources.get("GPU", 0) > 0]):
        machine.facts = facts
    _try_links(probes, ports)
    if path is not None:
        _try_path(probes, path)
    dead = [
        (_name(node), node["DeathReasonMessage"] or "no reason is known")
        for node in listed
        if not node["Alive"] and node["DeathReason"] not in _ON_PURPOSE
    ]
    where = "private, on this machine" if ray_start.is_private() else None
    title = f"Ray {ray.__version__} ({where or ray.get_runtime_context().gcs_address})"
    return Survey(title, driver, list(nodes.values()), dead, is_token_auth_enabled(), path)


def _name(node: dict[str, Any]) -> str:
    return f"{node['NodeManagerHostname']} ({node['NodeManagerAddress']})"


def _join(address: str | None) -> None:
    host, _, port = (address or "").rpartition(":")
    if port.isdecimal() and "://" not in host:
        try:  # Ray would keep trying for minutes
            socket.create_connection((host.strip("[]"), int(port)), _CONNECT_SECONDS).close()
        except (OSError, OverflowError, ValueError) as error:
            raise OarlockError(f"nothing answers at {address}: {error}") from error
    try:
        ray_start.ensure_ray(address)
    except OarlockError:
        raise
    except (RayError, RuntimeError, ValueError) as error:  # no token, or another Ray or Python
        raise OarlockError(f"cannot join {address}: {error}") from error


class _Probes:
    def __init__(self, driver: Machine, nodes: dict[str, Machine], patience: float) -> None:
        ray.cloudpickle.register_pickle_by_value(probe)  # type: ignore[attr-defined, unused-ignore]
        remote: Any = ray.remote(probe.Probe)
        self._driver, self._own, self._patience = driver, probe.Probe(driver.name), patience
        # They reserve nothing, so they start on a full cluster too. They end with this process.
        self._actors = {
            node: remote.options(num_cpus=0, label_selector={"ray.io/node-id": node_id}).remote(
                node.name
            )
            for node_id, node in nodes.items()
        }

    def ask(
        self, method: str, arguments: Callable[[Machine], list[Any]]
    ) -> Iterator[tuple[Machine, Any]]:
        """Each machine's answer. A node that gives none is marked, and asked no more."""
        calls = {
            node: getattr(actor, method).remote(*arguments(node))
            for node, actor in self._actors.items()
            if node.silence is None
        }
        yield self._driver, getattr(self._own, method)(*arguments(self._driver))
        ready, _ = ray.wait(list(calls.values()), num_returns=len(calls), timeout=self._patience)
        for node, call in calls.items():
            if call not in ready:
                node.silence = f"waited {self._patience:g} s"
                continue
            try:
                yield node, ray.get(call)
            except RayError as error:
                node.silence = str(error).strip().rpartition("\n")[2]


def _try_links(probes: _Probes, ports: range) -> None:
    peers = {}
    for machine, port in probes.ask("listen", lambda m: [m.ip, ports]):
        if isinstance(port, str):
            machine.deafness = port
        else:
            peers[machine.name] = (machine.ip, port)
    for machine, unreached in probes.ask("call", lambda _: [peers]):
        machine.unreached = unreached


def _try_path(probes: _Probes, path: str) -> None:
    """Each machine writes a file, and looks for all the others'."""
    files: dict[Machine, str] = {}

    def file_of(machine: Machine) -> list[str]:
        name = f"{path.rstrip('/')}/.oarlock-doctor-{secrets.token_hex(8)}"
        return [files.setdefault(machine, name)]

    written = []
    try:
        for machine, reason in probes.ask("write", file_of):
            if reason is None:
                written.append(files[machine])
            machine.unwritable = reason and reason.replace(files[machine], path)
        for machine, sees in probes.ask("sees_all", lambda m: [[] if m.unwritable else written]):
            machine.sees_all_files = sees
    finally:
        list(probes.ask("remove", file_of))
