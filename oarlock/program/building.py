"""The plans by which devices build Lazy values, and hand parameters over to each other."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from oarlock.devices.base import tree
from oarlock.devices.base.place import Place
from oarlock.devices.base.plan import ORIGIN, Apply, Load, Origin, Purpose, Variables
from oarlock.devices.base.values import copied
from oarlock.graph.planning.plans import Plans
from oarlock.lazy import Lazy
from oarlock.program.shared_draws import global_draws_for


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


def move(plans: Plans, names: Sequence[str], old: Place, new: Place) -> None:
    """In every replica. The old device has them until the commit."""
    plans.purpose = Purpose.OTHER
    sent = dict.fromkeys(zip(plans.mirrors(old), plans.mirrors(new), strict=True), names)
    for place, arrivals in plans.exchange("moved", sent, keep=True).items():
        for name, (arrived,) in arrivals.items():
            task = partial(_keep, arrived, name, True)
            load = Load(over=[arrived], keeps=[name], outline=task)
            plans.by_place[place].steps.append(Apply(f"keep {name}", task, load))
    for place in plans.mirrors(old):
        task = partial(_drop, names)
        step = Apply(f"drop {', '.join(names)}", task, Load(keeps=names, outline=task))
        plans.by_place[place].commit.append(step)


def _drop(names: Sequence[str], main: Variables) -> None:
    for name in names:
        del main[name]


def _make(made: str, value: Any, main: Variables) -> None:
    try:
        with global_draws_for(made):
            main[made] = tree.map_leaves(lambda x: np.asarray(x) if type(x) is Lazy else x, value)
    except Exception as error:
        setattr(error, ORIGIN, Origin(f"making {made.removesuffix('@made')!r}", ""))
        raise


def _keep(arrived: str, name: str, is_borrowed: bool, main: Variables) -> None:
    main[name] = copied(main.pop(arrived)) if is_borrowed else main.pop(arrived)
