"""Choosing what the backward pass keeps, by a minimum cut, as PyTorch's AOTAutograd does.

What a kernel computes on its way is cheaper to compute again, in the kernel that needs it, than to
write and to read back. So the cut falls where the fewest bytes pass from one pass to the other.
"""

import math
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Sequence

from oarlock.graph.graph import Graph
from oarlock.graph.kernels.backends import kernels_are_wanted
from oarlock.graph.kernels.calls import call_of
from oarlock.graph.kernels.cpu.launch import CpuKernel
from oarlock.graph.kernels.dtypes import is_narrow
from oarlock.graph.kernels.groups import elements_of, find_groups
from oarlock.handles.ir.op_handle import OpHandle
from oarlock.handles.ir.var_handle import Source, VarHandle
from oarlock.handles.ops.elementwise import Cast
from oarlock.handles.ops.reductions import Reduce

# A value is two nodes: where it is read (False), and where it is made (True).
_Node = tuple[VarHandle, bool]


def cheap_to_repeat(graph: Graph) -> set[VarHandle]:
    """The forward values that the backward pass should compute again. Each op has its stage."""
    if not any(op.backward for op in graph.ops):
        return set()
    stages: defaultdict[int | None, list[OpHandle]] = defaultdict(list)
    for op in (ops := graph.live_ops(graph.outputs)):
        stages[op.stage].append(op)
    live = set(map(id, ops))
    return {var for own in stages.values() for var in cheap_in_a_stage(own, live)}


def cheap_in_a_stage(ops: Sequence[OpHandle], live: set[int]) -> set[VarHandle]:
    """By a CPU's rule for what fuses. On a GPU it holds too, and smaller arrays do not matter."""
    ops = [op for op in ops if not op.once] if kernels_are_wanted() else []
    groups = find_groups([op for op in ops if not op.backward], CpuKernel)
    group_of = {id(op): group for group in groups for op, _ in group.calls.values()}
    if not groups:
        return set()
    backward = [op for op in ops if op.backward]
    needed = dict.fromkeys(v for op in backward for v in op.inputs if not _is_backward(v))
    stored: set[VarHandle] = set()  # an op that no kernel computes reads them from memory
    for op in reversed(backward):
        if op.is_view and stored.isdisjoint(op.outputs) and call_of(op, CpuKernel):
            continue
        if op.is_view or not call_of(op, CpuKernel):
            stored.update(op.inputs)

    def sources(var: VarHandle) -> Sequence[VarHandle] | None:
        op = var.producer
        is_fused = op and id(op) in group_of and not (op.sub_scope or op.waits)
        is_cheap = (
            is_fused and not isinstance(op, Reduce) and (var not in stored or _is_widened(var))
        )
        return op.inputs if op and is_cheap else None

    def cost(var: VarHandle) -> float:
        if var.source in (Source.PARAMETER, Source.CONSTANT) or var.spec is None:
            return 0
        if _is_widened(var) and sources(var):
            return math.inf
        home = group_of.get(id(var.producer))
        readers = (op for op in var.readers if id(op) in live and not op.backward)
        is_written = not home or any(group_of.get(id(op)) is not home for op in readers)
        return elements_of(var) * var.spec.dtype.itemsize * (1 if is_written else 2)

    return minimum_cut(needed, sources, cost)


def _is_widened(var: VarHandle) -> bool:
    """Narrow floats are chosen to save memory, so they are kept narrow even if that takes time."""
    op = var.producer
    if not (isinstance(op, Cast) and var.spec and (given := op.inputs[0].spec)):
        return False
    return is_narrow(given.dtype) and var.spec.dtype.itemsize > given.dtype.itemsize


def _is_backward(var: VarHandle) -> bool:
    return var.producer is not None and var.producer.backward


def minimum_cut(
    needed: Iterable[VarHandle],
    sources: Callable[[VarHandle], Sequence[VarHandle] | None],
    cost: Callable[[VarHandle], float],
) -> set[VarHandle]:
    """What to compute again from its `sources`, so that keeping the rest costs the least.

    Flow runs from the needed values to those with None for sources. Of equal cuts this finds the
    one nearest to the first, which computes the least.
    """
    room: defaultdict[_Node, dict[_Node, float]] = defaultdict(dict)
    roots: set[_Node] = set()
    starts = [(var, False) for var in needed]
    pending, known = [var for var, _ in starts], set()
    while pending:
        if (var := pending.pop()) not in known:
            known.add(var)
            room[var, False][var, True] = cost(var)
            if (inputs := sources(var)) is None:
                roots.add((var, True))
            room[var, True] |= {(source, False): math.inf for source in inputs or ()}
            pending += inputs or ()

    reached: set[_Node] = set()  # no way to a root is left from these, nor will there be one
    for start in starts:
        while start not in reached:
            came_from, end = _search(room, start, roots, reached)
            if end is None:
                reached.update(came_from)
                break
            path = []
            while end != start:
                path.append((came_from[end], end))
                end = came_from[end]
            flow = min(room[a][b] for a, b in path)
            for a, b in path:
                room[a][b] -= flow
                room[b][a] = room[b].get(a, 0) + flow
    return {var for var, is_made in reached if is_made}


def _search(
    room: dict[_Node, dict[_Node, float]], start: _Node, goals: set[_Node], barred: set[_Node]
) -> tuple[dict[_Node, _Node], _Node | None]:
    """Breadth first, so that the paths are short and few."""
    came_from, queue = {start: start}, deque([start])
    while queue:
        if (node := queue.popleft()) in goals:
            return came_from, node
        for other, left in room[node].items():
            if left > 0 and other not in came_from and other not in barred:
                came_from[other] = node
                queue.append(other)
    return came_from, None
