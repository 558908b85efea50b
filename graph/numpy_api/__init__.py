"""NumPy's functions on traced values, composed from a few primitives.

Importing this package fills the table that `Traced` looks them up in.
"""

from oarlock.graph.numpy_api import arithmetic, indexing, products, reductions, shapes

__all__ = ["arithmetic", "indexing", "products", "reductions", "shapes"]
