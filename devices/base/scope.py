"""Scopes: where a device keeps its variables."""

from collections.abc import Iterator, KeysView
from typing import Any

from oarlock.devices.base.errors import BadValueError, OarlockError, whole_number
from oarlock.devices.base.values import copied


class MissingVariableError(OarlockError, KeyError, ValueError):
    """A scope has no variable of that name."""

    __str__ = Exception.__str__  # KeyError would quote the message


class Scope:
    """Named variables with a parent and children. Reads climb to the parents; writes are local."""

    def __init__(self) -> None:
        self.parent: Scope | None = None
        self.kids: list[Scope] = []
        self.variables: dict[str, Any] = {}

    def new_scope(self) -> "Scope":
        kid = Scope()
        kid.parent = self
        self.kids.append(kid)
        return kid

    def __getitem__(self, name: str) -> Any:
        if name in self.variables:
            return self.variables[name]
        if self.parent is None:
            raise MissingVariableError(f"no variable {name!r} in this scope or its parents")
        return self.parent[name]

    def __setitem__(self, name: str, value: Any) -> None:
        self.variables[name] = value

    def __contains__(self, name: object) -> bool:
        return name in self.variables or (self.parent is not None and name in self.parent)

    def __iter__(self) -> Iterator[str]:
        return iter(self.variables)

    def keys(self) -> KeysView[str]:
        """The local names."""
        return self.variables.keys()

    def copy_cross_scope(
        self, name: str, id: int, *, num_micro_batches: int, to_main_scope: bool = False
    ) -> None:
        """Copy `name` from kid `id` to the next kid, if any, and with `to_main_scope` to here.

        This is the operator on one set of scopes. Across devices a plan sends the value instead.
        """
        count = whole_number("num_micro_batches", num_micro_batches, 1)
        id = whole_number("id", id, 0)
        if len(self.kids) != count:
            raise BadValueError(
                f"num_micro_batches is {count}, but the scope has {len(self.kids)} kids"
            )
        if id >= count:
            raise BadValueError(f"id {id} is out of range for {count} micro-batches")
        # A lookup that climbed would pass off the main scope's value as the micro-batch's.
        source = self.kids[id].variables
        if name not in source:
            raise MissingVariableError(f"micro-batch {id} has no variable {name!r} of its own")
        for target in self.kids[id + 1 : id + 2] + ([self] if to_main_scope else []):
            target[name] = copied(source[name])

    def __repr__(self) -> str:
        return f"Scope({list(self.variables)}, kids={len(self.kids)})"
