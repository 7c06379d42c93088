"""Schoenholz et al. 2017: tanh stacks train up to a depth of about 6 xi_c. Needs torch and scikit-learn."""

import matplotlib.pyplot as plt
import numpy as np
import torch
from sklearn.datasets import load_digits

import meanfield as mf


def accuracy(weight_var, depth, bias_var=0.05, width=96):
    images, labels = map(torch.tensor, load_digits(return_X_y=True))
    images, random = ((images - images.mean(0)) / images.std()).float(), torch.Generator().manual_seed(0)
    layers = list(map(torch.nn.Linear, [64] + [width] * depth, [width] * depth + [10]))
    for layer in layers:
        torch.nn.init.normal_(layer.weight, std=(weight_var / layer.in_features) ** 0.5, generator=random)
        torch.nn.init.normal_(layer.bias, std=bias_var**0.5, generator=random)
    model = torch.nn.Sequential(*[part for layer in layers for part in (layer, torch.nn.Tanh())][:-1])
    optimiser = torch.optim.SGD(model.parameters(), lr=0.3 / depth)
    for batch in torch.randint(len(images), (200, 64), generator=random):
        optimiser.zero_grad()
        torch.nn.functional.cross_entropy(model(images[batch]), labels[batch]).backward()
        optimiser.step()
    return (model(images).argmax(1) == labels).float().mean().item()


if __name__ == "__main__":
    weights, depths, fine = np.linspace(0.75, 4, 14), np.arange(10, 101, 15), np.linspace(0.625, 4.125, 500)
    scores = [[accuracy(w, depth) for w in weights] for depth in depths]
    plt.colorbar(plt.pcolormesh(weights, depths, scores, vmin=0, vmax=1))
    plt.plot(fine, 6 * mf.fixed_point("tanh", weight_var=fine, bias_var=0.05).xi_c, "w--", label=r"$6\xi_c$")
    plt.gca().set(xlabel="weight variance", ylabel="depth", ylim=(2.5, 107.5), title="training accuracy")
    plt.legend(facecolor="grey").figure.savefig("schoenholz_training.png")
