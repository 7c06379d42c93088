"""`spectrum`: the law of the squared singular values of a network's Jacobian, at infinite width."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from meanfield import checks
from meanfield.checks import Floats
from meanfield.errors import AccuracyWarning, InputError, NoAnswerError, warn
from meanfield.layers import Attention
from meanfield.network import Network, check_network, distinct_layers
from meanfield.results import Result, format_log, unwrap
from meanfield.theory.propagation.particles import NotGaussianError
from meanfield.theory.spectra.distance import cdf_distance
from meanfield.theory.spectra.factors import Chain, NotFreeError, factorise, relative_variance
from meanfield.theory.spectra.law import Law
from meanfield.theory.spectra.profiles import sampled_moments
from meanfield.theory.spectra.tape import record

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MAX_POINTS = 100_000
_LOUD_ERROR = 0.05


@dataclass(frozen=True, repr=False, eq=False)
class Spectrum(Result):
    """The law of the eigenvalues of J Jᵀ, which are J's squared singular values.

    The fields are cheap. Everything else is worked out on first use, and raises `NoAnswerError` if only the
    moments are known or the root of the master equation cannot be certified.

    Attributes:
        mean, log_mean: the mean eigenvalue, which is `propagate`'s `grad_gain[0]`.
        variance, relative_variance: their variance, and that over the squared mean. Like `log_mean`, the
            second stays right where the plain fields overflow.
        law: "exact"; "approximate", where the moments are exact and the rest comes with an `AccuracyWarning`;
            or "moments only".
        sampling_error: 0, except under "moments only". There the moments are sampled integrals, and this is
            the larger relative standard error of `mean` and `relative_variance`.
    """

    mean: float
    log_mean: float
    variance: float
    relative_variance: float
    law: str
    sampling_error: float
    _chain: Chain | None = field(default=None)

    @cached_property
    def _solved(self) -> Law:
        if self._chain is None:
            raise NoAnswerError(
                "Only this spectrum's mean and variance are known: gates act on the same units with no dense "
                "layer between them, so free probability does not apply. Measure the rest with "
                "simulate_spectrum."
            )
        law = Law(self._chain, self.relative_variance)
        if self.law == "approximate":
            warn(
                "This spectrum's mean and variance are exact, but its shape is approximate, because several "
                "branches end in an activation or dropout. Check it with simulate_spectrum.",
                AccuracyWarning,
            )
        return law

    @contextmanager
    def _law(self) -> Iterator[Law]:
        with np.errstate(all="ignore"):
            yield self._solved

    @property
    def atoms(self) -> Floats:
        """Rows of (location, mass), ascending: the values that a whole fraction of the eigenvalues take."""
        with self._law() as law:
            rows = np.column_stack([np.exp(self.log_mean + law.atom_places), law.atom_masses])
        return np.vstack([[0, law.zero_mass], rows]) if law.zero_mass else rows

    @property
    def edges(self) -> tuple[float, float]:
        """The low and high ends of the continuous part, or NaN if there is none."""
        with np.errstate(over="ignore"):
            low, high = np.exp(self.log_edges).tolist()
        return low, high

    @property
    def log_edges(self) -> tuple[float, float]:
        """Their logs, which stay right where `edges` overflows."""
        with self._law() as law:
            return self.log_mean + law.edges[0], self.log_mean + law.edges[1]

    def _places(self, x: Floats) -> Floats:
        places, least = np.where(x > 0, np.log(x) - self.log_mean, -np.inf).ravel(), self._solved.least_place
        if (np.isfinite(places) & (places < least)).any():
            warn(
                f"The spectrum's shape is unreliable below {format_log(self.log_mean + least, 2)}, where "
                "it is set by slopes too small to compute. The total mass below that is right.",
                AccuracyWarning,
            )
        return places

    def cdf(self, x: Any) -> Any:
        """The fraction of eigenvalues that are at most `x`, atoms included."""
        x = _points(x)
        with self._law() as law:
            return unwrap(np.where(x < 0, 0, law.cdf(self._places(x)).reshape(x.shape)))

    def density(self, x: Any) -> Any:
        """The continuous part's density at `x`. It integrates to 1 less the atoms, and is 0 from 0 down."""
        x = _points(x)
        with self._law() as law:
            per_log = law.read(self._places(x), with_mass=False).density.reshape(x.shape)
            return unwrap(np.where(x > 0, per_log / x, 0))

    def distance(self, samples: Any) -> float:
        """The largest gap between this CDF and that of sampled eigenvalues, pooled over draws.

        `samples` is a `simulate_spectrum` result, or eigenvalues as [width] or [draws, width]. A sample
        within 0.01% of an atom is on it. Where the law has an atom at zero, the gap is taken from the
        smallest nonzero sample up. So it is in a plain array, whose values below 1e-13 of the largest count
        as zero. Eigenvalues set by slopes too small to compute are likewise compared only by their number.
        """
        with self._law() as law:
            return cdf_distance(law, self.log_mean, samples)

    def plot(self, ax: "Axes | None" = None, *, samples: Any = None) -> "Axes":
        """Draw the density and the atoms on a log axis, over a histogram of `samples` if they are given."""
        from meanfield.plots.spectrum import plot_spectrum

        return plot_spectrum(self, ax, samples)

    def _rows(self) -> dict[str, str]:
        rows = super()._rows()
        with np.errstate(divide="ignore"):
            logs = {"mean": self.log_mean, "variance": 2 * self.log_mean + np.log(self.relative_variance)}
        rows |= {name: format_log(log, 10 if abs(log) < 700 else 6) for name, log in logs.items()}
        return {name: text for name, text in rows.items() if name != "sampling_error" or self.sampling_error}


