"""ATen's ops in NumPy and `ol.nn`. Importing the files fills the table."""

from oarlock.pytorch.aten import arithmetic, arrays, layers  # noqa: F401
from oarlock.pytorch.aten.table import TABLE, Operands

__all__ = ["TABLE", "Operands"]
