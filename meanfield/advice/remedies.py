"""Changes to a network that might cure it, mildest first. `diagnose` judges each one."""

import contextlib
import dataclasses
import math
import warnings
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any, NamedTuple

from scipy.optimize import brentq

from meanfield.activations import Activation
from meanfield.advice.candidates import Candidate, candidates
from meanfield.errors import MeanfieldWarning, NoAnswerError
from meanfield.layers import Attention, Block, Dense, Dropout, Layer, Residual
from meanfield.network import Network, distinct_layers, walk
from meanfield.theory.propagation import propagate

_SCALE_KINDS = {"vanishing_gradient", "exploding_gradient", "unstable_variance"}
_LOG_FACTOR_REACH = math.log(1e4)


class Remedy(NamedTuple):
    """A network and its q0, and the steps that led there from the user's."""

    net: Network
    q0: float
    steps: tuple[str, ...] = ()

    def then(self, step: str, change: Callable[[Any], Layer], kind: Any) -> "Remedy":
        """With `change` applied to every layer of this kind. A step that changes nothing is left out."""
        net = _edited(self.net, change, kind)
        return self if net.blocks == self.net.blocks else Remedy(net, self.q0, (*self.steps, step))

    def __str__(self) -> str:
        text = "; ".join(self.steps)
        return f"{text[:1].upper()}{text[1:]}."


def remedies(net: Network, q0: float, kinds: set[str]) -> Iterator[Remedy]:
    """What is worth trying against findings of these kinds."""
    start = _less_dropout(Remedy(net, q0)) if "collapse" in kinds else Remedy(net, q0)
    is_residual = bool(_layers(net, Residual))
    seen = {(net.blocks, q0)}
    for remedy in _for_residual(start) if is_residual else _for_chain(start, kinds):
        if (key := (remedy.net.blocks, remedy.q0)) not in seen:
            seen.add(key)
            yield remedy


def _edited(net: Network, change: Callable[[Any], Layer], kind: Any) -> Network:
    def edit_layer(layer: Layer) -> Layer:
        if isinstance(layer, Residual):
            layer = Residual(*edit(layer.branch), scale=layer.scale)
        return change(layer) if isinstance(layer, kind) else layer

    @cache
    def edit(block: Block) -> Block:
        return tuple(map(edit_layer, block))

    return Network([edit(block) for block in net.blocks], width=net.width, tokens=net.tokens)


def _layers(net: Network, kind: Any) -> list[Any]:
    return [layer for block in net.blocks for layer in walk(block) if isinstance(layer, kind)]


def _dense(layer: Dense, **changes: Any) -> Dense:
    return Dense(
        **{name: getattr(layer, name) for name in ("weight_var", "bias_var", "width", "weights")} | changes
    )


def rounded(number: float, digits: int) -> float:
    """What is tried must be the very number that is printed."""
    return float(f"{number:.{digits}g}")


def _less_dropout(start: Remedy) -> Remedy:
    """Each dropout layer on the main path erases about its rate's share of the signal."""
    rates = [layer.rate for block in start.net.blocks for layer in block if isinstance(layer, Dropout)]
    limit = rounded(1 / max(len(rates), 10), 1)
    if max(rates, default=0) <= limit:
        return start
    return start.then(
        f"lower dropout rates to {limit:g}", lambda layer: Dropout(min(layer.rate, limit)), Dropout
    )


def _for_residual(start: Remedy) -> Iterator[Remedy]:
    yield from _damped(start)
    usual = start.then(
        "lower each weight_var to 2 at most",
        lambda layer: _dense(layer, weight_var=min(layer.weight_var, 2)),
        Dense,
    )
    yield from _damped(usual)


def _damped(start: Remedy) -> Iterator[Remedy]:
    yield start
    start = start.then(
        "lower qk_var to 1", lambda layer: dataclasses.replace(layer, qk_var=min(layer.qk_var, 1)), Attention
    )
    yield start
    count = len(_layers(start.net, Residual))
    # The variances of centred branches add up, but the amplitudes of those with a mean do.
    for scale in (rounded(count**-0.5, 2), rounded(1 / count, 2)):

        def damp(layer: Residual, scale: float = scale) -> Residual:
            return layer if abs(layer.scale) <= scale else Residual(*layer.branch, scale=scale)

        yield start.then(f"lower the scale of residual branches to {scale:g}", damp, Residual)


def _for_chain(start: Remedy, kinds: set[str]) -> Iterator[Remedy]:
    yield start
    balanced = _balanced(start) if start.steps or kinds & _SCALE_KINDS else start
    yield balanced
    if "ill_conditioned" in kinds:
        yield balanced.then(
            "use orthogonal weights", lambda layer: _dense(layer, weights="orthogonal"), Dense
        )
    acts = _layers(start.net, Activation)
    if len(set(acts)) == 1:
        with contextlib.suppress(NoAnswerError):
            options = candidates(acts[0], len(acts), start.net.width, keep_activation=False)
            kept = next(option for option in options if option.activation is acts[0])
            for option in (kept, *(option for option in options if option.shaping)):
                yield _adopted(start, option)


def _balanced(start: Remedy) -> Remedy:
    """With every weight variance multiplied by the factor at which gradients keep their scale."""

    def times(factor: float) -> Callable[[Dense], Dense]:
        return lambda layer: _dense(layer, weight_var=layer.weight_var * factor)

    @cache
    def log_gain(log_factor: float) -> float:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", MeanfieldWarning)
            layers = propagate(_edited(start.net, times(math.exp(log_factor)), Dense), q0=start.q0, c0=1)
        return float(layers.log_grad_gain[0])

    if not math.isfinite(log_gain(0)) or abs(log_gain(0)) < 0.1:
        return start
    near, far = 0.0, -math.copysign(_LOG_FACTOR_REACH / 16, log_gain(0))
    while log_gain(far) * log_gain(0) > 0 and abs(far) < _LOG_FACTOR_REACH:
        near, far = far, 2 * far
    if not -math.inf < log_gain(far) * log_gain(0) <= 0:
        return start
    factor = math.exp(brentq(log_gain, near, far, xtol=1e-5, disp=False))
    variances = {layer.weight_var for layer in distinct_layers(start.net) if isinstance(layer, Dense)}
    if len(variances) > 1:
        factor = rounded(factor, 4)
        return start.then(f"multiply every weight_var by {factor:g}", times(factor), Dense)
    variance = rounded(factor * variances.pop(), 4)
    return start.then(f"set weight_var={variance:g}", lambda layer: _dense(layer, weight_var=variance), Dense)


def _adopted(start: Remedy, option: Candidate) -> Remedy:
    weight_var, bias_var = rounded(option.weight_var, 6), rounded(option.bias_var, 6)
    remedy = start.then(
        f"replace the activation by {option.shaping}", lambda _: option.activation, Activation
    )
    remedy = remedy.then(
        f"use {option.weights} weights with weight_var={weight_var:g} and bias_var={bias_var:g}",
        lambda layer: _dense(layer, weight_var=weight_var, bias_var=bias_var, weights=option.weights),
        Dense,
    )
    if option.q == start.q0:
        return remedy
    return Remedy(remedy.net, option.q, (*remedy.steps, f"scale the first layer to q0={option.q:g}"))
