"""The theory against sampled networks, which share no code with it."""

import dataclasses

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from matplotlib.figure import Figure
from pytest import approx

import meanfield as mf
from meanfield import Attention, Dense, Dropout, LayerNorm, Network, Residual, RMSNorm


def plain(act="tanh", weight_var=2.0, bias_var=0.05, width=512, depth=12, **settings):
    return mf.mlp(act, depth=depth, width=width, weight_var=weight_var, bias_var=bias_var, **settings)


@pytest.fixture(scope="module")
def tanh():
    return mf.compare(plain(), draws=1000)


def test_agreement_and_its_summaries(tanh):
    assert tanh.agrees
    match, q = tanh.matches["q"], tanh.samples.q
    assert match.mean == approx(q.mean(axis=0))
    assert match.stderr == approx(q.std(axis=0, ddof=1) / np.sqrt(1000))
    assert ((q < match.median).mean(axis=0), (q < match.high).mean(axis=0)) == (
        approx(0.5, abs=0.002),
        approx(0.95, abs=0.002),
    )
    assert "agree" in repr(tanh)


@pytest.mark.parametrize("wrong", [plain(weight_var=2.06), plain(bias_var=0.08), plain("erf", 2 * np.pi / 4)])
def test_the_wrong_theory_does_not_agree(tanh, wrong):
    mixed = dataclasses.replace(tanh, theory=mf.propagate(wrong))
    assert not mixed.agrees
    assert "differs" in repr(mixed)


def test_a_wandering_q_is_allowed_for_in_the_gradient():
    assert mf.compare(plain("gelu", 2.2, 0, width=400, depth=20), draws=2048).agrees


def test_the_predicted_band_holds_nine_networks_in_ten(tanh):
    for name in ("q", "grad_gain"):
        band, values = tanh.matches[name].band, np.exp(tanh.samples._one_input[name])[:, 1:-1]
        inside = ((band.predicted_low[1:-1] < values) & (values < band.predicted_high[1:-1])).mean(axis=0)
        assert inside == approx(0.9, abs=4 * np.sqrt(0.09 / 1000))
    assert tanh.matches["one_minus_c"].band is None
    lines = tanh.plot(Figure().subplots(), quantity="grad_gain").lines
    assert [line.get_ydata() for line in lines if line.get_linestyle() == "--"] == [
        approx(band.predicted_high),
        approx(band.predicted_low),
    ]


@pytest.mark.parametrize("wrong", [plain(width=256), plain(width=1024), plain(weights="orthogonal")])
def test_the_right_mean_with_the_wrong_spread_does_not_agree(tanh, wrong):
    mixed = dataclasses.replace(tanh, network=wrong)
    assert not mixed.agrees
    assert "spread differs" in repr(mixed)


@pytest.mark.filterwarnings("ignore::meanfield.LostDrawsWarning")
def test_autodiff_s_zero_gradient_for_a_jump_does_not_agree():
    assert not mf.compare(plain("sign", depth=2), draws=50).agrees


def test_the_mismatch_falls_as_one_over_width():
    widths, shifts, errors = np.array([8, 16, 32, 64]), [], []
    for width in widths:
        match = mf.compare(
            plain(weight_var=1.5, width=width, depth=4), draws=160_000, gradients=False
        ).matches["q"]
        shifts.append(match.theory[-1] - match.mean[-1])
        errors.append(match.stderr[-1] / shifts[-1])
    (power, _), covariance = np.polyfit(
        np.log(widths), np.log(shifts), 1, w=1 / np.array(errors), cov="unscaled"
    )
    assert covariance[0, 0] ** 0.5 < 0.05
    # The next order in 1/width can bend the line by about 1/8.
    assert power == approx(-1, abs=4 * covariance[0, 0] ** 0.5 + 1 / 8)


def test_the_typical_relu_network_is_far_below_the_mean():
    result = mf.compare(
        plain("relu", 2, 0, width=100, depth=100), inputs=[[1.0]], draws=4000, gradients=False
    )
    spread = result.samples.log_q[:, -1].std()
    assert np.log(result.matches["q"].median[-1]) == approx(
        np.log(0.08), abs=0.06 + 4 * 1.25 * spread / np.sqrt(4000)
    )
    assert result.agrees


