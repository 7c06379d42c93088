"""`isometric_point`: the critical point at which a deep plain stack's spectrum stays narrow."""

from functools import partial
from typing import Any

import numpy as np

from meanfield import checks
from meanfield.activations import Activation, activation
from meanfield.activations.base import integrals
from meanfield.checks import Floats
from meanfield.errors import InputError, UnstableWarning, report_unanswered, warn
from meanfield.integrals.closed_forms import Rectifier
from meanfield.integrals.gaussian import Integrals
from meanfield.layers import WEIGHT_LAWS
from meanfield.results import unwrap
from meanfield.roots import level_crossings, turning_points, zeros
from meanfield.theory import critical_line
from meanfield.theory.critical import CriticalPoint
from meanfield.theory.spectra import slopes

_LOG_Q_REACH = 30.0
_MAX_POINTS = 10_000


def isometric_point(act: Any, *, depth: Any, variance: Any, weights: str = "orthogonal") -> CriticalPoint:
    """The point on the critical line at which the spectrum of an `mlp` of this depth has this variance.

    The spectrum's mean is 1 there. Start the network at `q0=point.q`. Among several such points it returns
    the stable one of smallest q, and an unstable one comes with an `UnstableWarning`. A rectifier has one
    critical point, which is returned if its variance is no larger than the one asked for.

    >>> point = isometric_point("tanh", depth=100, variance=0.1)
    >>> round(point.weight_var, 4), round(point.q, 4)
    (1.0232, 0.0118)
    """
    act, weights = activation(act), checks.choice("weights", weights, WEIGHT_LAWS)
    depths, variances = checks.broadcast(
        depth=checks.reals("depth", depth), variance=checks.variances("variance", variance)
    )
    if depths.size > _MAX_POINTS:
        raise InputError(
            f"depth and variance make {depths.size:,} points; the limit is {_MAX_POINTS:,}. Use fewer."
        )
    for value in np.unique(depths).tolist():
        checks.count("depth", int(value) if value.is_integer() else value, limit=checks.MAX_DEPTH)
    tables = integrals(act)
    # Each layer adds Var d / E[d]² for d = φ′², and 1 more unless its weights are orthogonal.
    allowed = variances / depths - (weights != "orthogonal")
    with np.errstate(all="ignore"):
        y, least, most = _find(tables, allowed.ravel())
        y = y.reshape(allowed.shape)
        if (missing := np.isnan(y)).any():
            first = np.argmax(missing)
            reason = _why_none(
                act, weights, int(depths.flat[first]), float(variances.flat[first]), least, most
            )
            report_unanswered(missing, reason)
        line = critical_line.points_at(tables, y)
    fields = {name: np.where(missing, np.nan, value) for name, value in line._asdict().items()}
    fields["stable"] = line.stable & ~missing
    point = CriticalPoint(**{name: unwrap(value) for name, value in fields.items()})
    if y.ndim == 0 and not point.stable:
        warn(
            f"The isometric point of {act} is unstable (variance slope {point.variance_slope:.6g}): q drifts "
            f"away from {point.q:.6g} with depth, so scale the input to it with care. "
            "That of tanh is stable.",
            UnstableWarning,
        )
    return point


def _log_spread(tables: Integrals, y: Floats) -> Floats:
    spread = slopes.relative_variances(tables, np.ravel(y)) if np.size(y) else np.empty(0)
    return np.log(np.maximum(spread, 1e-28)).reshape(np.shape(y))  # less is rounding error


def _find(tables: Integrals, allowed: Floats) -> tuple[Floats, float, float]:
    """The log q at which one layer's gates add `allowed`, and the least and most they add on the line."""
    none = np.full(len(allowed), np.nan)
    if tables.shape.is_steep:
        return none, np.nan, np.nan
    if isinstance(tables, Rectifier):
        left, right = np.square(tables.slopes)
        only = ((right - left) / (right + left)) ** 2
        return np.where(allowed >= only * (1 - 1e-12), 0, np.nan), only, only
    profile, spread = tables.profile, partial(_log_spread, tables)
    low, high = max(profile.low, -_LOG_Q_REACH), min(profile.high, slopes.working_log_q(tables, _LOG_Q_REACH))
    grid = np.linspace(low, high, 241)
    line_ends = zeros(profile.margin, grid, 0 * grid) + np.array([[-1e-9], [1e-9]])
    grid = np.union1d(grid, line_ends)
    on_line = np.exp(spread(grid[profile.margin(grid) >= 0]))
    if not len(on_line):
        return none, np.nan, np.nan
    y = level_crossings(spread, grid, turning_points(spread, grid, 1e-4), np.log(allowed))
    line = critical_line.points_at(tables, y)
    y = np.where(line.bias_var >= 0, y, np.nan)
    rank = np.where(np.isnan(y), 2, 1 - line.stable)
    return y[rank.argmin(axis=0), np.arange(len(allowed))], on_line.min(), on_line.max()


def _why_none(act: Activation, weights: str, depth: int, variance: float, least: float, most: float) -> str:
    if np.isnan(least):
        return f"{act} has no critical point, so none is isometric. Use tanh, or shape_activation."
    text = f"No critical point of {act} has a spectrum of variance {variance:g} at depth {depth}"
    floor = depth * (weights != "orthogonal")
    if variance <= floor > 0:
        gates = f", and the slopes of {act} add at least {depth * least:.4g} more" if least > 1e-9 else ""
        remedy = " and an activation that is smooth at 0, such as tanh" if gates else ""
        return (
            f"{text}: each layer of {weights} weights adds 1 to it, whatever the activation{gates}. "
            f"Use weights='orthogonal'{remedy}."
        )
    if variance - floor > depth * most:
        return (
            f"{text}: all with q up to {np.exp(_LOG_Q_REACH):.0g} keep it below {floor + depth * most:.4g}. "
            "Choose any, with critical_point."
        )
    if variance - floor > depth * least:
        return f"{text}: it would need a negative bias_var. Ask for a smaller or a larger variance."
    if least < 1e-9:
        return f"{text}: it falls that low only as q goes to 0. Ask for a larger variance."
    return (
        f"{text}: its slope varies from unit to unit at every critical q, which makes the variance at least "
        f"{floor + depth * least:.4g}. Use an activation that is linear near 0, such as tanh, or "
        "shape_activation."
    )
