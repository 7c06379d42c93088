"""Looking inside tuples, lists, dicts and dataclasses, in the order in which they were written."""

import copy
import dataclasses
import operator
from collections.abc import Callable, Mapping
from typing import Any


def join(*parts: Any) -> str:
    return ".".join(str(part) for part in parts if part != "")


def _never(value: Any) -> bool:
    return False


def map_leaves(
    function: Callable[[str, Any], Any], value: Any, is_leaf: Callable[[Any], bool] = _never, path: str = ""
) -> Any:
    """The container with `function(path, leaf)` for each leaf. Parts that do not change are not copied."""
    if is_leaf(value):
        return function(path, value)
    if isinstance(value, tuple | list):
        parts = [map_leaves(function, part, is_leaf, join(path, i)) for i, part in enumerate(value)]
        return value if all(map(operator.is_, parts, value)) else getattr(value, "_make", type(value))(parts)
    store: Callable[[Any, Any, Any], None]
    if isinstance(value, Mapping):
        entries, store = dict(value), operator.setitem
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        entries = {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
        store = object.__setattr__
    else:
        return function(path, value)
    mapped = {key: map_leaves(function, old, is_leaf, join(path, key)) for key, old in entries.items()}
    if changes := {key: new for key, new in mapped.items() if new is not entries[key]}:
        value = copy.copy(value)
        for key, new in changes.items():
            store(value, key, new)
    return value


def leaves(value: Any, is_leaf: Callable[[Any], bool] = _never) -> dict[str, Any]:
    found: dict[str, Any] = {}

    def note(path: str, leaf: Any) -> Any:
        found[path] = leaf
        return leaf

    map_leaves(note, value, is_leaf)
    return found


def replaced(value: Any, old: Any, new: Any) -> Any:
    return map_leaves(lambda _, leaf: new if leaf is old else leaf, value)


def main_array(value: Any, is_float: Callable[[Any], bool], axes: int = 2) -> Any:
    """The first floating-point array with this many axes or more, so that a loss is passed over; or None."""
    return min(filter(is_float, leaves(value).values()), key=lambda leaf: -min(leaf.ndim, axes), default=None)
