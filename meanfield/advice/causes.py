"""The findings that only the theory can make. `findings` has those that a measurement can make too."""

import math

import numpy as np

from meanfield.advice.findings import COLLAPSE, Finding, Limits, lost_decades
from meanfield.results import format_log

# Set against real training: see docs/advice.md.
SENSITIVITY = Limits(4, 30)
CONDITIONING = Limits(0.9, 4)
GRADIENT_SPREAD = Limits(6, 30)
DEATH = Limits(0.05, 0.5)


def _times_as_wide(excess: float) -> str:
    return f"make the layers {np.ceil(10 * excess) / 10:.4g} times as wide"


def overflow(layer: int) -> Finding:
    cause = f"The variance grows until it is infinite, at layer {layer}."
    fix = "Lower the weight variance, or use an activation that grows no faster than x."
    return Finding("unstable_variance", cause, fix, math.inf, "high")


def repulsion(sensitivity: float) -> Finding | None:
    if not (risk := SENSITIVITY.risk(sensitivity)):
        return None
    cause = (
        f"The variance map repels: a small relative change in q0 is magnified {sensitivity:.3g} times, so "
        "inputs and seeds that differ a little in size end far apart."
    )
    fix = "Start at a much smaller q (see recommend), or shape the activation."
    return Finding("unstable_variance", cause, fix, sensitivity, risk)


def drowning(between: float, within: float, one_minus_c0: float) -> Finding | None:
    """From the last 1 - c of two inputs, and of two passes of one. Dropout would otherwise hide a collapse."""
    gap = max(between - within, 0)
    if not (risk := COLLAPSE.risk(lost_decades(gap, one_minus_c0))):
        return None
    cause = (
        f"Dropout drowns the signal: two passes of one input end at a cosine of {1 - within:.4g}, only "
        f"{gap:.2g} above that of different inputs."
    )
    fix = "Lower the dropout rate, apply it in fewer layers, or move it inside residual branches."
    return Finding("collapse", cause, fix, gap, risk)


def conditioning(spread: float, *, is_orthogonal: bool) -> Finding | None:
    if not (risk := CONDITIONING.risk(spread)):
        return None
    cause = (
        "A few directions carry the whole gradient: the variance of the Jacobian's spectrum over its squared "
        f"mean is {spread:.3g} times the width."
    )
    first = (
        "Make the activation more nearly linear (see recommend)"
        if is_orthogonal
        else "Use orthogonal weights"
    )
    fix = f"{first}, or {_times_as_wide(spread / CONDITIONING.medium)}."
    return Finding("ill_conditioned", cause, fix, spread, risk)


def death(probability: float) -> Finding | None:
    if not (risk := DEATH.risk(probability)):
        return None
    cause = f"With probability {probability:.3g}, an input switches off every unit of some layer."
    fix = "Use wider layers, or an activation with no flat part."
    return Finding("too_narrow", cause, fix, probability, risk)


def seed_spread(log_grad_var: float) -> Finding | None:
    if not (risk := GRADIENT_SPREAD.risk(log_grad_var)):
        return None
    cause = (
        f"Seeds disagree: the log of the gradient gain has a variance of about {log_grad_var:.3g}, so one "
        f"standard deviation is a factor of {format_log(math.sqrt(log_grad_var), 3)}."
    )
    fix = f"Use fewer layers, or {_times_as_wide(log_grad_var / GRADIENT_SPREAD.medium)}."
    return Finding("too_narrow", cause, fix, log_grad_var, risk)
