"""Moments as unevaluated integrals over standard normal variables."""

from functools import lru_cache
from typing import Any

import mpmath
import numpy as np
import sympy
from scipy.integrate import tanhsinh
from sympy import Expr, exp, oo, pi, sqrt

from meanfield.activations.conversion import from_sympy, to_sympy
from meanfield.activations.operations import NUMPY
from meanfield.activations.primitives import Tree
from meanfield.activations.rewriting import stabilise
from meanfield.activations.trees import (
    X,
    compile_tree,
    differentiate,
    is_constant,
    linear_form,
    nodes,
    switches,
)
from meanfield.checks import Floats
from meanfield.errors import AccuracyWarning, NoAnswerError, warn
from meanfield.symbolic.moments import Moments, c, q, x

_TOLERANCE = 1e-10
_REACH = 38.0  # the normal density underflows just past this
_TAIL = 30.0
_BULK = 11.0
_EDGES = (-_REACH, -_TAIL, -_BULK, 0.0, _BULK, _TAIL, _REACH)
_MAX_CUTS = 40
_VARIABLES = sympy.symbols("outer inner")


class GaussianIntegral(sympy.Integral):
    """An `Integral` whose `evalf` cuts the range at kinks, and works in two dimensions too."""

    def _eval_evalf(self, prec: int) -> Any:
        is_whole_plane = len(self.limits) <= 2 and all(limit[1:] == (-oo, oo) for limit in self.limits)
        if self.free_symbols or not is_whole_plane:
            return None
        if self.function.has(sympy.DiracDelta, sympy.Derivative, sympy.Subs):
            return None
        value, cuts = _in_float64(self)
        if len(self.limits) == 2 or value == 0:
            return sympy.Float(value)
        # mpmath's stopping rule is absolute, so it is given an integral of size 1.
        integrand = sympy.lambdify(self.variables, self.function, "mpmath", dummify=True)
        with mpmath.workprec(prec + 20):
            points = sorted([*cuts, *(mpmath.mpf(cut.evalf(mpmath.mp.dps)) for cut in self._exact_cuts())])
            return sympy.Float(value * mpmath.quad(lambda z: integrand(z) / value, points), precision=prec)

    def _exact_cuts(self) -> list[Expr]:
        return [
            to_sympy(-switch.xreplace({X: sympy.S.Zero}) / differentiate(switch), x)
            for switch in switches(from_sympy(self.function, {self.variables[0]: X}))
            if (form := linear_form(switch)) and abs(form[1]) < _REACH * abs(form[0])
        ]


def integral_moments(phi: Expr) -> Moments:
    z, z1, z2 = sympy.symbols("z z1 z2", real=True)

    def average(f: Expr, *normals: Expr) -> Expr:
        density = exp(-sum(normal**2 for normal in normals) / 2) / sqrt(2 * pi) ** len(normals)
        return GaussianIntegral(f * density, *((normal, -oo, oo) for normal in normals))

    def at(f: Expr, normal: Expr) -> Expr:
        return f.xreplace({x: sqrt(q) * normal})

    tree = from_sympy(phi, {x: X})
    return Moments(
        square=average(at(phi, z) ** 2, z),
        product=average(at(phi, z1) * at(phi, c * z1 + sqrt(1 - c**2) * z2), z2, z1),
        slope=oo if _has_jump(tree) else average(at(to_sympy(differentiate(tree), x), z) ** 2, z),
    )


def _function(tree: Tree, variables: Any = (X,)) -> Any:
    program = compile_tree(stabilise(tree), variables, is_slope=True)

    def evaluate(*arrays: Floats) -> Floats:
        with np.errstate(all="ignore"):
            return program(NUMPY, *arrays) + np.zeros(np.broadcast(*arrays).shape)

    return evaluate


def _zeros(f: Any, reach: float) -> Floats:
    """Where f changes sign, within `reach` of 0."""
    sizes = np.geomspace(1e-9, reach, 4000)
    grid = np.concatenate([-sizes[::-1], [0], sizes])

    def sign(points: Floats) -> Floats:
        return np.nan_to_num(np.sign(f(points)))

    # Bisection on the sign also finds the end of a stretch on which f is 0.
    changes = np.flatnonzero(np.diff(sign(grid)))
    low, high = grid[changes], grid[changes + 1]
    start = sign(low)
    for _ in range(55):
        middle = (low + high) / 2
        is_before = sign(middle) == start
        low, high = np.where(is_before, middle, low), np.where(is_before, high, middle)
    return np.where(abs(low) < 1e-24, 0.0, low)


