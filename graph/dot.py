"""A graph in Graphviz's DOT language, with a colour for each device."""

from collections.abc import Sequence

from oarlock.handles.op_handle import OpHandle
from oarlock.handles.transfer import TransferOpHandle
from oarlock.handles.var_handle import DummyVarHandle, Source, VarHandle

_FILLS = ("#a9c9ee", "#f5c39b", "#abdcb9", "#d9b8e4", "#f2e394", "#a5dfe0", "#f3b5bd", "#cfcfcf")
_ESCAPES = str.maketrans({"\\": "\\\\", '"': '\\"', "\n": "\\n", "&": "&amp;"})


def _quoted(text: object) -> str:
    """Whatever a user called something stays text."""
    printable = "".join(c if c.isprintable() or c == "\n" else " " for c in str(text))
    return f'"{printable.translate(_ESCAPES)}"'


def _attributes(**values: object) -> str:
    return "[" + ", ".join(f"{key}={_quoted(value)}" for key, value in values.items()) + "]"


def _home(op: OpHandle) -> str:
    return str(op.place) if op.place else f"stage {op.stage or 0}"


def dot(ops: Sequence[OpHandle], outputs: Sequence[VarHandle]) -> str:
    """A transfer is a bold edge, an ordering a dashed one, and a backward op has round corners."""
    shown = [op for op in ops if not isinstance(op, TransferOpHandle)]
    nodes = {id(op): f"op{number}" for number, op in enumerate(shown)}
    lines = ['node [shape=box, fontname="sans-serif"]', 'edge [fontname="sans-serif", fontsize=9]']
    for number, home in enumerate(dict.fromkeys(map(_home, shown))):
        lines.append(f"subgraph cluster{number} {{ label={_quoted(home)}")
        for op in (op for op in shown if _home(op) == home):
            look = _attributes(
                label=op.label,
                tooltip=op.label_and_line,
                style="filled,rounded" if op.backward else "filled",
                fillcolor=_FILLS[number % len(_FILLS)],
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
