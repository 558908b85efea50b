"""The command line."""

import json
import os
import shlex
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Annotated, NoReturn

import typer

from oarlock.cli.doctor import examine
from oarlock.cli.jobs import DEFAULT_ADDRESS, Server, locate, secrets_in
from oarlock.cli.planning import plan_for_script
from oarlock.devices.base.errors import OarlockError
from oarlock.devices.base.topology import Topology
from oarlock.graph.schedules import schedule as schedules
from oarlock.graph.schedules.actions import Costs
from oarlock.launch import LAUNCH_VARIABLE

app = typer.Typer(add_completion=False, no_args_is_help=True, rich_markup_mode=None)

_OWN_FAILURE = 125  # as `env` and `timeout` have it, so that it is not taken for a job's status
_INTERRUPTED = 130

Script = Annotated[Path, typer.Argument(exists=True, dir_okay=False)]
Arguments = Annotated[list[str] | None, typer.Argument(help="Passed to the script.")]
Cpus = Annotated[int | None, typer.Option(min=0, help="CPU devices.")]
Gpus = Annotated[int | None, typer.Option(min=0, help="GPU devices.")]
JobId = Annotated[str, typer.Argument(metavar="ID")]
Url = Annotated[
    str | None,
    typer.Option(
        metavar="URL",
        help=f"By default RAY_API_SERVER_ADDRESS, RAY_ADDRESS or {DEFAULT_ADDRESS}.",
    ),
]


@app.callback()
def main() -> None:
    """Run NumPy functions as pipelines on Ray."""


@app.command(context_settings={"ignore_unknown_options": True}, add_help_option=False)
def demo(args: Arguments = None) -> None:
    """Train a small transformer on two devices for a minute. --help lists its options."""
    from oarlock import demo

    demo.main(args or [])


# Whatever follows the script's name is the script's, even if it looks like one of our options.
@app.command(context_settings={"allow_interspersed_args": False})
def run(
    script: Script,
    args: Arguments = None,
    cpu: Cpus = None,
    gpu: Gpus = None,
    sim: Annotated[int | None, typer.Option(min=1, help="Simulated devices, without Ray.")] = None,
    address: Annotated[str | None, typer.Option(help="A running Ray cluster.")] = None,
) -> None:
    """Run SCRIPT, whose ol.connect() gets this cluster, and exit with its status."""
    if sim is not None and (cpu, gpu, address) != (None, None, None):
        raise typer.BadParameter("--sim goes with none of --cpu, --gpu and --address")
    # The script takes this process over, so its status, signals and tracebacks are its own.
    environment = os.environ | _launch(cpu, gpu, sim=sim, address=address)
    os.execve(sys.executable, [sys.executable, "--", str(script), *(args or [])], environment)


@app.command(context_settings={"allow_interspersed_args": False})
def plan(
    script: Script,
    devices: Annotated[int, typer.Option(min=1, help="How many there are.")],
    args: Arguments = None,
    topology: Annotated[
        str | None, typer.Option(metavar="NAME", help="8xA100 or 8xH100. By default, CPU cores.")
    ] = None,
    memory: Annotated[float | None, typer.Option(metavar="GIB", help="Of each device.")] = None,
) -> None:
    """Rank the layouts of SCRIPT's first training step on the simulator, and print the best."""
    with _plain_errors():
        hardware = Topology() if topology is None else Topology.preset(topology)
        if memory is not None:
            hardware = replace(hardware, chip=replace(hardware.chip_of(0), memory=memory * 2**30))
        print(plan_for_script(script, args or [], devices, hardware))


def _launch(cpu: int | None, gpu: int | None, **others: object) -> dict[str, str]:
    """The variable from which ol.connect() reads these options."""
    if (cpu, gpu) != (None, None) and not (cpu or gpu):
        raise typer.BadParameter("--cpu and --gpu ask for no device at all")
    options = {"cpu": cpu, "gpu": gpu, **others}
    return {LAUNCH_VARIABLE: json.dumps({k: v for k, v in options.items() if v is not None})}


@app.command(context_settings={"allow_interspersed_args": False})
def submit(
    script: Script,
    args: Arguments = None,
    address: Url = None,
    cpu: Cpus = None,
    gpu: Gpus = None,
    folder: Annotated[
        Path | None,
        typer.Option(exists=True, file_okay=False, help="Sent along. By default the script's."),
    ] = None,
    pip: Annotated[
        list[str] | None, typer.Option(metavar="REQ", help="Installed for the job. Repeatable.")
    ] = None,
    env: Annotated[
        list[str] | None, typer.Option(metavar="K=V", help="Set for the job. Repeatable.")
    ] = None,
    python: Annotated[
        str | None, typer.Option(metavar="EXE", help="The interpreter, as the nodes name it.")
    ] = None,
    wait: Annotated[bool, typer.Option(help="Follow the log, or only print the job's id.")] = True,
) -> None:
    """Send SCRIPT and its folder to a Ray cluster, follow its log, and exit with its status."""
    if pip and python is not None:
        raise typer.BadParameter("--pip makes an environment of its own, so --python cannot apply")
    variables = dict(map(_setting, env or [])) | _launch(cpu, gpu)
    with _plain_errors():
        folder, name = locate(script, folder)
        server = Server(address)
        if secrets := ", ".join(secrets_in(folder)):
            print(f"not sent: {secrets}. Pass what the job needs by --env", file=sys.stderr)
        job_id = server.submit(
            ["--", name, *(args or [])],
            folder=folder,
            pip=pip or [],
            variables=variables,
            python=python,
        )
        if wait:
            _follow(server, job_id)
        print(job_id)


