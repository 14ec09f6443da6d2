"""Seasonal-trend decomposition."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from jax.sharding import AxisType
from jax.test_util import check_grads
from numpy.testing import assert_allclose, assert_array_equal
from outside import load_model, model_cases

from jaxreg import FitWarning, Status, fit_stl, reference

slow = pytest.mark.slow
PARTS = "trend", "seasonal", "remainder", "robust_weights"


def monthly(n, *series):
    rng, time = np.random.default_rng(n), np.arange(n).reshape(-1, *[1] * len(series))
    return 300 + time / 50 + np.sin(time * np.pi / 6) + rng.standard_t(3, (n, *series)) / 4


def assert_as_reference(found, y, period, index=(), atol=1e-9, **options):
    expected = reference.stl(y[:, *index], period, **options)
    for name in PARTS:
        assert_allclose(getattr(found, name)[:, *index], getattr(expected, name), rtol=0, atol=atol)


@pytest.mark.parametrize("name", model_cases("stl"))
def test_the_values_of_r_and_statsmodels(name):
    case = load_model(name)
    params = case["params"]
    options = {k: params[k] for k in ("trend_window", "low_pass_window", "seasonal_degree")} | {
        "seasonal_window": "periodic" if params["periodic"] else params["seasonal_window"],
        "inner_iters": params["inner"],
        "outer_iters": params["outer"],
    }
    if params["tool"] == "statsmodels" and not params["iterate"]:
        options = {k: params[k] for k in ("seasonal_window", "robust")}  # the rest are defaults
    for fit in fit_stl, reference.stl:
        found = fit(case["y"], params["period"], **options)
        for part in "trend", "seasonal", "robust_weights":
            if case[part] is not None:
                assert_allclose(getattr(found, part), case[part], rtol=0, atol=1e-8)


@pytest.mark.parametrize("n", [24, 101])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"robust": True, "outer_iters": 3},
        {"seasonal_window": "periodic"},
        {"seasonal_window": 3, "trend_window": 3, "low_pass_window": 3},
        {"seasonal_window": 35, "seasonal_degree": 0, "trend_window": 301},
    ],
)
def test_the_closed_form(n, options):
    y = monthly(n)
    assert_as_reference(fit_stl(y, 12, **options), y, 12, **options)


@slow
def test_a_long_series_is_the_same_in_segments():
    y, options = monthly(9001), {"inner_iters": 1, "outer_iters": 1, "trend_window": 23}
    assert_as_reference(fit_stl(y, 2, **options), y, 2, **options)


def test_a_run_of_outliers_that_empties_windows():
    y = monthly(120)
    y[:60:12] += [50, -60, 70, -80, 90]
    y[70:80] += 40 * (-1) ** np.arange(10)
    options = {"seasonal_window": 5, "trend_window": 7, "inner_iters": 1, "outer_iters": 2}
    assert_as_reference(fit_stl(y, 12, **options), y, 12, **options)


def test_several_periods_keep_the_callers_order():
    y = monthly(100)
    found = fit_stl(y, [12, 5], trend_window=[21, 11])
    assert found.seasonal.shape == (100, 2)
    assert_as_reference(found, y, [12, 5], trend_window=[21, 11])
    assert_allclose(fit_stl(y, [5, 12], trend_window=[11, 21]).seasonal, found.seasonal[:, ::-1])
    assert fit_stl(y, [12]).seasonal.shape == (100, 1)


@pytest.mark.parametrize(("n", "period"), [(5000, 12), pytest.param(40_000, 4000, marks=slow)])
def test_a_line_and_a_fixed_cycle_are_reproduced(n, period):
    line, cycle = np.arange(n) / 7, np.resize(np.arange(period) - (period - 1) / 2, n)
    found = fit_stl(line + cycle, period, inner_iters=1)
    assert_allclose(found.trend, line, atol=1e-8)
    assert_allclose(found.seasonal, cycle, atol=1e-8)


@pytest.mark.parametrize("options", [{}, pytest.param({"outer_iters": 2}, marks=slow)])
def test_only_the_remainder_has_gaps(options):
    y = monthly(100)
    y[[0, 5, 17, 99]] = y[40:55] = np.nan
    found = fit_stl(y, 12, missing="drop", **options)
    assert_as_reference(found, y, 12, **options)
    assert np.isfinite(found.trend + found.seasonal).all()
    assert_array_equal(np.isnan(found.remainder), np.isnan(y))


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((3, 4), {}),
        pytest.param((50, 60), {}, marks=slow),
        pytest.param((50, 60), {"outer_iters": 2}, marks=slow),
    ],
)
def test_a_cube_with_empty_cells(shape, options):
    y = monthly(63, *shape)
    y[:, 0, 1] = y[::12, 0, 2] = y[10:14, 1, 1] = np.nan
    with pytest.warns(FitWarning, match="NO_DATA in 2 of"):
        found = fit_stl(y, 12, missing="drop", **options)
    assert_array_equal(np.argwhere(found.status == Status.NO_DATA), [[0, 1], [0, 2]])
    assert_array_equal(np.isnan(found.trend), np.broadcast_to(found.status != 0, y.shape))
    for index in (0, 0), (1, 1), (-1, -1):
        assert_as_reference(found, y, 12, index, **options)


def test_data_as_users_hold_it():
    y = np.round(monthly(48, 2) * 100)
    expected = fit_stl(y, 12).trend
    for same in pd.DataFrame(y), y.astype(int).tolist(), np.asfortranarray(y), np.ma.array(y):
        assert_allclose(fit_stl(same, 12).trend, expected)
    for scale in 1e-200, 1e200:
        assert_allclose(fit_stl(y * scale, 12).trend, expected * scale)
    assert_allclose(fit_stl(y.astype(int) + 2**60, 12).seasonal, fit_stl(y, 12).seasonal, atol=1e-9)
    single = fit_stl(jnp.asarray(y), 12)
    assert isinstance(single.trend, jax.Array)
    assert_allclose(single.seasonal, fit_stl(y, 12).seasonal, atol=1e-3)


@pytest.mark.parametrize(
    ("y", "options", "message"),
    [
        (np.ones(23), {}, "two whole cycles"),
        (np.ones(50), {"period": [12, 30]}, "two whole cycles"),
        (np.ones(50), {"period": [12, 12]}, "different"),
        (np.ones(50), {"period": 1}, "from 2"),
        (np.ones(50), {"period": 12.5}, "integer"),
        (np.ones(50), {"seasonal_window": 8}, "Use 9"),
        (np.ones(50), {"seasonal_window": "fixed"}, "'periodic'"),
        (np.ones(50), {"trend_window": 1}, "from 3"),
        (np.ones(50), {"low_pass_window": [13, 15]}, "2 entries"),
        (np.ones(50), {"seasonal_degree": 2}, "from 0 to 1"),
        (np.ones(50), {"inner_iters": 0}, "from 1"),
        (np.r_[np.ones(50), np.nan], {}, "missing='drop'"),
        (np.r_[np.ones(50), np.inf], {"missing": "drop"}, "infinite"),
        (np.resize([np.nan, 1, 2], 50), {"missing": "drop"}, "every cycle"),
        (3.0, {}, "shape"),
        (xr.DataArray(np.ones((30, 50)), dims=["lat", "time"]), {}, "transpose"),
    ],
)
def test_errors_name_their_remedy(y, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        fit_stl(y, **{"period": 12} | options)


@slow
@pytest.mark.parametrize("options", [{}, {"outer_iters": 1}, {"missing": "drop"}])
def test_traced_mapped_and_differentiated(x64, options):
    y = monthly(42, 2) - 300
    y[7, 0] = np.nan if "missing" in options else 0
    decompose = jax.jit(lambda y: fit_stl(y, 6, inner_iters=2, **options))
    expected = fit_stl(y, 6, inner_iters=2, **options)
    assert_allclose(jax.vmap(decompose, 1)(y).trend.T, expected.trend, atol=1e-10)
    trend = jax.jit(lambda y: decompose(y).trend)
    check_grads(trend, (jnp.asarray(y[:, 0]),), 1, ["rev"], atol=1e-5, rtol=1e-5, eps=1e-6)
    assert decompose(y[:, 0] + np.inf).status == Status.INVALID


@slow
@pytest.mark.parametrize("kind", [AxisType.Explicit, AxisType.Auto])
def test_sharded_series_stay_on_their_devices(x64, kind):
    mesh, y = jax.make_mesh((4,), ("d",), (kind,), devices=jax.devices("cpu")), monthly(48, 8, 3)
    sharded = jax.device_put(y, jax.NamedSharding(mesh, jax.P(None, "d")))
    compiled = jax.jit(lambda y: fit_stl(y, 12)).lower(sharded).compile()
    assert not re.search(r" (all-\w+|collective-permute)\(", compiled.as_text())
    for found in compiled(sharded), fit_stl(sharded, 12):
        assert found.trend.addressable_shards[0].data.shape == (48, 2, 3)
        assert_allclose(found.trend, fit_stl(y, 12).trend)
