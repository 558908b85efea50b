"""The cluster that a script is launched on."""

import json
import os
import threading

from oarlock.cluster import Cluster
from oarlock.simulator import Simulator

LAUNCH_VARIABLE = "OARLOCK_CLUSTER"  # how `oarlock run` tells `connect` its options

_connecting = threading.Lock()
_connected: Cluster | None = None


def connect() -> Cluster:
    """The cluster that `oarlock run` was told to use; without it, two CPU devices."""
    global _connected
    with _connecting:
        if _connected is None or _connected._dispatcher.closed:
            options = json.loads(os.environ.get(LAUNCH_VARIABLE, "{}"))
            if "sim" in options:
                _connected = Simulator(options["sim"])
            else:
                if not options.keys() & {"cpu", "gpu"}:
                    options["cpu"] = 2
                _connected = Cluster(**options)
        return _connected
