"""Finite random networks, sampled in JAX. Nothing here uses the theory that it checks."""

from meanfield.simulation.diagram import SimulatedPhaseDiagram, simulate_phase_diagram
from meanfield.simulation.layerwise import Simulation, simulate

__all__ = ["SimulatedPhaseDiagram", "Simulation", "simulate", "simulate_phase_diagram"]
