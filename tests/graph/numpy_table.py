"""Every traced NumPy function, method and operator, in one-line uses."""

import copy

import numpy as np


def pool(rows, columns, dtype=np.float64):
    """Arrays by name. Those of one shape have no element in common, and none is at a kink."""
    rng = np.random.default_rng(rows)

    def numbers(*shape):
        values = rng.uniform(0.2, 0.9, shape) * rng.choice([-1, 1], shape)
        if np.dtype(dtype).kind == "b":
            return np.asarray(values > 0)
        return np.asarray(values if np.dtype(dtype).kind in "fc" else values * 9).astype(dtype)

    return {
        "a": numbers(rows, columns),
        "b": numbers(rows, columns),
        "p": abs(numbers(rows, columns)),  # positive
        "c": numbers(rows, columns, 2),
        "v": numbers(columns),
        "u": numbers(rows),
        "z": numbers(),
        "i": rng.integers(0, max(columns, 1), (rows, columns)),
        "j": rng.integers(0, max(rows, 1), rows),
        "m": rng.permutation(rows * columns).reshape(rows, columns) % 2 == 0,
        "k": rows % 2 + 1,  # Python's numbers
        "f": 0.25 * rows,
    }


DIFFERENTIABLE = [
    # Operators and ufuncs
    lambda a, b: (a + b, a * b, a / b),
    lambda a, b: (a - b, -a, +b, abs(a)),
    lambda a, v, z: (a + v, z * a, v / a, a * z),
    lambda a, u: a * u[:, None],
    lambda a: (a + 1, 2 - a, a * 0.5, 3 / a, a * True),
    lambda a: (a * np.float32(2), np.float64(2) * a, a + np.int8(1), np.array(2.0) * a),
    lambda a, k, f: (a * k, f + a, a / (k + f), a * (k * 2), a * (k / 2), a * k**2, a * -f),
    lambda a: (a * a.shape[0], a / a.size, a + a.shape[1] ** -0.5, a / np.sqrt(a.shape[1])),
    lambda a: (a[:, :2] + np.array([1, 2]), [1.0, 2.0] * a[:, :2]),
    lambda a: (a**2, a**3, a**1, a**0),
    lambda p: (p**0.5, p**-1.5, 2**p, 0.5**p),
    lambda p, b: (p**b, np.float_power(p, b)),
    lambda a, k: a ** (k + 2),
    lambda a, b: (a % b, a // b, divmod(a, b), np.divmod(a, b)),
    lambda a: (a % 2, 2 % a, 2 // a),
    lambda a: (np.exp(a), np.exp2(a), np.expm1(a), np.square(a), np.reciprocal(a), np.cbrt(a)),
    lambda p: (np.sqrt(p), np.log(p), np.log2(p), np.log10(p), np.log1p(p), np.arccosh(p + 1)),
    lambda a: (np.sin(a), np.cos(a), np.tan(a), np.arcsin(a), np.arccos(a), np.arctan(a)),
    lambda a: (np.sinh(a), np.cosh(a), np.tanh(a), np.arcsinh(a), np.arctanh(a)),
    lambda a: (np.fabs(a), np.conjugate(a), a * np.sign(a)),
    lambda a: (a * np.floor(a), a * np.ceil(a), a * np.rint(a), a * np.trunc(a)),
    lambda a, v: (np.logaddexp(a, v), np.arctan2(a, v), np.hypot(a, v)),
    lambda a, v: (np.maximum(a, v), np.minimum(a, v), np.maximum(a, 0), np.maximum(a, a)),
    lambda a, b: np.add(a, b, dtype=np.float64),
    lambda u, v: (np.add.outer(u, v), np.multiply.outer(u, v)),
    lambda a: (np.add.reduce(a), np.multiply.reduce(a, 1), np.add.accumulate(a)),
    lambda a: (np.maximum.reduce(a, axis=None), np.minimum.reduce(a, keepdims=True)),
    lambda a, v, m: (np.where(m, a, v), np.where(a > 0, a, 0), np.where(m, 0.5, a)),
    lambda a, f, k: (np.where(a > 0, f, a), np.where(k > 1, a, 2)),
    lambda a: (np.clip(a, -0.5, 0.5), a.clip(0, None), a.clip(max=0), np.clip(a, min=0)),
    lambda a, p: np.clip(a, 0, p),
    lambda a: np.nan_to_num(a),
    lambda a: (a.astype(float), np.astype(a, np.float64), a.astype(a.dtype, copy=False)),
    lambda a: (a.copy(), np.copy(a), copy.copy(a), copy.deepcopy(a)),
    lambda a: (np.asarray(a, like=a), np.array(a, float, like=a), np.asarray([1, 2], like=a)),
    # Reductions
    lambda c: (c.sum(), c.sum(1), np.sum(c, (0, -1)), c.sum(-1, keepdims=True), c.sum(())),
    lambda c: (c.mean(), c.mean(0), np.mean(c, (1, 2), keepdims=True), c.mean(dtype=float)),
    lambda c: (c.prod(), c.prod(1), np.prod(c, (0, 2), keepdims=True)),
    lambda a, m: (a * m).prod(0),
    lambda c: (c.max(), c.max(1), np.amax(c, (0, 2), keepdims=True), c.min(), np.amin(c, -1)),
    lambda c: (c.var(), c.var(1, ddof=1), np.std(c, 0), c.std((0, 1), keepdims=True)),
    lambda z: (z.sum(), z.mean(), z.max(), z.var(), z.T, z.reshape(1), z[()], z[..., None]),
    lambda a: (a.cumsum(), a.cumsum(0), np.cumsum(a, -1, float)),
    lambda a, p: (np.average(a), np.average(a, 1, p), np.average(a, 0, p[:, 0])),
    lambda a: (np.ptp(a), np.ptp(a, 1, keepdims=True)),
    lambda a: (np.linalg.norm(a), np.linalg.norm(a, "fro"), np.linalg.norm(a, axis=1)),
    lambda v: [np.linalg.norm(v, order) for order in (1, 2, 3, np.inf, -np.inf)],
    lambda a: (np.diff(a), np.diff(a, 2, axis=0)),
    lambda a: (np.sort(a), np.sort(a, 0), np.sort(a, None)),
    # Products
    lambda a, b: (a @ b.T, np.matmul(a.T, b), a.dot(b.T)),
    lambda a, u, v: (a @ v, u @ a, v @ v, np.dot(u, a), np.dot(v, v)),
    lambda c, a, v: (c.mT @ a.T, c @ c.mT, a @ c, v @ c, c.mT @ v),
    lambda c, a, z: (np.dot(a, c), np.dot(c.mT, a.T), np.dot(z, a), np.dot(2, a)),
    lambda a, b, v: (np.inner(a, b), np.inner(a, v), np.outer(a, v), np.vdot(a, b)),
    lambda a, v: np.vecdot(a, v),
    lambda a, b: np.vecdot(a, b, axis=0),
    lambda a, c: (np.tensordot(a, c), np.tensordot(a, c, (1, 1)), np.tensordot(a, a, 0)),
    lambda a, c: np.tensordot(c, a, ([1, 0], [1, 0])),
    lambda a, b: (np.einsum("ij,kj->ik", a, b), np.einsum("ij,ij", a, b), np.einsum("ji", a)),
    lambda a, c, v: np.einsum("ij,ijk,j->ki", a, c, v, optimize=True),
    lambda c, a: (np.einsum("...k,...->...k", c, a), np.einsum("i...->...", c)),
    lambda a: (np.einsum("ii", a @ a.T), np.einsum("ii->i", a @ a.T)),
    # Indices
    lambda c: (c[0], c[-1, 1], c[0, 1, 1], c[..., 0], c[None, :, None], c[:, np.int64(1)]),
    lambda a: (a[1:], a[:-1, ::2], a[::-1], a[5:1:-2], a[:100], a[100:], a[: a.shape[0] // 2]),
    lambda a, j: (a[j], a[j, 0], a[j, :1], a[[0, 0, -1]], a[[]], a[j[:, None], [0, 1]]),
    lambda c, j: (c[j, :, 0], c[j, :, j % 2], c[:, [0, 0], [1, 1]]),
    lambda a, c, m: (a[m], c[m], c[m, 1], a[m[:, 0]], a[:, m[0]], a[m].sum(), a[m][:1]),
    lambda a, k: (a[k], a[:, k - 1], a[-k]),
    lambda a, j, i: (np.take(a, j, 0), a.take(i), np.take(a, 1, axis=1), np.take(a, [0, 0])),
    lambda a, i: (np.take_along_axis(a, i, 1), np.take_along_axis(a, i[:, :1], -1)),
    lambda a, c: (a.diagonal(), np.diagonal(a, 1), np.diagonal(c, -1, 2, 0), a.trace()),
    lambda a: list(a),
    # Shapes
    lambda c: (c.reshape(-1), c.reshape(-1, 2), np.reshape(c, (c.shape[1], -1)), c.ravel()),
    lambda c: (c.reshape(len(c), 1, -1), c.reshape(2, -1, order="F"), c.flatten("F")),
    lambda c: (c.T, c.mT, c.transpose(1, 2, 0), c.transpose((2, 0, 1)), np.transpose(c)),
    lambda c: (c.swapaxes(0, -1), np.moveaxis(c, 0, -1), np.moveaxis(c, (0, 1), (2, 0))),
    lambda a: (np.expand_dims(a, 1), np.expand_dims(a, (0, -1)), a[None].squeeze(0)),
    lambda a: np.squeeze(a[:1, :, None]),
    lambda z, v: (np.atleast_1d(z), np.atleast_2d(v), np.atleast_1d(v)),
    lambda a, v: (np.broadcast_to(v, (2, *a.shape)), np.broadcast_arrays(a[:, :1], v)),
    lambda a, b: (np.concatenate([a, b]), np.concatenate((a, b, a), -1), np.append(a, b)),
    lambda a, c: (np.concatenate(c), np.concatenate([a, c], None), np.append(a, a, 0)),
    lambda a: np.concatenate([a, np.ones((1, a.shape[1]), np.float32)]),
    lambda a, b, z: (np.stack([a, b]), np.stack([a, b], -1), np.stack([z, 1.0])),
    lambda a, v, u: (np.vstack([a, v]), np.hstack([a, a]), np.hstack([u, v, 1])),
    lambda a, u: np.column_stack([a, u]),
    lambda c: (np.split(c, 2, -1), np.split(c, [1, 2]), np.array_split(c, 3, 1)),
    lambda a: (np.vsplit(a, [1]), np.hsplit(a, [1])),
    lambda a: (np.flip(a), np.flip(a, 1), np.roll(a, 1), np.roll(a, (1, -2), (0, 1))),
    lambda a: (np.repeat(a, 2), a.repeat(3, 1), np.repeat(a[:2], [2, 1], 0)),
    lambda a, v: (np.tile(a, 2), np.tile(v, (2, 1, 2)), np.tile(v, (a.shape[0], 1))),
    lambda a: (np.pad(a, 1), np.pad(a, ((0, 1), (2, 0)), constant_values=1)),
    lambda a, v: (np.tril(a), np.triu(a, 1), np.tril(a, -1), np.triu(v)),
    lambda a, z: (np.full_like(a, z), np.full(a.shape, z, like=a), a + np.ones_like(a)),
]

OTHERS = [
    lambda a, b: (a < b, a <= b, a > 0, a >= 0.5, a == b, a != b, np.equal(a, 1)),
    lambda m, a: (m & (a > 0), m | (a > 0), m ^ True, ~m, np.logical_not(a), np.logical_or(a, m)),
    lambda i, k: (i << 1, i >> k, 1 << i, i & 1, 6 | i, ~i, i // 2, i / 2, i**2),
    lambda a: (np.isnan(a), np.isfinite(a), np.signbit(a), np.fmax(a, 0), np.copysign(1, a)),
    lambda a: (np.round(a), a.round(1), np.around(a * 10, -1)),
    lambda a, b: (np.isclose(a, b), np.isclose(a, b, 0.5), np.allclose(a, a, equal_nan=True)),
    lambda a, m: np.nan_to_num(np.where(m, np.nan, a * np.inf), nan=1, neginf=-2),
    lambda a: (a.astype(int), a.astype(bool), a.astype("float32"), np.exp(a, dtype=np.float64)),
    lambda a: (a.any(), a.all(0), np.any(a > 0, 1, keepdims=True), np.logical_and.reduce(a)),
    lambda a: (a.argmax(), a.argmin(1), np.argmax(a, 0, keepdims=True), a.argmin(keepdims=True)),
    lambda a: (a.cumprod(), np.cumprod(a, 1), np.multiply.accumulate(a)),
    lambda a: (a.argsort(kind="stable"), np.argsort(a, None, stable=True)),
    lambda v, a: (np.searchsorted(np.sort(v), a), np.searchsorted(np.sort(v), v, side="right")),
    lambda a, m: (np.count_nonzero(m), np.count_nonzero(a, 0), m.sum(), m.mean()),
    lambda m: (m.nonzero(), np.where(m), np.flatnonzero(m), np.argwhere(m)),
    lambda m: (np.where(m, 1, 0), np.where(m, 1.0, 0), m * 1.0, m + m),
    lambda a: (np.zeros_like(a), np.ones_like(a, int), np.full_like(a, 2, shape=(2,))),
    lambda a: (np.zeros(a.shape, like=a), np.ones(2, int, like=a), np.empty_like(a).shape),
    lambda a: (np.shape(a), np.ndim(a), np.size(a), np.size(a, 1), a.ndim, a.size, len(a)),
    lambda a, f: np.zeros(1, np.result_type(a, f)),
    lambda k, f: (k + 1, k / 2, k // 2, k % 2, k * f, -k, abs(f), k**-1, 2**k, k < f, k << 1),
    lambda k, f: (np.exp(f), np.add(k, 1), np.sum(f), np.maximum(k, f)),
    lambda a, k: a * 2.0**-k,
    lambda a, i, m: (a * i, a + m, a @ i.T, np.concatenate([a, i]), np.einsum("ij,ij", a, m)),
]
