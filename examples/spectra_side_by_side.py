"""What the weights, the activation and a skip each do to the Jacobian's spectrum, at depth 32."""

import matplotlib.pyplot as plt

import meanfield as mf

size = {"depth": 32, "width": 1000}
point = mf.isometric_point("tanh", depth=32, variance=0.5)
critical = {"weight_var": point.weight_var, "bias_var": point.bias_var}
nets = {
    "tanh, Gaussian": mf.mlp("tanh", **size, **critical),
    "tanh, orthogonal": mf.mlp("tanh", **size, **critical, weights="orthogonal"),
    "ReLU, orthogonal": mf.mlp("relu", **size, weight_var=2, weights="orthogonal"),
    "ReLU, Gaussian": mf.mlp("relu", **size, weight_var=2),
    "ReLU, Gaussian, residual": mf.resnet("relu", **size, weight_var=2, norm=None, scale=32**-0.5),
}
laws = {name: mf.spectrum(net, q0=point.q) for name, net in nets.items()}
pairs = {
    "weights": ("tanh, Gaussian", "tanh, orthogonal"),
    "activations": ("tanh, orthogonal", "ReLU, orthogonal"),
    "residual": ("ReLU, Gaussian", "ReLU, Gaussian, residual"),
}
for topic, names in pairs.items():
    figure, panels = plt.subplots(1, 2, figsize=(9, 3.2), layout="constrained")
    for ax, name in zip(panels, names, strict=True):
        laws[name].plot(ax).set_title(
            f"{name}: variance / mean² = {laws[name].relative_variance:.3g}", size=11
        )
    figure.savefig(f"spectrum_{topic}.png")
