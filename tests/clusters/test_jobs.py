"""`oarlock submit`, `jobs`, `logs` and `stop`, against a cluster of two hosts."""

import json
import runpy
import subprocess
import sys
import sysconfig
import threading
import venv
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import numpy as np
import pytest
import yaml
from typer.testing import CliRunner

import oarlock as ol
from oarlock.cli import jobs, shipping
from oarlock.cli.commands import app
from tests.processes import DEADLINE, ROOT, environment, eventually

OARLOCK = Path(sys.executable).with_name("oarlock")
BROUGHT = ("oarlock", "cloudpickle", "threadpoolctl", "fsspec", "safetensors")
ARGUMENTS = ["--help", "--", "two words", "it's", '"q"', "", "$HOME", "`id`;", "a\nb", "*", "\\é"]

MODEL = """
import numpy as np
import oarlock as ol


def loss(params, x, y):
    with ol.stage(0):
        h = np.tanh(x @ params["w0"])
    with ol.stage(1):
        h = np.tanh(h @ params["w1"])
    with ol.stage(2):
        return np.mean((h @ params["w2"] - y) ** 2)


def train(cluster, microbatches):
    rng = np.random.default_rng(0)
    params = {f"w{i}": rng.normal(size=(4, 4)) for i in range(3)}
    trainer = ol.Trainer(cluster, loss, params, ol.optim.Adam(0.05), microbatches=microbatches)
    return trainer, [trainer.step(*rng.normal(size=(2, 10, 4))) for _ in range(5)]


@ol.op
def whence(_):
    import socket, sys

    return [socket.gethostname(), sys.executable, ol.__file__]
"""

TRAIN = """
import json, os, sys
import oarlock as ol
from model import train, whence

with ol.connect() as cluster:
    trainer, losses = train(cluster, microbatches=3)
    trainer.save(os.environ["CHECKPOINT"])
    devices = [ol.Pipeline(cluster, whence, placement=[d.name])(0) for d in cluster.devices]
files = sorted(os.listdir())
print("RESULT", json.dumps([losses, devices, files, sys.argv[1:], os.environ["NOTE"]]))
sys.exit(7)
"""

LINGER = """
import os, signal, sys, time

def leave(*_):
    print("leaving, with", os.environ["RAY_JOB_STOP_WAIT_TIME_S"], "s to spare")
    sys.exit()

signal.signal(signal.SIGTERM, leave)
print("started")
time.sleep(100)
"""

STREAM = """
import pathlib, sys, time
import numpy as np
import oarlock as ol

def batches():
    yield from [np.ones(3)] * 2
    pathlib.Path(sys.argv[1], "waiting").touch()
    time.sleep(200)

with ol.connect() as cluster:
    trainer = ol.Trainer(cluster, lambda w, x: np.mean(w * x), 1.0, ol.optim.SGD(1), replicas=3)
    trainer.fit(batches(), checkpoint=sys.argv[1])
"""


@pytest.fixture
def bare_python(tmp_path):
    """A Python that has our Ray and NumPy, and neither Oarlock nor its other dependencies."""
    folder = tmp_path / "bare python"
    venv.create(folder, symlinks=True)
    (site,) = folder.glob("lib/*/site-packages")
    for entry in Path(sysconfig.get_path("purelib")).iterdir():
        if entry.suffix != ".pth" and not entry.name.startswith((*BROUGHT, "typer")):
            (site / entry.name).symlink_to(entry)
    return folder / "bin/python"


@pytest.fixture(scope="module")
def oarlock(hosts):
    """Runs commands beside the head, all in one Python: each would take seconds to import Ray."""
    source = """
        import json, sys
        from typer.testing import CliRunner
        from oarlock.cli.commands import app

        for line in sys.stdin:
            done = CliRunner().invoke(app, json.loads(line), catch_exceptions=False)
            print(json.dumps([done.exit_code, done.stdout, done.stderr]))
    """

    def run(*arguments):
        print(json.dumps([*map(str, arguments)]), file=script.process.stdin, flush=True)
        return subprocess.CompletedProcess(arguments, *json.loads(script.line(100)))

    with hosts[1].script(source, RAY_API_SERVER_ADDRESS=hosts.jobs_address) as script:
        yield run


