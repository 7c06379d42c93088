"""Random network descriptions, and the torch model that each one stands for."""

import math

import numpy as np
import torch
from torch import nn
from training_task import CLASSES, FEATURES

import meanfield as mf

TOKENS = 8  # an image's rows
MODULES = {
    "relu": nn.ReLU,
    "leaky_relu(slope=0.3)": lambda: nn.LeakyReLU(0.3),
    "tanh": nn.Tanh,
    "gelu": nn.GELU,
    "silu": nn.SiLU,
    "elu": nn.ELU,
    "selu": nn.SELU,
    "sigmoid": nn.Sigmoid,
}
FAMILIES = {
    "plain": 0.3,
    "critical": 0.2,
    "normalised": 0.1,
    "dropout": 0.05,
    "resnet": 0.27,
    "transformer": 0.08,
}


def _activation(name):
    return mf.activation("leaky_relu", slope=0.3) if name.startswith("leaky") else mf.activation(name)


def random_settings(seed):
    """Settings as people choose them, some wisely and some not."""
    random = np.random.default_rng(seed)

    def pick(*options):
        return options[random.integers(len(options))]

    family = str(random.choice(list(FAMILIES), p=list(FAMILIES.values())))
    settings = {
        "family": family,
        "act": pick(*MODULES, "relu", "tanh", "gelu"),
        "depth": pick(8, 12, 20, 30, 50, 80, 120),
        "width": pick(32, 64, 64, 96, 128),
        "weights": pick("gaussian", "orthogonal"),
    }
    if family == "critical":
        act = pick("relu", "leaky_relu(slope=0.3)", "tanh", "tanh", "gelu", "silu", "elu", "selu")
        return settings | {"act": act, "q0": pick(0.003, 0.03, 0.1, 0.3, 1, 3)}
    if family in ("resnet", "transformer"):
        depth = pick(4, 8, 16, 32, 48) if family == "resnet" else pick(2, 4, 8, 16)
        settings |= {
            "depth": depth,
            "weight_var": pick(1, 2, 2, 4),
            "norm": pick(None, "layer", "rms"),
            "norm_position": pick("pre", "post"),
            "scale": pick(1, 1, 0.5, round(depth**-0.5, 3)),
        }
        if family == "transformer":
            return settings | {"width": pick(32, 64), "qk_var": pick(0.1, 1, 9)}
        return settings | {"out_weight_var": pick(1, 1, None)}
    neutral = 1 / _activation(settings["act"]).second_moment(1)
    weight_var = pick(1 / 3, 1, 2, neutral, neutral, neutral * math.exp(random.normal(0, 0.3)))
    settings |= {"weight_var": round(weight_var, 3), "bias_var": pick(0, 0, 0.01, 0.1)}
    if family == "normalised":
        return settings | {"norm": pick("layer", "rms")}
    return settings | {"dropout": pick(0.02, 0.1, 0.3)} if family == "dropout" else settings


def network(settings):
    """The description, and the variance of its layer 0."""
    options = dict(settings)
    family, act, q0 = options.pop("family"), _activation(options.pop("act")), options.pop("q0", 1)
    if family == "resnet":
        return mf.resnet(act, **options), q0
    if family == "transformer":
        return mf.transformer(act, heads=4, tokens=TOKENS, mlp_ratio=2, **options), q0
    if family == "critical":
        point = mf.critical_point(act, q=[q0])
        return mf.mlp(act, weight_var=point.weight_var[0], bias_var=point.bias_var[0], **options), q0
    extra = {"layer": [mf.LayerNorm()], "rms": [mf.RMSNorm()], None: []}[options.pop("norm", None)]
    if "dropout" in options:
        extra.append(mf.Dropout(options.pop("dropout")))
    depth, width = options.pop("depth"), options.pop("width")
    return mf.Network([(act, *extra, mf.Dense(**options))] * depth, width=width), q0


class _Residual(nn.Module):
    def __init__(self, branch, scale):
        super().__init__()
        self.branch, self.scale = branch, scale

    def forward(self, x):
        return torch.add(x, self.branch(x), alpha=self.scale)


class _Elementwise(nn.Module):
    def __init__(self, act):
        super().__init__()
        self.act = act

    def forward(self, x):
        return self.act(x)


class _Attention(nn.Module):
    def __init__(self, layer, width):
        super().__init__()
        self.heads = layer.heads
        variances = [layer.qk_var**0.5] * 2 + [layer.vo_var**0.5] * 2
        self.query, self.key, self.value, self.out = (_linear(width, width, var) for var in variances)

    def forward(self, x):
        parts = (
            f(x).unflatten(-1, (self.heads, -1)).transpose(1, 2) for f in (self.query, self.key, self.value)
        )
        return self.out(nn.functional.scaled_dot_product_attention(*parts).transpose(1, 2).flatten(2))


def _linear(fan_in, width, weight_var, bias_var=0, weights="gaussian"):
    layer = nn.Linear(fan_in, width)
    if weights == "orthogonal":
        nn.init.orthogonal_(layer.weight, math.sqrt(weight_var * max(1, width / fan_in)))
    else:
        nn.init.normal_(layer.weight, std=math.sqrt(weight_var / fan_in))
    nn.init.normal_(layer.bias, std=math.sqrt(bias_var))
    return layer


def _modules(layers, width):
    for layer in layers:
        if isinstance(layer, mf.Dense):
            yield _linear(width, layer.width, layer.weight_var, layer.bias_var, layer.weights)
            width = layer.width
        elif isinstance(layer, mf.Residual):
            yield _Residual(nn.Sequential(*_modules(layer.branch, width)), layer.scale)
        elif isinstance(layer, mf.Attention):
            yield _Attention(layer, width)
        elif isinstance(layer, mf.LayerNorm | mf.RMSNorm):
            yield (nn.LayerNorm if isinstance(layer, mf.LayerNorm) else nn.RMSNorm)(width, eps=1e-12)
        elif isinstance(layer, mf.Dropout):
            yield nn.Dropout(layer.rate)
        else:
            yield MODULES[layer.name]() if layer.name in MODULES else _Elementwise(layer)


def torch_model(net, q0):
    """A read-in layer that gives layer 0 the variance q0, the network, and a head that undoes that scale."""
    tokens = net.tokens or 1
    return nn.Sequential(
        nn.Unflatten(1, (tokens, -1)) if net.tokens else nn.Identity(),
        _linear(FEATURES // tokens, net.width, q0),
        *_modules([layer for block in net.blocks for layer in block], net.width),
        nn.Flatten(),
        _linear(net.widths[-1] * tokens, CLASSES, 1 / q0),
    )
