"""Where and how a program runs: devices, options, batches, and what goes wrong on the way."""

from dataclasses import dataclass

import numpy as np

import oarlock as ol
from oarlock.graph.schedules.schedule import SCHEDULE_NAMES

ACTORS = 4  # in a real cluster


@dataclass
class Setting:
    simulator: dict  # its arguments; on real actors they are not used
    options: dict  # of the Pipeline or Trainer
    batches: list  # the arguments of `Data` for each
    own_pieces: int  # if not 0, each batch is given as so many uneven `ol.Microbatches`
    calls: str  # the method that takes them
    optimizer: ol.optim.Optimizer | None
    is_lazy: bool  # its parameters are built on the devices
    kill: dict | None  # the arguments of `Simulator.kill`
    repeats: bool  # with another seed of the simulator, which must give the same bits
    has_rules: bool  # without partition rules, every op gets its inputs joined

    def split(self, rows):
        """The size of each piece of a batch."""
        if self.own_pieces:
            random = np.random.default_rng([self.simulator["seed"], rows])
            return random.multinomial(rows, random.dirichlet([1] * self.own_pieces)).tolist()
        pieces = self.options["microbatches"] * self.options["replicas"]
        return [len(part) for part in np.array_split(range(rows), pieces)]


def random_setting(random, program, on_actors):
    replicas = 1 if program.has_state else random.choice([1] * 7 + [2, 2, 2, 3, 4])
    width = ACTORS // replicas if on_actors else random.randint(1, 4 if replicas < 3 else 2)
    if replicas > 1 and not on_actors and random.random() < 0.02:
        replicas, width = random.choice([9, 10]), 1  # which reduce in rounds
    gpus = 0 if on_actors else random.choice([0] * 6 + [width, random.randint(0, width)])
    options = {"microbatches": random.choice([1, 2, 2, 2, 2, 3, 3, 4, 5]), "replicas": replicas}
    if (replicas > 1 and 0 < gpus < width) or random.random() < (0.6 if program.stages else 0.2):
        # The CPUs of all replicas come before the GPUs.
        first = [*range(width - gpus), *range((width - gpus) * replicas, width * replicas)[:gpus]]
        options["placement"] = random.choices(first, k=program.stages or random.randint(1, 3))
    trains = program.reduction is not None
    if trains:
        options |= _training_options(random, program)
    calls = ["step"] * 4 + ["accumulate"] if trains else ["call", "submit", "map", "session"]
    kill = {"device": random.randrange(width * replicas)} | random.choice(
        [{}, {"after": 10 ** random.uniform(-5, -3.3)}, {"microbatch": 0}]
        + [{"at": at} for at in ("B", "W", "update") if trains]
    )
    return Setting(
        {"devices": width * replicas, "gpu": gpus * replicas, "seed": random.randrange(1000)},
        options,
        _batches(random, program),
        random.randint(1, 4) if random.random() < 0.08 else 0,
        random.choice(calls),
        _optimizer(random) if trains else None,
        random.random() < 0.05,
        kill if random.random() < (0.02 if on_actors else 0.08) else None,
        random.random() < 0.03,
        random.random() < 0.85 or program.needs_rules,
    )


def sharded_setting(random, program, on_actors):
    """With tensor parallelism, or parameters in shards, or both."""
    shards = program.reduction is not None and not program.has_state and random.random() < 0.6
    setting = random_setting(random, program, on_actors)
    while shards and setting.options["replicas"] == 1:
        setting = random_setting(random, program, on_actors)
    options, width = setting.options, random.choice([2, 2, 3] + [1] * shards)
    options |= {"shard_parameters": True} if shards else {}
    if on_actors:
        width = 2 if options["replicas"] < 3 else 1
        options.pop("placement", None)
    options["tensor_parallel"] = width
    setting.simulator["devices"] *= width
    setting.simulator["gpu"] *= width
    if setting.kill and not on_actors:
        setting.kill["device"] = random.randrange(setting.simulator["devices"])
    return setting


def _training_options(random, program):
    options = {"reduction": program.reduction, "schedule": random.choice(SCHEDULE_NAMES)}
    some_stages = [stage for stage in range(program.stages) if random.random() < 0.5]
    sometimes = {
        "recompute": (0.35, random.choice([True, some_stages])),
        "shard_optimizer": (0.3, True),
        "bucket_bytes": (0.3, random.choice([0, 64, 1 << 16])),
        "clip_norm": (0.2, 0.5),
        "frozen": (0.1, [name for name in program.parameters if random.random() < 0.4]),
        "loss_scale": (0.05, 8),
    }
    return options | {key: v for key, (share, v) in sometimes.items() if random.random() < share}


def _optimizer(random):
    decay = random.choice([0, 0, 0.1])
    # With Adam's usual eps, a gradient that is all rounding would move its weight by a whole step.
    return random.choice(
        [
            ol.optim.SGD(0.02, weight_decay=decay),
            ol.optim.SGD(0.02, momentum=0.9, weight_decay=decay),
            ol.optim.Adam(0.02, eps=0.01, weight_decay=decay),
            ol.optim.AdamW(0.02, eps=0.01, weight_decay=decay),
        ]
    )


def _batches(random, program):
    counts = [1, 2, 3, 4, 5, 6, 7, 8, 9, 12] + [0] * (program.reduction is None)
    batches, rows, length = [], None, random.randint(1, 4)
    for _ in range(random.choice([1, 1, 2, 2] if program.reduction else [1, 2, 2, 3])):
        if rows is None or random.random() < 0.5:
            rows = random.choice(counts) * random.choice([1, 3] if program.is_large else [1])
        if random.random() < 0.5:
            length = random.randint(0, 5)
        middle = random.randint(0, 3 * rows)
        entries = middle, random.randint(0, 2 * middle)
        sizes = {"rows": rows, "length": length, "entries": entries}
        batches.append({"seed": random.randrange(1000)} | sizes)
    return batches
