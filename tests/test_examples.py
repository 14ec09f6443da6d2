import runpy
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pytest

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Runs an example's main in an empty directory, and checks what it leaves there."""
    monkeypatch.chdir(tmp_path)
    plt.switch_backend("agg")

    def run_example(name, draws=True, others=(), **sizes):
        result = runpy.run_path(str(EXAMPLES / f"{name}.py"))["main"](**sizes)
        assert {file.stem for file in tmp_path.iterdir()} == {*[name] * draws, *others}
        return result

    yield run_example
    plt.close("all")


def test_quickstart(run):
    direct, descent, smooth = run("quickstart", points=4000)
    np.testing.assert_allclose(descent.theta, direct.theta, rtol=1e-8)
    assert direct.coef[0] == pytest.approx(0.14, abs=0.015)
    assert smooth.predict(5) == pytest.approx(np.sin(5) + 1.25, abs=0.2)


@pytest.mark.slow
def test_polynomial_degree(run):
    misses, training, selection = run("polynomial_degree", highest_degree=5)
    np.testing.assert_allclose(misses, 0, atol=1e-9)
    assert np.all(np.diff(training) < 0)
    assert np.all(selection.scores > training)
    assert selection.best >= 3


@pytest.mark.slow
def test_climate_cube(run):
    filled, error = run("climate_cube", latitudes=3, longitudes=4)
    assert filled.shape[1:] == (3, 4)
    assert np.isfinite(filled).all()
    assert error < 1


@pytest.mark.slow
def test_single_cell(run):
    assert run("single_cell", genes=4000) > 0.8


@pytest.mark.slow
def test_terrain(run):
    assert run("terrain", readings=1000, resolution=16) < 15


@pytest.mark.slow
def test_learn_bandwidth(run):
    bandwidth, errors = run("learn_bandwidth", draws=False, rows=200, steps=20)
    assert bandwidth[1] > 2 * bandwidth[0]
    assert errors[-1] < errors[0] / 2


def test_bootstrap(run):
    stderr = run("bootstrap", draws=False, replicates=300)
    assert stderr["bootstrap"] == pytest.approx(stderr["HC3"], rel=0.2)
    assert stderr["bootstrap"] > 1.5 * stderr["classic"]


@pytest.mark.slow
def test_calibration(run):
    assert run("calibration") < 0.02


@pytest.mark.slow
def test_growth_chart(run):
    shares = run("growth_chart", children=2000)
    np.testing.assert_allclose(shares, [0.03, 0.25, 0.5, 0.75, 0.97], atol=0.015)


@pytest.mark.slow
def test_own_loss(run):
    own, poisson = run("own_loss", draws=False)
    assert own.theta[1] == pytest.approx(1, abs=3 * own.stderr[1])
    assert own.stderr[1] > 1.5 * poisson.stderr[1]


@pytest.mark.slow
def test_local_slope(run):
    assert run("local_slope", resolution=10) < 0.5


@pytest.mark.slow
def test_cube_trend(run):
    fit, error = run("cube_trend", latitudes=5, longitudes=7)
    assert np.isnan(fit.trend).any()
    assert error < 0.05


@pytest.mark.slow
def test_plots(run):
    assert run("plots", others=["diagnostics"]).predict(5) == pytest.approx(np.sin(5), abs=0.2)
