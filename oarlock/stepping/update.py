"""What follows the reduction in a step: the gradients' norm, the update, and sharing its result."""

import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from oarlock.devices.base.errors import BadValueError
from oarlock.devices.base.place import Place
from oarlock.devices.base.plan import Load, Variables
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
from oarlock.graph.placement.sharding import is_shard
from oarlock.graph.planning.main_graph import MainGraph, MainOp, Names, When
from oarlock.handles.comm.transfer import gradient_name, rows_name, state_name
from oarlock.optim import SGD, Optimizer, rounded
from oarlock.stepping.collectives import AllGather
from oarlock.stepping.flat_buffers import UPDATES, Bucket, FlatBuffers
from oarlock.stepping.gradient_allreduce import Gradients, gradients_of, grouped

SQUARED_NORM = "@squared_norm"
# A CPU updates this much at a time, so that each kernel finds the last one's result in the cache.
_DENSE_BLOCK_BYTES, _ROWS_BLOCK_BYTES = 1 << 20, 1 << 16


def measure_gradients(
    graph: MainGraph, gradients: Gradients, bucket_of: Mapping[str, Bucket], clips: bool
) -> list[Place]:
    """The devices whose SQUARED_NORMs, over all replicas, add up to the whole."""
    buckets = grouped((bucket.owner, bucket) for bucket in gradients.buckets(bucket_of))
    tables = grouped((bucket_of[name].owner, name) for name in gradients.sparse)
    for place in (owners := [*buckets | tables]):
        largest = max(buckets[place], key=lambda bucket: bucket.starts[-1], default=None)
        is_exact = clips or place.is_gpu
        kernel = _fused(_sum_of_squares, 2, largest) if largest and is_exact else None
        op = SquaredNorm(buckets[place], tables[place], clips, kernel)
        graph.run(op, place, gradients_of(buckets[place], tables[place]), [SQUARED_NORM])
    return owners


def update(
    graph: MainGraph,
    gradients: Gradients,
    bucket_of: Mapping[str, Bucket],
    rule: Optimizer,
    fuses: bool,
) -> None:
    if rule.lazy and gradients.made_dense:
        raise BadValueError(
            f"{gradients.made_dense[0]} cannot be updated lazily: its state was sharded when its "
            "gradient was dense. Leave out shard_optimizer or lazy"
        )
    buckets, dense = gradients.buckets(bucket_of), set(gradients.dense)
    for bucket in dict.fromkeys([*buckets, *(bucket_of[name] for name in gradients.sparse)]):
        opening = OpenState(bucket, bucket.state_names(rule))
        graph.run(opening, bucket.owner, writes=[state_name(bucket.name)])
    for bucket in buckets:
        members = np.array([name in dense for name in bucket.specs])
        updated = partial(_updated, rule, rule.weight_decay * bucket.group.decays)
        kernel = _fused(updated, rule.kernels, bucket) if rule.pure and fuses else None
        op = Update(rule, bucket, None if members.all() else members, kernel)
        graph.run(op, bucket.owner, gradients_of([bucket]), [bucket.name, state_name(bucket.name)])
    for name in gradients.sparse:
        bucket = bucket_of[name]
        written = [bucket.name, state_name(bucket.name)]
        graph.run(UpdateRows(rule, bucket, name), bucket.owner, [rows_name(name)], written)


def share_parameters(graph: MainGraph, buckets: Sequence[Bucket]) -> None:
    """After a sharded update, each replica lacks the other replicas' chunks."""
    for owner, own in grouped((bucket.owner, bucket) for bucket in buckets).items():
        for bucket in own:
            graph.run(ShowChunks(bucket), owner, writes=[bucket.name])
        graph.run(AllGather(own, of_gradients=False), owner, writes=[b.name for b in own])


def _fused(function: Callable[..., list[Array]], calls: int, bucket: Bucket) -> Fused | None:
    """If so many calls over a bucket are worth a kernel."""
    kernels = kernels_of(bucket.owner)
    tally = Tally(calls=calls, elements=calls * bucket.starts[-1])
    return Fused(function, kernels) if kernels and kernels.pays(tally) else None


class SquaredNorm(MainOp):
    """Each replica takes its own chunks, and the first the sparse rows that all have.

    Unless the step `clips`, the norm is only reported, and so may be summed in float32.
    """

    buckets: Sequence[Bucket]
    tables: Sequence[str]
    clips: bool
    kernel: Fused | None

    def _parts(self, replica: int) -> list[str]:
        chunks = [gradient_name(bucket.own_chunk(replica)) for bucket in self.buckets]
        tables = (name for name in self.tables if is_shard(name) or not replica)
        return [*chunks, *map(rows_name, tables)]

    def describe(self, names: Names) -> str:
        return f"{'measure' if self.clips else 'check'} the gradients"

    def apply(self, replica: int, names: Names, main: Variables, *numbers: Any) -> None:
        grads = [numbers_of(main[name]) for name in self._parts(replica)]
        main[SQUARED_NORM] = float(sum(map(self._square, grads)))

    def _square(self, grad: Array) -> Array:
        with np.errstate(all="ignore"):
            # BLAS is quickest, but its squares may leave the dtype's range.
            is_for_blas = not self.clips and type(grad) is np.ndarray and grad.dtype.char in "fd"
            if is_for_blas and 1e-24 < (square := float(np.vdot(grad, grad))) < math.inf:
                return square
            return ((self.kernel and self.kernel(grad)) or _sum_of_squares(grad))[0]

    def outline(self, replica: int, names: Names, main: Variables) -> None:
        main[SQUARED_NORM] = 0.0

    def load(self, replica: int, names: Names) -> Load:
        return Load(1 + self.clips, over=self._parts(replica))

    def temporaries(self, replica: int) -> Iterable[str]:
        return [SQUARED_NORM]


