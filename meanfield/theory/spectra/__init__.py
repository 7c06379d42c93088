"""The spectrum of the input-output Jacobian, by free probability."""

from meanfield.theory.spectra.result import Spectrum, spectrum

__all__ = ["Spectrum", "spectrum"]
