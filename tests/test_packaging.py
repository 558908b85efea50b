"""Oarlock, installed away from its checkout, runs the README's example."""

import re
import shutil
import subprocess
import sys

from oarlock.launch import LAUNCH_VARIABLE
from tests.processes import ROOT, environment

PIP = [sys.executable, "-m", "pip", "--isolated", "--disable-pip-version-check", "--no-cache-dir"]
OFFLINE = ["--no-build-isolation", "--no-deps", "--no-index"]
GIT = ["git", "-c", "user.name=Test", "-c", "user.email=test@example.invalid"]

# Follows the example. The devices must find the script's neighbour, and the installed copy.
WHERE = """
import oarlock
from neighbour import where

cluster = oarlock.connect()
print(cluster, oarlock.Pipeline(cluster, oarlock.op(where))(0), oarlock.__file__, sep="\\n")
"""
NEIGHBOUR = """
import sys

def where(_):
    return sys.modules["oarlock.devices.worker.worker"].__file__
"""


def run(*command, cwd, **variables):
    # A hook's GIT_DIR would point git at the checkout.
    env = {k: v for k, v in environment(**variables).items() if not k.startswith("GIT_")}
    done = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True, timeout=100)
    assert done.returncode == 0 and "Traceback" not in done.stderr, done.stdout + done.stderr
    return done.stdout


def wheel(source):
    run(*PIP, "wheel", *OFFLINE, "--wheel-dir", "dist", ".", cwd=source)
    (built,) = (source / "dist").iterdir()
    return built


def without_symlinks(source):
    """As a zip has them, and a clone on Windows: each is a line of text."""
    for link in [path for path in (source / "oarlock").iterdir() if path.is_symlink()]:
        target = str(link.readlink())
        link.unlink()
        link.write_text(target)
    return shutil.make_archive(source.parent / "source", "zip", source.parent, source.name)


def git_url(source):
    run(*GIT, "init", cwd=source)
    run(*GIT, "add", ".", cwd=source)
    run(*GIT, "commit", "--no-gpg-sign", "--no-verify", "-m", "Copy", cwd=source)
    return f"git+{source.as_uri()}"


def modules(package):
    folders = [package, *(package / name for name in ("devices", "graph", "handles"))]
    return {path.relative_to(package) for folder in folders for path in folder.rglob("*.py")}


def contents(site):
    files = [path for path in site.rglob("*") if path.is_file()]
    origin = ("direct_url.json", "RECORD")  # these tell where the copy came from
    return {path.relative_to(site): path.read_bytes() for path in files if path.name not in origin}


def install(make, folder):
    source, site = folder / "source", folder / "site"
    products = shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "build", "dist")
    shutil.copytree(ROOT, source, symlinks=True, ignore=products)
    run(*PIP, "install", *OFFLINE, "--no-compile", "--target", site, make(source), cwd=folder)
    shutil.rmtree(source)
    return site


def test_a_wheel_a_git_url_and_a_zip_install_the_same_copy_and_it_runs_the_readme(tmp_path):
    site = install(wheel, tmp_path / "wheel")
    assert contents(install(git_url, tmp_path / "git")) == contents(site)
    assert contents(install(without_symlinks, tmp_path / "zip")) == contents(site)

    assert {path.name for path in site.iterdir() if path.suffix != ".dist-info"} == {
        "bin",
        "oarlock",
    }
    assert modules(site / "oarlock") == modules(ROOT / "oarlock")
    assert (site / "oarlock/py.typed").exists()

    example = re.search(
        r"(?s)```python\n(.*?)```\s*```text\n(.*?)```", (ROOT / "README.md").read_text()
    )
    assert example, "the README has no Python example"
    (tmp_path / "job").mkdir()
    (tmp_path / "job/neighbour.py").write_text(NEIGHBOUR)
    (tmp_path / "job/example.py").write_text(example[1] + WHERE)
    command = [site / "bin/oarlock", "run", "--cpu", "1", "job/example.py"]
    assert run(*command, cwd=tmp_path, PYTHONPATH=site).splitlines()[-5:] == [
        *example[2].splitlines(),
        "Cluster(cpu:0)",
        str(site / "oarlock/devices/worker/worker.py"),
        str(site / "oarlock/__init__.py"),
    ]
    demo = [site / "bin/oarlock", "demo", "--steps", "2"]
    printed = run(*demo, cwd=tmp_path, PYTHONPATH=site, **{LAUNCH_VARIABLE: '{"sim": 2}'})
    assert "step     2  loss 5." in printed
