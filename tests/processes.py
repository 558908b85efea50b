"""Programs in processes of their own, and ways to see what a process leaves behind."""

import os
import queue
import signal
import subprocess
import sys
import tempfile
import textwrap
import threading
import time
from contextlib import suppress
from pathlib import Path

import psutil

import oarlock as ol

DEADLINE = 40  # seconds; only a hang comes near it
ROOT = Path(__file__).parent.parent


def eventually(condition, seconds=DEADLINE):
    end = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > end:
            return False
        time.sleep(0.02)
    return True


def environment(**extra):
    """Ours, less what would lead a child to another Ray or do the quiet start's work for it."""
    inherited = {k: v for k, v in os.environ.items() if not k.startswith(("RAY_", "OARLOCK_"))}
    return inherited | {name: str(value) for name, value in extra.items()}


def running(processes):
    """The command lines of those processes that have not ended."""
    found = []
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                found.append(" ".join(process.cmdline()).strip()[:400])
    return found


def processes_of(cluster):
    return [psutil.Process(device.pid) for device in cluster.devices]


def descriptors(pid="self"):
    """What each of a process's open descriptors refers to."""
    found = {}
    for path in Path(f"/proc/{pid}/fd").iterdir():
        with suppress(FileNotFoundError):
            found[path] = os.readlink(path)
    return found


def memfds(pid="self"):
    """The bytes of memory behind each memfd that a process has open, by inode."""
    found = {}
    for path, target in descriptors(pid).items():
        with suppress(FileNotFoundError):
            if target.startswith("/memfd:"):
                found[path.stat().st_ino] = path.stat().st_blocks * 512
    return found


def mapped_memfds():
    lines = Path("/proc/self/maps").read_text().splitlines()
    return {int(line.split()[4]) for line in lines if "/memfd:" in line}


class Gate:
    """An op that passes its input on, but blocks its device until `open` is called."""

    def __init__(self, folder, pure=False):
        self._reached = reached = Path(folder, "reached")
        self._opened = opened = Path(folder, "opened")

        @ol.op(out=lambda x: x, rowwise=True, pure=pure)
        def gate(x):
            reached.touch()
            end = time.monotonic() + 100
            while not opened.exists() and time.monotonic() < end:
                time.sleep(0.01)
            return x

        self.op = gate

    def reached(self):
        return eventually(self._reached.exists)

    def open(self):
        self._opened.touch()

    def two_stages(self, x):
        with ol.stage(0):
            h = self.op(x)
        with ol.stage(1):
            return h + 1


class Script:
    """Python source, run as a terminal runs a job. All that it started ends with the block."""

    def __init__(self, source, *args, **variables):
        self._errors = tempfile.TemporaryFile("w+")  # noqa: SIM115
        # A test run in the background may have inherited an ignored SIGINT.
        prelude = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)\n"
        self.process = psutil.Popen(
            [sys.executable, "-u", "-c", prelude + textwrap.dedent(source), *map(str, args)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._errors,
            text=True,
            cwd=ROOT,
            env=environment(**variables),
            start_new_session=True,
        )
        self._seen = set()
        self._lines = queue.Queue()
        threading.Thread(target=self._read, daemon=True).start()

    def _read(self):
        with self.process.stdout as lines:
            for line in lines:
                self._lines.put(line.strip())
        self._lines.put(None)

    def line(self, seconds=DEADLINE):
        with suppress(queue.Empty):
            if (line := self._lines.get(timeout=seconds)) is not None:
                return line
        raise AssertionError(f"the script printed nothing more:\n{self.errors()}")

    def proceed(self):
        """Answer the script's `input()`."""
        print(file=self.process.stdin, flush=True)

    def interrupt(self):
        """Ctrl-C, which goes to the whole process group."""
        os.killpg(self.process.pid, signal.SIGINT)

    def descendants(self):
        """All that were ever seen here, even if their parent is gone."""
        with suppress(psutil.NoSuchProcess):
            self._seen.update(self.process.children(recursive=True))
        return list(self._seen)

    def status(self):
        return self.process.wait(DEADLINE)

    def errors(self):
        return Path(f"/proc/self/fd/{self._errors.fileno()}").read_text()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in [*self.descendants(), self.process]:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        self.process.wait()
        self.process.stdin.close()
        self._errors.close()
