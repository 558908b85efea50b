"""Where a graph's work and weights lie, in the user's own lines."""

from collections import defaultdict
from collections.abc import Sequence

from oarlock.devices.base.topology import Topology
from oarlock.devices.simulator.report import in_units
from oarlock.graph.analysis.estimates import Estimator
from oarlock.graph.placement.segments import Segment
from oarlock.graph.reach import sources
from oarlock.handles.ir.line import Line
from oarlock.handles.ir.op_handle import OpHandle
from oarlock.handles.ir.var_handle import Source

_MOST_LINES = _MOST_STAGES = 8


def summary(segments: Sequence[Segment], microbatches: int, topology: Topology) -> list[str]:
    """The busiest stages and the dearest lines, each with its share of a call's estimated time."""
    ops = [op for segment in segments for op in segment.ops]
    estimator = Estimator(ops)
    seconds = {
        id(op): estimator.seconds(op, topology.chip_of(segment.place.rank))
        * (1 if segment.once else microbatches)
        for segment in segments
        for op in segment.ops
    }
    by_stage: defaultdict[int | None, list[OpHandle]] = defaultdict(list)
    by_line: defaultdict[Line | None, list[OpHandle]] = defaultdict(list)
    for op in ops:
        by_stage[op.stage].append(op)
        by_line[op.line].append(op)
    by_line.pop(None, None)
    total = sum(seconds.values()) or 1

    def share(some: Sequence[OpHandle]) -> float:
        return sum(seconds[id(op)] for op in some) / total

    lines = ["the work, by an estimate from the shapes:"]
    for own in sorted(by_stage.values(), key=share, reverse=True)[:_MOST_STAGES]:
        weights = in_units(sum(map(estimator.nbytes, sources(own, Source.PARAMETER))))
        lines.append(
            f"{share(own):5.0%} on stage {own[0].stage}, which reads {weights} of parameters"
        )
    for own in sorted(by_line.values(), key=share, reverse=True)[:_MOST_LINES]:
        dearest = max(own, key=lambda op: seconds[id(op)])
        lines.append(f"{share(own):5.0%} in {dearest.label} at {dearest.line}")
    return lines
