"""Four million weights, spent on depth or on width: the spectrum's variance and the spread between seeds."""

import matplotlib.pyplot as plt
import numpy as np

import meanfield as mf

depths = np.array([2, 4, 8, 16, 32, 64, 96])
widths = np.round(np.sqrt(4e6 / depths)).astype(int)
point = mf.critical_point("tanh", q=0.05)
tanh = {"act": "tanh", "weight_var": point.weight_var, "bias_var": point.bias_var}
stacks = {
    "ReLU, Gaussian": {"act": "relu", "weight_var": 2},
    "ReLU, orthogonal": {"act": "relu", "weight_var": 2, "weights": "orthogonal"},
    "tanh, Gaussian": tanh,
    "tanh, orthogonal": {**tanh, "weights": "orthogonal"},
}
figure, (within, between) = plt.subplots(1, 2, figsize=(9, 3.8), layout="constrained")
variances, spreads = {}, {}
for (name, stack), style in zip(stacks.items(), ["o-", "s-", "x--", "^-"], strict=True):
    nets = [mf.mlp(**stack, depth=depth, width=width) for depth, width in zip(depths, widths, strict=True)]
    variances[name] = [mf.spectrum(net, q0=point.q).relative_variance for net in nets]
    spreads[name] = [mf.finite_width(net, q0=point.q).log_grad_var[0] for net in nets]
    within.loglog(depths, variances[name], style, label=name)
    between.loglog(depths, spreads[name], style)
within.set(title="Within one network", ylabel="the spectrum's variance / mean²")
between.set(title="Between seeds", ylabel="variance of the log gradient gain")
for ax in (within, between):
    ax.set_xticks(depths, [f"{depth}\n{width}" for depth, width in zip(depths, widths, strict=True)])
    ax.set_xticks([], minor=True)
    ax.set_xlabel("depth, and below it width")
figure.legend(loc="outside upper center", ncols=4, frameon=False)
figure.savefig("depth_against_width.png")
