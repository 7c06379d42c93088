"""What φ is: the catalogue, formulas, callables, and their Gaussian moments."""

from functools import cache
from typing import Any

from meanfield.activations.base import Activation
from meanfield.activations.catalogue import CATALOGUE, find_name
from meanfield.activations.definition import Definition
from meanfield.activations.operations import NUMPY, jax_operations, sympy_operations


@cache
def _named(name: str, **given: float) -> Activation:
    entry = CATALOGUE[name]
    p = {**entry.parameters, **given}
    return Activation(
        Definition(
            name,
            entry.label,
            lambda x: entry.value(NUMPY, x, **p),
            lambda x: entry.slope(x, **p),
            lambda x: entry.value(jax_operations(), x, **p),
            lambda x: entry.value(sympy_operations(), x, **p),
            entry.kinks,
        )
    )


def activation(act: Any, **parameters: float) -> Activation:
    return act if isinstance(act, Activation) else _named(find_name(act), **parameters)
