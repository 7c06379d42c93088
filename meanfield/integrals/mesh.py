"""Cuts the real line into panels on which a function is as smooth as a polynomial of modest degree."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from meanfield.checks import Floats
from meanfield.interpolation import chebyshev_fit
from meanfield.quadrature import Panels, mirrored
from meanfield.roots import Function

FAR = 2.0**60

_NODES = 21
_START = mirrored(np.concatenate([np.arange(0, 8, 0.25), 2.0 ** np.arange(3, 61)]))
_MAX_PENDING = 4096
_TINY = 1e-45  # stands for 0; much smaller, and its powers would underflow


class Tail(NamedTuple):
    """The straight line that the function follows beyond `start`."""

    start: float
    value: float
    slope: float


class Mesh(NamedTuple):
    edges: Floats
    kinks: Floats
    tails: tuple[Tail | None, Tail | None]  # left and right
    resolved_to: float  # finite where the function keeps oscillating


def _points(low: Floats, high: Floats) -> Floats:
    """Chebyshev points of each panel. The ends lie just inside, so that a jump on an edge is not seen."""
    x = low[:, None] + (high - low)[:, None] * (chebyshev_fit(_NODES, with_ends=True)[0] + 1) / 2
    x[:, 0] = np.where(low == 0, _TINY, np.nextafter(low, high))
    x[:, -1] = np.where(high == 0, -_TINY, np.nextafter(high, low))
    return x


class Mesher:
    """`noise` is the function's rounding error, relative to the largest value it has reached so far."""

    def __init__(self, function: Function, noise: float) -> None:
        self.function, self.noise = function, noise
        self.x = _points(_START[:-1], _START[1:])
        self.y = function(self.x)
        sizes = np.median(np.nan_to_num(abs(self.y), posinf=0), axis=1).reshape(2, -1)
        sizes = np.maximum.accumulate(np.maximum(sizes[0, ::-1], sizes[1]))
        self._envelope = np.maximum(sizes, sizes[3])

    def size(self, x: Floats) -> Floats:
        """Roughly the largest |φ| between -x and x, and at least that between -1 and 1."""
        index = np.searchsorted(_START[len(_START) // 2 :], abs(x)) - 1
        return self._envelope[np.clip(index, 0, len(self._envelope) - 1)]

    def is_rough(self, low: Floats, high: Floats, *, max_growth: float = np.inf) -> NDArray[np.bool_]:
        y = self.function(_points(low, high))
        tail = abs(y @ chebyshev_fit(_NODES, with_ends=True)[1][:, -3:]).max(axis=1)
        inner_size, largest = self.size(np.minimum(abs(low), abs(high))), abs(y).max(axis=1)
        from_rounding_x = np.ptp(y, axis=1) * np.maximum(abs(low), abs(high)) / (high - low)
        is_smooth = tail <= self.noise * (np.maximum(largest, inner_size) + from_rounding_x)
        return ~is_smooth | (largest / max_growth > inner_size)

    def _tail(self, side: int) -> tuple[Tail | None, float]:
        """The line on one side, if there is one, and the distance out to which the function is finite."""
        half = len(self.x) // 2
        x, y = (array[::side, ::side][half:] for array in (self.x, self.y))
        edges = _START[::side][half:]
        finite = int(np.logical_and.accumulate(np.isfinite(y).all(axis=1)).sum())
        if finite < 8:
            return None, abs(edges[finite])
        far = edges[finite] / 2
        far_value, half_value = self.function(np.array([far, far / 2]))
        slope = (far_value - half_value) / (far / 2)
        allowed = self.noise * (self.size(x) + abs(y))
        for first in range(finite - 3):
            line = y[first, 0] + slope * (x[first:finite] - x[first, 0])
            if (abs(y[first:finite] - line) <= allowed[first:finite]).all():
                return Tail(edges[first], y[first, 0] - slope * (x[first, 0] - edges[first]), slope), np.inf
        return None, abs(edges[finite])

    def _split(self, edges: Floats) -> tuple[Floats, float]:
        pending = Panels(edges[:-1], edges[1:], np.zeros(len(edges) - 1, dtype=np.intp))
        found, resolved_to = [edges], np.inf
        while len(pending.low):
            distance = np.minimum(abs(pending.low), abs(pending.high))
            is_wide = pending.high - pending.low > np.maximum(1e-14 * distance, 1e-24)
            rough = self.is_rough(pending.low, pending.high) & is_wide & (distance < resolved_to)
            if rough.sum() > _MAX_PENDING:
                resolved_to = np.sort(distance[rough])[_MAX_PENDING]
            pending = pending.halved(rough & (distance < resolved_to))
            found.append(pending.low)
        edges = np.unique(np.concatenate(found))
        return edges[abs(edges) <= resolved_to], resolved_to

    def _merge(self, edges: Floats, fixed: Floats) -> Floats:
        """Drop every edge that is not needed: most are steps of the bisection towards a kink."""
        idle_rounds, parity = 0, 0
        while idle_rounds < 2 and len(edges) > 2:
            inner = np.arange(1 + parity, len(edges) - 1, 2)
            # A panel much larger than its inner end would hide what happens there.
            needed = self.is_rough(edges[inner - 1], edges[inner + 1], max_growth=16)
            needed |= np.isin(edges[inner], fixed)
            edges = np.delete(edges, inner[~needed])
            idle_rounds, parity = (idle_rounds + 1 if needed.all() else 0), 1 - parity
        is_sliver = np.diff(edges) < 1e-12 * abs(edges[1:])
        return np.union1d(np.delete(edges, np.flatnonzero(is_sliver)), fixed)

    def mesh(self, known_kinks: tuple[float, ...]) -> Mesh:
        (left, left_end), (right, right_end) = self._tail(-1), self._tail(1)
        low, high = left.start if left else -left_end, right.start if right else right_end
        fixed = np.union1d(known_kinks, [0.0])
        # A feature too narrow to have been seen may reach past a known kink into what looks like a tail.
        low, high = min(low, max(2 * fixed[0], -left_end)), max(high, min(2 * fixed[-1], right_end))
        edges = np.union1d(_START[(low <= _START) & (high >= _START)], [low, *fixed, high])
        edges, resolved_to = self._split(edges)
        edges = self._merge(edges, fixed)
        gaps = np.diff(edges, prepend=edges[0] - 1, append=edges[-1] + 1)
        radius = np.minimum(gaps[:-1], gaps[1:]) / 4
        kinks = np.union1d(edges[self.is_rough(edges - radius, edges + 0.7 * radius)], known_kinks)
        return Mesh(edges, kinks, (left, right), resolved_to)
