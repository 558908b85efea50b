"""What follows the reduction in a step: the gradients' norm, the update, and sharing its result."""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from oarlock.devices.base.errors import BadValueError
from oarlock.devices.base.place import Place
from oarlock.devices.base.plan import MAIN, Apply, Load, Purpose, Variables
from oarlock.devices.base.values import (
    Array,
    SelectedRows,
    array_module,
    numbers_of,
    put_rows,
    take_rows,
)
from oarlock.graph.kernels.backends import kernels_of
from oarlock.graph.kernels.fused import Fused
from oarlock.graph.kernels.kernel import Tally
from oarlock.graph.planning.plans import Plans, ResultRef
from oarlock.handles.comm.transfer import gradient_name, rows_name, state_name
from oarlock.optim import SGD, Optimizer
from oarlock.training.flat_buffers import UPDATES, Bucket, FlatBuffers
from oarlock.training.gradient_allreduce import GradientAllReduce, share_chunks

_SQUARED_NORM = "@squared_norm"
# A CPU updates this much at a time, so that each kernel finds the last one's result in the cache.
_DENSE_BLOCK_BYTES, _ROWS_BLOCK_BYTES = 1 << 20, 1 << 16


class Gradients(NamedTuple):
    """The parameters that have one, once it has been reduced."""

    dense: tuple[str, ...] = ()
    sparse: tuple[str, ...] = ()
    made_dense: tuple[str, ...] = ()  # among the dense: they came as rows

    @classmethod
    def of(cls, reduction: GradientAllReduce) -> "Gradients":
        return cls((*reduction.dense,), (*reduction.sparse,), (*reduction.made_dense,))

    def buckets(self, bucket_of: Mapping[str, Bucket]) -> list[Bucket]:
        return list(dict.fromkeys(bucket_of[name] for name in self.dense))


def fetch_squared_norms(
    plans: Plans, gradients: Gradients, bucket_of: Mapping[str, Bucket], is_wanted: bool
) -> list[ResultRef]:
    """Parts that add up to the whole: each replica takes its own chunks, and the first the rows.

    Unless the norm `is_wanted`, a part only tells whether all is finite, by being so itself.
    """
    parts: dict[Place, list[str]] = {}
    buckets = gradients.buckets(bucket_of)
    for bucket in buckets:
        for replica, place in enumerate(plans.mirrors(bucket.owner)):
            parts.setdefault(place, []).append(gradient_name(bucket.own_chunk(replica)))
    for name in gradients.sparse:
        parts.setdefault(bucket_of[name].owner, []).append(rows_name(name))
    largest = max(buckets, key=lambda bucket: bucket.starts[-1], default=None)
    for place, names in parts.items():
        what, task = "check", partial(_finiteness, names)
        if is_wanted:
            kernel = _fused(_sum_of_squares, 2, largest, place) if largest else None
            what, task = "measure", partial(_squared_norm, names, kernel)
        plan = plans.by_place[place]
        load = Load(1 + is_wanted, over=names, outline=_unknown_norm)
        plan.steps.append(Apply(f"{what} the gradients", task, load))
        plan.temporaries.append(_SQUARED_NORM)
    return [plans.fetch(place, MAIN, _SQUARED_NORM) for place in parts]


def commit_updates(
    plans: Plans, gradients: Gradients, bucket_of: Mapping[str, Bucket], rule: Optimizer
) -> None:
    def commit(bucket: Bucket, whom: object, task: partial[None], rows: Sequence[str] = ()) -> None:
        scratch = 1 if rule.state_names or rule.weight_decay else 0
        for replica, place in enumerate(plans.mirrors(bucket.owner)):
            size = 0 if rows else bucket.shape_only(bucket.shard(replica)).nbytes
            load = Load(rule.kernels, size, rows, scratch)
            plans.by_place[place].commit.append(
                Apply(f"{type(rule).__name__} to {whom}", task, load)
            )

    buckets = gradients.buckets(bucket_of)
    if rule.lazy and gradients.made_dense:
        raise BadValueError(
            f"{gradients.made_dense[0]} cannot be updated lazily: its state was sharded when its "
            "gradient was dense. Leave out shard_optimizer or lazy"
        )
    # Before the vote, so that running out of memory for it changes nothing.
    for bucket in dict.fromkeys([*buckets, *(bucket_of[n] for n in gradients.sparse)]):
        for replica, place in enumerate(plans.mirrors(bucket.owner)):
            task = partial(_open_state, bucket.name, rule.state_names)
            size = len(rule.state_names) * bucket.shape_only(bucket.shard(replica)).nbytes
            load = Load(holds={state_name(bucket.name): size})
            plans.prepare(place, Apply(f"open the optimizer's state of {bucket}", task, load))
    dense = set(gradients.dense)
    for bucket in buckets:
        members = np.array([name in dense for name in bucket.specs])
        updated = partial(_updated, rule, rule.weight_decay * bucket.decays)
        kernel = _fused(updated, rule.kernels, bucket, bucket.owner) if rule.pure else None
        task = partial(_update, rule, bucket, None if members.all() else members, kernel)
        commit(bucket, bucket, task)
    for name in gradients.sparse:
        bucket = bucket_of[name]
        rows = [rows_name(name)] if _keeps_to_rows(rule, bucket) else []
        commit(bucket, f"rows of {name}", partial(_update_rows, rule, bucket, name), rows)


