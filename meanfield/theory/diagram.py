"""Phase diagrams over weight and bias variance."""

import os
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from meanfield import checks
from meanfield.activations import Activation, activation
from meanfield.activations.base import integrals
from meanfield.checks import Floats
from meanfield.theory import critical_line
from meanfield.theory.critical import marginal_points
from meanfield.theory.fixed_points import BlockMaker, FixedPoint, check_subject, describe_limit
from meanfield.theory.phases import solve_cells

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_DEFAULT_POINTS = 301


@dataclass(frozen=True, repr=False, eq=False)
class PhaseDiagram(FixedPoint):
    """`FixedPoint`'s fields as [len(bias_var), len(weight_var)] arrays, and two curves.

    Attributes:
        critical_line: for each `bias_var`, the weight variance at which chi = 1 on a fixed point, chosen as
            by `critical_point`; NaN where there is none.
        critical_stable: whether that fixed point is stable.
        boundary: for each `bias_var`, the smallest weight variance at which the ordered or vanishing phase
            ends, starting from `q0`.
    """

    weight_var: Floats
    bias_var: Floats
    critical_line: Floats
    critical_stable: Any
    boundary: Floats
    activation: Activation | None
    q0: float
    dropout: float

    def plot(self, ax: "Axes | None" = None) -> "Axes":
        """Draw the phases, their boundary and the critical line."""
        from meanfield.plots.diagram import plot_diagram

        return plot_diagram(self, ax)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a figure (.png, .svg, .pdf) or the data (.csv, .npz). A failure leaves an old file as it was."""
        from meanfield.saving import save_diagrams

        save_diagrams([self], path)

    def to_xarray(self) -> Any:
        """An `xarray.Dataset` with the coordinates `bias_var` and `weight_var`."""
        from meanfield.saving import to_xarray

        return to_xarray(self)


def default_biases(act: Activation) -> Floats:
    """From 0 to past the point where the critical line turns stable."""
    return np.linspace(
        0, max([0.5, *(1.8 * point.bias_var for point in marginal_points(act)[:1])]), _DEFAULT_POINTS
    )


def frame(boundary: Floats, points: int) -> Floats:
    """Weight variances that leave room on both sides of the boundary."""
    seen = boundary[np.isfinite(boundary) & (boundary > 0)]
    return (
        np.linspace(0.5 * seen.min(), 1.5 * seen.max(), points) if len(seen) else np.linspace(0.5, 4, points)
    )


def phase_diagram(
    act: Any = None,
    *,
    weight_var: Any = None,
    bias_var: Any = None,
    q0: float = 1,
    dropout: float = 0,
    block: BlockMaker | None = None,
) -> PhaseDiagram:
    """`fixed_point` on every combination of `weight_var` and `bias_var`. The default grid frames the boundary.

    >>> phase_diagram("tanh", weight_var=[1, 3], bias_var=[0.05]).phase.tolist()
    [['ordered', 'chaotic']]
    """
    check_subject(act, block)
    q0, dropout = checks.variance("q0", q0), checks.single("dropout", checks.rates("dropout", dropout))
    weights = None if weight_var is None else checks.axis("weight_var", weight_var).copy()
    act, keep = activation(act), 1 - dropout
    biases = default_biases(act) if bias_var is None else checks.axis("bias_var", bias_var).copy()
    checks.broadcast(
        weight_var=np.empty(_DEFAULT_POINTS) if weights is None else weights, bias_var=biases[:, None]
    )
    tables = integrals(act)
    with np.errstate(all="ignore"):
        boundary = keep * critical_line.boundary(tables, biases, q0)
        line = critical_line.points_at(tables, critical_line.preferred_log_q(tables, biases))
    weights = frame(boundary, _DEFAULT_POINTS) if weights is None else weights
    limit = solve_cells(tables, *np.broadcast_arrays(weights, biases[:, None], q0, keep))
    return PhaseDiagram(
        **describe_limit(limit),
        weight_var=weights,
        bias_var=biases,
        critical_line=np.where(np.isnan(line.q), np.nan, keep * line.weight_var),
        critical_stable=line.stable & ~np.isnan(line.q),
        boundary=boundary,
        activation=act,
        q0=q0,
        dropout=dropout,
    )
