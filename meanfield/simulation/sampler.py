"""A network and its start, ready to be sampled a batch of draws at a time."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import numpy as np
from jax import Array

from meanfield.network import Network
from meanfield.simulation import passes
from meanfield.simulation.measures import Reading
from meanfield.simulation.options import Options
from meanfield.simulation.program import Lowering, can_skip_weights
from meanfield.simulation.randomness import seed_words
from meanfield.simulation.scaled import Scaled, split
from meanfield.simulation.summary import Summary, summarise
from meanfield.start import GaussianStart, Start


class Sampler:
    def __init__(self, net: Network, start: Start, options: Options) -> None:
        self._options = options
        self._depth = net.depth
        self._tokens = start.tokens
        lowering = Lowering(options.weight_free, start.tokens, options.dtype)
        with options.scope():
            self._segments = lowering.segments(net)
            self._layer_zero = _layer_zero(start, net.width, lowering)

    def trace(self, draws: Any) -> Summary:
        """Run the draws that have these indices. JAX can trace this."""
        tokens, gradients = self._tokens, self._options.gradients
        keys, x, start = self._layer_zero(seed_words(self._options.seed), draws)
        readings, inputs, norms = [], [], []
        for pattern, numbers, first in self._segments:
            x, reading, kept = passes.forward(
                keys, x, numbers, np.uint32(first), pattern=pattern, tokens=tokens, keep_inputs=gradients
            )
            readings.append(reading)
            inputs.append(kept)
        kernel, d, output_norm = passes.last_layer(keys, x, np.uint32(self._depth + 1), tokens=tokens)
        for pattern, numbers, first in reversed(self._segments if gradients else []):
            d, norm = passes.backward(
                keys, d, inputs.pop(), numbers, np.uint32(first), pattern=pattern, tokens=tokens
            )
            norms.append(norm)
        return summarise(start, readings, kernel, (norms[::-1], output_norm) if gradients else None)

    def sample(self, draws: range, batch_size: int) -> Summary:
        """Run these draws, padded to the size that the passes are compiled for, and fetch the results."""
        indices = np.arange(draws.start, draws.start + batch_size, dtype=np.uint32)
        with self._options.scope():
            return jax.tree.map(lambda leaf: leaf[: len(draws)], jax.device_get(self.trace(indices)))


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
