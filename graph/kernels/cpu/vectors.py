"""LLVM IR as text, written by computing with Python's operators. Nothing here is for one target."""

import itertools
import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from oarlock.graph.kernels.dtypes import DType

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

    def shuffled(self, lanes: Sequence[int]) -> "Vector":
        order = self.code.listed(lanes, np.dtype(np.int32))
        return self.code.vector(self.dtype, f"shufflevector {self}, {self.type} poison, {order}")

    def across_lanes(self, join: Callable[["Vector", "Vector"], "Vector"]) -> "Vector":
        """All lanes joined in a fixed tree, in every lane."""
        lanes, whole = self.code.lanes, self
        for level in reversed(range(lanes.bit_length() - 1)):
            whole = join(whole, whole.shuffled([lane ^ (1 << level) for lane in range(lanes)]))
        return whole.shuffled([0] * lanes)


class Function:
    """One function's text. Scalars, which are i64s and pointers, go by their names."""

    def __init__(self, lanes: int) -> None:
        self.lanes = lanes
        self._variables: list[str] = []
        self._lines: list[str] = []
        self._numbers = itertools.count()

    def text(self, header: str) -> str:
        return "\n  ".join([f"define {header} nounwind {{", *self._variables, *self._lines]) + "\n}"

    def type_of(self, dtype: DType) -> str:
        return f"<{self.lanes} x {element_type(dtype)}>"

    def suffix_of(self, dtype: DType) -> str:
        return f"v{self.lanes}{element_type(dtype, in_a_name=True)}"

    def do(self, instruction: str) -> None:
        self._lines.append(instruction)

    def let(self, instruction: str) -> str:
        name = f"%v{next(self._numbers)}"
        self.do(f"{name} = {instruction}")
        return name

    def vector(self, dtype: DType, instruction: str) -> Vector:
        return Vector(self, dtype, self.let(instruction))

    def call(self, dtype: DType, name: str, *args: str) -> Vector:
        """LLVM declares its intrinsics by itself."""
        return self.vector(dtype, f"call {self.type_of(dtype)} @{name}({', '.join(args)})")

    def constant(self, value: Any, dtype: DType) -> Vector:
        if dtype.kind == "f":  # a float is written as the double that equals it
            text = "0x" + struct.pack(">d", dtype.type(value)).hex()
        else:
            text = str(int(value))
        return Vector(self, dtype, f"splat ({element_type(dtype)} {text})")

    def listed(self, numbers: Sequence[int], dtype: DType) -> Vector:
        return Vector(self, dtype, f"<{', '.join(f'{element_type(dtype)} {n}' for n in numbers)}>")

    def splat(self, scalar: str, dtype: DType) -> Vector:
        first = f"insertelement {self.type_of(dtype)} poison, {element_type(dtype)} {scalar}, i32 0"
        return self.vector(dtype, first).shuffled([0] * self.lanes)

    def variable(self, type_: str) -> str:
        """The address of one, which LLVM keeps in a register."""
        name = f"%v{next(self._numbers)}"
        self._variables.append(f"{name} = alloca {type_}")
        return name

    def at(self, address: str, index: str | int, stride: str | int) -> str:
        offset = self.let(f"mul i64 {index}, {stride}")
        return self.let(f"getelementptr i8, ptr {address}, i64 {offset}")

    def load(self, address: str, dtype: DType, mask: Vector | None = None) -> Vector:
        if mask is None:
            return self.vector(dtype, f"load {self.type_of(dtype)}, ptr {address}, align 1")
        name, zeros = f"llvm.masked.load.{self.suffix_of(dtype)}.p0", self.constant(0, dtype)
        return self.call(dtype, name, f"ptr align 1 {address}", str(mask), str(zeros))

    def gather(self, address: str, stride: str, dtype: DType, mask: Vector | None) -> Vector:
        offsets = self.listed(range(self.lanes), INT64) * self.splat(stride, INT64)
        places = self.let(f"getelementptr i8, ptr {address}, {offsets}")
        name = f"llvm.masked.gather.{self.suffix_of(dtype)}.v{self.lanes}p0"
        rest = map(str, (mask or self.constant(1, BOOL), self.constant(0, dtype)))
        return self.call(dtype, name, f"<{self.lanes} x ptr> align 1 {places}", *rest)

    def store(self, address: str, x: Vector, mask: Vector | None = None) -> None:
        if mask is None:
            self.do(f"store {x}, ptr {address}, align 1")
        else:
            name = f"llvm.masked.store.{self.suffix_of(x.dtype)}.p0"
            self.do(f"call void @{name}({x}, ptr align 1 {address}, {mask})")

    @contextmanager
    def loop(self, start: str, stop: str, step: int) -> Iterator[str]:
        counter, label = self.variable("i64"), f"loop{next(self._numbers)}"
        self.do(f"store i64 {start}, ptr {counter}")
        self.do(f"br label %{label}\n{label}:")
        index = self.let(f"load i64, ptr {counter}")
        goes_on = self.let(f"icmp slt i64 {index}, {stop}")
        self.do(f"br i1 {goes_on}, label %{label}.body, label %{label}.end\n{label}.body:")
        yield index
        self.do(f"store i64 {self.let(f'add i64 {index}, {step}')}, ptr {counter}")
        self.do(f"br label %{label}\n{label}.end:")

    @contextmanager
    def if_any(self, condition: Vector) -> Iterator[None]:
        label, name = f"if{next(self._numbers)}", f"llvm.vector.reduce.or.{self.suffix_of(BOOL)}"
        holds = self.let(f"call i1 @{name}({condition})")
        self.do(f"br i1 {holds}, label %{label}, label %{label}.end\n{label}:")
        yield
        self.do(f"br label %{label}.end\n{label}.end:")
