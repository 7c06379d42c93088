"""From the theory to a user's model: a NumPy core, and one adapter each for torch, Flax and Equinox."""

from meanfield.frameworks.initialization import Initialization, initialize
from meanfield.frameworks.probing import Probe, probe

__all__ = ["Initialization", "Probe", "initialize", "probe"]
