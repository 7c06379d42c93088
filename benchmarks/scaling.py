"""What ten times the cells, draws, width or depth costs. Compilation and tables are not counted."""

import numpy as np
from measuring import print_machine, show, timed

import meanfield as mf


def diagram(cells):
    grid = {"weight_var": np.linspace(0.5, 4, 1000), "bias_var": np.linspace(0.001, 0.5, cells // 1000)}
    return mf.phase_diagram("tanh", **grid)


def stack(width=512, depth=32):
    return mf.mlp("tanh", depth=depth, width=width, weight_var=1.5, bias_var=0.05)


JOBS = {
    "phase_diagram, cells": (100_000, diagram),
    "propagate, depth": (1000, lambda depth: mf.propagate(stack(depth=depth))),
    "simulate, draws": (2048, lambda draws: mf.simulate(stack(), draws=draws)),
    "simulate, width": (512, lambda width: mf.simulate(stack(width=width), draws=2048)),
    "simulate, depth": (32, lambda depth: mf.simulate(stack(depth=depth), draws=2048)),
}


def best_seconds(job, size):
    return min(timed(lambda: job(size))[0] for _ in range(3))


if __name__ == "__main__":
    print_machine()
    for label, (size, job) in JOBS.items():
        small, large = best_seconds(job, size), best_seconds(job, 10 * size)
        show(f"{label} {size:,} to {10 * size:,}: {small:.2f} s to {large:.2f} s", large / small, "times")
