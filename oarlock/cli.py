"""The command line."""

import json
import os
import sys
from pathlib import Path
from typing import Annotated

import typer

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
