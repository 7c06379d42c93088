"""Activations given as Python functions."""

import functools
import numbers
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from meanfield.activations.definition import Definition, Elementwise
from meanfield.checks import Floats
from meanfield.errors import InputError

_PROBES = np.array([-30.1, -7.3, -2.2, -0.9, -0.31, -0.013, 0.017, 0.23, 0.8, 1.7, 4.9, 21.3])
_CHUNKS = (2**10, 2**15)  # JAX compiles once for each size


def _name(function: Any) -> str:
    if isinstance(function, functools.partial):
        settings = [
            *map(repr, function.args),
            *(f"{key}={value!r}" for key, value in function.keywords.items()),
        ]
        return f"{_name(function.func)}({', '.join(settings)})"
    name = getattr(function, "__name__", type(function).__name__)
    return "custom" if name == "<lambda>" else name


def _in_float64(function: Callable[[Any], Any]) -> Elementwise:
    """Evaluate a JAX function in double precision on the CPU, whatever the global settings."""
    import jax

    compiled = jax.jit(function)

    def evaluate(x: Floats) -> Floats:
        size = _CHUNKS[x.size > 4 * _CHUNKS[0]]
        chunks = np.pad(x.ravel(), (0, -x.size % size)).reshape(-1, size)
        with jax.enable_x64(True), jax.default_device(jax.local_devices(backend="cpu")[0]):
            return (
                np.array([compiled(chunk) for chunk in chunks], dtype=float)
                .ravel()[: x.size]
                .reshape(x.shape)
            )

    return evaluate


def _jax_definition(function: Callable[[Any], Any], name: str, kinks: tuple[float, ...]) -> Definition:
    import jax

    def value(x: Any) -> Any:
        return function(x) * 1.0

    def slope(x: Any) -> Any:
        # Forward mode, unlike reverse, is not poisoned by overflow in the branch of a `where` not taken.
        return jax.jvp(value, (x,), (jax.numpy.ones_like(x),))[1]

    with jax.enable_x64(True):
        dtype = jax.eval_shape(function, _PROBES).dtype
        try:
            jax.eval_shape(slope, _PROBES)
        except TypeError:  # a custom_vjp has no forward mode
            slope = jax.grad(lambda x: value(x).sum())
    _check_dtype(name, dtype)
    return Definition(name, name, _in_float64(value), _in_float64(slope), value, None, kinks, 1e-10)


def _check_dtype(name: str, dtype: np.dtype) -> None:
    if dtype != np.float64 and dtype.kind not in "biu":
        raise InputError(
            f"The activation {name} returns {dtype} for float64 input. Make it return real numbers in its "
            "input's precision."
        )


def _is_traceable(function: Callable[[Any], Any]) -> bool:
    import jax

    try:
        jax.eval_shape(function, jax.ShapeDtypeStruct(_PROBES.shape, np.float32))
    except Exception:  # anything at all can go wrong inside a user's function
        return False
    return True


def _probe(function: Callable[[Any], Any], name: str) -> tuple[Callable[[Any], Any], Any]:
    """The function in a form that takes arrays, and its values at the probes."""
    try:
        return function, function(_PROBES.copy())
    except Exception as error:
        try:
            if isinstance(function(0.5), numbers.Real):  # math.tanh, or a function with an `if`
                vectorised = np.vectorize(_without_overflow(function), otypes=[float])
                return vectorised, vectorised(_PROBES)
        except Exception:
            pass
        raise InputError(
            f"The activation {name} failed on a NumPy array ({type(error).__name__}: {str(error)[:120]}). "
            "Give a NumPy or JAX function of one array, a name or a formula."
        ) from error


def _without_overflow(function: Callable[[float], float]) -> Callable[[float], float]:
    def guarded(x: float) -> float:
        try:
            return function(float(x))
        except (OverflowError, ZeroDivisionError):
            return np.nan

    return guarded


def fingerprint(function: Callable[[Any], Any]) -> bytes:
    """Changes when the function does, as a closure can between calls."""
    with np.errstate(all="ignore"):
        return np.asarray(_probe(function, _name(function))[1]).tobytes()


def define_callable(function: Callable[[Any], Any], kinks: tuple[float, ...]) -> Definition:
    name = _name(function)
    with np.errstate(all="ignore"):
        on_arrays, sample = _probe(function, name)
        if np.shape(sample) != _PROBES.shape or not np.allclose(
            on_arrays(_PROBES[3:8].copy()), sample[3:8], rtol=1e-5, atol=0, equal_nan=True
        ):
            raise InputError(
                f"The activation {name} does not act on each unit alone, or is random. Give an elementwise "
                "function; normalisation and dropout are layers."
            )
    if "jax" in sys.modules and isinstance(sample, sys.modules["jax"].Array):
        if _is_traceable(function):
            return _jax_definition(function, name, kinks)
        raise InputError(f"The activation {name} mixes JAX with code that JAX cannot trace. Use one library.")
    _check_dtype(name, np.asarray(sample).dtype)

    def value(x: Floats) -> Floats:
        return np.asarray(on_arrays(x.flatten()), dtype=float).reshape(x.shape)

    # Plain arithmetic such as `x / (1 + abs(x))` works on JAX arrays too; `jax_form` finds out.
    return Definition(name, name, value, None, function, None, kinks, 1e-7)


def has_jax_form(definition: Definition) -> bool:
    if definition.jax is None:
        return False
    return definition.slope is not None or _is_traceable(definition.jax)
