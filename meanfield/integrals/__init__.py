"""Gaussian expectations of an elementwise function, to rounding error."""

import numpy as np

from meanfield.errors import InputError
from meanfield.integrals.closed_forms import Rectifier, Sine
from meanfield.integrals.gaussian import Integrals
from meanfield.integrals.shape import Shape, Slopes, survey
from meanfield.quadrature import mirrored
from meanfield.roots import Function

_PROBES = mirrored(np.concatenate([np.geomspace(1e-9, 1e9, 200), np.linspace(0.01, 10, 200)]))


def integrals_of(
    name: str, value: Function, slope: Function | None, kinks: tuple[float, ...], tolerance: float
) -> Integrals:
    """Examine a function, and refuse one whose moments do not exist."""
    with np.errstate(all="ignore"):
        if np.allclose(value(_PROBES), np.sin(_PROBES), rtol=1e-15, atol=0):
            edges = np.arange(-40.0, 41, 2)
            return Sine(Shape(name, np.sin, np.cos, edges, np.empty(0), Slopes(1, 1), None, tolerance))
        if not value(_PROBES).any():
            raise InputError(f"The activation {name} is zero everywhere. Use one that depends on x.")
        shape = survey(name, value, slope, kinks, tolerance)
        if shape.near and np.allclose(shape.near, shape.far or np.nan, rtol=1e-15, atol=0):
            line = np.where(_PROBES > 0, shape.near.right, shape.near.left) * _PROBES
            if np.allclose(shape.value(_PROBES), line, rtol=2e-15, atol=0):
                return Rectifier(shape, shape.near)
    integrals = Integrals(shape)
    if np.isnan(integrals.moments(np.ones(1)).value_error).any():
        raise InputError(
            f"The activation {name} grows so fast that its moments are infinite at q = 1. "
            "Use one that grows more slowly than exp(x^2 / 4)."
        )
    return integrals
