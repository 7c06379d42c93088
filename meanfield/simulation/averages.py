"""Means and standard errors over draws."""

from typing import Any

import numpy as np

from meanfield.checks import Floats


class RunningMean:
    """The mean over draws and its standard error, gathered a batch at a time."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        self._count = 0
        self._mean: Any = np.zeros(shape)
        self._spread: Any = np.zeros(
            shape
        )  # the root of the summed squared deviations; squares could overflow

    def add(self, samples: Floats) -> None:
        if not len(samples):
            return
        before, self._count = self._count, self._count + len(samples)
        with np.errstate(all="ignore"):
            mean = samples.mean(0)
            between = (mean - self._mean) * np.sqrt(before * len(samples) / self._count)
            within = np.hypot.reduce(samples - mean, axis=0, initial=0)
            self._spread = np.hypot(self._spread, np.hypot(within, between))
            self._mean = self._mean * (before / self._count) + mean * (len(samples) / self._count)

    @property
    def mean(self) -> Floats:
        return self._mean if self._count else np.full_like(self._mean, np.nan)

    @property
    def stderr(self) -> Floats:
        if self._count < 2:
            return np.full_like(self._mean, np.nan)
        return self._spread / np.sqrt(self._count * (self._count - 1))
