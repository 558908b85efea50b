"""Writing a function line by line, and running each line on two small batches as it is written.

So NumPy says what is valid and what type each value has, and no rule of Oarlock's is restated here.
The first batch has more rows and a shorter length than the second: a size is the pair of what it is
in the two, and that tells the batch's axis from the others.
"""

import re
import textwrap
import warnings
from dataclasses import dataclass, field

import numpy as np

import oarlock as ol
from oarlock.program.batches import as_plain
from tests.random_programs import prelude

ROWS, LENGTH, ONE = (9, 4), (2, 3), (1, 1)
_ENTRIES = (17, 19), (7, 9)  # of the ragged levels; primes in the first, so that they show
_LARGEST = 30  # a greater value is squashed, so that rounding stays small
_MOST_ELEMENTS = 25_000


class Unfit(Exception):
    """The statement does not fit the values that there are. Another is tried."""


def has_rows(size):
    return size[0] > size[1]


def is_fixed(size):
    return size[0] == size[1]


@dataclass(eq=False)
class Value:
    name: str
    dims: tuple
    dtype: np.dtype
    depth: int  # of its lod
    entries: tuple | None  # the size of its lod's top level
    memory: object = field(default_factory=object)  # shared with all that may be views of it
    whole: object = field(default_factory=object)  # shared with its slices, which follow a write
    is_used: bool = False

    def __str__(self):
        return self.name

    @property
    def row_axis(self):
        return next((axis for axis, size in enumerate(self.dims) if has_rows(size)), None)

    @property
    def rows(self):
        return None if self.row_axis is None else self.dims[self.row_axis]

    @property
    def is_ragged(self):
        return bool(self.rows) and any(self.rows[0] % prime == 0 for prime in _ENTRIES[0])

    @property
    def free_axes(self):
        return [axis for axis in range(len(self.dims)) if axis != self.row_axis]

    @property
    def data(self):
        return f"{self}.data" if self.depth else self.name

    @property
    def type(self):
        return f"f{self.dtype.itemsize * 8}" if self.dtype.kind == "f" else f"np.{self.dtype}"


class Draft:
    """What the writers of a function, and of the branches and cells within it, share."""

    def __init__(self, random, floats, widths, stages, trains):
        self.random, self.floats, self.widths = random, floats, widths
        self.stages, self.trains = stages, trains
        self.definitions = []  # above the function
        self.parameters, self.arguments = {}, {}  # by name, the source that makes each
        self.shared = []  # the parameters and constants, which any writer may use
        self.carried = None  # the result of its code that carries values
        self.selected = set()  # the sizes that masks have decided
        self.may_join = self.has_joins = False
        self.is_marked = False
        self.needs_rules = False  # to bring its marked code the pieces of what that reads
        self.has_state = False
        self.precision = np.dtype(np.float64)  # the coarsest float so far
        self._count = 0
        self.probes = [
            vars(prelude) | {"p": {}, "data": prelude.Data(0, *sizes)}
            for sizes in zip(ROWS, LENGTH, _ENTRIES, strict=True)
        ]

    def name(self, letter):
        self._count += 1
        return f"{letter}{self._count}"

    def run(self, source):
        code = compile(source, "<probe>", "exec")
        try:
            with warnings.catch_warnings(action="error", category=RuntimeWarning):
                for probe in self.probes:
                    exec(code, probe)
        except Exception as error:
            raise Unfit from error

    def look(self, name):
        return [eval(name, probe) for probe in self.probes]

    def value(self, name):
        first, second = self.look(name)
        if not hasattr(first, "dtype") or first.size > _MOST_ELEMENTS or first.ndim > 4:
            raise Unfit
        dims = tuple(zip(first.shape, second.shape, strict=True))
        if sum(map(has_rows, dims)) > 1 or (first.dtype == np.float16 and self.trains):
            raise Unfit
        if first.dtype.kind == "f":
            self.precision = min(self.precision, first.dtype)
        depth = len(first.lod) if isinstance(first, ol.LoDTensor) else 0
        return Value(name, dims, first.dtype, depth, (len(first), len(second)) if depth else None)

    def argument(self, source):
        name = self.name("x")
        self.arguments[name] = source
        self.run(f"{name} = {source}")
        for probe in self.probes:
            (probe[name],) = as_plain([probe[name]])
        return name

    def parameter(self, shape, scale=1):
        """A new one, or to tie a weight an earlier one."""
        dims = tuple((size, size) for size in shape)
        known = [v for v in self.shared if v.dims == dims and v.name.startswith("p[")]
        if known and self.random.random() < 0.4:
            return self.random.choice(known)
        key, dtype = self.name("w"), self.random.choice(self.floats)
        self.parameters[key] = f"data.array({shape}, {dtype}, {scale:.2g})"
        self.run(f"p['{key}'] = {self.parameters[key]}")
        self.shared.append(self.value(f"p['{key}']"))
        return self.shared[-1]

    def constant(self, shape, dtype):
        name = self.name("C")
        self.define(f"{name} = Data({self.random.randrange(2)}).array({shape}, {dtype})")
        return name

    def define(self, source):
        self.run(source)
        self.definitions.append(source)


