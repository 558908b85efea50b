"""Every traced NumPy function, method and operator, in one-line uses.

docs/numpy.md is made from this file, by `python -m tests.manual`.
"""

import copy

import numpy as np
from numpy import fft, linalg
from numpy.lib.stride_tricks import sliding_window_view
from scipy import special

ROWS = set("abpcuijmst")  # the names in a pool whose first axis is the batch's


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
        "s": numbers(rows, 3, 3) + 2 * np.eye(3, dtype=dtype),  # far from singular
        "t": numbers(rows, 3, 2),
    }


def without_axes(arrays):
    """The first element of each array, with no axes."""
    return {k: x[(*[0] * x.ndim, ...)] if np.ndim(x) else x for k, x in arrays.items()}


def written(x, write):
    """A copy of `x`, once `write` has changed it."""
    y = x.copy()
    write(y)
    return y


def holes(x, mask):
    return np.where(mask, x, np.nan)


def zs(a, b):
    return a + 1j * b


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
    lambda a, b, m: (np.fmax(holes(a, m), b), np.fmin(b, holes(a, m)), np.fmod(a, b)),
    lambda a, b, i: (np.copysign(a, b), np.nextafter(a, b), np.ldexp(a, i), np.logaddexp2(a, b)),
    lambda a: (np.deg2rad(a), np.radians(a), np.rad2deg(a), np.degrees(a), np.sinc(a), np.fix(a)),
    lambda a, i: (np.modf(a * 3), np.frexp(a), np.heaviside(i - 1, a), divmod(2, a)),
    lambda a, b: (np.add(a, b), np.subtract(a, b), np.multiply(a, b), np.divide(a, b)),
    lambda p, b: (np.power(p, b), np.remainder(p, b), np.negative(b), np.positive(b), np.abs(b)),
    lambda a, m: np.log(a, out=np.zeros_like(a * 1.0), where=a > 0),
    lambda a, b, m: (np.divide(a, b * m, out=a / 2, where=m), np.clip(a, 0, 1, out=b * 1)),
    lambda a, b, m: (np.select([m, a > 0], [a, b], 1), np.choose(m, [a, b]), m.choose([b, a])),
    lambda a, m, f: (np.choose(m, [1, a]), np.choose(m, [a, f])),
    lambda a, v: (np.polyval(v, a), np.linspace(a, 1, 3), np.linspace(0, v, 2, False)),
    lambda a, v: (np.interp(a, [-0.5, 0, 0.6], [1, 3, 2]), np.interp(a, np.sort(v), v**2, 0, 1)),
    # Complex numbers
    lambda a, b: (abs(zs(a, b)), np.angle(zs(a, b)), np.sign(zs(a, b)), zs(a, b).conj() * a),
    lambda a, b: (np.real(np.exp(zs(a, b))), np.imag(zs(b, a) / zs(a, b)), a.real, a.imag),
    lambda a, b: (np.sqrt(zs(a, b)), np.arccosh(zs(a, b)), zs(a, b) ** zs(b, a), a.conjugate()),
    lambda a, b: (zs(a, b) @ zs(b, a).T, np.vecdot(zs(a, b), a), zs(a, b).var(1), np.angle(a)),
    # SciPy
    lambda a: (special.erf(a), special.erfc(a), special.erfcx(a), special.erfinv(a)),
    lambda a: (special.expit(a), special.log_expit(a), special.ndtr(a), special.log_ndtr(a)),
    lambda p: (special.logit(p), special.ndtri(p), special.erfcinv(p), special.entr(p)),
    lambda p: (special.gamma(p), special.gammaln(p), special.loggamma(p), special.digamma(p)),
    lambda a, p: (special.xlogy(a, p), special.xlog1py(a, p), special.huber(p, a)),
    lambda p, b: (special.beta(p, b * b), special.betaln(p, b * b), special.exp10(b)),
    lambda p, b: (special.rel_entr(p, b * b), special.kl_div(p, b * b)),
    lambda a: (special.i0(a), special.i0e(a), special.expm1(a), special.log1p(a)),
    # Reductions
    lambda a, m: (a.sum(1, where=m), a.prod(1, where=m, initial=2), a.sum(initial=1)),
    lambda a, m: (a.max(1, where=m, initial=0), a.min(initial=0), a[m].max(initial=-1)),
    lambda a, m: (a.mean(where=m), np.var(a, where=m), np.std(a, 1, correction=1)),
    lambda a, m: (np.nansum(holes(a, m), 1), np.nanprod(holes(a, m)), np.nanmean(holes(a, m))),
    lambda a, m: (np.nanvar(holes(a, m), ddof=1), np.nanstd(holes(a, m)), np.nanmax(holes(a, m))),
    lambda a, m: (np.nanmin(holes(a, m)), np.nancumsum(holes(a, m), 1), np.nancumprod(holes(a, m))),
    lambda c: (np.median(c), np.median(c, 1), np.median(c, (0, 2), keepdims=True)),
    lambda a: (np.quantile(a, 0.3, 1), np.percentile(a, [10, 50, 100], 0, keepdims=True)),
    lambda a, m: (np.nanmedian(holes(a, m)), np.nanquantile(holes(a, m), 0.2)),
    lambda a, m: (np.nanpercentile(a, 40, 1), np.fmax.reduce(holes(a, m), None)),
    lambda a, m: (np.logaddexp.reduce(a, 1), np.logaddexp.reduce(np.where(m, a, -np.inf), None)),
    lambda a, m: (a.cumprod(), np.cumprod(a * m, 1), np.multiply.accumulate(a)),
    lambda a: (np.cumulative_sum(a, axis=1, include_initial=True), np.cumulative_prod(a, axis=0)),
    lambda a, u: (np.diff(a, prepend=0), np.diff(a, append=u[:, None]), np.gradient(a, 2, axis=1)),
    lambda a, b, v: (np.trapezoid(a), np.trapezoid(a, v), np.trapezoid(a, b, axis=0)),
    lambda a, b: (np.cov(a), np.cov(a, b, False, True), np.corrcoef(a, rowvar=False)),
    lambda a: (np.partition(a, 1), np.partition(a, (0, -1), None), written(a, lambda y: y.sort())),
    lambda a: (np.unique(a), np.unique_values(a), written(a, lambda y: y.partition(0))[..., 0]),
    lambda j, u: np.bincount(j, u) * 1.0,
    lambda c: (c.sum(), c.sum(1), np.sum(c, (0, -1)), c.sum(-1, keepdims=True), c.sum(())),
    lambda c: (c.mean(), c.mean(0), np.mean(c, (1, 2), keepdims=True), c.mean(dtype=float)),
    lambda c: (c.prod(), c.prod(1), np.prod(c, (0, 2), keepdims=True)),
    lambda a, m: (a * m).prod(0),
    lambda c: (c.max(), c.max(1), np.amax(c, (0, 2), keepdims=True), c.min(), np.amin(c, -1)),
    lambda c: (c.var(), c.var(1, ddof=1), np.std(c, 0), c.std((0, 1), keepdims=True)),
    lambda z: (z.sum(), z.mean(), z.max(), z.var(), z.T, z.reshape(1), z[()], z[..., None]),
    lambda a: (a.cumsum(), a.cumsum(0), np.cumsum(a, -1, float)),
    lambda a, p: (np.average(a), np.average(a, 1, p), np.average(a, 0, p[:, 0])),
    lambda a, c, p: (np.average(a, 1, p[0]), np.average(c, 1, p[0]), np.average(c, -2, p[0])),
    lambda c, p: (np.average(c, (1, 0), p.T), np.average(c, (1, 0, 2), abs(c).swapaxes(0, 1))),
    lambda a: (np.ptp(a), np.ptp(a, 1, keepdims=True), np.max(a, 1), np.min(a, 1)),
    lambda a: (np.linalg.norm(a), np.linalg.norm(a, "fro"), np.linalg.norm(a, axis=1)),
    lambda v: [np.linalg.norm(v, order) for order in (1, 2, 3, np.inf, -np.inf)],
    lambda a, m: np.linalg.norm(a * m, 0.5, 1),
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
    lambda a, b, v: (np.kron(a, b), np.kron(v, a), np.einsum(a, [0, 1], v, [1], [0])),
    lambda s: (np.cross(s[:, 0], s[:, 1]), np.cross(s, s.mT, axis=1), linalg.cross(s, s[:, :1])),
    lambda t: (np.matvec(t, t[:, 0]), np.vecmat(t[..., 0], t), linalg.matmul(t.mT, t)),
    lambda a, v: (linalg.outer(v, v), linalg.vecdot(a, v), linalg.tensordot(a, v, axes=1)),
    # Linear algebra
    lambda s, t: (linalg.solve(s, t), linalg.solve(s, [1, 2, 3]), linalg.inv(s)),
    lambda s: (linalg.det(s), linalg.slogdet(-s), linalg.inv(zs(s, s.mT))),
    lambda s: (linalg.cholesky(s @ s.mT + np.triu(s, 1)), linalg.cholesky(s @ s.mT, upper=True)),
    lambda s: (linalg.eigh(s).eigenvalues, linalg.eigh(s)[1] ** 2, linalg.eigvalsh(s, "U")),
    lambda t: (linalg.svd(t, False), linalg.svd(t.mT, False), linalg.svd(t).S, linalg.svdvals(t)),
    lambda t: (linalg.qr(t), linalg.qr(t.mT), linalg.qr(t, "r"), linalg.pinv(t), linalg.pinv(t.mT)),
    lambda s: [linalg.matrix_power(s, n) for n in (-2, 0, 1, 3)],
    lambda t: [linalg.matrix_norm(t, ord=order) for order in ("fro", "nuc", 1, -2, np.inf)],
    lambda t: (linalg.norm(t, 2, (2, 1), True), linalg.vector_norm(t, axis=(1, 2), ord=3)),
    lambda s: (linalg.trace(s), linalg.diagonal(s, offset=1), linalg.matrix_transpose(s)),
    lambda a, v: (linalg.multi_dot([v, a.T, a]), linalg.norm(a, 0, 1), np.matrix_transpose(a)),
    # Signals
    lambda a: (sliding_window_view(a, 2, 1), sliding_window_view(a, (3, 2))[::2]),
    lambda t: (sliding_window_view(t, (2, 2), (1, 2)), sliding_window_view(t, (2, 2), (1, 1))),
    lambda u, v: (np.convolve(u, v), np.convolve(u, v, "same"), np.convolve(u, v, "valid")),
    lambda u, v: (np.correlate(u, v), np.correlate(u, v, "same"), np.correlate(u, v * 1j, "full")),
    lambda a, b: (fft.fft(a), fft.ifft(zs(a, b), 3, 0), fft.fft(zs(a, b), 5, norm="ortho")),
    lambda a, b: (fft.rfft(a), fft.rfft(a, 3), fft.irfft(zs(a, b)), fft.irfft(zs(a, b), 5, 0)),
    lambda t: (fft.fft2(t), fft.ifft2(t, (2, 3)), fft.rfft2(t), fft.irfft2(t * 1j, norm="forward")),
    lambda t: (fft.fftn(t), fft.ifftn(t, axes=[1]), fft.rfftn(t), fft.irfftn(t, (3, 3), (1, 2))),
    lambda a, b: (fft.hfft(zs(a, b)), fft.ihfft(a), fft.fftshift(a), fft.ifftshift(a, 1)),
    # Indices
    lambda a, i: (np.take(a, i - 5, 1, mode="wrap"), a.take(i, mode="clip"), np.delete(a, 0, 1)),
    lambda a, m: (np.compress(m[:, 0], a, 0), a.compress([0, 1], 1), np.extract(m, a)),
    lambda a, v: (np.diag(a, 1), np.diag(v), np.diag(v, -1), np.diagflat(a), np.trace(a, 1)),
    lambda a, b, i: written(a, lambda y: np.put_along_axis(y, i[:, :1], b[:, :1], 1)),
    lambda a, z: (written(a, lambda y: y.fill(z)), written(a, lambda y: np.fill_diagonal(y, z))),
    lambda a, v, m: written(a, lambda y: np.copyto(y, v, where=m)),
    lambda a, v: (written(a, lambda y: np.put(y, [0, 3], v)), written(a, lambda y: y.put(1, 2))),
    lambda a, b, j: written(a, lambda y: np.maximum.at(y, j, b)),
    lambda v, a, i: written(v, lambda y: np.minimum.at(y, i, a)),
    lambda v, a, i: written(v, lambda y: (np.add.at(y, i, a), np.subtract.at(y, i, a * a))),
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
    lambda a: (np.squeeze(a[:1, :, None]), np.swapaxes(a, 0, 1)),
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
    lambda a: [np.pad(a, ((0, 0), (1, 2)), mode) for mode in ("edge", "reflect", "wrap", "mean")],
    lambda a: (np.pad(a, (2, 1), "symmetric"), np.pad(a, 5, "reflect"), np.pad(a, 1, "maximum")),
    lambda a, z: (np.pad(a, 1, constant_values=z), np.pad(a, (0, 1), "minimum")),
    lambda a, i: (np.repeat(a, i[:, 0], 0), np.roll(a, a.shape[1] // 2, 1), np.ravel(a)),
    lambda c: (np.fliplr(c), np.flipud(c), np.rot90(c, 3, (1, 2)), np.rollaxis(c, 2, 1)),
    lambda a, c: (np.dstack([a, c]), np.dsplit(c, 2), np.unstack(c, axis=2), np.atleast_3d(a, 1)),
    lambda a, u, v: (np.block([[a, a], [v, v]]), np.meshgrid(u, v), np.meshgrid(v, u, sparse=True)),
    lambda a: (np.copy(a, "F"), np.nan_to_num(a * 1, False), np.array(a, ndmin=3, like=a)),
    lambda a: (np.asanyarray(a, like=a), np.ascontiguousarray(a, like=a), a.to_device(a.device)),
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
    lambda i: (np.argsort(np.tile(i, 9)), np.argpartition(i, 1), i.argpartition(0, 0)),
    lambda i: (np.unique(i, True, True, True), np.unique_all(i), np.unique_values(i)),
    lambda a, m: (np.unique(holes(a, m)), np.unique_counts(holes(a, m)), np.unique_inverse(m)),
    lambda j, m: (np.bincount(j), np.bincount(j, minlength=7), np.any(m, 1, where=~m), np.all(m)),
    lambda a, i, j: (np.isin(i, j), np.isin(i, [0, 2], invert=True), np.isin(a, [])),
    lambda a, i: (np.digitize(a, [-0.5, 0, 0.5]), np.digitize(i, [2, 1], True), np.nonzero(i)),
    lambda v, a: (v.searchsorted(a, sorter=v.argsort()), np.argmin(a), np.spacing(a)),
    lambda a, m: (np.median(holes(a, m), 1), np.nanmedian(holes(a, m), 1), np.sort(holes(a, m))),
    lambda a, m: (np.nanmax(holes(a, m), 1), np.nanvar(holes(a, m), 1, ddof=2), np.isinf(a / m)),
    lambda a, i: (zs(a, a).var(1, float), a.std(1, complex), np.nanvar(i, 1, float, ddof=9)),
    lambda a, m: (np.isposinf(a / m), np.isneginf(a / m), np.isreal(a), np.iscomplex(a * 1j)),
    # NumPy 2.1 gives NaN for an infinite extreme.
    lambda a, m: [f(a / m if HAS_ALL else a, 1, 1) for f in (np.quantile, np.nanquantile)],
    lambda a, b: (np.array_equal(a, a), np.array_equal(a, b), np.isrealobj(a), np.iscomplexobj(a)),
    lambda a: (a.flat[::2], a.sum().item(), np.arange(3, like=a)),
    lambda a: (a.itemsize, a.nbytes, np.can_cast(a, np.float32), np.empty(2, like=a).shape),
    lambda a, b: (np.less(a, b), np.less_equal(a, b), np.greater(a, b), np.greater_equal(a, b)),
    lambda a, m: (np.not_equal(a, m), np.logical_and(a, m), np.logical_xor(a, m), np.invert(m)),
    lambda i: (np.bitwise_and(i, 1), np.bitwise_or(i, 1), np.bitwise_xor(i, 1)),
    lambda i: (np.left_shift(i, 1), np.right_shift(i, 1), np.floor_divide(i, 2)),
    lambda a, m: (np.interp(holes(a, m), [0, 0.3, 1], [1, np.inf, 2]), np.sign(a / m + 0j)),
    lambda i: (np.gcd(i, 6), np.lcm(i, 2), np.bitwise_count(i), np.clip(i.astype("u1"), -1, 300)),
    lambda i, u: (np.prod(i + 2**40, 1, out=u.astype(float)), (i + 2**62).cumsum(1, out=i * 1.0)),
    lambda a, j: written(a, lambda y: np.multiply.at(y, j, 2)),
    lambda a: (a.argsort(kind="stable"), np.argsort(a, None, stable=True)),
    lambda i: np.argsort(np.tile(i, 9), kind="merge"),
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

HAS_ALL = hasattr(np, "matvec")  # since NumPy 2.2
DIFFERENTIABLE[:] = [fn for fn in DIFFERENTIABLE if HAS_ALL or "matvec" not in fn.__code__.co_names]

# These have no rule.
FORWARD_ONLY = [
    lambda a: (np.unwrap(a * 9), np.maximum.accumulate(a, 1), np.vander(a[:, 0], 3)),
    lambda a: (np.histogram(a, 3), np.quantile(a, 0.3, 1, method="nearest"), np.nanargmax(a, 1)),
    lambda a, i: (np.apply_along_axis(np.sort, 1, a), np.lexsort(i.T), np.unique(i, axis=0)),
    lambda a, m: (np.ediff1d(a[m]), np.trim_zeros(a[0] * m[0]), np.add.reduceat(a, [0, 1], 1)),
    lambda a, k, m: (np.roll(a, k), np.delete(a, k, 1), np.pad(a[m], 1, "wrap")),
    lambda a, k: (np.insert(a, 1, k, 1), np.pad(a, 1, "linear_ramp"), linalg.matrix_rank(a)),
]
