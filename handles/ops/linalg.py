"""Linear algebra on stacks of matrices. Each matrix of a stack is treated by itself."""

from collections.abc import Callable, Sequence
from dataclasses import field
from typing import Any

import numpy as np

from oarlock.devices.base.errors import BadValueError, TraceError
from oarlock.devices.base.values import Array
from oarlock.handles.ir.layout import Partitioning, Proposal, broadcast_labels, by_labels
from oarlock.handles.ir.op_handle import Emitter, Primitive
from oarlock.handles.ir.sizes import Shape, describe, may_equal
from oarlock.handles.ir.spec import Spec, broadcast_shapes
from oarlock.handles.ops.creation import arange


class Linalg(Primitive):
    """The function of `np.linalg` with this name. Of a symmetric input it reads the lower half."""

    name: str = field(repr=False)
    options: dict[str, Any] = field(default_factory=dict)
    allocates_output = costly = True

    @property
    def label(self) -> str:
        return self.name

    @property
    def _is_full(self) -> bool:
        return bool(self.options.get("full_matrices")) or self.options.get("mode") == "complete"

    def infer(self, *specs: Spec) -> list[Spec]:
        shapes = [spec.shape for spec in specs]
        fits = min(map(len, shapes)) > 1 and may_equal(shapes[0][-2], shapes[-1][-2])
        if not fits or not (self.name in ("pinv", "qr", "svd") or may_equal(*shapes[0][-2:])):
            raise BadValueError(f"{self.name} cannot take {' and '.join(map(describe, shapes))}")
        stack = broadcast_shapes(*(shape[:-2] for shape in shapes))
        examples = [np.ones((1, 1), spec.dtype) for spec in specs]
        results = getattr(np.linalg, self.name)(*examples, **self.options)
        dtypes = [x.dtype for x in (results if isinstance(results, tuple) else [results])]
        cores = self._result_shapes(*shapes[-1][-2:])
        return [Spec(stack + core, dtype) for core, dtype in zip(cores, dtypes, strict=True)]

    def _result_shapes(self, m: Any, n: Any) -> list[Shape]:
        if self.name in ("qr", "svd"):
            k = min(m, n) if m != n else m
            left, right = (m, n) if self._is_full else (k, k)
            if self.name == "qr":
                return [(m, left), (left, n)]
            return [(m, left), (k,), (right, n)] if self.options.get("compute_uv", 1) else [(k,)]
        others: dict[str, list[Shape]] = {
            "det": [()],
            "slogdet": [(), ()],
            "eigh": [(n,), (m, n)],
            "eigvalsh": [(n,)],
            "pinv": [(n, m)],
        }
        return others.get(self.name, [(m, n)])

    def code(self, emit: Emitter, *args: str) -> str:
        return emit.call(f"xp.linalg.{self.name}", *args, **self.options)

    def partition_rule(self, proposal: Proposal) -> Partitioning | None:
        stack = broadcast_shapes(*(var.shape[:-2] for var in self.inputs))
        labels = range(len(stack))
        # The columns of solve's right-hand side are separate problems.
        column = "column" if self.name == "solve" else None
        inputs = [
            (*broadcast_labels(var.shape[:-2], labels, stack), None, column if number else None)
            for number, var in enumerate(self.inputs)
        ]
        outputs = [(*labels, None, column)[: len(var.shape)] for var in self.outputs]
        return by_labels(proposal, inputs, outputs)

    def grads(
        self, wanted: Sequence[bool], gs: Sequence[Array], outs: Sequence[Array], *args: Any
    ) -> Sequence[Array | None]:
        if self.name == "solve":
            of_b = np.linalg.solve(args[0].mT, gs[0])
            return [-of_b @ outs[0].mT if wanted[0] else None, of_b if wanted[1] else None]
        if args[0].dtype.kind == "c" and self.name not in ("det", "inv"):
            raise TraceError(
                f"{self.name} of complex matrices has no gradient. Give it one with "
                "@ol.op(out=..., grad=...)"
            )
        if self._is_full:
            raise TraceError(
                f"the full factors of {self.name} are not unique, and so have no gradient. Pass "
                + ("full_matrices=False" if self.name == "svd" else 'mode="reduced"')
            )
        return [_GRADIENTS[self.name](args[0], *outs, *gs)]


