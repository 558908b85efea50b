"""Trees: nests of dicts, lists, tuples and dataclasses.

optree would need every dataclass registered, and takes dicts that differ only in order for one
structure, though a traced function that iterates over them can tell.
"""

import dataclasses
from collections import OrderedDict, UserDict, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any, NamedTuple

from oarlock.devices.base import limits

_DICTS = (dict, OrderedDict, defaultdict)


class Node(NamedTuple):
    """A container's type, its keys, and each child's structure."""

    kind: Any
    keys: tuple[Hashable, ...]
    children: tuple["Structure", ...]


Structure = Node | None  # None is a leaf


class Leaf:
    """The base of our own dataclasses that must not be taken apart."""


def flatten(tree: Any, whole: type = Leaf) -> tuple[list[Any], Structure]:
    """`whole` is one more class that counts as a leaf."""
    leaves: list[Any] = []
    try:
        return leaves, _take_apart(tree, leaves, whole)
    except RecursionError:
        raise limits.too_deep("a tree") from None


def parts(tree: Any, whole: type = Leaf) -> tuple[Iterable[Hashable], Iterable[Any]] | None:
    """A container's keys and children. A leaf has None."""
    kind = type(tree)
    if kind is tuple or kind is list or (issubclass(kind, tuple) and hasattr(kind, "_fields")):
        return getattr(kind, "_fields", None) or range(len(tree)), tree
    if kind in _DICTS:
        return tree, tree.values()
    if hasattr(kind, "__dataclass_fields__") and not issubclass(kind, (Leaf, whole)):
        # __post_init__ may have set attributes that are no fields.
        names = [field.name for field in dataclasses.fields(tree) if hasattr(tree, field.name)]
        names += [name for name in getattr(tree, "__dict__", ()) if name not in names]
        return names, [getattr(tree, name) for name in names]
    if UserDict in kind.__mro__ and whole is not UserDict:  # such as a tokenizer's BatchEncoding
        return vars(tree), vars(tree).values()
    return None


def _take_apart(tree: Any, leaves: list[Any], whole: type) -> Structure:
    if (found := parts(tree, whole)) is None:
        leaves.append(tree)
        return None
    children = [_take_apart(child, leaves, whole) for child in found[1]]
    return Node(type(tree), tuple(found[0]), tuple(children))


def unflatten(structure: Structure, leaves: Iterable[Any]) -> Any:
    return _put_together(structure, iter(leaves))


def _put_together(structure: Structure, leaves: Iterator[Any]) -> Any:
    if structure is None:
        return next(leaves)
    kind, keys = structure.kind, structure.keys
    children = [_put_together(child, leaves) for child in structure.children]
    if kind is tuple or kind is list:
        return kind(children)
    if kind in _DICTS:
        tree = kind()
        tree.update(zip(keys, children, strict=True))
        return tree
    if issubclass(kind, tuple):
        return kind._make(children)
    # Not through __init__, which may check or convert values that are only stand-ins here.
    tree = object.__new__(kind)
    for key, child in zip(keys, children, strict=True):
        object.__setattr__(tree, str(key), child)
    return tree


def in_order_of(model: Any, tree: Any) -> Any:
    """`tree` with its dicts in the order of the model's, where they have the same keys."""
    kind = type(tree)
    if kind in _DICTS and type(model) in _DICTS and tree.keys() == model.keys():
        ordered: Any = kind()
        ordered.update((key, in_order_of(part, tree[key])) for key, part in model.items())
        return ordered
    if kind in (tuple, list) and type(model) is kind and len(model) == len(tree):
        return kind(map(in_order_of, model, tree))
    return tree


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    leaves, structure = flatten(tree)
    return unflatten(structure, map(function, leaves))


def leaves_in(structure: Structure, kind: type) -> list[int]:
    """The numbers of the leaves that lie within a container of this type."""

    def flags(node: Structure, is_within: bool) -> Iterator[bool]:
        if node is None:
            yield is_within
        for child in node.children if node else ():
            yield from flags(child, is_within or (node is not None and node.kind is kind))

    return [number for number, flag in enumerate(flags(structure, False)) if flag]


def paths(structure: Structure, root: str = "", spell: Callable[[Any], str] = str) -> list[str]:
    """Each leaf's keys, joined by dots: `blocks.0.bias`."""
    if structure is None:
        return [root]
    return [
        path
        for key, child in zip(structure.keys, structure.children, strict=True)
        for path in paths(child, f"{root}.{spell(key)}" if root else spell(key), spell)
    ]
