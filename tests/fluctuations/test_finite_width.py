"""`finite_width` and `required_width`, against closed forms and sampled networks."""

import numpy as np
import pytest
from matplotlib.figure import Figure
from scipy import special, stats

import meanfield as mf
from meanfield import Dense

PROMISED = 0.1

FUNCTIONS = {
    "relu": lambda h: (np.maximum(h, 0), 1.0 * (h > 0)),
    "tanh": lambda h: (np.tanh(h), np.cosh(h) ** -2),
    "gelu": lambda h: (h * special.ndtr(h), special.ndtr(h) + h * np.exp(-h * h / 2) / np.sqrt(2 * np.pi)),
    "hard_tanh": lambda h: (h.clip(-1, 1), 1.0 * (abs(h) < 1)),
}


def explicit_logs(net, draws):
    """log q and the log gain, [draws, depth + 1], from whole Gaussian matrices in NumPy."""
    random = np.random.default_rng(0)
    x = random.normal(size=(draws, 1, net.width))
    squares, tape = [(x**2).mean((1, 2))], []
    for block in net.blocks:
        tape.append([])
        for layer in block:
            if isinstance(layer, Dense):
                matrix = random.standard_normal((draws, x.shape[2], layer.width), np.float32)
                matrix *= np.sqrt(layer.weight_var / x.shape[2])
                x = x @ matrix + np.sqrt(layer.bias_var) * random.normal(size=(draws, 1, layer.width))
                tape[-1].append(lambda d, matrix=matrix: d @ matrix.mT)
            else:
                x, slope = FUNCTIONS[layer.name](x)
                tape[-1].append(slope.__mul__)
        squares.append((x**2).mean((1, 2)))
    d = random.normal(size=x.shape)
    norms = [(d**2).sum((1, 2))]
    for pullbacks in reversed(tape):
        for pullback in reversed(pullbacks):
            d = pullback(d)
        norms.append((d**2).sum((1, 2)))
    with np.errstate(divide="ignore"):
        return np.log(squares).T, np.log(np.array(norms[::-1]) / norms[0]).T


def simulated_logs(net, draws):
    samples = mf.simulate(net, inputs=[[1, 1]], draws=draws)
    return samples.log_q, samples.log_grad_gain


def assert_agrees(net, log_q, log_gain):
    theory, root = mf.finite_width(net), np.sqrt(len(log_q))
    assert theory.is_validated
    for logs, mean, var in [
        (log_q, theory.log_q_mean, theory.log_q_var),
        (log_gain[:, :-1], theory.log_grad_mean[:-1], theory.log_grad_var[:-1]),
    ]:
        squares = (logs - logs.mean(0)) ** 2
        # Half of the promise, since the other half is this test's own sampling error.
        assert (abs(var - squares.mean(0)) < PROMISED / 2 * var + 3 * squares.std(0) / root).all()
        assert (abs(mean - logs.mean(0)) < PROMISED * var / 2 + 4 * logs.std(0) / root).all()
    q = np.exp(log_q)
    assert (abs(theory.q_mean - q.mean(0)) < 4 * q.std(0) / root).all()


@pytest.mark.parametrize(
    ("act", "weights", "variances"),
    [
        ("tanh", "orthogonal", [(1, 0), (1.76, 0.05), (4, 0.05)]),
        ("gelu", "gaussian", [(2, 0), (2.3, 0.05), (1.98, 0.17)]),
    ],
)
def test_the_spread_matches_simulation_at_depth_over_width_of_a_fifth(act, weights, variances):
    for weight_var, bias_var in variances:
        net = mf.mlp(act, depth=10, width=50, weight_var=weight_var, bias_var=bias_var, weights=weights)
        assert_agrees(net, *simulated_logs(net, 12_000))


def test_unequal_widths_in_any_order_match_explicit_weights():
    blocks = [
        (Dense(weight_var=2, width=32), "gelu"),
        Dense(width=40),
        (Dense(bias_var=0.2, width=36), "tanh"),
    ]
    net = mf.Network(blocks, width=32)
    assert_agrees(net, *explicit_logs(net, 8000))


def test_rectangular_orthogonal_layers_match_simulation():
    narrow, wide = (Dense(weight_var=2, bias_var=0.1, width=n, weights="orthogonal") for n in (32, 90))
    net = mf.Network([(narrow, "gelu", wide, "tanh")] * 3, width=90)
    assert_agrees(net, *simulated_logs(net, 12_000))


