"""From theory to a decision: diagnoses, shaped activations and initialisation plans."""

from meanfield.advice.diagnosis import Diagnosis, diagnose
from meanfield.advice.findings import Finding
from meanfield.advice.plans import Plan, recommend
from meanfield.advice.shaping import shape_activation

__all__ = ["Diagnosis", "Finding", "Plan", "diagnose", "recommend", "shape_activation"]
