"""Theory beside simulation."""

import html
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray
from scipy.special import stdtrit

from meanfield import checks
from meanfield.bands import Band, match_band, predicted_laws
from meanfield.checks import Floats
from meanfield.layers import Attention, Block, Dense, LayerNorm, Residual, RMSNorm
from meanfield.network import Network
from meanfield.results import (
    QUANTITIES,
    Result,
    finite_moments,
    format_log,
    format_table,
    log_field,
    plain,
    summarise_logs,
)
from meanfield.simulation import Simulation, simulate
from meanfield.theory.propagation import Propagation, propagate

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_FALSE_ALARMS = 1e-4
_PER_INVERSE_WIDTH = 2
_PER_Q_VARIANCE = 0.1  # a layer's gain bends with log q, so a spread in q shifts its mean
_PER_SAMPLING_ERROR = 5
_SECOND_ORDER = 4


@dataclass(frozen=True, repr=False, eq=False)
class Match(Result):
    """One quantity, layer by layer, over the draws that neither died nor overflowed.

    Attributes:
        mean, stderr, median: of the draws. A deep narrow network's mean comes from rare draws, and then
            the standard error is too small; the median is the typical network.
        low, high: the 5% and 95% quantiles.
        mismatch: the draws' mean log, less the theory's log.
        allowance: how large `mismatch` may be, from sampling error and finite width.
        unresolved: 1 - c is below the dtype's rounding floor, so the layer is not judged.
        agrees: the mismatch is within the allowance and the band agrees, or there is nothing to judge.
        band: one input's spread beside `finite_width`'s prediction; None where that is not validated.
    """

    theory: Floats
    mean: Floats
    stderr: Floats
    median: Floats
    low: Floats
    high: Floats
    mismatch: Floats
    allowance: Floats
    unresolved: NDArray[np.bool_]
    agrees: NDArray[np.bool_]
    band: Band | None
    _logs: dict[str, Floats]  # of the first six, which stay right where those overflow


def _inverse_widths(block: Block, width: int) -> float:
    """The sum of 1/n over the block's layers that average over n units."""
    total = 0.0
    for layer in block:
        if isinstance(layer, Dense):
            total, width = total + 1 / min(width, layer.width or width), layer.width or width
        elif isinstance(layer, LayerNorm | RMSNorm):
            total += 1 / width
        elif isinstance(layer, Attention):
            total += (layer.heads + 2) / width
        elif isinstance(layer, Residual):
            total += min(layer.scale**2, 1) * _inverse_widths(layer.branch, width)
    return total


def _along_path(name: str, shares: list[float]) -> Floats:
    """Sums of the layers' shares: up to each layer, or for gradients from the output back to it."""
    sums = np.cumsum(shares)
    return sums[-1] - sums if name == "grad_gain" else sums


