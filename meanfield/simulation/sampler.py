"""A network and its start, ready to be sampled a batch of draws at a time."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from meanfield.checks import Floats
from meanfield.network import Network
from meanfield.simulation import passes
from meanfield.simulation.measures import Reading
from meanfield.simulation.options import Options
from meanfield.simulation.program import Lowering, can_skip_weights
from meanfield.simulation.randomness import seed_words
from meanfield.simulation.scaled import Scaled, split
from meanfield.start import GaussianStart, Start


class Trace(NamedTuple):
    """A batch as the device leaves it. The lists hold stretches of layers, as [layers, draws, ...]."""

    start: Reading
    readings: list[Reading]
    gradient_squares: list[Scaled]
    cotangent_square: Scaled
    kernel: Scaled


class Batch(NamedTuple):
    """A batch on the host. Everything after an overflow is NaN."""

    log_q: Floats  # [draws, layers, examples]
    log_grad_gain: Floats | None  # likewise
    one_minus_c: Floats  # [draws, layers]
    one_minus_token_c: Floats | None  # likewise
    kernel: Floats  # [draws, vectors, vectors]
    dead: np.ndarray  # [draws]
    overflowed: np.ndarray  # [draws]


class Sampler:
    def __init__(self, net: Network, start: Start, options: Options) -> None:
        self._options = options
        self._widths = np.array(net.widths)
        self._tokens = start.tokens
        lowering = Lowering(options.weight_free, start.tokens, options.dtype)
        with options.scope():
            self._segments = lowering.segments(net)
            self._layer_zero = _layer_zero(start, net.width, lowering)

    def trace(self, draws: Any) -> Trace:
        """Run the draws that have these indices. JAX can trace this."""
        tokens, gradients = self._tokens, self._options.gradients
        keys, x, start = self._layer_zero(seed_words(self._options.seed), draws)
        readings, inputs, squares = [], [], []
        for pattern, numbers, first in self._segments:
            x, reading, kept = passes.forward(
                keys, x, numbers, np.uint32(first), pattern=pattern, tokens=tokens, keep_inputs=gradients
            )
            readings.append(reading)
            inputs.append(kept)
        kernel, d, cotangent_square = passes.last_layer(keys, x, np.uint32(len(self._widths)), tokens=tokens)
        for pattern, numbers, first in reversed(self._segments if gradients else []):
            d, square = passes.backward(
                keys, d, inputs.pop(), numbers, np.uint32(first), pattern=pattern, tokens=tokens
            )
            squares.append(square)
        return Trace(start, readings, squares[::-1], cotangent_square, kernel)

    def sample(self, draws: range, batch_size: int) -> Batch:
        """Run these draws, padded to the size that the passes are compiled for."""
        indices = np.arange(draws.start, draws.start + batch_size, dtype=np.uint32)
        with self._options.scope():
            trace = jax.tree.map(np.asarray, self.trace(indices))
        with np.errstate(all="ignore"):
            return self._convert(trace, len(draws))

    def _convert(self, trace: Trace, count: int) -> Batch:
        square, *distances = _join([_one_layer(trace.start), *trace.readings], count)
        log_q = _log(square)
        spoilt = np.logical_or.accumulate(np.isnan(log_q).any(-1), axis=1)
        log_q[spoilt] = np.nan
        one_minus_c, one_minus_token_c = jax.tree.map(
            lambda distance: np.where(spoilt, np.nan, np.minimum(distance, 2)), distances
        )
        overflowed = spoilt[:, -1]
        dead = (np.isneginf(log_q) & np.isfinite(log_q[:, :1])).any((1, 2))
        log_gain = None
        if self._options.gradients:
            squares = _join([*trace.gradient_squares, _one_layer(trace.cotangent_square)], count)
            log_norms = _log(squares) + np.log(self._widths)[:, None]
            log_gain = log_norms - log_norms[:, -1:]
            log_gain[overflowed] = np.nan
            overflowed = np.isnan(log_gain).any((1, 2))
            dead |= np.isneginf(log_gain[:, 0]).all(-1)
        # Exponents past ±10,000 are already far outside float64.
        exponent = np.nan_to_num(trace.kernel.exponent[:count]).clip(-10_000, 10_000).astype(np.int32)
        kernel = np.ldexp(trace.kernel.values[:count].astype(np.float64), exponent)
        return Batch(log_q, log_gain, one_minus_c, one_minus_token_c, kernel, dead & ~overflowed, overflowed)


def _layer_zero(start: Start, width: int, lowering: Lowering) -> Callable[..., tuple[Array, Scaled, Reading]]:
    if isinstance(start, GaussianStart):
        distance, token_c = start.one_minus_c, start.token_c
        squares = [distance * (2 - distance), 1 - token_c, max(1 + (start.tokens - 1) * token_c, 0)]
        return partial(
            passes.gaussian_layer,
            std=split([math.sqrt(start.q)], lowering.dtype),
            mixing=np.array([1 - distance, *np.sqrt(squares)], lowering.dtype),
            tokens=start.tokens,
            width=width,
        )
    data = start.inputs.reshape(start.examples * start.tokens, -1)
    weight_free = lowering.weight_free and can_skip_weights(start.read_in, data.shape[1], len(data))
    steps, numbers = replace(lowering, weight_free=weight_free).block((start.read_in,), data.shape[1])
    return partial(
        passes.read_in_layer,
        data=jax.device_put(split(data, lowering.dtype)),
        numbers=split(np.reshape(numbers, (-1, 1)), lowering.dtype),
        steps=steps,
        tokens=start.tokens,
    )


def _one_layer(tree: Any) -> Any:
    return jax.tree.map(lambda leaf: leaf[None], tree)


def _join(stretches: list[Any], count: int) -> Any:
    """Stretches of [layers, draws, ...] as one tree of [draws, layers, ...] in float64."""
    return jax.tree.map(
        lambda *parts: np.concatenate(parts, dtype=np.float64)[:, :count].swapaxes(0, 1), *stretches
    )


def _log(square: Scaled) -> Floats:
    logs = np.log(square.values) + math.log(2) * np.asarray(square.exponent)
    return np.where(logs == np.inf, np.nan, logs)
