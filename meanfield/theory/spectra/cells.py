"""The law of d = φ′(h)² as cells with a linear density, whose transforms have closed forms.

Quadrature nodes would be atoms, and would show in the spectrum wherever the solver comes near the real axis.
Each cell has its exact mass and mean, so away from the axis the error is of fourth order in its width.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import ndtri

from meanfield.checks import Floats
from meanfield.errors import NoAnswerError
from meanfield.integrals.gaussian import Integrals
from meanfield.integrals.shape import Shape
from meanfield.quadrature import Indices, gauss_legendre, mirrored, normal_density
from meanfield.roots import turning_points, zeros
from meanfield.theory.spectra import slopes

Complexes = NDArray[np.complexfloating]

_REACH = 10.0  # in standard deviations of h
_LEAST_SLOPE = 1e-100  # over the largest; smaller ones are raised to it
_VISIBLE_MASS = 1e-6
_NARROWEST = 1e-9  # relative width of a cell
_SERIES_RADIUS = 0.12
_VALUES_AT_ONCE = 8192


class Cells(NamedTuple):
    """d = centre + half × u, where u has density (1 + 3 tilt × u) / 2 on [-1, 1]. An atom has half = 0."""

    centre: Floats
    half: Floats
    tilt: Floats
    mass: Floats

    def relative_variance(self) -> float:
        """For cells whose mean is 1."""
        offset = self.centre + self.half * self.tilt - 1
        return float(self.mass @ (offset**2 + self.half**2 * (1 / 3 - self.tilt**2)))


def open_fraction(tables: Integrals, log_q: float) -> float:
    """The chance that φ′ is not zero."""
    flats, is_all_flat, *_ = slopes.survey(tables)
    masses = flats.masses(log_q)
    return float(masses[flats.square > 0].sum() if is_all_flat else 1 - masses[flats.square == 0].sum())


def slope_cells(tables: Integrals, log_q: float, step: float) -> tuple[Cells, float]:
    """The law of d where it is not zero, scaled to mean 1. A cell spans about `step` standard deviations.

    Also the floor to which values of d too small to compute were raised, or 0 if hardly any were.
    """
    flats, is_all_flat, *_ = slopes.survey(tables)
    is_open = flats.square > 0
    places, index = np.unique(flats.square[is_open], return_inverse=True)
    masses = np.bincount(index, flats.masses(log_q)[is_open], len(places)).astype(float)
    parts = [Cells(places, 0 * places, 0 * places, masses)]
    curved, floor = ([], 0.0) if is_all_flat else _curved_cells(tables.shape, flats, np.exp(log_q / 2), step)
    cells = Cells(*np.hstack([np.array(part)[:, part.mass > 0] for part in parts + curved]))
    mass = cells.mass / cells.mass.sum()
    mean = mass @ (cells.centre + cells.half * cells.tilt)
    cells = Cells(cells.centre / mean, cells.half / mean, cells.tilt, mass)
    exact = open_fraction(tables, log_q) * (1 + slopes.relative_variances(tables, np.array([log_q]))[0]) - 1
    if not abs(cells.relative_variance() - exact) <= 0.02 * exact + 1e-12:
        raise NoAnswerError(
            f"The slopes of {tables.shape.name} at q = {np.exp(log_q):.4g} are too heavy-tailed or irregular "
            "to tabulate, so only the spectrum's mean and variance are known. Use simulate_spectrum."
        )
    return cells, floor / mean


def _curved_cells(shape: Shape, flats: slopes.Flats, sigma: float, step: float) -> tuple[list[Cells], float]:
    grid = _fine_grid(shape, sigma, step)
    turns = turning_points(shape.slope, grid, 1e3 * shape.precision)
    # The smallest eigenvalues come from where the slope changes sign.
    crossings, spacing = zeros(shape.slope, grid, 0 * grid), min(sigma, 1) * step
    crossings = crossings[(abs(crossings[:, None] - shape.kinks) > 1e-9).all(axis=1)]
    grid = np.union1d(
        grid, turns[:, None] + spacing * mirrored([0, *0.8 ** np.arange(40), *np.arange(1, 12, 0.25)])
    )
    grid = np.union1d(grid, crossings[:, None] + spacing * mirrored(0.8 ** np.arange(-8, 70)))
    low, high = grid[:-1], grid[1:]
    middle = (low + high)[:, None] / 2
    is_curved = ~((middle > flats.low) & (middle < flats.high)).any(axis=1)
    if not is_curved.any():
        return [], 0.0
    low, high = low[is_curved], high[is_curved]
    ends = shape.slope(low + (high - low) * np.array([[1e-6], [1 - 1e-6]]))
    if not np.isfinite(ends**4).all():
        raise NoAnswerError(
            f"The slopes of {shape.name} overflow at q = {sigma**2:.4g}, so only the spectrum's mean and "
            "variance are known. Use smaller variances, or simulate_spectrum."
        )
    # A slope that has cancelled to zero joins the smallest that has not.
    floor = max(_LEAST_SLOPE * abs(ends).max(), np.min(abs(ends), where=ends != 0, initial=np.inf)) ** 2

    def sample(low: Floats, high: Floats) -> tuple[Floats, Floats]:
        nodes, weights = gauss_legendre(3)
        half = (high - low)[:, None] / 2
        h = low[:, None] + half * (1 + nodes)
        mass = half * weights * normal_density(h / sigma) / sigma
        return np.maximum(shape.slope(h) ** 2, floor).ravel(), mass.ravel()

    # The density of d is infinite where φ′ turns, and jumps at the values that it takes beside a kink.
    beside_kinks = np.isin(np.array([low, high]), shape.kinks)
    special = np.concatenate([shape.slope(turns), ends[beside_kinks], [abs(ends).max()]]) ** 2
    knots = _knots(*sample(low, high), special[special > floor], step)
    d, mass = sample(*_split_at(low, high, ends, mirrored(np.sqrt(knots))))
    index = np.clip(np.searchsorted(knots, d) - 1, 0, len(knots) - 2)
    start, width = knots[:-1], np.diff(knots)
    total = np.bincount(index, mass, len(start)).astype(float)
    place = np.clip(
        np.bincount(index, mass * (d - start[index]), len(start)) / (total * width), 1e-3, 1 - 1e-3
    )
    # A linear density stays positive only while its mean is in the middle third. Otherwise the cell shrinks.
    left, right = np.maximum(3 * place - 2, 0), np.minimum(3 * place, 1)
    tilt = np.clip(2 * place - 1, -1 / 3, 1 / 3)
    cells = Cells(start + width * (left + right) / 2, width * (right - left) / 2, tilt, total)
    return [cells], float(floor) if mass[d <= floor].sum() > _VISIBLE_MASS else 0.0


def _fine_grid(shape: Shape, sigma: float, step: float) -> Floats:
    edges = np.union1d(shape.edges, shape.kinks)
    count = round(8 / step)
    own = np.linspace(edges[:-1], edges[1:], count // 2, endpoint=False).ravel()
    grid = np.union1d(sigma * np.linspace(-_REACH, _REACH, 10 * count + 1), [*own, *edges])
    grid = grid[abs(grid) <= sigma * _REACH]
    is_apart = np.diff(grid, prepend=-np.inf) > 1e-9 * np.maximum(abs(grid), min(sigma, 1))
    return np.union1d(grid[is_apart], shape.kinks[abs(shape.kinks) < sigma * _REACH])


def _knots(d: Floats, mass: Floats, special: Floats, step: float) -> Floats:
    """Cell edges that are close both in probability and in log d, and closer still beside special values."""
    order = np.argsort(d)
    d, mass = d[order], mass[order] / mass.sum()
    below, above = np.cumsum(mass), np.cumsum(mass[::-1])[::-1]
    share_above = np.cumsum((mass * d)[::-1])[::-1] / (mass @ d)
    score = np.clip(np.where(below < 0.5, ndtri(below - mass / 2), -ndtri(above - mass / 2)), -7, 7)
    care = np.clip((1e3 * np.minimum(below, share_above)) ** 0.12, 0.1, 1)
    position = np.maximum.accumulate(score) + np.cumsum(care * np.diff(np.log(d), prepend=np.log(d[0]))) / 3
    count = int((position[-1] - position[0]) / step) + 2
    knots = np.exp(np.interp(np.linspace(position[0], position[-1], count), position, np.log(d)))
    special = np.unique(special)
    after = np.clip(np.searchsorted(knots, special), 1, count - 1)
    offsets = np.outer(knots[after] - knots[after - 1], mirrored([0, *0.6 ** np.arange(round(0.8 / step))]))
    graded = (special[:, None] + offsets).ravel()
    top = max(d[-1], special.max(initial=0))
    knots = np.unique(np.clip([*knots, *graded, d[0], top], d[0], top))[::-1]
    knots = knots[np.diff(np.log(knots), prepend=np.inf) < -_NARROWEST][::-1]
    return knots if len(knots) > 1 else knots * [1 - _NARROWEST, 1 + _NARROWEST]


def _split_at(low: Floats, high: Floats, ends: Floats, levels: Floats) -> tuple[Floats, Floats]:
    """Cut each segment wherever the slope, which is nearly linear on it, crosses a level."""
    first, last = np.searchsorted(levels, np.sort(ends, axis=0))
    segment = np.repeat(np.arange(len(low)), last - first)
    level = levels[first[segment] + np.arange(len(segment)) - np.searchsorted(segment, segment)]
    share = np.clip((level - ends[0, segment]) / (ends[1] - ends[0])[segment], 0, 1)
    cuts = np.minimum(low[segment] + share * (high - low)[segment], high[segment])
    return np.sort(np.concatenate([low, cuts])), np.sort(np.concatenate([high, cuts]))


def _second_moment_kernel(x: NDArray[Any]) -> Complexes:
    """The mean of u² / (1 + x u) over [-1, 1]."""
    square = x * x
    result = square / 15 + 1 / 13
    for n in (11, 9, 7, 5, 3):
        result *= square
        result += 1 / n
    near = x[is_near := abs(x) > _SERIES_RADIUS]
    result[is_near] = (np.arctanh(near) / near - 1) / (near * near)
    return result


class Tables:
    """The cells of several gates. Arguments and results are [points, gates], and y stands for -z."""

    def __init__(self, laws: list[Cells]) -> None:
        self._cells = Cells(*np.hstack([np.empty((4, 0)), *laws]))
        self._gate: Indices = np.repeat(np.arange(len(laws)), [len(law.mass) for law in laws])
        self._starts = np.searchsorted(self._gate, np.arange(len(laws)))

    def _parts(self, points: int) -> list[slice]:
        size = max(1, _VALUES_AT_ONCE // max(len(self._gate), 1))
        return [slice(n, n + size) for n in range(0, points, size)] if len(self._gate) else []

    def _sum(self, values: Complexes) -> Complexes:
        return np.add.reduceat(values * self._cells.mass, self._starts, axis=1)

    def logit(self, log_y: Complexes) -> tuple[Complexes, Complexes]:
        """log E[y / (y + d)] - log E[d / (y + d)], and its slope in log y."""
        centre, half, tilt, _ = self._cells
        y, (inverse, share, bend) = np.exp(log_y), np.empty((3, *log_y.shape), complex)
        for part in self._parts(len(y)):
            reciprocal = 1 / (y[part][:, self._gate] + centre)
            x, own = half * reciprocal, centre * reciprocal
            kernel, poles = _second_moment_kernel(x), 1 / (1 - x * x)
            # The means of 1 and of x u, over 1 + x u and then over its square.
            odd = x * kernel * (3 * tilt - x)
            skew = x * (kernel - poles)
            even_2, odd_2 = poles + 3 * tilt * skew, x * (skew + 3 * tilt * (poles - 2 * kernel))
            inverse[part] = self._sum(reciprocal * (1 - odd))
            share[part] = self._sum(own * (1 - odd) + odd)
            bend[part] = self._sum(reciprocal * (own * even_2 + odd_2))
        return np.log(y * inverse / share), bend / (inverse * share)

    def potential(self, log_y: Complexes) -> Complexes:
        """E[log(1 + d / y)]."""
        centre, half, tilt, _ = self._cells
        y, result = np.exp(log_y), np.empty_like(log_y)
        for part in self._parts(len(y)):
            shifted = y[part][:, self._gate] + centre
            x = half / shifted
            kernel = _second_moment_kernel(x)
            rest = x * x * kernel + 1.5 * tilt * x * (1 + (x * x - 1) * kernel)
            result[part] = self._sum(np.log(shifted) + np.log(1 - x * x) / 2 + rest)
        return result - log_y
