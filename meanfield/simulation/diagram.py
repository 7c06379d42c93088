"""`simulate_phase_diagram`: the order-to-chaos boundary, measured on finite networks."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from meanfield import checks
from meanfield.activations import activation
from meanfield.checks import Floats
from meanfield.errors import InputError, report_unanswered
from meanfield.layers import WEIGHT_LAWS
from meanfield.network import mlp
from meanfield.results import Result, plain
from meanfield.simulation.averages import RunningMean
from meanfield.simulation.batches import check_result_size, plan_batches, progress_bar, run_batches
from meanfield.simulation.checkpoint import open_checkpoint
from meanfield.simulation.layerwise import report_lost
from meanfield.simulation.options import check_options
from meanfield.simulation.sampler import Sampler
from meanfield.simulation.scaled import as_float64, logarithm
from meanfield.simulation.summary import Summary
from meanfield.start import check_start

MAX_NETWORKS = 100_000_000
RESAMPLES = 200

_PROBES = np.sinh(np.linspace(-7, 7, 40))  # tell apart two functions of the same name


@dataclass(frozen=True, repr=False, eq=False)
class SimulatedPhaseDiagram(Result):
    """Measurements on a grid of plain stacks. Grids have shape [len(bias_var), len(weight_var)].

    Attributes:
        q, c: the last layer's, averaged over the draws that neither died nor overflowed.
        chi: the typical gradient gain per block over the last half of the stack.
        boundary: for each `bias_var`, the weight variance at which `chi` first reaches 1.
        q_stderr, c_stderr, chi_stderr, boundary_stderr: their standard errors. They cover sampling
            error, not finite width, finite depth or the grid's spacing.
        dead, overflowed: the number of such draws in each cell.
    """

    activation: str
    weight_var: Floats
    bias_var: Floats
    width: int
    depth: int
    draws: int
    q0: float
    seed: int
    weights: str
    dtype: str
    q: Floats
    q_stderr: Floats
    c: Floats
    c_stderr: Floats
    chi: Floats
    chi_stderr: Floats
    boundary: Floats
    boundary_stderr: Floats
    dead: NDArray[np.int64]
    overflowed: NDArray[np.int64]
    device: str

    def plot(self, ax: Any = None) -> Any:
        """Draw the measured `chi` and boundary, and return the Axes."""
        from meanfield.plots.diagram import plot_simulated_diagram

        return plot_simulated_diagram(self, ax)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the figure (.png, .svg, .pdf) or the data (.csv, .npz), by the path's suffix."""
        from meanfield.saving import save_simulated_diagram

        save_simulated_diagram(self, path)


class _Cell(NamedTuple):
    q: Floats
    q_stderr: Floats
    c: Floats
    c_stderr: Floats
    dead: int
    overflowed: int
    rates: Floats  # [draws, examples]: the log of the gradient gain per block

    def flatten(self) -> Floats:
        return np.append(np.array(self[:-1]), self.rates)

    @classmethod
    def unflatten(cls, data: Floats) -> "_Cell":
        q, q_stderr, c, c_stderr, dead, overflowed = data[:6]
        return cls(q, q_stderr, c, c_stderr, int(dead), int(overflowed), data[6:].reshape(-1, 2))


