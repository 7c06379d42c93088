"""Gaussian expectations of an elementwise function, to rounding error."""

import numpy as np

from meanfield.checks import Floats
from meanfield.errors import InputError
from meanfield.integrals.closed_forms import Rectifier, Sine
from meanfield.integrals.gaussian import Integrals
from meanfield.integrals.shape import Shape, Slopes, survey
from meanfield.quadrature import mirrored
from meanfield.roots import Function

_PROBES = mirrored(np.concatenate([np.geomspace(1e-9, 1e9, 200), np.linspace(0.01, 10, 200)]))


def _probes(edges: Floats) -> Floats:
    """With points on and between the edges, where a narrow feature would be."""
    edges = np.unique(edges)
    points = np.concatenate([_PROBES, edges, (edges[:-1] + edges[1:]) / 2])
    return points[points != 0]


def integrals_of(
    name: str, value: Function, slope: Function | None, kinks: tuple[float, ...], tolerance: float
) -> Integrals:
    """Examine a function, and refuse one whose moments do not exist."""
    with np.errstate(all="ignore"):
        probes = _probes(np.array(kinks))
        if np.allclose(value(probes), np.sin(probes), rtol=1e-15, atol=0):
            edges = np.arange(-40.0, 41, 2)
            return Sine(Shape(name, np.sin, np.cos, edges, np.empty(0), Slopes(1, 1), None, tolerance))
        if not value(probes).any():
            raise InputError(f"The activation {name} is zero everywhere. Use one that depends on x.")
        shape = survey(name, value, slope, kinks, tolerance)
        if shape.near and np.allclose(shape.near, shape.far or np.nan, rtol=1e-15, atol=0):
            probes = _probes(shape.edges)
            line = np.where(probes > 0, shape.near.right, shape.near.left) * probes
            if np.allclose(shape.value(probes), line, rtol=2e-15, atol=0):
                return Rectifier(shape, shape.near)
    integrals = Integrals(shape)
    if np.isnan(integrals.moments(np.ones(1)).value_error).any():
        raise InputError(
            f"The activation {name} grows so fast that its moments are infinite at q = 1. "
            "Use one that grows more slowly than exp(x^2 / 4)."
        )
    return integrals
