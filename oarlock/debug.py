"""Looking at real values, where Python's `print` sees only stand-ins."""

import builtins
import string
from collections.abc import Callable
from dataclasses import field
from typing import Any

from oarlock.devices.base.errors import BadTypeError, BadValueError
from oarlock.devices.base.values import is_array, on_host
from oarlock.handles.external.arguments import Arguments
from oarlock.handles.ir.bind import bind, is_tracing
from oarlock.handles.ir.layout import Partitioning, Proposal
from oarlock.handles.ir.op_handle import BuiltIn, Emitter
from oarlock.handles.ir.spec import Spec, StandIn

__all__ = ["print"]


class Print(BuiltIn):
    arguments: Arguments = field(repr=False)  # the format, and then the values

    def infer(self, *specs: Spec | None) -> list[Spec]:
        return []

    def partition_rule(self, proposal: Proposal) -> Partitioning:
        """Each micro-batch prints its own rows, so that printing makes no join."""
        return Partitioning(proposal.layouts, [])

    def code(self, emit: Emitter, *args: str) -> str:
        return emit.call(_print, "say", *args, arguments=self.arguments, is_whole=self.once)


def _print(say: Callable[..., None], *values: Any, arguments: Arguments, is_whole: bool) -> None:
    args, named = arguments.filled([on_host(x) if is_array(x) else x for x in values])
    say(str.format(*args, **named), is_whole)


def print(format: str, /, *values: Any, **named: Any) -> None:
    """Print `format.format(...)` of the real values when the op runs, with device and micro-batch.

    The line appears on the driver's standard output. A plain call prints it at once.
    """
    if not isinstance(format, str):
        raise BadTypeError(
            f'the first argument is a format, as in ol.debug.print("{{}}", x), not {format!r}'
        )
    _check_fields(format, values, named)
    if not is_tracing():
        return builtins.print(format.format(*values, **named))
    arguments, given = Arguments.split((format, *values), named, _is_value)
    bind(Print(arguments), *given)
    return None


def _is_value(leaf: Any) -> bool:
    return isinstance(leaf, StandIn) or is_array(leaf)


class _Fields(string.Formatter):
    """Looks up each field's argument, and formats none."""

    def get_field(self, field_name: str, args: Any, kwargs: Any) -> Any:
        return None, super().get_field(field_name.split(".")[0].split("[")[0], args, kwargs)[1]

    def format_field(self, value: Any, format_spec: str) -> str:
        return ""


def _check_fields(format: str, values: tuple[Any, ...], named: dict[str, Any]) -> None:
    try:
        _Fields().vformat(format, values, named)
    except (LookupError, ValueError) as error:
        raise BadValueError(
            f"the format {format!r} does not fit {len(values) + len(named)} values: {error!r}"
        ) from None
