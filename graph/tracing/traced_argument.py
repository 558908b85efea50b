"""The stand-in for an argument that is a number or an object, until Python needs to see it."""

import sys
from typing import Any

import numpy as np

from oarlock.graph.tracing.traced import NeedsValue, Traced
from oarlock.handles.ir.line import is_users
from oarlock.handles.ir.spec import Spec


class TracedArgument(Traced):
    __slots__ = ("argument",)
    argument: str

    def __getattribute__(self, name: str) -> Any:
        """A Python number has none of an array's attributes, and any object has its own."""
        own = super().__getattribute__
        if is_users(sys._getframe(1)):
            spec = own("_handle").spec
            if spec is None or (spec.weak and not name.startswith("__")):
                raise NeedsValue({own("argument")})
        return own(name)

    @property
    def spec(self) -> Spec:
        if self._handle.spec is None:
            raise NeedsValue({self.argument})
        return self._handle.spec

    def _operate(self, ufunc: Any, *args: Any) -> Any:
        is_number = all(
            hasattr(x, "__array_ufunc__") or isinstance(x, int | float | complex | np.generic)
            for x in args
        )
        if not is_number:  # as in `[0] * k`, or `k == "auto"`
            raise NeedsValue({self.argument})
        return Traced._operate(ufunc, *args)

    def __call__(self, *_: Any, **__: Any) -> Any:
        raise NeedsValue({self.argument})
