"""A node goes for good, and `fit` goes on without it."""

import json

import numpy as np
import pytest

import oarlock as ol
from tests.clusters import training
from tests.hosts import Hosts

DRIVER = """
import json, os, signal, sys
import ray
import oarlock as ol
from tests.clusters import training

ray.init(log_to_driver=False)
cluster = ol.Cluster(cpu=3, labels=[{"rack": "b"}, {"rack": "a"}, {"rack": "a"}], timeout=1)
trainer, seen = training.trainer_on(cluster, replicas=3, shard_optimizer=True), set()
say, sys.stdout = sys.stdout, sys.stderr  # Ray prints its news of a death

def progress(steps, _):
    if steps == 6 and steps not in seen:
        print("now", file=say)
        input()
    if steps == 10 and steps not in seen:  # a crash on the node that is left costs no replica
        os.kill(cluster.devices[2].pid, signal.SIGKILL)
    seen.add(steps)

losses, _ = training.outcome(trainer, checkpoint=sys.argv[1], progress=progress, min_replicas=2)
print(json.dumps([trainer.replicas, losses]), file=say)
"""
# So that Ray gives the node up in seconds.
CHECKS = {"period_ms": 500, "timeout_ms": 5000, "failure_threshold": 3, "initial_delay_ms": 1000}


@pytest.mark.timeout(600)
def test_fit_loses_a_node_for_good_and_ends_with_the_undisturbed_losses(namespaces):
    with Hosts() as hosts:
        checks = {f"RAY_health_check_{name}": str(value) for name, value in CHECKS.items()}
        hosts.add(labels={"rack": "a"}, wait=False, **checks)
        hosts.add(labels={"rack": "b"})
        with hosts[0].script(DRIVER, hosts.shared / "run") as script:
            assert script.line(training.PATIENCE) == "now"
            hosts[1].kill()
            script.proceed()
            replicas, losses = json.loads(script.line(training.PATIENCE))
            assert replicas == 2 and "going on with 2 of 3 replicas" in script.errors()
    expected, _ = training.outcome(training.trainer_on(ol.Simulator(1)))
    np.testing.assert_allclose(losses, expected, 1e-9)
