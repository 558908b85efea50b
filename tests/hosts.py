"""A real Ray cluster of several hosts on this machine, each in Linux namespaces of its own.

    with Hosts(dashboard=True) as hosts:
        head, other = hosts.add(), hosts.add(resources={"disk": 1}, labels={"rack": "b"})
        with head.script("import ray; ray.init(); print(len(ray.nodes()))") as script:
            assert script.line() == "2"

The hosts are joined by a bridge and have no route out. Each has its own address, name, process
ids, /dev/shm and Ray folder. Ray asks for a token, and its health checks are the default ones.

Whatever holds a namespace open waits for the end of a pipe from this process. So all of it goes,
files included, however this process ends.
"""

import ctypes
import importlib.util
import json
import os
import queue
import secrets
import shutil
import signal
import subprocess
import sys
import tempfile
import textwrap
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from subprocess import PIPE, STDOUT

import psutil

from tests.processes import DEADLINE, ROOT, Script, environment

_SUBNET = "10.99.0"
_MOST = 250
_START_SECONDS = 100
_NAMESPACES = ["--net", "--mount", "--uts", "--pid", "--fork", "--kill-child", "--mount-proc"]

_SWITCH = """
ip link add bridge0 type bridge
ip link set bridge0 up
echo ready
cat
rm -rf "$1" || { sleep 2; rm -rf "$1"; }  # dying hosts may still be writing
"""

# A host's first process. It adopts the orphans, and the kernel ends all the others when it ends.
_INIT = """
echo "$2" > /proc/sys/kernel/hostname
mount --bind "$1/names" /etc/hosts  # without a route out, Ray finds its address by the host's name
for own in /dev/shm "$1/ray" "$1/private"; do mount -t tmpfs tmpfs "$own"; done
ip link set lo up
echo ready
cat
exit  # or the shell would give its place to cat, which reaps nobody
"""


class Hosts:
    """The network, and the cluster on it. The first host that is added is the head.

    `dashboard` gives the head a Jobs API, at `jobs_address`. `variables` are set on every host.
    `shared` is a folder that all hosts and this process see; `private` is one that exists on
    each host, with contents of that host's own.
    """

    address = f"{_SUBNET}.1:6379"
    jobs_address = f"http://{_SUBNET}.1:8265"

    def __init__(self, dashboard=False, **variables):
        self.dashboard = dashboard
        self.token = secrets.token_hex(32)
        self._variables = variables
        self._hosts = []

    @staticmethod
    def unavailable():
        """Why there can be no hosts here, or None."""
        if sys.platform != "linux" or os.geteuid() != 0:
            return "network namespaces need root, on Linux"
        for tool in ("ip", "unshare", "nsenter"):
            if shutil.which(tool) is None:
                return f"there is no `{tool}`: install iproute2 and util-linux"
        if importlib.util.find_spec("aiohttp_cors") is None:
            return "there is no ray[default]: install the extra `jobs`"
        trial = "ip link add bridge0 type bridge && ip link add veth0 type veth peer name veth1"
        done = subprocess.run(["unshare", *_NAMESPACES, "sh", "-c", trial], capture_output=True)
        return (
            f"namespaces are refused: {done.stderr.decode().strip()}" if done.returncode else None
        )

    def __enter__(self):
        # Not under TMPDIR: the paths of Ray's sockets must be short.
        self.folder = Path(tempfile.mkdtemp(prefix="hosts-", dir="/tmp"))
        self._switch = _hold(["--net"], _SWITCH, self.folder)
        self.shared, self.private = self.folder / "shared", self.folder / "private"
        for name in ("shared", "private", "ray", "home"):
            (self.folder / name).mkdir()
        # With this file, Ray does not ask cloud metadata addresses where it runs.
        (self.folder / "home/ray_bootstrap_config.yaml").write_text("{}")
        names = (f"{_SUBNET}.{n} host{n}\n" for n in range(1, _MOST + 1))
        (self.folder / "names").write_text("127.0.0.1 localhost\n" + "".join(names))
        return self

    def __exit__(self, *_):
        for host in self._hosts:
            host.kill()
        self._switch.communicate()

    def __getitem__(self, index):
        """The hosts in the order in which they were added, killed ones too."""
        return self._hosts[index]

    def add(self, cpus=2, resources=None, labels=None, *, gpus=0, wait=True, **variables):
        """Start a host, with Ray on it. Without `wait`, several start at once: call `wait()`."""
        options = [
            f"--num-cpus={cpus}",
            f"--num-gpus={gpus}",
            f"--resources={json.dumps(resources or {})}",
            "--labels=" + ",".join(f"{key}={value}" for key, value in (labels or {}).items()),
            f"--object-store-memory={300 << 20}",
            "--include-log-monitor=false",  # each process of Ray's takes a second to start
        ]
        if self._hosts:
            options.append(f"--address={self.address}")
        else:
            options += ["--head", "--disable-usage-stats", "--no-monitor"]
            options += [f"--include-dashboard={self.dashboard}", f"--dashboard-host={_SUBNET}.1"]
        host = self.add_without_ray(**variables)
        host._start_ray(options)
        if wait:
            self.wait()
        return host

    def add_without_ray(self, **variables):
        """A machine on the network that is no node, such as the one that jobs are sent from."""
        assert len(self._hosts) < _MOST, "the subnet is full"
        self._hosts.append(Host(self, len(self._hosts) + 1, self._variables | variables))
        return self._hosts[-1]

    def wait(self):
        """Until every host has joined the cluster."""
        for host in self._hosts:
            host._wait_for_ray()

    def _link(self, *arguments):
        command = ["nsenter", "--net", f"--target={self._switch.pid}", "ip", "link", *arguments]
        subprocess.run(command, check=True)


