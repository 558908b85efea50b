"""Checking a function against its plain call, however it is split, placed and scheduled."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from oarlock.devices.base import tree
from oarlock.devices.base.errors import (
    BadValueError,
    OarlockError,
    TraceError,
    real_number,
    whole_number,
)
from oarlock.devices.base.values import copied
from oarlock.graph.schedules.schedule import checked_name
from oarlock.graph.tracing.mean import Mean
from oarlock.handles.comm.copy_cross_scope import (
    CarryOpHandle,
    CopyCrossScopeOpHandle,
    passes_state,
)
from oarlock.handles.external.opaque import OpaqueOpHandle
from oarlock.handles.ir.spec import spec_of
from oarlock.handles.ops.draw import Draw
from oarlock.optim import SGD
from oarlock.pipeline import Pipeline
from oarlock.program.batches import Microbatches, as_plain
from oarlock.simulator import Simulator
from oarlock.testing.compare import difference, largest
from oarlock.trainer import Trainer


class _Setting(NamedTuple):
    devices: int
    gpu: int
    seed: int
    options: dict[str, Any]

    @contextmanager
    def simulator(self, program: str, **more: Any) -> Iterator[Simulator]:
        """An error within the block gets a note on how to build the same again."""
        try:
            with Simulator(self.devices, seed=self.seed, gpu=self.gpu) as simulator:
                yield simulator
        except (OarlockError, AssertionError) as error:
            gpu = f", gpu={self.gpu}" if self.gpu else ""
            options = ", ".join(f"{key}={value!r}" for key, value in (self.options | more).items())
            cluster = f"ol.Simulator({self.devices}, seed={self.seed}{gpu})"
            error.add_note(f"with ol.{program}({cluster}, ..., {options})")
            raise


def check(
    fn: Callable[..., Any],
    *batch: Any,
    params: Any = None,
    microbatches: int | Sequence[int] = (1, 2, 5),
    replicas: int | Sequence[int] = (1, 2),
    tensor_parallel: int | Sequence[int] = 1,
    shard_parameters: bool = False,
    placements: Sequence[Sequence[int]] | None = None,
    schedules: str | Sequence[str] = ("gpipe", "1f1b"),
    seeds: int = 2,
    gpu: bool = False,
    rtol: float | None = None,
) -> int:
    """Raise AssertionError unless a Pipeline of `fn` gives the plain call's result in all settings.

    If a Trainer takes `fn` for a loss, it must also give that, and one device's gradients, under
    each schedule. That tests the promise of each op with `rowwise=True`, and of its `grad`. By
    default the stages are placed in order, in reverse, and on one device. Where the plain call has
    no say, one device stands for it: on the whole batch for draws and instances, and on the same
    pieces for marked code and `Microbatches`. Returns how many runs it compared.
    """
    microbatches, replicas = _counts("microbatches", microbatches), _counts("replicas", replicas)
    widths = _counts("tensor_parallel", tensor_parallel)
    shards = {"shard_parameters": True} if shard_parameters else {}
    schedules = [schedules] if isinstance(schedules, str) else schedules
    for name in schedules:
        checked_name(name)
    whole_number("seeds", seeds, 1)
    rtol = None if rtol is None else real_number("rtol", rtol)
    if placements is not None and not (placements and all(map(_is_placement, placements))):
        raise BadValueError(
            f"placements must be lists with a device's number for each stage, not {placements}"
        )
    subject = _Subject(fn, params, batch)
    stages = range(subject.stages)
    chosen = placements or dict.fromkeys([(*stages,), (*stages[::-1],), (0,) * len(stages)])
    # A result that should be zero is all rounding, from terms about as large as the inputs.
    runs, floor = 0, largest(batch) / 100
    result_of, gradients_of = cache(subject.result), cache(subject.gradients)
    for placement, count, copies, width, seed in itertools.product(
        chosen, microbatches, replicas, widths, range(seeds)
    ):
        if copies > 1 and subject.has_state:
            continue
        devices = (1 + max(placement)) * copies * width
        options: dict[str, Any] = {
            "placement": list(placement),
            "microbatches": count,
            "replicas": copies,
            **({"tensor_parallel": width} if width > 1 else {}),
        }
        setting = _Setting(devices, devices if gpu else 0, seed, options)
        with setting.simulator("Pipeline") as simulator:
            result = Pipeline(simulator, fn, params, **options)(*batch)
            subject.require(difference(result, result_of(count * copies), rtol, floor=floor))
        runs += 1
        for schedule in schedules if subject.reduction else ():
            with setting.simulator("Trainer", schedule=schedule, **shards) as simulator:
                ours = subject.trained(
                    simulator, reduction=subject.reduction, schedule=schedule, **options | shards
                )
                loss, gradients = gradients_of(count * copies)
                subject.require(
                    difference(
                        subject.as_loss(ours[0]), subject.as_loss(loss), rtol, "the loss", floor
                    )
                )
                # A gradient that should be zero is all rounding, from terms as large as the others.
                subject.require(
                    difference(ours[1], gradients, rtol, "gradient", largest(gradients) / 100)
                )
            runs += 1
    if not runs:
        raise BadValueError("a function that carries or keeps state needs replicas=1")
    return runs


def _counts(name: str, given: int | Sequence[int]) -> list[int]:
    counts = [whole_number(name, n, 1) for n in (given if isinstance(given, Iterable) else [given])]
    if not counts:
        raise BadValueError(f"{name} needs at least one value")
    return counts


def _is_placement(given: Any) -> bool:
    return isinstance(given, list | tuple | range) and {*map(type, given)} == {int}


class _Subject:
    """A function, what it is like, and what it must give."""

    def __init__(self, fn: Callable[..., Any], params: Any, batch: tuple[Any, ...]) -> None:
        self._fn, self._params, self._batch = fn, params, batch
        with Simulator(1) as simulator:
            pipe = Pipeline(simulator, fn, params)
            result, ops = pipe(*batch), pipe.graph.ops
            self.stages = 1 + max(pipe._program.placement.chosen, default=0)
        ops = [inner for op in ops for inner in op.with_sub_graphs()]
        self.has_state = any(map(passes_state, ops))
        self._is_marked = any(
            op.per_microbatch or isinstance(op, CarryOpHandle | CopyCrossScopeOpHandle)
            for op in ops
        )
        self._follows_split = self._is_marked or Microbatches in map(type, tree.flatten(batch)[0])
        self._has_plain_call = not (
            self._follows_split or self.has_state or any(isinstance(op, Draw) for op in ops)
        )
        self._promises = dict.fromkeys(
            f"{op.label} at {op.line}"
            for op in ops
            if isinstance(op, OpaqueOpHandle) and op.declared.rowwise
        )
        spec = spec_of(result.total if isinstance(result, Mean) else result)
        self._loss_dtype = spec.dtype if spec and not spec.ndim and spec.dtype.kind == "f" else None
        self.reduction = self._reduction()

    def _reduction(self) -> str | None:
        """How it is a loss, if it is one. Only a marked loss may refuse one way, once it is split.

        A loss that trains only while it is whole still counts, so that its refusal is reported.
        """
        if self._params is None or not self._loss_dtype:
            return None
        trials = [("mean", 2), ("sum", 2)] if self._is_marked else []
        for reduction, count in [*trials, ("mean", 1)]:
            with suppress(TraceError, BadValueError), Simulator(1) as simulator:
                self.trained(simulator, reduction=reduction, microbatches=count)
                return reduction
        return None

    def require(self, problem: str | None) -> None:
        if problem is not None:
            suspects = (f"\nrowwise=True may be untrue of {op}" for op in self._promises)
            raise AssertionError("".join([problem, *suspects]))

    def as_loss(self, value: float) -> Any:
        return np.asarray(value, self._loss_dtype)

    def _plain(self) -> Any:
        params = () if self._params is None else (copied(self._params),)
        return self._fn(*params, *copied(as_plain(self._batch)))

    def result(self, count: int) -> Any:
        if self._has_plain_call:
            return self._plain()
        count = count if self._follows_split else 1
        with Simulator(1) as simulator:
            return Pipeline(simulator, self._fn, self._params, microbatches=count)(*self._batch)

    def trained(self, simulator: Simulator, **options: Any) -> tuple[float, Any]:
        return Trainer(simulator, self._fn, self._params, SGD(0), **options).gradients(*self._batch)

    def gradients(self, count: int) -> tuple[float, Any]:
        with Simulator(1) as simulator:
            loss, gradients = self.trained(
                simulator,
                reduction=self.reduction,
                microbatches=count if self._follows_split else 1,
            )
        return float(self._plain()) if self._has_plain_call else loss, gradients
