"""The files in examples/deploy/, as far as they can be checked without deploying them."""

import re
import shlex
import shutil
import tomllib
from pathlib import Path

import dockerfile
import kubernetes_validate
import pytest
import yaml
from packaging.requirements import Requirement

from examples.deploy import train
from tests.processes import ROOT

DEPLOY = ROOT / "examples/deploy"
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
NEEDS = {need.name: need.specifier for need in map(Requirement, PROJECT["dependencies"])}


@pytest.fixture
def instructions():
    return dockerfile.parse_file(str(DEPLOY / "Dockerfile"))


@pytest.fixture
def manifests():
    return list(yaml.safe_load_all((DEPLOY / "rayjob.yaml").read_text()))


def copies(instructions):
    """Each file or folder that the image takes, with the folder that it goes to."""
    folder = Path("/")
    for instruction in instructions:
        if instruction.cmd == "WORKDIR":
            folder /= instruction.value[0]
        elif instruction.cmd == "COPY":
            *sources, target = instruction.value
            yield from ((ROOT / source, folder / target) for source in sources)


def test_the_launcher_file_fits_rays_schema_and_installs_what_oarlock_needs():
    pytest.importorskip("ray", "2.61", "needs the Ray that the file installs")
    from ray.autoscaler._private.util import prepare_config, validate_config

    config = yaml.safe_load((DEPLOY / "cluster.yaml").read_text())
    validate_config(prepare_config(config))
    (install,) = (line for line in config["setup_commands"] if "pip install" in line)
    ray, numpy = map(Requirement, shlex.split(install)[2:])
    assert (ray.extras, numpy.specifier) == ({"default"}, NEEDS["numpy"])
    assert str(ray.specifier).removeprefix("==") in NEEDS["ray"]


def test_the_dockerfile_parses_and_copies_all_that_the_package_is_built_from(
    instructions, tmp_path
):
    assert {i.cmd.lower() for i in instructions} <= set(map(str.lower, dockerfile.all_cmds()))
    for source, target in copies(instructions):
        target = tmp_path / target.relative_to("/")
        target.mkdir(parents=True, exist_ok=True)
        if source.is_dir():
            unwanted = shutil.ignore_patterns("__pycache__")
            shutil.copytree(source, target, symlinks=True, ignore=unwanted, dirs_exist_ok=True)
        else:
            shutil.copy(source, target)
    needed = [path.relative_to(ROOT) for path in (ROOT / "oarlock").glob("[!_]*")]
    needed += ["pyproject.toml", PROJECT["readme"], *PROJECT["license-files"]]
    assert [path for path in needed if not (tmp_path / "src" / path).exists()] == []


def test_the_claim_and_the_pods_fit_kubernetes_schemas(manifests):
    # No package carries KubeRay's own schema, so the fields around the pods are not checked here.
    claim, job = manifests
    cluster = job["spec"]["rayClusterSpec"]
    groups = [cluster["headGroupSpec"], *cluster["workerGroupSpecs"]]
    pods = [{"apiVersion": "v1", "kind": "Pod", **group["template"]} for group in groups]
    for resource in (claim, *pods):
        kubernetes_validate.validate(resource, kubernetes_validate.latest_version(), strict=True)


def test_the_rayjob_has_the_script_the_cpus_and_the_volume_that_its_command_needs(
    manifests, instructions
):
    from ray.runtime_env import RuntimeEnv

    claim, job = manifests
    cluster = job["spec"]["rayClusterSpec"]
    assert cluster["rayVersion"] in NEEDS["ray"]
    variables = RuntimeEnv(**yaml.safe_load(job["spec"]["runtimeEnvYAML"]))["env_vars"]

    command = re.fullmatch(r"oarlock run --cpu (\d+) (\S+) (\S+)", job["spec"]["entrypoint"])
    cpus, script, checkpoints = command.groups()
    assert Path(script) in [target / source.name for source, target in copies(instructions)]
    (workers,) = cluster["workerGroupSpecs"]
    limits = workers["template"]["spec"]["containers"][0]["resources"]["limits"]
    assert workers["replicas"] * int(limits["cpu"]) >= int(cpus)
    for group in (cluster["headGroupSpec"], workers):
        pod = group["template"]["spec"]
        (volume,), (mount,) = pod["volumes"], pod["containers"][0]["volumeMounts"]
        assert volume["persistentVolumeClaim"]["claimName"] == claim["metadata"]["name"]
        assert mount["name"] == volume["name"]
        assert pod["terminationGracePeriodSeconds"] > int(variables["RAY_JOB_STOP_WAIT_TIME_S"])
        assert Path(checkpoints).is_relative_to(mount["mountPath"])


def test_the_script_learns_and_goes_on_from_its_checkpoint(simulated, tmp_path, capsys):
    def last_loss(folder, steps):
        train.main([str(tmp_path / folder), "--steps", str(steps)])
        return float(capsys.readouterr().out.split()[-1])

    whole, half = last_loss("whole", 20), last_loss("halves", 10)
    assert last_loss("halves", 20) == whole < half
