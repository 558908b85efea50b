"""Names for generated code. Whatever a user called something, it becomes a plain identifier."""

import keyword
import re
from collections import Counter
from collections.abc import Iterable, Mapping

from oarlock.graph.graph import Graph
from oarlock.handles.comm.transfer import TransferOpHandle
from oarlock.handles.ir.sizes import symbols
from oarlock.handles.ir.var_handle import VarHandle
from oarlock.handles.ops.creation import Measure

_NO_NAME = re.compile(r"[^A-Za-z0-9]+")
_BUILT_IN = (
    "abs",
    "bool",
    "buffer",
    "locals",
    "look",
    "main",
    "micro",
    "say",
    "to_device",
    "xp",
    "__debug__",
    *keyword.kwlist,
)


class Namer:
    def __init__(self, reserved: Iterable[str] = ()) -> None:
        self._taken = set(reserved)
        self._tries: Counter[str] = Counter()

    def unique(self, wanted: str) -> str:
        name = wanted
        while name in self._taken:
            self._tries[wanted] += 1
            name = f"{wanted}_{self._tries[wanted]}"
        self._taken.add(name)
        return name

    def of_path(self, path: str) -> str:
        """A name for a leaf of the user's tree. Names with an @ are the runtime's own."""
        return self.unique(path.replace("@", "_"))


class Identifiers(Namer):
    """A value has one identifier on all devices, which is also its name in their micro scopes."""

    def __init__(self, graph: Graph, reserved: Iterable[str]) -> None:
        ops = [inner for op in graph.ops for inner in op.with_sub_graphs()]
        results = (var for op in ops for var in op.outputs)
        shapes = {id(v.spec): v.spec.shape for v in (*graph.vars, *results) if v.spec}
        sizes = [*symbols((*shapes.values(),)), *(symbol for op in ops for symbol in op.symbols())]
        super().__init__([*_BUILT_IN, *reserved, *(symbol.name for symbol in sizes)])
        self._names: dict[VarHandle, str] = {}
        self._entries: dict[int, tuple[str, object]] = {}  # holding the object keeps its id its own
        for var in graph.vars:
            self._name(var)

    def _name(self, var: VarHandle) -> str:
        if isinstance(var.producer, TransferOpHandle) and var.producer.inputs[0] in self._names:
            name = self._names[var.producer.inputs[0]]
        elif isinstance(var.producer, Measure):
            name = var.producer.symbol
        else:
            name = self._fresh(var.name + (f"_{var.version}" if var.version else ""))
        self._names[var] = name
        return name

    def share(self, originals: Mapping[VarHandle, VarHandle]) -> None:
        """Each copy has its original's."""
        self._names |= {copy: self[var] for copy, var in originals.items()}

    def _fresh(self, text: str) -> str:
        name = _NO_NAME.sub("_", text).strip("_")
        return self.unique(name if name[:1].isalpha() else f"v{name}")

    def of_entry(self, value: object, text: str) -> str:
        """The identifier of a kernel or a constant in the table."""
        if id(value) not in self._entries:
            self._entries[id(value)] = self._fresh(text), value
        return self._entries[id(value)][0]

    def __getitem__(self, var: VarHandle) -> str:
        return self._names.get(var) or self._name(var)  # a body's are not among the graph's

    def outgoing(self, var: VarHandle) -> str:
        """Where a transfer's result waits in the sender's scope."""
        return f"{self[var]}@{var.place}"
