"""The plans by which devices build Lazy values."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from oarlock.devices import tree
from oarlock.devices.place import Place
from oarlock.devices.plan import Apply, Load, Purpose, Variables
from oarlock.devices.values import copied
from oarlock.graph.plans import Plans
from oarlock.lazy import Lazy


def has_lazies(value: Any) -> bool:
    """An optimizer's state is a dict, which may have some."""
    return Lazy in map(type, value.values() if type(value) is dict else [value])


def build(plans: Plans, values: Mapping[str, Any], holders: Mapping[str, Sequence[Place]]) -> None:
    """The first holder makes each, so that all have the same numbers even if `make` draws them."""
    plans.purpose = Purpose.OTHER
    sent: defaultdict[tuple[Place, Place], list[str]] = defaultdict(list)
    for name, value in values.items():
        maker, made = holders[name][0], f"{name}@made"
        plans.by_place[maker].steps.append(Apply(f"make {name}", partial(_make, made, value)))
        plans.by_place[maker].temporaries.append(made)
        for place in holders[name]:  # itself too, which is how it gets onto a GPU
            sent[maker, place].append(made)
    for place, arrivals in plans.exchange("made", sent, keep=True).items():
        for made, (arrived,) in arrivals.items():
            name = made.removesuffix("@made")
            task = partial(_keep, arrived, name, place != holders[name][0])
            load = Load(over=[arrived], keeps=[name])
            plans.by_place[place].steps.append(Apply(f"keep {name}", task, load))


def _make(name: str, value: Any, main: Variables) -> None:
    main[name] = tree.map_leaves(lambda x: np.asarray(x) if type(x) is Lazy else x, value)


def _keep(arrived: str, name: str, is_borrowed: bool, main: Variables) -> None:
    main[name] = copied(main.pop(arrived)) if is_borrowed else main.pop(arrived)
