"""What one layer of finite width does to log q and to the log gradient gain, given the q that enters it.

A dense layer's output points in a uniformly random direction in both ensembles, so its length is all that
later layers see of the past. That makes log q a Markov chain, and the log gain a sum along its path.
"""

from typing import NamedTuple

import numpy as np
from scipy.special import digamma, zeta

from meanfield.checks import Floats
from meanfield.layers import Dense
from meanfield.theory.fluctuations.moments import UnitMoments

Values = Floats | float

_TINY = 1e-30


class LogNoise(NamedTuple):
    """The first three cumulants of the log of a random factor whose mean is 1."""

    mean: Values
    var: Values
    third: Values


class Step(NamedTuple):
    """Each field has one value for each entering q, or one for all.

    The radial excess of a cotangent is `width × cos² − 1`, for its angle with the signal: 0 on average for
    a random direction. Going back through the layer turns an excess e into `radial_source + radial_decay × e`.
    """

    log_mean_q: Floats  # the log of the mean of the output's q
    q_noise: LogNoise
    log_mean_gain: Values
    gain_noise: LogNoise
    correlation: Values = 0.0  # between the two noises
    radial_source: Values = 0.0
    radial_decay: Values = 1.0
    radial_gain: Values = 0.0  # the relative change of the gain for each unit of excess at the output


def chi_square_noise(freedom: Values) -> LogNoise:
    shape = np.divide(freedom, 2)
    return LogNoise(digamma(shape) - np.log(shape), zeta(2, shape), -2 * zeta(3, shape))


def _projection_noise(kept: int, total: int) -> LogNoise:
    """For the squared length of a random unit vector's first `kept` coordinates, if that is not all."""
    part, whole = chi_square_noise(min(kept, total)), chi_square_noise(total)
    return LogNoise(*np.subtract(part, whole))


def _noise_from_moments(var: Floats, third: Floats) -> LogNoise:
    """Right to second order in `var`. The clipping keeps it finite where that expansion fails."""
    var = np.maximum(var, _TINY)
    bounded = np.minimum(var, 4)
    lean = (third / var).clip(-1, 1 + 2 * bounded)
    log_var = zeta(2, 1 / bounded) * np.exp((2 * bounded - lean).clip(-0.5, 0.5))
    log_third = (log_var * (lean - 3 * bounded)).clip(-2 * log_var**1.5, 2 * log_var**1.5)
    return LogNoise(-log_var / 2 - log_third / 6, log_var, log_third)


def activation_step(unit: UnitMoments, width: int, log_q: Floats) -> Step:
    size = width + 2  # on a sphere, this makes a rectifier's variances exact
    square_var, gate_var = np.maximum(unit.square_var, _TINY), np.maximum(unit.gate_var, _TINY)
    covariance = unit.overlap - 2 * unit.square_rise * unit.gate_rise
    return Step(
        log_mean_q=log_q + unit.log_ratio - (unit.square_bend / size).clip(-1, 1),
        q_noise=_noise_from_moments(square_var / size, unit.square_third / (size * (size + 2))),
        log_mean_gain=unit.log_slope_square - (unit.gate_bend / size).clip(-1, 1),
        gain_noise=_noise_from_moments(gate_var / size, unit.gate_third / (size * (size + 2))),
        correlation=(covariance / np.sqrt(square_var * gate_var)).clip(-1, 1),
        radial_source=2 * unit.gate_rise,
        radial_decay=unit.square_rise**2 * np.exp(np.minimum(unit.log_ratio - unit.log_slope_square, 300)),
        radial_gain=unit.overlap / size,
    )


def dense_step(layer: Dense, fan_in: int, log_q: Floats) -> Step:
    width, log_weight_var = layer.width or fan_in, float(np.log(layer.weight_var))
    log_mean_q = log_signal = log_q + log_weight_var
    signal: Values = 1.0  # the share of the output's q that is not bias
    if layer.bias_var:
        log_mean_q = np.logaddexp(log_signal, np.log(layer.bias_var))
        signal = np.exp(log_signal - log_mean_q)
    if layer.weights != "orthogonal":
        q_noise, gain_noise, free_share = chi_square_noise(width), chi_square_noise(fan_in), 1 / fan_in
    else:
        q_noise, gain_noise = _projection_noise(width, fan_in), _projection_noise(fan_in, width)
        free_share = max(1 / fan_in - 1 / width, 0)
        if layer.bias_var:
            q_noise = _biased_projection_noise(np.asarray(signal), width, max(fan_in, width))
    return Step(
        log_mean_q, q_noise, log_weight_var, gain_noise, radial_decay=signal, radial_gain=signal * free_share
    )


def _biased_projection_noise(signal: Floats, kept: int, total: int) -> LogNoise:
    """A non-central chi-square, whose centre is itself a random projection."""
    var = 2 * (total - kept) / (kept * (total + 2))
    third = 4 * var * (total - 2 * kept) / (kept * (total + 4))
    bias = 1 - signal
    return _noise_from_moments(
        signal**2 * var + 2 * bias * (1 + signal) / kept,
        signal**3 * third + 12 * signal**2 * bias * var / kept + 8 * bias**2 * (1 + 2 * signal) / kept**2,
    )
