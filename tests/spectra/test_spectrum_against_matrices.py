"""`spectrum` against the Jacobians of finite networks."""

import numpy as np
import pytest
from explicit_jacobian import eigenvalues
from matplotlib.figure import Figure
from pytest import approx
from scipy import stats

import meanfield as mf
from meanfield import Dense, Dropout, LayerNorm, Residual

WIDTH, DRAWS = 160, 8
# The 99% bound for independent samples. A matrix's eigenvalues are more rigid than those.
BOUND = 1.63 / np.sqrt(WIDTH * DRAWS)


def network(*blocks):
    return mf.Network(blocks, width=WIDTH)


def uneven(act, weights):
    return network(*[(act, Dense(weight_var=1.5, width=n, weights=weights)) for n in (320, 120, 240)])


def resnet(act, **more):
    return mf.resnet(act, depth=3, width=WIDTH, weight_var=2, bias_var=0.1, **more)


WHOLE_LAWS = {
    "SELU, signs": mf.mlp("selu", depth=3, width=WIDTH, weight_var=1, weights="rademacher"),
    "GELU, orthogonal": mf.mlp("gelu", depth=3, width=WIDTH, weight_var=2, weights="orthogonal"),
    "unequal widths": uneven("tanh", "gaussian"),
    "unequal widths, orthogonal": uneven("relu", "orthogonal"),
    "LayerNorm": network(*[(Dense(weight_var=2), "relu", LayerNorm())] * 3),
    "dropout": network(*[(Dropout(0.3), "tanh", Dense(weights="orthogonal"))] * 3),
    "pre-norm": resnet("relu", scale=0.3),
    "post-norm, large branches": resnet("leaky_relu", scale=-4, norm="rms", norm_position="post"),
    "bottlenecks": network(*[Residual(Dense(width=20), "hard_tanh", Dense(width=WIDTH))] * 3),
    "nested": network(*[Residual(Dense(), Residual(Dense(), "relu", Dense()), Dense())] * 2),
}
MOMENTS_ONLY = {
    "pre-activation": network(*[Residual(LayerNorm(), "relu", Dense())] * 4),
    "post-activation": network(*[(Residual(Dense(), "relu", Dense()), "relu")] * 3),
    "no dense layer in the branch": network(*[(Residual("tanh"), Dense())] * 3),
}


def assert_moments_agree(law, values):
    means = values.mean(axis=1)
    for predicted, found in [(law.mean, means), (law.relative_variance, values.var(axis=1) / means**2)]:
        assert found.mean() == approx(predicted, abs=stats.t.isf(1e-3, DRAWS - 1) * stats.sem(found))


@pytest.mark.parametrize("net", WHOLE_LAWS.values(), ids=WHOLE_LAWS)
def test_the_whole_law(net):
    law, values = mf.spectrum(net), eigenvalues(net, DRAWS)
    assert law.law == "exact"
    assert law.distance(values) < BOUND
    assert_moments_agree(law, values)


@pytest.mark.parametrize("net", MOMENTS_ONLY.values(), ids=MOMENTS_ONLY)
def test_gates_on_the_same_units_give_only_moments_and_say_so(net):
    law = mf.spectrum(net)
    assert law.law == "moments only"
    assert 0 < law.sampling_error < 0.01
    assert_moments_agree(law, eigenvalues(net, DRAWS))
    with pytest.raises(mf.NoAnswerError, match="mean and variance"):
        law.density(1)


def test_the_sampling_error_covers_the_error_of_a_one_dimensional_integral():
    """One block's J is diagonal, with entries 1 + tanh′(h)."""
    law = mf.spectrum(network(Residual("tanh")), q0=1)
    exact = stats.norm.expect(lambda h: (2 - np.tanh(h) ** 2) ** 2, epsabs=1e-12, epsrel=1e-12)
    assert 1e-12 < law.sampling_error < 1e-3
    assert law.mean == approx(exact, rel=stats.t.isf(1e-3, 3) * law.sampling_error)  # it takes four runs


def test_branches_that_end_in_a_gate_give_an_approximate_shape_and_say_so():
    net = resnet("relu", out_weight_var=None)
    law, values = mf.spectrum(net), eigenvalues(net, DRAWS)
    assert_moments_agree(law, values)
    with pytest.warns(mf.AccuracyWarning, match="approximate"):
        assert law.distance(values) < BOUND


def test_the_distance_is_kolmogorov_s_and_tells_laws_apart():
    net = network(Dense())
    law, values = mf.spectrum(net), eigenvalues(net, DRAWS)
    for samples in (values, 1.5 * values):
        assert law.distance(samples) == approx(stats.kstest(samples.ravel(), law.cdf).statistic, abs=1e-5)
    assert law.distance(1.5 * values) > 2 * BOUND
    with pytest.raises(mf.InputError, match="not their logs"):
        law.distance(np.log(values))


def test_the_plot_lays_the_density_over_the_histogram_and_marks_atoms():
    net = mf.mlp("hard_tanh", depth=2, width=WIDTH, weight_var=1, weights="orthogonal")
    law, ax = mf.spectrum(net), Figure().subplots()
    assert law.plot(ax, samples=eigenvalues(net, DRAWS)) is ax
    x, per_decade = ax.lines[0].get_data()
    np.testing.assert_allclose(
        per_decade[5:-5], (law.density(x) * x * np.log(10))[5:-5], rtol=1e-6, atol=1e-9
    )
    heights, edges, _ = ax.patches[0].get_data()
    assert heights @ np.diff(np.log10(edges)) == approx(1 - law.atoms[:, 1].sum(), abs=BOUND)
    labels = [text.get_text() for text in ax.get_legend().get_texts()]
    assert [label.split(":")[0] for label in labels[2:]] == ["exactly 1", "exactly 0"]
    assert ax.get_xscale() == "log"
