"""Elementary functions on vectors of float32 or float64, to within a few units in the last place.

Each reduces its argument to a small range, and sums a series there.
"""

import math
from collections.abc import Sequence
from fractions import Fraction
from functools import cache

import numpy as np

from oarlock.graph.kernels.cpu.values import Vector

_LN2 = Fraction("0.6931471805599453094172321214581765680755001343602552541206800094933936")
_PI = Fraction("3.1415926535897932384626433832795028841971693993751058209749445923078164")
_LARGEST_ANGLE = 1 << 16  # up to which three parts of pi reduce it exactly enough
_ERF_IS_ONE = 4  # from here on, in float32


def _by_width(x: Vector, single: int, double: int) -> int:
    return single if x.dtype.itemsize == 4 else double


def _bits(x: Vector) -> Vector:
    return x.view(f"i{x.dtype.itemsize}")


def _fma(a: Vector, b: Vector | float, c: Vector | float) -> Vector:
    return a.intrinsic("fma", b, c)


def _polynomial(x: Vector, coefficients: Sequence[float]) -> Vector:
    total = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = _fma(total, x, coefficient)
    return total


def _reduced(x: Vector, period: Fraction, parts: int, shift: float = 0) -> tuple[Vector, Vector]:
    """An integer n, and x - (n - shift) * period."""
    # Adding this leaves no room for a fraction, and so the integer in the last bits.
    rounder = x.like(1.5 * 2.0 ** np.finfo(x.dtype).nmant)
    if shift:
        rounded = _fma(x, float(1 / period), shift) + rounder
    else:
        rounded = _fma(x, float(1 / period), rounder)
    times = rounded - rounder - shift
    for _ in range(parts):
        part = float(x.dtype.type(period))
        x, period = _fma(times, -part, x), period - Fraction(part)
    return _bits(rounded) - _bits(rounder), x


def _power_of_two(n: Vector, like: Vector) -> Vector:
    info = np.finfo(like.dtype)
    return ((n + (info.maxexp - 1)) << info.nmant).view(like.dtype)


def _exp_parts(x: Vector) -> tuple[Vector, Vector]:
    """n and p, where exp(x) is 2**n * (1 + p)."""
    n, r = _reduced(x, _LN2, 2)
    series = [1 / math.factorial(k) for k in range(2, _by_width(x, 8, 14))]
    return n, _fma(r * r, _polynomial(r, series), r)


def exp(x: Vector) -> Vector:
    info = np.finfo(x.dtype)
    # A product that underflows is slow, and masked scores would all have one.
    vanishes = x < (info.minexp - info.nmant - 1) * math.log(2)
    most = (info.maxexp + 1) * math.log(2)
    n, p = _exp_parts(x.unless(x > most, most).unless(vanishes, 0))
    half = _power_of_two(n >> 1, x)  # 2**n itself may be out of range
    return (_fma(p, half, half) * _power_of_two(n - (n >> 1), x)).unless(vanishes, 0)


def tanh(x: Vector) -> Vector:
    twice = abs(x) * 2
    n, p = _exp_parts(twice.unless(twice > 40, 40))
    scale = _power_of_two(n, x)
    grown = _fma(p, scale, scale - 1)  # exp(2x) - 1
    return (grown / (grown + 2)).intrinsic("copysign", x)


def expit(x: Vector) -> Vector:
    return x.like(1) / (exp(-x) + 1)


def log(x: Vector) -> Vector:
    info = np.finfo(x.dtype)
    is_subnormal = x < info.smallest_normal
    bits = _bits((x * 2.0**info.nmant).where(is_subnormal, x))
    n = (bits - _bits(x.like(math.sqrt(0.5)))) >> info.nmant
    f = (bits - (n << info.nmant)).view(x.dtype) - 1  # x is 2**n * (1 + f)
    s = f / (f + 2)  # log(1 + f) is 2 * atanh(s), and 2 * s is f - s * f
    series = [2 / (2 * k + 1) for k in range(1, _by_width(x, 5, 11))]
    small = _fma(s, _fma(s * s, _polynomial(s * s, series), -f), f)
    found = _fma((n - info.nmant).where(is_subnormal, n).astype(x.dtype), float(_LN2), small)
    return found.where(x < math.inf, x).unless(x < 0, math.nan).unless(x.equals(0), -math.inf)


def log1p(x: Vector) -> Vector:
    whole = x + 1
    lost = ((x - (whole - 1)) / whole).where((whole > 0) & (whole < math.inf), 0)
    return (log(whole) + lost).unless(x.equals(0), x)


def _sine(x: Vector, name: str, shift: float) -> Vector:
    """sin(x + shift * pi). The C library takes the large angles, which are rare."""
    n, r = _reduced(x, _PI, 3, shift)
    series = [(-1) ** k / math.factorial(2 * k + 1) for k in range(1, _by_width(x, 7, 11))]
    square = r * r
    found = _fma(r * square, _polynomial(square, series), r)
    found = (_bits(found) ^ (n << 8 * x.dtype.itemsize - 1)).view(x.dtype)
    code, is_large = x.code, abs(x) > _LARGEST_ANGLE
    result = code.variable(found if shift else found.unless(x.equals(0), x))
    with code.when(code.any(is_large)):
        result.set(x.intrinsic(name).where(is_large, result.vector))
    return result.vector


def sin(x: Vector) -> Vector:
    return _sine(x, "sin", 0)


def cos(x: Vector) -> Vector:
    return _sine(x, "cos", 0.5)


@cache
def _erfc_exponent() -> list[float]:
    """log(erfc(x)) from 1 to 4, as a polynomial in x - 1."""
    exact = np.vectorize(lambda t: math.log(math.erfc(t + 1)))
    fit = np.polynomial.Chebyshev.interpolate(exact, 10, [0, _ERF_IS_ONE - 1])
    return [*map(float, fit.convert(kind=np.polynomial.Polynomial).coef)]


def erf(x: Vector) -> Vector:
    """Only for float32."""
    size = abs(x).unless(abs(x) > _ERF_IS_ONE, _ERF_IS_ONE)
    factor = 2 / math.sqrt(math.pi)
    series = [factor * (-1) ** k / (math.factorial(k) * (2 * k + 1)) for k in range(11)]
    near = size * _polynomial(size * size, series)
    far = x.like(1) - exp(_polynomial(size - 1, _erfc_exponent()))
    return near.where(size < 1, far).intrinsic("copysign", x)
