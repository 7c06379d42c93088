"""Hold `finite_width` against `simulate` across its validated range. It takes about five minutes."""

import itertools
import warnings

import numpy as np
from measuring import print_machine, show

import meanfield as mf

SETTINGS = {  # (weight_var, bias_var)
    "relu": [(2, 0), (1.5, 0.1)],
    "tanh": [(1, 0), (1.76, 0.05), (4, 0.05)],
    "gelu": [(2, 0), (2.3, 0.05), (1.98, 0.17)],
    "selu": [(1, 0)],
    "hard_tanh": [(1.5, 0.05)],
    "softplus": [(2, 0)],
}
SIZES = [(6, 32, 30_000), (10, 50, 20_000), (25, 125, 10_000), (16, 32, 20_000)]  # depth, width, draws


def errors(theory, net, draws):
    """The largest errors over the layers, in percent: of each variance, and of the means."""
    samples = mf.simulate(net, inputs=[[1, 1]], draws=draws)  # one input, whose q0 is 1
    alive = ~samples.dead & ~samples.overflowed
    log_q, log_gain = samples.log_q[alive], samples.log_grad_gain[alive, :-1]
    logs, means = np.hstack([log_q, log_gain]), np.append(theory.log_q_mean, theory.log_grad_mean[:-1])
    misses = {
        "log_q_var": theory.log_q_var / log_q.var(axis=0) - 1,
        "log_grad_var": theory.log_grad_var[:-1] / log_gain.var(axis=0) - 1,
        "mean of the logs, over their spread": (means - logs.mean(axis=0)) / logs.std(axis=0),
    }
    return {name: 100 * abs(miss).max() for name, miss in misses.items()}


def main():
    print_machine()
    warnings.simplefilter("ignore", mf.MeanfieldWarning)
    for depth, width, draws in SIZES:
        found, warned = {}, []
        for act, weights in itertools.product(SETTINGS, ["gaussian", "orthogonal"]):
            for weight_var, bias_var in SETTINGS[act]:
                dense = {"weight_var": weight_var, "bias_var": bias_var, "weights": weights}
                net = mf.mlp(act, depth=depth, width=width, **dense)
                stack, theory = f"{act} {weights} ({weight_var}, {bias_var})", mf.finite_width(net)
                if theory.is_validated:
                    found[stack] = errors(theory, net, draws)
                else:
                    warned.append(stack)
        print(f"Depth {depth}, width {width}: {len(found)} stacks, {draws:,} networks of each")
        print(f"  left out, since they draw a warning: {', '.join(warned) or 'none'}")
        for name in next(iter(found.values())):
            column = {stack: row[name] for stack, row in found.items()}
            worst = max(column, key=column.get)
            show(f"  {name}: median", np.median([*column.values()]), "%")
            show(f"    worst, {worst}", column[worst], "%", under=10)


if __name__ == "__main__":
    main()