def test_a_job_trains_on_two_hosts_that_lack_oarlock_as_one_device_does(
    hosts, bare_python, tmp_path
):
    folder, checkpoint = tmp_path / "project", hosts.shared / "submitted"
    (folder / "src").mkdir(parents=True)
    files = {"model.py": MODEL, "src/my job.py": TRAIN, ".gitignore": "*.log", "private.log": ""}
    files |= {".env": "TOKEN=1", "id_rsa": ""}
    for name, text in files.items():
        (folder / name).write_text(text)

    options = ["--cpu", 3, "--folder", folder, "--python", bare_python]
    options += ["--env", f"CHECKPOINT={checkpoint}", "--env", "NOTE=a=b c"]
    command = [OARLOCK, "submit", *options, folder / "src/my job.py", *ARGUMENTS]
    done = hosts[1].run(command, 100, PYTHONPATH=None, RAY_API_SERVER_ADDRESS=hosts.jobs_address)
    assert done.returncode == 7, done.stdout + done.stderr
    assert done.stderr.splitlines()[-1].endswith("failed with status 7")
    (result,) = (line for line in done.stdout.splitlines() if line.startswith("RESULT "))
    losses, devices, sent, arguments, note = json.loads(result.removeprefix("RESULT "))
    assert (arguments, note) == (ARGUMENTS, "a=b c")
    assert not {"private.log", ".env", "id_rsa"} & {*sent}
    assert "not sent: .env, id_rsa." in done.stderr

    names, pythons, packages = zip(*devices, strict=True)
    assert (len(names), set(names)) == (3, {hosts[0].name, hosts[1].name})
    assert set(pythons) == {str(bare_python)}
    assert all(Path(package).is_relative_to(hosts.folder) for package in packages)

    with ol.Simulator(1) as one:
        trainer, expected = runpy.run_path(folder / "model.py")["train"](one, microbatches=1)
        np.testing.assert_allclose(losses, expected, rtol=1e-10)
        params = trainer.params()
        trainer.load(checkpoint)
        for name, value in trainer.params().items():
            np.testing.assert_allclose(value, params[name], rtol=1e-9)


def test_a_job_outlives_ctrl_c_and_is_stopped_gently(hosts, oarlock, tmp_path):
    (tmp_path / "linger.py").write_text(LINGER)
    job = oarlock("submit", "--no-wait", tmp_path / "linger.py").stdout.strip()

    # The option counts for more than the variable, which is not so in Ray's client.
    follow = [OARLOCK, "logs", "--address", hosts.jobs_address, "--follow", job]
    with hosts[1].command(follow, RAY_API_SERVER_ADDRESS="http://127.0.0.1:1") as follower:
        while follower.line() != "started":
            pass
        follower.interrupt()
        assert follower.status() == 130
        assert f"job {job} goes on" in follower.errors()
        assert f"oarlock stop --address {hosts.jobs_address} {job}" in follower.errors()

    (row,) = (row.split() for row in oarlock("jobs").stdout.splitlines() if job in row)
    assert (row[:3], row[-1]) == ([job, "running", "-"], "linger.py")
    stopped = oarlock("stop", job)
    assert (stopped.returncode, stopped.stderr.split()[-1]) == (0, "stopped")
    assert oarlock("logs", job).stdout.endswith("started\nleaving, with 300 s to spare\n")


