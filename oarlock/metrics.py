"""Numbers that a loss notes on its way, and that are combined over the micro-batches as it is."""

from typing import Any

from oarlock.devices.base.errors import BadTypeError, TraceError
from oarlock.graph.tracing.mean import Mean
from oarlock.graph.tracing.recorder import current_recorder
from oarlock.graph.tracing.traced import Traced
from oarlock.handles.ir.sizes import describe
from oarlock.handles.ir.spec import spec_of


def metric(name: str, value: Any) -> None:
    """Note a scalar or a Mean for `trainer.metrics`. Anywhere but in a loss it does nothing."""
    if not isinstance(name, str):
        raise BadTypeError(f"a metric's name must be a string, not {name!r}")
    if (recorder := current_recorder()) is None:
        return
    if name in recorder.metrics:
        raise TraceError(f"the metric {name!r} is noted twice; give each its own name")
    if recorder.scope is not None:
        raise TraceError(f"the metric {name!r} is noted in {recorder.scope.what}; do it outside")
    parts = scalar_parts(f"the metric {name!r}", value)
    # As they are now, whatever is written into them later.
    recorder.metrics[name] = [recorder.stand_in(recorder.handle_of(part)) for part in parts]


def scalar_parts(what: str, value: Any) -> list[Any]:
    """A scalar alone, or a Mean's total and count."""
    parts = [value.total, value.count] if isinstance(value, Mean) else [value]
    for part in parts:
        spec = part.spec if isinstance(part, Traced) else spec_of(part)
        if spec is None:
            raise TypeError(f"{what} must be a scalar or an ol.Mean, not {part!r}")
        if spec.ndim:
            raise ValueError(
                f"{what} must be a scalar, not of shape {describe(spec.shape)}; "
                "reduce it with np.mean or np.sum"
            )
        if spec.dtype.kind not in "biuf":
            raise TypeError(f"{what} must be a real number, not {spec.dtype}")
    return parts


def with_metrics(loss: Any) -> tuple[list[Any], dict[str, list[Any]]]:
    """What the trace of a loss returns."""
    recorder = current_recorder()
    assert recorder is not None
    return scalar_parts("a loss", loss), recorder.metrics
