"""`spectrum`: the law of the squared singular values of a network's Jacobian, at infinite width."""

from dataclasses import dataclass

import numpy as np

from meanfield import checks
from meanfield.errors import NoAnswerError
from meanfield.layers import Attention
from meanfield.network import Network, check_network, distinct_layers
from meanfield.results import Result
from meanfield.theory.propagation.particles import NotGaussianError
from meanfield.theory.spectra.factors import NotFreeError, factorise, relative_variance
from meanfield.theory.spectra.tape import record


@dataclass(frozen=True, repr=False, eq=False)
class Spectrum(Result):
    """The law of the eigenvalues of J Jᵀ."""

    mean: float
    log_mean: float
    variance: float
    relative_variance: float


def spectrum(net: Network, *, q0: float = 1) -> Spectrum:
    """Predict the spectrum of J Jᵀ, where J = ∂(last layer)/∂(layer 0)."""
    net, q0 = check_network(net), checks.variance("q0", q0)
    if any(isinstance(layer, Attention) for layer in distinct_layers(net)):
        raise NoAnswerError("The theory has no spectrum for attention. Measure it with simulate_spectrum.")
    with np.errstate(all="ignore"):
        try:
            chain = factorise(record(net, q0), net.width)
        except (NotGaussianError, NotFreeError):
            raise NoAnswerError("The gates are not free. Measure it with simulate_spectrum.") from None
        if not chain.log_mean < np.inf:
            raise NoAnswerError("The Jacobian's mean square is infinite. Measure it with simulate_spectrum.")
        spread = relative_variance(chain) if chain.log_mean > -np.inf else 0.0
        variance = np.exp(2 * chain.log_mean + np.log(spread))
        return Spectrum(float(np.exp(chain.log_mean)), chain.log_mean, float(variance), spread)
