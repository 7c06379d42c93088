"""What every layer's simulation rule looks like."""

from collections.abc import Callable, Iterator, Sequence
from typing import Protocol

from meanfield.simulation.randomness import Randomness
from meanfield.simulation.scaled import Scaled

Pullback = Callable[[Scaled], Scaled]  # from the output's cotangents to the input's
Numbers = Iterator[Scaled]


class Step(Protocol):
    """A layer without its numbers. Steps are hashable, and equal ones share compiled code."""

    def apply(self, x: Scaled, numbers: Numbers, random: Randomness) -> tuple[Scaled, Pullback]:
        """Draw the layer and apply it, taking as many numbers as it needs."""


def apply_steps(
    steps: Sequence[Step], x: Scaled, numbers: Numbers, random: Randomness
) -> tuple[Scaled, Pullback]:
    pullbacks = []
    for step in steps:
        x, pullback = step.apply(x, numbers, random)
        pullbacks.append(pullback)

    def pull_through_all(cotangent: Scaled) -> Scaled:
        for pullback in reversed(pullbacks):
            cotangent = pullback(cotangent)
        return cotangent

    return x, pull_through_all