def simulate_phase_diagram(
    act: Any,
    *,
    weight_var: Any,
    bias_var: Any = 0,
    width: int,
    depth: int,
    draws: int,
    q0: float = 1,
    seed: int = 0,
    weights: str = "gaussian",
    dtype: Any = "float32",
    device: Any = None,
    checkpoint: str | os.PathLike[str] | None = None,
    progress: bool = False,
) -> SimulatedPhaseDiagram:
    """Sample an `mlp` at every pair of variances, and find where its gradients start to grow.

    With `m = depth // 2`, `chi` is the median, over draws and their two inputs, of
    `grad_gain[m] ** (1 / (depth - m))`. `boundary` is where `chi` first reaches 1 as the weight variance
    rises, by linear interpolation between grid values. The same formula on `propagate`'s `grad_gain`
    gives the theory at this depth, from which the median differs by order 1 / width. An edge of
    divergence is found too, because gradients grow wherever the variance runs away.

    Every cell uses the same random numbers, so `chi` is smooth across the grid and the errors of
    different cells are correlated. The errors of `chi` and `boundary` come from resampling the draws.

    `checkpoint` names a file that keeps each cell as it is finished. A later call with the same settings
    samples only the rest, on any devices; one with other settings is refused.
    The other arguments are those of `mlp` and `simulate`.

    Warns:
        NoAnswerWarning: where the weight variances do not bracket the boundary, which is then NaN.
        LostDrawsWarning: if any draw died or overflowed.

    Example:
        >>> import meanfield as mf
        >>> grid = dict(weight_var=[1.5, 2.5], bias_var=[0, 0.1])
        >>> mf.simulate_phase_diagram("relu", **grid, width=512, depth=20, draws=64).boundary.round(1)
        array([2., 2.])
    """
    act = activation(act)
    weight_var, bias_var = checks.axis("weight_var", weight_var), checks.axis("bias_var", bias_var)
    depth = checks.count("depth", depth, limit=checks.MAX_DEPTH)
    draws = checks.count("draws", draws, limit=checks.MAX_DRAWS, least=2)
    cells = checks.broadcast(weight_var=weight_var, bias_var=bias_var[:, None])[0].size
    if cells * draws > MAX_NETWORKS:
        raise InputError(
            f"{cells:,} cells of {draws:,} draws make {cells * draws:,} networks; the limit is "
            f"{MAX_NETWORKS:,}. Use fewer draws, or fewer values of weight_var and bias_var."
        )
    check_result_size(64 * (cells + len(weight_var) * draws), "Use fewer draws, or a coarser grid.")
    template = mlp(act, depth=depth, width=width, weight_var=1, weights=weights)
    q0 = checks.variance("q0", q0)
    start = check_start(template, q0=q0, c0=None, one_minus_c0=None, token_c0=None, inputs=None, read_in=None)
    options = check_options(
        template, start, seed=seed, gradients=True, method="auto", dtype=dtype, device=device
    )
    schedule = plan_batches(template, start, options, draws)
    progress = checks.flag("progress", progress)
    settings: dict[str, Any] = {
        "activation": act.name,
        "weight_var": weight_var,
        "bias_var": bias_var,
        "width": template.width,
        "depth": depth,
        "draws": draws,
        "q0": q0,
        "seed": options.seed,
        "weights": checks.choice("weights", weights, WEIGHT_LAWS),
        "dtype": options.dtype,
    }
    identity = plain(settings) | {"activation's shape": [f"{value:.6g}" for value in act(_PROBES)]}

    def sampler(number: int) -> Sampler:
        row, column = divmod(number, len(weight_var))
        variances = {"weight_var": weight_var[column], "bias_var": bias_var[row]}
        return Sampler(mlp(act, depth=depth, width=width, weights=weights, **variances), start, options)

    with (
        open_checkpoint(checkpoint, identity) as kept,
        progress_bar(progress, cells * draws, f"Sampling {act.name}", len(kept.finished) * draws) as bar,
    ):
        samplers = (sampler(number) for number in range(cells) if number not in kept.finished)
        batches = (batch for _, batch in run_batches(samplers, draws, schedule, bar))

        def cell(number: int) -> _Cell:
            if number in kept.finished:
                return _Cell.unflatten(kept.load(number))
            measured = _measure_cell(islice(batches, -(-draws // schedule.batch_size)), depth)
            kept.store(number, measured.flatten())
            return measured

        numbers = np.arange(cells).reshape(len(bias_var), -1).tolist()
        rows = [_measure_row(list(map(cell, row)), weight_var, options.seed) for row in numbers]
    fields: dict[str, Any] = {name: np.array([row[name] for row in rows]) for name in rows[0]}

    lost = int(fields["dead"].sum()), int(fields["overflowed"].sum())
    report_lost(*lost, cells * draws, "They are left out of q and c, and counted in .dead and .overflowed.")
    if len(weight_var) > 1:
        reason = "chi does not rise through 1 within weight_var. Widen its range to find the boundary."
        report_unanswered(np.isnan(fields["boundary"]), reason)
    return SimulatedPhaseDiagram(**settings, **fields, device=options.device_name)


def _measure_cell(batches: Iterator[Summary], depth: int) -> _Cell:
    q, c, dead, overflowed, rates = RunningMean(()), RunningMean(()), 0, 0, []
    for batch in batches:
        kept = ~(batch.dead | batch.overflowed)
        q.add(as_float64(batch.q)[kept, -1])
        c.add(1 - np.asarray(batch.one_minus_c[kept, -1], np.float64))
        dead, overflowed = dead + int(batch.dead.sum()), overflowed + int(batch.overflowed.sum())
        rates.append(_rates(batch, depth))
    return _Cell(q.mean, q.stderr, c.mean, c.stderr, dead, overflowed, np.concatenate(rates))


def _rates(batch: Summary, depth: int) -> Floats:
    """A median needs only the side that an overflowed draw is on: whether its variance grew or shrank."""
    assert batch.halfway_gain is not None
    rates, log_q = logarithm(batch.halfway_gain) / (depth - depth // 2), logarithm(batch.q)
    last_finite = (~np.isnan(log_q)).sum(1, keepdims=True) - 1
    grew = np.take_along_axis(log_q, last_finite, 1) >= log_q[:, :1]
    return np.where(np.isnan(rates), np.where(grew, np.inf, -np.inf), rates)


def _measure_row(cells: list[_Cell], weight_var: Floats, seed: int) -> dict[str, Any]:
    row = {name: [getattr(cell, name) for cell in cells] for name in _Cell._fields}
    random = np.random.default_rng(seed)
    with np.errstate(all="ignore"):
        gains = np.exp(row.pop("rates"))
        draws = gains.shape[1]
        chi = np.median(gains, axis=(1, 2))
        # Whole draws are resampled, so that the correlation between cells carries over.
        again = [np.median(gains[:, random.integers(draws, size=draws)], (1, 2)) for _ in range(RESAMPLES)]
        boundary, is_bracketed = _first_crossing(weight_var, chi)
        spread = np.std([_first_crossing(weight_var, resampled)[0] for resampled in again], ddof=1)
        return row | {
            "chi": chi,
            "chi_stderr": np.std(again, axis=0, ddof=1),
            "boundary": boundary if is_bracketed else np.nan,
            "boundary_stderr": spread if is_bracketed else np.nan,
        }


def _first_crossing(weight_var: Floats, chi: Floats) -> tuple[float, bool]:
    """Where chi first reaches 1, and True; or the end of the grid beyond which it does, and False."""
    order = np.argsort(weight_var)
    weight_var, chi = weight_var[order], chi[order]
    above = int(np.argmax(chi >= 1))
    if above == 0:
        return weight_var[0 if chi[0] >= 1 else -1], False
    share = (1 - chi[above - 1]) / (chi[above] - chi[above - 1])
    return weight_var[above - 1] + share * (weight_var[above] - weight_var[above - 1]), True
