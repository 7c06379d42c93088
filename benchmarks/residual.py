"""The weight-free sampler against explicit weights: 48 pre-norm residual blocks of width 1024."""

from measuring import print_machine, show, timed

import meanfield as mf

NETWORK = mf.resnet("relu", depth=48, width=1024, weight_var=2, norm="layer", norm_position="pre")
DRAWS = {"weight_free": 2048, "weights": 12}


def rate(method, gradients):
    """Networks a second, once compiled."""
    draws = DRAWS[method]
    mf.simulate(NETWORK, draws=draws // 8, method=method, gradients=gradients)
    return draws / timed(lambda: mf.simulate(NETWORK, draws=draws, method=method, gradients=gradients))[0]


def main():
    print_machine()
    for label, gradients in (("Forward", False), ("With gradients", True)):
        free, explicit = (rate(method, gradients) for method in DRAWS)
        show(f"{label}, weight-free", free, "networks/s")
        show(f"{label}, explicit weights", explicit, "networks/s")
        show("  ratio", free / explicit, "times", at_least=100)


if __name__ == "__main__":
    main()
