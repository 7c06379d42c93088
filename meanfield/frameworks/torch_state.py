"""Running a torch model and putting everything back afterwards."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

# These keep statistics that are meaningless until they have trained: BatchNorm, and the old spectral_norm.
_STATISTICS = ("running_mean", "weight_u")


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
                module.training = any(hasattr(module, name) for name in _STATISTICS)
                if isinstance(module, nn.TransformerEncoder):
                    module.use_nested_tensor = False  # its layers would return ragged tensors
                for name, buffer in list(module.named_buffers(recurse=False)):
                    setattr(module, name, buffer.clone())
                if getattr(module, "max_norm", None) and isinstance(module, nn.Embedding | nn.EmbeddingBag):
                    module.weight = copy.deepcopy(module.weight)  # a look-up rescales its rows
            yield
    finally:
        restore()
