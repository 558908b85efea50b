"""A run of `fit` on two hosts that meets faults. This module is also its driver's script."""

import logging
import sys
import time
from contextlib import contextmanager

import numpy as np

import oarlock as ol

WIDTH = 128  # so that both small and large messages cross
PATIENCE = 200  # seconds; Ray takes a minute to give up a node that is cut off


def loss(params, x, y):
    for stage, w in enumerate(params):
        with ol.stage(stage):
            x = ol.dropout(np.tanh(x @ w), 0.1)
    return np.mean((x - y) ** 2)


def batch(number):
    return tuple(np.random.default_rng(number).normal(size=(2, 160, WIDTH)))


def trainer_on(cluster, kind=ol.Trainer, **options):
    params = list(np.random.default_rng(0).normal(size=(2, WIDTH, WIDTH)) / 11)
    return kind(cluster, loss, params, ol.optim.Adam(0.01), microbatches=2, **options)


def outcome(trainer, **options):
    """The bits of every loss and of the final parameters."""
    losses = trainer.fit(batch, **{"steps": 12, "every": 4, "progress": False} | options)
    return losses, [w.tobytes() for w in trainer.params()]


class Run:
    """The driver, on the head. Its second device is on a host with the label rack=b."""

    def __init__(self, hosts, script):
        self._hosts, self._script = hosts, script

    def meet(self, fault, once_reported=lambda host: None):
        """Have `fault(host, pid)` strike the second device in the middle of a `fit`.

        Gives the seconds until the loss was reported, and until training went on.
        """
        script = self._script
        script.proceed()
        number, pid = script.line(PATIENCE).split()
        host = self._hosts[int(number) - 1]
        start = time.monotonic()
        fault(host, int(pid))
        script.proceed()
        reported, device = script.line(PATIENCE).split()
        once_reported(host)
        resumed = script.line(PATIENCE)
        verdict = device, script.line(PATIENCE)
        assert verdict == ("cpu:1", "the same bits"), f"{verdict}\n{script.errors()}"
        return float(reported) - start, float(resumed) - start


@contextmanager
def running(hosts):
    with hosts[0].command([sys.executable, "-um", __spec__.name, hosts.shared]) as script:
        yield Run(hosts, script)
        script.process.stdin.close()
        assert script.status() == 0, script.errors()


def _say(*words):
    print(*words, file=sys.__stdout__)


class _Restarts(logging.Handler):
    def emit(self, record):
        if record.msg.startswith("restart"):
            _say(time.monotonic(), record.args[-1].device)


def _drive(folder):
    import ray

    sys.stdout = sys.stderr  # Ray prints its news of a death
    ray.init(log_to_driver=False)
    logging.basicConfig()
    logging.getLogger("oarlock").addHandler(_Restarts())
    cluster = ol.Cluster(cpu=2, labels=[{"rack": "a"}, {"rack": "b"}])
    undisturbed = outcome(trainer_on(cluster))
    for run, _ in enumerate(sys.stdin):
        seen = []

        def progress(steps, _loss, seen=seen):
            if steps == 6 and steps not in seen:
                hosts = {node["NodeID"]: node["NodeManagerAddress"] for node in ray.nodes()}
                _say(hosts[cluster.devices[1].node].split(".")[-1], cluster.devices[1].pid)
                input()
            elif steps == 5 and steps in seen:
                _say(time.monotonic())
            seen.append(steps)

        found = outcome(trainer_on(cluster), checkpoint=f"{folder}/run{run}", progress=progress)
        _say("the same bits" if found == undisturbed else "other bits")


if __name__ == "__main__":
    _drive(sys.argv[1])