def _points(x: Any) -> Floats:
    """Real numbers, among which infinities make sense here."""
    try:
        array = np.asarray(x)
    except ValueError:
        array = np.array(None)
    if array.dtype.kind != "f":
        return checks.reals("x", x, max_size=_MAX_POINTS)
    if np.isnan(array).any():
        raise InputError("x holds NaN. Give eigenvalues, which are squared singular values.")
    checks.reals("x", np.broadcast_to(0.0, array.shape), max_size=_MAX_POINTS)
    return array.astype(float)


def spectrum(net: Network, *, q0: float = 1) -> Spectrum:
    """Predict the spectrum of J Jᵀ at infinite width, where J = ∂(last layer)/∂(layer 0).

    Only the ratios of the widths matter. `q0` is the variance at layer 0.

    >>> from meanfield import mlp
    >>> result = spectrum(mlp("relu", depth=4, width=100, weight_var=2, weights="orthogonal"))
    >>> round(result.variance, 6), result.atoms.tolist(), round(result.edges[1], 4)
    (4.0, [[0.0, 0.5]], 9.4815)
    """
    net, q0 = check_network(net), checks.variance("q0", q0)
    if any(isinstance(layer, Attention) for layer in distinct_layers(net)):
        raise NoAnswerError("The theory has no spectrum for attention. Measure it with simulate_spectrum.")
    with np.errstate(all="ignore"):
        try:
            chain = factorise(record(net, q0), net.width)
        except (NotGaussianError, NotFreeError):
            chain = None
        if chain is None:
            law, (log_mean, spread, error) = "moments only", sampled_moments(net, q0)
        else:
            log_mean, law, error = chain.log_mean, "exact" if chain.is_free else "approximate", 0.0
            spread = relative_variance(chain) if np.isfinite(log_mean) else 0.0
        if not (log_mean < np.inf and np.isfinite(spread)):
            raise NoAnswerError(
                "The Jacobian has no finite mean square: an activation jumps, or its moments overflow. Use "
                "smaller variances or a continuous activation, or measure it with simulate_spectrum."
            )
        mean, variance = np.exp([log_mean, 2 * log_mean + np.log(spread)]).tolist()
    if error > _LOUD_ERROR:
        warn(
            f"The spectrum's sampled moments are uncertain by {error:.0%}: see .sampling_error.",
            AccuracyWarning,
        )
    return Spectrum(mean, log_mean, variance, spread, law, error, chain)
