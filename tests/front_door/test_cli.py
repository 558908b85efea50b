"""`oarlock run`."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.processes import DEADLINE, environment

OARLOCK = Path(sys.executable).with_name("oarlock")
CONNECT = """
import numpy as np, oarlock as ol

cluster = ol.connect()
print(cluster, cluster is ol.connect(), ol.Pipeline(cluster, lambda x: x + 1)(np.ones(1)))
"""


@pytest.fixture
def run(tmp_path):
    def launch(source, *options, args=(), script="my script.py", command=(OARLOCK,)):
        (tmp_path / "my script.py").write_text(source)
        return subprocess.run(
            [*command, "run", *options, script, *args],
            capture_output=True,
            text=True,
            cwd=tmp_path,
            env=environment(),
            timeout=DEADLINE,
        )

    return launch


def test_sim_gives_a_simulator(run):
    done = run(CONNECT, "--sim", "3", command=(sys.executable, "-m", "oarlock"))
    assert done.stdout == "Simulator(cpu:0, cpu:1, cpu:2) True [2.]\n", done.stderr


def test_cpu_gives_actors_that_can_import_the_scripts_neighbours(run, tmp_path):
    (tmp_path / "job").mkdir()
    (tmp_path / "job/neighbour.py").write_text("def negate(x):\n    return -x\n")
    use = "from neighbour import negate\nprint(ol.Pipeline(cluster, ol.op(negate))(np.ones(1)))"
    (tmp_path / "job/main.py").write_text(CONNECT + use)
    done = run("", "--cpu", "1", script="job/main.py")
    assert (done.returncode, done.stdout) == (0, "Cluster(cpu:0) True [2.]\n[-1.]\n"), done.stderr
    assert "Traceback" not in done.stderr


@pytest.mark.parametrize("first", ["--help", "--"])
def test_arguments_arrive_unchanged(run, first):
    args = [first, "two words", "it's", '"quoted"', "", "--cpu", "9", "-x", "--", "$HOME", "*", "é"]
    source = "import json, sys; print(json.dumps([__name__, *sys.argv]))"
    done = run(source, "--sim", "1", args=args)
    assert json.loads(done.stdout) == ["__main__", "my script.py", *args]


@pytest.mark.parametrize(("source", "status"), [("", 0), ("raise SystemExit(7)", 7), ("1 / 0", 1)])
def test_the_status_is_the_scripts(run, source, status):
    done = run(source)
    assert done.returncode == status
    assert ("ZeroDivisionError" in done.stderr) == (status == 1)


def test_a_missing_script_is_named(run):
    done = run("", script="absent.py")
    assert done.returncode == 2
    assert "absent.py" in done.stderr
    assert "Traceback" not in done.stderr


@pytest.mark.parametrize(
    "options", ["--sim 2 --cpu 2", "--sim 2 --address local", "--sim 0", "--cpu 0", "--cpu two"]
)
def test_bad_options_are_refused_before_the_script_runs(run, options):
    done = run("print('ran')", *options.split())
    assert (done.returncode, done.stdout) == (2, "")
    assert options.split()[0] in done.stderr
