"""Every Gaussian expectation of one activation, each by the quickest method that is exact."""

from functools import cached_property

import numpy as np

from meanfield.checks import Floats
from meanfield.errors import AccuracyWarning, NoAnswerError, warn
from meanfield.integrals.moments import Moments, integrate_moments
from meanfield.integrals.patches import Patches
from meanfield.integrals.planar import integrate_distance, sample_patch
from meanfield.integrals.profile import LOG_Q_RANGE, Profile
from meanfield.integrals.series import sum_distance
from meanfield.integrals.shape import Shape

_MAX_DIRECT_MOMENTS = 2000
_MAX_DIRECT_PAIRS = 50_000
_MAX_SERIES_INPUTS = 2048
_HOPELESS = 1e-3


class Integrals:
    def __init__(self, shape: Shape) -> None:
        self.shape = shape

    def moments(self, q: Floats) -> Moments:
        return integrate_moments(self.shape, q)

    def _largest_tabulated_q(self) -> float:
        edges = np.sort(abs(self.shape.edges))
        return (edges[min(600, len(edges) - 1)] / 10) ** 2 if np.isfinite(self.shape.resolved_to) else np.inf

    @cached_property
    def profile(self) -> Profile:
        with np.errstate(all="ignore"):
            return Profile(self.shape, self.moments, max(self._largest_tabulated_q(), 1))

    @cached_property
    def patches(self) -> Patches:
        return Patches(self.shape, self.profile, self._sample_patch)

    def _sample_patch(self, y: Floats, t: Floats) -> tuple[Floats, float]:
        return sample_patch(self.shape, self.moments(np.exp(y)), y, t)

    def screen(self, values: Floats, error: Floats, what: str) -> Floats:
        """Warn of integrals that missed the tolerance, and turn hopeless ones into NaN."""
        values = np.where(error < _HOPELESS, values, np.nan)
        if (missed := (error > self.shape.tolerance) & (error < _HOPELESS)).any():
            warn(
                f"The {what} of {self.shape.name} reaches only {error[missed].max():.0e}, not "
                f"{self.shape.tolerance:g}, in {missed.sum()} case(s). It is noisy, singular or "
                "oscillating there.",
                AccuracyWarning,
            )
        return values

    def expectation(self, field: str, q: Floats) -> Floats:
        """The field "mean", "square" or "slope_square" of `Moments`, or NaN where it cannot be had."""
        result, is_left = np.empty(q.shape), q > 0
        if not is_left.all():
            result[~is_left] = self._at_zero(field)
        if q.size > _MAX_DIRECT_MOMENTS:
            y, profile = np.log(np.where(is_left, q, 1)), self.profile
            tabulated = is_left & (y >= profile.low) & (y <= profile.high)
            y = y[tabulated]
            if field == "square":
                result[tabulated] = profile.ratio(y) * q[tabulated]
            else:
                result[tabulated] = profile.mean(y) if field == "mean" else profile.slope_square(y)
            is_left &= ~tabulated
        distinct, index = np.unique(q[is_left], return_inverse=True)
        moments = self.moments(distinct)
        error = moments.slope_error if field == "slope_square" else moments.value_error
        result[is_left] = self.screen(getattr(moments, field), error, "Gaussian integral")[index]
        return result

    def _at_zero(self, field: str) -> float:
        """With no variance left, φ(0); the slope is the limit, which averages the two sides of a kink."""
        with np.errstate(all="ignore"):
            if field == "slope_square":
                sides = self.shape.slope(np.array([-1e-300, 1e-300]))
                return np.inf if self.shape.is_steep else float(np.mean(sides**2))
            return float(self.shape.value(np.zeros(1))[0] ** (2 if field == "square" else 1))

    def log_rise(self, y: Floats) -> Floats:
        """log |dF/dq|."""
        return self.profile.rise.log(y)

    def log_slope_product(self, y: Floats, one_minus_c: Floats, tabulated: Floats) -> Floats:
        """log E[φ′(h1) φ′(h2)], given its tabulated value. A closed form does better when it is tiny."""
        with np.errstate(divide="ignore"):
            return np.log(abs(tabulated))

    def distance(self, y1: Floats, y2: Floats, one_minus_c: Floats) -> Floats:
        """1 minus the cosine of φ(h1) and φ(h2), from the inputs' log variances and their own 1 - c."""
        shape = np.broadcast_shapes(y1.shape, y2.shape, one_minus_c.shape)
        y1, y2, one_minus_c = (np.broadcast_to(array, shape).ravel() for array in (y1, y2, one_minus_c))
        known = np.isfinite(y1) & np.isfinite(y2) & ~np.isnan(one_minus_c)
        result = np.full(len(known), np.nan)
        with np.errstate(all="ignore"):
            result[known] = self._distance(y1[known], y2[known], one_minus_c[known])
        return np.clip(result, 0, 2).reshape(shape)

    def _distance(self, y1: Floats, y2: Floats, one_minus_c: Floats) -> Floats:
        # Beyond the tables φ is a power of x, so the cosine stops changing with scale. The exception is a
        # φ(0) other than 0, against which the part that varies keeps shrinking.
        profile, y = self.profile, np.array([y1, y2])
        inside = np.clip(y, -LOG_Q_RANGE, LOG_Q_RANGE)
        shrink = np.ones(len(y1))
        if profile.excess.low_power == -1 and not self.shape.is_steep and y.min(initial=0) < -LOG_Q_RANGE:
            lift = np.maximum(-LOG_Q_RANGE - y.max(axis=0), 0)
            inside = np.clip(y + lift, -2 * LOG_Q_RANGE, LOG_Q_RANGE)
            shrink = np.exp(-lift + profile.log_slope_square(y[0]) - profile.log_slope_square(y[0] + lift))

        middle, result = inside.mean(axis=0), np.zeros(len(y1))
        is_equal = (inside[0] - inside[1]) ** 2 <= 1e-14 * one_minus_c + 1e-30
        is_left = ~(is_equal & (one_minus_c == 0))
        use = is_left & is_equal & (one_minus_c <= 1) & (middle >= profile.low) & (middle <= profile.high)
        at, distance = middle[use], one_minus_c[use]
        gap = self.patches(at, np.sqrt(distance)) + profile.mean_slope(at) ** 2
        result[use] = distance * gap / profile.ratio(at)
        if (is_left := is_left & ~(use & (abs(result - 1) <= 1 + 1e-6))).any():
            result[is_left] = self._unequal_distance(np.exp(inside[:, is_left]), one_minus_c[is_left])
        return result * shrink

    def _unequal_distance(self, q: Floats, one_minus_c: Floats) -> Floats:
        distinct, pairs = np.unique(q, return_inverse=True)
        if len(distinct) > _MAX_SERIES_INPUTS:
            halves = np.array_split(np.arange(len(one_minus_c)), 2)
            return np.concatenate([self._unequal_distance(q[:, half], one_minus_c[half]) for half in halves])
        pairs, moments = pairs.reshape(q.shape), self.moments(distinct)
        usable = (~np.isnan(self.screen(moments.square, moments.value_error, "Gaussian integral")))[
            pairs
        ].all(axis=0)
        result = sum_distance(self.shape, distinct, moments, pairs, one_minus_c)
        left = np.flatnonzero(np.isnan(result) & usable & (moments.square[pairs] > 0).all(axis=0))
        if len(left) > _MAX_DIRECT_PAIRS:
            raise NoAnswerError(
                f"{len(left):,} pairs each need a double integral of {self.shape.name}; the limit is "
                f"{_MAX_DIRECT_PAIRS:,}. Use fewer inputs."
            )
        error = np.zeros(len(result))
        for part in np.array_split(left, len(left) // 64 + 1) if len(left) else ():
            chosen = Moments(*(field[pairs[:, part]] for field in moments))
            result[part], error[part] = integrate_distance(self.shape, q[:, part], chosen, one_minus_c[part])
        return self.screen(np.where(usable, result, np.nan), error, "two-input integral")
