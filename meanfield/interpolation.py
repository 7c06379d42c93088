"""Polynomial tables of smooth functions."""

from functools import cache

import numpy as np
from numpy.polynomial import chebyshev
from scipy.interpolate import PPoly

from meanfield.checks import Floats

# Each Chebyshev panel is restated as short pieces of low degree, which are quicker to evaluate.
_PIECES, _PIECE_DEGREE = 8, 9


@cache
def chebyshev_fit(count: int, *, with_ends: bool = False) -> tuple[Floats, Floats]:
    """Ascending nodes in [-1, 1], and the matrix `fit` for which `values @ fit` are the coefficients."""
    nodes = chebyshev.chebpts2(count) if with_ends else chebyshev.chebpts1(count)
    return nodes, np.linalg.inv(chebyshev.chebvander(nodes, count - 1)).T


@cache
def powers_from_chebyshev(count: int) -> Floats:
    """The matrix that restates Chebyshev coefficients as those of 1, x, x², ..."""
    return np.array(
        [np.pad(chebyshev.cheb2poly(row), (0, count - 1 - n)) for n, row in enumerate(np.eye(count))]
    )


def _piecewise(edges: Floats, values: Floats) -> PPoly:
    count = values.shape[1]
    local = (chebyshev.chebpts2(_PIECE_DEGREE + 1) + 1) / 2
    points = 2 * (np.arange(_PIECES)[:, None] + local) / _PIECES - 1
    # Fitting changes rather than values keeps a constant exact.
    level = values[:, count // 2, None]
    changes = (values - level) @ chebyshev_fit(count)[1] @ chebyshev.chebvander(points.ravel(), count - 1).T
    powers = np.linalg.solve(np.vander(local), changes.reshape(-1, _PIECE_DEGREE + 1).T)
    powers[-1] += np.repeat(level, _PIECES)
    steps = np.diff(edges) / _PIECES
    powers /= np.repeat(steps, _PIECES) ** np.arange(_PIECE_DEGREE, -1, -1)[:, None]
    return PPoly(powers, np.append(edges[:-1, None] + steps[:, None] * np.arange(_PIECES), edges[-1]))


class Curve:
    """A function of y = log q: a table where its values stand above their noise, and a power of q beyond.

    `values` and `noise` are [panels, nodes], at the Chebyshev nodes of the panels between `edges`.
    """

    def __init__(self, edges: Floats, values: Floats, noise: Floats) -> None:
        y = edges[:-1, None] + np.diff(edges)[:, None] * (chebyshev_fit(values.shape[1])[0] + 1) / 2
        trusted = abs(values) > 100 * noise
        self.is_zero = not trusted.any()
        self._table = _piecewise(edges, values * (not self.is_zero))
        self.low = edges[0] if self.is_zero or trusted[0, 0] else y[trusted].min()
        self.high = edges[-1] if self.is_zero or trusted[-1, -1] else y[trusted].max()
        self.low_power = self._power(self.low, self.low + 0.5)
        self.high_power = self._power(self.high, self.high - 0.5)
        # A stray value above the noise must not grow into more than the samples beyond it allow.
        with np.errstate(all="ignore"):
            least, most = (
                np.log(1e4 * noise[side] / abs(self._table(end))) / (y[side] - end)
                for end, side in ((self.low, y < self.low), (self.high, y > self.high))
            )
        self.low_power = float(least.max(initial=self.low_power))
        self.high_power = float(most.min(initial=self.high_power))

    def _power(self, end: float, inner: float) -> float:
        outer_value, inner_value = self._table([end, inner])
        if np.sign(outer_value) * np.sign(inner_value) <= 0:
            return 0.0
        power = float(np.log(outer_value / inner_value) / (end - inner))
        return round(2 * power) / 2 if abs(2 * power - round(2 * power)) < 0.04 else power

    def _beyond(self, y: Floats) -> tuple[Floats, Floats, Floats]:
        inside = np.clip(y, self.low, self.high)
        power = np.where(y < self.low, self.low_power, self.high_power)
        with np.errstate(invalid="ignore"):
            return inside, power, np.where(power == 0, 0.0, power * (y - inside))

    def _covers(self, y: Floats) -> bool:
        return y.size == 0 or bool(self.low <= y.min() and y.max() <= self.high)

    def __call__(self, y: Floats) -> Floats:
        y = np.asarray(y)
        if self._covers(y):
            return self._table(y)
        inside, _, log_factor = self._beyond(y)
        with np.errstate(over="ignore"):
            return self._table(inside) * np.exp(log_factor)

    def log(self, y: Floats) -> Floats:
        """The log of the absolute value, which stays right where the value overflows."""
        inside, _, log_factor = (y, None, 0.0) if self._covers(y) else self._beyond(y)
        with np.errstate(divide="ignore"):
            return np.log(abs(self._table(inside))) + log_factor

    def derivative(self, y: Floats) -> Floats:
        if self._covers(np.asarray(y)):
            return self._table(y, 1)
        inside, power, _ = self._beyond(y)
        with np.errstate(over="ignore"):
            return np.where(y == inside, self._table(inside, 1), power * self(y))
