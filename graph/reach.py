"""What follows from what, in a list of ops that is in order."""

from collections.abc import Callable, Iterable, Sequence

from oarlock.handles.ir.op_handle import OpHandle
from oarlock.handles.ir.var_handle import Source, VarHandle


def _any_op(_: OpHandle) -> bool:
    return True


def descendants(
    ops: Sequence[OpHandle],
    roots: Iterable[VarHandle],
    through: Callable[[OpHandle], bool] = _any_op,
) -> set[VarHandle]:
    """The roots, and the values that are computed from them."""
    found = set(roots)
    for op in ops:
        if not (found.isdisjoint(op.inputs) and found.isdisjoint(op.waits)) and through(op):
            found.update(op.outputs)
    return found


def ancestors(
    ops: Sequence[OpHandle],
    roots: Iterable[VarHandle],
    through: Callable[[OpHandle], bool] = _any_op,
) -> set[VarHandle]:
    """The roots, and the values that they are computed from."""
    found = set(roots)
    for op in reversed(ops):
        if not found.isdisjoint(op.outputs) and through(op):
            found.update(op.inputs, op.waits)
    return found


def sources(ops: Sequence[OpHandle], kind: Source) -> set[VarHandle]:
    """Those of this kind that the ops read."""
    return {var for op in ops for var in op.inputs if var.source is kind}
