"""The nodes of a graph. One op is one class: its type rule, kernel and gradient side by side."""

import copy
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum
from typing import Any, Protocol, Self

import numpy as np

from oarlock.devices.base.errors import BadValueError, TraceError
from oarlock.devices.base.place import Place
from oarlock.devices.base.values import Array, copied, read_only
from oarlock.handles.ir.line import Line
from oarlock.handles.ir.sizes import Size, Symbol, symbols
from oarlock.handles.ir.spec import Spec
from oarlock.handles.ir.var_handle import VarHandle


@dataclass(frozen=True, eq=False)
class SubScope:
    """A branch, or a loop's body. It reads its parents' values, and only its results leave it."""

    what: str
    parent: "SubScope | None"
    rows: Size | None  # a branch's; with none, its ops are skipped and their results are None

    def is_within(self, other: "SubScope | None") -> bool:
        return other in (None, self) or (self.parent is not None and self.parent.is_within(other))


@dataclass(frozen=True)
class Body:
    """A sub-graph that an op's kernel calls as a function."""

    name: str
    arguments: Sequence[VarHandle]
    ops: Sequence["OpHandle"]
    results: Sequence[VarHandle]


class Emitter(Protocol):
    """What an op may ask of the code generator."""

    out: str | None  # source for an array that the result may be written into

    def literal(self, value: Any) -> str:
        """Source for a constant. Anything but numbers, sizes and dtypes goes through a table."""

    def call(self, function: str | Callable[..., Any], *args: str, **constants: Any) -> str:
        """Source for a call, of a name such as `xp.tanh` or of a picklable kernel."""

    def ufunc(self, ufunc: np.ufunc, *args: str) -> str:
        """Source for a call of a ufunc, which writes into `out` if there is one."""

    def on_device(self, source: str) -> str:
        """Source for a value that the user's code may have left in host memory."""

    def function(self, body: Body) -> str:
        """The name of a function `(micro, main, *arguments)` that returns the body's results."""


def listed(sources: Sequence[str]) -> str:
    return f"[{', '.join(sources)}]"


def one_or_all(results: Sequence[Any]) -> Any:
    """As an op gives its results: a lone one by itself."""
    return results[0] if len(results) == 1 else tuple(results)


class Crossing(Enum):
    """What an op does along the batch axis, if it does not treat each row by itself."""

    SUM = "sum"
    MAX = "max"
    MIN = "min"
    LOOKUP = "lookup"  # indexes the rows by an array: harmless if that numbers them in order
    MIX = "mix"
    UNKNOWN = "unknown"