def share_parameters(plans: Plans, buckets: Sequence[Bucket]) -> None:
    """After a sharded update, each replica lacks the other replicas' chunks."""
    for bucket in buckets:
        for replica, place in enumerate(plans.mirrors(bucket.owner)):
            plan = plans.by_place[place]
            load = Load(outline=partial(_show_shape_only_chunks, bucket, replica))
            plan.steps.append(Apply(f"cut {bucket}", partial(_show_chunks, bucket.name), load))
            plan.temporaries += bucket.parts(replica)
    share_chunks(plans, buckets, str)
    plans.purpose = Purpose.SEQUEL


def _fused(
    function: Callable[..., list[Array]], calls: int, bucket: Bucket, place: Place
) -> Fused | None:
    """If so many calls over a bucket are worth a kernel."""
    kernels, tally = kernels_of(place), Tally(calls=calls, elements=calls * bucket.starts[-1])
    return Fused(function, kernels) if kernels and kernels.pays(tally) else None


def _open_state(bucket: str, names: Sequence[str], main: Variables) -> None:
    main[bucket].open_state(names)


def _show_chunks(bucket: str, main: Variables) -> None:
    main.update(main[bucket].parts(main[bucket].values))


def _show_shape_only_chunks(bucket: Bucket, replica: int, main: Variables) -> None:
    main.update(bucket.shape_only_parts(replica))


def _unknown_norm(main: Variables) -> None:
    main[_SQUARED_NORM] = 0.0


def _finiteness(names: Sequence[str], main: Variables) -> None:
    is_finite = all(_is_finite(numbers_of(main[name])) for name in names)
    main[_SQUARED_NORM] = 0.0 if is_finite else math.nan


def _is_finite(grad: Array) -> bool:
    """BLAS is quickest to tell. But the squares of finite numbers may overflow too."""
    is_for_blas = type(grad) is np.ndarray and grad.dtype.char in "fd"
    with np.errstate(all="ignore"):
        return (is_for_blas and math.isfinite(np.vdot(grad, grad))) or bool(np.isfinite(grad).all())


def _sum_of_squares(grad: Array) -> list[Array]:
    return [np.square(grad, dtype=float).sum()]


def _squared_norm(names: Sequence[str], kernel: Fused | None, main: Variables) -> None:
    grads = (numbers_of(main[name]) for name in names)
    parts = ((kernel and kernel(grad)) or _sum_of_squares(grad) for grad in grads)
    main[_SQUARED_NORM] = float(sum(part for (part,) in parts))


def _updated(rule: Optimizer, decay: float, grad: Array, *args: Any) -> list[Array]:
    """The new parameter and state."""
    step, lr, scale, *kept = args
    param, *part = (x.copy() for x in kept)
    state = dict(zip(rule.state_names, part, strict=True))
    result = rule.update(param, grad * scale, state, step, lr, decay)
    new = [param if result is None else result, *map(state.pop, rule.state_names)]
    if state or any(x.shape != grad.shape for x in new):
        raise BadValueError("the plain call says what is wrong")
    return new


def _update(
    rule: Optimizer,
    bucket: Bucket,
    members: Array | None,
    kernel: Fused | None,
    main: Variables,
    lr: float,
    scale: float,
) -> None:
    fused: FlatBuffers = main[bucket.name]
    fused.count_update(members)
    decay = rule.weight_decay * bucket.decays
    if not rule.elementwise:
        for name in bucket.specs if members is None else itertools.compress(bucket.specs, members):
            own, grad = dict(main[state_name(name)]), main[gradient_name(name)]
            grad *= scale
            rule.apply(numbers_of(main[name]), grad, own, int(own.pop(UPDATES)), lr, decay)
        return
    state = fused.state or {}
    for values, held, step in fused.runs(members):
        grad = fused.gradients[values]
        kept = [fused.values[values], *(x[held] for x in state.values())]
        if kernel and kernel(grad, step, lr, scale, *kept, out=kept):
            continue
        for block, param, *part in _blocks([grad, *kept]):
            if scale != 1:
                block *= scale
            rule.apply(param, block, dict(zip(state, part, strict=True)), step, lr, decay)


def _blocks(vectors: Sequence[Array]) -> Sequence[Sequence[Array]]:
    first = vectors[0]
    if first.nbytes <= _DENSE_BLOCK_BYTES or array_module(first) is not np:
        return [vectors]
    size = _DENSE_BLOCK_BYTES // first.itemsize
    return [[x[start : start + size] for x in vectors] for start in range(0, len(first), size)]


def _keeps_to_rows(rule: Optimizer, bucket: Bucket) -> bool:
    """Momentum and decay move rows that have no gradient too."""
    return rule.lazy or (type(rule) is SGD and not (rule.state_names or bucket.decays))


def _update_rows(
    rule: Optimizer, bucket: Bucket, name: str, main: Variables, lr: float, scale: float
) -> None:
    main[bucket.name].count_update(np.array([n == name for n in bucket.specs]))
    sparse: SelectedRows = main[rows_name(name)]
    table, state = main[name], dict(main[state_name(name)])
    step, decay = int(state.pop(UPDATES)), rule.weight_decay * bucket.decays
    grad = sparse.value
    if scale != 1:
        grad *= scale
    if not _keeps_to_rows(rule, bucket):
        rule.apply(table, sparse.to_dense(), state, step, lr, decay)
        return
    is_cut = array_module(grad) is np and rule.elementwise
    blocks = 1 + grad.nbytes // _ROWS_BLOCK_BYTES if is_cut else 1
    size = len(grad) // blocks + 1
    for start in range(0, len(grad), size):
        index = sparse.rows[start : start + size]
        rows, part = take_rows(table, index), {k: take_rows(v, index) for k, v in state.items()}
        rule.apply(rows, grad[start : start + size], part, step, lr, decay)
        put_rows(table, index, rows)
        for key, value in state.items():
            put_rows(value, index, part[key])