class Writer:
    """Of the function, or of one within it, which may read the `outer` one's fixed values."""

    def __init__(self, draft, outer=None, is_cell=False, is_marked=False):
        self.draft, self.random, self.outer = draft, draft.random, outer
        self.is_cell = is_cell or bool(outer and outer.is_cell)
        self.knows_rows = is_marked or not outer  # in a branch or a cell the data decides them
        self.nesting = outer.nesting + 1 if outer else 0
        self.values = [v for v in outer.values if not v.rows] if outer else []
        self.writable = set()  # memories
        self.expressions = []  # with what each is a view of
        self.stage = None
        self._lines = []  # with the stage of each

    def chance(self, probability):
        return self.random.random() < probability

    def one_of(self, *options):
        if not options:
            raise Unfit
        return self.random.choice(options)

    def pick(self, kinds="f", where=lambda v: True):
        """Mostly a recent value, or one that nothing reads yet; else a skip connection."""
        fitting = [v for v in self.values if v.dtype.kind in kinds and where(v)]
        if self.chance(0.07):
            fitting = [v for v in self.draft.shared if v.dtype.kind in kinds and where(v)]
        elif self.chance(0.6):
            fitting = [v for v in fitting if not v.is_used] or fitting[-2:]
        return self.one_of(*fitting)

    def write(self, source):
        self.draft.run(source)
        self.note(source)

    def note(self, source):
        self._lines.append((self.stage, source))
        words = set(re.findall(r"\w+", source))
        for value in self.values:
            value.is_used |= value.name in words

    def adopt(self, name, view_of=None, is_slice=False):
        value = self.draft.value(name)
        if view_of is None:
            self.writable.add(value.memory)
        else:
            value.memory, value.whole = view_of.memory, view_of.whole if is_slice else value.whole
        self.values.append(value)
        return value

    def let(self, expression, view_of=None, is_slice=False):
        name = self.draft.name("v")
        self.draft.run(f"{name} = {expression}")
        kind = self.draft.value(name).dtype.kind
        arrays = [x.data if isinstance(x, ol.LoDTensor) else x for x in self.draft.look(name)]
        if not all(np.isfinite(x).all() for x in arrays) or kind not in "biuf":
            raise Unfit
        if max(np.abs(x).max(initial=0) for x in arrays) > _LARGEST:
            return self.let(f"np.arctan({expression})" if kind == "f" else f"({expression}) % 7")
        self.note(f"{name} = {expression}")
        self.expressions.append((expression, view_of, is_slice))
        return self.adopt(name, view_of, is_slice)

    def overwrite(self, target, source):
        """A view that is no slice may not be used once its memory has been written."""
        self.write(source)
        next(v for v in self.values if v.whole is target.whole).is_used = False
        self.values = [
            v for v in self.values if v.memory is not target.memory or v.whole is target.whole
        ]

    def receive(self, source):
        """An argument of this inner function, for which `source` stands while it is written."""
        name = self.draft.name("a")
        self.draft.run(f"{name} = {source}.copy()")
        return self.adopt(name)

    def function(self, name, arguments, within=""):
        body, current = [], None
        for stage, source in self._lines:
            if stage not in (None, current):
                body.append(f"with ol.stage({stage}):")
            body.append(source if stage is None else indented(source))
            current = stage
        text = "\n".join(body)
        text = f"{within}\n{indented(text)}" if within else text
        return f"def {name}({', '.join(map(str, arguments))}):\n{indented(text)}"


def indented(source):
    return textwrap.indent(source, "    ")