def test_an_interpreter_with_another_ray_is_refused(oarlock, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import ray; ray.__version__ = '2.999.0'")
    (python := tmp_path / "python").write_text(
        f'#!/bin/sh\nPYTHONPATH={tmp_path}:$PYTHONPATH exec {sys.executable} "$@"'
    )
    python.chmod(0o700)
    done = oarlock("submit", "--python", python, tmp_path / "sitecustomize.py")
    assert (done.returncode, done.stderr.count("\n")) == (125, 1), done.stderr
    assert "version mismatch" in done.stderr and "has Ray 2.999.0" in done.stderr


def test_the_rayjobs_pods_outlast_the_last_checkpoint(hosts, oarlock, tmp_path):
    """KubeRay asks for the job's stop, and at once has each pod run its hook and end."""
    _, manifest = yaml.safe_load_all((ROOT / "examples/deploy/rayjob.yaml").read_text())
    cluster = manifest["spec"]["rayClusterSpec"]
    groups = [cluster["headGroupSpec"], *cluster["workerGroupSpecs"]]
    hooks = [x["template"]["spec"]["containers"][0]["lifecycle"]["preStop"] for x in groups]
    (tmp_path / "stream.py").write_text(STREAM)
    folder = hosts.shared / "deleted"
    job = oarlock("submit", "--no-wait", "--cpu", 3, tmp_path / "stream.py", folder).stdout.strip()
    assert eventually((folder / "waiting").exists, 100)
    pods = [hosts[n].popen(hook["exec"]["command"]) for n, hook in enumerate(hooks)]
    with ThreadPoolExecutor(1) as pool:
        pool.submit(oarlock, "stop", job)
        assert eventually(lambda: any(pod.poll() is not None for pod in pods))
        assert (folder / "step-00000002/manifest.json").exists()
    assert [pod.wait(DEADLINE) for pod in pods] == [0, 0]


def test_a_failed_request_gives_one_line(hosts, oarlock):
    stranger = {"RAY_API_SERVER_ADDRESS": hosts.jobs_address, "RAY_AUTH_TOKEN": "0" * 64}
    answers = {
        "no Jobs API answers": oarlock("jobs", "--address", "http://127.0.0.1:1"),
        "no token that": hosts[1].run([OARLOCK, "jobs"], 100, **stranger),
        "there is no job '../jobs'": oarlock("stop", "../jobs"),
    }
    for expected, done in answers.items():
        assert (done.returncode, done.stdout, done.stderr.count("\n")) == (125, "", 1), done.stderr
        assert expected in done.stderr


def test_a_nodes_own_packages_come_before_the_spares(bare_python, tmp_path):
    package = shipping.pack(tmp_path / "sent")
    (site,) = bare_python.parent.parent.glob("lib/*/site-packages")
    (site / "fsspec.py").touch()
    source = "import oarlock, fsspec, safetensors as s; print(fsspec.__file__); print(s.__file__)"
    done = subprocess.run(
        [bare_python, "-c", source],
        capture_output=True,
        text=True,
        cwd=package.parent,
        env=environment(PYTHONPATH=""),
        timeout=DEADLINE,
    )
    own, spare = map(Path, done.stdout.splitlines())
    assert own == site / "fsspec.py"
    assert spare.is_relative_to(package)
    assert sysconfig.get_platform() in spare.parts


@pytest.fixture
def refusal(monkeypatch):
    """What the command says before it has asked any server."""
    for name in ("RAY_API_SERVER_ADDRESS", "RAY_ADDRESS"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setitem(sys.modules, "aiohttp", None)  # as if the extra were not installed

    def invoke(*arguments, **variables):
        done = CliRunner().invoke(app, arguments, env=variables)
        assert done.exit_code in (2, 125), done.exception
        return done.output

    return invoke


def test_a_cluster_whose_ray_is_too_old_gets_no_job(tmp_path):
    pytest.importorskip("aiohttp", reason="needs the extra `jobs`")

    class Old(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(b'{"version": "4", "ray_version": "2.49.2"}')

    (script := tmp_path / "job.py").touch()
    with HTTPServer(("127.0.0.1", 0), Old) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}"
        command = [sys.executable, "-m", "oarlock", "submit", "--address", address, script]
        env = environment(RAY_AUTH_TOKEN="0" * 64, no_proxy="*")
        done = subprocess.run(command, capture_output=True, text=True, env=env, timeout=DEADLINE)
        server.shutdown()
    assert done.returncode == 125
    assert f"{address} has Ray 2.49.2, and Oarlock needs 2.52 or later" in done.stderr


def test_without_the_extra_its_name_is_given(refusal):
    assert "extra `jobs`" in refusal("jobs")


@pytest.mark.parametrize(
    ("address", "instead"),
    [
        ("head:6379", "http://head:8265"),
        ("ray://head:10001", "http://head:8265"),
        ("auto", "http://127.0.0.1:8265"),
    ],
)
def test_an_address_that_is_no_url_is_answered_with_the_likely_one(refusal, address, instead):
    assert f"try --address {instead}" in refusal("jobs", "--address", address)
    assert f"RAY_ADDRESS is {address}" in refusal("jobs", RAY_ADDRESS=address)


@pytest.mark.parametrize(
    "options", ["--env NAME", "--env =1", "--cpu 0", "--pip rich --python py", "--folder /usr/bin"]
)
def test_bad_options_are_refused(refusal, options):
    assert options.split()[0] in refusal("submit", *options.split(), __file__)


def test_the_address_defaults_as_in_rays_own_command(monkeypatch):
    monkeypatch.setenv("RAY_API_SERVER_ADDRESS", "https://first/")
    monkeypatch.setenv("RAY_ADDRESS", "http://second")
    assert jobs.find_address(None) == "https://first"
    monkeypatch.delenv("RAY_API_SERVER_ADDRESS")
    assert jobs.find_address(None) == "http://second"
    monkeypatch.delenv("RAY_ADDRESS")
    assert jobs.find_address(None) == "http://127.0.0.1:8265"


@pytest.mark.parametrize(
    ("state", "code", "status", "outcome"),
    [
        ("succeeded", 0, 0, "succeeded"),
        ("failed", -9, 137, "failed with status 137"),
        ("failed", None, 1, "failed: no such package"),
        ("stopped", None, 143, "stopped"),
    ],
)
def test_a_jobs_status_is_what_a_shell_would_give(state, code, status, outcome):
    job = jobs.Job("id", state, "python", datetime.now(), code, "no such package\n")
    assert (job.status, job.outcome) == (status, outcome)


def test_the_command_line_starts_without_ray():
    source = "import sys, oarlock.cli.commands; sys.exit('ray' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", source], timeout=DEADLINE).returncode == 0
