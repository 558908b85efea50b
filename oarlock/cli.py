"""The command line."""

import json
import os
import sys
from pathlib import Path
from typing import Annotated

import typer

from oarlock.devices.errors import OarlockError
from oarlock.graph.schedules import schedule as schedules
from oarlock.graph.schedules.actions import Costs
from oarlock.launch import LAUNCH_VARIABLE

app = typer.Typer(add_completion=False, no_args_is_help=True, rich_markup_mode=None)


@app.callback()
def main() -> None:
    """Run NumPy functions as pipelines on Ray."""


# Whatever follows the script's name is the script's, even if it looks like one of our options.
@app.command(context_settings={"allow_interspersed_args": False})
def run(
    script: Annotated[Path, typer.Argument(exists=True, dir_okay=False)],
    args: Annotated[list[str] | None, typer.Argument(help="Passed to the script.")] = None,
    cpu: Annotated[int | None, typer.Option(min=0, help="CPU devices.")] = None,
    gpu: Annotated[int | None, typer.Option(min=0, help="GPU devices.")] = None,
    sim: Annotated[int | None, typer.Option(min=1, help="Simulated devices, without Ray.")] = None,
    address: Annotated[str | None, typer.Option(help="A running Ray cluster.")] = None,
) -> None:
    """Run SCRIPT, whose ol.connect() gets this cluster, and exit with its status."""
    options = {"cpu": cpu, "gpu": gpu, "sim": sim, "address": address}
    given = {name: value for name, value in options.items() if value is not None}
    if sim is not None and len(given) > 1:
        raise typer.BadParameter("--sim goes with none of --cpu, --gpu and --address")
    if (cpu, gpu) != (None, None) and not (cpu or gpu):
        raise typer.BadParameter("--cpu and --gpu ask for no device at all")
    # The script takes this process over, so its status, signals and tracebacks are its own.
    environment = os.environ | {LAUNCH_VARIABLE: json.dumps(given)}
    os.execve(sys.executable, [sys.executable, "--", str(script), *(args or [])], environment)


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
