"""Running a torch model and putting everything back afterwards."""

import copy
import dataclasses
import operator
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn


def map_leaves(function: Callable[[Any], Any], value: Any) -> Any:
    """Apply a function inside tuples, lists, dicts and dataclasses. One that is unchanged is not copied."""
    if isinstance(value, tuple | list):
        parts = [map_leaves(function, part) for part in value]
        if all(new is old for new, old in zip(parts, value, strict=True)):
            return value
        return getattr(value, "_make", type(value))(parts)
    if isinstance(value, Mapping):
        entries, store = dict(value), operator.setitem
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        entries, store = (
            {f.name: getattr(value, f.name) for f in dataclasses.fields(value)},
            object.__setattr__,
        )
    else:
        return function(value)
    changes = {key: new for key, old in entries.items() if (new := map_leaves(function, old)) is not old}
    value = copy.copy(value) if changes else value
    for key, new in changes.items():
        store(value, key, new)
    return value


def leaves(value: Any) -> list[Any]:
    found: list[Any] = []

    def note(leaf: Any) -> Any:
        found.append(leaf)
        return leaf

    map_leaves(note, value)
    return found


def remember_attributes(model: nn.Module) -> Callable[[], None]:
    """A function that restores every module's attributes, and its tables of hooks, buffers and children."""
    tables: list[Any] = [
        table
        for module in model.modules()
        for table in (vars(module), *vars(module).values())
        if isinstance(table, dict | list | set)
    ]
    saved = [table.copy() for table in tables]

    def restore() -> None:
        for table, contents in zip(tables, saved, strict=True):
            table.clear()
            (table.extend if isinstance(table, list) else table.update)(contents)

    return restore


@contextmanager
def borrowed(model: nn.Module, seed: int) -> Iterator[None]:
    """The model with dropout off and batch statistics on. Hooks added meanwhile are removed."""
    restore = remember_attributes(model)
    cards = {parameter.device.index for parameter in model.parameters() if parameter.is_cuda}
    try:
        with torch.inference_mode(False), torch.random.fork_rng(devices=cards, device_type="cuda"):
            for generator in (torch.default_generator, *(torch.cuda.default_generators[i] for i in cards)):
                generator.manual_seed(seed)
            for module in model.modules():
                module.training = hasattr(module, "track_running_stats")
                for name, buffer in list(module.named_buffers(recurse=False)):
                    setattr(module, name, buffer.clone())
                if getattr(module, "max_norm", None) and isinstance(module, nn.Embedding | nn.EmbeddingBag):
                    module.weight = copy.deepcopy(module.weight)  # a look-up rescales its rows
            yield
    finally:
        restore()
