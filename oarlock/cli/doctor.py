"""`oarlock doctor`: what a cluster offers, and what is wrong with it."""

import json
import os
import signal
import subprocess
import sys
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from oarlock.cli import jobs
from oarlock.devices.base.errors import OarlockError
from oarlock.devices.transport.edges.handshake import checked_ports

if TYPE_CHECKING:
    from oarlock.cli.survey import Machine, Survey

_TO_JOIN = "Run this on a node, with the cluster's token, or give the dashboard's URL as --address."
_SAME_EVERYWHERE = ("Python", "numpy", "oarlock", "cloudpickle")  # pickles pass between them
_OLDEST = {
    "numpy": ([2, 1], "Install 2.1 or later there, or submit jobs with --pip 'numpy>=2.1'."),
    "cupy": ([14, 2], "Install the extra cuda12 or cuda13 there, which brings 14.2 or later."),
}


@dataclass(frozen=True)
class Finding:
    is_fault: bool  # else a warning: jobs run all the same
    problem: str
    remedy: str

    def __str__(self) -> str:
        return f"{'FAULT' if self.is_fault else 'warning'}: {self.problem}\n  {self.remedy}"


def examine(address: str | None, path: str | None, timeout: int) -> int:
    """Print the report and give the status: 1 if there is a fault.

    The work is done in another process, which an alarm ends: some of Ray's waits have no limit,
    and cannot be interrupted. Given a Jobs API, that process is a job.
    """
    address = address or os.environ.get("RAY_ADDRESS") or "local"
    if path is not None and "://" not in path:
        path = os.path.abspath(path)
    ports = checked_ports() or (0, 0)  # port 0 lets the kernel choose

    def arguments(address: str | None) -> list[str]:
        return ["-m", __name__, json.dumps([address, path, *ports, timeout])]

    if jobs.is_url(address):
        server = jobs.Server(address)
        job_id = server.submit(arguments(None))
        job = server.follow(job_id, lambda text: print(text, end="", flush=True), timeout)
        if not job.ended:
            server.stop(job_id)
        elif job.exit_code is None:
            raise OarlockError(f"job {job_id} {job.outcome}")
        code = job.exit_code if job.ended else -signal.SIGALRM
    else:
        code = subprocess.run([sys.executable, *arguments(address)]).returncode
    if code == -signal.SIGALRM:
        remedy = f"{_TO_JOIN} Else see `ray status` on the head, or raise --timeout."
        print(Finding(True, f"no full answer from {address} within {timeout} s", remedy))
    return int(code != 0)


def _report(address: str | None, path: str | None, low: int, high: int, timeout: int) -> int:
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGALRM])
    signal.alarm(timeout)

    from oarlock.cli.survey import take_survey  # the command line must start without Ray

    try:
        survey = take_survey(address, path, range(low, high + 1), patience=timeout / 4)
    except OarlockError as error:
        print(Finding(True, str(error), _TO_JOIN), flush=True)
        return 1
    found = sorted(findings(survey), key=lambda finding: not finding.is_fault)
    faults = sum(finding.is_fault for finding in found)
    total = f"faults: {faults}, warnings: {len(found) - faults}"
    print(*offers(survey), "", *found, total, sep="\n", flush=True)
    return int(faults > 0)


def offers(survey: "Survey") -> Iterator[str]:
    yield f"{survey.title}, nodes: {len(survey.nodes)}"
    for node in survey.nodes:
        yield f"\n{node.name}"
        names = sorted(node.resources.keys() | {"CPU", "GPU"}, key=lambda n: (n.lower() == n, n))
        amounts = [
            f"{name} {node.free.get(name, 0):g} of {node.resources.get(name, 0):g}"
            for name in names
            if not name.startswith("node:") and not name.endswith("memory")
        ]
        yield f"  free      {', '.join(amounts)}"
        yield f"  memory    {node.resources.get('memory', 0) / 2**30:.1f} GiB"
        yield f"  labels    {', '.join(f'{k}={v}' for k, v in sorted(node.labels.items()))}"
        if node.facts is not None:
            versions = node.facts["versions"].items()
            yield f"  software  {', '.join(f'{name} {version}' for name, version in versions)}"


def findings(survey: "Survey") -> Iterator[Finding]:
    machines = [survey.driver, *survey.nodes]
    yield from _of_ray(survey)
    yield from _of_software(machines)
    yield from _of_links(machines)
    yield from _of_path(machines, survey.path)


