"""Functions in LLVM IR, as text. Nothing here is for one kind of processor."""

import itertools
import struct
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import numpy as np

from oarlock.graph.kernels.cpu.values import BOOL, INT64, Index, Vector, element_type
from oarlock.graph.kernels.dtypes import DType

_DATA_OFFSET = object.__basicsize__  # in NumPy's ABI, an array's address follows Python's header
_INT32 = np.dtype(np.int32)


class Function:
    """`parameters` are i64s. Its vectors all have `lanes` elements, whatever their dtype."""

    def __init__(self, lanes: int, parameters: int = 0) -> None:
        self.lanes = lanes
        self.parameters = [Index(self, f"%p{number}") for number in range(parameters)]
        self._variables: list[str] = []
        self._lines: list[str] = []
        self._numbers = itertools.count()

    def text(self, name: str, is_internal: bool = True) -> str:
        """Of a function with no result."""
        self.do("ret void")
        parameters = ", ".join(f"i64 {parameter}" for parameter in self.parameters)
        return self.defined(f"{'internal ' * is_internal}void @{name}({parameters}) noinline")

    def defined(self, header: str) -> str:
        return "\n  ".join([f"define {header} nounwind {{", *self._variables, *self._lines]) + "\n}"

    def type_of(self, dtype: DType) -> str:
        return f"<{self.lanes} x {element_type(dtype)}>"

    def suffix_of(self, dtype: DType) -> str:
        return f"v{self.lanes}{element_type(dtype, in_a_name=True)}"

    # Values

    def do(self, instruction: str) -> None:
        self._lines.append(instruction)

    def index(self, instruction: str) -> Index:
        name = f"%v{next(self._numbers)}"
        self.do(f"{name} = {instruction}")
        return Index(self, name)

    def vector(self, dtype: DType, instruction: str) -> Vector:
        return Vector(self, dtype, self.index(instruction).name)

    def call(self, dtype: DType, name: str, *args: str) -> Vector:
        """LLVM declares its intrinsics by itself."""
        return self.vector(dtype, f"call {self.type_of(dtype)} @{name}({', '.join(args)})")

    def invoke(self, name: str, *args: Index | int) -> None:
        self.do(f"call void @{name}({', '.join(f'i64 {arg}' for arg in args)})")

    def constant(self, value: Any, dtype: DType) -> Vector:
        if dtype.kind == "f":  # a float is written as the double that equals it
            text = "0x" + struct.pack(">d", dtype.type(value)).hex()
        else:
            text = str(int(value))
        return Vector(self, dtype, f"splat ({element_type(dtype)} {text})")

    def listed(self, numbers: Sequence[int], dtype: DType) -> Vector:
        return Vector(self, dtype, f"<{', '.join(f'{element_type(dtype)} {n}' for n in numbers)}>")

    def splat(self, scalar: Index, dtype: DType) -> Vector:
        first = f"insertelement {self.type_of(dtype)} poison, {element_type(dtype)} {scalar}, i32 0"
        return self.vector(dtype, first).shuffled([0] * self.lanes)

    def first_lanes(self, count: Index) -> Vector:
        short = self.index(f"trunc i64 {count.at_most(self.lanes)} to i32")
        return self.listed(range(self.lanes), _INT32) < self.splat(short, _INT32)

    def any(self, condition: Vector) -> Index:
        return self.index(f"call i1 @llvm.vector.reduce.or.{self.suffix_of(BOOL)}({condition})")

    def choose(self, condition: Index, a: Index | int, b: Index | int) -> Index:
        return self.index(f"select i1 {condition}, i64 {a}, i64 {b}")

    def variable(self, value: Vector | Index) -> "Variable":
        name, type_ = f"%v{next(self._numbers)}", getattr(value, "type", "i64")
        self._variables.append(f"{name} = alloca {type_}")
        variable = Variable(name, type_, value)
        variable.set(value)
        return variable

    # Memory

    def _pointer(self, address: Index) -> Index:
        return self.index(f"inttoptr i64 {address} to ptr")

    def fields(self, address: Index, count: int) -> list[Index]:
        """The i64s that lie there."""
        return [self.index(f"load i64, ptr {self._pointer(address + 8 * i)}") for i in range(count)]

    def arrays(self, objects: Index, count: int) -> list[Index]:
        """Where NumPy arrays have their data, from a list of their `id`s."""
        return [self.fields(x + _DATA_OFFSET, 1)[0] for x in self.fields(objects, count)]

    def load(self, address: Index, dtype: DType, mask: Vector | None = None) -> Vector:
        pointer = self._pointer(address)
        if mask is None:
            return self.vector(dtype, f"load {self.type_of(dtype)}, ptr {pointer}, align 1")
        name, zeros = f"llvm.masked.load.{self.suffix_of(dtype)}.p0", self.constant(0, dtype)
        return self.call(dtype, name, f"ptr align 1 {pointer}", str(mask), str(zeros))

    def store(self, address: Index, x: Vector, mask: Vector | None = None) -> None:
        pointer = self._pointer(address)
        if mask is None:
            self.do(f"store {x}, ptr {pointer}, align 1")
        else:
            name = f"llvm.masked.store.{self.suffix_of(x.dtype)}.p0"
            self.do(f"call void @{name}({x}, ptr align 1 {pointer}, {mask})")

    def load_one(self, address: Index, dtype: DType) -> Vector:
        """Into every lane."""
        pointer = self._pointer(address)
        return self.splat(self.index(f"load {element_type(dtype)}, ptr {pointer}, align 1"), dtype)

    def store_one(self, address: Index, x: Vector) -> None:
        first = self.index(f"extractelement {x}, i32 0")
        self.do(f"store {element_type(x.dtype)} {first}, ptr {self._pointer(address)}, align 1")

    def load_some(self, address: Index, dtype: DType, count: Index) -> Vector:
        """At most `count` lanes, and zeros after them. Only a short one pays for a mask."""
        found = self.variable(self.constant(0, dtype))
        for mask in self._masks(count):
            found.set(self.load(address, dtype, mask))
        return found.vector

    def store_some(self, address: Index, x: Vector, count: Index) -> None:
        for mask in self._masks(count):
            self.store(address, x, mask)

    def _masks(self, count: Index) -> Iterator[Vector | None]:
        with self.when(count >= self.lanes):
            yield None
        with self.when(count < self.lanes):
            yield self.first_lanes(count)

    def gather(self, address: Index, stride: Index, dtype: DType, mask: Vector | None) -> Vector:
        offsets = self.listed(range(self.lanes), INT64) * self.splat(stride, INT64)
        places = self.index(f"getelementptr i8, ptr {self._pointer(address)}, {offsets}")
        name = f"llvm.masked.gather.{self.suffix_of(dtype)}.v{self.lanes}p0"
        rest = map(str, (mask or self.constant(1, BOOL), self.constant(0, dtype)))
        return self.call(dtype, name, f"<{self.lanes} x ptr> align 1 {places}", *rest)

    def prefetch(self, address: Index, level: int = 1) -> None:
        """Into that level of the cache. Any address will do."""
        pointer = self._pointer(address)
        self.do(f"call void @llvm.prefetch.p0(ptr {pointer}, i32 0, i32 {4 - level}, i32 1)")

    # Control

    @contextmanager
    def loop(self, start: Index | int, stop: Index | int, step: Index | int = 1) -> Iterator[Index]:
        counter, label = self.variable(Index(self, str(start))), f"loop{next(self._numbers)}"
        self.do(f"br label %{label}\n{label}:")
        with self._block((index := counter.index) < stop, label):
            yield index
            counter.set(index + step)

    def when(self, condition: Index) -> AbstractContextManager[None]:
        return self._block(condition, None)

    @contextmanager
    def _block(self, condition: Index, then: str | None) -> Iterator[None]:
        label = f"block{next(self._numbers)}"
        self.do(f"br i1 {condition}, label %{label}, label %{label}.end\n{label}:")
        yield
        self.do(f"br label %{then or label + '.end'}\n{label}.end:")


class Variable:
    """A vector or an index that can be set again. LLVM keeps it in a register."""

    def __init__(self, name: str, type_: str, first: Vector | Index) -> None:
        self._name, self._type, self._first = name, type_, first

    def set(self, value: Vector | Index) -> None:
        self._first.code.do(f"store {self._type} {value.name}, ptr {self._name}")

    @property
    def index(self) -> Index:
        return self._first.code.index(f"load {self._type}, ptr {self._name}")

    @property
    def vector(self) -> Vector:
        assert isinstance(self._first, Vector)
        return Vector(self._first.code, self._first.dtype, self.index.name)
