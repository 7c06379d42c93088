"""Roberts, Yaida and Hanin 2022: GELU and SiLU are critical at a marginal point, which q nears slowly."""

import matplotlib.pyplot as plt

import meanfield as mf

figure, panels = plt.subplots(1, 2, figsize=(9, 3.6), layout="constrained")
points, runs = {}, {}
for ax, act in zip(panels, ("gelu", "silu"), strict=True):
    [points[act]] = [point] = mf.marginal_points(act)
    net = mf.mlp(act, depth=100, width=8192, weight_var=point.weight_var, bias_var=point.bias_var)
    for factor, colour in ((0.1, "C0"), (1, "C1"), (10, "C2")):
        runs[act, factor] = run = mf.compare(net, q0=factor * point.q, draws=32, gradients=False)
        ax.semilogy(run.theory.q, colour, label=f"$q_0$ = {factor} $q^*$")
        q = run.matches["q"]
        ax.errorbar(range(0, 101, 10), q.mean[::10], 2 * q.stderr[::10], fmt=f"{colour}o", markersize=4)
    title = rf"{act}: $q^*$ = {point.q:.4f} at ({point.weight_var:.5f}, {point.bias_var:.5f})"
    ax.set(xlabel="layer", ylabel="$q$", title=title)
panels[0].legend(title="dots: width 8192", fontsize=8)
figure.savefig("roberts_yaida_hanin.png")
