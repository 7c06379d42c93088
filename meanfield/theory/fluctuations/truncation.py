"""How far the expansion in 1/width can be off: the sizes of the terms that it leaves out.

Each term's form comes from the next order. Its factor is about twice the least that covered several hundred
random stacks, against sampled paths; `benchmarks/finite_width.py` repeats that check on others.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from meanfield.checks import Floats
from meanfield.layers import Dense
from meanfield.theory.fluctuations.chain import Law
from meanfield.theory.fluctuations.moments import moment_curves
from meanfield.theory.fluctuations.stages import ROTATION_INVARIANT, Stage
from meanfield.theory.fluctuations.steps import Step, Values

_KURTOSIS = {"uniform": 1.2, "rademacher": 2.0, "truncated_normal": 0.6345}  # how far it is below 3
_THIRD_ORDER = 0.15
_PER_KURTOSIS = 0.6  # weights of another law leave the units not quite Gaussian
_THREE_POINTS = 1.5  # the chain follows three outcomes of each noise, which is exact only on a straight map
_RADIAL = 2.0  # the cotangent's turn towards the signal is taken to be independent of the gain
_MOST_STRAIN = 3.0
NARROWEST = 32  # below this, layers with hardly a unit open add to the logs what no series in 1/width shows
_COARSEST = 0.5  # the spacing in log q at which a grid still follows an activation's curves
_CURVED = 20.0  # beyond this log q, on either side, those curves are straight
_RUNAWAY_RISE = 1.3  # of log E[φ²] in log q; GELU's reaches 1.18. Steeper maps magnify the rarest seeds...
_RUNAWAY_RANGE = 4.0  # ...which matters once log q covers this range
_OFF_TABLE = 1e-6  # the probability that may lie where the moments could not be integrated
_PER_SPACING = 0.1  # times its fourth power: what a cubic between nodes misses of a curved map
_PER_LUMP = 0.5  # times the cube of a neck's variance: the first moments that three outcomes get wrong
_FEWEST_INPUTS = 8  # a cotangent on fewer units has neither a log-normal norm nor a normal direction


class Omitted(NamedTuple):
    """Bounds on what one stage adds to each error, and what the next stage needs for its own."""

    q_mean: float
    q_var: float
    gain_mean: float
    gain_var: float
    gain_rise: float  # of the log gain in log q, by which an error in q becomes one in the gain
    noise: float  # the variance that it adds to log q
    kurtosis: float  # of its output's units, or for a dense layer their excess over a Gaussian's


def first_layer(width: int) -> Omitted:
    return Omitted(0, 0, 0, 0, 0, 2 / width, 0)


def omitted(
    stage: Stage, law: Law, step: Step, before: Omitted, follows_activation: bool, follows_whole_law: bool
) -> Omitted:
    weights, width = abs(law.weights), stage.width

    def mean(values: Values) -> float:
        return float(weights @ np.abs(values)) if np.ndim(values) else abs(float(values))

    q_var = mean(step.q_noise.var)
    if isinstance(layer := stage.layer, Dense):
        lack = _PER_KURTOSIS * _KURTOSIS.get(layer.weights, 0) / width
        excess = lack * (before.kurtosis if follows_activation else 3)
        forward, backward = excess / stage.out_width, 6 * lack / stage.out_width
        if layer.bias_var:
            rough = 0 if follows_whole_law else before.noise
            if layer.weights == "orthogonal" and stage.out_width < NARROWEST:
                rough = max(rough, 2 / stage.out_width)  # its own noise is known only to second order
            signal = np.exp(law.nodes + np.log(layer.weight_var) - step.log_mean_q)
            forward += _THREE_POINTS * mean(signal * (1 - signal)) * rough**2
            forward += q_var**3 * (layer.weights == "orthogonal")
        return Omitted(forward, forward, backward, backward, 0, q_var, excess)

    curves = moment_curves(layer)
    unit, excess, gain_var = curves(law.nodes), before.kurtosis, mean(step.gain_noise.var)
    kurtosis = mean(1 + unit.square_var + 2 * unit.square_rise**2)
    forward, backward = excess * q_var, excess * gain_var
    if curves.is_rectifier:
        return Omitted(forward, forward, backward, backward, 0, q_var, kurtosis)
    is_off_table = mean(1.0 * ((law.nodes < curves.low) | (law.nodes > curves.high))) > _OFF_TABLE
    is_coarse = (
        law.nodes[1] - law.nodes[0] > _COARSEST and law.nodes[0] < _CURVED and law.nodes[-1] > -_CURVED
    )
    runs_away = unit.square_rise.max() > _RUNAWAY_RISE and np.ptp(law.nodes) > _RUNAWAY_RANGE
    if is_off_table or runs_away or is_coarse or width < NARROWEST:
        return Omitted(np.inf, np.inf, np.inf, np.inf, 0, q_var, kurtosis)

    def third_order(var: Floats, lag: Floats, third: Floats) -> Floats:
        """Relative to the variance. The strain is what the series is in: large if few units carry the sum."""
        strain = np.minimum(
            (var + (abs(lag) + abs(third) / 2) / np.maximum(var, 1e-30)) / width, _MOST_STRAIN
        )
        return _THIRD_ORDER * strain**2 * (1 + 4 * strain**2)

    bend, gate_bend = mean(unit.square_bend), mean(unit.gate_bend)
    forward += mean(step.q_noise.var * third_order(unit.square_var, unit.square_lag, unit.square_third))
    forward += (
        _THREE_POINTS * before.noise**2 * mean(unit.square_bend + unit.square_rise - unit.square_rise**2)
    )
    backward += mean(step.gain_noise.var * third_order(unit.gate_var, unit.gate_lag, unit.gate_third))
    backward += _RADIAL * mean(unit.overlap * step.turn.radial_std**2 * (1 + unit.gate_var)) / width
    return Omitted(
        q_mean=forward + excess * bend / 2 + (bend + mean(np.sqrt(abs(unit.square_var)))) / width**2,
        q_var=forward,
        gain_mean=backward
        + excess * gate_bend / 2
        + (gate_bend + mean(np.sqrt(abs(unit.gate_var)))) / width**2,
        gain_var=backward + gain_var / (2 * width),
        gain_rise=mean(unit.gate_rise),
        noise=q_var,
        kurtosis=kurtosis,
    )


def sums_few_weights(stages: Sequence[Stage], is_neck: Sequence[bool]) -> bool:
    """Whether weights of another law read a narrow neck. Their sums are far from Gaussian, and no width
    averages that away."""
    return any(
        is_narrow and stage.width < NARROWEST and stage.layer.weights not in ROTATION_INVARIANT
        for stage, is_narrow in zip(stages, is_neck, strict=False)
        if isinstance(stage.layer, Dense)
    )


def behind_necks(
    terms: Sequence[Omitted],
    stages: Sequence[Stage],
    laws: Sequence[Law],
    slopes: Floats,
    is_neck: Sequence[bool],
    is_whole: Sequence[bool],
    entry: Stage | None,
    has_exact_gain: bool,
) -> list[Omitted]:
    """`terms` with what a neck adds to every later stage, however wide. Only `stages` and `slopes` have no
    item for the input. The gradient through `entry` is exact."""
    charged, spacing, lumps, is_behind = [terms[0]], 0.0, 0.0, False
    widest = max(max(stage.width, stage.out_width) for stage in stages)
    for number, (stage, slope, term) in enumerate(zip(stages, slopes, terms[1:], strict=True)):
        is_behind = is_behind or is_neck[number]
        forward = backward = 0.0
        if is_behind:
            # Wide layers do not blur the points that stand for a neck's law, and steep ones pull them apart.
            spacing = max(spacing, laws[number].nodes[1] - laws[number].nodes[0])
            if is_neck[number] and not is_whole[number]:
                lumps += terms[number].noise ** 3
            forward = _PER_SPACING * spacing**4 + _PER_LUMP * lumps
            spacing, lumps = slope * spacing, slope**6 * lumps
        if isinstance(layer := stage.layer, Dense):
            is_lumpy = is_neck[number + 1] and not is_whole[number + 1]
            if is_lumpy and layer.bias_var and stage.out_width < min(NARROWEST, widest):
                forward = np.inf
            if is_neck[number] and stage.width < _FEWEST_INPUTS and stage is not entry:
                backward = np.inf
        backward = 0 if has_exact_gain else backward + forward
        charged.append(
            term._replace(
                q_mean=term.q_mean + forward,
                q_var=term.q_var + forward,
                gain_mean=term.gain_mean + backward,
                gain_var=term.gain_var + backward,
            )
        )
    return charged
