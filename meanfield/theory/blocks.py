"""The limit of a stack that repeats any block.

A block has no tables of its own, so its variance map is scanned for the first root, and slopes are
differences. Where q runs off, the correlation is solved at three large scales and extrapolated.
"""

import warnings
from collections.abc import Callable
from functools import partial

import numpy as np
from scipy.optimize.elementwise import find_minimum, find_root

from meanfield.checks import Floats
from meanfield.errors import AccuracyWarning, InputError
from meanfield.quadrature import Indices, mirrored
from meanfield.theory.block_maps import BlockMaker, BlockMaps, group_cells
from meanfield.theory.critical_line import Flags, bisect_boundary
from meanfield.theory.phases import CRITICAL_BAND, Limit, depth_scale

MAX_BLOCK_CELLS = 250_000

_FAR = 150.0
_SCAN = mirrored([*np.arange(0, 8, 0.4), 8, 9, 10, 12, 14, 17, 20, 24, 30, 45, 72, _FAR])
_CELLS_AT_ONCE = 2048
_DERIVATIVE = np.array([-1, 9, -45, 45, -9, 1]) / 60, np.array([-3, -2, -1, 1, 2, 3])[:, None]


def _without_noise(growth: Floats, y: Floats) -> Floats:
    return np.where(abs(growth) <= 1e-15 * (4 + 2 * abs(y)), 0, growth)


def _settle(maps: BlockMaps, start: Floats) -> Floats:
    """log q*, or ±inf."""
    cells, y = np.arange(maps.size), np.clip(start, -_FAR, _FAR)
    growth = _without_noise(maps.growth(cells, _SCAN[:, None]), _SCAN[:, None])
    direction = np.sign(_without_noise(maps.growth(cells, y), y))
    # Growth too slow to see at the start has the sign that it has everywhere else.
    direction = np.where(direction == 0, 1.0 * (growth > 0).any(axis=0) - (growth < 0).any(axis=0), direction)
    points, onward = np.tile(_SCAN[:, None], maps.size), growth * direction

    # Two close roots can hide between scanned points, at the bottom of a dip.
    row, cell = np.nonzero(
        (onward[1:-1] > 0) & (onward[1:-1] < np.minimum(onward[:-2], onward[2:]) * (1 - 1e-6))
    )
    if len(row):
        dip = find_minimum(
            lambda y, cell, sign: sign * maps.growth(cell, y),
            (_SCAN[row], _SCAN[row + 1], _SCAN[row + 2]),
            args=(cell, direction[cell]),
        )
        points[row + 1, cell], onward[row + 1, cell] = dip.x, _without_noise(dip.f_x, dip.x)

    ahead = (points - y) * direction
    travel = np.where((ahead > 0) & (onward < 0), ahead, np.inf).min(axis=0)
    passed = np.where((ahead > 0) & (ahead < travel) & (onward > 0), ahead, 0).max(axis=0)
    result = np.where(direction == 0, start, direction * np.inf)
    if len(which := np.flatnonzero(np.isfinite(travel))):
        bracket = np.sort((y + direction * np.array([passed, travel]))[:, which], axis=0)
        found = find_root(
            lambda y, cell: maps.growth(cell, y), tuple(bracket), args=(which,), tolerances={"xatol": 1e-15}
        )
        result[which] = np.where(found.success, found.x, y[which])
    is_stuck = np.isneginf(start) & np.isneginf(maps.apply(cells, start, 0.0 * cells).log_q)
    return np.where(is_stuck, -np.inf, result)


def _correlation(maps: BlockMaps, cells: Indices, y: Floats) -> tuple[Floats, Floats]:
    """1 - c* with the variance held at y, or NaN if the map is the identity; and the map's slope there."""
    angle = maps.steady_angle(cells, y)

    def stretch(log_distance: Floats, which: Indices) -> Floats:
        n, distance = which.astype(int), np.exp(log_distance)
        return np.log(maps.apply(cells[n], y[n], angle[n], distance).distance / distance)

    everyone = np.arange(len(cells))
    low, high = np.full(len(cells), -80.0), 2 * np.log(np.cos(angle))
    at_low, at_high = stretch(low, everyone), stretch(high, everyone)
    distance, slope = np.zeros(len(cells)), np.exp(at_low)
    if len(which := np.flatnonzero(at_low > 1e-13)):
        found = find_root(stretch, (low[which], high[which]), args=(which,), tolerances={"xatol": 1e-14})
        root = np.where(at_high[which] >= 0, high[which], found.x)
        distance[which] = np.exp(root)
        # The steps go down only, so that c stays at 0 or above.
        steps = np.array([stretch(root - 2e-3 * n, which) for n in range(6)])
        slope[which] = 1 + np.array([137, -300, 300, -200, 75, -12]) / 60 @ steps / 2e-3
    is_flat = np.maximum(abs(at_low), abs(at_high)) <= 1e-13
    return np.where(is_flat | np.isnan(at_low), np.nan, distance), slope


def _correlation_at_limit(
    maps: BlockMaps, cells: Indices, side: Floats, is_slow: Flags
) -> tuple[Floats, Floats]:
    # Where q changes slowly, so does c, and at extreme scales rounding would hide that change.
    scales = side * np.where(is_slow, np.array([[11], [14], [17]]), np.array([[66], [69], [72]]))
    (first, _), (second, _), (third, slope) = (_correlation(maps, cells, y) for y in scales)
    ratio = np.nan_to_num((third - second) / (second - first))
    ratio = np.where((abs(third - second) > 1e-7) & (ratio > 0), ratio, 0)
    distance = np.where(ratio < 0.8, third + (third - second) * ratio / (1 - ratio), np.nan)
    distance = np.where(distance < 0.01 * third, 0, np.minimum(distance, 1))
    # Towards 0 a slow stack turns linear quickly enough to keep a memory of its start.
    return np.where(is_slow & (side < 0), np.nan, distance), np.where(
        is_slow | (abs(slope - 1) < 1e-9), 1, slope
    )


