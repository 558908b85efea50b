"""Reaching a Ray cluster, or starting a private one that keeps to this machine.

By default Ray listens on every interface, reports usage and asks cloud metadata addresses where it
is. No setting stops all that, so the quiet start leaves out the process that does the asking.
"""

import atexit
import ctypes
import importlib
import ipaddress
import logging
import math
import os
import secrets
import signal
import socket
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import ray

from oarlock.devices.base import machine
from oarlock.devices.base.errors import BadValueError, OarlockError
from oarlock.devices.base.interrupts import Held
from oarlock.devices.ray import reaper, releases

_OBJECT_STORE_BYTES = 100 << 20  # values travel through channels instead
_NO_CLIENT = (
    "but the driver must be on a node, where its devices can reach it. Send the script with "
    "`oarlock submit`, or run it on the cluster with address='auto'"
)
_lock = threading.RLock()
_private_address: str | None = None
_reapers: list[object] = []  # kept, since Python warns of a running child that is dropped
_loopback = ExitStack()  # undoes what confines this process to loopback


def is_private() -> bool:
    """Whether the Ray in use is the one that `start_private` started."""
    return bool(ray.is_initialized()) and _address_in_use() == _private_address


def has_autoscaler() -> bool:
    """Whether nodes may be added on demand. Only such a cluster names the types of its nodes."""
    try:
        nodes = _hook("ray._private.worker", "global_worker").gcs_client.get_all_node_info()
        return any(node.node_type_name for node in nodes.values())
    except AttributeError:
        return not is_private()


def _address_in_use() -> str:
    return str(ray.get_runtime_context().gcs_address)


def ensure_ray(address: str | None) -> None:
    """Use the Ray that is initialised, else `address` or RAY_ADDRESS, else a private one."""
    releases.check_release(ray.__version__, "this process")
    with _lock:
        if ray.util.client.ray.is_connected():
            raise BadValueError(f"this process uses Ray Client, {_NO_CLIENT}")
        if ray.is_initialized():
            if address is not None and not _names_ray_in_use(address):
                raise BadValueError(
                    f"address={address!r} conflicts with the Ray in use, at {_address_in_use()}. "
                    "Leave the address out, or call ray.shutdown() first"
                )
            return
        address = address or os.environ.get("RAY_ADDRESS") or "local"
        if address == "local":
            start_private()
        elif address.startswith("ray://"):
            raise BadValueError(f"{address} is a Ray Client address, {_NO_CLIENT}")
        else:
            _loopback.close()
            try:
                ray.init(address=address, logging_level=logging.WARNING)
            except ConnectionError as error:
                raise OarlockError(f"no Ray cluster at {address!r}: {error}") from error
            except RuntimeError as error:
                ray.shutdown()  # or it would count as initialised
                releases.explain_mismatch(error, address)
                raise


def _names_ray_in_use(address: str) -> bool:
    if address in ("auto", "local"):
        return is_private() == (address == "local")
    host, _, port = address.rpartition(":")
    host_in_use, _, port_in_use = _address_in_use().rpartition(":")
    if port != port_in_use:
        return False
    if host in (host_in_use, "localhost", "127.0.0.1"):
        return host == host_in_use or host_in_use == ray.util.get_node_ip_address()
    try:
        return socket.gethostbyname(host) == host_in_use
    except (OSError, UnicodeError):
        return False


def start_private(**options: Any) -> None:
    """The quiet start. It ends with this process; `options` go to `ray.init`."""
    global _private_address
    # If it were interrupted, Ray would leave running the processes that it had started so far.
    with _lock, Held(), ExitStack() as starting:
        _loopback.close()
        _confine_to_loopback()
        node = _hook("ray._private.node", "Node")
        if not hasattr(node, "start_api_server"):
            raise _refusal("would ask cloud metadata addresses which cloud it runs on")
        starting.enter_context(mock.patch.object(node, "start_api_server"))
        if hasattr(node, "start_monitor"):  # the autoscaler, which only slows start and exit
            starting.enter_context(mock.patch.object(node, "start_monitor"))
        utils = _hook("ray._private", "utils")
        if hasattr(utils, "get_dashboard_dependency_error"):  # as if ray[default] were absent
            absent = mock.patch.object(utils, "get_dashboard_dependency_error", ImportError)
            starting.enter_context(absent)
        services = _hook("ray._private", "services")
        if sys.platform == "linux" and hasattr(services, "ConsolePopen"):
            apart = _sheltered(services.ConsolePopen)
            starting.enter_context(mock.patch.object(services, "ConsolePopen", apart))
        _require_token()
        defaults: dict[str, Any] = {
            "include_dashboard": False,
            "logging_level": logging.WARNING,
            "num_cpus": math.ceil(machine.cores()),  # Ray would count half a core as none
            "object_store_memory": _OBJECT_STORE_BYTES,
            "_system_config": {"worker_niceness": 0},  # else devices yield to every other process
        }
        _on_a_lasting_thread(partial(ray.init, address="local", **(defaults | options)))
        if outward := _outward_addresses():
            ray.shutdown()
            raise _refusal(f"listened at {', '.join(outward)}, and has been ended")
        _private_address = _address_in_use()
        # Without it Ray still ends with the program, only more slowly.
        with suppress(AttributeError, KeyError, OSError):
            raylet = _hook("ray._private.worker", "_global_node").all_processes["raylet"][0]
            _reapers.append(reaper.watch(raylet.process.pid))


