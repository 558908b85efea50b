"""A graph in Graphviz's DOT language, with a colour for each device."""

import colorsys
from collections import defaultdict
from collections.abc import Sequence

from oarlock.graph.stages import assign_stages
from oarlock.handles.comm.transfer import TransferOpHandle
from oarlock.handles.ir.op_handle import OpHandle
from oarlock.handles.ir.var_handle import DummyVarHandle, Source, VarHandle

_FIRST_HUE, _HUE_STEP = 0.59, 0.382  # the golden angle, so that neighbours differ the most
_ESCAPES = str.maketrans({"\\": "\\\\", '"': '\\"', "\n": "\\n", "&": "&amp;"})


def _quoted(text: object) -> str:
    """Whatever a user called something stays text."""
    printable = "".join(c if c.isprintable() or c == "\n" else " " for c in str(text))
    return f'"{printable.translate(_ESCAPES)}"'


def _attributes(**values: object) -> str:
    return "[" + ", ".join(f"{key}={_quoted(value)}" for key, value in values.items()) + "]"


def _fill(number: int) -> str:
    shares = colorsys.hsv_to_rgb((_FIRST_HUE + number * _HUE_STEP) % 1, 0.3, 0.95)
    return "#" + "".join(f"{round(share * 255):02x}" for share in shares)


def _by_home(ops: Sequence[OpHandle]) -> dict[tuple[int, str], list[OpHandle]]:
    """By the number and the name of their device, or of their stage if they have none yet."""
    homes = defaultdict(list)
    for op, stage in zip(ops, assign_stages(ops), strict=True):
        homes[(op.place.rank, op.place.name) if op.place else (stage, f"stage {stage}")].append(op)
    return dict(sorted(homes.items()))


def dot(ops: Sequence[OpHandle], outputs: Sequence[VarHandle]) -> str:
    """A transfer is a bold edge, an ordering a dashed one, and a backward op has round corners."""
    shown = [op for op in ops if not isinstance(op, TransferOpHandle)]
    nodes = {id(op): f"op{number}" for number, op in enumerate(shown)}
    lines = [f'{kind} [fontname="sans-serif"]' for kind in ("graph", "node", "edge")]
    lines += ["node [shape=box]", "edge [fontsize=9]"]
    for (number, home), members in _by_home(shown).items():
        lines.append(f"subgraph cluster{number} {{ label={_quoted(home)}")
        for op in members:
            look = _attributes(
                label=op.label,
                tooltip=op.label_and_line,
                style="filled,rounded" if op.backward else "filled",
                fillcolor=_fill(number),
            )
            lines.append(f"  {nodes[id(op)]} {look}")
        lines.append("}")
    edges = [(var, nodes[id(op)]) for op in shown for var in (*op.inputs, *op.waits)]
    edges += [(var, "result") for var in outputs]
    lines += ["result [shape=plaintext]"] if outputs else []
    for var, reader in edges:
        style = "dashed" if isinstance(var, DummyVarHandle) else "solid"
        if isinstance(var.producer, TransferOpHandle):
            var, style = var.producer.inputs[0], f"{style},bold"
        if var.source is Source.CONSTANT:
            continue
        if var.producer is None and id(var) not in nodes:
            nodes[id(var)] = f"input{len(nodes)}"
            lines.append(f"{nodes[id(var)]} {_attributes(label=var.name, shape='plaintext')}")
        look = _attributes(label=var.spec or "", style=style)
        lines.append(f"{nodes[id(var.producer or var)]} -> {reader} {look}")
    return "digraph {\n" + "".join(f"  {line}\n" for line in lines) + "}\n"
