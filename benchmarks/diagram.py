"""Cells a second against Neural Tangents, and memory: tanh's phase diagram on 1000 x 1000 cells."""

import sys

import numpy as np
from measuring import measure, peer_python, print_machine, report, show, timed

import meanfield as mf

SIDE = 1000


def solve():
    """The first call of a fresh process, so building the tables is counted."""
    grid = {"weight_var": np.linspace(0.5, 4, SIDE), "bias_var": np.linspace(0.001, 0.5, SIDE)}
    seconds, diagram = timed(lambda: mf.phase_diagram("tanh", **grid))
    report(seconds=seconds, corner=[field[-1, -1] for field in (diagram.q, diagram.c, diagram.chi)])


def main():
    python = peer_python(__doc__)
    print_machine()
    ours = measure("diagram.py", "solve")
    rate = SIDE**2 / ours["seconds"]
    show("Every field, tables included", rate, "cells/s")
    show("  peak memory", ours["peak_gb"], "GB", under=1)
    if python:
        peer = measure("peer.py", "diagram", python=python)
        show("Neural Tangents: q, c and chi, compiled beforehand", peer["rate"], "cells/s")
        show("Over Neural Tangents", rate / peer["rate"], "times", at_least=1000)
        for name, figures in (("here", ours), ("in Neural Tangents", peer)):
            print(f"q, c and chi at (4, 0.5) {name}: {np.round(figures['corner'], 6)}")


if __name__ == "__main__":
    solve() if sys.argv[-1] == "solve" else main()
