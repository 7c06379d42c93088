"""Activations given as torch functions and modules. Nothing here runs unless torch is already imported."""

import copy
import sys
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np

from meanfield.activations.callables import _PROBES, _name
from meanfield.activations.definition import Definition
from meanfield.checks import Floats
from meanfield.errors import InputError

Function = Callable[[Any], Any]


def is_tensor(x: Any) -> bool:
    return isinstance(x, getattr(sys.modules.get("torch"), "Tensor", ()))


def _evaluate(function: Function, x: Floats, *, slope: bool = False) -> Any:
    """The function's output or its slope, in float64 on the CPU, whatever mode the caller is in."""
    torch = sys.modules["torch"]
    with torch.inference_mode(False), torch.enable_grad(), torch.random.fork_rng(devices=[]):
        leaf = torch.tensor(x.ravel(), dtype=torch.float64, device="cpu", requires_grad=True)
        y = function(leaf.clone())  # the copy is for those that work in place
        if not slope:
            return y
        return torch.autograd.grad(y.sum(), leaf)[0] if y.requires_grad else torch.zeros_like(leaf)


def _in_numpy(function: Function, x: Floats, *, slope: bool = False) -> Floats:
    return _evaluate(function, x, slope=slope).detach().double().numpy().reshape(x.shape)


def accepts_tensors(function: Function) -> bool:
    try:
        return is_tensor(_evaluate(function, _PROBES))
    except Exception:  # anything at all can go wrong inside a user's function
        return False


def needs_torch(function: Function) -> bool:
    """Whether this is torch code. Plain arithmetic, which works on any array, is not."""
    if sys.modules.get("torch") is None:
        return False
    if isinstance(function, sys.modules["torch"].nn.Module):
        return True
    try:
        with np.errstate(all="ignore"):
            return is_tensor(function(_PROBES.copy()))
    except Exception as error:
        return "Tensor" in str(error) or accepts_tensors(function)


def _snapshot(function: Function) -> Function:
    """A module as it is now, following its argument's dtype and device. The original is never touched."""
    torch = sys.modules["torch"]
    if not isinstance(function, torch.nn.Module):
        return function
    frozen = copy.deepcopy(function).requires_grad_(False)

    @cache
    def converted(dtype: Any, device: Any) -> Function:
        with torch.inference_mode(False):
            return copy.deepcopy(frozen).to(dtype=dtype, device=device)

    return lambda x: converted(x.dtype, x.device)(x)


def _sample(function: Function, name: str) -> Floats:
    try:
        whole, part = _evaluate(function, _PROBES), _evaluate(function, _PROBES[3:8])
        _evaluate(function, _PROBES, slope=True)
    except Exception as error:
        raise InputError(
            f"The activation {name} failed on a float64 tensor ({type(error).__name__}: {str(error)[:120]}). "
            "Give an elementwise function of one tensor, a name or a formula."
        ) from error
    if whole.is_complex() or (whole.requires_grad and whole.element_size() < 8):
        raise InputError(
            f"The activation {name} returns {whole.dtype} for float64 input. Make it return real numbers in "
            "its input's precision."
        )
    whole, part = whole.detach().double().numpy(), part.detach().double().numpy()
    if whole.shape != _PROBES.shape or not np.allclose(part, whole[3:8], rtol=1e-9, atol=0, equal_nan=True):
        raise InputError(
            f"The activation {name} does not act on each unit alone, or is random. Give an elementwise "
            "function; normalisation and dropout are layers."
        )
    return whole


def torch_fingerprint(function: Function) -> bytes:
    """Changes when the function does, as a module's parameters can between calls."""
    return _sample(_snapshot(function), _name(function)).tobytes()


def define_torch_callable(function: Function, kinks: tuple[float, ...]) -> Definition:
    name, fixed = _name(function), _snapshot(function)
    value, slope = partial(_in_numpy, fixed), partial(_in_numpy, fixed, slope=True)
    return Definition(name, name, value, slope, None, None, kinks, 1e-10, lambda x: fixed(x.clone()))


def no_torch_form(name: str) -> InputError:
    return InputError(
        f"The activation {name} has no torch form, so it cannot act on a tensor. "
        "Write it as a formula, such as 'x / (1 + abs(x))', or with torch."
    )


def on_tensors_if_able(function: Function, name: str) -> Function:
    """The torch form of a callable that was defined through NumPy or JAX. Plain arithmetic has one."""
    is_able = cache(lambda: accepts_tensors(function))

    def apply(x: Any) -> Any:
        if not is_able():
            raise no_torch_form(name)
        return function(x.clone())

    return apply
