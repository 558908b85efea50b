"""From the batch analysis to a verdict: how each output is put together, or why it cannot be."""

from typing import Literal, NamedTuple

from oarlock.devices.base.errors import TraceError
from oarlock.graph.partition.batch_axis import BatchAnalysis
from oarlock.graph.partition.tags import USES_ROW_COUNT, Kind, Tag
from oarlock.handles.ir.sizes import Dim, batch_symbol, hint
from oarlock.handles.ir.var_handle import VarHandle

How = Literal["once", "rows", "sum", "mean", "max", "min", "stack", "maybe rows"]

_WAYS_OUT = (
    "so micro-batches would not give the whole batch's answer. If each micro-batch is meant to do "
    "this by itself, put it in `with ol.per_microbatch():`. Otherwise pass what is no batch as "
    "ol.whole(x), finish the result outside the function, or use microbatches=1 and replicas=1"
)


class Join(NamedTuple):
    how: How
    axis: int = 0  # of the rows
    weight: Dim | None = None  # what a mean weighs, if not its rows


def _refusal(var: VarHandle, tag: Tag, why: str, way_out: str = _WAYS_OUT) -> TraceError:
    line = tag.line or (var.producer.line if var.producer else None)
    return TraceError(f"this line {why}, {way_out}", line and str(line))


def join_of(analysis: BatchAnalysis, var: VarHandle) -> Join:
    tag = analysis.tags[var]
    axes = analysis.twin.growing_axes(var)
    is_free = analysis.may_mix or (var.producer is not None and var.producer.per_microbatch)
    if tag.kind is Kind.MIXED or (tag.kind is Kind.POSITIONS and not is_free):
        raise _refusal(var, tag, tag.why)
    if len(axes) == 1 and var.spec is not None and not tag.power:
        rows = batch_symbol(var.spec.shape[axes[0]])
        if tag.kind is Kind.ROWS and rows is not None and rows.runs != 1 and not is_free:
            raise _refusal(var, tag, "lays the batch's rows out in several runs along one axis")
        return Join("rows", axes[0])
    if tag.kind in (Kind.MAX, Kind.MIN):
        return Join("max" if tag.kind is Kind.MAX else "min")
    if tag.kind in (Kind.ZERO, Kind.FIXED, Kind.SUM) and not axes:
        if tag.degree == 1:
            return Join("sum")
        if tag.degree == 0:
            return Join("mean", weight=tag.count) if tag.kind is Kind.SUM else Join("once")
    if (tag.power or tag.kind is Kind.SUM) and not is_free:
        raise _refusal(var, tag, USES_ROW_COUNT.why)
    unknown = [i for i, dim in enumerate(var.spec.shape if var.spec else ()) if hint(dim) is None]
    if tag.kind is Kind.LOST and len(unknown) == 1:  # an op's None may stand for its rows
        return Join("maybe rows", unknown[0])
    return Join("stack")


_DESCRIPTIONS: dict[How, str] = {
    "sum": "sums over the batch",
    "mean": "is a mean over the batch",
    "once": "does not depend on the batch",
    "max": "is a maximum over the batch",
    "min": "is a minimum over the batch",
}


def check_loss(analysis: BatchAnalysis, loss: VarHandle, reduction: str) -> None:
    how = join_of(analysis, loss).how
    if how in (reduction, "stack") or analysis.tags[loss].kind is Kind.ZERO:
        return
    if (how, reduction) == ("once", "mean"):
        return
    other = "sum" if reduction == "mean" else "mean"
    way_out = (
        f'Pass reduction="{other}", or reduce with np.{reduction}'
        if how in (other, "once")
        else "Use microbatches=1 and replicas=1, or `with ol.per_microbatch():` if that is meant"
    )
    why = f'gives a loss that {_DESCRIPTIONS[how]}, but reduction="{reduction}"'
    raise _refusal(loss, Tag(Kind.FIXED), why, f"so it would change with the cut. {way_out}")


def check_mean(analysis: BatchAnalysis, total: VarHandle, count: VarHandle) -> None:
    hows = [join_of(analysis, var).how for var in (total, count)]
    for var, name, how in zip((total, count), ("total", "count"), hows, strict=True):
        if how not in ("sum", "stack") and analysis.tags[var].kind is not Kind.ZERO:
            why = f"gives ol.Mean a {name} that {_DESCRIPTIONS[how]}"
            raise _refusal(var, Tag(Kind.FIXED), why, "but both of its parts must be sums over it")


def gaps(analysis: BatchAnalysis, outputs: list[VarHandle]) -> list[str]:
    """Where tracking lost the batch axis, so that the results went unchecked."""
    tags = [*analysis.assumed, *(analysis.tags[var] for var in outputs)]
    return list(dict.fromkeys(f"{t.why}, at {t.line}" for t in tags if t.kind is Kind.LOST))
