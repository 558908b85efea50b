"""Keeping in order what has effects."""

import itertools
from collections import defaultdict
from collections.abc import Hashable

from oarlock.graph.graph import Graph
from oarlock.handles.comm.copy_cross_scope import Put
from oarlock.handles.comm.state import WriteState
from oarlock.handles.ir.op_handle import OpHandle


def order_effects(graph: Graph) -> None:
    """Ops that run for their effect alone keep their order, as do an instance's calls.

    A loop counts if its body has such an op.
    """
    ops = graph.live_ops(graph.outputs)
    read = {*graph.outputs, *(var for op in ops for var in op.inputs)}
    chains: defaultdict[Hashable, list[OpHandle]] = defaultdict(list)
    for op in ops:
        if op.state is not None:
            chains[op.state, op.once].append(op)
        has_effect = not op.pure and (
            read.isdisjoint(op.outputs) or any(not inner.outputs for inner in op.with_sub_graphs())
        )
        if has_effect and not isinstance(op, Put | WriteState):
            chains[None, op.once].append(op)
    for chain in chains.values():
        for earlier, later in itertools.pairwise(chain):
            graph.order(earlier, later)
