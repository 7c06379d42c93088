"""The arguments that say how to sample: seed, method, dtype and device."""

import re
import reprlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from meanfield import checks
from meanfield.errors import InputError
from meanfield.layers import Attention
from meanfield.network import Network, walk
from meanfield.simulation.program import can_skip_weights, dense_layers, distinct_blocks
from meanfield.start import Start

METHODS = ("auto", "weight_free", "weights")
MAX_SEED = 2**128


@dataclass(frozen=True)
class Options:
    seed: int
    gradients: bool
    weight_free: bool
    dtype: str
    device: Any

    @property
    def method(self) -> str:
        return "weight_free" if self.weight_free else "weights"

    @property
    def device_name(self) -> str:
        return f"{self.device.platform}:{self.device.id}"

    @contextmanager
    def scope(self) -> Iterator[None]:
        """JAX's settings for sampling. They hold in this thread only, until the block ends."""
        with (
            jax.enable_x64(self.dtype == "float64"),
            jax.default_device(self.device),
            jax.numpy_rank_promotion("allow"),
            jax.numpy_dtype_promotion("standard"),
            jax.debug_nans(False),  # NaN is how a missing cosine or an overflow is marked
        ):
            yield


def check_options(
    net: Network, start: Start, *, seed: Any, gradients: Any, method: Any, dtype: Any, device: Any
) -> Options:
    method = checks.choice("method", method, METHODS)
    obstacle = _obstacle_to_weight_free(net, start.examples * start.tokens)
    if method == "weight_free" and obstacle:
        raise InputError(f"method='weight_free' cannot sample this network: {obstacle}. Use method='auto'.")
    return Options(
        seed=checks.count("seed", seed, limit=MAX_SEED, least=0),
        gradients=checks.flag("gradients", gradients),
        weight_free=method != "weights" and not obstacle,
        dtype=_check_dtype(dtype),
        device=_check_device(device),
    )


def _obstacle_to_weight_free(net: Network, vectors: int) -> str | None:
    for block, width in distinct_blocks(net):
        if any(isinstance(layer, Attention) for layer in walk(block)):
            return "it has attention"
        for layer, fan_in in dense_layers(block, width):
            if not can_skip_weights(layer, fan_in, vectors):
                return (
                    "that needs Gaussian or orthogonal weights and fewer inputs than units, and one layer "
                    f"has {layer.weights} weights and {vectors} inputs on {fan_in} units"
                )
    return None


def _check_dtype(dtype: Any) -> str:
    try:
        name = np.dtype(checks.squash(dtype) if isinstance(dtype, str) else dtype).name
    except (TypeError, ValueError, SyntaxError):
        name = None
    # NumPy reads None as float64.
    if dtype is None or name not in ("float32", "float64"):
        raise InputError(f"dtype must be 'float32' or 'float64'; got {reprlib.repr(dtype)}.")
    return name


def _check_device(device: Any) -> Any:
    if device is None:
        return jax.device_put(np.float32(0)).device  # honours jax.default_device
    if isinstance(device, jax.Device):
        return device
    match = (
        re.fullmatch(r"([a-z]+)(?::(\d{1,6}))?", device.strip().lower()) if isinstance(device, str) else None
    )
    try:
        if match:
            return jax.local_devices(backend=match[1])[int(match[2] or 0)]
    except (RuntimeError, IndexError):
        pass
    present = ", ".join(f"'{known.platform}:{index}'" for index, known in enumerate(jax.local_devices()))
    raise InputError(
        f"device must be a JAX device that is present, or its name; got {reprlib.repr(device)}. "
        f"Leave it out, or use {present}."
    )
