"""The named schedules. Each is a pattern: the kinds of pass that one device takes in turn."""

from collections import Counter, deque
from collections.abc import Callable
from typing import NamedTuple

from oarlock.graph.schedules.actions import Action

# A kind and one of the device's chunks. Each takes the micro-batches in order, and a W is that of
# the oldest B which still lacks one.
Pass = tuple[str, int]
F, B, W, BW = ("F", 0), ("B", 0), ("W", 0), ("BW", 0)
F1, B1 = ("F", 1), ("B", 1)  # of the second leg of a V


def alternating(warm_up: int, backward: list[Pass], microbatches: int) -> list[Pass]:
    return [F] * warm_up + [*backward, F] * microbatches


def _gpipe(device: int, devices: int, microbatches: int, chunks: int) -> list[Pass]:
    return alternating(microbatches, [BW], microbatches)


def _one_forward_one_backward(
    device: int, devices: int, microbatches: int, chunks: int
) -> list[Pass]:
    return alternating(devices - device, [BW], microbatches)


def _zb_h1(device: int, devices: int, microbatches: int, chunks: int) -> list[Pass]:
    """Later devices put their Ws off, until each holds as much as the first does under 1F1B."""
    return alternating(devices - device, [B], device) + [B, W, F] * microbatches


def _zb_h2(device: int, devices: int, microbatches: int, chunks: int) -> list[Pass]:
    """With twice that memory, forward passes fill the wait for the first gradient."""
    return alternating(2 * (devices - device) - 1, [B], 2 * device) + [B, W, F] * microbatches


def looping(
    warm_up: int, backward: str, devices: int, microbatches: int, chunks: int
) -> list[Pass]:
    """Each chunk takes as many micro-batches as there are devices, and then the next chunk does."""
    groups = -(-microbatches // devices)
    turns = [chunk for chunk in range(chunks) for _ in range(devices)] * groups
    passes = [("F", chunk) for chunk in turns[:warm_up]]
    for number, chunk in enumerate(turns):
        passes += [(backward, chunks - 1 - chunk), ("F", turns[(warm_up + number) % len(turns)])]
    return passes


def _interleaved(device: int, devices: int, microbatches: int, chunks: int) -> list[Pass]:
    if chunks == 1:
        return _one_forward_one_backward(device, devices, microbatches, chunks)
    warm_up = (chunks - 1) * devices + 2 * (devices - device) - 1
    return looping(warm_up, "BW", devices, microbatches, chunks)


def _zb_v(device: int, devices: int, microbatches: int, chunks: int) -> list[Pass]:
    below = devices - device
    return (
        [F] * (2 * below - 1)
        + [F1, F] * device
        + [F1, B1, W] * below
        + [F, B, W, F1, B1, W] * max(microbatches - devices, devices - 1)
        + [B, B1] * device
        + [B, W] * below
    )


def _dualpipe_v(device: int, devices: int, microbatches: int, chunks: int) -> list[Pass]:
    """The order alone: the forward and backward passes that it pairs up take turns here."""
    below, last = devices - device - 1, [B1, B] * (device + 1)
    return (
        [F] * 2 * below
        + [F, F1] * (device + 1)
        + [B1, W, F1] * below
        + [F, B1, W, F1, B, W] * (max(microbatches - 2 * devices, 0) + device + 1)
        + [B1, W, F1, B, W] * below
        + [step for backward in last[: device + 1] for step in (backward, W)]
        + last[device + 1 :]
        + [W, B] * below
    )


def looped(device: int, devices: int, chunk: int) -> int:
    """The stage that is this chunk of this device."""
    return chunk * devices + device


def folded(device: int, devices: int, chunk: int) -> int:
    return 2 * devices - 1 - device if chunk else device


class Family(NamedTuple):
    pattern: Callable[[int, int, int, int], list[Pass]]
    splits: bool = False  # the backward pass into B and W
    chunks: int | None = 1  # for which it is written; None for any number
    stage_of: Callable[[int, int, int], int] = looped

    def row(self, device: int, devices: int, microbatches: int, chunks: int) -> list[Action]:
        """With more chunks than it is written for, neighbouring stages act as one."""
        own = self.chunks or chunks
        stages = [self.stage_of(device, devices, chunk) for chunk in range(own)]
        row = numbered(self.pattern(device, devices, microbatches, own), stages, microbatches)
        return widened(row, chunks // own)


FAMILIES = {
    "gpipe": Family(_gpipe),
    "1f1b": Family(_one_forward_one_backward),
    "interleaved": Family(_interleaved, chunks=None),
    "zb-h1": Family(_zb_h1, splits=True),
    "zb-h2": Family(_zb_h2, splits=True),
    "zb-v": Family(_zb_v, splits=True, chunks=2, stage_of=folded),
    "dualpipe-v": Family(_dualpipe_v, splits=True, chunks=2, stage_of=folded),
}


def numbered(pattern: list[Pass], stages: list[int], microbatches: int) -> list[Action]:
    """A pattern's actions, with the Ws that it leaves over at the end.

    It may run on past the last micro-batch. Leaving whole micro-batches out of an order cannot make
    it circular, and so every schedule takes any count.
    """
    taken: Counter[Pass] = Counter()
    owed: deque[Action] = deque()
    row = []
    for step in pattern:
        if step == W:
            row.append(owed.popleft())
            continue
        row.append(Action(step[0], stages[step[1]], taken[step]))
        taken[step] += 1
        if step[0] == "B":
            owed.append(row[-1]._replace(kind="W"))
    return [action for action in (*row, *owed) if action.microbatch < microbatches]


def widened(row: list[Action], width: int) -> list[Action]:
    """With `width` neighbouring stages in the place of each one."""
    if width == 1:
        return row
    return [
        Action(kind, stage * width + (i if kind == "F" else width - 1 - i), m)
        for kind, stage, m in row
        for i in range(width)
    ]
