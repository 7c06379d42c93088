"""The named activations."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from scipy.special import expit, ndtr

from meanfield.activations.operations import Operations
from meanfield.checks import Floats, squash


@dataclass(frozen=True)
class Entry:
    """`value(m, x, **parameters)` takes its functions from `m`; `slope(x, **parameters)` is NumPy."""

    label: str
    value: Callable[..., Any]
    slope: Callable[..., Any]
    kinks: tuple[float, ...] = ()
    parameters: Mapping[str, float] = field(default_factory=dict)
    aliases: tuple[str, ...] = ()


_SELU_SCALE = 1.0507009873554805
_SELU_ALPHA = 1.6732632423543772
_GELU_CUBIC = 0.044715


def _sech_squared(x: Floats) -> Floats:
    # 1 - tanh² would cancel in the tails, which are all that is left of the slope at large q.
    return 1 / np.cosh(np.minimum(abs(x), 350)) ** 2


def _elu(m: Operations, x: Any, alpha: float) -> Any:
    return m.where(x > 0, x, m.number(alpha) * m.expm1(m.where(x > 0, 0, x)))


def _elu_slope(x: Floats, alpha: float) -> Floats:
    return np.where(x > 0, 1.0, alpha * np.exp(np.minimum(x, 0)))


def _gelu_tanh(m: Operations, x: Any) -> Any:
    return x * m.sigmoid(m.sqrt(8 / m.pi) * (x + m.number(_GELU_CUBIC) * x * x * x))


def _gelu_tanh_slope(x: Floats) -> Floats:
    x = np.clip(x, -40, 40)
    inner = math.sqrt(8 / math.pi) * (x + _GELU_CUBIC * x * x * x)
    return expit(inner) * (1 + x * expit(-inner) * math.sqrt(8 / math.pi) * (1 + 3 * _GELU_CUBIC * x * x))


def _mish_slope(x: Floats) -> Floats:
    softplus = np.logaddexp(np.minimum(x, 100), 0)
    return np.tanh(softplus) + np.minimum(x, 100) * _sech_squared(softplus) * expit(x)


CATALOGUE = {
    "linear": Entry("linear", lambda m, x: 1 * x, np.ones_like, aliases=("identity",)),
    "relu": Entry("ReLU", lambda m, x: m.where(x <= 0, 0, x), lambda x: 1.0 * (x > 0), kinks=(0,)),
    "leaky_relu": Entry(
        "leaky ReLU",
        lambda m, x, slope: m.where(x > 0, x, m.number(slope) * x),
        lambda x, slope: np.where(x > 0, 1.0, slope),
        kinks=(0,),
        parameters={"slope": 0.01},
    ),
    "tanh": Entry("tanh", lambda m, x: m.tanh(x), _sech_squared),
    "erf": Entry("erf", lambda m, x: m.erf(x), lambda x: 2 / math.sqrt(math.pi) * np.exp(-x * x)),
    "sigmoid": Entry(
        "sigmoid", lambda m, x: m.sigmoid(x), lambda x: expit(x) * expit(-x), aliases=("logistic",)
    ),
    "gelu": Entry(
        "GELU",
        lambda m, x: x * m.normal_cdf(x),
        lambda x: ndtr(x) + x * np.exp(-x * x / 2) / math.sqrt(2 * math.pi),
    ),
    "gelu_tanh": Entry("GELU (tanh form)", _gelu_tanh, _gelu_tanh_slope, aliases=("gelu_new",)),
    "silu": Entry(
        "SiLU", lambda m, x: x * m.sigmoid(x), lambda x: expit(x) * (1 + x * expit(-x)), aliases=("swish",)
    ),
    "elu": Entry("ELU", _elu, _elu_slope, kinks=(0,), parameters={"alpha": 1.0}),
    "selu": Entry(
        "SELU",
        lambda m, x: m.number(_SELU_SCALE) * _elu(m, x, _SELU_ALPHA),
        lambda x: _SELU_SCALE * _elu_slope(x, _SELU_ALPHA),
        kinks=(0,),
    ),
    "softplus": Entry("softplus", lambda m, x: m.softplus(x), expit),
    "mish": Entry("Mish", lambda m, x: x * m.tanh(m.softplus(x)), _mish_slope),
    "hard_tanh": Entry(
        "hard tanh", lambda m, x: m.clip(x, -1, 1), lambda x: 1.0 * (abs(x) < 1), kinks=(-1, 1)
    ),
    "relu6": Entry("ReLU6", lambda m, x: m.clip(x, 0, 6), lambda x: 1.0 * ((x > 0) & (x < 6)), kinks=(0, 6)),
    "sin": Entry("sin", lambda m, x: m.sin(x), np.cos, aliases=("sine",)),
}

_SPELLINGS = {squash(alias): name for name, entry in CATALOGUE.items() for alias in (name, *entry.aliases)}


def find_name(text: str) -> str | None:
    """The catalogue's key for a name as people type it, or None."""
    # A leading minus is mathematics, not a separator.
    return _SPELLINGS.get(squash(text)) if text.strip()[:1].isalpha() else None