def test_a_linear_gaussian_stack_is_a_product_of_chi_squares():
    theory = mf.finite_width(mf.mlp("linear", depth=10, width=32, weight_var=3), q0=2)
    layers, mean, var = np.arange(11), special.digamma(16) - np.log(16), special.polygamma(1, 16)
    np.testing.assert_allclose(theory.q_mean, 2 * 3.0**layers, rtol=1e-12)
    np.testing.assert_allclose(theory.log_q_mean, np.log(2 * 3.0**layers) + (layers + 1) * mean, rtol=1e-6)
    np.testing.assert_allclose(theory.log_q_var, (layers + 1) * var, rtol=1e-6)
    np.testing.assert_allclose(theory.log_grad_mean, layers[::-1] * (np.log(3) + mean), rtol=1e-6)
    np.testing.assert_allclose(theory.log_grad_var, layers[::-1] * var, rtol=1e-6)


@pytest.mark.parametrize(("weights", "less"), [("gaussian", 1), ("orthogonal", 3)])
@pytest.mark.parametrize("slope", [0, 0.5, 1])
def test_wide_rectifiers_follow_the_log_normal_law(slope, weights, less):
    act, weight_var = mf.activation("leaky_relu", slope=slope), 2 / (1 + slope**2)
    theory = mf.finite_width(mf.mlp(act, depth=50, width=10**5, weight_var=weight_var, weights=weights))
    beta = (6 * (1 + slope**4) / (1 + slope**2) ** 2 - less) * 50 / 10**5
    assert theory.log_grad_var[0] == pytest.approx(beta, rel=1e-3, abs=1e-12)
    assert theory.log_grad_mean[0] == pytest.approx(-beta / 2, rel=1e-3, abs=1e-12)
    assert theory.log_q_var[-1] == pytest.approx(beta + 2 / 10**5, rel=1e-3)


@pytest.mark.parametrize("width", [32, 50])
def test_one_relu_layer_matches_its_exact_mixture_of_betas(width):
    open_gates = np.arange(1, width + 1)
    chances = stats.binom.pmf(open_gates, width, 0.5)
    means = special.digamma(open_gates / 2) - special.digamma(width / 2)
    variances = special.polygamma(1, open_gates / 2) - special.polygamma(1, width / 2)
    exact = chances @ (variances + (means - chances @ means) ** 2)
    assert mf.finite_width(mf.Network(["relu"], width=width)).log_grad_var[0] == pytest.approx(
        exact, rel=PROMISED
    )


def test_the_shift_of_q_follows_the_first_order_recursion():
    width, q, shift, var = 10**5, 1.0, 0.0, 0.0
    z, weights = special.roots_hermitenorm(300)
    weights = weights / weights.sum()
    for _ in range(8):
        square = 1.5 * np.tanh(np.sqrt(q) * z) ** 2
        slope = weights @ (square * (z**2 - 1)) / (2 * q)
        bend = weights @ (square * (z**4 - 6 * z**2 + 3)) / (4 * q**2)
        shift = slope * shift + bend * var / 2
        var = slope**2 * var + (weights @ square**2 - (weights @ square) ** 2) / width
        q = weights @ square + 0.05
    theory = mf.finite_width(mf.mlp("tanh", depth=8, width=width, weight_var=1.5, bias_var=0.05))
    assert theory.q_mean[-1] - q == pytest.approx(shift, rel=0.01)
    assert theory.log_q_var[-1] == pytest.approx(var / q**2 + 2 / width, rel=1e-3)


def test_a_relu_stack_dies_when_one_layer_closes_every_gate():
    with pytest.warns(mf.AccuracyWarning, match="4 units"):
        theory = mf.finite_width(mf.mlp("relu", depth=10, width=4, weight_var=2))
    np.testing.assert_allclose(theory.death_probability, 1 - (15 / 16) ** np.arange(11), rtol=1e-9)
    assert not theory.is_validated


