"""The made-up hardware: chips, the links between them, and what the runtime itself costs."""

import math
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, fields
from numbers import Real
from typing import Any, NamedTuple

from oarlock.devices.base.errors import BadTypeError, BadValueError, as_float, whole_number
from oarlock.devices.base.plan import Origin

_EXTREME = 1e100


def checked_number(name: str, value: Any, *, may_be_zero: bool) -> float:
    """A time, which may be 0, or a rate or a size, which may be infinite."""
    if isinstance(value, bool) or not isinstance(value, Real):
        raise BadTypeError(f"{name} must be a number, not {value!r}")
    number = as_float(value)
    if not (0 <= number < math.inf if may_be_zero else number > 0):
        wanted = "finite and at least 0" if may_be_zero else "above 0"
        raise BadValueError(f"{name} must be {wanted}, not {value!r}")
    return number


def _check_numbers(owner: Any, times: Sequence[str], rates: Sequence[str] = ()) -> None:
    for name in (*times, *rates):
        label = f"{type(owner).__name__}'s {name}"
        number = checked_number(label, getattr(owner, name), may_be_zero=name in times)
        if number > _EXTREME if name in times else number < 1 / _EXTREME:
            raise BadValueError(f"{label} is {number:g}, which would make the times overflow")
        object.__setattr__(owner, name, number)


class Work(NamedTuple):
    """What one run of a segment, or of a task, does."""

    ops: int = 0
    flops: float = 0  # of matrix products, in float32's worth
    half_flops: float = 0
    nbytes: float = 0  # read and written
    functions: float = 0
    seconds: float = 0  # that ops have declared
    peak: int = 0  # the most bytes that it holds at once, above those at its start
    peak_op: Origin = Origin("a task", "")
    kept: int = 0  # how many more bytes are held after it than before


@dataclass(frozen=True)
class Link:
    """A message takes `latency` seconds, and its bytes over `bandwidth`, in bytes a second."""

    latency: float
    bandwidth: float

    def __post_init__(self) -> None:
        _check_numbers(self, ["latency"], ["bandwidth"])


@dataclass(frozen=True, kw_only=True)
class Chip:
    """One device. An op takes `op_time`, plus what it does over each of the rates."""

    flops: float = 5e10  # of float32 matrix products; float64 gets half
    half_flops: float | None = None  # of 16-bit ones, if that is more
    bandwidth: float = 2e10  # bytes read and written
    functions: float = 5e8  # elements through tanh, exp and the like
    op_time: float = 1e-6
    memory: float = math.inf  # bytes
    gpu: bool = False  # then `op_time` is the host's, and the rest is its stream's

    def __post_init__(self) -> None:
        rates = ["flops", "bandwidth", "functions", "memory"]
        _check_numbers(self, ["op_time"], rates + ["half_flops"] * (self.half_flops is not None))
        if not isinstance(self.gpu, bool):
            raise BadTypeError(f"Chip's gpu must be True or False, not {self.gpu!r}")

    def seconds(self, work: Work) -> float:
        """Without the ops' fixed time."""
        return (
            work.flops / self.flops
            + work.half_flops / (self.half_flops or self.flops)
            + work.nbytes / self.bandwidth
            + work.functions / self.functions
            + work.seconds
        )


@dataclass(frozen=True)
class Topology:
    """`chip` is every device's, or a list with each one's. Devices fill the nodes in order.

    The driver is on the first node. `jitter` is the spread of the random factor on every time: the
    standard deviation of its logarithm.
    """

    chip: Chip | Sequence[Chip] = Chip()
    _: KW_ONLY
    per_node: int | None = None  # devices; by default all
    link: Link = Link(2e-5, 8e9)  # within a node
    network: Link = Link(5e-5, 1.25e9)  # between nodes, for each device
    host: Link = Link(2e-5, 8e9)  # between the driver and a device of its node
    segment_time: float = 4e-6  # the runtime's own, for a segment or a task
    message_time: float = 8e-6  # for the sender, and again for the receiver
    call_time: float = 4e-5  # for the driver
    jitter: float = 0.0

    def __post_init__(self) -> None:
        chips: Any = self.chip if isinstance(self.chip, list | tuple) else [self.chip]
        if not chips or not all(isinstance(chip, Chip) for chip in chips):
            raise BadTypeError(f"chip must be a Chip, or a list of them, not {self.chip!r}")
        if not isinstance(self.chip, Chip):
            object.__setattr__(self, "chip", tuple(chips))
        if [chip.gpu for chip in chips] != sorted(chip.gpu for chip in chips):
            raise BadValueError("a cluster's CPUs come before its GPUs, and so must their chips")
        if self.per_node is not None:
            whole_number("per_node", self.per_node, 1)
        for name in (field.name for field in fields(self) if field.type is Link):
            if not isinstance(getattr(self, name), Link):
                raise BadTypeError(f"{name} must be a Link, not {getattr(self, name)!r}")
        _check_numbers(self, ["segment_time", "message_time", "call_time", "jitter"])
        if self.jitter > 10:
            raise BadValueError(f"jitter must be at most 10, not {self.jitter}")

    @classmethod
    def preset(cls, name: str) -> "Topology":
        """Nodes of eight cards, "8xA100" or "8xH100", with an InfiniBand port for each."""
        if not isinstance(name, str) or name not in _PRESETS:
            raise BadValueError(f"no preset is named {name!r}; there are {', '.join(_PRESETS)}")
        return _PRESETS[name]

    def chips(self, count: int) -> Sequence[Chip]:
        if isinstance(self.chip, Chip):
            return [self.chip] * count
        if len(self.chip) != count:
            raise BadValueError(f"the topology has {len(self.chip)} chips for {count} devices")
        return self.chip

    def chip_of(self, rank: int) -> Chip:
        return self.chip if isinstance(self.chip, Chip) else self.chip[rank % len(self.chip)]

    def node_of(self, rank: int) -> int:
        return max(rank, 0) // self.per_node if self.per_node else 0

    def between(self, a: int, b: int) -> Link:
        if self.node_of(a) != self.node_of(b):
            return self.network
        return self.host if min(a, b) < 0 else self.link


def _eight_cards(
    flops: float, half_flops: float, bandwidth: float, nvlink: float, port: float, pcie: float
) -> Topology:
    reached = 0.75  # of a data sheet's peak, as large kernels and transfers do
    chip = Chip(
        flops=reached * flops,
        half_flops=reached * half_flops,
        bandwidth=reached * bandwidth,
        functions=math.inf,  # hidden behind the memory
        op_time=1e-5,
        memory=80e9,
        gpu=True,
    )
    link, network, host = (Link(1e-5, reached * rate) for rate in (nvlink, port, pcie))
    return Topology(chip, per_node=8, link=link, network=network, host=host)


_PRESETS = {
    "8xA100": _eight_cards(19.5e12, 312e12, 2039e9, nvlink=300e9, port=25e9, pcie=32e9),
    "8xH100": _eight_cards(67e12, 989e12, 3350e9, nvlink=450e9, port=50e9, pcie=64e9),
}
