"""A copy of some code in which chosen values pass through probes, and nothing else differs.

It works on bytecode, since a function that was typed at a prompt has no source. The only step that
it adds is `value = probe[value]`, so jumps, handlers and positions merely move.
"""

import dis
import itertools
import sys
from collections.abc import Callable, Iterator, Sequence
from types import CodeType
from typing import Any, Literal, NamedTuple

IS_SUPPORTED = sys.implementation.name == "cpython" and sys.version_info < (3, 15)

Role = Literal["callee", "container", "result"]
Probes = Callable[[Role, int], Any]  # from the role, and the offset of the instruction

_CALLS = {"CALL", "CALL_KW", "CALL_FUNCTION_EX"}
_BEFORE_A_CALL = {"KW_NAMES", "PRECALL"}
_RESULTS = {*_CALLS, "BINARY_OP", "BINARY_SUBSCR", "COMPARE_OP", "UNARY_INVERT", "UNARY_NEGATIVE"}
_CONTAINERS = {"BINARY_SUBSCR": 2, "STORE_SUBSCR": 2, "BINARY_SLICE": 3, "STORE_SLICE": 3}
_CALLEE_IS_LOWEST = sys.version_info >= (3, 13)  # in the stack, below the empty slot for `self`


class _Step(NamedTuple):
    instruction: dis.Instruction
    start: int  # of its prefixes, at which jumps and handlers aim
    caches: bytes


def _steps(code: CodeType) -> list[_Step]:
    instructions, raw = [*dis.get_instructions(code)], code.co_code
    steps, start = [], 0
    for one, end in zip(
        instructions, [*(x.offset for x in instructions[1:]), len(raw)], strict=True
    ):
        if one.opname != "EXTENDED_ARG":
            steps.append(_Step(one, start, raw[one.offset + 2 : end]))
            start = end
    return steps


def _encoded(opname: str, argument: int, width: int = 1) -> bytes:
    *high, low = argument.to_bytes(max(width, (argument.bit_length() + 7) // 8))
    prefixes = (x for byte in high for x in (dis.EXTENDED_ARG, byte))
    return bytes([*prefixes, dis.opmap[opname], low])


_ATTRIBUTE, _SUBSCRIPT = _steps(compile("a.b[c]", "", "eval"))[-4::2]


def _copied(step: _Step) -> bytes:
    """A method is bound like any attribute, so that a probe gets it as one value."""
    opname, argument = step.instruction.opname, step.instruction.arg or 0
    is_flagged = opname == "LOAD_ATTR" and sys.version_info >= (3, 12) and argument & 1
    if opname != "LOAD_METHOD" and not is_flagged:
        return _encoded(opname, argument) + step.caches
    load = _encoded("LOAD_ATTR", argument - is_flagged) + _ATTRIBUTE.caches
    return load + _encoded("PUSH_NULL", 0) + _encoded("SWAP", 2) * (not _CALLEE_IS_LOWEST)


def _probe(constant: int, depth: int) -> bytes:
    """Of the value at this depth of the stack."""
    swap = _encoded("SWAP", depth) * (depth > 1)
    return (
        swap + _encoded("LOAD_CONST", constant) + _encoded("SWAP", 2) + _copied(_SUBSCRIPT) + swap
    )


def _operand(steps: Sequence[_Step], at: int) -> tuple[Role, int] | None:
    """What is probed before this step, and how deep in the stack that lies."""
    one = steps[at].instruction
    if one.opname in _CONTAINERS or (one.opname, one.argrepr) == ("BINARY_OP", "[]"):
        return "container", _CONTAINERS.get(one.opname, 2)
    if one.opname in _CALLS | _BEFORE_A_CALL:
        if steps[at - 1].instruction.opname in _BEFORE_A_CALL:
            return None
        taken = 1
        while True:
            taken -= dis.stack_effect(one.opcode, one.arg)
            if one.opname in _CALLS:
                return "callee", taken - (not _CALLEE_IS_LOWEST)
            one = steps[at := at + 1].instruction
    return None


def with_probes(code: CodeType, probes: Probes, constants: Sequence[Any]) -> CodeType:
    """`constants` take the place of the code's own, and may be more."""
    steps, table = _steps(code), [*constants]

    def probe(role: Role, offset: int, depth: int) -> bytes:
        table.append(probes(role, offset))
        return _probe(len(table) - 1, depth)

    pieces = []
    for at, step in enumerate(steps):
        one, operand = step.instruction, _operand(steps, at)
        if one.opcode in dis.hasjrel:
            pieces.append(_encoded(one.opname, 0, width=3) + step.caches)
            continue
        last = next(x for x in steps[at : at + 3] if x.instruction.opname not in _BEFORE_A_CALL)
        before = probe(operand[0], last.start, operand[1]) if operand else b""
        after = probe("result", step.start, 1) if one.opname in _RESULTS else b""
        pieces.append(before + _copied(step) + after)
    offsets = [0, *itertools.accumulate(map(len, pieces))]
    moved = dict(zip([*(step.start for step in steps), len(code.co_code)], offsets, strict=True))
    for at, (one, _, caches) in enumerate(steps):
        if one.opcode in dis.hasjrel:
            distance = abs(moved[one.argval] - offsets[at + 1]) // 2
            pieces[at] = _encoded(one.opname, distance, width=3) + caches
    return code.replace(
        co_code=b"".join(pieces),
        co_consts=(*table,),
        co_stacksize=code.co_stacksize + 1,
        co_exceptiontable=bytes(_handlers(code, moved)),
        co_linetable=bytes(_positions(code.co_firstlineno, steps, pieces)),
    )


def _digits(number: int) -> list[int]:
    """In base 64, the lowest first."""
    return [number & 63, *(_digits(number >> 6) if number >> 6 else ())]


def _varint(digits: list[int]) -> list[int]:
    return [*(digit | 64 for digit in digits[:-1]), digits[-1]]


def _handlers(code: CodeType, moved: dict[int, int]) -> Iterator[int]:
    """CPython's `co_exceptiontable`, in which the top bit starts an entry."""
    for entry in dis.Bytecode(code).exception_entries:  # type: ignore[attr-defined]
        start, end, target = (moved[x] // 2 for x in (entry.start, entry.end, entry.target))
        fields = start, end - start, target, entry.depth << 1 | entry.lasti
        first, *others = (byte for field in fields for byte in _varint(_digits(field)[::-1]))
        yield from (first | 128, *others)


def _positions(line: int, steps: Sequence[_Step], pieces: Sequence[bytes]) -> Iterator[int]:
    """CPython's `co_linetable`, in its long form. An entry covers up to eight words."""
    for step, piece in zip(steps, pieces, strict=True):
        first, last, *columns = step.instruction.positions or dis.Positions()
        for left in range(len(piece) // 2, 0, -8):
            yield (0xF8 if first is None else 0xF0) | min(left, 8) - 1
            if first is not None:
                change, line = first - line, first
                fields = [abs(change) << 1 | (change < 0), (last or first) - first]
                fields += [0 if column is None else column + 1 for column in columns]
                yield from (byte for field in fields for byte in _varint(_digits(field)))
