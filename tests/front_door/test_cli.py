"""`oarlock run` and `oarlock schedule`. The test of packaging runs a script on real actors."""

import json
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest
from typer.testing import CliRunner

import oarlock as ol
from oarlock.cli.commands import app
from tests.processes import DEADLINE, environment

OARLOCK = Path(sys.executable).with_name("oarlock")
CONNECT = """
import numpy as np, oarlock as ol

cluster = ol.connect()
print(cluster, cluster is ol.connect(), ol.Pipeline(cluster, lambda x: x + 1)(np.ones(1)))
"""


@pytest.fixture
def run(tmp_path):
    def launch(source, *options, args=(), command=(OARLOCK,)):
        (tmp_path / "my script.py").write_text(source)
        return subprocess.run(
            [*command, "run", *options, "my script.py", *args],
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
    assert done.returncode == 0


@pytest.mark.parametrize("first", ["--help", "--"])
def test_arguments_arrive_unchanged(run, first):
    args = [first, "two words", "it's", '"quoted"', "", "--cpu", "9", "-x", "--", "$HOME", "*", "é"]
    source = "import json, sys; print(json.dumps([__name__, *sys.argv]))"
    done = run(source, "--sim", "1", args=args)
    assert json.loads(done.stdout) == ["__main__", "my script.py", *args]


@pytest.mark.parametrize(("source", "status"), [("raise SystemExit(7)", 7), ("1 / 0", 1)])
def test_the_status_is_the_scripts(run, source, status):
    done = run(source)
    assert done.returncode == status
    assert ("ZeroDivisionError" in done.stderr) == (status == 1)


@pytest.fixture
def refusal(monkeypatch):
    """What `oarlock run` says, when it does not get as far as the script."""
    monkeypatch.setattr("os.execve", lambda *_: pytest.fail("the script was started"))

    def invoke(*args):
        done = CliRunner().invoke(app, ["run", *args], catch_exceptions=False)
        assert done.exit_code == 2
        return done.output

    return invoke


def test_a_missing_script_is_named(refusal):
    assert "absent.py" in refusal("absent.py")


@pytest.mark.parametrize(
    "options", ["--sim 2 --cpu 2", "--sim 2 --address local", "--sim 0", "--cpu 0", "--cpu two"]
)
def test_bad_options_are_refused_before_the_script_runs(refusal, options):
    assert options.split()[0] in refusal(*options.split(), __file__)


def schedule(*args):
    return CliRunner().invoke(app, ["schedule", *args], catch_exceptions=False)


def test_schedule_prints_a_grid_and_its_figures():
    done = schedule("1f1b", "-d", "2", "-m", "3")
    assert done.exit_code == 0
    assert done.output.splitlines() == [
        "device 0: F0 F1 ..... BW0-- F2 BW1-- .. BW2--",
        "device 1: .. F0 BW0-- F1 BW1-- F2 BW2--",
        "length 12, span 12, bubble rate 0.2500, peak memory 2",
    ]


def test_schedule_passes_every_option_on():
    options = "auto --devices 2 --chunks 2 --costs 3 2 1 --comm 0.5 --weight-memory 0.25 --memory 6"
    costs = ol.Costs(3, 2, 1, comm=0.5, weight_memory=0.25)
    timeline = ol.schedule("auto", 2, 4, chunks=2, costs=costs, memory=6).timeline()
    assert schedule(*options.split()).output == f"{timeline}\n{timeline.summary}\n"


def test_schedule_draws_every_action(tmp_path):
    assert schedule("zb-v", "--svg", str(tmp_path / "v.svg")).exit_code == 0
    titles = ElementTree.parse(tmp_path / "v.svg").iter("{http://www.w3.org/2000/svg}title")
    actions = [str(action) for row in ol.schedule("zb-v", 4, 8).actions for action in row]
    assert [title.text.partition(":")[0] for title in titles] == actions


@pytest.mark.parametrize(
    ("args", "reason"),
    [
        ("2f2b", "there are gpipe, 1f1b"),
        ("1f1b -d 0", "devices must be at least 1"),
        ("1f1b -m 0", "microbatches must be at least 1"),
        ("1f1b --costs 1 nan 1", "backward must be"),
        ("zb-v --chunks 3", "even chunks"),
        ("gpipe --memory 2", "holds up to 8"),
        ("auto --memory 0.5", "no schedule fits"),
        ("1f1b --svg absent/a.svg", "absent/a.svg"),
    ],
)
def test_schedule_refuses_bad_input_with_the_reason(args, reason, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    done = schedule(*args.split())
    assert done.exit_code == 2
    assert reason in done.output
