"""The pytest plugin, as a user's own project meets it."""

import re
import shlex

import pytest

import oarlock as ol

FLAKY = """
import pytest

@pytest.mark.oarlock(seeds=3)
class TestSome:
    @pytest.mark.parametrize("word", ["it's a-b", "fine"])
    def test_it(self, cluster, word):
        assert (cluster.seed, word) != (2, "it's a-b")
"""


@pytest.fixture
def run(pytester, monkeypatch):
    """Runs pytest in this process, with no plugin but ours."""
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    monkeypatch.delenv("PYTEST_ADDOPTS", raising=False)
    monkeypatch.setattr("gc.collect", lambda *_: 0)  # which pytest would do ten times a run

    def run(*args, source=None):
        if source is not None:
            pytester.makepyfile(test_user="import pytest\nimport oarlock as ol\n" + source)
        return pytester.runpytest_inprocess(
            "-p", "oarlock", "--assert=plain", "--tb=short", "-v", *args
        )

    return run


def passed(result):
    return re.findall(r"::(test\S*) PASSED", result.stdout.str())


def replays(result):
    return re.findall(r"^seed (\d+): pytest (.*)$", result.stdout.str(), re.MULTILINE)


def test_it_loads_by_itself_starts_nothing_and_prints_seeds_from_other_workers(pytester, run):
    pytester.makepyfile(
        test_flaky=FLAKY,
        test_quiet="""
        import os, sys

        def test_nothing_has_started():
            assert "oarlock.pytest_plugin" in sys.modules and "ray" not in sys.modules
            assert not open(f"/proc/self/task/{os.getpid()}/children").read()
        """,
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD")
        result = pytester.runpytest_subprocess("-n1", "-p", "no:hypothesispytest", "--assert=plain")
    result.assert_outcomes(passed=6, failed=1)
    ((seed, command),) = replays(result)
    assert seed == "2"
    run(*shlex.split(command)).assert_outcomes(failed=1)


def test_markers_nest_and_overrule_the_ini(pytester, run):
    pytester.makeini("[pytest]\noarlock_devices = 5")
    source = """
def test_ini(cluster):
    assert len(cluster.devices) == 5 and type(cluster) is ol.Simulator

@pytest.mark.oarlock(3, seeds=2)
class TestNested:
    @pytest.mark.oarlock(gpu=1)
    def test_inner(self, simulator):
        assert [d.name for d in simulator.devices] == ["cpu:0", "cpu:1", "gpu:0"]

    @pytest.mark.oarlock(seeds=1, shapes_only=True, topology=ol.Topology.preset("8xH100"))
    def test_shapes(self, cluster):
        assert cluster.shapes_only and cluster.devices[2].name == "gpu:2"
"""
    assert passed(run("--strict-markers", source=source)) == [
        "test_ini[seed0]",
        "test_inner[seed0]",
        "test_inner[seed1]",
        "test_shapes[seed0]",
    ]


def test_a_parameter_can_bring_its_own_marker(run):
    source = """
@pytest.mark.parametrize("n", [pytest.param(n, marks=pytest.mark.oarlock(n)) for n in (1, 3)])
def test_it(cluster, n):
    assert len(cluster.devices) == n
"""
    run(source=source).assert_outcomes(passed=2)


@pytest.mark.parametrize(
    ("option", "seeds"),
    [("-v", [0, 1]), ("--oarlock-seeds=3", [0, 1, 2]), ("--oarlock-seed=9", [9])],
)
def test_options_choose_the_seeds_and_each_test_has_a_simulator_of_its_own(run, option, seeds):
    source = """
used = []

@pytest.mark.oarlock(seeds=2)
def test_it(cluster, request):
    assert request.node.name == f"test_it[seed{cluster.seed}]" and len(cluster.devices) == 2
    for earlier in used:
        with pytest.raises(ol.OarlockError, match="closed"):
            earlier.report()
    used.append(cluster)
"""
    assert passed(run(option, source=source)) == [f"test_it[seed{seed}]" for seed in seeds]


def test_the_ini_and_the_option_choose_the_kinds(pytester, run):
    pytester.makeini("[pytest]\noarlock = sim, cpu")
    source = "def test_any(cluster): pass\ndef test_sim(simulator): pass"
    for args, kinds in (([], ["seed0", "cpu"]), (["--oarlock=gpu"], ["gpu"])):
        collected = re.findall(r"<Function (.*)>", run("--co", *args, source=source).stdout.str())
        assert collected == [*(f"test_any[{kind}]" for kind in kinds), "test_sim[seed0]"]


def test_a_users_own_cluster_fixture_is_left_alone_or_may_build_on_ours(run):
    source = """
class TestOwn:
    @pytest.fixture
    def cluster(self):
        return "mine"

    def test_own(self, cluster):
        assert cluster == "mine"

@pytest.mark.oarlock(seeds=2)
class TestWrapped:
    @pytest.fixture
    def cluster(self, cluster):
        return cluster.seed

    def test_wrapped(self, cluster):
        assert cluster in (0, 1)

@pytest.mark.parametrize("cluster", ["given"])
def test_parameter(cluster):
    assert cluster == "given"
"""
    assert passed(run(source=source)) == [
        "test_own",
        "test_wrapped[seed0]",
        "test_wrapped[seed1]",
        "test_parameter[given]",
    ]


def test_a_test_with_both_fixtures_has_one_simulator(run):
    source = "def test_it(cluster, simulator): assert cluster is simulator"
    run(source=source).assert_outcomes(passed=1)


@pytest.mark.parametrize("folder", [".", "project/tests", "elsewhere"])
def test_the_printed_command_replays_the_failure_alone(pytester, run, monkeypatch, folder):
    pytester.makefile(".ini", **{"project/pytest": "[pytest]"})
    path = pytester.makepyfile(**{"project/tests/test_flaky": FLAKY})
    pytester.mkdir("elsewhere")
    monkeypatch.chdir(pytester.path / folder)
    ((seed, command),) = replays(run(str(path), "--oarlock-seeds=5"))
    again = run(*shlex.split(command))
    again.assert_outcomes(failed=1)
    assert replays(again) == [(seed, command)]


def test_a_failing_fixture_has_its_seed_printed_and_a_passing_run_prints_none(run):
    source = """
@pytest.fixture
def built(cluster):
    assert cluster.seed != 7

def test_it(built): pass
"""
    assert "oarlock:" not in run(source=source).stdout.str()
    assert [seed for seed, _ in replays(run("--oarlock-seed=7"))] == ["7"]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("devices=0", "devices must be at least 1"),
        ("seeds='many'", "seeds must be an integer"),
        ("device=2", "see oarlock(devices=2"),
        ("2, 3", "see oarlock(devices=2"),
        ("gpu=3", "more than the 2 devices"),
        ("topology=3", "must be an ol.Topology"),
    ],
)
def test_a_bad_marker_is_an_error_that_says_why(run, arguments, words):
    result = run(source=f"@pytest.mark.oarlock({arguments})\ndef test_it(cluster): pass")
    result.assert_outcomes(errors=1)
    assert words in result.stdout.str()


