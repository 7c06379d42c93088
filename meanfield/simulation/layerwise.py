"""`simulate`: variance, correlation and gradients, layer by layer, in sampled finite networks."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from meanfield import checks
from meanfield.checks import Floats
from meanfield.errors import AccuracyWarning, LostDrawsWarning, warn
from meanfield.network import Network, check_network
from meanfield.results import Result
from meanfield.simulation.averages import RunningMean
from meanfield.simulation.batches import check_result_size, plan_batches, progress_bar, run_batches
from meanfield.simulation.options import check_options
from meanfield.simulation.sampler import Sampler
from meanfield.simulation.scaled import as_float64, logarithm
from meanfield.simulation.summary import Summary
from meanfield.start import GaussianStart, Start, check_start


@dataclass(frozen=True, repr=False, eq=False)
class Simulation(Result):
    """Measurements of sampled networks. Per-layer fields have shape [draws, depth + 1].

    Attributes:
        q, log_q: the mean square per unit, averaged over inputs.
        c, one_minus_c: the cosine between two examples, averaged over pairs. With tokens, each example
            is flattened to one vector. Pairs with a zero vector are left out; NaN if none remain.
        token_c, one_minus_token_c: the same for pairs of positions in one example; None without tokens.
        grad_gain, log_grad_gain: each example's squared gradient norm over that at the output,
            averaged over examples; None with `gradients=False`.
        kernel, kernel_stderr: the last layer's covariance between input vectors, ordered by example and
            then token. It is the mean over all draws that did not overflow, dead ones included.
        dead: for each draw, whether an example's vector became exactly zero after layer 0, or no
            gradient at all reached layer 0. Its values are true ones: zeros, with logs of -inf.
        overflowed: for each draw, whether it left the range that can be computed. Its values are NaN
            from there on. A plain field that is 0 or inf beside a finite `log_` field is neither.
        one_minus_c_floor: rounding error can be over 1% of a `1 - c` that is below this.
        method: "weight_free" or "weights".
    """

    q: Floats
    log_q: Floats
    c: Floats
    one_minus_c: Floats
    token_c: Floats | None
    one_minus_token_c: Floats | None
    grad_gain: Floats | None
    log_grad_gain: Floats | None
    kernel: Floats
    kernel_stderr: Floats
    dead: NDArray[np.bool_]
    overflowed: NDArray[np.bool_]
    one_minus_c_floor: float
    method: str
    dtype: str
    device: str
    # The logs of q and grad_gain for the first input alone, where `finite_width` describes its layer 0.
    _one_input: dict[str, Floats]

    def plot(self, ax: Any = None) -> Any:
        """Draw the measurements against depth, and return the Axes."""
        from meanfield.plots.layers import plot_simulation

        return plot_simulation(self, ax)


def simulate(
    net: Network,
    *,
    q0: float | None = None,
    c0: float | None = None,
    one_minus_c0: float | None = None,
    token_c0: float | None = None,
    inputs: Any = None,
    read_in: Any = None,
    draws: int,
    seed: int = 0,
    gradients: bool = True,
    method: str = "auto",
    dtype: Any = "float32",
    device: Any = None,
    progress: bool = False,
) -> Simulation:
    """Sample finite networks and measure every layer of each.

    Args:
        q0, c0, token_c0: the statistics of two Gaussian examples at layer 0; 1, 0.5 and 0 by default.
            `one_minus_c0` may stand in for `c0`.
        inputs: data instead, as [examples, features] or [examples, tokens, features].
        read_in: the `Dense` layer from the data to layer 0; `Dense(weight_var=1)` by default.
        draws: the number of networks. Each depends only on the seed and its own index.
        gradients: whether to run the backward pass, from a Gaussian cotangent for each input.
        method: "weights" draws every matrix. "weight_free" samples the same distribution without
            them; it needs Gaussian or orthogonal weights, fewer inputs than units and no attention.
            "auto" takes it whenever it can.
        dtype: "float32" or "float64". One seed gives the same networks in both.
        device: a JAX device, a name such as "gpu:1", a list of those, or a kind such as "cpu". By
            default, the draws are shared among all of JAX's devices, in every process.
        progress: whether to show a progress bar on stderr.

    Warns:
        LostDrawsWarning: if any draw died or overflowed.

    Example:
        >>> import meanfield as mf
        >>> net = mf.mlp("tanh", depth=20, width=256, weight_var=1.5, bias_var=0.05)
        >>> samples = mf.simulate(net, draws=1000)
        >>> samples.q.shape, f"{samples.q[:, -1].mean():.1f}"
        ((1000, 21), '0.4')
    """
    net = check_network(net)
    start = check_start(
        net, q0=q0, c0=c0, one_minus_c0=one_minus_c0, token_c0=token_c0, inputs=inputs, read_in=read_in
    )
    draws = checks.count("draws", draws, limit=checks.MAX_DRAWS)
    options = check_options(
        net, start, seed=seed, gradients=gradients, method=method, dtype=dtype, device=device
    )
    progress = checks.flag("progress", progress)
    has_tokens = net.tokens is not None
    names = ["q", "log_q", "c", "one_minus_c"]
    names += ["token_c", "one_minus_token_c"] if has_tokens else []
    names += ["grad_gain", "log_grad_gain"] if options.gradients else []
    alone = [name for name in ("q", "grad_gain") if name in names and _is_typical_input(start)]
    check_result_size(
        8 * len(names + alone) * draws * (net.depth + 1), "Use fewer draws, or a smaller depth."
    )
    schedule = plan_batches(net, start, options, draws)

    fields: dict[str, Any] = {name: np.empty((draws, net.depth + 1)) for name in names}
    fields |= {name: np.empty(draws, bool) for name in ("dead", "overflowed")}
    one_input: dict[str, Floats] = {name: np.empty((draws, net.depth + 1)) for name in alone}
    kernel = RunningMean((start.examples * start.tokens,) * 2)
    with progress_bar(progress, draws, "Sampling") as bar:
        for indices, batch in run_batches([Sampler(net, start, options)], draws, schedule, bar):
            _store(batch, {name: array[indices.start : indices.stop] for name, array in fields.items()})
            for name, logs in one_input.items():
                logs[indices.start : indices.stop] = logarithm(getattr(batch, f"first_{name}"))
            kernel.add(as_float64(batch.kernel)[~batch.overflowed])

    floor = rounding_floor(options.dtype, net.depth)
    _warn_of_unresolved_start(start, fields["one_minus_c"], floor, options.dtype)
    lost = int(fields["dead"].sum()), int(fields["overflowed"].sum())
    report_lost(*lost, draws, "See .dead and .overflowed before averaging.")
    for optional in ("token_c", "one_minus_token_c", "grad_gain", "log_grad_gain"):
        fields.setdefault(optional, None)
    return Simulation(
        **fields,
        kernel=kernel.mean,
        kernel_stderr=kernel.stderr,
        one_minus_c_floor=floor,
        method=options.method,
        dtype=options.dtype,
        device=options.device_name,
        _one_input=one_input,
    )


def _is_typical_input(start: Start) -> bool:
    """Whether the first input is a single Gaussian vector with the same variance as any other."""
    is_gaussian = isinstance(start, GaussianStart) or (
        start.examples == 1 and start.read_in.weights == "gaussian"
    )
    return is_gaussian and start.tokens == 1


def _store(batch: Summary, rows: dict[str, Any]) -> None:
    """Write a batch into its rows of the results."""
    rows["dead"][:], rows["overflowed"][:] = batch.dead, batch.overflowed
    for name, size in (("q", batch.q), ("grad_gain", batch.grad_gain)):
        if size is not None:
            rows[f"log_{name}"][:] = logarithm(size)
            with np.errstate(over="ignore", under="ignore"):
                np.exp(rows[f"log_{name}"], out=rows[name])
    for name, distance in (("c", batch.one_minus_c), ("token_c", batch.one_minus_token_c)):
        if name in rows:
            rows[f"one_minus_{name}"][:] = np.nan if distance is None else distance  # one token makes no pair
            np.subtract(1, rows[f"one_minus_{name}"], out=rows[name])


def rounding_floor(dtype: str, depth: int) -> float:
    """Each block adds a few eps² to 1 - c, and at worst nothing contracts it."""
    return 1000 * (depth + 1) * float(np.finfo(dtype).eps) ** 2


def _warn_of_unresolved_start(start: Start, one_minus_c: Floats, floor: float, dtype: str) -> None:
    """A chaotic stack can lift a start that was mostly rounding error above the floor."""
    if not isinstance(start, GaussianStart) or not 0 < start.one_minus_c < rounding_floor(dtype, 0):
        return
    if (one_minus_c > floor).any():
        remedy = "dtype='float64' or " if dtype == "float32" else ""
        warn(
            f"one_minus_c0={start.one_minus_c:g} is below what {dtype} resolves, so the larger values of "
            f"1 - c in later layers may have grown from rounding error. Use {remedy}a larger one_minus_c0.",
            AccuracyWarning,
        )


def report_lost(dead: int, overflowed: int, draws: int, advice: str) -> None:
    losses = [f"{dead:,} died (a signal or gradient became exactly zero)"] if dead else []
    losses += [f"{overflowed:,} overflowed"] if overflowed else []
    if losses:
        warn(f"Of {draws:,} sampled networks, {' and '.join(losses)}. {advice}", LostDrawsWarning)