def _setting(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not (name and equals):
        raise typer.BadParameter(f"--env takes NAME=VALUE, not {text!r}")
    return name, value


def _follow(server: Server, job_id: str) -> NoReturn:
    tail = shlex.join(["--address", server.address, job_id])
    hint = f"  to follow it: oarlock logs --follow {tail}\n  to stop it:   oarlock stop {tail}"
    try:
        _say(f"following job {job_id}")
        job = server.follow(job_id, lambda text: print(text, end="", flush=True))
    except KeyboardInterrupt:
        _say(f"job {job_id} goes on\n{hint}")
        raise typer.Exit(_INTERRUPTED) from None
    except OarlockError as error:
        raise OarlockError(f"{error}\njob {job_id} may still be running\n{hint}") from error
    _say(f"job {job_id} {job.outcome}")
    raise typer.Exit(job.status)


@app.command()
def jobs(address: Url = None) -> None:
    """List the cluster's jobs, oldest first."""
    with _plain_errors():
        found = Server(address).jobs()
    rows = [("ID", "STATE", "STATUS", "STARTED", "COMMAND")]
    for job in found:
        status = str(job.status) if job.ended else "-"
        command = job.command.replace("\n", "\\n")
        rows.append((job.id, job.state, status, f"{job.started:%Y-%m-%d %H:%M:%S}", command))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(map(str.ljust, row, widths)).rstrip())


@app.command()
def logs(
    job_id: JobId,
    address: Url = None,
    follow: Annotated[
        bool, typer.Option("--follow", "-f", help="Until the job ends; exit with its status.")
    ] = False,
) -> None:
    """Print what a job has printed."""
    with _plain_errors():
        server = Server(address)
        if follow:
            _follow(server, server.job(job_id).id)
        print(server.log(job_id), end="")


@app.command()
def stop(job_id: JobId, address: Url = None) -> None:
    """Send a job SIGTERM, and wait until it has ended."""
    with _plain_errors():
        server = Server(address)
        if (job := server.job(job_id)).ended:
            _say(f"job {job.id} had already {job.outcome}")
            return
        server.stop(job.id)
        _say(f"waiting for job {job.id} to end")
        _say(f"job {job.id} {server.wait(job.id).outcome}")


@app.command()
def doctor(
    address: Annotated[
        str | None,
        typer.Option(help="A running Ray, or its dashboard's URL. By default RAY_ADDRESS."),
    ] = None,
    path: Annotated[
        str | None, typer.Option(help="A folder or URL that all nodes should share.")
    ] = None,
    timeout: Annotated[int, typer.Option(min=1, max=86400, help="Seconds in all.")] = 120,
) -> None:
    """Report what a cluster, or else this machine, offers and what is wrong with it."""
    with _plain_errors():
        raise typer.Exit(examine(address, path, timeout))


def _say(text: str) -> None:
    print(f"oarlock: {text}", file=sys.stderr, flush=True)


@contextmanager
def _plain_errors() -> Iterator[None]:
    try:
        yield
    except OarlockError as error:
        _say(str(error))
        raise typer.Exit(_OWN_FAILURE) from None


@app.command()
def schedule(
    name: Annotated[str, typer.Argument(help=f"One of {', '.join(schedules.SCHEDULE_NAMES)}.")],
    devices: Annotated[int, typer.Option("--devices", "-d")] = 4,
    microbatches: Annotated[
        int | None, typer.Option("--microbatches", "-m", help="By default twice the devices.")
    ] = None,
    chunks: Annotated[int | None, typer.Option(help="Stages on each device.")] = None,
    costs: Annotated[tuple[float, float, float], typer.Option(help="Times of F, B and W.")] = (
        1,
        1,
        1,
    ),
    comm: Annotated[float, typer.Option(help="The delay between two devices.")] = 0,
    weight_memory: Annotated[float, typer.Option(help="The share held from B to W.")] = 1,
    memory: Annotated[float | None, typer.Option(help="In micro-batches of one stage.")] = None,
    svg: Annotated[Path | None, typer.Option(dir_okay=False, help="Also draw it here.")] = None,
) -> None:
    """Print a schedule as a grid, with its length, bubble rate and memory."""
    count = 2 * devices if microbatches is None else microbatches
    try:
        each = Costs(*costs, comm, weight_memory)
        made = schedules.schedule(name, devices, count, chunks=chunks, costs=each, memory=memory)
        if svg is not None:
            svg.write_text(made.svg(), "utf-8")
    except (OarlockError, OSError) as error:
        raise typer.BadParameter(str(error)) from None
    timeline = made.timeline()
    print(f"{timeline}\n{timeline.summary}")
