"""Recognising a plain stack: linear layers in a chain, with one activation between them."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from meanfield.activations import Activation, activation
from meanfield.checks import Floats
from meanfield.errors import InputError
from meanfield.frameworks.adapter import Adapter, Affine, Call
from meanfield.frameworks.links import Experiment, Function, Link, named_candidates

_PROBES = np.array([-7.3, -2.6, -1.1, -0.3, 0.2, 0.9, 2.3, 7.9])


class NotPlainError(Exception):
    """The model is not a plain stack. The message says why."""


@dataclass(frozen=True)
class Stack:
    """A layer is hidden if it takes the activation straight from the layer before, and is not the head."""

    names: list[str]
    layers: list[Affine]
    act: Activation
    activated: list[int]  # the layers that the activation follows
    hidden: list[int]
    head: int | None
    experiment: Experiment

    @property
    def width(self) -> int:
        """The harmonic mean, since finite-width effects add up as 1 / width."""
        return round(len(self.activated) / sum(1 / self.layers[i].outputs for i in self.activated))


def find_stack(adapter: Adapter, top: Call) -> Stack:
    affines = {call.name: call.affine for call in top.walk() if call.affine}
    if not affines:
        raise NotPlainError("it runs no linear or convolution layer")
    _check_untied(adapter, affines)
    experiment = Experiment(adapter, frozenset(affines))
    names, tolerance = experiment.names, experiment.tolerance
    for name, times in Counter(names).items():
        if times != (affines[name].stacked or 1):
            raise NotPlainError(f"layer {name} runs {times} times with the same weights, or is an ensemble")
    layers = [affines[name] for name in names]
    last = len(layers) - 1
    if last < 1:
        raise NotPlainError("it runs fewer than two linear or convolution layers")
    act = _identify(adapter, experiment, [i for i in range(last) if layers[i].taps])
    # A model that ends on the activation, at the width it had before, has no head.
    is_headless = (
        act is not activation("linear")
        and layers[-1].inputs == layers[-1].outputs
        and experiment.elementwise[last].follows(act, tolerance)
    )
    direct, pooled = [], []
    for i, link in enumerate(experiment.elementwise[:last]):
        if link.follows(act, tolerance):
            direct.append(i)
        elif link.follows(np.asarray, tolerance):
            continue
        elif layers[i].taps and experiment.pooled[i].follows(act, tolerance) and experiment.is_isolated(i):
            pooled.append(i)
        elif (
            i < last - 1 or is_headless or not experiment.is_isolated(i)
        ):  # the head is scaled to whatever it gets
            raise NotPlainError(_obstacle(names, i, act))
    head = None if is_headless else last
    hidden = [i + 1 for i in direct if i + 1 != head]
    activated = sorted([*direct, *pooled, *[last] * is_headless])
    if not activated:
        raise NotPlainError(_obstacle(names, 0, act))
    return Stack(names, layers, act, activated, hidden, head, experiment)


def _obstacle(names: list[str], index: int, act: Any) -> str:
    return (
        f"between layers {names[index]} and {names[index + 1]} there is a skip, a normalisation or something "
        f"else than {act}"
    )


def _check_untied(adapter: Adapter, affines: dict[str, Affine]) -> None:
    parameters, holders = adapter.parameters(), dict[int, str]()
    for name, layer in affines.items():
        if layer.weight in parameters and holders.setdefault(id(parameters[layer.weight]), name) != name:
            raise NotPlainError(f"layers {holders[id(parameters[layer.weight])]} and {name} are tied")


def _identify(adapter: Adapter, experiment: Experiment, convolutions: list[int]) -> Activation:
    """The first activation other than the identity that explains a link."""
    tolerance, is_linear = experiment.tolerance, False
    held = held_functions(adapter)

    def links() -> Iterator[Link]:
        yield from experiment.elementwise[:-1]
        yield from (experiment.pooled[i] for i in convolutions)

    for link in links():
        if link.follows(np.asarray, tolerance):
            is_linear = True
            continue
        # In half precision several may fit. Errors below float32's rounding are ties, which the first wins.
        best = min(named_candidates(link), key=lambda act: max(link.error(act), 1e-6))
        if link.follows(best, tolerance):
            return best
        for function, in_numpy in held.values():
            if link.follows(in_numpy, tolerance):
                try:
                    return activation(getattr(function, "act", None) if _is_ours(function) else function)
                except InputError as error:
                    raise NotPlainError(f"its activation is beyond the theory ({error})") from None
    if is_linear:
        return activation("linear")
    raise NotPlainError(
        _obstacle(experiment.names, 0, "an activation that is in the catalogue, or is a module or attribute")
    )


def _is_ours(function: Any) -> bool:
    return isinstance(getattr(function, "act", None), Activation)


def held_functions(adapter: Adapter) -> dict[str, tuple[Any, Function]]:
    """Those of the model's functions that map a vector to a vector, each with a NumPy form."""

    def in_numpy(function: Any) -> Function:
        def evaluate(x: Floats) -> Floats:
            try:
                return adapter.evaluate(function, x).reshape(x.shape)
            except Exception:  # most of them are not activations
                return np.full(x.shape, np.nan)

        return evaluate

    found = {path: (function, in_numpy(function)) for path, function in adapter.functions().items()}
    return {path: pair for path, pair in found.items() if np.isfinite(pair[1](_PROBES)).all()}


class _OutsideTheStackError(Exception):
    """A swap reached an activation before the first layer or after the head."""


def swap_activation(adapter: Adapter, stack: Stack, new: Activation) -> list[str]:
    """Replace the activation between the stack's layers, and nowhere else. Returns the paths changed."""
    before, sample = stack.experiment, Link(_PROBES, stack.act(_PROBES))
    paths = [path for path, (_, f) in held_functions(adapter).items() if sample.follows(f, before.tolerance)]

    def swap_inside(some: list[str]) -> list[str]:
        try:
            with adapter.undone_on_error():
                adapter.swap(some, new)
                if not before.has_same_ends(before.repeated(), output=stack.head is not None):
                    raise _OutsideTheStackError
        except _OutsideTheStackError:
            half = len(some) // 2
            return swap_inside(some[:half]) + swap_inside(some[half:]) if half else []
        return some

    paths, after = swap_inside(paths), before.repeated()
    for i in stack.activated:
        if not (
            after.elementwise[i].follows(new, after.tolerance)
            or after.pooled[i].follows(new, after.tolerance)
        ):
            raise InputError(
                f"keep_activation=False cannot replace the {stack.act} after layer {stack.names[i]}: it is "
                "written into the model's code, or is also used outside the stack. Hold it as a module or "
                "as an attribute such as `activation`, or use keep_activation=True."
            )
    return paths