def _sheltered(popen: Any) -> type:
    """Out of reach of our group's signals and of SIGTERM, so that the program can still save."""

    class Sheltered(popen):  # type: ignore[misc]
        def __init__(self, *args: Any, **options: Any) -> None:
            before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
            try:
                super().__init__(*args, process_group=0, **options)
            finally:
                signal.pthread_sigmask(signal.SIG_SETMASK, before)

        def terminate(self) -> None:
            self.kill()

    return Sheltered


def _on_a_lasting_thread(start: Callable[[], object]) -> None:
    """Ray has the kernel kill its processes when the thread that started them ends."""
    if threading.current_thread() is threading.main_thread():
        start()
        return
    started: Future[object] = Future()

    def start_and_stay() -> None:
        try:
            started.set_result(start())
        except BaseException as error:
            started.set_exception(error)
        else:
            threading.Event().wait()

    threading.Thread(target=start_and_stay, name="oarlock-ray", daemon=True).start()
    started.result()


def _confine_to_loopback() -> None:
    _loopback.callback(_reread_settings)
    settings = {
        "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0",  # as later releases have it, which do not warn
        "RAY_AUTH_MODE": "token",  # against the other users of this machine
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # loopback only, on Linux too
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "off",
    }
    for name, value in settings.items():
        _loopback.callback(_set_variable, name, os.environ.get(name))
        _set_variable(name, value)
    _reread_settings()
    constants = _hook("ray._private", "ray_constants")  # which were read when Ray was imported
    if not hasattr(constants, "ENABLE_RAY_CLUSTER"):
        raise _refusal("would listen on every network interface")
    _loopback.enter_context(mock.patch.object(constants, "ENABLE_RAY_CLUSTER", False))


def _reread_settings() -> None:
    with suppress(AttributeError):
        _hook("ray._raylet", "Config").initialize("")


def _outward_addresses() -> list[str]:
    """Of Ray's processes, in case a new release no longer heeds what confines it."""
    psutil = importlib.import_module("psutil")  # Ray brings its own
    hosts = {_address_in_use().rpartition(":")[0].strip("[]")}
    started = getattr(_hook("ray._private.worker", "_global_node"), "all_processes", {})
    for each in (each for kind in started.values() for each in kind):
        with suppress(psutil.Error, OSError):
            process = psutil.Process(each.process.pid)
            sockets = getattr(process, "net_connections", None) or process.connections
            hosts |= {s.laddr.ip for s in sockets() if s.status == psutil.CONN_LISTEN}
    return sorted(host for host in hosts if not _is_loopback(host))


def _is_loopback(host: str) -> bool:
    address = ipaddress.ip_address("127.0.0.1" if host == "localhost" else host)
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


def _set_variable(name: str, value: str | None) -> None:
    if value is None:
        os.environ.pop(name, None)
    else:
        os.environ[name] = value


def _require_token() -> None:
    """Without a token Ray writes one into the home folder. It caches one a process."""
    asks = _hook("ray._private.authentication.authentication_utils", "is_token_auth_enabled")
    if asks is None or not asks():
        raise _refusal("would let any user of this machine in without a token")
    has_file = "RAY_AUTH_TOKEN_PATH" in os.environ or (Path.home() / ".ray/auth_token").exists()
    if not has_file:
        os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex(32))


def _leave_ray_to_the_parent() -> None:
    """At a forked child's exit, Ray would end the parent's job and wait for threads that it lacks.

    It does so in a hook of Python's, in destructors, and in a hook of C's.
    """
    if not ray.is_initialized():
        return
    atexit.unregister(ray.shutdown)
    owners = [_hook("ray._private.worker", name) for name in ("global_worker", "_global_node")]
    ctypes.pythonapi.Py_IncRef(ctypes.py_object([*owners, _hook("ray._private.state", "state")]))
    with suppress(AttributeError):  # only glibc has it
        libc = ctypes.CDLL(None)
        libc.on_exit(libc._exit, None)  # the last to be added runs first, and gets the status


os.register_at_fork(after_in_child=_leave_ray_to_the_parent)


def _hook(module: str, name: str) -> Any:
    try:
        return getattr(importlib.import_module(module), name, None)
    except ImportError:
        return None


def _refusal(consequence: str) -> OarlockError:
    return OarlockError(
        f"Oarlock cannot keep a private Ray {ray.__version__} to itself: it {consequence}. Install "
        "an earlier release of Ray, or start one yourself and pass its `address`"
    )
