"""What the integrals must know about a function: its scales, kinks, singularities and limits."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from meanfield.checks import Floats
from meanfield.errors import InputError
from meanfield.integrals.mesh import FAR, Mesh, Mesher, Tail
from meanfield.quadrature import gauss_legendre
from meanfield.roots import Function

_NOISE_LEVELS = (2e-15, 1e-12)
_DIFFERENCE_NOISE = 2e-11
_ONE_SIDED_WEIGHTS = np.array([-137, 300, -300, 200, -75, 12]) / 60


class Slopes(NamedTuple):
    """The rectifier `where(x > 0, right * x, left * x)`."""

    left: float
    right: float

    @property
    def mean_square(self) -> float:
        return (self.left**2 + self.right**2) / 2

    @property
    def bend(self) -> float:
        """The share of the mean square that is not linear: 0 for a line, 1/2 for ReLU, 1 for |x|."""
        share = (self.right - self.left) ** 2 / (4 * self.mean_square)
        return share if share > 1e-18 else 0.0


@dataclass(frozen=True, eq=False)
class Shape:
    name: str
    value: Function
    slope: Function
    edges: Floats  # between them the function is smooth on the scale of the panel
    kinks: Floats
    near: Slopes | None  # the rectifier that it tends to at small scales, if any
    far: Slopes | None  # and at large scales
    tolerance: float  # promised
    precision: float = _NOISE_LEVELS[0]  # of its values and slopes
    resolved_to: float = np.inf
    is_steep: bool = False  # E[φ′²] is infinite, as at a jump

    def edges_within(self, distance: float) -> Floats:
        return self.edges[abs(self.edges) <= distance]

    def secant(self, middle: Floats, half: Floats) -> Floats:
        """The mean slope between `middle - half` and `middle + half`, however small `half` is."""
        middle, half = np.broadcast_arrays(middle, half)
        low, high = middle - half, middle + half
        (first, cut), (joint, last) = _panel_around(self.edges, low), _panel_around(self.edges, high)
        shortness = 64 if self.precision < _DIFFERENCE_NOISE else 1e5
        is_short = half * shortness < np.minimum(cut - first, last - joint)
        is_whole, is_cut = is_short & (cut == last), is_short & (cut == joint) & (not self.is_steep)
        result, is_long = np.empty(middle.shape), ~(is_whole | is_cut)
        result[is_long] = (self.value(high[is_long]) - self.value(low[is_long])) / (2 * half[is_long])
        result[is_whole] = _mean_slope(self.slope, middle[is_whole], half[is_whole])
        # An interval that spans an edge is averaged on each side of it.
        middle, half, cut = middle[is_cut], half[is_cut], cut[is_cut]
        left = (half + (cut - middle)) / 2
        sides = left * _mean_slope(self.slope, cut - left, left)
        sides += (half - left) * _mean_slope(self.slope, cut + (half - left), half - left)
        result[is_cut] = sides / half
        return result


def _panel_around(edges: Floats, x: Floats) -> tuple[Floats, Floats]:
    padded = np.concatenate([[-np.inf], edges, [np.inf]])
    index = np.searchsorted(edges, x)
    return padded[index], padded[index + 1]


def _mean_slope(slope: Function, middle: Floats, half: Floats) -> Floats:
    nodes, weights = gauss_legendre(4)
    return weights @ slope(middle + half * nodes[:, None]) / 2


def _differences(value: Function, edges: Floats) -> Function:
    """A slope from differences that point away from the nearest edge, so that none spans a kink."""

    def slope(x: Floats) -> Floats:
        low, high = _panel_around(edges, x)
        step = np.minimum(high - low, 4 * np.maximum(abs(x), 1)) / 1024
        step = np.where(x - low <= high - x, 1, -1) * 2 ** np.floor(np.log2(step))
        here = value(x)
        return sum(w * (value(x + n * step) - here) for n, w in enumerate(_ONE_SIDED_WEIGHTS[1:], 1)) / step

    return slope


def _past_overflow(function: Function, tails: tuple[Tail | None, ...], *, is_slope: bool) -> Function:
    """Continue along a straight tail where a form such as `log(1 + exp(x))` overflows."""

    def continued(x: Floats) -> Floats:
        y = function(x)
        if np.isfinite(y).all():
            return y
        for side, tail in zip((-1, 1), tails, strict=True):
            if tail:
                line = tail.slope if is_slope else tail.value + tail.slope * (x - tail.start)
                y = np.where(~np.isfinite(y) & (side * x > side * tail.start), line, y)
        return y

    return continued


def _without_cancellation(value: Function, slope: Function, radius: float) -> Function:
    """Rebuild φ near its zero from its slope, for forms such as `softplus(x) - log(2)`."""

    def repaired(x: Floats) -> Floats:
        y, is_near = np.array(value(x)), abs(x) < radius
        y[is_near] = x[is_near] * _mean_slope(slope, x[is_near] / 2, x[is_near] / 2)
        return y

    return repaired


def _far_slopes(value: Function) -> Slopes | None:
    x = np.array([[-FAR, FAR], [-FAR / 2**20, FAR / 2**20]])
    outer, inner = value(x) / x
    is_level = abs(outer - inner) <= 1e-9 * abs(outer)
    is_flat = (abs(outer) <= abs(inner) / 4) | (abs(outer) < 1e-16 * abs(outer).max())
    if not (np.isfinite(outer).all() and (is_level | is_flat).all() and (outer * is_level).any()):
        return None
    return Slopes(*(outer * is_level).tolist())


def _check_singularities(name: str, mesher: Mesher, edges: Floats) -> bool:
    """Refuse a pole. Say whether the slope's square fails to be integrable, from how it scales at edges."""
    step = np.array([1e-10, 1e-7])[:, None] * np.maximum(abs(edges), 1e-10)
    y = mesher.function(edges[:, None] + step[..., None] * np.array([-2, -1, 1, 2]))
    mass = (y**2).sum(axis=-1) * step
    if (is_pole := mass[0] > 0.9 * mass[1]).any():
        where = edges[is_pole][abs(edges[is_pole]).argmin()] + 0.0
        raise InputError(
            f"The activation {name} has a pole at x = {where:.6g}, so its moments are infinite. "
            "Use one that is bounded near every point."
        )
    change = abs(np.diff(y)).sum(axis=-1)
    energy = change**2 / step
    return bool(((energy[0] > 0.9 * energy[1]) & (change[0] > 1e3 * mesher.noise * mesher.size(edges))).any())


