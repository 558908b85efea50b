"""The command line. Tables go to standard output as Markdown, and progress to standard error."""

import argparse
from pathlib import Path

from benchmarks import (
    all_reduce,
    bubbles,
    chain,
    checkpoints,
    compiling,
    cuts,
    finetune,
    gpt_step,
    hop,
    hosts,
    imported,
    kills,
    losses,
    memory,
    outage,
    planning,
    rnn,
    serving,
    sharding,
    simulator,
    solver,
    sparse,
    starting,
    stream,
    train,
    transformer,
)
from benchmarks.race import note
from benchmarks.report import setting
from oarlock.devices.ray.ray_start import start_private

# By name, the title and the module of each workload that is in the plot.
_HEADLINE = {
    "hop": ("Hop", hop),
    "stream": ("Stream", stream),
    "chain": ("Chain", chain),
    "train": ("Train", train),
    "transformer": ("Transformer", transformer),
    "gpt-step": ("GPT step", gpt_step),
    "finetune": ("Fine-tuning", finetune),
    "imported": ("Imported", imported),
    "serving": ("Serving", serving),
    "compile": ("Compile", compiling),
    "start": ("Start", starting),
}
_WITHOUT_PEERS = {
    "losses": losses,
    "sparse": sparse,
    "rnn": rnn,
    "solver": solver,
    "simulator": simulator,
    "sharding": sharding,
    "planning": planning,
    "bubbles": bubbles,
    "cuts": cuts,
    "checkpoints": checkpoints,
    "hosts": hosts,
    "kills": kills,
    "outage": outage,
}
WORKLOADS = ["headline", *_HEADLINE, "memory", "all-reduce", *_WITHOUT_PEERS]
CONTENDERS = list(dict.fromkeys(n for _, each in _HEADLINE.values() for n in each.CONTENDERS))
_OBJECT_STORE_BYTES = 3 << 30  # the channels of one Compiled Graph take a third of it


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "python -m benchmarks", description="Measure Oarlock beside its peers and floors."
    )
    parser.add_argument("workloads", nargs="*", help=f"of {', '.join(WORKLOADS)}; all by default")
    parser.add_argument(
        "--only",
        type=lambda names: names.split(","),
        default=CONTENDERS,
        help=f"some of {','.join(CONTENDERS)}",
    )
    parser.add_argument("--rounds", type=int, default=4, help="turns for each contender")
    parser.add_argument("--plot", type=Path, metavar="FILE", help="draw the headline workloads")
    arguments = parser.parse_args()
    for given, known in [(arguments.workloads, WORKLOADS), (arguments.only, CONTENDERS)]:
        if unknown := [name for name in given if name not in known]:
            parser.error(f"{unknown[0]!r} is not one of {', '.join(known)}")
    if arguments.rounds < 1:
        parser.error(f"--rounds must be at least 1, not {arguments.rounds}")
    if arguments.plot and not arguments.plot.parent.is_dir():
        parser.error(f"--plot needs a folder that exists, not {arguments.plot.parent}")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    workloads, only = arguments.workloads or WORKLOADS, set(arguments.only)
    start_private(object_store_memory=_OBJECT_STORE_BYTES, log_to_driver=False)
    print(setting(), flush=True)
    outcomes = {}
    for name, (title, workload) in _HEADLINE.items():
        if {name, "headline"} & set(workloads) and only & workload.CONTENDERS.keys():
            outcomes[title] = workload.report(only, arguments.rounds)
            print(f"\n## {title}\n\n{outcomes[title].text}", flush=True)
    if arguments.plot and any(outcome.standings for outcome in outcomes.values()):
        from benchmarks.plot import draw  # needs matplotlib

        draw(outcomes, arguments.plot)
    elif arguments.plot:
        note(f"{arguments.plot} is not written, since no headline workload ran beside its peer")
    if "memory" in workloads and "oarlock" in only:
        print(f"\n{memory.report()}", flush=True)
    if "all-reduce" in workloads and only & all_reduce.CONTENDERS.keys():
        print(f"\n{all_reduce.report(only, arguments.rounds)}", flush=True)
    for name, workload in _WITHOUT_PEERS.items():
        if name in workloads and "oarlock" in only:
            print(f"\n{workload.report(arguments.rounds)}", flush=True)


if __name__ == "__main__":
    main()
