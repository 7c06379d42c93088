"""Hold `finite_width` against simulation over its validated range, and print the docs' table.

Run it as `python tests/fluctuations/validate_fluctuations.py`. It takes about ten minutes.
"""

import itertools
import warnings

import numpy as np

import meanfield as mf

SETTINGS = [
    ("relu", 2, 0),
    ("relu", 1.5, 0.1),
    ("tanh", 1, 0),
    ("tanh", 1.76, 0.05),
    ("tanh", 4, 0.05),
    ("tanh", 25, 0),
    ("gelu", 2, 0),
    ("gelu", 2.3, 0.05),
    ("gelu", 2.35, 0),
    ("gelu", 1.98, 0.17),
    ("silu", 2.82, 0.04),
    ("selu", 1, 0),
    ("hard_tanh", 1.5, 0.05),
    ("sigmoid", 16, 0),
    ("sin", 2, 0),
    ("softplus", 2, 0),
]
SIZES = [(4, 20, 20_000), (10, 50, 20_000), (10, 20, 20_000), (25, 50, 10_000), (40, 200, 6000)]


def sample(net, draws):
    """The variances of log q and of the log gain, for one input, over the networks that survive."""
    samples = mf.simulate(net, inputs=[[1, 1]], draws=draws)
    alive = ~samples.dead & ~samples.overflowed
    return samples.log_q[alive].var(axis=0), samples.log_grad_gain[alive].var(axis=0)


def main():
    warnings.simplefilter("ignore", mf.MeanfieldWarning)
    for depth, width, draws in SIZES:
        errors = {}
        for (act, weight_var, bias_var), weights in itertools.product(SETTINGS, ["gaussian", "orthogonal"]):
            net = mf.mlp(
                act, depth=depth, width=width, weight_var=weight_var, bias_var=bias_var, weights=weights
            )
            theory, (q_var, grad_var) = mf.finite_width(net), sample(net, draws)
            if theory.is_validated:
                ratios = theory.log_q_var / q_var, theory.log_grad_var[:-1] / grad_var[:-1]
                errors[act, weight_var, bias_var, weights] = [abs(ratio - 1).max() for ratio in ratios]
        print(f"depth {depth}, width {width}, {draws} draws, {len(errors)} validated networks")
        for name, column in zip(["log_q_var", "log_grad_var"], np.transpose([*errors.values()]), strict=True):
            worst = list(errors)[column.argmax()]
            print(f"  {name}: median {np.median(column):.1%}, worst {column.max():.1%} for {worst}", flush=True)


if __name__ == "__main__":
    main()
