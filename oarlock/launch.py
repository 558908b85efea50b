"""The cluster that a script is launched on."""

import json
import os
import threading
from contextlib import suppress
from inspect import signature
from typing import Any

from oarlock.cluster import Cluster
from oarlock.devices.base.errors import BadValueError
from oarlock.simulator import Simulator

LAUNCH_VARIABLE = "OARLOCK_CLUSTER"  # how `oarlock run` tells `connect` its options

_connecting = threading.Lock()
_connected: Cluster | None = None


def connect() -> Cluster:
    """The cluster that `oarlock run` was told to use; without it, two CPU devices."""
    global _connected
    with _connecting:
        if _connected is None or _connected._dispatcher.closed:
            options = _options()
            if "sim" in options:
                _connected = Simulator(options["sim"])
            else:
                if not options.keys() & {"cpu", "gpu"}:
                    options["cpu"] = 2
                _connected = Cluster(**options)
        return _connected


def _options() -> dict[str, Any]:
    text = os.environ.get(LAUNCH_VARIABLE) or "{}"
    with suppress(ValueError, RecursionError):
        options = json.loads(text)
        if isinstance(options, dict) and options.keys() <= {"sim", *signature(Cluster).parameters}:
            return options
    raise BadValueError(
        f'{LAUNCH_VARIABLE} must be options in JSON such as {{"cpu": 2}}, not {text!r:.200}'
    )
