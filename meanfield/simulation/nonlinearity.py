"""An activation applied to vectors of any size, also past the dtype's range.

Far enough from 1, the usual activations are power laws to within rounding: tanh is x near zero and
constant near infinity. Beyond the range where φ is evaluated directly, its law carries the exponent.
An activation with no such law, like sin at infinity, overflows there.
"""

import math
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from meanfield.activations.base import Activation, jax_form
from meanfield.simulation.randomness import Randomness
from meanfield.simulation.scaled import ZERO, Scaled, power_of_two, rescale
from meanfield.simulation.step import Numbers, Pullback

# Binary exponents at which a law is looked for, outermost first, and how far φ is evaluated without one.
_REACHES = {"float32": (40, 32, 24, 16, 8), "float64": (160, 128, 96, 64, 32, 8)}
_LAWLESS_REACH = {"float32": 96, "float64": 960}
_STRIDE = 4
_PROBES = np.geomspace(0.01, 20, 16)

Degrees = tuple[float, float]  # for negative and for positive arguments


class Tail(NamedTuple):
    """Past `2**reach`, doubling x multiplies φ by `2**value` and φ′ by `2**slope`."""

    reach: int
    value: Degrees | None
    slope: Degrees | None


@dataclass(frozen=True)
class Nonlinearity:
    act: Activation
    small: Tail
    large: Tail

    def apply(self, x: Scaled, numbers: Numbers, random: Randomness) -> tuple[Scaled, Pullback]:
        within = jnp.clip(x.exponent, self.small.reach, self.large.reach)
        beyond = jnp.where(x.exponent < ZERO / 2, 0, x.exponent - within)
        value, slope = _value_and_slope(self.act, x.values * power_of_two(within))

        def exponent(small: Degrees | None, large: Degrees | None) -> Array:
            degree = jnp.where(beyond < 0, _degree(small, x.values, min), _degree(large, x.values, max))
            return jnp.where(beyond == 0, 0, beyond * degree)

        def pullback(cotangent: Scaled) -> Scaled:
            shift = exponent(self.small.slope, self.large.slope)
            return rescale(slope * cotangent.values, cotangent.exponent + shift)

        return rescale(value, exponent(self.small.value, self.large.value)), pullback


def _value_and_slope(act: Activation, x: Array) -> tuple[Array, Array]:
    phi = jax_form(act)
    return jax.jvp(lambda x: jnp.asarray(phi(x), x.dtype), (x,), (jnp.ones_like(x),))


def _degree(degrees: Degrees | None, values: Array, dominant: Any) -> Array | float:
    """Where the two signs follow different laws, as in ELU, the larger units set the vector's."""
    if degrees is None:
        return math.nan
    negative, positive = degrees
    if negative == positive:
        return positive
    if dominant(degrees) == positive:
        return jnp.where((values > 0).any(-1, keepdims=True), positive, negative)
    return jnp.where((values < 0).any(-1, keepdims=True), negative, positive)


@lru_cache(maxsize=256)
def nonlinearity(act: Activation, dtype: str) -> Nonlinearity:
    """The step for an activation, with its two tails found by probing it in this dtype."""
    reaches = np.outer([-1, 1], _REACHES[dtype])
    exponents = np.stack([reaches - _STRIDE * np.sign(reaches), reaches], axis=-1)
    points = np.multiply.outer(2.0**exponents, [-_PROBES, _PROBES])  # [tail, reach, inner/outer, sign, probe]
    values, slopes = jax.device_get(jax.jit(partial(_value_and_slope, act))(points.astype(dtype)))
    return Nonlinearity(act, *(_find_tail(reaches[end], values[end], slopes[end]) for end in range(2)))


def _find_tail(reaches: np.ndarray, values: np.ndarray, slopes: np.ndarray) -> Tail:
    direction = int(np.sign(reaches[0]))
    for reach, value, slope in zip(reaches, values, slopes, strict=True):
        # Values that are all zero here but not further in have underflowed, which is no law.
        underflowed = values.any() and not value[1].any()
        laws = _power_law(value, direction), _power_law(slope, direction)
        if not underflowed and None not in laws:
            return Tail(int(reach), *laws)
    return Tail(direction * _LAWLESS_REACH[values.dtype.name], None, None)


def _power_law(samples: np.ndarray, direction: int) -> Degrees | None:
    """The whole-number degrees that take the inner samples to the outer ones, if there are any."""
    tolerance = 16 * np.finfo(samples.dtype).eps
    if not np.isfinite(samples).all():
        return None
    degrees = {}
    for sign, (inner, outer) in enumerate(samples.astype(np.float64).swapaxes(0, 1)):
        if not inner.any() and not outer.any():
            continue
        if not inner.any() or not outer.any():
            return None
        degree = round(direction * (math.log2(abs(outer).max()) - math.log2(abs(inner).max())) / _STRIDE)
        if abs(np.ldexp(inner, direction * degree * _STRIDE) - outer).max() > tolerance * abs(outer).max():
            return None
        degrees[sign] = float(degree)
    # A side that is zero throughout fits the other's law.
    shared = next(iter(degrees.values()), 0.0)
    return degrees.get(0, shared), degrees.get(1, shared)
