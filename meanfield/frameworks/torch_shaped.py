"""The module that `initialize` swaps in for a torch model's activation. Pickles refer to it by this path."""

from typing import Any

import torch
from torch import Tensor, nn

from meanfield.errors import InputError


class Shaped(nn.Module):
    """`output_scale * (inner(input_scale * x + input_shift) + output_shift)`, in operations that compile.

    Weights that were made for it are wrong for any other activation, so it signs the `state_dict` with a few
    of its values. They are integers, which a change of precision leaves alone.
    """

    shaped_by_meanfield: Tensor

    def __init__(self, act: Any, replaced: Any) -> None:
        """`act` comes from `shape_activation`, and `replaced` is the model's own form of what it shaped."""
        super().__init__()
        self.act, numbers = act, {name: float(value) for name, value in act.parameters.items()}
        self.inner = nn.LeakyReLU(numbers["slope"]) if "slope" in numbers else replaced
        self.input_scale, self.input_shift = numbers["input_scale"], numbers["input_shift"]
        self.output_scale, self.output_shift = numbers["output_scale"], numbers["output_shift"]
        values = act(torch.tensor([-4, -1, 1, 4], dtype=torch.float64, device="cpu"))
        self.register_buffer("shaped_by_meanfield", (1000 * values).round().long())
        self.register_load_state_dict_pre_hook(_check_signature)

    def forward(self, x: Tensor) -> Tensor:
        y = x.to(torch.promote_types(x.dtype, torch.float32))  # the output's shift cancels digits
        if self.input_scale != 1 or self.input_shift != 0 or self.output_shift != 0:
            y = self.inner(self.input_scale * y + self.input_shift) + self.output_shift
        else:
            y = self.inner(y)
        return (self.output_scale * y).to(x.dtype)

    def extra_repr(self) -> str:
        return self.act.name


def _check_signature(module: Shaped, state: dict[str, Tensor], prefix: str, *_: Any) -> None:
    own = module.shaped_by_meanfield
    if (state.get(f"{prefix}shaped_by_meanfield", own).cpu() - own.cpu()).abs().max() > 1:
        raise InputError(
            f"state_dict was saved with another activation than {module.act} at {prefix[:-1]}. Initialise "
            "the model as the saved one was: with the same activation, depth, width and release of meanfield."
        )
