"""torch callables as activations, and activations on tensors."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

import meanfield as mf
from meanfield.activations.catalogue import CATALOGUE

X = np.array([-25.0, -3.1, -0.7, -0.01, 0.02, 0.4, 1.3, 7.0, 30.0])
FORMULAS = [
    "x / (1 + abs(x))",
    "where(x > 0, sqrt(x + 1) - 1, x / 2)",
    "max(x, 0)^2 + min(x, 1)",
    "sin(x) / x",
    "log(cosh(x)) + x - tanh(x)",
    "log(1 + exp(x)) - log(2)",
    "atan(x) * erf(x) + asinh(x) + sech(x)",
    "(x < 0) * exp(x) + (x == 2) + 2 * x",
    "sign(x)",
    "x",
]


@pytest.mark.parametrize("source", [*CATALOGUE, *FORMULAS])
def test_a_tensor_gets_the_numpy_values_and_their_differences_as_slopes(source):
    act, x = mf.activation(source), torch.tensor(X, requires_grad=True)
    y = act(x)
    y.sum().backward()
    np.testing.assert_allclose(y.detach(), act(X), rtol=1e-12, atol=1e-300)
    np.testing.assert_allclose(x.grad, (act(X + 1e-6) - act(X - 1e-6)) / 2e-6, rtol=1e-6, atol=1e-8)
    for dtype in (torch.float32, torch.bfloat16):
        assert act(x.to(dtype)).dtype == dtype
    assert act(torch.tensor(2)).item() == pytest.approx(act(2.0), rel=1e-6)


def test_a_formula_has_second_derivatives_and_works_under_torch_func():
    act, x = mf.activation("x * tanh(x)"), torch.tensor(X[1:-1], requires_grad=True)
    assert torch.autograd.gradgradcheck(act, x)
    slopes = torch.func.vmap(torch.func.grad(act))(x.detach())
    torch.testing.assert_close(slopes, (x.tanh() + x / x.cosh() ** 2).detach())


@pytest.mark.parametrize(
    ("function", "name", "parameters"),
    [
        (torch.tanh, "tanh", {}),
        (torch.relu_, "relu", {}),
        (functional.gelu, "gelu", {}),
        (lambda x: x * x.sigmoid(), "silu", {}),
        (nn.ReLU(inplace=True), "relu", {}),
        (nn.GELU("tanh"), "gelu_tanh", {}),
        (nn.ELU(0.5, inplace=True), "elu", {"alpha": 0.5}),
        (nn.PReLU(), "leaky_relu", {"slope": 0.25}),
        (nn.Hardtanh(), "hard_tanh", {}),
        (nn.Softplus(), "softplus", {}),
        (nn.Mish(), "mish", {}),
        (nn.SELU(), "selu", {}),
    ],
)
def test_torch_callables_have_the_catalogues_moments(function, name, parameters):
    with torch.inference_mode():
        act = mf.activation(function)
    known, q = mf.activation(name, **parameters), np.array([1e-4, 1, 30])
    np.testing.assert_allclose(act.second_moment(q), known.second_moment(q), rtol=1e-10)
    np.testing.assert_allclose(act.slope_moment(q), known.slope_moment(q), rtol=1e-10)
    x = torch.tensor(X, dtype=torch.float32, requires_grad=True)
    torch.testing.assert_close(act(x), known(x))
    np.testing.assert_array_equal(x.detach(), X.astype(np.float32))


def test_a_module_is_left_as_it_was_and_read_again_when_it_changes():
    module = nn.PReLU(init=0.5)
    before = mf.activation(module)
    assert module.weight.dtype == torch.float32
    assert module.weight.requires_grad
    nn.init.zeros_(module.weight)
    assert mf.activation(module).second_moment(1) == pytest.approx(0.5)
    assert before.second_moment(1) == pytest.approx(0.625)


def test_a_torch_step_has_an_infinite_slope_moment():
    assert mf.activation(torch.sign).slope_moment(1) == np.inf


@pytest.mark.parametrize(
    "function", [nn.Softmax(0), nn.Dropout(), nn.RReLU(), nn.Linear(3, 3), lambda x: x.float().tanh()]
)
def test_what_is_not_an_activation_is_refused_without_using_the_global_generator(function):
    state = torch.get_rng_state()
    with pytest.raises(mf.InputError, match="The activation"):
        mf.activation(function)
    assert torch.equal(state, torch.get_rng_state())


def test_plain_arithmetic_acts_on_tensors_and_numpy_code_says_it_cannot():
    assert mf.activation(lambda x: x / (1 + abs(x)))(torch.ones(1)).item() == 0.5
    with pytest.raises(mf.InputError, match="no torch form"):
        mf.activation(np.tanh)(torch.ones(1))


def test_torch_is_not_imported_for_others():
    code = "import sys, numpy, meanfield as mf; mf.activation(numpy.tanh)(1); print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"
