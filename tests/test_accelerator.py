"""What can be known of an accelerator's path without one: its values, memory and loops."""

import pickle
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from jaxreg import fit_linear, fit_loess, fit_stl, reference
from jaxreg._frontend import ordering
from jaxreg._frontend.loess import engines
from jaxreg._linear import accumulate
from jaxreg._numerics import dense, tiles

pytestmark = pytest.mark.filterwarnings("ignore::jaxreg.FitWarning")
slow = pytest.mark.slow


@pytest.fixture
def accelerator(monkeypatch):
    """The CPU takes an accelerator's sizes and routes."""
    monkeypatch.setattr(tiles, "platform", lambda: "gpu")


def test_sizes_follow_the_data_and_not_the_default_backend(monkeypatch, rng):
    seen, sizes = set(), tiles.sizes
    x = jax.device_put(rng.normal(size=1500).astype(np.float32), jax.devices("cpu")[0])
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    monkeypatch.setattr(tiles, "sizes", lambda: seen.add(tiles.platform()) or sizes())
    assert_allclose(fit_loess(x, 2 * x, degree=1).predict(), 2 * x, atol=1e-4)
    assert_allclose(fit_linear(x, 2 * x).theta, [0, 2], atol=1e-5)
    assert seen == {"cpu"}


@pytest.mark.parametrize(("platform", "loops"), [("cpu", True), ("cuda", False)])
def test_only_a_cpu_takes_a_batch_to_lapack_one_at_a_time(platform, loops, accelerator):
    traced = jax.jit(jax.vmap(dense.cholesky)).trace(jnp.ones((5, 30, 30)))
    assert ("while" in traced.lower(lowering_platforms=(platform,)).as_text()) == loops


def test_host_data_is_uploaded_once_and_sorted_there(accelerator, monkeypatch, rng):
    x = rng.uniform(0, 10, 70_000)
    y, grid = np.sin(x) + rng.normal(size=len(x)), np.linspace(0, 10, 9)
    monkeypatch.setattr(ordering, "_packed_argsort", None)
    fit, samples, fast_fits = fit_loess(x, y, span=0.3), [], engines.fast_fits
    monkeypatch.setattr(engines, "fast_fits", lambda *a: samples.append(a[0]) or fast_fits(*a))
    found = fit.predict(grid), fit.predict(grid), pickle.loads(pickle.dumps(fit)).predict(grid)
    assert all(isinstance(a, np.ndarray) for a in found)
    assert_allclose(found, [reference.loess(x, y, grid, span=0.3)] * 3, atol=1e-9)
    assert isinstance(samples[0].x, jax.Array)
    assert samples[0].x is samples[1].x


@slow
@pytest.mark.parametrize("name", ["clusters", "one stray", "surface"])
def test_loess_values_under_accelerator_sizes(name, accelerator, rng):
    u, v = rng.uniform(size=(2, 66_000))
    x, span = {
        "clusters": (u + 1000 * (v < 0.5), 0.75),
        "one stray": (np.r_[1e5, u[1:]], 0.1),
        "surface": (np.c_[u, v], 0.0005),
    }[name]
    y = np.sin(3 * u) + rng.normal(size=len(u))
    fit = fit_loess(x, y, span=span)
    expected = reference.loess(x, y, x[:9], span=span)
    assert_allclose(fit.predict()[:9], expected, rtol=1e-7, atol=1e-9)
    if name == "one stray":
        lower, upper = fit.interval(x[1:9])
        assert_allclose((lower + upper) / 2, expected[1:], atol=1e-9)
        assert 0.9 < fit.summary().sigma < 1.1


@pytest.mark.parametrize("on_accelerator", [False, True])
def test_correlated_columns_need_no_qr(on_accelerator, monkeypatch, rng):
    monkeypatch.setattr(tiles, "platform", lambda: "gpu" if on_accelerator else "cpu")
    monkeypatch.setattr(accumulate, "_householder", None)
    x = (rng.normal(size=(40_000, 1)) + 0.03 * rng.normal(size=(40_000, 5)) + 7).astype(np.float32)
    y = (x @ np.arange(5) + rng.normal(size=len(x))).astype(np.float32)
    weights = rng.uniform(size=len(x)).astype(np.float32)
    fit = fit_linear(x, y, weights=weights)
    assert isinstance(fit.theta, np.ndarray)
    assert_allclose(fit.theta, reference.fit_linear(x, y, weights=weights), atol=2e-4)
    design = np.c_[np.ones(len(x)), x] * np.sqrt(weights.astype(float))[:, None]
    errors = fit.summary().sigma * np.sqrt(np.diag(np.linalg.inv(design.T @ design)))
    assert_allclose(fit.summary().stderr, errors, rtol=1e-4)


LARGE = {
    "linear": (lambda x, y: fit_linear(x, y).theta, (10**7, 100), 0.6),
    "curve": (lambda x, y: fit_loess(x, y, span=0.3, degree=1).predict(), (10**7,), 1.5),
    "surface": (lambda x, y: fit_loess(x, y, span=0.001).predict(), (10**6, 2), 3),
}


@slow
@pytest.mark.parametrize("name", LARGE)
def test_large_programs_have_bounded_memory_and_few_trips(name, accelerator):
    fit, shape, gibibytes = LARGE[name]
    arguments = (jax.ShapeDtypeStruct(s, jnp.float32) for s in (shape, shape[:1]))
    compiled = jax.jit(fit).lower(*arguments).compile()
    trips = re.findall(r'"known_trip_count":\{"n":"(\d+)"', compiled.as_text())
    assert compiled.memory_analysis().temp_size_in_bytes < gibibytes * 2**30
    assert max(map(int, trips)) <= 64


@slow
def test_maps_and_seasons_on_an_accelerators_routes(accelerator, rng):
    x, z, y = rng.uniform(-80, 80, (70_000, 2)), rng.normal(size=70_000), rng.normal(size=70_000)
    for distance in {"metric": "great_circle"}, {"period": [50, None]}:
        options = distance | {"covariates": z, "degree": 1, "span": 0.01}
        expected = reference.loess(x, y, x[:3], query_covariates=0, **options)
        assert_allclose(fit_loess(x, y, **options).coefficients(x[:3])[:, 0], expected)
    cube = y.reshape(70, -1)
    found = fit_stl(cube, 7, outer_iters=1).trend
    assert isinstance(found, np.ndarray)
    assert_allclose(found[:, 9], reference.stl(cube[:, 9], 7, outer_iters=1).trend)
