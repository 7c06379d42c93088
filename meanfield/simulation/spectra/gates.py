"""Small slopes. In a saturated unit they are the small singular values, so their own digits count."""

from dataclasses import replace
from functools import lru_cache

import jax
import numpy as np

from meanfield.activations import activation
from meanfield.activations.base import Activation, jax_form, sympy_form
from meanfield.errors import InputError
from meanfield.simulation.nonlinearity import Nonlinearity
from meanfield.simulation.program import Pattern

_PROBES = np.outer([-1, 1], np.geomspace(1, 1e4, 4000))
_FADED = 1e-12
_UNDERFLOW = 1e-280
_MARGIN = 1e6  # a slope this far above the smallest that can be computed has six digits


def with_precise_slopes(pattern: Pattern) -> Pattern:
    """Inside a residual branch, small slopes are added to the skip's 1, and need no care."""
    return tuple(
        tuple(
            replace(step, act=_precise(step.act)) if isinstance(step, Nonlinearity) else step
            for step in steps
        )
        for steps in pattern
    )


@lru_cache(maxsize=256)
def _precise(act: Activation) -> Activation:
    """JAX takes tanh′ from 1 − tanh², which cancels. A formula's derivative is written not to."""
    if not _MARGIN * _UNDERFLOW < slope_floor(act) < 1:
        return act
    import sympy

    try:
        twin = activation(sympy_form(act, sympy.Symbol("x", real=True)))
    except InputError:  # a callable has no formula
        return act
    return min(act, twin, key=slope_floor)


@lru_cache(maxsize=256)
def slope_floor(act: Activation) -> float:
    """The size below which a computed φ′ has lost its digits. It is 0 if φ′ vanishes only exactly."""
    with jax.ensure_compile_time_eval(), jax.enable_x64(True):
        slopes = abs(np.asarray(jax.jit(lambda x: jax.jvp(jax_form(act), (x,), (0 * x + 1,))[1])(_PROBES)))
    floors = [0.0]
    for side in slopes:
        smallest = side.min(where=side > 0, initial=np.inf)
        if smallest < _FADED * np.nanmax(slopes) and (side == 0).any():
            floors.append(_MARGIN * max(float(smallest), _UNDERFLOW))
    return max(floors)
