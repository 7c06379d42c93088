"""Pennington et al. 2017: only orthogonal weights with a saturating activation reach dynamical isometry."""

import matplotlib.pyplot as plt

import meanfield as mf

depth = 16
point = mf.isometric_point("tanh", depth=depth, variance=0.5)
tanh = {"weight_var": point.weight_var, "bias_var": point.bias_var}
cases = {
    "ReLU, orthogonal": (mf.mlp("relu", depth=depth, width=400, weight_var=2, weights="orthogonal"), 1),
    "tanh, Gaussian": (mf.mlp("tanh", depth=depth, width=400, **tanh), point.q),
    "tanh, orthogonal": (mf.mlp("tanh", depth=depth, width=400, **tanh, weights="orthogonal"), point.q),
}
figure, panels = plt.subplots(1, 3, figsize=(12, 3.6), layout="constrained")
laws, samples = {}, {}
for ax, (name, (net, q0)) in zip(panels, cases.items(), strict=True):
    laws[name], samples[name] = mf.spectrum(net, q0=q0), mf.simulate_spectrum(net, q0=q0, draws=2)
    laws[name].plot(ax, samples=samples[name]).set_title(f"{name}: variance {laws[name].variance:.3g}")
figure.savefig("pennington.png")
