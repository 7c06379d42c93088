"""Argument checks and the size limits. Each check returns the clean form of its argument."""

import difflib
import math
import numbers
import re
import reprlib
from collections.abc import Collection
from typing import Any

import numpy as np
from numpy.typing import NDArray

from meanfield.errors import InputError

Floats = NDArray[np.floating[Any]]  # float64 throughout; NumPy's own annotations often lose the width

MAX_CELLS = 25_000_000
MAX_WIDTH = 1_000_000
MAX_DEPTH = 100_000
MAX_DRAWS = 10_000_000
MAX_TOKENS = 512
MAX_VECTORS = 2048  # examples times tokens: every pair of them is tracked


def reals(name: str, value: Any, *, max_size: int = MAX_CELLS) -> Floats:
    """Finite real numbers of any shape, as float64."""
    try:
        array = np.asarray(value)
        if array.size > max_size:
            raise InputError(f"{name} has {array.size:,} values; the limit is {max_size:,}. Use fewer.")
        if value is None or array.dtype.kind in "cUSMm":
            raise TypeError
        array = array.astype(np.float64, copy=False)
    except InputError:
        raise
    except (TypeError, ValueError, OverflowError):
        raise InputError(
            f"{name} must be a real number or a rectangular array of them; got {reprlib.repr(value)}."
        ) from None
    _require(name, array, np.isfinite(array), "must be finite", "Replace NaN and infinite values.")
    return array


def _require(name: str, array: Floats, valid: NDArray[np.bool_], rule: str, remedy: str) -> None:
    if not valid.all():
        raise InputError(f"{name} {rule}; got {float(array[~valid].flat[0])!r}. {remedy}")


def variances(name: str, value: Any) -> Floats:
    array = reals(name, value)
    _require(name, array, array >= 0, "is a variance and cannot be negative", "Use 0 or more.")
    return array + 0.0  # turns -0.0 into 0.0


def correlations(name: str, value: Any) -> Floats:
    """Cosines. One that rounding has pushed just past ±1 counts as ±1."""
    array = reals(name, value)
    _require(name, array, abs(array) <= 1 + 1e-15, "is a cosine", "Use a value from -1 to 1.")
    return np.asarray(np.clip(array, -1, 1))


def rates(name: str, value: Any) -> Floats:
    array = reals(name, value)
    valid = (array >= 0) & (array < 1)
    _require(name, array, valid, "is the fraction of units dropped", "Use at least 0 and less than 1.")
    return array


def single(name: str, array: Floats) -> float:
    if array.ndim:
        raise InputError(f"{name} must be a single number here; got an array of shape {array.shape}.")
    return float(array)


def real(name: str, value: Any) -> float:
    return single(name, reals(name, value))


def variance(name: str, value: Any) -> float:
    return single(name, variances(name, value))


def count(name: str, value: Any, *, limit: int, least: int = 1) -> int:
    """A whole number; 1e5 and NumPy or JAX integers will do."""
    number: Any = value if isinstance(value, numbers.Integral) else real(name, value)
    if isinstance(value, bool) or number != int(number) or number < least:
        raise InputError(f"{name} must be a whole number, {least} or more; got {value!r}.")
    if number > limit:
        raise InputError(f"{name} is {int(number):,}, past the limit of {limit:,}. Use a smaller value.")
    return int(number)


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_ | numbers.Integral) or value not in (0, 1):
        raise InputError(f"{name} must be True or False; got {reprlib.repr(value)}.")
    return bool(value)


def squash(text: str) -> str:
    """A name without its letter case or separators, so that 'Leaky-ReLU' matches 'leaky_relu'."""
    return re.sub(r"[\s_-]", "", text).lower()


def suggestion(text: str, options: Collection[str]) -> str:
    close = difflib.get_close_matches(text.lower(), options, n=1, cutoff=0.65)
    return f" Did you mean {close[0]!r}?" if close else ""


def choice(name: str, value: Any, options: Collection[str]) -> str:
    for option in options:
        if isinstance(value, str) and squash(value) == squash(option):
            return option
    hint = suggestion(value[:100], options) if isinstance(value, str) else ""
    raise InputError(f"{name} must be one of {', '.join(options)}; got {reprlib.repr(value)}.{hint}")


def broadcast(**arrays: Floats) -> tuple[Floats, ...]:
    try:
        shape = np.broadcast_shapes(*(array.shape for array in arrays.values()))
    except ValueError:
        shapes = ", ".join(f"{name} {array.shape}" for name, array in arrays.items() if array.ndim)
        raise InputError(
            f"These shapes do not broadcast: {shapes}. For every combination, index one with [:, None]."
        ) from None
    if math.prod(shape) > MAX_CELLS:
        names = " and ".join(name for name, array in arrays.items() if array.ndim)
        raise InputError(f"{names} make {math.prod(shape):,} cells; the limit is {MAX_CELLS:,}. Use fewer.")
    return tuple(np.broadcast_to(array, shape) for array in arrays.values())


def axis(name: str, value: Any) -> Floats:
    """One axis of a diagram: a variance, or a flat list of them."""
    array = np.atleast_1d(variances(name, value))
    if array.ndim != 1 or array.size == 0:
        raise InputError(
            f"{name} is an axis of the diagram: give a flat, non-empty list, not shape {array.shape}."
        )
    return array
