"""Root finding for many problems at once."""

import itertools
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from meanfield.checks import Floats
from meanfield.quadrature import Indices

Function = Callable[[Floats], Floats]
Selection = Indices | slice

_MAX_STEPS = 200


def falling_root(
    function: Callable[[Floats, Selection], tuple[Floats, Floats]], low: Floats, high: Floats, start: Floats
) -> Floats:
    """Where each function falls through zero between `low` and `high`, by Newton steps held in the bracket.

    `function(x, which)` gives the values and slopes of the problems `which`. A problem stops when the
    error that its last two steps predict is below 1e-14, so x should be a logarithm or of order 1.
    """
    root = np.array(start, dtype=float)
    x, left = root.copy(), np.arange(len(root))
    last_step, last_newton = np.full(len(root), np.inf), np.zeros(len(root))
    with np.errstate(all="ignore"):
        for steps in range(_MAX_STEPS):
            if not len(left):
                break
            value, slope = function(x, left if len(left) < len(root) else slice(None))
            low, high = np.where(value > 0, x, low), np.where(value > 0, high, x)
            target = x - np.where(value == 0, 0, value / slope)
            is_newton = (target >= low) & (target <= high)
            if steps > 8:  # a crawl or a cycle
                is_newton &= abs(target - x) <= 0.7 * last_step
            target = np.where(is_newton, target, (low + high) / 2)
            last_step = abs(target - x)
            done = (last_step <= 1e-14) | (is_newton & (last_step**2 <= 1e-14 * np.minimum(last_newton, 1)))
            x, last_newton = target, last_step * is_newton
            root[left] = x
            if done.any():
                state = (x, low, high, left, last_step, last_newton)
                x, low, high, left, last_step, last_newton = (array[~done] for array in state)
    return root


def solve_between(function: Function, level: Floats | float, low: Floats, high: Floats) -> Floats:
    """Where `function` equals `level`, given that it passes it between `low` and `high`."""
    level = np.broadcast_to(level, low.shape)
    at_low, at_high = function(low), function(high)
    sign = np.where(at_low > at_high, 1.0, -1.0)

    def miss(x: Floats, which: Selection) -> tuple[Floats, Floats]:
        here, above, below = function(x + np.array([[0], [1e-5], [-1e-5]]))
        return sign[which] * (here - level[which]), sign[which] * (above - below) / 2e-5

    return falling_root(miss, low, high, (low + high) / 2)


def _sign_changes(values: Floats, significant: NDArray[np.bool_]) -> tuple[Indices, Indices]:
    index = np.flatnonzero(significant)
    flips = np.flatnonzero(np.diff(np.sign(values[index])))
    return index[flips], index[flips + 1]


def zeros(function: Function, grid: Floats, noise: Floats) -> Floats:
    """Every place on the grid's range where `function` changes sign by more than its noise."""
    values = function(grid)
    before, after = _sign_changes(values, abs(values) > noise)
    return solve_between(function, 0.0, grid[before], grid[after])


def turning_points(function: Function, grid: Floats, precision: float) -> Floats:
    """The maxima and minima of `function` that stand out from its relative `precision`."""
    values = function(grid)
    with np.errstate(invalid="ignore"):
        changes = np.diff(values)
    before, after = _sign_changes(changes, abs(changes) > precision * abs(values[1:]))
    low, high, sign, rows = grid[before], grid[after + 1], np.sign(changes[before]), np.arange(len(before))
    for _ in range(7 if len(rows) else 0):
        points = np.linspace(low, high, 33, axis=1)
        best = np.clip(np.argmax(sign[:, None] * function(points), axis=1), 1, 31)
        low, high = points[rows, best - 1], points[rows, best + 1]
    return (low + high) / 2


def level_crossings(function: Function, grid: Floats, turns: Floats, levels: Floats) -> Floats:
    """[len(turns) + 1, len(levels)]: where `function` meets each level on each monotonic run, or NaN."""
    found = np.full((len(turns) + 1, len(levels)), np.nan)
    for row, (start, stop) in zip(found, itertools.pairwise([grid[0], *turns, grid[-1]]), strict=True):
        points = np.array([start, *grid[(grid > start) & (grid < stop)], stop])
        values = function(points)
        sign = 1 if values[-1] >= values[0] else -1
        rising = np.maximum.accumulate(sign * values)
        met = (sign * levels > rising[0]) & (sign * levels < rising[-1])
        after = np.searchsorted(rising, sign * levels[met])
        row[met] = solve_between(function, levels[met], points[after - 1], points[after])
    return found
