"""On a CPU, a large weight's gradient is added up inside its product, in one pass."""

from collections.abc import Sequence

from oarlock.handles.comm.transfer import AccumulateOpHandle, AccumulateProduct
from oarlock.handles.ir.op_handle import OpHandle
from oarlock.handles.ops.products import MatMul
from oarlock.handles.ops.shapes import Transpose

_LEAST_BYTES = 1 << 16  # below this, calling BLAS ourselves costs more than it saves


def with_products_accumulated(ops: Sequence[OpHandle]) -> list[OpHandle]:
    """A segment's ops, for its code. The graph keeps the plain ones."""
    here = set(map(id, ops))
    replacements: dict[int, OpHandle | None] = {}

    def feeder(op: OpHandle) -> OpHandle | None:
        var = op.inputs[0]
        return var.producer if id(var.producer) in here and len(var.readers) == 1 else None

    for op in ops:
        if not isinstance(op, AccumulateOpHandle) or op.nbytes < _LEAST_BYTES:
            continue
        chain = [feeder(op)]
        if isinstance(chain[0], Transpose) and chain[0].axes == (1, 0):
            chain.append(feeder(chain[0]))
        if isinstance(product := chain[-1], MatMul) and _is_for_blas(product):
            joint = AccumulateProduct(op.parameter, len(chain) > 1)
            joint.inputs, joint.waits = product.inputs, [*product.waits, *op.waits]
            joint.line, joint.sub_scope = product.line, op.sub_scope
            replacements |= dict.fromkeys(map(id, chain)) | {id(op): joint}
    return [new for op in ops if (new := replacements.get(id(op), op)) is not None]


def _is_for_blas(op: MatMul) -> bool:
    specs = [var.spec for var in op.inputs]
    is_plain = not (op.errstate or op.signals)
    return is_plain and all(spec and spec.ndim == 2 and spec.dtype.char in "fd" for spec in specs)
