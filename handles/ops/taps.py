"""The taps of a window that slides along one axis. Pooling is element-wise ops on them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from oarlock.devices.base.values import Array, array_module
from oarlock.handles.ir.bind import bind
from oarlock.handles.ir.layout import Partitioning, Proposal, by_labels, labels_except
from oarlock.handles.ir.op_handle import Emitter, Primitive, listed, one_or_all
from oarlock.handles.ir.sizes import Dim, Shape
from oarlock.handles.ir.spec import Spec


class Window(NamedTuple):
    axis: int
    size: int
    stride: int
    dilation: int

    def count(self, places: Any) -> Any:
        """How often it fits."""
        return (places - (self.size - 1) * self.dilation - 1) // self.stride + 1

    def views(self, x: Array) -> list[Array]:
        length = (self.count(x.shape[self.axis]) - 1) * self.stride + 1
        starts = (tap * self.dilation for tap in range(self.size))
        before = (slice(None),) * self.axis
        return [x[(*before, slice(start, start + length, self.stride))] for start in starts]


def taps(x: Array, window: Window) -> Any:
    return one_or_all(window.views(x))


def add_taps(parts: Sequence[Array], window: Window, shape: tuple[int, ...]) -> Array:
    total = array_module(parts[0]).zeros(shape, parts[0].dtype)
    for view, part in zip(window.views(total), parts, strict=True):
        view += part
    return total


class Taps(Primitive):
    """A view for each place in the window, with what lies there wherever the window stands."""

    window: Window
    is_view = True

    def run(self, *values: Any) -> Any:
        return taps(values[0], self.window)

    def infer(self, *specs: Spec) -> list[Spec]:
        shape: list[Dim] = list(specs[0].shape)
        shape[self.window.axis] = self.window.count(shape[self.window.axis])
        return [specs[0].with_shape(shape)] * self.window.size

    def code(self, emit: Emitter, *args: str) -> str:
        return emit.call(taps, *args, window=self.window)

    def partition_rule(self, proposal: Proposal) -> Partitioning | None:
        labels = labels_except(self.inputs[0], [self.window.axis])
        return by_labels(proposal, [labels], [labels] * self.window.size)

    def grads(
        self, wanted: Sequence[bool], gs: Sequence[Array], outs: Sequence[Array], *args: Any
    ) -> list[Array | None]:
        return [bind(AddTaps(self.window, args[0].spec.shape), *gs)]


class AddTaps(Primitive):
    """The gradient of Taps."""

    window: Window
    shape: Shape
    allocates_output = True

    def infer(self, *specs: Spec) -> Spec:
        return Spec(self.shape, specs[0].dtype)

    def code(self, emit: Emitter, *args: str) -> str:
        return emit.call(add_taps, listed(args), window=self.window, shape=self.shape)
