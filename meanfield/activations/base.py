"""The `Activation` class."""

from collections.abc import Callable
from typing import Any

from meanfield.activations.definition import Definition
from meanfield.errors import InputError


class Activation:
    def __init__(self, definition: Definition) -> None:
        self._definition = definition
        self.name = definition.name

    def __repr__(self) -> str:
        return self.name


def jax_form(act: Activation) -> Callable[[Any], Any]:
    """φ as a function that JAX can trace and differentiate."""
    if act._definition.jax is None:
        raise InputError(
            f"The activation {act} has no JAX form, so it cannot be simulated. "
            "Write it as a formula, such as 'x / (1 + abs(x))', or with jax.numpy."
        )
    return act._definition.jax


def sympy_form(act: Activation, x: Any) -> Any:
    """φ(x) as a SymPy expression."""
    if act._definition.sympy is None:
        raise InputError(
            f"The activation {act} is a callable, which has no symbolic form. "
            "Give a name or a formula, such as 'x / (1 + abs(x))'."
        )
    return act._definition.sympy(x)
