"""Small torch models, and measurements that use nothing from the package."""

import torch
from torch import nn


def stack(act, depth=12, width=32, *, inputs=20, outputs=10, bias=True):
    torch.manual_seed(0)
    sizes = [inputs, *[width] * depth]
    body = [part for i in range(depth) for part in (nn.Linear(*sizes[i : i + 2], bias=bias), act())]
    return nn.Sequential(*body, nn.Linear(width, outputs, bias=bias))


def encoder(layers, width=32, **options):
    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(width, 4, 2 * width, **{"batch_first": True, **options})
    return nn.TransformerEncoder(layer, layers, enable_nested_tensor=False)


def noise(*shape, seed=1):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def mean_square(x):
    return x.detach().double().square().mean().item()


def weighted_outputs(model, x):
    """What each layer with weights in a Sequential puts out."""
    found = []
    for layer in model:
        x = layer(x)
        if hasattr(layer, "weight"):
            found.append(x.detach().clone())
    return found


def state(model):
    """Everything about a model and the process that a call might disturb."""
    return (
        {name: value.double().numpy().tobytes() for name, value in model.state_dict().items()},
        [(id(p), p.requires_grad, None if p.grad is None else p.grad.tolist()) for p in model.parameters()],
        [(id(buffer), buffer._version) for buffer in model.buffers()],
        [
            (id(m), m.training, len(m._forward_hooks), len(m._forward_pre_hooks), sorted(vars(m)))
            for m in model.modules()
        ],
        torch.get_rng_state().tolist(),
    )


class Residual(nn.Module):
    def __init__(self, *branch):
        super().__init__()
        self.branch = nn.Sequential(*branch)

    def forward(self, x):
        return x + self.branch(x)


class Inline(nn.Module):
    """A stack whose activation is written into `forward`, with its head registered first."""

    def __init__(self, apply, depth=12):
        super().__init__()
        self.head = nn.Linear(32, 10)
        self.layers = nn.ModuleList(nn.Linear(32 if i else 20, 32) for i in range(depth))
        self.hidden_away = {"function": apply}

    def forward(self, x):
        for layer in self.layers:
            x = self.hidden_away["function"](layer(x))
        return self.head(x)


class Written(nn.Module):
    """These parts, and `function(self, *arguments)` as its forward."""

    def __init__(self, function, **parts):
        super().__init__()
        self.hidden_away = {"function": function}
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, *arguments):
        return self.hidden_away["function"](self, *arguments)


def actor_critic(act, depth):
    def forward(self, x):
        features = self.body(x)
        return self.policy(features), self.value(features)

    return Written(forward, body=stack(act, depth)[:-1], policy=nn.Linear(32, 4), value=nn.Linear(32, 1))
