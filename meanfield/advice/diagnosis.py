"""`diagnose`: whether training can start, from a network's description alone."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

import meanfield as mf
from meanfield import checks
from meanfield.advice.findings import Finding, Limits, describe, grade, gravest_first, overall_risk
from meanfield.errors import InputError, NoAnswerError
from meanfield.network import Network, check_network
from meanfield.results import Result
from meanfield.theory.propagation import propagate

SENSITIVITY = Limits(5, 30)
CONDITIONING = Limits(1, 10)


@dataclass(frozen=True, repr=False, eq=False)
class Diagnosis(Result):
    risk: str
    findings: tuple[Finding, ...]


def diagnose(net: Network, *, q0: float = 1, c0: float = 0) -> Diagnosis:
    layers = propagate(net, q0=q0, c0=c0)
    found = grade(
        log_grad_gain=layers.log_grad_gain[0],
        log_q_ratio=layers.log_q[-1] - layers.log_q[0],
        one_minus_c=layers.one_minus_c[-1],
        one_minus_c0=layers.one_minus_c[0],
    )
    return Diagnosis(overall_risk(found), found)