def _find_mesh(name: str, value: Function, kinks: tuple[float, ...]) -> tuple[Mesher, Mesh]:
    for noise in _NOISE_LEVELS:
        mesher = Mesher(value, noise)
        if (is_bad := ~np.isfinite(mesher.y) & (abs(mesher.x) <= 8) & (abs(mesher.x) > 1e-20)).any():
            where = mesher.x[is_bad][abs(mesher.x[is_bad]).argmin()]
            raise InputError(
                f"The activation {name} is not a finite real number at x = {where:.3g}, so its moments are "
                "infinite or undefined. Use one that is finite for every real x."
            )
        mesh = mesher.mesh(kinks)
        if mesh.resolved_to >= 1:
            return mesher, mesh
    raise InputError(
        f"The activation {name} is too rough to integrate: it is noisy, singular or computed in low "
        "precision. Compute it in float64, or write it as a formula."
    )


def survey(
    name: str, value: Function, slope: Function | None, kinks: tuple[float, ...], tolerance: float
) -> Shape:
    """Examine a function. Call this, and the functions it returns, with floating-point errors ignored."""
    mesher, mesh = _find_mesh(name, value, kinks)
    is_steep = _check_singularities(name, mesher, mesh.edges)
    precision = mesher.noise if slope else _DIFFERENCE_NOISE
    value = _past_overflow(value, mesh.tails, is_slope=False)
    slope = _past_overflow(slope, mesh.tails, is_slope=True) if slope else _differences(value, mesh.edges)

    near, tiny = None, np.array([-1, 1]) * 2.0**-100
    slopes, size = slope(tiny), mesher.size(tiny)
    if (abs(value(tiny)) <= mesher.noise * size).all() and (abs(slopes) > 1e-9 * size).any():
        if np.allclose(value(tiny) / tiny, slopes, rtol=1e-8, atol=1e-8 * abs(slopes).max()):
            near = Slopes(*(value(tiny) / tiny).tolist())
        elif 0 not in mesh.kinks or not is_steep:
            radius = np.min(abs(mesh.edges), where=mesh.edges != 0, initial=1) / 32
            if np.allclose(slope(tiny * 2**40), slopes, rtol=1e-8):
                value, near = _without_cancellation(value, slope, float(radius)), Slopes(*slopes.tolist())
    far = _far_slopes(value)
    return Shape(
        name,
        value,
        slope,
        mesh.edges,
        mesh.kinks,
        near,
        far,
        tolerance,
        precision,
        mesh.resolved_to,
        is_steep,
    )
