"""How an `@ol.op(rowwise=True)` is split: its `out` shows which arguments have rows."""

from oarlock.handles.ir.layout import REPLICATED, Layout, Partitioning, Proposal, Split
from oarlock.handles.ir.op_handle import OpHandle
from oarlock.handles.ir.sizes import Dim, Size, exact_quotient, hint, is_pinned, symbols
from oarlock.handles.ir.var_handle import Source, VarHandle


def by_first_sizes(op: OpHandle, proposal: Proposal) -> Partitioning | None:
    """An argument is split if a result has a multiple of its first size."""
    given = [*proposal.layouts]
    given[proposal.at] = proposal.split
    rows = {
        var.shape[0]: split
        for var, split in zip(op.inputs, given, strict=True)
        if isinstance(split, Split) and split == Split(0, split.part) and type(var.shape[0]) is Size
    }
    outputs: list[Layout] = []
    used: set[Dim] = set()  # parts
    for var in op.outputs:
        found = [
            (split, Split(axis, split.part * each))
            for axis, dim in enumerate(var.shape)
            for size, split in rows.items()
            if (each := exact_quotient(dim, size))
        ]
        if len(found) != 1:
            return None
        ((source, made),) = found
        lods = [own for x, own in zip(op.inputs, given, strict=True) if _is_lod(x) and own == made]
        if _is_lod(var) and not lods:
            return None
        used.add(source.part)
        outputs.append(lods[0] if _is_lod(var) else made)
    inputs: list[Layout] = [
        split
        if var.shape and (split := rows.get(var.shape[0])) and split.part in used
        else REPLICATED
        for var in op.inputs
    ]
    for number, var in enumerate(op.inputs):
        if _is_lod(var) and any(inputs[number - 1 : number + 1]):  # it goes with its data
            inputs[number - 1 : number + 1] = both = given[number - 1 : number + 1]
            if not all(both):
                return None
        elif not inputs[number] and _may_have_rows(var, [*rows]):
            return None
    return Partitioning(inputs, outputs)


def _is_lod(var: VarHandle) -> bool:
    return var.spec is not None and var.spec.depth is not None


def _may_have_rows(var: VarHandle, sizes: list[Dim]) -> bool:
    """Whether `out` may have used its sizes, and only seems to have used one of these."""
    if not set(symbols(var.shape)).isdisjoint(symbols(tuple(sizes))) and var.shape[0] not in sizes:
        return True
    if not var.shape or var.shape[0] in sizes or var.source is Source.PARAMETER:
        return False
    first = var.shape[0]
    return any(
        hint(first) == hint(size) and (hint(size) is None or any(map(is_pinned, symbols(size))))
        for size in sizes
    )
