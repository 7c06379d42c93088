"""Rectifiers and the sine, whose expectations are known exactly."""

import numpy as np
from scipy.special import exprel, hyp0f1

from meanfield.checks import Floats
from meanfield.integrals.gaussian import Integrals
from meanfield.integrals.moments import Moments
from meanfield.integrals.shape import Shape, Slopes


def rectifier_loss(one_minus_c: Floats) -> Floats:
    """The fraction by which |x| shrinks 1 - c. A rectifier shrinks it by its `bend` times this."""
    angle = 2 * np.arcsin(np.sqrt(one_minus_c / 2))
    # (2/π)(sin θ - θ cos θ) / (1 - cos θ), in a form that does not cancel at small θ
    return 4 / (3 * np.pi) * angle * hyp0f1(2.5, -(angle**2) / 4) / np.sinc(angle / (2 * np.pi)) ** 2


class Rectifier(Integrals):
    """A straight line on each side of the origin: linear, ReLU, leaky ReLU, |x|."""

    def __init__(self, shape: Shape, slopes: Slopes) -> None:
        super().__init__(shape)
        self.slopes = slopes

    def moments(self, q: Floats) -> Moments:
        (left, right), base = self.slopes, self.slopes.mean_square
        zero = np.zeros_like(q)
        return Moments(
            mean=(right - left) * np.sqrt(q / (2 * np.pi)),
            square=base * q,
            near_excess=zero,
            far_excess=zero,
            rise=zero + base,
            slope_square=zero + base,
            mean_slope=zero + (left + right) / 2,
            residual=zero + base * self.slopes.bend,
            margin=zero,
            rise_scale=zero + base,
            slope_scale=zero + np.sqrt(base),
            reach=zero + 9,
            value_error=zero,
            slope_error=zero,
        )

    def _sample_patch(self, y: Floats, t: Floats) -> tuple[Floats, float]:
        values = self.slopes.mean_square * self.slopes.bend * (1 - rectifier_loss(t**2))
        return np.tile(values, (len(y), 1)), 0.0

    def _distance(self, y1: Floats, y2: Floats, one_minus_c: Floats) -> Floats:
        return one_minus_c * (1 - self.slopes.bend * rectifier_loss(one_minus_c))


class Sine(Integrals):
    """Closed forms from q = 1 up, where quadrature would be slow. Below that they would cancel."""

    def _largest_tabulated_q(self) -> float:
        return np.inf

    def moments(self, q: Floats) -> Moments:
        decay, ratio, zero = np.exp(-q), exprel(-2 * np.minimum(q, 1e300)), np.zeros_like(q)
        square, steepness = -np.expm1(-q) * (1 + decay) / 2, (1 + decay**2) / 2
        exact = Moments(
            mean=zero,
            square=square,
            near_excess=ratio - 1,
            far_excess=ratio,
            rise=decay**2,
            slope_square=steepness,
            mean_slope=np.sqrt(decay),
            residual=ratio - decay,
            margin=steepness - ratio,
            rise_scale=decay**2 + 1e-3 * ratio,
            slope_scale=np.sqrt(ratio),
            reach=zero + 9,
            value_error=zero,
            slope_error=zero,
        )
        fields = np.array(exact)
        fields[:, q < 1] = super().moments(q[q < 1])
        return Moments(*fields)

    def _sample_patch(self, y: Floats, t: Floats) -> tuple[Floats, float]:
        if y.min() < 0:
            return super()._sample_patch(y, t)
        q, distance = np.exp(y)[:, None], t**2
        return (1 + np.exp(-q * (2 - distance))) * exprel(-q * distance) / 2 - np.exp(-q), 0.0

    def _unequal_distance(self, q: Floats, one_minus_c: Floats) -> Floats:
        if q.max() < 1:
            return super()._unequal_distance(q, one_minus_c)
        # The cosine is sinh(c m) / √(sinh q1 sinh q2), with m = √(q1 q2).
        middle, distance = np.sqrt(q[0]) * np.sqrt(q[1]), np.minimum(one_minus_c, 2 - one_minus_c)
        ratio = np.expm1(-2 * middle * (1 - distance)) / np.sqrt(np.expm1(-2 * q).prod(axis=0))
        log_cosine = np.log(abs(ratio)) - middle * distance - (np.sqrt(q[0]) - np.sqrt(q[1])) ** 2 / 2
        return np.where(one_minus_c <= 1, -np.expm1(log_cosine), 1 + np.exp(log_cosine))

    def log_rise(self, y: Floats) -> Floats:
        return -2 * np.exp(y)

    def log_slope_product(self, y: Floats, one_minus_c: Floats, tabulated: Floats) -> Floats:
        q = np.exp(y)
        return np.logaddexp(-q * one_minus_c, -q * (2 - one_minus_c)) - np.log(2)
