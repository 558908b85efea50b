"""What a device does to gradients outside its segments. `parts` lists what each name takes in."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from oarlock.devices.base.plan import Apply, Load, Variables
from oarlock.devices.base.values import SelectedRows, ShapeOnlyArray, array_module, numbers_of
from oarlock.handles.comm.gather import GatherOpHandle
from oarlock.handles.comm.transfer import gradient_name, rows_name
from oarlock.training.flat_buffers import Bucket, FlatBuffers


class Slots(NamedTuple):
    """Where one device's segments will put gradients."""

    replica: int
    tables: Sequence[Bucket]  # its own that get sparse rows
    buckets: Sequence[Bucket]
    dense: Sequence[str]  # parameters that another device owns
    sparse: Sequence[str]

    def task(self) -> Apply:
        sizes = {gradient_name(bucket.name): bucket.shape_only().nbytes for bucket in self.buckets}
        guests = [*map(gradient_name, self.dense)]
        load = Load(
            1,
            sum(sizes.values()) // 2,
            makes=guests,
            holds=sizes,
            outline=partial(open_shape_only, self),
        )
        what = ", ".join(map(str, [*self.buckets, *self.dense, *self.sparse]))
        return Apply(f"zero {what}", partial(open_slots, self), load)

    def names(self) -> list[str]:
        """Of what the task puts into the main scope."""
        slots = [name for b in self.buckets for name in (*b.specs, *b.parts(self.replica))]
        return [*map(gradient_name, [*slots, *self.dense]), *map(rows_name, self.sparse)]


def open_slots(slots: Slots, main: Variables) -> None:
    replica, tables, buckets, dense, sparse = slots
    for bucket in (*tables, *buckets):
        if bucket.name not in main:
            main[bucket.name] = FlatBuffers(main, bucket, replica)
    for bucket in buckets:
        main[bucket.name].open_gradients()
    for name in dense:
        lent = numbers_of(main[name])
        main[gradient_name(name)] = array_module(lent).zeros_like(lent)
    for name in sparse:
        table = main[name]
        no_rows = array_module(table).zeros(0, np.int64)
        main[rows_name(name)] = [SelectedRows.of_valid_rows(no_rows, table[:0], len(table))]


def add(parts: Mapping[str, Sequence[str]], main: Variables) -> None:
    for name, sources in parts.items():
        for source in sources:
            main[name] += main.pop(source)


def store(parts: Mapping[str, Sequence[str]], main: Variables) -> None:
    for name, (source,) in parts.items():
        main[name][...] = main.pop(source)


def gather(parts: Mapping[str, Sequence[str]], main: Variables) -> None:
    """Repeated rows are merged at once: they would distort a norm or an adaptive update."""
    for name, sources in parts.items():
        main[name] = GatherOpHandle().run(*_popped(main, sources)).merged()


def _popped(main: Variables, names: Sequence[str]) -> list[Any]:
    values = map(main.pop, names)
    return [part for value in values for part in (value if type(value) is list else [value])]


def add_rows(parts: Mapping[str, Sequence[str]], main: Variables) -> None:
    for name, (source,) in parts.items():
        part = main.pop(source)
        main[name][part.rows] += part.value


# The same tasks for a simulator of shapes.


def open_shape_only(slots: Slots, main: Variables) -> None:
    for bucket in slots.buckets:
        main |= {gradient_name(n): x for n, x in bucket.shape_only_parts(slots.replica).items()}
    for name in (*slots.dense, *(name for bucket in slots.buckets for name in bucket.specs)):
        main[gradient_name(name)] = main[name]
    for name in slots.sparse:
        main[rows_name(name)] = [ShapeOnlyArray((0, *main[name].shape[1:]), main[name].dtype)]


def drop(parts: Mapping[str, Sequence[str]], main: Variables) -> None:
    for sources in parts.values():
        _popped(main, sources)


def gather_shape_only(parts: Mapping[str, Sequence[str]], main: Variables) -> None:
    for name, sources in parts.items():
        first, *_ = flat = _popped(main, sources)
        main[name] = ShapeOnlyArray((sum(x.shape[0] for x in flat), *first.shape[1:]), first.dtype)