def _has_jump(tree: Tree) -> bool:
    phi = _function(tree)
    points = np.concatenate([[], *(_zeros(_function(switch), 1e6) for switch in switches(tree))])
    near, far = (
        abs(phi(points + step * (1 + abs(points))) - phi(points - step * (1 + abs(points))))
        for step in (1e-13, 1e-7)
    )
    return bool(((near > 0.9 * far) & (near > 1e-12 * abs(phi(points)))).any())


def _cut_lines(tree: Tree) -> Floats:
    """Rows (a, b, t) for the lines a·outer + b·inner = t on which the integrand kinks or turns sharply."""
    arguments = (node.args[0] for node in nodes(tree) if node.is_Function and not is_constant(node))
    samples = np.linspace(-1.3, 1.7, 11)
    lines = [np.empty((0, 3))]
    for quantity in dict.fromkeys([*switches(tree), *arguments]):
        # Whatever is inside an activation varies along one direction only.
        gradients = np.stack(
            [_function(differentiate(quantity, v), _VARIABLES)(samples, samples / 3) for v in _VARIABLES]
        )
        lengths = np.nan_to_num(np.hypot(*gradients), posinf=0)
        if lengths.any():
            a, b = gradients[:, lengths.argmax()] / lengths.max()
            f = _function(quantity, _VARIABLES)
            offsets = _zeros(lambda t, f=f, a=a, b=b: f(a * t, b * t), _REACH)
            lines.append(np.stack(np.broadcast_arrays(a, b, offsets), 1))
    found = np.concatenate(lines)
    found *= np.where(found[:, [1]] < 0, -1, 1)  # so that each line is listed once
    found = np.unique(found, axis=0)
    return found[np.argsort(abs(found[:, 2]))[:_MAX_CUTS]]


def _edges(cuts: Floats, reach: float) -> Floats:
    fixed = np.array([edge for edge in _EDGES if abs(edge) <= reach])
    fixed = np.broadcast_to(fixed, (*cuts.shape[:-1], fixed.size))
    return np.sort(np.concatenate([fixed, np.clip(cuts, -reach, reach)], axis=-1))


def _panels(f: Any, edges: Floats, *args: Floats, **effort: float) -> tuple[Floats, Floats]:
    """The integral between each two neighbouring edges, and its estimated error."""
    low, high = edges[..., :-1], edges[..., 1:]
    high = np.where(high - low < 1e-14 * abs(low), low, high)  # too thin to hold a node
    result = tanhsinh(f, low, high, args=args, rtol=1e-14, **effort)
    return result.integral, result.error


@lru_cache(maxsize=64)
def _in_float64(integral: GaussianIntegral) -> tuple[float, list[float]]:
    """The integral's value, and the points at which its outer range was cut."""
    tree = from_sympy(integral.function, dict(zip(integral.variables[::-1], _VARIABLES, strict=False)))
    f = _function(tree, _VARIABLES)
    lines = _cut_lines(tree)
    a, b, t = lines[lines[:, 1] != 0].T

    crossing = lines[lines[:, 0] != 0]

    def integrate(g: Any, reach: float, **effort: float) -> tuple[Floats, Floats, float]:
        inner_errors = [0.0]

        def section(outer: Floats) -> Floats:
            if len(integral.limits) == 1:
                return g(outer, outer)
            outer = outer[..., None]
            values, errors = _panels(
                lambda w, z: g(z, w), _edges((t - a * outer) / b, reach), outer, **effort
            )
            inner_errors.append(np.nanmax(errors.sum(-1), initial=0))
            return values.sum(-1)

        edges = np.unique(_edges(crossing[:, 2] / crossing[:, 0], reach))
        values, errors = _panels(section, edges, **effort)
        return edges, values, errors.sum() + max(inner_errors)

    edges, masses, _ = integrate(lambda z, w: abs(f(z, w)), _REACH, minlevel=2, maxlevel=2)
    size, distances = masses.sum(), np.minimum(abs(edges[:-1]), abs(edges[1:]))
    if not (np.isfinite(size) and masses[distances >= _TAIL].sum() <= _TOLERANCE * size):
        raise NoAnswerError("The integral is infinite, or too large to evaluate. Use a smaller q.")
    reach = _BULK if masses[distances >= _BULK].sum() <= 1e-18 * size else _REACH
    _, values, error = integrate(f, reach, minlevel=4, maxlevel=7, atol=1e-16 * size + 1e-300)
    if not error <= _TOLERANCE * size:
        warn(f"The integral's relative error may be as large as {error / size:.0e}.", AccuracyWarning)
    return float(values.sum()), edges.tolist()
