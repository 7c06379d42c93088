"""Schoenholz et al. 2017: the depth scales, and how dropout removes the critical point."""

import matplotlib.pyplot as plt
import numpy as np

import meanfield as mf

figure, (scales, decay) = plt.subplots(1, 2, figsize=(9, 3.6), layout="constrained")
weight_var, longest, decays = np.linspace(1, 3, 801), {}, {}
for rate in (0, 0.01, 0.05, 0.1):
    point = mf.fixed_point("tanh", weight_var=weight_var, bias_var=0.05, dropout=rate)
    scales.semilogy(weight_var, point.xi_c, label=rf"$\xi_c$, dropout {rate}")
    longest[rate] = point.xi_c.max()
scales.semilogy(
    weight_var, mf.fixed_point("tanh", weight_var=weight_var, bias_var=0.05).xi_q, "k:", label=r"$\xi_q$"
)
scales.set(xlabel="weight variance", ylabel="depth scale", ylim=(1, 1000))
scales.legend(fontsize=8)

for value, colour in ((1.0, "C0"), (1.3, "C1"), (1.6, "C2")):
    net = mf.mlp("tanh", depth=40, width=1000, weight_var=value, bias_var=0.05)
    decays[value] = mf.compare(net, draws=100, gradients=False)
    xi_c = mf.fixed_point("tanh", weight_var=value, bias_var=0.05).xi_c
    decay.semilogy(
        decays[value].theory.one_minus_c, colour, label=rf"$\sigma_w^2$ = {value}, $\xi_c$ = {xi_c:.1f}"
    )
    decay.plot(range(0, 41, 4), decays[value].matches["one_minus_c"].mean[::4], f"{colour}o")
decay.set(xlabel="layer", ylabel="$1-c$", title="lines: theory; dots: width 1000")
decay.legend(fontsize=8)
figure.savefig("schoenholz_scales.png")
