"""NumPy's functions on traced values, composed from a few primitives.

Importing this package fills the table that `Traced` looks them up in. A rule that does not take
some argument, or that returns NotImplemented, leaves the call to `fallback`.
"""

from oarlock.graph.numpy_api import (  # noqa: F401
    arithmetic,
    creation,
    dispatch,
    indexing,
    joining,
    lifted,
    linalg,
    matrices,
    methods,
    numbers,
    padding,
    products,
    reductions,
    shapes,
    signals,
    sorting,
    special,
    statistics,
    ufuncs,
)
