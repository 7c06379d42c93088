"""Poole et al. 2016: tanh's variance map, its correlation map and its order-to-chaos diagram."""

import matplotlib.pyplot as plt
import numpy as np

import meanfield as mf

figure, (variances, cosines, phases) = plt.subplots(1, 3, figsize=(12, 4.2), layout="constrained")
q, c, bias_var = np.linspace(0, 15, 100), np.linspace(0, 1, 100), 0.3**2
limits, steps = {}, {}
for std, colour in ((1.3, "C0"), (2.5, "C2"), (4.0, "C3")):
    layer = {"weight_var": std**2, "bias_var": bias_var}
    limits[std], net = mf.fixed_point("tanh", **layer), mf.mlp("tanh", depth=1, width=1000, **layer)
    variances.plot(q, mf.variance_map("tanh", q, **layer), colour, label=rf"$\sigma_w$ = {std}")
    cosines.plot(c, mf.correlation_map("tanh", c, q=limits[std].q, **layer), colour)
    steps[std] = [mf.compare(net, q0=limits[std].q, c0=c0, draws=64) for c0 in c[::11]]
    cosines.plot(c[::11], [step.samples.c[:, 1].mean() for step in steps[std]], f"{colour}o")
    variances.plot(
        q[1::11], [mf.simulate(net, q0=q0, draws=64).q[:, 1].mean() for q0 in q[1::11]], f"{colour}o"
    )
for ax, x, name in ((variances, q, "q"), (cosines, c, "c")):
    ax.plot(x, x, "k:")
    ax.set(xlabel=f"${name}$", ylabel=f"next layer's ${name}$", title="lines: theory; dots: width 1000")
variances.legend()

grid = {"weight_var": np.linspace(1.2, 3.6, 7), "bias_var": [0.09, 0.3, 0.6]}
measured = mf.simulate_phase_diagram("tanh", **grid, width=512, depth=24, draws=32)
mf.phase_diagram("tanh", bias_var=np.linspace(0, 0.7, 200)).plot(phases)
phases.errorbar(measured.boundary, measured.bias_var, xerr=2 * measured.boundary_stderr, fmt="ko", mfc="w")
figure.savefig("poole.png")
