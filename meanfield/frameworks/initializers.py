"""A plan's hidden layers as plain initialiser functions."""

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from meanfield import checks
from meanfield.checks import Floats
from meanfield.errors import InputError
from meanfield.frameworks import laws
from meanfield.frameworks.adapter import Shape, require

if TYPE_CHECKING:
    from meanfield.advice import Plan


class Initializers(NamedTuple):
    weight: Callable[..., Any]
    bias: Callable[..., Any]


def _check_kernel(shape: Shape) -> None:
    if len(shape) < 2 or 0 in shape:
        raise InputError(f"A weight needs inputs and outputs; got shape {shape}. For a vector, use `bias`.")


def jax_initializers(plan: "Plan") -> Initializers:
    """`weight(key, shape, dtype)` and `bias(key, shape, dtype)`, for kernels [*taps, inputs, outputs]."""
    import jax
    import jax.numpy as jnp

    def unit(key: Any, shape: Shape, dtype: Any) -> Any:
        if plan.weights == "uniform":
            return jax.random.uniform(key, shape, dtype, -math.sqrt(3), math.sqrt(3))
        if plan.weights == "rademacher":
            return jax.random.rademacher(key, shape, dtype)
        if plan.weights == "truncated_normal":
            return jax.random.truncated_normal(key, -2, 2, shape, dtype) / laws.TRUNCATED_STD
        return jax.random.normal(key, shape, dtype)

    def weight(key: Any, shape: Shape, dtype: Any = None, *, delta: bool = True) -> Any:
        """For a convolution that shrinks its input, give `delta=False`, or it would skip positions."""
        _check_kernel(shape := tuple(shape))
        dtype = dtype or jnp.result_type(float)
        working, matrix = jnp.promote_types(dtype, jnp.float32), shape[-2:]
        if not checks.flag("delta", delta):
            return weight(key, (math.prod(shape[:-1]), shape[-1]), dtype).reshape(shape)
        if plan.weights != "orthogonal":
            return (unit(key, shape, working) * math.sqrt(plan.weight_var / math.prod(shape[:-1]))).astype(
                dtype
            )
        scale = math.sqrt(plan.weight_var * max(matrix) / matrix[0])
        centre = jax.nn.initializers.orthogonal(scale)(key, matrix, working).astype(dtype)
        return jnp.zeros(shape, dtype).at[laws.central_taps(shape[:-2])[0]].set(centre)

    def bias(key: Any, shape: Shape, dtype: Any = None) -> Any:
        return (jax.random.normal(key, shape) * math.sqrt(plan.bias_var)).astype(
            dtype or jnp.result_type(float)
        )

    return Initializers(weight, bias)


def torch_initializers(plan: "Plan") -> Initializers:
    """`weight(tensor)` and `bias(tensor)`, which fill it in place from torch's generator and return it."""
    require("torch")
    import torch

    def fill(tensor: Any, generator: Any, draw: Callable[[np.random.Generator], Floats]) -> Any:
        device = "cpu" if generator is None else generator.device
        seed = torch.randint(2**62, (), generator=generator, device=device)
        with torch.no_grad():
            return tensor.copy_(
                torch.from_numpy(np.ascontiguousarray(draw(np.random.default_rng(int(seed)))))
            )

    def weight(
        tensor: Any,
        *,
        groups: int = 1,
        transposed_stride: Any = None,
        delta: bool = True,
        generator: Any = None,
    ) -> Any:
        """Give a transposed convolution's stride, and `delta=False` for one that shrinks its input."""
        delta = checks.flag("delta", delta)
        _check_kernel(shape := tuple(tensor.shape))
        if shape[0] % (groups := checks.count("groups", groups, limit=checks.MAX_WIDTH)):
            raise InputError(
                f"groups={groups} does not divide {shape[0]} channels. Give the layer's own groups."
            )
        spread: Shape = ()
        if transposed_stride is not None:
            if np.size(transposed_stride) not in (1, len(shape) - 2):
                raise InputError(
                    f"transposed_stride does not fit shape {shape}. Give the layer's own stride."
                )
            strides = np.broadcast_to(transposed_stride, len(shape) - 2)
            spread = tuple(
                checks.count("transposed_stride", step, limit=checks.MAX_WIDTH) for step in strides
            )
            shape = (shape[1] * groups, shape[0] // groups, *shape[2:])

        def draw(rng: np.random.Generator) -> Floats:
            kernel = laws.unit_kernel(rng, plan.weights, shape, groups=groups, spread=spread, delta=delta)
            return math.sqrt(plan.weight_var) * (
                laws.swap_within_groups(kernel, groups) if spread else kernel
            )

        return fill(tensor, generator, draw)

    def bias(tensor: Any, *, generator: Any = None) -> Any:
        return fill(tensor, generator, lambda rng: rng.normal(0, math.sqrt(plan.bias_var), tensor.shape))

    return Initializers(weight, bias)
