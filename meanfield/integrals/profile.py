"""An activation's moments at every variance, tabulated in y = log q."""

from collections.abc import Callable

import numpy as np

from meanfield.checks import Floats
from meanfield.errors import NoAnswerError
from meanfield.integrals.moments import Moments
from meanfield.integrals.shape import Shape
from meanfield.interpolation import Curve, chebyshev_fit

LOG_Q_RANGE = 72  # corrections in √q or 1/√q are below rounding beyond it
LOG_Q_LIMIT = 700.0  # stands for q = 0 and q = ∞

_NODES = 26
_PANEL_WIDTH = 3.0
_NARROWEST = 0.1
_FADING_REACH = 15  # standard deviations


def _is_unfaded(moments: Moments) -> np.ndarray:
    return (moments.reach <= _FADING_REACH) & (moments.slope_square > 0)


class Profile:
    """The fields of `Moments` as curves.

    F/q is kept as `base + excess`, where the base belongs to the rectifier that φ resembles at that scale.
    Next to a critical point the base cancels exactly, and the excess still has all its digits.
    """

    def __init__(self, shape: Shape, moments: Callable[[Floats], Moments], largest_q: float) -> None:
        self._shape, self._moments = shape, moments
        self.near_base = shape.near.mean_square if shape.near else 0.0
        self.far_base = shape.far.mean_square if shape.far else 0.0
        edges, values, noise = self._tabulate(self._first_edges(largest_q))
        self.low, self.high = edges[0], edges[-1]
        curves = [Curve(edges, *pair) for pair in zip(values, noise, strict=True)]
        self.excess, self.rise, self.mean, self.mean_slope, self.residual, self._steepness, self._margin = (
            curves
        )
        inside = np.linspace(edges[:-1], edges[1:], 48, endpoint=False, axis=1).ravel()
        outside = np.geomspace(1, LOG_Q_LIMIT - LOG_Q_RANGE, 12)
        below = np.empty(0) if self.has_dead_zone else self.low - outside[::-1]
        self.grid = np.concatenate([below, inside, [self.high], self.high + outside])

    def _first_edges(self, largest_q: float) -> Floats:
        """Even panels over the range where the integrals converge. Also decides where each base applies."""
        y = np.arange(-LOG_Q_RANGE, min(LOG_Q_RANGE, np.log(largest_q)) + 0.5, _PANEL_WIDTH)
        scan = self._moments(np.exp(y))
        is_good = np.maximum(scan.value_error, scan.slope_error) <= self._shape.tolerance
        centre = np.searchsorted(y, 0)
        # Where φ is flat around 0, its moments fall like exp(-1/q), which no polynomial follows far.
        self.has_dead_zone = bool(scan.slope_square[0] == 0 and (scan.slope_square > 0).any())
        if self.has_dead_zone:
            y = np.union1d(y, np.arange(y[_is_unfaded(scan).argmax()] - _PANEL_WIDTH, y[-1], 0.25)[:12])
            scan = self._moments(np.exp(y))
            is_good = np.maximum(scan.value_error, scan.slope_error) <= self._shape.tolerance
            is_good &= np.logical_or.accumulate(_is_unfaded(scan))
            centre = max(np.searchsorted(y, 0), is_good.argmax() + 1)
        if not is_good[centre - 1 : centre + 1].all():
            raise NoAnswerError(
                f"The moments of {self._shape.name} cannot be integrated to {self._shape.tolerance:g}, even "
                "near q = 1. It may be singular or noisy: use a smoother form."
            )
        bad = np.flatnonzero(~is_good)
        good = slice(bad[bad < centre].max(initial=-1) + 1, bad[bad > centre].min(initial=len(y)))
        y = y[good]
        is_near = np.logical_and.accumulate(abs(scan.near_excess[good]) < self.near_base / 2)
        is_far = np.logical_and.accumulate(abs(scan.far_excess[good][::-1]) < self.far_base / 2)[::-1]
        far_start = y[:-1][is_far[:-1]].min(initial=np.inf)
        self._near_end = min(y[is_near].max(initial=-np.inf), max(far_start, 0))
        self._far_start = max(far_start, self._near_end)
        return y

    def _sample(self, y: Floats, q: Floats) -> tuple[Floats, Floats]:
        """Each curve's values, and the size of the terms that were added up to get them."""
        m = self._moments(q)
        ratio = m.square / q
        excess = np.select([y < self._near_end, y >= self._far_start], [m.near_excess, m.far_excess], ratio)
        steepness, margin = (0 * q, 0 * q) if self._shape.is_steep else (m.slope_square, m.margin)
        residual_scale = np.sqrt(m.residual) * np.sqrt(ratio) + 1e-14 * ratio
        margin_scale = np.sqrt(abs(margin + m.residual)) * np.sqrt(steepness) + residual_scale
        pairs = [
            (excess, ratio),
            (m.rise, m.rise_scale),
            (m.mean, np.sqrt(m.square)),
            (m.mean_slope, m.slope_scale),
            (m.residual, residual_scale),
            (steepness, steepness),
            (margin, margin_scale),
        ]
        values, scales = np.swapaxes(pairs, 0, 1)
        return values, scales

    def _tabulate(self, edges: Floats) -> tuple[Floats, Floats, Floats]:
        nodes, fit = chebyshev_fit(_NODES)
        low, width, kept, end = edges[:-1], np.diff(edges), [], edges[-1]
        while len(low):
            offsets = width[:, None] * (nodes + 1) / 2
            # Rounding the sum in the exponent would move the nodes.
            samples = self._sample(
                (low[:, None] + offsets).ravel(), (np.exp(low)[:, None] * np.exp(offsets)).ravel()
            )
            values, scales = (array.reshape(len(array), len(low), _NODES) for array in samples)
            noise = self._shape.precision * (scales + 1e-250)
            allowed = np.minimum(noise.max(axis=-1), 32 * noise.min(axis=-1))
            split = (abs(values @ fit[:, -2:]).max(axis=-1) > allowed).any(axis=0) & (width > _NARROWEST)
            kept.append((low[~split], values[:, ~split], noise[:, ~split]))
            width = np.tile(width[split] / 2, 2)
            low = np.concatenate([low[split], low[split] + width[: split.sum()]])
        lows, all_values, all_noise = zip(*kept, strict=True)
        order = np.argsort(np.concatenate(lows))
        return (
            np.append(np.concatenate(lows)[order], end),
            np.concatenate(all_values, axis=1)[:, order],
            np.concatenate(all_noise, axis=1)[:, order],
        )

    def base(self, y: Floats) -> Floats:
        far_base = self.far_base if self._far_start < np.inf else 0.0
        return self.near_base * (y < self._near_end) + far_base * (y >= self._far_start)

    def ratio(self, y: Floats) -> Floats:
        """F/q."""
        return self.base(y) + self.excess(y)

    def log_ratio(self, y: Floats) -> Floats:
        base = self.base(y)
        if base.all():
            return np.log(base + self.excess(y))
        with np.errstate(divide="ignore", invalid="ignore"):
            return np.where(base > 0, np.log(base + self.excess(y)), self.excess.log(y))

    def slope_square(self, y: Floats) -> Floats:
        return np.full(np.shape(y), np.inf) if self._shape.is_steep else self._steepness(y)

    def log_slope_square(self, y: Floats) -> Floats:
        return np.full(np.shape(y), np.inf) if self._shape.is_steep else self._steepness.log(y)

    def margin(self, y: Floats) -> Floats:
        return np.full(np.shape(y), np.inf) if self._shape.is_steep else self._margin(y)

    def is_guessed(self, y: Floats) -> np.ndarray:
        """Whether y lies beyond a table that was cut short, so that its power law is only a guess."""
        below = (y < self.low) & (self.low > -LOG_Q_RANGE)
        return (below | (y > self.high) & (self.high < LOG_Q_RANGE)) & np.isfinite(y)
