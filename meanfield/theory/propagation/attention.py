"""Softmax attention at infinite head size and finite sequence length.

With X the tokens' coordinates, a head's logits are √S X Z Xᵀ for a standard normal Z, and A is their
softmax. The output's Gram matrix is w E[A C Aᵀ], where C = X Xᵀ. The expectation is sampled.

Backwards, with Γ the cotangents' Gram matrix, the value, query and key paths are uncorrelated and add up:

    Γ′ = w E[Aᵀ Γ A] + w S E[L C Lᵀ + Lᵀ C L]

L is the logits' cotangent: the softmax's derivative applied to a Gaussian matrix with covariance Γ ⊗ C.
"""

from functools import partial

import numpy as np
from scipy.special import softmax

from meanfield.checks import Floats
from meanfield.errors import AccuracyWarning, NoAnswerWarning, warn
from meanfield.layers import Attention
from meanfield.theory.propagation.gradients import Step
from meanfield.theory.propagation.signal import Layout, Signal, embed, gaussian_signal, squared_gaps

_MAX_LOGIT_SPREAD = 30


class _Tokens:
    """Vectors in coordinates where the longest has length 1."""

    def __init__(self, layer: Attention, log_q: Floats, distance: Floats, tokens: int) -> None:
        self.log_scale = float(np.nan_to_num(log_q.max(), neginf=0))
        centre, offsets = embed(np.exp((log_q - self.log_scale) / 2), distance)
        self.centre, self.offsets = centre, offsets.reshape(-1, tokens, len(centre))
        self.sharpness = np.sqrt(layer.qk_var) * np.exp(min(self.log_scale, 200))
        self._mask = np.triu(np.full((tokens, tokens), -np.inf if layer.causal else 0.0), 1)

    def logits(self, random: np.random.Generator, samples: int) -> tuple[Floats, Floats]:
        """[samples, examples, queries, keys]: the part that all queries share, and the rest."""
        half = random.standard_normal((samples // 2, 1, len(self.centre), len(self.centre)))
        keys = self.sharpness * np.concatenate([half, -half]) @ self.offsets.mT
        return self.centre[None] @ keys, self.offsets @ keys + self._mask


def _mean_gram(rows: Floats) -> Floats:
    """E[Y Yᵀ] from samples [samples, ..., coordinates] of Y."""
    flat = np.moveaxis(rows, 0, -2).reshape(-1, len(rows) * rows.shape[-1])
    return flat @ flat.T / len(rows)


def _forward(tokens: _Tokens, random: np.random.Generator, samples: int) -> tuple[Floats, Floats]:
    """The outputs' log mean squares, before the factor w, and their 1 - cosines."""
    shared, own = tokens.logits(random, samples)
    outputs = softmax(shared + own, axis=-1) @ tokens.offsets
    length = np.sqrt(np.mean(np.sum((tokens.centre + outputs) ** 2, axis=-1), axis=0)).ravel()
    if len(tokens.offsets) == 1 and abs(own).max() < 1:
        # Nearly equal rows of A differ by less than rounding, so form their differences directly.
        base, change = softmax(shared, axis=-1), np.expm1(own)
        total = (base * change).sum(axis=-1, keepdims=True)
        outputs = base * (change - total) / (1 + total) @ tokens.offsets
    gaps = squared_gaps(_mean_gram(outputs - outputs[:, :1, :1]))
    step = length[:, None] - length
    # Lengths are known only to rounding, which must not swamp a smaller gap.
    step = np.where(abs(step) < 1e-15 * length, 0, step)
    distance = np.maximum(gaps - step**2, 0) / (2 * np.outer(length, length))
    return tokens.log_scale + 2 * np.log(length), distance


def _backward(
    layer: Attention, tokens: _Tokens, random: np.random.Generator, samples: int, covariance: Floats
) -> Floats:
    offsets = tokens.offsets[0]
    if tokens.sharpness * np.linalg.norm(offsets, axis=1).max() > _MAX_LOGIT_SPREAD:
        warn(
            "Attention's softmax is saturated, so its mean gradient comes from rare ties and the theory "
            "has no reliable value: grad_gain is NaN below that layer. Measure it with simulate.",
            NoAnswerWarning,
        )
        return np.full(covariance.shape, np.nan)
    if not np.isfinite(covariance).all():
        return np.full(covariance.shape, np.nan)
    weights = softmax(np.add(*tokens.logits(random, samples))[:, 0], axis=-1)
    sizes, directions = np.linalg.eigh(covariance)
    root = directions * np.sqrt(np.maximum(sizes, 0))
    pulled = root @ random.standard_normal((len(weights), *offsets.shape)) @ offsets.T
    logits = tokens.sharpness * weights * (pulled - (weights * pulled).sum(axis=-1, keepdims=True))
    paths = weights.mT @ root, logits @ offsets, logits.mT @ (tokens.centre + offsets)
    return layer.vo_var * np.sum([_mean_gram(path) for path in paths], axis=0)


def attend(
    layer: Attention, signal: Signal, layout: Layout, random: np.random.Generator, effort: float
) -> tuple[Signal, Step]:
    """`effort` is about the number of logits to sample."""
    log_q, distance = layout.per_vector(signal.log_q), layout.per_pair(signal.distance)
    if np.isnan(log_q).any():
        return signal._replace(log_q=signal.log_q * np.nan), Step(signal.log_q * np.nan)
    samples = int(np.clip(effort / len(log_q) ** 2, 16, 4096))
    new_log_q, new_distance = _forward(_Tokens(layer, log_q, distance, layout.tokens), random, samples)
    new_distances = layout.pair_means(new_distance)

    def alone(number: int) -> _Tokens:
        part = layout.example(number)
        log_q, distance = layout.per_vector(signal.log_q), layout.per_pair(signal.distance)
        return _Tokens(layer, log_q[part], distance[part, part], layout.tokens)

    # Tokens that have collapsed far below the distance between examples must be resolved by themselves.
    is_within = layout.token_pair_counts > 0
    if np.max(new_distances, where=is_within, initial=0) < 1e-8 * np.nanmax(new_distances, initial=0) or (
        not layer.causal and np.max(signal.distance, where=is_within, initial=0) < 1e-6
    ):
        for number in range(len(layout.vector_class)):
            part = layout.example(number)
            new_distance[part, part] = _forward(alone(number), random, samples)[1]
        new_distances = layout.pair_means(new_distance)

    between = layout.example_pairs[2]
    apart = signal.distance[between].max(axis=1)
    new_distances[
        between[(apart == 0) & (np.ptp(layout.pairs.ends(signal.log_q), axis=0)[between] == 0).all(axis=1)]
    ] = 0
    if ((apart > 0) & (apart < 1e-11 * np.nanmax(signal.distance, initial=0))).any():
        warn(
            "Attention cannot resolve examples this much closer than their tokens: 1 - c is unreliable.",
            AccuracyWarning,
        )

    def pull_back(covariances: Floats) -> Floats:
        back = partial(_backward, layer, random=random, samples=samples)
        return np.array([back(alone(n), covariance=covariance) for n, covariance in enumerate(covariances)])

    top = np.nan_to_num(new_log_q.max(), neginf=0)
    log_q = np.log(layer.vo_var) + top + np.log(layout.vector_means(np.exp(new_log_q - top)))
    return gaussian_signal(log_q, new_distances), Step(np.zeros(len(log_q)), units=0.0, attend=pull_back)
