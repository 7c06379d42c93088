"""The curve on which chi = 1, and the boundary of the ordered phase, from an activation's tables."""

from collections.abc import Callable
from functools import lru_cache, partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from meanfield.checks import Floats
from meanfield.integrals.closed_forms import Rectifier
from meanfield.integrals.gaussian import Integrals
from meanfield.integrals.profile import LOG_Q_LIMIT, Profile
from meanfield.roots import level_crossings, turning_points, zeros
from meanfield.theory import variance
from meanfield.theory.phases import CRITICAL_BAND, final_log_q, gradient_factor

Flags = NDArray[np.bool_]


class Line(NamedTuple):
    weight_var: Floats
    bias_var: Floats
    q: Floats
    variance_slope: Floats
    stable: Flags


def critical_bias(profile: Profile, y: Floats) -> Floats:
    """The bias variance that makes y critical, q - F/S. It is negative where none does."""
    return np.exp(y) * (profile.margin(y) / profile.slope_square(y))


def fold_bias(profile: Profile, y: Floats) -> Floats:
    """The bias variance at which fixed points are born or die at y, q - F/F′."""
    return np.exp(y) * (profile.excess.derivative(y) / profile.rise(y))


def _slope_less_one(profile: Profile, y: Floats) -> Floats:
    """On the critical line, F′/S - 1."""
    return (profile.excess.derivative(y) - profile.margin(y)) / profile.slope_square(y)


def _slope_noise(integrals: Integrals) -> float:
    return max(1e3 * integrals.shape.precision, 1e-8 * integrals.profile.has_dead_zone)


@lru_cache(maxsize=128)
def _turns(curve: Callable[[Profile, Floats], Floats], profile: Profile) -> Floats:
    return turning_points(partial(curve, profile), profile.grid, 1e-4)


def _crossings(curve: Callable[[Profile, Floats], Floats], profile: Profile, bias_var: Floats) -> Floats:
    return level_crossings(partial(curve, profile), profile.grid, _turns(curve, profile), bias_var)


def points_at(integrals: Integrals, y: Floats) -> Line:
    """The critical line at these log variances, whatever the sign of its bias there."""
    profile = integrals.profile
    is_zero = y == -np.inf
    steepness = np.where(is_zero, profile.near_base, profile.slope_square(y))
    finite = np.maximum(y, -LOG_Q_LIMIT / 4)
    less_one = _slope_less_one(profile, finite)
    # At q = 0 the slope is 1 and the next order decides. At a marginal point one side moves away.
    size = abs(profile.margin(finite) / steepness)
    stable = (less_one < -_slope_noise(integrals) * size) | (size == 0) & (less_one == 0)
    slope = np.where(
        abs(less_one) < 0.3,
        1 + less_one,
        np.sign(profile.rise(y) + 1e-300) * np.exp(integrals.log_rise(y)) / steepness,
    )
    bias = np.where(is_zero, 0, critical_bias(profile, y))
    return Line(1 / steepness, bias, np.exp(y), np.where(is_zero, 1, slope), stable)


def all_critical_log_q(integrals: Integrals, bias_var: Floats) -> Floats:
    """[candidates, len(bias_var)]: every critical fixed point at each bias, ascending, padded with NaN."""
    profile = integrals.profile
    if integrals.shape.is_steep:
        return np.full((1, len(bias_var)), np.nan)
    if isinstance(integrals, Rectifier):
        return np.where(bias_var == 0, 0.0, np.nan)[None]
    origin = np.where((bias_var == 0) & (profile.near_base > 0), -np.inf, np.nan)
    found = _crossings(critical_bias, profile, bias_var)
    # Underflow makes the curve touch 0 far outside the table.
    found[(bias_var == 0) & ((found < profile.low) | (found > profile.high))] = np.nan
    return np.vstack([origin, found])


def preferred_log_q(integrals: Integrals, bias_var: Floats) -> Floats:
    """At each bias, the stable critical point of smallest q; failing that, the smallest; or NaN."""
    y = all_critical_log_q(integrals, bias_var)
    rank = np.where(np.isnan(y), 2, 1 - points_at(integrals, y).stable)
    return y[rank.argmin(axis=0), np.arange(len(bias_var))]


def marginal_log_q(integrals: Integrals) -> Floats:
    profile = integrals.profile
    if integrals.shape.is_steep:
        return np.empty(0)
    grid = profile.grid[(profile.grid >= profile.low) & (profile.grid <= profile.high)]
    y = zeros(
        lambda y: profile.rise(y) / profile.slope_square(y) - 1,
        grid,
        _slope_noise(integrals) + 0 * grid,
    )
    return y[critical_bias(profile, y) >= 0]


def bisect_boundary(
    has_ended: Callable[[Floats], Flags], low: Floats, high: Floats, steps: int = 48
) -> Floats:
    for _ in range(steps):
        middle = (low + high) / 2
        ended = has_ended(middle)
        low, high = np.where(ended, low, middle), np.where(ended, middle, high)
    return (low + high) / 2


def boundary(integrals: Integrals, bias_var: Floats, q0: float) -> Floats:
    """The smallest weight variance at which the ordered or vanishing phase ends, without dropout.

    The phase can change only on the critical line, at a fold, where q0 is itself fixed, or where 0 or
    infinity changes stability. So it is enough to look once between each two such weight variances.
    """
    profile, zero = integrals.profile, np.zeros(len(bias_var))
    folds = _crossings(fold_bias, profile, bias_var)
    fixed = np.vstack([folds, zero + np.log(q0), zero - LOG_Q_LIMIT, zero + LOG_Q_LIMIT])
    candidates = np.vstack([
        (1 - bias_var * np.exp(-fixed)) / profile.ratio(fixed),
        points_at(integrals, all_critical_log_q(integrals, bias_var)).weight_var,
    ])  # fmt: skip
    is_sensible = (candidates > 1e-100) & (candidates < 1e100)
    candidates = np.sort(np.vstack([zero, np.where(is_sensible, candidates, np.inf), zero + np.inf]), axis=0)
    candidates = candidates[: np.isfinite(candidates).sum(axis=0).max() + 1]
    between = np.minimum((candidates[:-1] + candidates[1:]) / 2, 2 * candidates[:-1] + (candidates[:-1] == 0))

    def has_ended(weight_var: Floats) -> Flags:
        weight, bias = (
            array.ravel() for array in np.broadcast_arrays(np.minimum(weight_var, 1e100), bias_var)
        )
        y = final_log_q(integrals, weight, bias, np.full(len(weight), q0))
        return ((y == np.inf) | (gradient_factor(integrals, y, weight) >= 1 - CRITICAL_BAND)).reshape(
            weight_var.shape
        )

    ended = np.vstack([has_ended(between), zero == 0])
    first, column = ended.argmax(axis=0), np.arange(len(bias_var))
    result = candidates[first, column]
    if not variance.is_monotonic(profile):  # a first step onto an unstable point is one more way to change
        is_early = has_ended(result * (1 - 1e-6)) & (first > 0)
        is_late = ~has_ended(result * (1 + 1e-6)) & np.isfinite(result)
        if (is_early | is_late).any():
            low, high = (
                between[np.maximum(first - 1, 0), column],
                between[np.minimum(first, len(between) - 1), column],
            )
            result = np.where(is_early | is_late, bisect_boundary(has_ended, low, high), result)
    return result