class OpHandle:
    """A node of a graph. A subclass defines `run`, and may define `infer` and `grad`."""

    # Set by the graph, so that a subclass's __init__ need not call ours.
    inputs: Sequence[VarHandle] = ()
    outputs: Sequence[VarHandle] = ()
    waits: Sequence[VarHandle] = ()  # edges that the kernel is not given: dummies and sizes
    signals: Sequence[VarHandle] = ()  # dummy outputs
    stage: int | None = None
    place: Place | None = None
    line: Line | None = None
    backward = False
    sub_scope: SubScope | None = None
    per_microbatch = False
    errstate: Mapping[str, str] | None = None  # what an `np.errstate` around it had changed

    # For the passes.
    sub_graph: Body | None = None
    costly = True  # it may take long, so a value bound for another device should not wait for it
    when_skipped = "None"  # source for each result in a branch with no rows
    pure = False  # it may be dropped if nothing reads its results
    repeatable = False  # though not pure, it may be run again for the same results
    differentiable = True  # if not, no gradient flows through it
    state: Hashable = None  # ops that name one state see the micro-batches in order, on one device
    allocates_output = False  # its result is new memory, and it keeps no view of its inputs
    overwrites: Sequence[int] = ()  # inputs into which it can write its result
    writes_anywhere = False  # it can write its result into any array of the right type

    # For the simulator's clock and its count of memory.
    is_view = False  # its results are its first input's memory
    reads_all = True  # of its inputs, and not only as much as its result
    is_transcendental = False
    writes_after: Sequence[int] = ()  # the numbers of the ops whose variables it writes anew
    graph_number = -1

    # For tracking the batch axis.
    adds: Sequence[int] = ()  # it is linear in these inputs together
    scales: Sequence[int] = ()  # it is a product of these powers of its inputs
    rearranges = False  # it only moves the values of its first input
    numbers_rows = False  # its result counts rows from 0

    def run(self, *values: Any) -> Any:
        """The kernel: read-only values in, and one result, a tuple of several, or None out."""
        raise NotImplementedError(f"{type(self).__name__} does not define run()")

    def infer(self, *specs: Any) -> Spec | Sequence[Spec | None] | None:
        """The type of each result. None, the default, says nothing about them."""
        return None

    def grad(self, index: int, g: Array, out: Array, *args: Any) -> Array | None:
        """Input `index`'s gradient from the result's, `g`, in NumPy. It may be left broadcast."""
        raise TraceError(
            f"{self.label} has no gradient. Wrap its result in ol.stop_gradient, or give one with "
            "@ol.op(out=..., grad=...)"
        )

    def grads(
        self, wanted: Sequence[bool], gs: Sequence[Array], outs: Sequence[Array], *args: Any
    ) -> Sequence[Array | None]:
        """All wanted gradients at once, for an op with several results."""
        return [self.grad(i, gs[0], outs[0], *args) if w else None for i, w in enumerate(wanted)]

    def product_flops(self, result: tuple[int, ...], *shapes: tuple[int, ...]) -> int:
        """Of its matrix products."""
        return 0

    def simulated_seconds(self, *specs: Spec | None) -> float | None:
        """How long it takes, if that is known better than its values' sizes can tell."""
        return None

    def crossing(self, *specs: Spec) -> Crossing | None:
        """Asked when an input has a batch axis."""
        return None

    def code(self, emit: Emitter, *args: str) -> str:
        """The Python expression that computes the results."""
        return emit.call(_GuardedRun(self.detached(), len(self.outputs)), *args)

    @property
    def label(self) -> str:
        return type(self).__name__.removesuffix("OpHandle")

    @property
    def label_and_line(self) -> str:
        return (
            f"{self.label}{' (backward)' * self.backward} at {self.line}"
            if self.line
            else self.label
        )

    @property
    def branch_rows(self) -> Size | None:
        """The rows of its branch, if it is in one."""
        return self.sub_scope.rows if self.sub_scope else None

    def with_sub_graphs(self) -> Iterator["OpHandle"]:
        """Itself, and the ops of its body at any depth."""
        yield self
        for op in self.sub_graph.ops if self.sub_graph else ():
            yield from op.with_sub_graphs()

    def symbols(self) -> Sequence[Symbol]:
        """The symbolic sizes that its code mentions."""
        return symbols((*vars(self).values(), self.branch_rows))

    def detached(self) -> Self:
        """A copy that is in no graph."""
        op = copy.copy(self)
        op.inputs = op.outputs = op.waits = op.signals = ()
        return op

    def __repr__(self) -> str:
        results = ", ".join(map(repr, [*self.outputs, *self.signals]))
        text = f"{self.label}({', '.join(map(repr, self.inputs))})"
        text += f" after {', '.join(map(repr, self.waits))}" if self.waits else ""
        return f"{results} = {text}" if results else text


class _GuardedRun:
    """Keeps a user's kernel from changing its inputs, or its results once it has returned."""

    def __init__(self, op: OpHandle, count: int) -> None:
        self.__name__ = op.label
        self._op = op
        self._count = count

    def __call__(self, *values: Any) -> Any:
        result = copied(self._op.run(*map(read_only, values)))
        count = self._count
        if count > 1 and not (isinstance(result, tuple | list) and len(result) == count):
            raise BadValueError(f"{self.__name__} must return {count} values, not {result!r}")
        return result


class Primitive(OpHandle):
    """A built-in op. Its kernel is the expression that `code` gives, most often one NumPy call."""

    pure = True
    costly = False

    @property
    def cse_key(self) -> Hashable:
        """Equal for ops that make the same one result from the same inputs. None says nothing."""
        return None

    def detached(self) -> Self:
        op = object.__new__(type(self))  # a tenth of the time that `copy` takes
        vars(op).update(vars(self), inputs=(), outputs=(), waits=(), signals=())
        return op


class AlongAxes(Primitive):
    """Each of its results draws on all of certain axes, which therefore must not be the batch's."""

    def along(self, *specs: Spec) -> Sequence[Sequence[int]]:
        """Those axes, for the first inputs."""
        raise NotImplementedError

    def crossing(self, *specs: Spec) -> Crossing | None:
        pairs = zip(specs, self.along(*specs), strict=False)
        return Crossing.MIX if any(set(x.batch_axes) & set(axes) for x, axes in pairs) else None


class AlongAxis(AlongAxes):
    """The NumPy function `name`, along one axis of its first input."""

    name: str
    axis: int

    @property
    def label(self) -> str:
        return self.name

    def along(self, *specs: Spec) -> Sequence[Sequence[int]]:
        return [(self.axis,)]