@pytest.mark.parametrize(("act", "bias_var"), [("relu", 0.3), ("hard_tanh", 0), ("gelu", 0)])
def test_the_chance_of_death_matches_explicit_weights(act, bias_var):
    net, draws = mf.mlp(act, depth=5, width=5, weight_var=3, bias_var=bias_var), 20_000
    with pytest.warns(mf.AccuracyWarning):
        chance = mf.finite_width(net).death_probability[-1]
    dead = np.isneginf(explicit_logs(net, draws)[1][:, 0]).mean()
    assert abs(dead - chance) <= 4 * np.sqrt(chance * (1 - chance) / draws)


def test_logs_stay_right_where_q_overflows():
    theory = mf.finite_width(mf.mlp("gelu", depth=200, width=10**4, weight_var=400))
    assert theory.q_mean[-1] == np.inf
    assert theory.log_q_mean[-1] - theory.log_q_mean[100] == pytest.approx(
        100 * (np.log(200) - 2.5e-4), abs=1e-3
    )


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        ({"depth": 60}, "depth/width is 1.2"),
        ({"weights": "rademacher"}, "fewer than 128"),
        ({"weight_var": 400}, "a few units"),
        ({"act": "x**2", "weight_var": 0.1, "bias_var": 0.5}, "rare seeds"),
        ({"act": "hard_tanh", "weight_var": 0.5, "weights": "orthogonal"}, "slopes that few units have"),
        ({"act": "gelu", "depth": 25, "width": 125, "weight_var": 2, "weights": "orthogonal"}, "a few seeds"),
    ],
)
def test_it_warns_outside_the_validated_range(arguments, reason):
    net = mf.mlp(**({"act": "tanh", "depth": 5, "width": 50, "weight_var": 1} | arguments))
    with pytest.warns(mf.AccuracyWarning, match=reason):
        assert not mf.finite_width(net).is_validated


@pytest.mark.parametrize(
    "net",
    [
        mf.resnet("relu", depth=2, width=64, weight_var=2),
        mf.Network([("relu", mf.Dropout(0.1), Dense())], width=64),
        mf.Network([(Dense(), "relu"), "tanh"], width=64),
        mf.Network([Dense()], width=64, tokens=4),
        mf.mlp("sign(x)", depth=2, width=64, weight_var=1),
        mf.mlp("tanh", depth=2, width=64, weight_var=0),
        mf.mlp("exp(x)", depth=5, width=64, weight_var=2),
    ],
)
def test_other_networks_are_sent_to_simulate(net):
    with pytest.raises(mf.NoAnswerError, match="simulate"):
        mf.finite_width(net)


@pytest.mark.parametrize("weight_var", [2, 1e10])
def test_the_plot_draws_the_geometric_means(weight_var):
    theory = mf.finite_width(mf.mlp("relu", depth=30, width=200, weight_var=weight_var))
    ax = Figure().subplots()
    assert theory.plot(ax) is ax
    heights = ax.lines[1].get_ydata()
    logs = np.log(heights) if ax.get_yscale() == "log" else heights * np.log(10)
    np.testing.assert_allclose(logs, theory.log_grad_mean, atol=1e-9)


def test_the_required_width_keeps_nine_seeds_in_ten_within_the_factor():
    act, factor, draws = "gelu", 2, 4000
    settings = {"depth": 10, "weight_var": 2, "bias_var": 0.1}
    width = mf.required_width(act, factor=factor, **settings)
    narrower, enough = (mf.mlp(act, width=n, **settings) for n in (width - 1, width))
    factors = [
        np.exp(1.644854 * np.sqrt(mf.finite_width(net).log_grad_var[0]) / 2) for net in (narrower, enough)
    ]
    assert factors[0] > factor >= factors[1]
    log_norms = simulated_logs(enough, draws)[1][:, 0] / 2
    within = np.mean(abs(log_norms - log_norms.mean()) <= np.log(factor))
    assert within == pytest.approx(0.9, abs=4 * np.sqrt(0.9 * 0.1 / draws))


def test_required_width_refuses_what_cannot_be_had():
    with pytest.raises(mf.InputError, match="factor"):
        mf.required_width("relu", depth=10, factor=1, weight_var=2)
    with pytest.raises(mf.NoAnswerError, match="No width"):
        mf.required_width("relu", depth=10, factor=1.0001, weight_var=2)
    with pytest.warns(mf.AccuracyWarning, match="validated"):
        mf.required_width("relu", depth=10, factor=1000, weight_var=2)
