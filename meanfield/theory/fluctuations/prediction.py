"""`finite_width`: how far one random network strays from the infinite-width theory."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from meanfield import checks
from meanfield.activations import Activation
from meanfield.checks import Floats
from meanfield.errors import AccuracyWarning, NoAnswerError, warn
from meanfield.layers import Dense
from meanfield.network import Network, check_network
from meanfield.results import Result
from meanfield.theory.fluctuations.alignment import alignment_effect
from meanfield.theory.fluctuations.chain import Law, spread_out, sum_gains
from meanfield.theory.fluctuations.moments import moment_curves
from meanfield.theory.fluctuations.steps import Step, activation_step, chi_square_noise, dense_step

MIN_WIDTH = 32
MIN_WIDTH_OTHER_LAWS = 128  # their kurtosis adds a term of order 1/width², which is left out
MAX_DEPTH_OVER_WIDTH = 0.5
MAX_LAYER_VAR = 0.3
MAX_RISE = 1.3  # of log E[φ²] in log q; GELU's reaches 1.18
MAX_UNEVENNESS = 4.0  # over seeds, the root mean square of a layer's gain variance over its mean
MAX_TAIL_SHARE = 0.25  # of the gain's variance that is a correction for slopes which few units have


@dataclass(frozen=True, repr=False, eq=False)
class FiniteWidth(Result):
    """What `simulate` would measure for one input, over many networks. Each array is [depth + 1].

    Attributes:
        q_mean: the mean of `q`, with its shift from the infinite-width value.
        log_q_mean, log_q_var: the mean and variance of `log_q`, over the networks that survive.
        log_grad_mean, log_grad_var: the same for `log_grad_gain`.
        death_probability: the chance that some activation up to this layer has slope 0 at every unit, so
            that no gradient passes. A bias-free ReLU stack then outputs zero.
        is_validated: whether the network lies in the range where these were checked against simulation.
    """

    q_mean: Floats
    log_q_mean: Floats
    log_q_var: Floats
    log_grad_mean: Floats
    log_grad_var: Floats
    death_probability: Floats
    is_validated: bool

    def plot(self, ax: Any = None) -> Any:
        """Draw the range of q and of the gradient gain across seeds against depth, and return the Axes."""
        from meanfield.plots.fluctuations import plot_finite_width

        return plot_finite_width(self, ax)


def finite_width(net: Network, *, q0: float = 1) -> FiniteWidth:
    """Predict the seed-to-seed spread of q and of the gradient gain in a plain stack, for one input.

    A plain stack has only dense layers, of any widths, and single activations between them.

    Raises:
        NoAnswerError: for any other network. `simulate` measures those.

    Warns:
        AccuracyWarning: outside the validated range, with the reason.

    Example:
        >>> import meanfield as mf
        >>> spread = mf.finite_width(mf.mlp("relu", depth=100, width=1000, weight_var=2))
        >>> f"{spread.q_mean[-1]:.2f} {spread.log_q_mean[-1]:.2f} {spread.log_grad_var[0]:.2f}"
        '1.00 -0.25 0.50'
    """
    prediction, doubt = predict(check_network(net), checks.variance("q0", q0))
    warn_of(doubt)
    return prediction


def warn_of(doubt: str | None) -> None:
    if doubt:
        warn(
            f"The finite-width theory is outside its validated range here: {doubt}. "
            "Check the spread with simulate.",
            AccuracyWarning,
        )


@dataclass(frozen=True)
class _Stage:
    layer: Dense | Activation
    width: int  # of its input

    def __call__(self, log_q: Floats) -> Step:
        if isinstance(self.layer, Dense):
            return dense_step(self.layer, self.width, log_q)
        return activation_step(moment_curves(self.layer)(log_q), self.width, log_q)


def predict(net: Network, q0: float) -> tuple[FiniteWidth, str | None]:
    """`finite_width` without its warning: the prediction, and why it is not validated, if it is not."""
    stages = _plain_stages(net, q0)
    log_q0 = float(np.log(q0))
    variances = Law(np.array([log_q0]), np.ones(1))  # of the Gaussian that the current units are drawn from
    laws = [spread_out(variances, variances.nodes, chi_square_noise(net.width))]
    log_means, hazards = [log_q0], [0.0]
    strains, is_linear_in_q = [], True
    for stage in stages:
        law, hazard = laws[-1], 0.0
        step = stage(law.nodes)
        strains.append(_strain(stage, law, step))
        if isinstance(stage.layer, Activation):
            curves = moment_curves(stage.layer)
            _check_reach(stage.layer, law)
            hazard = variances.mean(curves(variances.nodes).closed.clip(0, 1) ** stage.width)
            is_linear_in_q &= curves.is_rectifier
        if is_linear_in_q:  # then the mean is exact, however heavy the tail that carries it
            log_means.append(stage(np.array(log_means[-1:])).log_mean_q[0])
        else:
            log_means.append(law.log_mean_exp(step.log_mean_q))
        variances = Law(step.log_mean_q, law.weights)
        hazards.append(min(max(hazard, 0), 1))
        laws.append(spread_out(law, step.log_mean_q, step.q_noise))

    gains = sum_gains(stages, laws)
    # A rectifier's gates are independent of the weights in law, which makes this effect exactly zero.
    if not is_linear_in_q:
        gains += alignment_effect(stages, [*(stage.width for stage in stages), net.widths[-1]], laws)
    ends = np.cumsum([0, *map(len, net.blocks)])
    doubt = _doubt(net, stages, strains)
    with np.errstate(over="ignore", under="ignore", divide="ignore"):
        prediction = FiniteWidth(
            q_mean=np.exp(log_means)[ends],
            log_q_mean=np.array([laws[end].mean(laws[end].nodes) for end in ends]),
            log_q_var=np.array([laws[end].variance(laws[end].nodes) for end in ends]),
            log_grad_mean=gains[0, ends],
            log_grad_var=np.maximum(gains[1, ends], 0),
            death_probability=0 - np.expm1(np.cumsum(np.log1p(np.negative(hazards))))[ends],
            is_validated=doubt is None,
        )
    return prediction, doubt


def _plain_stages(net: Network, q0: float) -> list[_Stage]:
    def refuse(reason: str) -> NoAnswerError:
        return NoAnswerError(f"finite_width has no theory for {reason}. Measure the spread with simulate.")

    if (net.tokens or 1) > 1:
        raise refuse("a network with tokens")
    if q0 == 0:
        raise refuse("q0 = 0, whose log is not finite")
    stages: list[_Stage] = []
    width = net.width
    for number, block in enumerate(net.blocks, 1):
        for layer in block:
            if not isinstance(layer, Dense | Activation):
                raise refuse(
                    f"block {number}'s {type(layer).__name__}, only for dense layers and activations"
                )
            if isinstance(layer, Activation) and stages and isinstance(stages[-1].layer, Activation):
                raise refuse(f"two activations in a row, as in block {number}")
            if isinstance(layer, Dense) and layer.weight_var == 0:
                raise refuse(f"block {number}'s weight_var of 0, which lets no gradient pass")
            stages.append(_Stage(layer, width))
            width = (layer.width or width) if isinstance(layer, Dense) else width
    return stages


def _check_reach(act: Activation, law: Law) -> None:
    curves = moment_curves(act)
    if law.mean(1.0 * ((law.nodes < curves.low) | (law.nodes > curves.high))) > 1e-3:
        raise NoAnswerError(
            f"In this network q leaves the range, {np.exp(curves.low):.3g} to {np.exp(curves.high):.3g}, in "
            f"which the higher moments of {act} can be integrated. Measure the spread with simulate."
        )


class _Strain(NamedTuple):
    """How hard one layer tries the expansion in 1/width."""

    gain_var: float
    rms_var: float  # its root mean square over seeds
    tail_var: float = 0.0  # the part of that which is of second order
    layer_var: float = 0.0
    rise: float = 0.0


def _strain(stage: _Stage, law: Law, step: Step) -> _Strain:
    gain_var = law.mean(step.gain_noise.var)
    if isinstance(stage.layer, Dense):
        return _Strain(gain_var, gain_var)
    unit = moment_curves(stage.layer)(law.nodes)
    tail_var = law.mean(abs(unit.gate_lag)) / stage.width**2
    rms_var = np.sqrt(max(law.mean(step.gain_noise.var**2), 0))
    layer_var = max(gain_var, law.mean(step.q_noise.var))
    return _Strain(gain_var, rms_var, tail_var, layer_var, law.mean(unit.square_rise))


def _doubt(net: Network, stages: list[_Stage], strains: list[_Strain]) -> str | None:
    dense = [stage for stage in stages if isinstance(stage.layer, Dense)]
    laws = {stage.layer.weights for stage in stages if isinstance(stage.layer, Dense)}
    narrowest = min([net.widths[-1], *(stage.width for stage in stages)])
    least = MIN_WIDTH if laws <= {"gaussian", "orthogonal"} else MIN_WIDTH_OTHER_LAWS
    ratio = sum(1 / stage.width for stage in dense)
    if narrowest < least:
        return f"a layer has {narrowest} units, fewer than {least}"
    if ratio > MAX_DEPTH_OVER_WIDTH * (1 + 1e-9):
        return f"depth/width is {ratio:.3g}, above {MAX_DEPTH_OVER_WIDTH}"
    gain_var, rms_var, tail_var, layer_var, rise = np.reshape(strains[::-1], (-1, len(_Strain._fields))).T
    if (layer_var > MAX_LAYER_VAR).any():
        return "a few units carry most of one layer's signal or gradient"
    if (rise > MAX_RISE).any():
        return f"q grows as its own power {rise.max():.2g} in one layer, so that rare seeds run away"
    if (tail_var.cumsum() > MAX_TAIL_SHARE * gain_var.cumsum() + 1e-12).any():
        return "the gradient's spread comes from slopes that few units have"
    if (rms_var.cumsum() > MAX_UNEVENNESS * gain_var.cumsum() + 1e-12).any():
        return "in the last layers, the gradient's spread comes from a few seeds whose q is far from typical"
    return None
