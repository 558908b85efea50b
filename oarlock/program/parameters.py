"""A tree of parameters, as named arrays and back."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from oarlock.devices.base import tree
from oarlock.devices.base.errors import BadTypeError, BadValueError
from oarlock.devices.base.labels import ProgramLabels
from oarlock.devices.base.values import NUMBERS, SelectedRows, ShapeOnlyArray, copied, is_array_like
from oarlock.graph.codegen.names import Namer
from oarlock.handles.ir.spec import Spec, spec_of
from oarlock.lazy import Lazy
from oarlock.program.batches import as_value, without_numbers
from oarlock.program.shared_draws import kept_apart

Frozen = Callable[[str, Any], bool] | Iterable[str] | None


class Parameters:
    """Arrays go to the devices. Any other leaf, such as a number of heads, is part of the trace."""

    def __init__(self, params: Any, trains: bool, shapes_only: bool = False) -> None:
        leaves, self._structure = tree.flatten(params)
        self._leaves = kept_apart([_as_parameter(leaf, trains) for leaf in leaves])
        self.labels = ProgramLabels(leaves)
        self.shapes_only = shapes_only
        if shapes_only:
            self._leaves = list(map(_shape_only, self._leaves))
        kinds = np.ndarray | SelectedRows | ShapeOnlyArray | Lazy
        arrays = [n for n, leaf in enumerate(self._leaves) if isinstance(leaf, kinds)]
        paths, exact = tree.paths(self._structure), tree.paths(self._structure, spell=repr)
        # Paths may coincide. Which of them gets a number must not depend on a dict's order.
        namer, in_order = Namer(), sorted(arrays, key=exact.__getitem__)
        names = {n: namer.of_path(paths[n] or "params") for n in in_order}
        self._paths = {names[n]: paths[n] for n in arrays}  # by name in the main scope
        self._numbers = {names[n]: n for n in arrays}
        self.specs = {name: type_of(self._leaves[i]) for name, i in self._numbers.items()}
        if trains:
            _check_trainable(dict(zip(paths, self._leaves, strict=True)))
        self.lazy = {n: x for n, i in self._numbers.items() if type(x := self._leaves[i]) is Lazy}

    def take_arrays(self) -> dict[str, Any]:
        """Copies, since they may not reach a device until the caller has changed its own."""
        arrays = {name: copied(self._leaves[i]) for name, i in self._numbers.items()}
        for number in self._numbers.values():
            self._leaves[number] = None
        return arrays

    def named_leaves(self, params: Any) -> list[tuple[str, str, Any]]:
        """Each array's name, path and value in the tree that this was made from."""
        leaves = tree.flatten(params)[0]
        return [
            (name, self._paths[name], _as_parameter(leaves[i], True))
            for name, i in self._numbers.items()
        ]

    def tree_of(self, arrays: Mapping[str, Any], others: Iterable[Any] | None = None) -> Any:
        leaves = list(self._leaves if others is None else others)
        for name, number in self._numbers.items():
            leaves[number] = arrays[name]
        return tree.unflatten(self._structure, leaves)

    def gradient_tree(self, gradients: Mapping[str, Any]) -> Any:
        """With zeros for each array or number that has no gradient."""
        zeros = {
            name: spec if self.shapes_only else np.zeros(spec.shape, spec.dtype)
            for name, spec in self.specs.items()
            if spec is not None and name not in gradients
        }
        others = [
            type(leaf)(0) if isinstance(leaf, (*NUMBERS, np.generic)) else leaf
            for leaf in self._leaves
        ]
        return self.tree_of({**zeros, **gradients}, others)


def _check_trainable(leaves: Mapping[str, Any]) -> None:
    """Arrays in what is no tree would be part of the trace, and silently stay as they are."""
    advice = "Put float arrays in a plain dict, list, tuple or dataclass"
    for path, leaf in leaves.items():
        if isinstance(leaf, Mapping | list | tuple):
            contents = list(leaf.values() if isinstance(leaf, Mapping) else leaf)
            if any(map(is_array_like, tree.flatten(contents)[0])):
                what = f"{path or 'params'} is a {type(leaf).__name__}"
                raise BadTypeError(f"{what}, whose arrays would not be trained. {advice}")
    types = [(type_of(leaf), leaf) for leaf in leaves.values() if leaf is not None]
    if any(isinstance(leaf, Spec) for _, leaf in types):
        return  # tracing refuses it, and says where it belongs
    if types and all(spec is None for spec, _ in types):
        found = ", ".join(sorted({type(leaf).__name__ for _, leaf in types})[:4])
        raise BadTypeError(f"there is nothing to train among the parameters ({found}). {advice}")


def type_of(parameter: Any) -> Spec | None:
    return parameter.spec if type(parameter) is Lazy else spec_of(parameter)


def difference(given: Mapping[str, Spec | None], wanted: Mapping[str, Spec | None]) -> str:
    """How some parameters fail to stand for a program's; empty if they can."""
    problems = [f"it lacks {name!r}" for name in wanted if name not in given]
    problems += [f"it has {name!r} too" for name in given if name not in wanted]
    problems += [
        f"its {name!r} is {given[name]}, and not {spec}"
        for name, spec in wanted.items()
        if given.get(name, spec) != spec
    ]
    return "; ".join(problems[:4]) + (f"; and {len(problems) - 4} more" if problems[4:] else "")


def _shape_only(leaf: Any) -> Any:
    leaf = without_numbers(leaf)
    return ShapeOnlyArray(leaf.shape, leaf.dtype) if isinstance(leaf, np.ndarray | Lazy) else leaf


def _as_parameter(leaf: Any, trains: bool) -> Any:
    if type(leaf) is Lazy:
        return leaf
    is_trainable_scalar = trains and isinstance(leaf, float | np.floating)
    return np.array(leaf) if is_trainable_scalar else as_value(leaf)


def frozen_names(frozen: Frozen, leaves: Sequence[tuple[str, str, Any]]) -> set[str]:
    """The names of the frozen parameters. A path stands for all that lies below it."""
    if callable(frozen):
        return {name for name, path, leaf in leaves if frozen(path, leaf)}
    if isinstance(frozen, Mapping) or not isinstance(frozen, Iterable | None):
        raise BadTypeError(f"frozen must be paths, or a function of (path, leaf), not {frozen!r}")
    names: set[str] = set()
    for root in [frozen] if isinstance(frozen, str) else frozen or ():
        below = {name for name, path, _ in leaves if f"{path}.".startswith(f"{root}.")}
        if not below:
            known = ", ".join(path for _, path, _ in leaves[:8])
            raise BadValueError(f"there is no parameter {root!r} to freeze; paths are like {known}")
        names |= below
    return names
