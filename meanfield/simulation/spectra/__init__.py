"""`simulate_spectrum`: every singular value of the Jacobians of sampled networks."""

from dataclasses import dataclass
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from meanfield import checks
from meanfield.checks import Floats
from meanfield.errors import AccuracyWarning, warn
from meanfield.network import Network, check_network
from meanfield.results import Result
from meanfield.simulation.batches import check_result_size, progress_bar, run_batches
from meanfield.simulation.layerwise import report_lost
from meanfield.simulation.options import check_options
from meanfield.simulation.spectra.graded import log_singular_values
from meanfield.simulation.spectra.sampler import JacobianSampler, plan_jacobians
from meanfield.start import GaussianStart, check_start

__all__ = ["SimulatedSpectrum", "simulate_spectrum"]


@dataclass(frozen=True, repr=False, eq=False)
class SimulatedSpectrum(Result):
    """The eigenvalues of J Jᵀ in sampled networks, where J = ∂(last layer)/∂(layer 0).

    Attributes:
        log_eigenvalues: [draws, output width], descending; -inf for an exact zero. With tokens, J maps
            the whole sequence, and there are `tokens` times as many. A draw that overflowed is all NaN.
        lyapunov_exponents: `log_eigenvalues / (2 * depth)`, the log growth of each singular value per
            block. They approach the limiting exponents as 1/depth. NaN at depth 0.
        is_resolved: for each draw, false if it overflowed or if a single layer shrank some direction
            further than float64 can follow. The small eigenvalues of such a draw are unreliable.
    """

    log_eigenvalues: Floats
    lyapunov_exponents: Floats
    is_resolved: NDArray[np.bool_]
    device: str

    def plot(self, ax: Any = None) -> Any:
        """Draw the histogram of the eigenvalues on a log axis, and return the Axes."""
        from meanfield.plots.spectrum import plot_simulated_spectrum

        return plot_simulated_spectrum(self, ax)


def simulate_spectrum(
    net: Network,
    *,
    q0: float = 1,
    token_c0: float | None = None,
    draws: int,
    seed: int = 0,
    device: Any = None,
    progress: bool = False,
) -> SimulatedSpectrum:
    """Sample finite networks, and find all the squared singular values of each one's Jacobian.

    J itself is never formed, so small values keep their relative precision at any condition number.
    The work is in float64 and grows as depth × width³.

    Args:
        q0, token_c0: the variance of the Gaussian input at layer 0, and the cosine between its tokens.
        draws: the number of networks. Each depends only on the seed and its own index, and is the one
            that `simulate` draws with `method="weights"`.
        device: as for `simulate`.
        progress: whether to show a progress bar on stderr.

    Warns:
        AccuracyWarning: if a draw's small eigenvalues could not be resolved.
        LostDrawsWarning: if a draw overflowed.

    Example:
        >>> import meanfield as mf
        >>> net = mf.mlp("linear", depth=500, width=4, weight_var=1)
        >>> samples = mf.simulate_spectrum(net, draws=64)
        >>> samples.lyapunov_exponents.mean(axis=0).round(1)
        array([-0.1, -0.3, -0.6, -1.3])
    """
    net = check_network(net)
    start = check_start(net, q0=q0, c0=None, one_minus_c0=None, token_c0=token_c0, inputs=None, read_in=None)
    draws = checks.count("draws", draws, limit=checks.MAX_DRAWS)
    options = check_options(
        net, start, seed=seed, gradients=True, method="weights", dtype="float64", device=device
    )
    progress = checks.flag("progress", progress)
    size = start.tokens * net.widths[-1]
    check_result_size(16 * draws * size, "Use fewer draws.")
    schedule = plan_jacobians(net, options, draws)

    logs, is_resolved = np.full((draws, size), np.nan), np.zeros(draws, bool)
    sampler = JacobianSampler(net, cast(GaussianStart, start), options)
    with progress_bar(progress, draws, "Sampling") as bar:
        for indices, batch in run_batches([sampler], draws, schedule, bar):
            for index, *draw in zip(indices, *batch, strict=True):
                logs[index], is_resolved[index] = _log_eigenvalues(*draw)

    overflowed = np.isnan(logs[:, 0])
    report_lost(0, int(overflowed.sum()), draws, "Their eigenvalues are NaN.")
    if doubtful := int((~is_resolved & ~overflowed).sum()):
        warn(
            f"In {doubtful:,} of {draws:,} sampled networks, a single layer shrank some direction further "
            "than float64 can follow, so the small eigenvalues are unreliable. See .is_resolved.",
            AccuracyWarning,
        )
    return SimulatedSpectrum(logs, logs / (2 * net.depth or np.nan), is_resolved, options.device_name)


def _log_eigenvalues(
    log_scales: Floats, triangle: Floats, is_resolved: bool, overflowed: bool
) -> tuple[Floats | float, bool]:
    if overflowed or not np.isfinite(triangle).all():
        return np.nan, False
    parts = [log_singular_values(*part) for part in zip(log_scales, triangle, strict=True)]
    return 2 * np.sort(np.concatenate(parts))[::-1], is_resolved
