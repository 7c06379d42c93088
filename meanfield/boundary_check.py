"""A diagram's boundary, measured on finite networks and predicted at their depth."""

import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np
from tqdm import tqdm

from meanfield.activations import Activation
from meanfield.checks import Floats
from meanfield.errors import LostDrawsWarning, NoAnswerWarning, report_unanswered
from meanfield.network import mlp
from meanfield.results import Result
from meanfield.simulation import simulate_phase_diagram
from meanfield.theory.diagram import PhaseDiagram
from meanfield.theory.propagation import propagate

BIASES = 6

_OFFSETS = np.linspace(-1, 1, 8)
_WINDOWS = (0.05, 0.2, 0.8)  # in log weight variance


@dataclass(frozen=True, repr=False, eq=False)
class BoundaryCheck(Result):
    bias_var: Floats
    measured: Floats
    stderr: Floats
    theory_at_depth: Floats
    theory: Floats
    width: int
    depth: int
    draws: int


def boundary_at_depth(act: Activation, weight_var: Floats, bias_var: float, q0: float, depth: int) -> float:
    """What `simulate_phase_diagram` would measure on this grid at infinite width."""
    nets = (mlp(act, depth=depth, width=1, weight_var=w, bias_var=bias_var) for w in weight_var)
    rates = [propagate(net, q0=q0, c0=1).log_grad_gain[depth // 2] / (depth - depth // 2) for net in nets]
    return float(np.interp(1, np.maximum.accumulate(np.exp(rates)), weight_var, left=np.nan, right=np.nan))


def check_boundary(diagram: PhaseDiagram, *, width: int, depth: int, draws: int, seed: int) -> BoundaryCheck:
    """Measure at a few bias variances, on weight variances around the predicted boundary."""
    act, q0 = diagram.activation, diagram.q0
    assert act is not None
    # The rows crowd towards small biases, where the boundary bends most.
    ranks = np.unique(
        (np.linspace(0.14, 0.96, BIASES) ** 1.6 * (len(diagram.bias_var) - 1)).round().astype(int)
    )
    rows = np.argsort(diagram.bias_var)[ranks]
    found = np.full((3, len(rows)), np.nan)
    for n, row in enumerate(tqdm(rows, desc=f"Sampling {act.name}", unit="bias", leave=False)):
        bias, centre = diagram.bias_var[row], diagram.boundary[row]
        for window in _WINDOWS if 0 < centre < np.inf else ():
            weights = centre * np.exp(window * _OFFSETS)
            with warnings.catch_warnings():
                # A window that misses is widened, and the median counts lost draws on their own side.
                warnings.simplefilter("ignore", NoAnswerWarning)
                warnings.simplefilter("ignore", LostDrawsWarning)
                sizes: dict[str, Any] = {
                    "width": width,
                    "depth": depth,
                    "draws": draws,
                    "seed": seed * BIASES + n,
                }
                measured = simulate_phase_diagram(act, weight_var=weights, bias_var=bias, q0=q0, **sizes)
                expected = boundary_at_depth(act, weights, bias, q0, depth)
            found[:, n] = measured.boundary[0], measured.boundary_stderr[0], expected
            if not np.isnan(found[:, n]).any():
                break
    report_unanswered(
        np.isnan(found[0]), f"the sampled {act} networks have no boundary near the predicted one."
    )
    return BoundaryCheck(
        diagram.bias_var[rows], found[0], found[1], found[2], diagram.boundary[rows], width, depth, draws
    )