class Host:
    """One machine. What runs on it has RAY_ADDRESS and the token set, and starts in the checkout.

    Keyword arguments in capitals set variables, and None unsets one.
    """

    def __init__(self, hosts, number, variables):
        self.name, self.ip = f"host{number}", f"{_SUBNET}.{number}"
        self._hosts = hosts
        self._children = []
        self._starting = None
        self._variables = {
            "HOME": hosts.folder / "home",
            "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
            "no_proxy": "*",
            "RAY_ADDRESS": hosts.address,
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": hosts.token,
            "RAY_TMPDIR": hosts.folder / "ray",
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": "off",
        } | variables
        self._holder = _hold(_NAMESPACES, _INIT, hosts.folder, self.name)
        (self._init,) = psutil.Process(self._holder.pid).children()
        peer = ["peer", "name", "eth0", "netns", str(self._init.pid)]
        hosts._link("add", self.name, "up", "master", "bridge0", "type", "veth", *peer)
        self.run(
            ["sh", "-ec", f"ip addr add {self.ip}/24 dev eth0; ip link set eth0 up"], check=True
        )

    def _start_ray(self, options):
        command = [sys.executable, "-m", "ray.scripts.scripts", "start", *options]
        with open(self._hosts.folder / f"{self.name}.log", "w") as log:
            self._starting = self.popen(
                [*command, f"--node-ip-address={self.ip}"],
                cwd=self._hosts.private,
                stdout=log,
                stderr=STDOUT,
                RAY_ADDRESS=None,
            )

    def _wait_for_ray(self):
        starting, self._starting = self._starting, None
        if starting is not None and starting.wait(_START_SECONDS) != 0:
            log = (self._hosts.folder / f"{self.name}.log").read_text()
            raise RuntimeError(f"Ray did not start on {self.name}:\n{log}")

    def popen(self, argv, cwd=ROOT, **options):
        """A `psutil.Popen` of the command itself, with no process in between."""
        variables = self._variables | {k: options.pop(k) for k in list(options) if k.isupper()}
        env = {k: v for k, v in environment(**variables).items() if variables.get(k, v) is not None}
        enter = ["nsenter", "--net", "--mount", "--uts", f"--target={self._init.pid}"]
        # A test run in the background may have inherited an ignored SIGINT.
        command = [*enter, "env", "--default-signal=INT", f"--chdir={cwd}", *map(str, argv)]
        options = {"stdin": subprocess.DEVNULL, "text": True} | options

        def start():
            # This thread's children are born among the host's processes.
            with open(f"/proc/{self._init.pid}/ns/pid") as namespace:
                if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), 0) != 0:
                    raise OSError(ctypes.get_errno(), f"cannot enter {self.name}")
            return psutil.Popen(command, env=env, start_new_session=True, **options)

        with ThreadPoolExecutor(1) as thread:
            self._children.append(child := thread.submit(start).result())
        return child

    def run(self, argv, timeout=DEADLINE, check=False, **options):
        """As `subprocess.run`, with the output captured."""
        with self.popen(argv, stdout=PIPE, stderr=PIPE, **options) as child:
            try:
                output, errors = child.communicate(timeout=timeout)
            except BaseException:
                child.kill()
                raise
        if check and child.returncode != 0:
            raise RuntimeError(f"{argv} failed on {self.name}:\n{output}{errors}")
        return subprocess.CompletedProcess(argv, child.returncode, output, errors)

    def script(self, source, *args, **options):
        """Python source, as a `Script` that runs on this host."""
        return self.command([sys.executable, "-uc", textwrap.dedent(source), *args], **options)

    def command(self, argv, **options):
        """Any command, as a `Script` that runs on this host."""
        return _Command(self, argv, options)

    def path(self, path):
        """Where this process finds what the host has at `path`."""
        return Path(f"/proc/{self._init.pid}/root{path}")

    def processes(self):
        """The host's living processes, by the pid that they have there."""
        namespace, found = os.readlink(f"/proc/{self._init.pid}/ns/pid"), {}
        for pid in psutil.pids():
            with suppress(OSError, psutil.NoSuchProcess):
                if os.readlink(f"/proc/{pid}/ns/pid") == namespace:
                    status = Path(f"/proc/{pid}/status").read_text()
                    inner = status.partition("NSpid:")[2].splitlines()[0].split()[-1]
                    if (process := psutil.Process(pid)).status() != psutil.STATUS_ZOMBIE:
                        found[int(inner)] = process
        return found

    def signal(self, pid, number=signal.SIGKILL):
        """Signal a process by the pid that it has on this host, such as a device's."""
        self.run(["sh", "-c", f"kill -{int(number)} {int(pid)}"], check=True)

    def cut(self):
        """Unplug the switch's end of the link: packets vanish, and nobody is told."""
        self._hosts._link("set", self.name, "nomaster")

    def heal(self):
        self._hosts._link("set", self.name, "master", "bridge0")

    def kill(self):
        """End all its processes. Peers see connections close, unless the link was cut first."""
        if self._holder.returncode is not None:
            return
        self._starting = None
        with suppress(psutil.NoSuchProcess):
            self._init.kill()
        for child in self._children:  # the first process cannot end before these are reaped
            child.wait()
        self._holder.communicate()

    def __repr__(self):
        return f"Host({self.name}, {self.ip})"


class _Command(Script):
    def __init__(self, host, argv, options):
        self._errors = tempfile.TemporaryFile("w+")  # noqa: SIM115
        self.process = host.popen(argv, stdin=PIPE, stdout=PIPE, stderr=self._errors, **options)
        self._seen = set()
        self._lines = queue.Queue()
        threading.Thread(target=self._read, daemon=True).start()


def _hold(namespaces, script, *arguments):
    """Run a script in new namespaces, out of reach of Ctrl-C, until it says that it is ready."""
    command = ["unshare", *namespaces, "bash", "-ec", script, "oarlock-hosts", *arguments]
    holder = subprocess.Popen(
        command, stdin=PIPE, stdout=PIPE, stderr=STDOUT, text=True, start_new_session=True
    )
    if (said := holder.stdout.readline()) != "ready\n":
        raise RuntimeError(f"no namespaces: {said}{holder.communicate()[0]}")
    return holder
