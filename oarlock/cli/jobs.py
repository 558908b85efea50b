"""Sending scripts to a cluster through Ray's Jobs API, and looking after them there."""

import asyncio
import importlib.util
import logging
import math
import os
import re
import shlex
import signal
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any
from unittest import mock
from urllib.parse import quote

from oarlock.cli import shipping
from oarlock.devices.base.errors import BadValueError, OarlockError
from oarlock.devices.ray.releases import check_release

DEFAULT_ADDRESS = "http://127.0.0.1:8265"
STOP_SECONDS = 300  # from SIGTERM to SIGKILL. Ray's own 3 are too few for a last checkpoint.

# A job's folder lies on each node, for anyone who uses the cluster.
SECRETS = [".env", ".env.*", "*.env", ".envrc", ".netrc", ".pypirc", ".aws", ".ssh", ".kube"]
SECRETS += [".docker", ".git-credentials", ".npmrc", "credentials.json", "*.pem", "*.key"]
SECRETS += ["id_rsa", "id_ecdsa", "id_ed25519"]

_CONNECT_SECONDS = 10
_ANSWER_SECONDS = 60
_POLL_SECONDS = 0.25


class JobsError(OarlockError):
    """A request to the Jobs API failed. The message is one line."""


@dataclass(frozen=True)
class Job:
    id: str
    state: str  # pending, running, succeeded, failed or stopped
    command: str
    started: datetime
    exit_code: int | None
    message: str  # Ray's reason for the state

    @property
    def ended(self) -> bool:
        return self.state not in ("pending", "running")

    @property
    def status(self) -> int:
        """What a shell would give for an ended job."""
        if self.state == "stopped":
            return 128 + signal.SIGTERM
        if self.exit_code is None:
            return int(self.state != "succeeded")
        return self.exit_code if self.exit_code >= 0 else 128 - self.exit_code

    @property
    def outcome(self) -> str:
        if self.state != "failed":
            return self.state
        if self.exit_code is None:  # the script never ran, or its node was lost: no log says why
            return f"failed: {self.message.strip()}"
        return f"failed with status {self.status}"


def is_url(address: str) -> bool:
    return re.match(r"https?://[^/]", address) is not None


def find_address(given: str | None) -> str:
    """The option, else the variables that Ray's own command reads, else this machine."""
    variables = ("RAY_API_SERVER_ADDRESS", "RAY_ADDRESS")
    for source, address in [("--address", given), *((v, os.environ.get(v)) for v in variables)]:
        if not address:
            continue
        if is_url(address):
            return address.rstrip("/")
        host = address.rpartition("://")[2].rsplit(":", 1)[0]
        likely = DEFAULT_ADDRESS if host in ("", "auto", "local") else f"http://{host}:8265"
        raise BadValueError(
            f"{source} is {address}, but jobs go to the URL of the head's dashboard: "
            f"try --address {likely}"
        )
    return DEFAULT_ADDRESS


def locate(script: Path, folder: Path | None) -> tuple[Path, str]:
    """The folder to send, and the script's path within it."""
    # A script that is a link stays where the link is: Ray sends what it points to.
    script = script.parent.resolve() / script.name
    folder = script.parent if folder is None else folder.resolve()
    if not script.is_relative_to(folder):
        raise BadValueError(f"{script} is not inside --folder {folder}")
    return folder, script.relative_to(folder).as_posix()


def secrets_in(folder: Path) -> list[str]:
    """Those at its top, which a script is the most likely to miss."""
    return sorted({path.name for pattern in SECRETS for path in folder.glob(pattern)})


