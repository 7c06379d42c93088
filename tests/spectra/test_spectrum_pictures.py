"""The scripts that draw the manual's pictures, and the numbers that it quotes from them."""

import runpy
from pathlib import Path

import pytest
from matplotlib import pyplot
from matplotlib.figure import Figure
from pytest import approx


@pytest.fixture
def run(monkeypatch):
    monkeypatch.setattr(Figure, "savefig", lambda *_: None)  # rendering would be most of the cost
    yield lambda name: runpy.run_path(str(Path(__file__).parents[2] / "examples" / f"{name}.py"))
    pyplot.close("all")


def test_spectra_side_by_side(run):
    laws = run("spectra_side_by_side")["laws"]
    residual = 32 * (2 * 32 + 3) / 33**2
    assert [law.relative_variance for law in laws.values()] == approx([32.5, 0.5, 32, 64, residual])
    assert laws["ReLU, Gaussian, residual"].mean == approx((1 + 1 / 32) ** 32)


def test_depth_against_width(run):
    found = run("depth_against_width")
    depths, widths = found["depths"], found["widths"]
    assert found["variances"]["ReLU, Gaussian"] == approx(2 * depths)
    assert found["spreads"]["ReLU, Gaussian"] == approx(5 * depths / widths, rel=6 / widths.min())
