"""A forward pass of the theory for one input, which keeps what each layer's Jacobian depends on."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from meanfield.layers import Block, Layer
from meanfield.network import Network
from meanfield.theory.propagation.gradients import Skip, Step
from meanfield.theory.propagation.particles import Particles
from meanfield.theory.propagation.rules import Rules, Sampling
from meanfield.theory.propagation.signal import Layout, Pairs, Signal, gaussian_signal

_NO_PAIRS = Pairs(np.empty(0, np.intp), np.empty(0, np.intp))
_ONE_VECTOR = Layout(np.zeros((1, 1), np.intp), np.full((1, 1), -1), _NO_PAIRS)


class Event(NamedTuple):
    layer: Layer
    log_q: float  # of the layer's input
    step: Step | Skip
    branch: list["Event"]


class _Recorder(Rules):
    def __init__(self, sampling: Sampling | None) -> None:
        super().__init__(_NO_PAIRS, sampling)
        self.events: list[Event] = []

    def block(self, block: Block, signal: Signal) -> tuple[Signal, list[Step | Skip]]:
        events = []
        for layer in block:
            self.events, log_q = [], float(signal.log_q[0])
            signal, [step] = super().block((layer,), signal)
            events.append(Event(layer, log_q, step, self.events))
        self.events = events
        return signal, [event.step for event in events]


def record(net: Network, q0: float, *, particles: int = 0, seed: int = 0) -> Iterator[Event]:
    """Every layer in order. Without particles, an activation on a non-Gaussian stream raises NotGaussianError."""
    random = np.random.default_rng(seed)
    sampling = (
        Sampling(_ONE_VECTOR, random, 0, Particles(_ONE_VECTOR, particles, random)) if particles else None
    )
    recorder = _Recorder(sampling)
    signal = recorder.with_units(gaussian_signal(np.log([q0]), np.empty(0)))
    last = None
    for block in net.blocks:
        # At a fixed point a repeated block does the same again.
        state = (id(block), signal.is_gaussian, *signal.log_q, *signal.mean, *signal.spread)
        if particles or state != last:
            signal, last = recorder.block(block, signal)[0], state
        yield from recorder.events