@pytest.mark.parametrize(
    "option", ["--oarlock=tpu", "--oarlock-seed=-1", "--oarlock-seeds=0", "--oarlock-gpu-share=2"]
)
def test_a_bad_option_is_a_usage_error(run, option):
    result = run(option)
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    assert option.partition("=")[0] in result.stderr.str()


def test_real_clusters_are_shared_emptied_and_replaced_once_broken(run, monkeypatch):
    started = []

    def start(cpu, gpu, gpu_share):
        started.append((cpu, gpu, gpu_share))
        return ol.Simulator(cpu + gpu, gpu=gpu)

    monkeypatch.setattr("oarlock.pytest_plugin.Cluster", start)
    source = """
import numpy as np
kept = []

def test_first(cluster):
    kept.append(ol.Pipeline(cluster, np.add, np.ones(2)))
    kept[0](np.ones(2))

def test_second(cluster):
    assert not any(device.scope.variables for device in cluster.devices)
    cluster.kill(0)

def test_third(cluster):
    assert ol.Pipeline(cluster, np.negative)(np.ones(1)) == -1

@pytest.mark.oarlock(shapes_only=True)
def test_shapes(cluster): pass
"""
    result = run("--oarlock=gpu", "--oarlock-gpu-share=0.5", source=source)
    result.assert_outcomes(passed=3, skipped=1)
    assert started == [(0, 2, 0.5)] * 2


def test_a_cluster_is_of_the_kind_that_its_id_says(cluster, request):
    is_simulated = "seed" in request.node.callspec.id
    assert len({device.pid for device in cluster.devices}) == (1 if is_simulated else 4)
