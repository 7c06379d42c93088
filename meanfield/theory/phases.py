"""The state in which a deep plain stack ends, and the name of its phase."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from meanfield.checks import Floats
from meanfield.errors import AccuracyWarning, warn
from meanfield.integrals.closed_forms import Rectifier, Sine
from meanfield.integrals.gaussian import Integrals
from meanfield.theory import correlation, variance

PHASES = np.array(["undefined", "diverging", "critical", "vanishing", "ordered", "chaotic"])
CRITICAL_BAND = 1e-9

_CELLS_AT_ONCE = 2**15


class Limit(NamedTuple):
    q: Floats
    one_minus_c: Floats
    chi: Floats
    variance_slope: Floats
    q_growth: Floats
    xi_q: Floats
    xi_c: Floats


def name_phase(q: Floats, chi: Floats) -> NDArray[np.str_]:
    tests = [np.isnan(q), q == np.inf, np.isnan(chi), abs(chi - 1) <= CRITICAL_BAND, q == 0, chi < 1]
    return np.asarray(PHASES[np.select(tests, [0, 1, 0, 2, 3, 4], 5)])


def depth_scale(log_slope: Floats) -> Floats:
    return np.where(log_slope == 0, np.inf, -1 / log_slope)


def final_log_q(integrals: Integrals, weight_var: Floats, bias_var: Floats, q0: Floats) -> Floats:
    y = np.log(bias_var)
    is_stuck = (q0 == 0) & (bias_var == 0) & (integrals.expectation("square", np.zeros(1)) == 0)
    moves = (weight_var > 0) & ~is_stuck
    y[moves] = variance.settle(integrals.profile, weight_var[moves], bias_var[moves], np.log(q0[moves]))
    return y


def gradient_factor(integrals: Integrals, y: Floats, weight_var: Floats) -> Floats:
    """chi at a fixed point or a limit."""
    profile = integrals.profile
    chi = np.where(weight_var == 0, 0, weight_var * profile.slope_square(y))
    is_rectifier = (
        np.isinf(y) & (profile.base(y) > 0) & (abs(chi - weight_var * profile.base(y)) < 1e-9 * chi)
    )
    exact = weight_var * profile.base(y)
    return np.where(is_rectifier, np.where(variance.lead(weight_var, profile.base(y)) == 0, 1, exact), chi)


def _solve(
    integrals: Integrals, weight_var: Floats, bias_var: Floats, q0: Floats, keep: Floats
) -> tuple[Limit, Floats]:
    """The limit, and the relative uncertainty of its q."""
    profile, shape, effective = integrals.profile, integrals.shape, weight_var / keep
    y = final_log_q(integrals, effective, bias_var, q0)
    q = np.select([weight_var == 0, y == np.log(q0)], [bias_var, q0], np.exp(y))
    is_finite, is_rectifier = np.isfinite(y), np.isinf(y) & (profile.base(y) > 0)
    less_one = np.where(
        is_rectifier,
        variance.lead(effective, profile.base(y)),
        variance.slope_less_one(profile, y, effective, bias_var),
    )
    is_near_one = (abs(less_one) < 0.3) & (is_finite | is_rectifier)
    log_slope = np.where(is_near_one, np.log1p(less_one), np.log(effective) + integrals.log_rise(y))
    slope = np.where(is_near_one, 1 + less_one, effective * profile.rise(y))
    if isinstance(integrals, Sine):
        slope = np.exp(log_slope)
    q_growth = np.where(is_finite, 1, np.where(is_near_one, slope, effective * profile.ratio(y)))
    doubt = np.where(profile.is_guessed(y), np.inf, 0)
    if (is_flat := is_finite & (abs(less_one) < 1e-7) & (less_one != 0)).any():
        # Multiplying by a base that is a power of two is exact, and then only the excess is noisy.
        is_exact = (np.frexp(profile.base(y))[0] == 0.5) & (abs(profile.excess(y)) < 1e-4 * abs(less_one))
        doubt += np.where(is_flat & ~is_exact, 2e-17 / abs(less_one), 0)

    distance, log_c_slope = np.zeros(len(y)), np.full(len(y), -np.inf)
    which = np.flatnonzero(is_finite & (weight_var > 0))
    distance[which], log_c_slope[which] = correlation.at_finite_variance(
        integrals, y[which], weight_var[which], bias_var[which], keep[which]
    )
    for end, slopes in ((-np.inf, shape.near), (np.inf, shape.far)):
        distance[y == end], log_c_slope[y == end] = correlation.at_limit(slopes, keep[y == end])
    if isinstance(integrals, Rectifier) and shape.near and not shape.near.bend:
        # A linear stack keeps its c, unless biases come to outweigh the input.
        distance[(bias_var == 0) & (keep == 1)] = np.nan
        distance[(bias_var > 0) & (keep == 1) & (q_growth == 1)] = 0
    distance[(y == -np.inf) & ((q0 == 0) | (weight_var == 0))] = np.nan

    is_cut = weight_var == 0
    limit = Limit(
        q=q,
        one_minus_c=distance,
        chi=gradient_factor(integrals, y, effective),
        variance_slope=np.where(is_cut, 0, slope),
        q_growth=np.where(is_cut & ~is_finite, 0, q_growth),
        xi_q=np.where(y == np.inf, np.nan, np.where(is_cut, 0, depth_scale(log_slope))),
        xi_c=depth_scale(log_c_slope),
    )
    return limit, doubt


def solve_cells(
    integrals: Integrals, weight_var: Floats, bias_var: Floats, q0: Floats, keep: Floats
) -> Limit:
    """For checked arrays of one shape."""
    fields, doubt = np.empty((len(Limit._fields), weight_var.size)), np.empty(weight_var.size)
    flags: Any = ["buffered", "external_loop", "zerosize_ok"]
    chunks = np.nditer([weight_var, bias_var, q0, keep], flags, order="C", buffersize=_CELLS_AT_ONCE)
    with np.errstate(all="ignore"):
        for cells in chunks:
            part = slice(chunks.iterindex, chunks.iterindex + len(cells[0]))
            fields[:, part], doubt[part] = _solve(integrals, *cells)
    limit = Limit(*fields)
    _report_doubts(integrals, limit, doubt)
    return Limit(*fields.reshape(len(fields), *weight_var.shape))


def _report_doubts(integrals: Integrals, limit: Limit, doubt: Floats) -> None:
    shape, profile = integrals.shape, integrals.profile
    if guessed := np.isinf(doubt).sum():
        warn(
            f"In {guessed} case(s) q* lies outside [{np.exp(profile.low):.2g}, {np.exp(profile.high):.2g}], "
            f"where the moments of {shape.name} can be integrated. Those results are extrapolated.",
            AccuracyWarning,
        )
    elif (worst := doubt.max(initial=0)) > max(1e-9, shape.tolerance):
        warn(
            f"The variance map is so close to the diagonal at q* that rounding moves q* by {worst:.0e} of "
            "itself. A network would need about 1e8 layers or more to get there.",
            AccuracyWarning,
        )
    if np.isfinite(shape.resolved_to) and (
        lost := ((abs(limit.variance_slope) < 1e-9) & (limit.q > 1) & (limit.xi_q > 0)).sum()
    ):
        warn(f"xi_q is so short in {lost} case(s) that only its order of size is right.", AccuracyWarning)
