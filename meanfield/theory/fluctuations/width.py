"""`required_width`: the width that keeps the gradient alike from seed to seed."""

import math
from typing import Any

from scipy.special import ndtri

from meanfield import checks
from meanfield.activations import activation
from meanfield.errors import InputError, NoAnswerError
from meanfield.network import mlp
from meanfield.theory.fluctuations.prediction import predict, warn_of

BAND_SCORE = float(ndtri(0.95))  # nine in ten normal values lie within this many standard deviations

_SCALED_GUESSES = 8


def required_width(
    act: Any,
    *,
    depth: int,
    factor: float,
    weight_var: float,
    bias_var: float = 0,
    weights: str = "gaussian",
    q0: float = 1,
) -> int:
    """The smallest width of `mlp` that keeps nine seeds in ten within `factor` of the typical gradient.

    The gradient is its norm at layer 0, `sqrt(grad_gain[0])`, for one input. With σ the standard deviation
    of its log across seeds, the condition is `1.645 σ <= log(factor)`. That is nine in ten, between the
    geometric mean divided by `factor` and multiplied by it, as far as the norm is log-normal.

    Raises:
        NoAnswerError: if no width up to the limit of a million is enough.

    Warns:
        AccuracyWarning: if the answer lies outside the range where `finite_width` is validated.

    Example:
        >>> required_width("relu", depth=100, factor=2, weight_var=2)
        708
    """
    act, q0, factor = activation(act), checks.variance("q0", q0), checks.real("factor", factor)
    depth = checks.count("depth", depth, limit=checks.MAX_DEPTH)
    if factor <= 1:
        raise InputError(f"factor is a ratio of gradient norms; got {factor:g}. Use more than 1, such as 2.")
    allowed = (2 * math.log(factor) / BAND_SCORE) ** 2

    too_narrow, enough, doubt = 0, checks.MAX_WIDTH + 1, None
    width, guesses = min(10 * depth, checks.MAX_WIDTH), 0
    while enough - too_narrow > 1:
        net = mlp(act, depth=depth, width=width, weight_var=weight_var, bias_var=bias_var, weights=weights)
        prediction, its_doubt = predict(net, q0)
        excess = prediction.log_grad_var[0] / allowed
        if excess <= 1:
            enough, doubt = width, its_doubt
        else:
            too_narrow = width
        # The variance usually falls as 1/width. Where it does not, bisect.
        guesses += 1
        guess = width * excess if guesses <= _SCALED_GUESSES else math.sqrt(too_narrow * enough)
        width = min(max(math.ceil(min(guess, enough)), too_narrow + 1), enough - 1)
    if enough > checks.MAX_WIDTH:
        raise NoAnswerError(
            f"No width up to {checks.MAX_WIDTH:,} keeps the gradient within a factor of {factor:g}. "
            "Use a larger factor, a smaller depth, or a weight_var at which q is stable."
        )
    warn_of(doubt)
    return enough
