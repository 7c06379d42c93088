"""Hanin and Nica 2020: a ReLU stack's gradient gain is log-normal, with variance 5 depth / width."""

import matplotlib.pyplot as plt
import numpy as np
from scipy.stats import norm

import meanfield as mf

figure, panels = plt.subplots(1, 2, figsize=(9, 3.4), layout="constrained", sharey=True)
predicted, measured = {}, {}
for ax, ratio in zip(panels, (0.1, 0.4), strict=True):
    for width in (50, 200):
        net = mf.mlp("relu", depth=round(ratio * width), width=width, weight_var=2)
        measured[ratio, width] = mf.simulate(net, inputs=[[1.0]], draws=4000).log_grad_gain[:, 0]
        ax.hist(measured[ratio, width], 40, density=True, histtype="step", label=f"width {width}")
    predicted[ratio] = law = mf.finite_width(net)
    x = np.linspace(-7, 4, 200)
    ax.plot(x, norm.pdf(x, law.log_grad_mean[0], law.log_grad_var[0] ** 0.5), "k", label="theory")
    ax.set(xlabel="log of the gradient gain", title=f"depth / width = {ratio}")
panels[0].set_ylabel("density")
panels[0].legend()
figure.savefig("hanin_nica.png")
