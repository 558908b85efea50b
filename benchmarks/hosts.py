"""Three hosts in network namespaces: the hop between them, and how soon faults are mended."""

import json
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import ray

import oarlock as ol
from benchmarks.hop import SIZES, measure, owned
from benchmarks.hop.on_oarlock import add_twice
from benchmarks.hop.on_ray import Stage
from benchmarks.race import Contender, Run, medians, race
from benchmarks.report import OARLOCK, Ratio, ratio_table, table, verdict
from tests.clusters import training
from tests.hosts import Host, Hosts

_RACKS = [{"rack": "b"}, {"rack": "c"}]  # of the two stages; the driver's is "a"
_CALLS = "Ray actor calls"
_CONTENDERS = {
    "oarlock": Contender(OARLOCK, "benchmarks.hosts:_pipeline"),
    "actors": Contender(_CALLS, "benchmarks.hosts:_actor_calls"),
}
_TARGETS = {"64 B": 5, "32 MiB": 2.5}


def report(rounds: int) -> str:
    if reason := Hosts.unavailable():
        return f"## Several hosts\n\nNot run: {reason}."
    return f"## Several hosts\n\n{_hop(rounds)}\n\n{_faults()}"


def _hop(rounds: int) -> str:
    with Hosts() as hosts:
        for rack in "abc":
            hosts.add(labels={"rack": rack}, wait=False)
        hosts.wait()
        done = hosts[0].run([sys.executable, "-m", __spec__.name, rounds], 600, check=True)
    times = json.loads(done.stdout.splitlines()[-1])
    text = ratio_table("µs a round trip", list(SIZES), times, [Ratio(_CALLS, OARLOCK)])
    cells = [
        f"{_TARGETS[size]:g}, {verdict(theirs / ours >= _TARGETS[size])}"
        if size in _TARGETS
        else ""
        for size, theirs, ours in zip(SIZES, times[_CALLS], times[OARLOCK], strict=True)
    ]
    return f"{text}\n| Target | {' | '.join(cells)} |"


@contextmanager
def _pipeline() -> Iterator[Run]:
    with ol.Cluster(cpu=2, labels=_RACKS) as cluster:
        yield partial(measure, ol.Pipeline(cluster, add_twice))


@contextmanager
def _actor_calls() -> Iterator[Run]:
    a, b = (Stage.options(label_selector=rack).remote() for rack in _RACKS)
    yield partial(measure, lambda x: owned(ray.get(b.add.remote(a.add.remote(x)))))


def _faults() -> str:
    def for_good(fault):
        def strike(host: Host, _pid: int) -> None:
            fault(host)
            hosts.add(labels={"rack": "b"}, wait=False)

        return strike

    cases = {
        "A killed actor": (2, Host.signal),
        "A link that is cut until that is reported": (10, lambda host, _: host.cut(), Host.heal),
        "A killed node": (10, for_good(Host.kill)),
        "A link that is cut for good": (10, for_good(Host.cut)),
    }
    rows = []
    with Hosts() as hosts:
        hosts.add(labels={"rack": "a"}, wait=False)
        hosts.add(labels={"rack": "b"})
        with training.running(hosts) as run:
            for name, (most, *fault) in cases.items():
                reported, resumed = run.meet(*fault)  # which checks the bits
                target = f"{most}, {verdict(reported <= most)}"
                rows.append([name, f"{reported:.2f}", target, f"{resumed:.1f}"])
    return table(["Seconds from the fault until", "it is reported", "Target", "a step"], rows)


if __name__ == "__main__":  # the driver, on the head
    ray.init(log_to_driver=False)
    laps = race(_CONTENDERS, list(SIZES.values()), int(sys.argv[1]))
    print(json.dumps({_CONTENDERS[n].label: [s * 1e6 for s in medians(laps[n])] for n in laps}))
