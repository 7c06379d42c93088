"""A 200-point density at depth 100, against sampling one network of width 1000."""

import sys

import numpy as np
from measuring import measure, print_machine, report, show, timed

import meanfield as mf

SIZE = {"depth": 100, "width": 1000}
NETWORKS = {
    "plain": mf.mlp("tanh", **SIZE, weight_var=1.76, bias_var=0.05),
    "residual": mf.resnet("gelu", **SIZE, weight_var=2, scale=0.1),
}


def predict(net):
    law = mf.spectrum(net)
    law.density(law.mean * np.geomspace(1e-6, 10 * (1 + law.relative_variance), 200))
    return law


def run(net):
    """The theory is timed from cold, with its tables. The sampler's compilation is left out."""
    theory, law = timed(lambda: predict(net))
    mf.simulate_spectrum(net, draws=1, seed=1)
    sampling, samples = timed(lambda: mf.simulate_spectrum(net, draws=1))
    report(theory=theory, sampling=sampling, distance=law.distance(samples))


def main():
    print_machine()
    for name in NETWORKS:
        found = measure("spectrum.py", name)
        show(f"The {name} stack's density", found["theory"], "s")
        show("  sampling one network", found["sampling"], "s")
        show("  sampling, over the density", found["sampling"] / found["theory"], "times", at_least=1)
        show("  CDF distance between the two", 100 * found["distance"], "%", under=2)


if __name__ == "__main__":
    run(NETWORKS[sys.argv[-1]]) if sys.argv[-1] in NETWORKS else main()