@dataclass(frozen=True, repr=False, eq=False)
class Comparison(Result):
    """A prediction and sampled networks, with a `Match` for each quantity.

    A layer agrees if the mean log of the draws is within this of the theory's log:

        t × standard error + variance of the log + Σ (2/n + 0.1 Var log q) + 5 × the theory's sampling error

    The two middle terms are the finite-width term. The sum runs over the layers that the signal has passed,
    and t is set so that chance alone fails one comparison in 10,000. Where `finite_width` is validated, the
    spread of q and of the gradient gain must also match its prediction.
    """

    network: Network
    theory: Propagation
    samples: Simulation

    @property
    def dead(self) -> int:
        return int(self.samples.dead.sum())

    @property
    def overflowed(self) -> int:
        return int(self.samples.overflowed.sum())

    @cached_property
    def _kept(self) -> NDArray[np.bool_]:
        """Dead draws are left out, unless the theory's network is dead too."""
        is_dead = np.isneginf(self.theory.log_q).any() or np.isneginf(self.theory.log_grad_gain).any()
        return ~(self.samples.overflowed | (self.samples.dead & ~is_dead))

    @cached_property
    def _log_q_variance(self) -> Floats:
        return np.nan_to_num(finite_moments(self.samples.log_q[self._kept])[2])

    @cached_property
    def _predicted_laws(self) -> dict[str, tuple[Floats, Floats]]:
        return predicted_laws(self.network, float(self.theory.q[0])) if self.samples._one_input else {}

    @cached_property
    def matches(self) -> dict[str, Match]:
        """By name: "q", "one_minus_c", and where they exist "one_minus_token_c" and "grad_gain"."""
        fields = {name: (log_field(self.theory, name), log_field(self.samples, name)) for name in QUANTITIES}
        with np.errstate(all="ignore"):
            return {
                name: self._match(name, theory, samples[self._kept])
                for name, (theory, samples) in fields.items()
                if theory is not None and samples is not None
            }

    @property
    def _shown(self) -> dict[str, Match]:
        """Without 1 - c where there is no pair."""
        return {
            name: m
            for name, m in self.matches.items()
            if name == "q" or not np.isnan([m.theory, m.mean]).all()
        }

    @property
    def agrees(self) -> bool:
        """Every layer of every quantity agrees, and most draws survived."""
        return bool(self._kept.mean() > 0.5 and all(match.agrees.all() for match in self.matches.values()))

    @property
    def unresolved(self) -> NDArray[np.bool_]:
        """For each layer, whether 1 - c is below the rounding floor of the samples' dtype."""
        return self.matches["one_minus_c"].unresolved

    def _match(self, name: str, theory: Floats, samples: Floats) -> Match:
        net, logs, draws = self.network, {"theory": theory, **summarise_logs(samples)}, len(samples)
        passed = _along_path(name, [1 / net.width, *map(_inverse_widths, net.blocks, net.widths)])
        passed += (name == "grad_gain") / net.widths[-1]
        count, centre, variance = finite_moments(samples)
        false_alarms = _FALSE_ALARMS / (len(QUANTITIES) * len(theory))
        t = -stdtrit(max(draws - 1, 1), false_alarms / 2)
        allowance = t * np.sqrt(variance / count) + variance + _PER_INVERSE_WIDTH * passed
        allowance += _PER_Q_VARIANCE * _along_path(name, [0, *self._log_q_variance[:-1]]) * (name != "q")
        allowance += _PER_SAMPLING_ERROR * self.theory.sampling_error
        floor = np.log(self.samples.one_minus_c_floor) if name.startswith("one_minus") else -np.inf
        unresolved = np.minimum(theory, logs["low"]) < floor
        is_moot = unresolved | np.isnan(theory) | (np.isneginf(theory) & (count == 0))
        agrees, band = abs(centre - theory) <= allowance, None
        if name in self._predicted_laws:
            slack = _SECOND_ORDER * passed / min(net.widths) + self.samples.one_minus_c_floor
            one_input = self.samples._one_input[name][self._kept]
            band = match_band(one_input, *self._predicted_laws[name], slack=slack, false_alarms=false_alarms)
            agrees &= band.agrees
        return Match(
            **{key: np.exp(value) for key, value in logs.items()},
            mismatch=centre - theory,
            allowance=allowance,
            unresolved=unresolved,
            agrees=is_moot | agrees,
            band=band,
            _logs=logs,
        )

    def plot(self, ax: "Axes | None" = None, *, quantity: str | None = None) -> "Axes":
        """Draw theory, mean, median and quantile band against depth, for one quantity or for all."""
        from meanfield.plots.layers import plot_comparison

        return plot_comparison(self, ax, quantity and checks.choice("quantity", quantity, self.matches))

    def to_dict(self) -> dict[str, Any]:
        samples = self.samples
        verdict = {
            "agrees": self.agrees,
            "draws": len(samples.q),
            "dead": self.dead,
            "overflowed": self.overflowed,
        }
        matches = {
            name: match.to_dict() | {f"log_{key}": match._logs[key] for key in ("theory", "mean", "median")}
            for name, match in self.matches.items()
        }
        return plain(
            verdict | {"method": samples.method, "dtype": samples.dtype, "device": samples.device} | matches
        )

    def __repr__(self) -> str:
        rows = [["", "layer", "theory", "mean", "± stderr", "median", "5%", "95%", ""]]
        for name, match in self._shown.items():
            shown = {
                *np.linspace(0, self.network.depth, 5).round().astype(int),
                *np.flatnonzero(~match.agrees)[:1],
            }
            for n in sorted(shown):
                note = "unresolved" if match.unresolved[n] else "" if match.agrees[n] else "differs"
                if note == "differs" and abs(match.mismatch[n]) <= match.allowance[n]:
                    note = "spread differs"
                values = [
                    format_log(logs[n], 2 if key == "stderr" else 4) for key, logs in match._logs.items()
                ]
                rows.append(
                    [name * int(n == 0), str(n), *values, "no theory" if np.isnan(match.theory[n]) else note]
                )
        samples = self.samples
        return (
            f"Theory and simulation {'agree' if self.agrees else 'DIFFER'}: {len(samples.q):,} networks in "
            f"{samples.dtype} on {samples.device}; {self.dead:,} dead, {self.overflowed:,} overflowed.\n"
            + format_table(rows)
        )

    def _repr_html_(self) -> str:
        return f"<pre>{html.escape(repr(self))}</pre>"


def compare(
    net: Network,
    *,
    q0: float | None = None,
    c0: float | None = None,
    one_minus_c0: float | None = None,
    token_c0: float | None = None,
    inputs: Any = None,
    read_in: Any = None,
    draws: int,
    **options: Any,
) -> Comparison:
    """Run `propagate` and `simulate` on one network. It takes `simulate`'s arguments.

    >>> from meanfield import mlp
    >>> compare(mlp("tanh", depth=10, width=256, weight_var=1.5, bias_var=0.05), draws=200).agrees
    True
    """
    start = {
        "q0": q0,
        "c0": c0,
        "one_minus_c0": one_minus_c0,
        "token_c0": token_c0,
        "inputs": inputs,
        "read_in": read_in,
    }
    draws = checks.count("draws", draws, limit=checks.MAX_DRAWS, least=2)
    samples = simulate(net, **start, draws=draws, **options)
    return Comparison(net, propagate(net, **start), samples)