def _of_ray(survey: "Survey") -> Iterator[Finding]:
    for name, reason in survey.dead:
        remedy = "Read its raylet's log, and run `ray start` there again if it is still wanted."
        yield Finding(False, f"{name} is dead: {reason}", remedy)
    for reason, names in _grouped({node.name: node.silence for node in survey.nodes}):
        remedy = "It may be overloaded or cut off: see `ray status`, and its raylet's log."
        yield Finding(True, f"no answer from an actor on {names}: {reason}", remedy)
    if not any(node.resources.get(kind) for node in survey.nodes for kind in ("CPU", "GPU")):
        remedy = "Add a worker node, unless an autoscaler will."
        yield Finding(False, "no node offers a CPU or a GPU", remedy)
    if not survey.has_token:
        problem = "Ray asks for no token, so whoever reaches its ports can run code on the nodes"
        remedy = "Start every node with RAY_AUTH_MODE=token and the same RAY_AUTH_TOKEN."
        yield Finding(False, problem, remedy)
    answered = [(node, node.facts) for node in survey.nodes if node.facts is not None]
    for nice, names in _grouped({n.name: str(f["nice"]) for n, f in answered if f["nice"] > 0}):
        problem = f"actors on {names} run at nice {nice}, behind every other process"
        yield Finding(False, problem, "Set RAY_worker_niceness=0 for `ray start` there.")
    for node, facts in answered:
        if (cpus := node.resources.get("CPU", 0)) > facts["cores"]:
            problem = (
                f"{node.name} offers {cpus:g} CPUs, and its actors have {facts['cores']} cores"
            )
            yield Finding(False, problem, "Give `ray start` the true --num-cpus.")


def _of_software(machines: Sequence["Machine"]) -> Iterator[Finding]:
    known = {machine.name: machine.facts for machine in machines if machine.facts is not None}
    for package in dict.fromkeys(name for facts in known.values() for name in facts["missing"]):
        for reason, names in _grouped({n: f["missing"].get(package) for n, f in known.items()}):
            problem = f"{package} is unusable on {names}: {reason}"
            if package == "cupy":
                remedy = (
                    "GPU devices need it: install the extra cuda12 or cuda13, to suit the driver."
                )
            elif package in ("numpy", "safetensors"):
                remedy = f"Install it there, or submit jobs with --pip {package}."
            else:
                remedy = "Install Oarlock there, or use `oarlock submit`, which brings it along."
            # Only checkpoints use the last two.
            yield Finding(package not in ("fsspec", "safetensors"), problem, remedy)
    for package in _SAME_EVERYWHERE:
        groups = _grouped({name: facts["versions"].get(package) for name, facts in known.items()})
        if len(groups) > 1:
            listed = "; ".join(f"{version} on {names}" for version, names in groups)
            remedy = "Install the same everywhere: code and values pass between the nodes."
            releases = {tuple(version.split(".")[:2]) for version, _ in groups}
            yield Finding(len(releases) > 1, f"{package} differs: {listed}", remedy)
    for package, (oldest, remedy) in _OLDEST.items():
        for version, names in _grouped({n: f["versions"].get(package) for n, f in known.items()}):
            if [int(part) for part in version.split(".")[:2]] < oldest:
                yield Finding(True, f"{package} {version} on {names} is too old", remedy)


def _of_links(machines: Sequence["Machine"]) -> Iterator[Finding]:
    for reason, names in _grouped({machine.name: machine.deafness for machine in machines}):
        remedy = "Set OARLOCK_PORTS=low-high to a range with free ports."
        yield Finding(True, f"no port to listen on for {names}: {reason}", remedy)
    for target in machines:
        for reason, names in _grouped({m.name: m.unreached.get(target.name) for m in machines}):
            remedy = (
                "Let TCP pass between the nodes, or open a range and set OARLOCK_PORTS=low-high."
            )
            yield Finding(True, f"{target.name} cannot be reached from {names}: {reason}", remedy)


def _of_path(machines: Sequence["Machine"], path: str | None) -> Iterator[Finding]:
    for reason, names in _grouped({machine.name: machine.unwritable for machine in machines}):
        remedy = "Make the folder, and let Ray's user write to it."
        yield Finding(True, f"{path} cannot be written on {names}: {reason}", remedy)
    if apart := [machine.name for machine in machines if not machine.sees_all_files]:
        problem = f"{path} is not shared: others' files are missing on {', '.join(apart)}"
        remedy = "Mount one file system there on every node, or use a URL such as s3://bucket/run."
        yield Finding(True, problem, remedy)


def _grouped(values: Mapping[str, str | None]) -> list[tuple[str, str]]:
    """Each value but None, with the names that have it."""
    names = defaultdict(list)
    for name, value in values.items():
        if value is not None:
            names[value].append(name)
    return [(value, ", ".join(group)) for value, group in names.items()]


if __name__ == "__main__":
    sys.exit(_report(*json.loads(sys.argv[1])))