def _sum_of_squares(grad: Array) -> list[Array]:
    return [np.square(grad, dtype=float).sum()]


class OpenState(MainOp):
    """Before the vote, so that running out of memory for it changes nothing."""

    bucket: Bucket
    state_names: Sequence[str]
    when = When.BEFORE

    def describe(self, names: Names) -> str:
        return f"open the optimizer's state of {self.bucket}"

    def apply(self, replica: int, names: Names, main: Variables, *numbers: Any) -> None:
        main[self.bucket.name].open_state(self.state_names)

    def load(self, replica: int, names: Names) -> Load:
        size = len(self.state_names) * self.bucket.shape_only(self.bucket.shard(replica)).nbytes
        return Load(holds={state_name(self.bucket.name): size})


class _OptimizerOp(MainOp):
    """Its numbers are the learning rate, and the factor that the gradients lack."""

    rule: Optimizer
    bucket: Bucket
    when = When.COMMIT

    def own(self, lr: float, scale: float) -> tuple[float, float]:
        return lr * self.bucket.group.lr_scale, scale

    @property
    def decay(self) -> float:
        return self.rule.weight_decay * self.bucket.group.decays

    def load(self, replica: int, names: Names) -> Load:
        size = self.bucket.shape_only(self.bucket.shard(replica)).nbytes
        return Load(
            self.rule.kernels, size, (), bool(self.rule.state_names or self.rule.weight_decay)
        )


class Update(_OptimizerOp):
    members: Array | None  # a mask of the parameters that have a gradient, unless all have
    kernel: Fused | None

    def describe(self, names: Names) -> str:
        return f"{type(self.rule).__name__} to {self.bucket}"

    def apply(self, replica: int, names: Names, main: Variables, *numbers: Any) -> None:
        (lr, scale), rule, members, decay = self.own(*numbers), self.rule, self.members, self.decay
        buffers: FlatBuffers = main[self.bucket.name]
        buffers.count_update(members)
        if not rule.elementwise:
            specs = self.bucket.specs
            for name in specs if members is None else itertools.compress(specs, members):
                own, grad = dict(main[state_name(name)]), main[gradient_name(name)]
                grad *= scale
                rule.apply(numbers_of(main[name]), grad, own, int(own.pop(UPDATES)), lr, decay)
            return
        state = buffers.state or {}
        for values, held, step in buffers.runs(members):
            grad = buffers.gradients[values]
            kept = [buffers.values[values], *(x[held] for x in state.values())]
            if self.kernel and self.kernel(grad, step, lr, scale, *kept, out=kept):
                continue
            for block, param, *part in _blocks([grad, *kept]):
                if scale != 1:
                    block *= scale
                rule.apply(param, block, dict(zip(state, part, strict=True)), step, lr, decay)


def _updated(rule: Optimizer, decay: float, grad: Array, *args: Any) -> list[Array]:
    """The new parameter and state."""
    step, lr, scale, *kept = args
    param, *part = (x.astype(grad.dtype) for x in kept)
    if is_narrow := kept[0].dtype != grad.dtype:
        param = param + part.pop()
    state = dict(zip(rule.state_names, part, strict=True))
    result = rule.update(param, grad * scale, state, step, lr, decay)
    new = [param if result is None else result, *map(state.pop, rule.state_names)]
    if state or any(x.shape != grad.shape for x in new):
        raise BadValueError("the plain call says what is wrong")
    if not is_narrow:
        return new
    narrow, remainder = rounded(new[0], kept[0].dtype)
    return [narrow, *new[1:], remainder]


def _blocks(vectors: Sequence[Array]) -> Sequence[Sequence[Array]]:
    first = vectors[0]
    if first.nbytes <= _DENSE_BLOCK_BYTES or array_module(first) is not np:
        return [vectors]
    size = _DENSE_BLOCK_BYTES // first.itemsize
    return [[x[start : start + size] for x in vectors] for start in range(0, len(first), size)]


class UpdateRows(_OptimizerOp):
    table: str

    @property
    def keeps_to_rows(self) -> bool:
        """Momentum and decay move rows that have no gradient too."""
        rule = self.rule
        return rule.lazy or (type(rule) is SGD and not (rule.state_names or self.decay))

    def describe(self, names: Names) -> str:
        return f"{type(self.rule).__name__} to rows of {self.table}"

    def load(self, replica: int, names: Names) -> Load:
        load = super().load(replica, names)
        return load._replace(nbytes=0, over=[rows_name(self.table)]) if self.keeps_to_rows else load

    def apply(self, replica: int, names: Names, main: Variables, *numbers: Any) -> None:
        (lr, scale), rule, name, decay = self.own(*numbers), self.rule, self.table, self.decay
        main[self.bucket.name].count_update(np.array([n == name for n in self.bucket.specs]))
        sparse: SelectedRows = main[rows_name(name)]
        table, state = main[name], dict(main[state_name(name)])
        step, grad = int(state.pop(UPDATES)), sparse.value
        if scale != 1:
            grad *= scale
        if not self.keeps_to_rows:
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


class ShowChunks(MainOp):
    """Puts views of a bucket's chunks into the main scope, for a collective."""

    bucket: Bucket

    def describe(self, names: Names) -> str:
        return f"cut {self.bucket}"

    def apply(self, replica: int, names: Names, main: Variables, *numbers: Any) -> None:
        buffers: FlatBuffers = main[self.bucket.name]
        main.update(buffers.parts(buffers.values))

    def outline(self, replica: int, names: Names, main: Variables) -> None:
        main.update(self.bucket.shape_only_parts(replica))

    def temporaries(self, replica: int) -> Iterable[str]:
        return self.bucket.parts(replica)
