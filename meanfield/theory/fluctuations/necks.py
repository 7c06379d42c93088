"""Necks: an input or a layer whose noise is too large for three outcomes, in a nonlinear stack.

Three outcomes stand in for a noise only as long as the terms in 1/width of the layers that follow are as
large as what that misses. Behind a neck they are not, so its whole law is followed where that is known.
"""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np
from scipy.special import digamma, softmax, zeta

from meanfield.activations import Activation
from meanfield.activations.base import integrals
from meanfield.checks import Floats
from meanfield.integrals.closed_forms import Rectifier
from meanfield.integrals.shape import Slopes
from meanfield.layers import Dense
from meanfield.theory.fluctuations.chain import FINE_SPACING, Law, on_grid
from meanfield.theory.fluctuations.rectifiers import rectifier_factors
from meanfield.theory.fluctuations.stages import Stage
from meanfield.theory.fluctuations.truncation import NARROWEST

_RATIO = 2  # a neck is at least this many times narrower
_MOST_NARROW = 100  # laws followed below `NARROWEST`, which take up to 20 ms each
_SCORES = np.arange(-30, 30, 0.02)  # of trapezoid rules, in standard deviations


def find_necks(stages: Sequence[Stage], width: int) -> list[bool]:
    """For the input and for each stage's output."""
    widths = np.array([width, *(stage.out_width for stage in stages)])
    curved = [number for number, stage in enumerate(stages) if not _is_linear(stage)]
    if not curved:  # only the noises' means and variances count
        return [False] * len(widths)
    widest = np.maximum.accumulate(widths[::-1])[::-1].copy()
    # No activation's error covers the noises after the last one, whose tails the mean of q still weighs.
    widest[curved[-1] + 1 + isinstance(stages[curved[-1]].layer, Activation) : -1] = widths.max()
    last_bias = -1
    for number in curved:
        if isinstance(stages[number].layer, Dense):
            last_bias = number
        elif stages[number].width < NARROWEST:  # the expansion ends here
            break
    # A small bias acts only on the far tail of q. That is one noise's tail until many have been summed.
    is_narrow = widths < NARROWEST
    meets_bias = is_narrow & (np.arange(len(widths)) <= last_bias) & (is_narrow.cumsum() <= _MOST_NARROW)
    return list((_RATIO * widths <= widest) | meets_bias)


def whole_laws(stages: Sequence[Stage], width: int, is_neck: Sequence[bool]) -> list[Law | None]:
    """Of the noise in log q at the input and at each stage, where it is a neck's and is followed."""
    laws, narrow = [_chi_square_law(width) if is_neck[0] else None], 0
    for stage, is_wanted in zip(stages, is_neck[1:], strict=True):
        is_narrow = stage.out_width < NARROWEST
        narrow += is_wanted and is_narrow
        laws.append(_noise_law(stage) if is_wanted and not (is_narrow and narrow > _MOST_NARROW) else None)
    return laws


def find_entry(stages: Sequence[Stage], is_neck: Sequence[bool]) -> Stage | None:
    """The first stage, if it is a dense layer that takes a narrow input to a width fit for the expansion."""
    is_widening = is_neck[0] and stages[0].out_width >= max(NARROWEST, _RATIO * stages[0].width)
    return stages[0] if is_widening else None


def _is_linear(stage: Stage) -> bool:
    """Whether its output scales with its input."""
    if isinstance(stage.layer, Dense):
        return not stage.layer.bias_var
    return isinstance(integrals(stage.layer).backward, Rectifier)


def _noise_law(stage: Stage) -> Law | None:
    """None if only its moments are known."""
    if isinstance(layer := stage.layer, Activation):
        tables = integrals(layer).backward
        return _rectifier_law(tables.slopes, stage.width) if isinstance(tables, Rectifier) else None
    if layer.weights != "orthogonal":
        return _chi_square_law(stage.out_width)
    if layer.bias_var or stage.out_width >= stage.width:
        return None
    return _projection_law(stage.out_width, stage.width)


@lru_cache(maxsize=256)
def _chi_square_law(freedom: int) -> Law:
    shape = freedom / 2
    logs = np.sqrt(zeta(2, shape)) * _SCORES
    return _law(logs, softmax(shape * (logs - np.expm1(logs))))


@lru_cache(maxsize=256)
def _projection_law(kept: int, total: int) -> Law:
    a, b = kept / 2, (total - kept) / 2
    logit = digamma(a) - digamma(b) + np.sqrt(zeta(2, a) + zeta(2, b)) * _SCORES
    logs = -np.logaddexp(0, -logit)
    return _law(logs + np.log(total / kept), softmax((a + b) * logs - b * logit))


@lru_cache(maxsize=256)
def _rectifier_law(slopes: Slopes, width: int) -> Law:
    return _law(*rectifier_factors(slopes, width))


def _law(logs: Floats, chances: Floats) -> Law:
    return on_grid(logs, chances / chances.sum(), FINE_SPACING)