def _diagonal_of(x: Array) -> Array:
    """A mask."""
    steps = arange(x.shape[-1])
    return steps[:, None] == steps


def _onto_lower(g: Array) -> Array:
    """The lower triangle stands for the upper one too."""
    return np.tril(g) + np.tril(g.mT, -1)


def _over_gaps(x: Array, values: Array) -> Array:
    """`x[i, j] / (values[j] - values[i])`. Equal values do no harm where x is 0."""
    is_zero = _diagonal_of(x) | (x == 0)
    gaps = np.where(is_zero, 1, values[..., None, :] - values[..., None])
    return np.where(is_zero, 0, x) / gaps


def _cholesky(_: Array, low: Array, g: Array) -> Array:
    inner = np.tril(low.mT @ g)
    inverse = np.linalg.inv(low)
    return _onto_lower(inverse.mT @ np.where(_diagonal_of(g), inner / 2, inner) @ inverse)


def _eigh(_: Array, w: Array, v: Array, of_w: Array, of_v: Array) -> Array:
    return _onto_lower((v * of_w[..., None, :] + v @ _over_gaps(v.mT @ of_v, w)) @ v.mT)


def _eigvalsh(a: Array, _: Array, g: Array) -> Array:
    v = np.linalg.eigh(a)[1]
    return _onto_lower((v * g[..., None, :]) @ v.mT)


def _qr(_: Array, q: Array, r: Array, of_q: Array, of_r: Array) -> Array:
    """For matrices that are not wide."""
    inner = r @ of_r.mT - of_q.mT @ q
    mirrored = np.tril(inner) + np.tril(inner, -1).mT
    return np.linalg.solve(r, (of_q + q @ mirrored).mT).mT


def _svd(a: Array, *results: Array) -> Array:
    if len(results) == 2:  # the singular values alone
        u, _, vh = np.linalg.svd(a, full_matrices=False)
        return (u * results[1][..., None, :]) @ vh
    u, s, vh, of_u, of_s, of_vh = results
    left, right = u.mT @ of_u, vh @ of_vh.mT
    row, column = s[..., None, :], s[..., None]
    inner = _over_gaps((left - left.mT) * row + column * (right - right.mT), s * s)
    g = (u * of_s[..., None, :] + u @ inner) @ vh
    m, n = a.spec.shape[-2:]
    if m > n:
        return g + _divided(of_u - u @ left, row) @ vh
    return g + u @ _divided(of_vh - right.mT @ vh, column) if n > m else g


def _divided(x: Array, by: Array) -> Array:
    return x / np.where(x == 0, 1, by)


def _pinv(a: Array, p: Array, g: Array) -> Array:
    """While the rank stays as it is."""
    beside_columns, beside_rows = g.mT - a @ (p @ g.mT), g.mT - (g.mT @ p) @ a
    return -p.mT @ g @ p.mT + beside_columns @ (p @ p.mT) + (p.mT @ p) @ beside_rows


# From the input, the results, and the results' gradients.
_GRADIENTS: dict[str, Callable[..., Array]] = {
    "inv": lambda _, inverse, g: -inverse.mT @ g @ inverse.mT,
    "det": lambda a, det, g: (g * det)[..., None, None] * np.linalg.inv(a).mT,
    "slogdet": lambda a, *results: results[-1][..., None, None] * np.linalg.inv(a).mT,
    "cholesky": _cholesky,
    "eigh": _eigh,
    "eigvalsh": _eigvalsh,
    "pinv": _pinv,
    "qr": _qr,
    "svd": _svd,
}
