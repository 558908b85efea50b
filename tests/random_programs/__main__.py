"""Check a range of seeds, and print each fault with its program."""

import sys
import traceback
from collections import Counter
from contextlib import nullcontext

import typer

import oarlock as ol
from tests.random_programs.cases import Case
from tests.random_programs.settings import ACTORS


def main(first: int, stop: int = typer.Argument(0), actors: bool = False, show: bool = False):
    """Seeds from FIRST up to STOP, or FIRST alone. With --show it only prints their programs."""
    counts = Counter(refusals=0, faults=0)
    with ol.Cluster(cpu=ACTORS) if actors else nullcontext() as cluster:
        for seed in range(first, max(stop, first + 1)):
            case = Case(seed, cluster, kills_actors=True)
            if show:
                print(case)
                continue
            counts["programs"] += 1
            try:
                counts.update(case.check())
            except Exception as error:
                counts["refusals" if isinstance(error, ol.TraceError) else "faults"] += 1
                traceback.print_exception(error, file=sys.stdout)
    print(", ".join(f"{count} {what}" for what, count in sorted(counts.items())))
    raise typer.Exit(bool(counts["refusals"] or counts["faults"]))


typer.run(main)
