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


class GateTurn(NamedTuple):
    """How an activation acts on a unit cotangent, split along the signal and across it.

    Gains are relative to E[φ′²]. The part across the signal adds two correlated Gaussian terms: one along
    the layer's input, and one to the gain.
    """

    carry: Values
    gain_along: Values
    gain_across: Values
    radial_std: Values
    cross_shared: Values
    cross_own: Values

    def pull(self, cosine: Floats, stretch: Floats, noise: Floats, normals: Floats) -> tuple[Floats, Floats]:
        """The new cotangent's component along the input, and its squared norm."""
        sine = np.sqrt(1 - cosine**2)
        cross = self.cross_shared * normals[0] + self.cross_own * normals[1]
        gain = cosine**2 * self.gain_along + sine**2 * self.gain_across * noise + 2 * cosine * sine * cross
        return cosine * self.carry * stretch + sine * self.radial_std * normals[0], gain


class DenseTurn(NamedTuple):
    """The same for a dense layer, whose bias hides part of the signal's direction."""

    carry: Values
    radial_std: Values
    gain_across: Values
    rigidity: Values  # 1 if the layer keeps a cotangent's norm, and 0 for independent weights

    def pull(self, cosine: Floats, stretch: Floats, noise: Floats, normals: Floats) -> tuple[Floats, Floats]:
        radial = cosine * self.carry * stretch + self.radial_std * normals[0]
        return radial, radial**2 + (1 - self.rigidity * radial**2) * self.gain_across * noise


class Step(NamedTuple):
    """Each field has one value for each entering q, or one for all.

    The gain is that of a cotangent in a random direction. `turn` describes any other.
    """

    log_mean_q: Floats  # the log of the mean of the output's q
    q_noise: LogNoise
    log_mean_gain: Values
    gain_noise: LogNoise
    correlation: Values  # between the two noises
    turn: GateTurn | DenseTurn
    q_law: tuple[Floats, Floats] | None = None  # the values of `q_noise` and their weights, at a neck


def chi_square_noise(freedom: Values) -> LogNoise:
    shape = np.divide(freedom, 2)
    return LogNoise(digamma(shape) - np.log(shape), zeta(2, shape), -2 * zeta(3, shape))


def _projection_noise(kept: int, total: int) -> LogNoise:
    """For the squared length of a random unit vector's first `kept` coordinates, if that is not all."""
    part, whole = chi_square_noise(min(kept, total)), chi_square_noise(total)
    return LogNoise(*(np.array(part) - np.array(whole)))


def _noise_from_moments(var: Floats, third: Floats) -> LogNoise:
    """Right to second order in `var`. The clipping keeps it finite where that expansion fails."""
    var = np.maximum(var, _TINY)
    bounded = np.minimum(var, 4)
    lean = (third / var).clip(-1, 1 + 2 * bounded)
    log_var = zeta(2, 1 / bounded) / (1 - (2 * bounded - lean).clip(-0.5, 0.4))
    log_third = (log_var * (lean - 3 * bounded)).clip(-2 * log_var**1.5, 2 * log_var**1.5)
    return LogNoise(-log_var / 2 - log_third / 6, log_var, log_third)


def _layer_average(
    var: Floats, lag: Floats, third: Floats, bend: Floats, width: int
) -> tuple[Floats, LogNoise]:
    """The shift in the log of a mean over units that lie on a sphere, and its noise."""
    shift = -(bend / (width + 2)).clip(-0.5, 0.5)
    size = width + (lag / np.maximum(var, _TINY)).clip(-width / 4, 4 * width)
    return shift, _noise_from_moments(var / size * np.exp(-2 * shift), third / (size * (size + 2)))


def activation_step(unit: UnitMoments, width: int, log_q: Floats) -> Step:
    q_shift, q_noise = _layer_average(
        unit.square_var, unit.square_lag, unit.square_third, unit.square_bend, width
    )
    gain_shift, gain_noise = _layer_average(
        unit.gate_var, unit.gate_lag, unit.gate_third, unit.gate_bend, width
    )
    covariance = unit.overlap - 2 * unit.square_rise * unit.gate_rise
    correlation = covariance / np.sqrt(np.maximum(unit.square_var, _TINY) * np.maximum(unit.gate_var, _TINY))
    return Step(
        log_q + unit.log_ratio + q_shift,
        q_noise,
        unit.log_slope_square + gain_shift,
        gain_noise,
        correlation.clip(-1, 1),
        _gate_turn(unit, width),
    )


def _gate_turn(unit: UnitMoments, width: int) -> GateTurn:
    across, along, carry = max(width - 1, 1), 1 + unit.overlap, unit.carry
    radial_var = np.maximum(1 + 2 * unit.gate_rise - carry**2, _TINY)
    cross_var = np.maximum(unit.gated_square - along**2, _TINY)
    shared = ((unit.gated_rise - along * carry) / np.sqrt(radial_var * cross_var)).clip(-1, 1)
    return GateTurn(
        carry=carry,
        gain_along=along,
        gain_across=np.maximum(1 - unit.overlap / across, 0.1),
        radial_std=np.sqrt(radial_var / across),
        cross_shared=np.sqrt(cross_var / across) * shared,
        cross_own=np.sqrt(cross_var / across * (1 - shared**2)),
    )


def dense_step(layer: Dense, fan_in: int, log_q: Floats) -> Step:
    width, log_weight_var = layer.width or fan_in, float(np.log(layer.weight_var))
    log_mean_q = log_signal = log_q + log_weight_var
    signal: Values = 1.0  # the share of the output's q that is not bias
    if layer.bias_var:
        log_mean_q = np.logaddexp(log_signal, np.log(layer.bias_var))
        signal = np.exp(log_signal - log_mean_q)
    if layer.weights != "orthogonal":
        q_noise, gain_noise, rigidity = chi_square_noise(width), chi_square_noise(fan_in), 0.0
    else:
        q_noise, gain_noise = _projection_noise(width, fan_in), _projection_noise(fan_in, width)
        rigidity = min(fan_in / width, 1)
        if layer.bias_var:
            q_noise = _biased_projection_noise(np.asarray(signal), width, max(fan_in, width))
    turn = DenseTurn(
        carry=np.sqrt(signal * width / fan_in),
        radial_std=np.sqrt((1 - signal) / fan_in),
        gain_across=(fan_in - 1) / max(fan_in - rigidity, _TINY),
        rigidity=rigidity,
    )
    return Step(log_mean_q, q_noise, log_weight_var, gain_noise, 0.0, turn)


def _biased_projection_noise(signal: Floats, kept: int, total: int) -> LogNoise:
    """A non-central chi-square, whose centre is itself a random projection."""
    var = 2 * (total - kept) / (kept * (total + 2))
    third = 4 * var * (total - 2 * kept) / (kept * (total + 4))
    bias = 1 - signal
    return _noise_from_moments(
        signal**2 * var + 2 * bias * (1 + signal) / kept,
        signal**3 * third + 12 * signal**2 * bias * var / kept + 8 * bias**2 * (1 + 2 * signal) / kept**2,
    )