def _limit(log_value: Callable[[Floats], Floats], y: Floats, at: Floats) -> Floats:
    """The value at `at`. Where that stands for an infinite y and the value is still running off, ±inf."""
    value = log_value(at)
    if np.isfinite(y).all():
        return value
    change = value - log_value(np.where(np.isinf(y), 0.9 * at, at))
    return np.where(abs(change) > 0.1, np.sign(change) * np.inf, value)


def _variance_and_gain(maps: BlockMaps, q0: Floats) -> tuple[Floats, Floats, Floats]:
    """log q*, the finite value that stands for it, and chi."""
    # The scan visits variances far from q*. Doubts about q* itself come up again below.
    with warnings.catch_warnings(action="ignore", category=AccuracyWarning):
        cells, y = np.arange(maps.size), _settle(maps, np.log(q0))
    at = np.where(np.isinf(y), np.sign(y) * _FAR, y)
    return (
        y,
        at,
        np.exp(_limit(lambda at: maps.apply(cells, at, maps.steady_angle(cells, at)).log_gain, y, at)),
    )


def _solve(maps: BlockMaps, q0: Floats) -> Limit:
    cells, (y, at, chi) = np.arange(maps.size), _variance_and_gain(maps, q0)
    is_finite, growth = np.isfinite(y), _without_noise(_limit(partial(maps.growth, cells), y, at), at)
    slope = 1 + _DERIVATIVE[0] @ maps.growth(cells, at + 0.01 * _DERIVATIVE[1]) / 0.01
    slope = np.where(abs(slope - np.round(slope)) < 1e-12 * (1 + abs(at)), np.round(slope), slope)
    q_growth = np.where(is_finite, 1, np.exp(growth))
    slope = np.where(is_finite, slope, np.nan_to_num(slope) * q_growth)
    distance, c_slope = np.empty((2, maps.size))
    distance[is_finite], c_slope[is_finite] = _correlation(maps, cells[is_finite], y[is_finite])
    distance[~is_finite], c_slope[~is_finite] = _correlation_at_limit(
        maps, cells[~is_finite], np.sign(y[~is_finite]), abs(growth[~is_finite]) < 1e-12
    )
    distance[np.isinf(growth)], c_slope[np.isinf(growth)] = np.nan, 1  # as for a power in a plain stack
    return Limit(
        q=np.where(y == np.log(q0), q0, np.exp(y)),
        one_minus_c=np.where(np.isneginf(y) & (q0 == 0), np.nan, distance),
        chi=chi,
        variance_slope=slope,
        q_growth=q_growth,
        xi_q=np.where(y == np.inf, np.nan, depth_scale(np.log(abs(slope)))),
        xi_c=depth_scale(np.log(abs(c_slope))),
    )


def check_size(cells: int) -> None:
    if cells > MAX_BLOCK_CELLS:
        raise InputError(f"block= was given {cells:,} cells; its limit is {MAX_BLOCK_CELLS:,}. Use fewer.")


def solve_block_cells(make: BlockMaker, weight_var: Floats, bias_var: Floats, q0: Floats) -> Limit:
    """For checked arrays of one shape."""
    check_size(q0.size)
    fields = np.empty((len(Limit._fields), q0.size))
    with np.errstate(all="ignore"):
        for start in range(0, q0.size, _CELLS_AT_ONCE):
            part = slice(start, start + _CELLS_AT_ONCE)
            for members, maps in group_cells(make, weight_var.flat[part], bias_var.flat[part]):
                fields[:, part][:, members] = _solve(maps, q0.flat[part][members])
    return Limit(*fields.reshape(len(fields), *q0.shape))


def block_boundary(make: BlockMaker, bias_var: Floats, q0: float) -> tuple[Floats, Floats]:
    """The boundary, sought between weight variances of 2^-10 and 2^10, and where it is the critical line."""

    def state(weight_var: Floats) -> tuple[Floats, Floats]:
        y, chi = np.empty((2, len(bias_var)))
        for members, maps in group_cells(make, weight_var, bias_var):
            y[members], _, chi[members] = _variance_and_gain(maps, np.full(len(members), q0))
        return y, chi

    def has_ended(weight_var: Floats) -> Flags:
        y, chi = state(weight_var)
        return (y == np.inf) | (chi >= 1 - 1e-13)

    with np.errstate(all="ignore"):
        high, is_open = np.full(len(bias_var), 2.0**-10), np.ones(len(bias_var), dtype=bool)
        while (is_open := is_open & ~has_ended(high)).any() and high.max() < 2**10:
            high[is_open] *= 2
        boundary = bisect_boundary(has_ended, high / 2, high, steps=42)
        y, chi = state(boundary * (1 + 1e-11))
        is_critical = (y < np.inf) & (abs(chi - 1) < 100 * CRITICAL_BAND)
    boundary = np.select([is_open, high == 2.0**-10], [np.inf, 0], boundary)
    return boundary, np.where(is_critical & (boundary > 0) & ~is_open, boundary, np.nan)
