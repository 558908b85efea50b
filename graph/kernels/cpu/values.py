"""Values in LLVM IR, which write the instructions for what Python's operators do to them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from oarlock.graph.kernels.dtypes import DType

if TYPE_CHECKING:
    from oarlock.graph.kernels.cpu.function import Function

BOOL, INT64 = np.dtype(bool), np.dtype(np.int64)
_FLOATS = {2: ("half", "f16"), 4: ("float", "f32"), 8: ("double", "f64")}


def element_type(dtype: DType, in_a_name: bool = False) -> str:
    if dtype.kind == "f":
        return _FLOATS[dtype.itemsize][in_a_name]
    return "i1" if dtype.kind == "b" else f"i{8 * dtype.itemsize}"


def _operator(of_floats: str, of_signed: str, of_unsigned: str = "") -> Callable[..., "Vector"]:
    def apply(self: "Vector", other: Any) -> "Vector":
        name = {"f": of_floats, "i": of_signed}.get(self.dtype.kind, of_unsigned or of_signed)
        dtype = BOOL if "cmp" in name else self.dtype
        return self.code.vector(dtype, f"{name} {self}, {self.like(other).name}")

    return apply


@dataclass(frozen=True, eq=False)
class Vector:
    """A value in the IR. A number on the right of an operator is taken for all its lanes."""

    code: "Function"
    dtype: DType
    name: str

    __add__ = _operator("fadd", "add")
    __sub__ = _operator("fsub", "sub")
    __mul__ = _operator("fmul", "mul")
    __truediv__ = _operator("fdiv", "")
    __and__ = _operator("", "and")
    __or__ = _operator("", "or")
    __xor__ = _operator("", "xor")
    __lshift__ = _operator("", "shl")
    __rshift__ = _operator("", "ashr", "lshr")
    __lt__ = _operator("fcmp olt", "icmp slt", "icmp ult")
    __le__ = _operator("fcmp ole", "icmp sle", "icmp ule")
    __gt__ = _operator("fcmp ogt", "icmp sgt", "icmp ugt")
    __ge__ = _operator("fcmp oge", "icmp sge", "icmp uge")
    equals = _operator("fcmp oeq", "icmp eq")
    differs = _operator("fcmp une", "icmp ne")

    def __neg__(self) -> "Vector":
        is_float = self.dtype.kind == "f"
        return self.code.vector(self.dtype, f"fneg {self}") if is_float else self.like(0) - self

    def __invert__(self) -> "Vector":
        flipped: Vector = self ^ ~self.dtype.type(0)
        return flipped

    def __abs__(self) -> "Vector":
        return self.intrinsic("fabs")

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    @property
    def type(self) -> str:
        return self.code.type_of(self.dtype)

    @property
    def is_nan(self) -> "Vector":
        return self.differs(self)

    def like(self, value: Any) -> "Vector":
        return value if isinstance(value, Vector) else self.code.constant(value, self.dtype)

    def where(self, condition: "Vector", other: Any) -> "Vector":
        """Itself where the condition holds, and `other` elsewhere."""
        return self.code.vector(self.dtype, f"select {condition}, {self}, {self.like(other)}")

    def unless(self, condition: "Vector", other: Any) -> "Vector":
        return self.like(other).where(condition, self)

    def intrinsic(self, name: str, *others: Any) -> "Vector":
        name = f"llvm.{name}.{self.code.suffix_of(self.dtype)}"
        return self.code.call(self.dtype, name, *map(str, map(self.like, (self, *others))))

    def view(self, dtype: Any) -> "Vector":
        return self._cast("bitcast", np.dtype(dtype))

    def astype(self, dtype: Any) -> "Vector":
        """Not from a float to an integer."""
        old, new = self.dtype, np.dtype(dtype)
        if old == new:
            return self
        if new.kind == "b":
            return self.differs(0)
        if new.kind == "f":
            if old.kind != "f":
                return self._cast("sitofp" if old.kind == "i" else "uitofp", new)
            return self._cast("fpext" if new.itemsize > old.itemsize else "fptrunc", new)
        if old.kind == "b" or new.itemsize > old.itemsize:
            return self._cast("sext" if old.kind == "i" else "zext", new)
        return self._cast("trunc" if new.itemsize < old.itemsize else "bitcast", new)

    def _cast(self, how: str, dtype: DType) -> "Vector":
        return self.code.vector(dtype, f"{how} {self} to {self.code.type_of(dtype)}")

    def shuffled(self, lanes: Sequence[int], other: "Vector | None" = None) -> "Vector":
        """The other's lanes are numbered after its own."""
        order = self.code.listed(lanes, np.dtype(np.int32))
        return self.code.vector(self.dtype, f"shufflevector {self}, {other or self}, {order}")

    def across_lanes(self, join: Callable[["Vector", "Vector"], "Vector"]) -> "Vector":
        """All lanes joined in a fixed tree, in every lane."""
        lanes, whole = self.code.lanes, self
        for level in reversed(range(lanes.bit_length() - 1)):
            whole = join(whole, whole.shuffled([lane ^ (1 << level) for lane in range(lanes)]))
        return whole.shuffled([0] * lanes)


def _on_indices(instruction: str) -> Callable[["Index", "Index | int"], "Index"]:
    def apply(self: "Index", other: "Index | int") -> "Index":
        return self.code.index(instruction.format(self, other))

    return apply


@dataclass(frozen=True, eq=False)
class Index:
    """An i64 in the IR: a count, a stride in bytes, or an address. A comparison gives an i1."""

    code: "Function"
    name: str

    __add__ = _on_indices("add i64 {}, {}")
    __sub__ = _on_indices("sub i64 {}, {}")
    __mul__ = _on_indices("mul i64 {}, {}")
    __floordiv__ = _on_indices("udiv i64 {}, {}")
    __mod__ = _on_indices("urem i64 {}, {}")
    __lt__ = _on_indices("icmp slt i64 {}, {}")
    __ge__ = _on_indices("icmp sge i64 {}, {}")
    equals = _on_indices("icmp eq i64 {}, {}")
    at_most = _on_indices("call i64 @llvm.smin.i64(i64 {}, i64 {})")
    at_least = _on_indices("call i64 @llvm.smax.i64(i64 {}, i64 {})")

    def __str__(self) -> str:
        return self.name

    def rounded_up(self, unit: int) -> "Index":
        return (self + (unit - 1)) // unit * unit
