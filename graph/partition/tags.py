"""Tags: how a value on a micro-batch relates to the same value on the whole batch."""

from dataclasses import dataclass, replace
from enum import Enum, auto

from oarlock.handles.ir.line import Line
from oarlock.handles.ir.op_handle import Crossing, OpHandle
from oarlock.handles.ir.sizes import Dim
from oarlock.handles.ops.elementwise import Ufunc
from oarlock.handles.ops.reductions import Reduce


class Kind(Enum):
    ZERO = auto()
    FIXED = auto()  # the same on every micro-batch as on the whole
    ROWS = auto()  # the whole's is the micro-batches', joined on the batch axis
    POSITIONS = auto()  # numbers the micro-batch's rows from 0
    SUM = auto()  # the whole's is the sum of the micro-batches'
    MAX = auto()
    MIN = auto()
    LOCAL = auto()  # meant to be each micro-batch's own
    LOST = auto()  # tracking lost the axis
    MIXED = auto()  # known to differ from the whole's


@dataclass(frozen=True)
class Tag:
    kind: Kind
    # The value is its kind's times the number of rows to this power: a mean is a SUM with -1.
    power: int = 0
    count: Dim | None = None  # the size that a mean divided by
    why: str = ""  # for LOST and MIXED
    line: Line | None = None
    is_ragged: bool = False  # POSITIONS of rows whose number the data decides

    @property
    def degree(self) -> int:
        """How the value grows with the batch. Only equal degrees add up to the whole's."""
        return self.power + (self.kind is Kind.SUM)


REDUCED = {Crossing.SUM: Kind.SUM, Crossing.MAX: Kind.MAX, Crossing.MIN: Kind.MIN}
INDEPENDENT = {Kind.ZERO, Kind.FIXED}

MIXES_ROWS = Tag(Kind.MIXED, why="mixes rows of the batch with other rows")
USES_ROW_COUNT = Tag(
    Kind.MIXED, why="uses the number of rows, which in a micro-batch is not the whole batch's"
)
USES_POSITIONS = Tag(
    Kind.MIXED, why="numbers the rows from 0 in each micro-batch (add ol.row_offset())"
)
POSITIONS = replace(USES_POSITIONS, kind=Kind.POSITIONS)
RAGGED_POSITIONS = Tag(
    Kind.POSITIONS,
    why="numbers selected, ragged or a branch's rows from 0 in each micro-batch",
    is_ragged=True,
)
PAIRS_UNLIKE_ROWS = Tag(
    Kind.MIXED,
    why="pairs selected, ragged or a branch's rows with the batch's or an uncut array's (pass "
    "values for each ragged row as a LoDTensor, and a branch's as its inputs)",
)
_COUNTS_OFTEN = Tag(
    Kind.MIXED,
    why="adds a mean or a batch-independent term to a sum over the batch, where it would count "
    'once for each micro-batch (use np.mean and reduction="mean" throughout)',
)


def combine(op: OpHandle, tags: list[Tag], crossing: Crossing | None, has_rows: bool) -> Tag:
    """The tag of a result whose inputs are rows, reductions of rows, or independent of them."""
    reduced = [tag for tag in tags if tag.kind in REDUCED.values()]
    if crossing is not None:
        kind = REDUCED[crossing]
    else:
        kind = Kind.ROWS if has_rows else reduced[0].kind if reduced else Kind.FIXED
    if not reduced and not any(tag.power for tag in tags) and not (crossing and op.adds):
        is_zero = op.adds and all(tags[i].kind is Kind.ZERO for i in op.adds)
        return Tag(Kind.ZERO if is_zero and kind is Kind.FIXED else kind)
    if kind in (Kind.MAX, Kind.MIN):
        goes_on = isinstance(op, Reduce) and REDUCED.get(op.combines_by) is kind
        if (goes_on or op.rearranges) and reduced == tags[:1] == [Tag(kind)]:
            return Tag(kind)
        if _is_bounded(op, tags, kind):
            return Tag(kind)
    elif (op.scales or op.adds) and all(tag.kind is Kind.SUM for tag in reduced):
        linear = _product(op, tags, kind) if op.scales else _sum(op, tags, kind, crossing)
        if linear is not None:
            return linear
    if not reduced:
        return USES_ROW_COUNT
    advice = (
        " (for a mean over selected, ragged or a branch's rows, return ol.Mean(total, count))"
        * (-1 in op.scales)
    )
    return Tag(Kind.MIXED, why=f"computes with a statistic of the batch, not linearly{advice}")


def _is_bounded(op: OpHandle, tags: list[Tag], kind: Kind) -> bool:
    """Whether it is a maximum or a minimum that one fixed number joins, as `initial` does."""
    if not isinstance(op, Ufunc) or op.label != ("maximum" if kind is Kind.MAX else "minimum"):
        return False
    bound = op.inputs[1].spec
    is_number = bound is not None and not bound.ndim
    return is_number and tags[0] == Tag(kind) and tags[1] in map(Tag, INDEPENDENT)


def _product(op: OpHandle, tags: list[Tag], kind: Kind) -> Tag | None:
    factors = list(zip(op.scales, tags, strict=True))
    if [exponent for exponent, tag in factors if tag.kind is Kind.SUM] not in ([], [1]):
        return None
    counts = [tag.count for _, tag in factors if tag.power]
    power = sum(exponent * tag.power for exponent, tag in factors)
    return Tag(kind, power, counts[0] if len(counts) == 1 else None)


def _sum(op: OpHandle, tags: list[Tag], kind: Kind, crossing: Crossing | None) -> Tag | None:
    if any(tag.power or tag.kind is Kind.SUM for i, tag in enumerate(tags) if i not in op.adds):
        return None
    # An op that sums over the rows does so with all its terms but the array that it adds them to.
    terms = [
        replace(tags[i], kind=kind) if crossing and i not in op.overwrites else tags[i]
        for i in op.adds
        if tags[i].kind is not Kind.ZERO
    ]
    degrees = {tag.degree for tag in terms}
    if len(degrees) > 1:
        return _COUNTS_OFTEN if kind is Kind.SUM else None
    counts = {tag.count for tag in terms if tag.power}
    power = degrees.pop() - (kind is Kind.SUM) if degrees else 0
    return Tag(kind, power, counts.pop() if len(counts) == 1 else None)
