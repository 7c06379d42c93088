"""Both samplers against NumPy networks at width 6, where any shortcut in the distribution shows."""

import warnings

import numpy as np
import pytest
from sampling_reference import mismatches, reference, statistics

import meanfield as mf

DRAWS = 20_000
DATA = np.random.default_rng(1).normal(size=(4, 7)) * [[0.5], [1], [1], [2]]


def plain(act, weights):
    return mf.mlp(act, depth=3, width=6, weight_var=1.7, bias_var=0.2, weights=weights)


def every_layer(weights, tokens):
    def dense(width, **settings):
        return mf.Dense(weight_var=1.8, bias_var=0.1, width=width, weights=weights, **settings)

    inner = mf.Residual(mf.RMSNorm(eps=0.3), dense(9), scale=-0.7)
    outer = mf.Residual(mf.LayerNorm(), dense(9, fan="avg"), inner, "relu", dense(6), scale=0.8)
    return mf.Network([(outer, mf.Dropout(0.25), mf.LayerNorm(eps=0.1))], width=6, tokens=tokens)


def differences(net, expected, method, **start):
    samples = mf.simulate(net, draws=DRAWS, method=method, **start)
    assert samples.method == method
    return mismatches(statistics({name: getattr(samples, name) for name in expected}), statistics(expected))


@pytest.mark.parametrize(
    ("act", "weights", "method"),
    [
        ("tanh", "gaussian", "weight_free"),
        ("tanh", "gaussian", "weights"),
        ("gelu", "orthogonal", "weight_free"),
    ],
)
def test_plain_stacks(act, weights, method):
    net = plain(act, weights)
    for start in ({"q0": 2.0, "c0": 0.3}, {"q0": 0.5, "c0": -1.0}):
        assert not differences(net, reference(net, draws=DRAWS, **start), method, **start)


def test_the_comparison_tells_the_ensembles_apart():
    orthogonal = reference(plain("tanh", "orthogonal"), draws=DRAWS)
    assert {"q[3]", "c[3]", "grad_gain[0]"} <= set(
        differences(plain("tanh", "gaussian"), orthogonal, "weights")
    )


@pytest.mark.parametrize(
    ("weights", "method", "tokens"),
    [("gaussian", "weight_free", None), ("orthogonal", "weight_free", 2), ("orthogonal", "weights", None)],
)
def test_every_kind_of_layer(weights, method, tokens):
    net, start = every_layer(weights, tokens), {"token_c0": 0.6} if tokens else {}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", mf.LostDrawsWarning)  # dropout takes all six units now and then
        assert not differences(net, reference(net, draws=DRAWS, **start), method, **start)


def test_data_with_more_inputs_than_half_the_units():
    net = plain("tanh", "gaussian")
    start = {"inputs": DATA, "read_in": mf.Dense(weight_var=2, bias_var=0.1, width=6)}
    assert not differences(net, reference(net, draws=DRAWS, **start), "weight_free", **start)


def test_the_other_weight_laws():
    laws = ["uniform", "rademacher", "truncated_normal"]
    net = mf.Network([[mf.Dense(weights=law, bias_var=0.01) for law in laws[1:]]], width=2)
    start = {"inputs": np.eye(2), "read_in": mf.Dense(width=2, weights=laws[0])}
    assert not differences(net, reference(net, draws=DRAWS, **start), "weights", **start)


def test_attention_with_and_without_a_mask():
    first = mf.Residual(mf.LayerNorm(), mf.Attention(2, causal=True, qk_var=4, vo_var=1.5))
    net = mf.Network([(first, mf.Attention(3, qk_var=0.5))], width=6, tokens=3)
    start = {"q0": 3.0, "c0": 0.2, "token_c0": -0.3}
    assert not differences(net, reference(net, draws=DRAWS, **start), "weights", **start)
