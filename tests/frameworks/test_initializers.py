"""A plan's initialiser functions, judged by the mean square that a layer then puts out."""

import dataclasses
import math
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from torch import nn
from torch_models import mean_square, noise

import meanfield as mf

LAWS = ["orthogonal", "gaussian", "uniform", "truncated_normal", "rademacher"]
KEY = jax.random.key(0)


@pytest.fixture(scope="module")
def planned():
    plan = mf.recommend("relu", depth=4, width=64)
    return lambda law: dataclasses.replace(plan, weights=law, weight_var=2.0, bias_var=0.25)


def within_error(variance, entries):
    """Four standard errors of a Gaussian's mean square. The other laws vary less."""
    return pytest.approx(variance, rel=4 * math.sqrt(2 / entries))


def response(layer, *size):
    """The mean square output for unit white noise, exactly: the sum over a basis, per output."""
    basis = torch.eye(math.prod(size)).reshape(-1, *size)
    return layer(basis).detach().square().sum(0)


@pytest.mark.parametrize("law", LAWS)
@pytest.mark.parametrize(("inputs", "outputs"), [(256, 1024), (1024, 256)])
def test_every_law_gives_a_rectangular_layer_the_planned_variance(planned, law, inputs, outputs):
    layer, x = nn.Linear(inputs, outputs, bias=False), noise(256, inputs)
    planned(law).torch_initializers().weight(layer.weight, generator=torch.Generator().manual_seed(0))
    assert mean_square(layer(x)) / mean_square(x) == within_error(2, 256 * 256 / 2)


@pytest.mark.parametrize("law", LAWS)
def test_every_law_in_jax(planned, law):
    kernel, x = planned(law).jax_initializers().weight(KEY, (256, 1024)), noise(256, 256).numpy()
    assert np.mean((x @ np.asarray(kernel)) ** 2) / np.mean(x**2) == within_error(2, 256 * 256 / 2)


def test_orthogonal_in_half_precision(planned):
    plan = planned("orthogonal")
    for name in ("bfloat16", "float16"):
        in_torch = plan.torch_initializers().weight(torch.empty(32, 32, dtype=getattr(torch, name)))
        in_jax = plan.jax_initializers().weight(KEY, (32, 32), getattr(jnp, name))
        assert in_jax.dtype == name
        for weight in (in_torch.float().numpy(), np.asarray(in_jax, float)):
            np.testing.assert_allclose(
                weight @ weight.T, 2 * np.eye(32), atol=2 * torch.finfo(in_torch.dtype).eps
            )


@pytest.mark.parametrize("law", ["orthogonal", "gaussian"])
def test_a_depthwise_convolution(planned, law):
    layer = nn.Conv2d(128, 128, 3, groups=128, bias=False)
    planned(law).torch_initializers().weight(
        layer.weight, groups=128, generator=torch.Generator().manual_seed(0)
    )
    assert response(layer, 128, 3, 3).mean().item() == within_error(2, 128 * 9)


@pytest.mark.parametrize("law", ["orthogonal", "gaussian"])
@pytest.mark.parametrize("stride", [1, 2])
def test_a_transposed_convolution(planned, law, stride):
    layer, generator = nn.ConvTranspose2d(64, 16, 3, stride, bias=False), torch.Generator().manual_seed(0)
    planned(law).torch_initializers().weight(layer.weight, transposed_stride=stride, generator=generator)
    interior = response(layer, 64, 4, 4)[:, 2:4, 2:4]
    assert interior.mean().item() == within_error(2, layer.weight.numel())


def test_a_jax_convolution_is_delta_orthogonal(planned):
    kernel = np.array(planned("orthogonal").jax_initializers().weight(KEY, (3, 3, 32, 32)))
    np.testing.assert_allclose(kernel[1, 1] @ kernel[1, 1].T, 2 * np.eye(32), atol=1e-5)
    assert np.count_nonzero(kernel) == 32 * 32


def test_biases_are_drawn(planned):
    plan = planned("orthogonal")
    in_torch = plan.torch_initializers().bias(torch.empty(4096), generator=torch.Generator().manual_seed(0))
    assert mean_square(in_torch) == within_error(0.25, 4096)
    assert np.mean(np.square(np.asarray(plan.jax_initializers().bias(KEY, (4096,))))) == within_error(
        0.25, 4096
    )


def test_torchs_seed_fixes_the_draws_and_each_call_differs(planned):
    fill, draws = planned("orthogonal").torch_initializers().weight, []
    for _ in range(2):
        torch.manual_seed(0)
        draws.append([fill(torch.empty(4, 4)).tolist() for _ in range(2)])
    assert draws[0] == draws[1]
    assert draws[0][0] != draws[0][1]


@pytest.mark.parametrize(
    ("shape", "options", "message"),
    [
        ((4,), {}, "use `bias`"),
        ((4, 4, 3), {"groups": 3}, "does not divide"),
        ((4, 4, 3), {"transposed_stride": 0}, "transposed_stride"),
        ((4, 4, 3), {"transposed_stride": (2, 2)}, "transposed_stride"),
    ],
)
def test_bad_arguments(planned, shape, options, message):
    with pytest.raises(mf.InputError, match=message):
        planned("orthogonal").torch_initializers().weight(torch.empty(shape), **options)


def test_a_missing_framework_gives_the_install_line(planned, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(ImportError, match="pip install torch"):
        planned("orthogonal").torch_initializers()


def test_without_delta_a_kernel_is_orthogonal_over_its_whole_window(planned):
    plan = planned("orthogonal")
    in_torch = plan.torch_initializers().weight(torch.empty(8, 4, 3, 3), delta=False).numpy()
    in_jax = np.moveaxis(plan.jax_initializers().weight(KEY, (3, 3, 4, 8), delta=False), -1, 0)
    for rows in (in_torch.reshape(8, -1), in_jax.reshape(8, -1)):
        assert rows.all()
        np.testing.assert_allclose(rows @ rows.T, 2 * np.eye(8), atol=1e-5)


def test_a_shaped_module_without_torch_gives_the_install_line(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(ImportError, match="pip install torch"):
        mf.shape_activation("relu", depth=20).torch_module()
