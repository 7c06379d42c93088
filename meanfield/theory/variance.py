"""Fixed points of the variance map, solved on an activation's tables in y = log q.

The gap `q′ - q` is monotonic between folds, the points where the map's slope is 1. Its sign at the folds
therefore brackets every root, and shows which one an iteration would meet.
"""

from functools import lru_cache

import numpy as np

from meanfield.checks import Floats
from meanfield.integrals.profile import LOG_Q_LIMIT, Profile
from meanfield.roots import Selection, falling_root, level_crossings, turning_points

_ROUNDING = 4 * np.finfo(float).eps
_TRUE_STEPS = 100


def lead(weight_var: Floats, base: Floats | float) -> Floats:
    """`weight_var * base - 1`, or 0 within rounding, so that 2 / (1 + slope²) is critical for leaky ReLU."""
    value = weight_var * base - 1
    return np.where(abs(value) <= _ROUNDING, 0.0, value)


def growth(profile: Profile, y: Floats, weight_var: Floats, bias_var: Floats) -> tuple[Floats, Floats]:
    """q′/q - 1, with 0 where its terms cancel to rounding error, and the size of those terms."""
    terms = lead(weight_var, profile.base(y)), weight_var * profile.excess(y), bias_var * np.exp(-y)
    total, size = terms[0] + terms[1] + terms[2], abs(terms[0]) + abs(terms[1]) + terms[2]
    return np.where(abs(total) <= np.minimum(2 * _ROUNDING, 1e-6 * size), 0.0, total), size


def slope_less_one(profile: Profile, y: Floats, weight_var: Floats, bias_var: Floats) -> Floats:
    """At a fixed point, the map's slope minus 1, without cancellation."""
    return weight_var * profile.excess.derivative(y) - bias_var * np.exp(-y)


@lru_cache(maxsize=64)
def _inflections(profile: Profile) -> Floats:
    return turning_points(profile.rise, profile.grid, 1e-11)


@lru_cache(maxsize=64)
def is_monotonic(profile: Profile) -> bool:
    return bool((profile.rise(profile.grid) >= -1e-10 * profile.ratio(profile.grid)).all())


def knots(profile: Profile, weight_var: Floats) -> Floats:
    """[knots, len(weight_var)]: both ends of the range and the folds, ascending, with NaN for absent ones."""
    folds = level_crossings(profile.rise, profile.grid, _inflections(profile), 1 / weight_var)
    ends = np.full((1, len(weight_var)), LOG_Q_LIMIT)
    return np.vstack([-ends, folds[~np.isnan(folds).all(axis=1)], ends])


def root_between(
    profile: Profile,
    weight_var: Floats,
    bias_var: Floats,
    low: Floats,
    high: Floats,
    start: Floats,
    sign: int = 1,
) -> Floats:
    """The fixed point in each bracket, where `sign` is that of the growth at the low end."""

    def log_growth(y: Floats, which: Selection) -> tuple[Floats, Floats]:
        weight, bias_share = weight_var[which], bias_var[which] * np.exp(-y)
        value = lead(weight, profile.base(y)) + weight * profile.excess(y) + bias_share
        slope = (weight * profile.excess.derivative(y) - bias_share) / (1 + value)
        return sign * np.log1p(np.maximum(value, -1)), sign * slope

    return falling_root(log_growth, low, high, start)


def settle(profile: Profile, weight_var: Floats, bias_var: Floats, start: Floats) -> Floats:
    """Where iteration from y = `start` ends; ±inf if q runs off. Flat arrays, with `weight_var` > 0.

    The slope at a fixed point is never below -1/2, so an orbit cannot cycle around one.
    """
    y = np.clip(start, -LOG_Q_LIMIT, LOG_Q_LIMIT)
    if not is_monotonic(profile):  # a step can then jump over fixed points, so take the first ones for real
        for _ in range(_TRUE_STEPS):
            y = np.clip(
                y + np.log1p(np.maximum(growth(profile, y, weight_var, bias_var)[0], -1)),
                -LOG_Q_LIMIT,
                LOG_Q_LIMIT,
            )
    direction = np.sign(growth(profile, y, weight_var, bias_var)[0])
    distinct, index = np.unique(weight_var, return_inverse=True)
    points = knots(profile, distinct)
    weight_share = lead(distinct, profile.base(points)) + distinct * profile.excess(points)
    # `take` keeps each knot's row contiguous, which indexing does not, and the reductions below are quicker.
    weight_share, inverse_q, points = np.take([weight_share, np.exp(-points), points], index, axis=2)
    values = weight_share + inverse_q * bias_var
    high = np.where((points > y) & (values < 0), points, np.inf).min(axis=0)
    low = np.where((points < y) & (values > 0), points, -np.inf).max(axis=0)
    # Passed knots narrow the bracket from the other side.
    from_below = np.maximum(y, np.where(points < high, points, -np.inf).max(axis=0))
    from_above = np.minimum(y, np.where(points > low, points, np.inf).min(axis=0))
    is_rising = direction > 0
    low, high = np.where(is_rising, from_below, low), np.where(is_rising, high, from_above)
    result = np.where(direction == 0, y, np.where(is_rising, np.inf, -np.inf))
    which = np.flatnonzero((direction != 0) & np.isfinite(low) & np.isfinite(high))
    low, high = low[which], high[which]
    result[which] = root_between(
        profile, weight_var[which], bias_var[which], low, high, np.clip(0, low, high)
    )
    return result
