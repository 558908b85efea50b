"""Where the micro-batches meet, and what that costs."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from oarlock.devices.base.topology import Topology
from oarlock.devices.base.values import Array
from oarlock.graph.analysis.estimates import Estimator
from oarlock.graph.placement.segments import Segment
from oarlock.handles.comm.pieces import GatherPieces
from oarlock.handles.ir.layout import Partial, Split
from oarlock.handles.ir.line import Line


def joins(segments: Sequence[Segment]) -> list[str]:
    """One sentence for each line of the user's at which they do."""
    last = max((s.phase for s in segments if not s.once and not s.backward), default=0)
    found: dict[Line | None, str] = {}
    for op in (op for segment in segments for op in segment.ops):
        if isinstance(op, GatherPieces) and op.layout and not op.backward:
            what = "totals are combined" if isinstance(op.layout, Partial) else "rows are gathered"
            if op.line not in found or isinstance(op.layout, Split):
                waits = ", and the forward pass waits for that" * (op.phase < last)
                found[op.line] = f"the micro-batches' {what}{waits}, at {op.line}"
    return list(found.values())


def lost_overlap(
    segments: Sequence[Segment], microbatches: int, replicas: int, topology: Topology
) -> float:
    """The share of the devices' gain over one device that the joins take away, by an estimate."""
    if not any(segment.once for segment in segments) or (
        replicas == 1 and len({s.place for s in segments}) == 1
    ):
        return 0
    estimator = Estimator([op for segment in segments for op in segment.ops])
    # Seconds, by phase and device.
    devices = 1 + max(segment.place.rank for segment in segments)
    work: defaultdict[int, Array] = defaultdict(lambda: np.zeros(devices))
    for segment in segments:
        rank = segment.place.rank
        seconds = sum(estimator.seconds(op, topology.chip_of(rank)) for op in segment.ops)
        work[segment.phase][rank] += seconds * (1 if segment.once else microbatches)
    busy = np.sum([*work.values()], 0)
    total, best = busy.sum(), busy.max() / replicas
    actual = sum(times.max() / (replicas if phase % 2 else 1) for phase, times in work.items())
    return float((actual - best) / (total - best)) if total > 1.2 * best else 0
