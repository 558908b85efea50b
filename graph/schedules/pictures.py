"""A schedule as text, and as SVG."""

from collections.abc import Callable, Iterable, Sequence
from html import escape
from math import frexp, ldexp

from oarlock.graph.schedules.actions import Action, Rows

Slots = Sequence[Sequence[tuple[Action, float, float]]]

_MOST_STRETCH = 4  # labels' widths, for the longest action in a grid
# For a device's even chunks, and for its odd ones.
_FILLS = {
    "F": ("#2f6fb5", "#a9c9ee"),
    "B": ("#c2571a", "#f5c39b"),
    "W": ("#2e7d4f", "#abdcb9"),
    "BW": ("#8a4a9e", "#d9b8e4"),
}
_MEANINGS = {"F": "forward", "B": "input gradient", "W": "weight gradient", "BW": "backward"}
_LEFT, _TOP, _ROW, _LEAST_WIDTH = 68, 30, 26, 820


def _labeller(rows: Iterable[Iterable[Action]]) -> Callable[[Action], str]:
    """`F3`, or `F5.3` with the stage first where a device has several."""
    if any(len({action.stage for action in row}) > 1 for row in rows):
        return lambda a: f"{a.kind}{a.stage}.{a.microbatch}"
    return lambda a: f"{a.kind}{a.microbatch}"


def _heading(device: int, devices: int) -> str:
    return f"device {device:>{len(str(devices - 1))}}: "


def listing(rows: Rows, marked: Iterable[tuple[int, int]] = ()) -> str:
    """Each device's order, with carets under these devices' actions of these numbers."""
    label, marks, lines = _labeller(rows), set(marked), []
    for device, row in enumerate(rows):
        heading, labels = _heading(device, len(rows)), [*map(label, row), " "]
        carets = (" ^"[(device, i) in marks] * len(text) for i, text in enumerate(labels))
        lines += [heading + " ".join(labels), " " * len(heading) + " ".join(carets)]
    return "\n".join(line.rstrip() for line in lines if line.strip())


def grid(slots: Slots, busy: str = "-", idle: str = ".") -> str:
    """Time runs to the right. `busy` fills a long action, and `idle` a wait."""
    label = _labeller([action for action, _, _ in row] for row in slots)
    # In a unit near the length, so that no scale overflows. A power of two rounds nothing.
    _, power = frexp(max(end for row in slots for _, _, end in row))
    slots = [[(a, ldexp(start, -power), ldexp(end, -power)) for a, start, end in r] for r in slots]
    lasting = [(len(label(a)) + 1, end - start) for row in slots for a, start, end in row]
    longest = max(1e-100, *(time for _, time in lasting))
    scale = max(width / max(time, longest / _MOST_STRETCH) for width, time in lasting)
    length = max(end for row in slots for _, _, end in row)
    scale = min(scale, _MOST_STRETCH * sum(width for width, _ in lasting) / (length or 1))
    lines = []
    for device, row in enumerate(slots):
        line = ""
        for action, start, end in row:
            wait = round(start * scale) - len(line)
            line += f"{idle * (wait - 1)} " if wait > 0 else ""
            line += label(action).ljust(round(end * scale) - len(line) - 1, busy) + " "
        lines.append((_heading(device, len(slots)) + line).rstrip())
    return "\n".join(lines)


def _text(x: float, y: float, text: str, more: str = "") -> str:
    return f'<text x="{x:.1f}" y="{y}"{more}>{escape(text)}</text>'


def _box(x: float, y: float, width: float, height: float, fill: str, tip: str = "") -> str:
    place = f'x="{x:.1f}" y="{y}" width="{width:.1f}" height="{height}"'
    title = f"<title>{escape(tip)}</title>" if tip else ""
    return f'<rect {place} fill="{fill}" stroke="#fff">{title}</rect>'


def svg(slots: Slots, title: str) -> str:
    length = max(end for row in slots for _, _, end in row) or 1
    room = max(_LEAST_WIDTH, 18 * max(map(len, slots)))
    width, bottom = _LEFT + room + 8, _TOP + _ROW * len(slots)
    parts = [_box(0, 0, width, bottom + 28, "#fff"), _text(8, 19, title, ' font-weight="bold"')]
    for device, row in enumerate(slots):
        y, stages = _TOP + _ROW * device, sorted({action.stage for action, _, _ in row})
        parts += [_text(8, y + 17, f"device {device}"), _box(_LEFT, y, room, _ROW, "#ececec")]
        for action, start, end in row:
            x, size = _LEFT + start / length * room, (end - start) / length * room
            is_light, label = stages.index(action.stage) % 2, str(action.microbatch)
            fill = _FILLS[action.kind][is_light]
            parts.append(_box(x, y, size, _ROW, fill, f"{action}: {start:.6g} to {end:.6g}"))
            if size >= 6 * len(label):
                ink = f' text-anchor="middle" font-size="10" fill="#{"111" if is_light else "fff"}"'
                parts.append(_text(x + size / 2, y + 17, label, ink))
    kinds = {action.kind for row in slots for action, _, _ in row}
    legend = [(_FILLS[kind][0], meaning) for kind, meaning in _MEANINGS.items() if kind in kinds]
    for number, (fill, meaning) in enumerate([*legend, ("#ececec", "idle")]):
        x = _LEFT + 125 * number
        parts += [_box(x, bottom + 8, 13, 13, fill), _text(x + 17, bottom + 19, meaning)]
    remark = "numbers are micro-batches"
    if any(len({action.stage for action, _, _ in row}) > 1 for row in slots):
        remark += "; shades tell stages apart"
    parts.append(_text(width - 8, bottom + 19, remark, ' text-anchor="end" fill="#555"'))
    frame = f'width="{width}" height="{bottom + 28}" viewBox="0 0 {width} {bottom + 28}"'
    opening = (
        f'<svg xmlns="http://www.w3.org/2000/svg" {frame} font-family="sans-serif" font-size="12">'
    )
    return "\n".join([opening, *parts, "</svg>", ""])
