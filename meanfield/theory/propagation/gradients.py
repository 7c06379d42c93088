"""The backward pass, over the record that the forward rules leave.

Squared gradient norms usually just multiply. Two things need more. Attention mixes tokens, so it needs the
cotangents' covariance between them. A stream that passes through several activations has gates that are
correlated within each unit, so it needs the cotangent's variance for each particle.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from meanfield.checks import Floats
from meanfield.theory.propagation.signal import Layout


class Step(NamedTuple):
    log_gain: Floats  # for each class of vectors
    units: Floats | float = (
        1.0  # each particle's factor on the cotangent, over √gain; 0 where units are mixed
    )
    overlap: Floats | float = 1.0  # each pair's factor on the cotangents' covariance, over √(gain × gain)
    attend: Callable[[Floats], Floats] | None = None  # maps the covariances [examples, tokens, tokens] back


class Skip(NamedTuple):
    scale: Floats | float
    direct: Floats  # the mean diagonal of the scaled branch's Jacobian
    steps: Sequence["Step | Skip"]


Record = Sequence[Step | Skip]


def log_gain(record: Record) -> Floats:
    total: Floats = np.zeros(1)
    for step in record:
        if isinstance(step, Step):
            total = total + step.log_gain
            continue
        apart = np.logaddexp(0, 2 * np.log(np.abs(step.scale)) + log_gain(step.steps))
        total = total + apart + np.log1p(np.maximum(2 * step.direct * np.exp(-apart), -1))
    return total


def by_layer(records: Sequence[Record], layout: Layout) -> Iterator[Floats]:
    """Each example's log gradient gain, from the last block's input back to layer 0."""
    total = np.zeros(layout.vector_class.max() + 1)
    for record in reversed(records):
        total = total + log_gain(record)
        yield total


def _pull_covariance(record: Record, layout: Layout, covariance: Floats) -> Floats:
    examples = range(len(covariance))
    kind = layout.vector_class[: len(covariance)]
    for step in reversed(record):
        if isinstance(step, Skip):
            direct = step.direct[kind][..., None] + step.direct[kind][:, None]
            covariance = (1 + direct) * covariance + step.scale**2 * _pull_covariance(
                step.steps, layout, covariance
            )
        elif step.attend:
            covariance = step.attend(covariance)
        else:
            root = np.exp(step.log_gain / 2)[kind]
            overlap = layout.per_pair(np.broadcast_to(step.overlap, len(layout.pairs.first)), diagonal=1)
            within = np.array([overlap[layout.example(n), layout.example(n)] for n in examples])
            covariance = covariance * within * root[..., None] * root[:, None]
    return covariance


def by_token_pair(records: Sequence[Record], layout: Layout) -> Iterator[Floats]:
    covariance: Floats = np.tile(np.eye(layout.tokens), (layout.distinct_examples, 1, 1))
    total = np.zeros(len(covariance))
    for record in reversed(records):
        covariance = _pull_covariance(record, layout, covariance)
        gain = np.trace(covariance, axis1=1, axis2=2) / layout.tokens
        total, covariance = total + np.log(gain), covariance / np.where(gain == 0, 1, gain)[:, None, None]
        yield total


def _pull_variance(record: Record, layout: Layout, variance: Floats) -> tuple[Floats, Floats]:
    """The cotangent comes back as a multiple of itself plus independent noise. Returns the two."""
    factor, noise = np.ones((1, 1)), np.zeros((1, 1))
    for step in reversed(record):
        if isinstance(step, Skip):
            inner_factor, inner_noise = _pull_variance(step.steps, layout, factor**2 * variance + noise)
            own, added = 1 + step.scale * inner_factor, step.scale**2 * inner_noise
        else:
            gain = np.exp(layout.per_vector(step.log_gain))[:, None]
            own, added = np.sqrt(gain) * step.units, np.zeros((1, 1))
            if not np.any(step.units):
                added = gain * np.mean(factor**2 * variance + noise, axis=1, keepdims=True)
        factor, noise = own * factor, own**2 * noise + added
    return factor, noise


def by_particle(records: Sequence[Record], layout: Layout) -> Iterator[Floats]:
    variance, total = np.ones((layout.vector_class.size, 1)), np.zeros(layout.vector_class.size)
    for record in reversed(records):
        factor, noise = _pull_variance(record, layout, variance)
        variance = factor**2 * variance + noise
        gain = variance.mean(axis=1)
        total, variance = total + np.log(gain), variance / np.where(gain == 0, 1, gain)[:, None]
        yield total
