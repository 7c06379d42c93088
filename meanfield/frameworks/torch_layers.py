"""What torch's own layers are, and a module that holds an activation."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from meanfield.activations import Activation
from meanfield.errors import InputError
from meanfield.frameworks.adapter import Affine
from meanfield.frameworks.containers import join
from meanfield.frameworks.laws import swap_within_groups

_AFFINE = (
    nn.Linear,
    nn.Conv1d,
    nn.Conv2d,
    nn.Conv3d,
    nn.ConvTranspose1d,
    nn.ConvTranspose2d,
    nn.ConvTranspose3d,
)


class ActivationModule(nn.Module):
    """Applies an activation.

    Weights that were made for it are wrong for any other, so it signs the `state_dict` with a few of its
    values. They are integers, which a change of precision leaves alone.
    """

    shaped_by_meanfield: Tensor

    def __init__(self, act: Activation) -> None:
        super().__init__()
        self.act = act
        values = act(torch.tensor([-4, -1, 1, 4], dtype=torch.float64, device="cpu"))
        self.register_buffer("shaped_by_meanfield", (1000 * values).round().long())
        self.register_load_state_dict_pre_hook(_check_signature)

    def forward(self, x: Tensor) -> Tensor:
        return self.act(x)

    def extra_repr(self) -> str:
        return self.act.name


def _check_signature(module: ActivationModule, state: dict[str, Tensor], prefix: str, *_: Any) -> None:
    own = module.shaped_by_meanfield
    if (state.get(f"{prefix}shaped_by_meanfield", own).cpu() - own.cpu()).abs().max() > 1:
        raise InputError(
            f"state_dict was saved with another activation than {module.act} at {prefix[:-1]}. Initialise "
            "the model as the saved one was: with the same activation, depth, width and release of meanfield."
        )


def kind(module: nn.Module) -> str:
    return parametrize.type_before_parametrizations(module).__name__


def weight_norm_parts(module: Any) -> tuple[Tensor, Tensor] | None:
    """The magnitude and direction of a weight under either of torch's two `weight_norm`s."""
    if parametrize.is_parametrized(module, "weight"):
        steps = module.parametrizations.weight
        is_weight_norm = [type(step).__name__ for step in steps] == ["_WeightNorm"]
        return (steps.original0, steps.original1) if is_weight_norm else None
    return (module.weight_g, module.weight_v) if hasattr(module, "weight_g") else None


def as_affine(path: str, module: Any) -> Affine | None:
    """None for anything else, such as a subclass that computes something different, or a spectral norm."""
    if not any(type(module).forward is known.forward for known in _AFFINE):
        return None
    if "weight" not in dict(module.named_parameters(recurse=False)) and not weight_norm_parts(module):
        return None
    names = join(path, "weight"), None if module.bias is None else join(path, "bias")
    if isinstance(module, nn.Linear):
        return Affine(module.in_features, module.out_features, *names)
    layer = partial(
        Affine, module.in_channels, module.out_channels, *names, taps=module.kernel_size, groups=module.groups
    )
    if module.transposed:
        return layer(arrange=partial(swap_within_groups, groups=module.groups), spread=module.stride)
    return layer()


def token_axis(model: nn.Module) -> int | None:
    """Where a three-dimensional output most likely has its tokens."""
    orders = {module.batch_first for module in model.modules() if hasattr(module, "batch_first")}
    if orders:
        return 1 if True in orders else 0
    layers = {type(module) for module in model.modules()}
    has_channels_first = layers & {nn.Conv1d, nn.ConvTranspose1d} and not layers & {
        nn.Embedding,
        nn.LayerNorm,
    }
    return None if has_channels_first else 1