class Server:
    """The Jobs API of one cluster."""

    def __init__(self, address: str | None = None) -> None:
        self.address = find_address(address)
        if not all(map(importlib.util.find_spec, ("aiohttp", "pydantic", "requests"))):
            raise JobsError("Ray's Jobs API is missing: install Oarlock with its extra `jobs`")

        from ray.job_submission import JobSubmissionClient

        class Client(JobSubmissionClient):
            def _do_request(self, *args: Any, **options: Any) -> Any:
                # Ray sets no limit. An upload counts as connecting, and may be slow.
                sending = _ANSWER_SECONDS * 10 if options.get("data") else _CONNECT_SECONDS
                return super()._do_request(*args, timeout=(sending, _ANSWER_SECONDS), **options)

        # Its only warning is that __pycache__ and the like are not sent.
        logging.getLogger("ray._private.runtime_env.working_dir").setLevel(logging.ERROR)
        # Ray lets this variable overrule the argument.
        with self._asking(), mock.patch.dict(os.environ, RAY_API_SERVER_ADDRESS=self.address):
            self._client = Client(self.address)

    def submit(
        self,
        arguments: Sequence[str],
        *,
        folder: Path | None = None,
        pip: Sequence[str] = (),
        variables: Mapping[str, str] | None = None,
        python: str | None = None,
    ) -> str:
        """Start Python with `arguments` on the head, in a copy of `folder`. Gives the job's id."""
        with self._asking():  # the job runs on the cluster's Ray, so ours may be another
            release = self._client._do_request("GET", "/api/version").json()["ray_version"]
        check_release(release, f"the cluster at {self.address}")
        if python is not None:
            self._try_interpreter(python, variables or {})
        patience = {"RAY_JOB_STOP_WAIT_TIME_S": str(STOP_SECONDS)}
        environment: dict[str, Any] = {"env_vars": patience | dict(variables or {})}
        if folder is not None:
            environment["working_dir"] = str(folder)
            environment["excludes"] = SECRETS
        if pip:
            environment["pip"] = list(pip)
        if python is not None:
            environment["py_executable"] = shlex.quote(python)  # for the devices
        return self._start([python or "python", *arguments], environment)

    def _try_interpreter(self, python: str, variables: Mapping[str, str]) -> None:
        """If its Ray is not the cluster's, a job would be pending for a quarter of an hour."""
        joins = "from oarlock.devices.ray.ray_start import ensure_ray; ensure_ray(None)"
        trial = self.wait(self._start([python, "-c", joins], {"env_vars": dict(variables)}))
        reason = self.log(trial.id).strip().rpartition("\n")[2].rpartition("OarlockError: ")[2]
        with self._asking():
            self._client.delete_job(trial.id)
        if trial.status:
            raise JobsError(f"--python {python} cannot run a job: {reason or trial.outcome}")

    def _start(self, argv: Sequence[str], environment: dict[str, Any]) -> str:
        # With `exec`, signals and the status are the script's and not a shell's.
        command = shlex.join(["exec", *argv])
        with tempfile.TemporaryDirectory() as scratch, self._asking():
            environment["py_modules"] = [str(shipping.pack(Path(scratch)))]
            return self._client.submit_job(entrypoint=command, runtime_env=environment)

    def jobs(self) -> list[Job]:
        """Those that were submitted, oldest first."""
        with self._asking():
            found = [_job(details) for details in self._client.list_jobs() if details.submission_id]
        return sorted(found, key=lambda job: job.started)

    def job(self, job_id: str) -> Job:
        with self._asking():
            try:
                details = self._client.get_job_info(quote(job_id, safe="")) if job_id else None
            except RuntimeError as error:
                if "status code 404" not in str(error):
                    raise
                details = None
        if details is None or details.submission_id is None:
            raise JobsError(f"there is no job {job_id!r} at {self.address}: see `oarlock jobs`")
        return _job(details)

    def log(self, job_id: str) -> str:
        job = self.job(job_id)
        with self._asking():
            return self._client.get_job_logs(job.id)

    def follow(self, job_id: str, write: Callable[[str], None], timeout: float = math.inf) -> Job:
        """Pass the log to `write`, from its start, until the job ends or the time is up."""
        end, shown = time.monotonic() + timeout, 0

        def show(text: str, offset: int) -> None:
            nonlocal shown
            if fresh := text[shown - offset :]:
                write(fresh)
                shown += len(fresh)

        async def stream() -> None:
            while True:  # proxies drop idle connections, and each new one starts from the top
                offset = 0
                with suppress(Exception):
                    async for text in self._client.tail_job_logs(job_id):
                        show(text, offset)
                        offset += len(text)
                await asyncio.sleep(2)

        async def watch() -> Job:
            # The stream is silent about a server that has vanished, so this decides when to stop.
            streaming = asyncio.create_task(stream())
            while not (job := self.job(job_id)).ended and time.monotonic() < end:
                await asyncio.sleep(_POLL_SECONDS)
            streaming.cancel()
            return job

        with self._quiet():
            job = asyncio.run(watch())
        try:
            show(self.log(job_id), 0)
        except JobsError as error:  # Ray serves no log that is not UTF-8. The status still counts.
            write(f"[the rest of the log is missing: {error}]\n")
        return job

    def stop(self, job_id: str) -> None:
        """Have SIGTERM sent to the script."""
        with self._asking():
            self._client.stop_job(job_id)

    def wait(self, job_id: str) -> Job:
        while not (job := self.job(job_id)).ended:
            time.sleep(_POLL_SECONDS)
        return job

    @staticmethod
    @contextmanager
    def _quiet() -> Iterator[None]:
        before = logging.root.manager.disable
        logging.disable(logging.INFO)  # Ray's client tells of every step
        try:
            yield
        finally:
            logging.disable(before)

    @contextmanager
    def _asking(self) -> Iterator[None]:
        import requests
        from ray.exceptions import AuthenticationError

        try:
            with self._quiet():
                yield
        except AuthenticationError as error:
            raise JobsError(
                f"no token that {self.address} accepts, if a cluster runs there: set "
                "RAY_AUTH_TOKEN to what `ray get-auth-token` prints on the head, or "
                "RAY_AUTH_MODE=disabled if it has none"
            ) from error
        except (ConnectionError, requests.ConnectionError, requests.Timeout) as error:
            raise JobsError(
                f"no Jobs API answers at {self.address}. If no cluster runs, `ray start --head` "
                "starts one. The head needs ray[default], and its dashboard listens on 127.0.0.1 "
                "unless told otherwise, so forward port 8265"
            ) from error
        except (OSError, RuntimeError, ValueError, KeyError) as error:
            # Ray passes on the server's whole traceback, whose last line is the reason.
            reason = str(error).strip(". \n").rpartition("\n")[2]
            raise JobsError(f"a request to {self.address} failed: {reason}") from error


def _job(details: Any) -> Job:
    return Job(
        id=details.submission_id,
        state=details.status.value.lower(),
        command=details.entrypoint.removeprefix("exec "),
        started=datetime.fromtimestamp((details.start_time or 0) / 1000),
        exit_code=details.driver_exit_code,
        message=details.message or "",
    )
