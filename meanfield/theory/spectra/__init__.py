"""The spectrum of the input-output Jacobian, by free probability."""

from meanfield.theory.spectra.isometry import isometric_point
from meanfield.theory.spectra.result import Spectrum, spectrum

__all__ = ["Spectrum", "isometric_point", "spectrum"]