def test_dead_draws_are_counted_and_left_out():
    with pytest.warns(mf.LostDrawsWarning):
        result = mf.compare(plain("relu", 2, 0, width=4, depth=20), draws=400)
    assert result.dead > 200
    assert f"{result.dead} dead" in repr(result)
    assert (result.matches["q"].low > 0).all()
    assert not result.agrees


def test_a_distance_below_the_rounding_floor_is_unresolved():
    result = mf.compare(plain(weight_var=0.5, depth=60), draws=200)
    assert result.unresolved.tolist() == sorted(result.unresolved)
    assert result.unresolved[[5, -1]].tolist() == [False, True]
    assert result.agrees


@pytest.mark.parametrize("weights", ["orthogonal", "uniform", "truncated_normal", "rademacher"])
def test_every_law_on_data(weights):
    data = np.random.default_rng(1).normal(size=(4, 10)) * np.array([[0.3], [1], [2], [0]])
    assert mf.compare(plain("elu", 1.5, width=128, depth=4, weights=weights), inputs=data, draws=200).agrees


@pytest.mark.parametrize(("causal", "qk_var"), [(False, 4), (True, 6)])
def test_the_rule_for_attention_s_gradient(causal, qk_var):
    def stack(qk_var):
        return Network([(Attention(1, causal=causal, qk_var=qk_var), "tanh")] * 2, width=128, tokens=6)

    result = mf.compare(stack(qk_var), token_c0=0.2, draws=600)
    gain = result.matches["grad_gain"]
    allowed = 4 * np.hypot(gain.stderr, result.theory.sampling_error * gain.theory) + 8 / 128 * gain.theory
    assert (abs(gain.mean - gain.theory) <= allowed).all()
    assert result.agrees
    # Without the query and key paths the gradient would be far off.
    assert abs(gain.mean - mf.propagate(stack(0), token_c0=0.2).grad_gain)[0] > 2 * allowed[0]


def test_a_transformer():
    shape = {"depth": 3, "width": 96, "heads": 2, "tokens": 8, "mlp_ratio": 1}
    net = mf.transformer("gelu", **shape, causal=True, norm_position="post")
    assert mf.compare(net, token_c0=0.1, draws=128).agrees


def test_attention_on_data():
    data = np.random.default_rng(2).normal(size=(3, 4, 6)) * np.array([[0.5], [1], [1], [1.5]])
    net = Network(
        [(Residual(RMSNorm(), Attention(2), Dropout(0.1)), Residual(Dense(), "relu"))] * 2,
        width=128,
        tokens=4,
    )
    assert mf.compare(net, inputs=data, draws=100).agrees


dense = st.builds(
    Dense,
    weight_var=st.floats(0.5, 3),
    bias_var=st.sampled_from([0, 0.2]),
    weights=st.sampled_from(["gaussian", "orthogonal"]),
)
activations = st.sampled_from(["relu", "tanh", "gelu", "sigmoid", "elu", "hard_tanh"])
others = st.sampled_from([LayerNorm(), RMSNorm(eps=0.1), Dropout(0.2)])
layers = st.recursive(
    dense | activations | others | st.tuples(dense, activations),
    lambda inner: st.builds(
        lambda branch, scale: Residual(*branch, scale=scale),
        st.lists(inner, min_size=1, max_size=3),
        st.sampled_from([-0.5, 0.6, 1]),
    ),
    max_leaves=4,
)


@settings(max_examples=10)
@given(st.lists(layers, min_size=2, max_size=4), st.floats(0.3, 3), st.floats(-0.5, 0.9))
def test_random_stacks(block, q0, c0):
    result = mf.compare(Network([tuple(block)] * 3, width=1024), q0=q0, c0=c0, draws=128)
    assert result.agrees, result


def test_plots_return_their_axes(tanh):
    ax = Figure().subplots()
    assert tanh.plot(ax, quantity="Q") is ax
    assert ax.lines[0].get_ydata() == approx(tanh.theory.q)
    assert len(tanh.samples.plot(Figure().subplots()).collections) >= 3
    extreme = mf.propagate(plain("relu", 200, 0, depth=200)).plot(Figure().subplots())
    assert extreme.lines[0].get_ydata()[-1] == approx(400)
    measured = mf.simulate_phase_diagram(
        "tanh", weight_var=[1, 3], bias_var=[0.05], width=512, depth=12, draws=8
    )
    assert measured.plot(Figure().subplots()).lines[0].get_xdata() == approx(measured.boundary)
