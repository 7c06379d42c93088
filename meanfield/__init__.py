"""Mean-field theory of deep networks at initialisation, checked on finite JAX networks."""

import importlib
from typing import TYPE_CHECKING, Any

from meanfield.activations import Activation, activation
from meanfield.architectures import resnet, transformer
from meanfield.errors import (
    AccuracyWarning,
    InputError,
    LostDrawsWarning,
    MeanfieldWarning,
    NoAnswerError,
    NoAnswerWarning,
    UnstableWarning,
)
from meanfield.layers import Attention, Dense, Dropout, LayerNorm, Residual, RMSNorm
from meanfield.network import Network, mlp
from meanfield.theory.critical import CriticalPoint, critical_point, marginal_points
from meanfield.theory.diagram import PhaseDiagram, phase_diagram
from meanfield.theory.fixed_points import FixedPoint, VarianceFixedPoint, fixed_point, variance_fixed_points
from meanfield.theory.maps import correlation_map, gain, variance_map
from meanfield.theory.propagation import Propagation, propagate

if TYPE_CHECKING:
    from meanfield import symbolic
    from meanfield.comparison import Comparison, Match, compare
    from meanfield.simulation import SimulatedPhaseDiagram, Simulation, simulate, simulate_phase_diagram

# These load JAX or SymPy, so they are imported on first use.
_LAZY = {
    "Comparison": "comparison",
    "Match": "comparison",
    "compare": "comparison",
    "SimulatedPhaseDiagram": "simulation",
    "Simulation": "simulation",
    "simulate": "simulation",
    "simulate_phase_diagram": "simulation",
    "symbolic": "symbolic",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'meanfield' has no attribute {name!r}")
    module = importlib.import_module(f"meanfield.{_LAZY[name]}")
    return module if name == _LAZY[name] else getattr(module, name)
