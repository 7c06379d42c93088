"""Expectations over one Gaussian variable, by quadrature."""

from typing import NamedTuple

import numpy as np

from meanfield.checks import Floats
from meanfield.integrals.shape import Shape, Slopes
from meanfield.quadrature import Indices, Panels, Samples, mirrored, normal_density, refine

_REACH = 38.0  # the density underflows beyond
_GAUSSIAN_EDGES = mirrored([0, 2, 4, 6.5, 9, 13, _REACH])
_PANELS_AT_ONCE = 4000


class Moments(NamedTuple):
    """With x ~ N(0, q), F = E[φ²], S = E[φ′²] and s = E[φ′]. Differences are computed without cancelling."""

    mean: Floats
    square: Floats  # F
    near_excess: Floats  # F/q, less that of the rectifier at small scales
    far_excess: Floats  # F/q, less that of the rectifier at large scales
    rise: Floats  # dF/dq
    slope_square: Floats  # S
    mean_slope: Floats  # s
    residual: Floats  # F/q - s²
    margin: Floats  # S - F/q
    rise_scale: Floats  # the size of the terms that cancel in `rise`
    slope_scale: Floats  # and in `mean_slope`
    reach: Floats  # standard deviations beyond which φ² and φ′² carry no weight
    value_error: Floats  # relative; NaN where the integral overflows or does not converge
    slope_error: Floats


def target_error(shape: Shape) -> float:
    """What refinement aims for. The estimate that is held against this is pessimistic."""
    return max(shape.tolerance / 4, 30 * shape.precision) if shape.tolerance < 1e-9 else 1e-9


def integrate_moments(shape: Shape, q: Floats) -> Moments:
    """For a flat array of positive variances."""
    panels = len(_GAUSSIAN_EDGES) + len(shape.edges_within(_REACH * np.sqrt(q.max(initial=0))))
    size = max(1, _PANELS_AT_ONCE // panels)
    with np.errstate(all="ignore"):
        parts = [_moments(shape, q[start : start + size]) for start in range(0, len(q), size)]
    return Moments(*np.concatenate([np.empty((len(Moments._fields), 0)), *map(np.array, parts)], axis=1))


def _sample(shape: Shape, sigma: Floats) -> Samples:
    def integrand(z: Floats, owner: Indices) -> Floats:
        # Half of the density goes with each factor, so that a product overflows only if it matters.
        x, root = z * sigma[owner, None], np.sqrt(normal_density(z))
        value = shape.value(x) * root
        slope = np.zeros_like(x) if shape.is_steep else shape.slope(x) * root
        return np.array([value * value, slope * slope, value, slope, root])

    edges = shape.edges_within(_REACH * sigma.max()) / sigma[:, None]
    panels = Panels.between(_GAUSSIAN_EDGES, edges, reach=_REACH)
    return refine(integrand, panels, np.full(len(sigma), target_error(shape)), watched=2)


def _moments(shape: Shape, q: Floats) -> Moments:
    sigma = np.sqrt(q)
    rule = _sample(shape, sigma)
    z, owner, integrate = rule.nodes, rule.owner, rule.integrate
    value_square, slope_square, value, slope, root = rule.values
    square, steepness = integrate(value_square), integrate(slope_square)
    x_root = z * sigma[owner, None] * root

    def excess(limit: Slopes | None) -> Floats:
        if limit is None:
            return square / q
        line = np.where(z > 0, limit.right, limit.left) * x_root
        return integrate(value - line, value + line) / q

    mean_slope: Floats
    rise_terms: Floats
    if shape.is_steep:  # Gaussian integration by parts moves the derivatives off φ
        mean_slope, rise_terms = integrate(value, x_root) / q, value_square * (z * z - 1) / 2
    else:
        mean_slope, rise_terms = integrate(slope, root), value * slope * z * sigma[owner, None]
    value_rest, slope_rest = value - mean_slope[owner, None] * x_root, slope - mean_slope[owner, None] * root
    residual = integrate(value_rest, value_rest) / q

    weight = value_square / square[owner, None] + np.nan_to_num(slope_square / steepness[owner, None])
    reach = np.full(len(q), 9.0)
    np.maximum.at(reach, owner, np.where(weight > 1e-15, abs(z), 0).max(axis=1))
    value_error, slope_error = np.where((reach < _REACH - 1) & np.isfinite(square), rule.error, np.nan)
    return Moments(
        mean=integrate(value, root),
        square=square,
        near_excess=excess(shape.near),
        far_excess=excess(shape.far),
        rise=integrate(rise_terms) / q,
        slope_square=np.full(len(q), np.inf) if shape.is_steep else steepness,
        mean_slope=mean_slope,
        residual=residual,
        margin=np.full(len(q), np.inf) if shape.is_steep else integrate(slope_rest, slope_rest) - residual,
        rise_scale=integrate(abs(rise_terms)) / q,
        slope_scale=np.sqrt(square / q) if shape.is_steep else integrate(abs(slope), root),
        reach=reach,
        value_error=value_error,
        slope_error=slope_error,
    )
