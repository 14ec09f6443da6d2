import json
import math
import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from outside import REFERENCE, load_case, needs_reference, r_cases

from jaxreg import FitWarning, Status, fit_linear, fit_polynomial, reference
from jaxreg._jax import usual_settings
from jaxreg._numerics import distributions

seeds = st.integers(0, 2**32 - 1)
NIST = ["Norris", "Pontius", "NoInt1", "NoInt2", "Filip", "Longley"]
NIST += [f"Wampler{k}" for k in range(1, 6)]


def sample(seed=0, n=60):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n, 3))
    return X, 1 + X @ [2, -3, 0.5] + rng.normal(size=n), rng.uniform(0.5, 2, n)


def fit_deficient(*data, **options):
    with pytest.warns(FitWarning, match="RANK_DEFICIENT"):
        return fit_linear(*data, **options)


@pytest.mark.parametrize("name", r_cases("lm_"))
def test_matches_r(name):
    case = load_case(name)
    data, query = (case["X"], case["Y"]), case["X"] if case["Q"] is None else case["Q"]
    options = {"weights": case["W"], "intercept": case["params"]["intercept"]}
    fit = fit_linear(*data, **options)
    s, new_weights = fit.summary(), case["params"].get("query_weights")
    found = {
        "coef": fit.theta, "stderr": s.stderr, "t": s.t, "p": s.p, "sigma": s.sigma,
        "df.residual": s.df_resid, "r.squared": s.r2, "adj.r.squared": s.adj_r2, "F": s.f,
        "F.p": s.f_p, "logLik": s.log_likelihood, "AIC": s.aic, "BIC": s.bic,
        "fit": fit.predict(query), "confint": np.transpose(s.confint),
        "confidence": np.transpose(fit.interval(query)),
        "prediction": np.transpose(fit.interval(query, kind="prediction", weights=new_weights)),
    }  # fmt: skip
    for cov in {"HC0", "HC1", "HC2", "HC3"} & set(case):
        found[cov] = fit_linear(*data, **options, cov=cov).summary().stderr
    for key in found.keys() & case.keys():
        assert_allclose(found[key], case[key], rtol=1e-8, err_msg=key)


@needs_reference
@pytest.mark.parametrize("name", NIST)
def test_nist_to_twelve_digits(name):
    case = json.loads((REFERENCE / "nist" / f"{name}.json").read_text())
    x, y, certified = np.squeeze(case["x"]), case["y"], case["certified"]
    if x.ndim == 1 and case["degree"] > 1:
        fit = fit_polynomial(x, y, case["degree"])
    else:
        fit = fit_linear(x, y, intercept=case["intercept"])
    assert_allclose(fit.theta, certified["coef"], rtol=1e-12)
    exact = certified["residual_sd"] == 0
    assert_allclose(fit.summary().stderr, certified["stderr"], rtol=1e-10, atol=1e-10 * exact)


def test_line_by_hand():
    fit = fit_linear([1, 2, 3, 4], [4, 6, 10, 15])
    assert_allclose([fit.intercept, *fit.coef], [-0.5, 3.7], rtol=1e-14)
    assert (fit.rank, fit.status, fit.steps) == (2, Status.OK, 0)
    assert (fit.history, fit.path, fit.selection) == (None, None, None)


@pytest.mark.parametrize(("start", "step"), [(1.7e12, 60000), (1.7e9, 1)])
def test_large_offsets(start, step):
    i = np.arange(20)
    x, y = start + step * i, 2 + 0.5 * i
    assert_allclose(fit_linear(x, y).predict(x), y, rtol=1e-13)


def test_float32_years():
    x = jnp.arange(1990.0, 2025)
    fit = fit_linear(x, 5 + 0.3 * (x - 1990))
    assert fit.coef.dtype == jnp.float32
    assert_allclose(fit.coef, [0.3], rtol=1e-6)


def test_unequal_column_scales(rng):
    a, b = rng.normal(size=(2, 50))
    fit = fit_linear(np.c_[1e7 * a, b], a + b)
    assert_allclose(fit.coef, [1e-7, 1], rtol=1e-12)
    assert fit.rank == 3


@pytest.mark.parametrize("unit", [1, 0.1, 1e-9, 3e11])
@pytest.mark.parametrize("shift", [0, 0.3, 1e6])
def test_dependent_dummies(unit, shift):
    i = np.arange(20.0)
    X, y = (np.c_[i, i % 2, 1 - i % 2] + shift) * [1, unit, 1], 1 + i + 3 * (i % 2)
    fit = fit_deficient(X, y)
    assert (fit.rank, fit.status) == (3, Status.RANK_DEFICIENT)
    assert_allclose(fit.predict(X), y, atol=1e-8)
    assert_allclose(fit.coef * [1, unit, 1], [1, 1.5, -1.5], rtol=1e-8)


@pytest.mark.parametrize("unit", [1, 1e-7])
@pytest.mark.parametrize("shift", [0, 1e3, 1e6])
def test_a_rounded_combination_is_dependent(unit, shift):
    X, y, _ = sample()
    X[:, 2] = 0.3 * X[:, 0] - 0.7 * X[:, 1]
    expected = fit_linear(X[:, :2], y).predict(X[:, :2])
    X = (X + shift) * unit
    fit = fit_deficient(X, y)
    assert fit.rank == 3
    assert_allclose(fit.predict(X), expected, atol=1e-8)


@pytest.mark.parametrize("value", [0, 0.1, 1.7e9])
def test_constant_column(value):
    X, y, w = sample()
    X[:, 1] = value
    fit = fit_deficient(X, y, weights=w)
    assert fit.coef[1] == 0
    assert_allclose(fit.theta[[0, 1, 3]], reference.fit_linear(X[:, ::2], y, weights=w))


def test_constant_y_shows_no_effect():
    X, _, w = sample()
    s = fit_linear(X, np.full(60, 0.1), weights=w).summary()
    assert_array_equal([*s.theta, s.sigma], [0.1, 0, 0, 0, 0])
    assert np.isnan([*s.p[1:], s.r2, s.f_p]).all()


@pytest.mark.parametrize("n", [1, 2, 3])
def test_more_columns_than_rows(n):
    X, y, _ = sample(n=n)
    fit = fit_deficient(X, y)
    assert fit.rank == n
    assert_allclose(fit.predict(X), y, rtol=1e-12)
    assert np.isnan(fit.summary().stderr).all()
    if n > 1:
        scaled = (X - X.mean(0)) / X.std(0)
        assert_allclose(fit.coef * X.std(0), np.linalg.pinv(scaled, 1e-10) @ y)
    assert_allclose(fit_linear(X, y, ridge=0.5).theta, reference.fit_linear(X, y, ridge=0.5))


@pytest.mark.parametrize("intercept", [True, False])
def test_weights_and_ridge(intercept):
    X, y, w = sample()
    options = {"weights": w, "intercept": intercept, "ridge": 7.0}
    fit = fit_linear(X + 5, y, **options)
    assert_allclose(fit.theta, reference.fit_linear(X + 5, y, **options), rtol=1e-11)
    design = np.c_[np.ones(len(y)), X + 5][:, 1 - intercept :]
    gram = design.T * w @ design
    inverse = np.linalg.inv(gram + 7 * np.diag([0, 1, 1, 1][1 - intercept :]))
    df = len(y) - np.trace(inverse @ gram)
    variance = w @ (y - design @ fit.theta) ** 2 / df
    assert_allclose(fit.summary().df_resid, df)
    assert_allclose(fit.summary().covariance, variance * inverse @ gram @ inverse, rtol=1e-9)


@pytest.mark.parametrize("kind", ["shared", "own weights", "own gaps"])
@pytest.mark.slow
def test_series_are_fitted_as_if_alone(rng, kind):
    X, y, w = sample()
    Y = y[:, None, None] + rng.normal(size=(60, 3, 3))
    W = np.broadcast_to(w[:, None, None], Y.shape)
    if kind == "own weights":
        w = W = rng.uniform(size=Y.shape) * (rng.uniform(size=Y.shape) > 0.2)
    if kind == "own gaps":
        Y[rng.uniform(size=Y.shape) < 0.2] = X[3, 1] = np.nan
    missing = "drop" if kind == "own gaps" else "raise"
    fit = fit_linear(X, Y, weights=w, cov="HC3", missing=missing)
    assert (fit.coef.shape, fit.status.shape) == ((3, 3, 3), (3, 3))
    for i, j in [(0, 0), (1, 2)]:
        rows = ~np.isnan(Y[:, i, j] + X[:, 1])
        alone = fit_linear(X[rows], Y[rows, i, j], weights=W[rows, i, j], cov="HC3")
        for member in ("theta", "covariance", "p", "r2", "aic"):
            ours, expected = (getattr(f.summary(), member) for f in (fit, alone))
            assert_allclose(ours[..., i, j], expected, rtol=1e-9, err_msg=member)
        assert_allclose(np.array(fit.interval(X))[..., i, j], alone.interval(X), rtol=1e-9)
    assert "and 4 more series" in str(fit.summary())


def test_nearly_empty_series():
    x = np.arange(12.0)
    Y = np.where(x[:, None] < [12, 2, 1, 0], 1 + 2 * x[:, None], np.nan)
    with pytest.warns(FitWarning, match="NO_DATA in 1 of 4") as caught:
        fit = fit_linear(x, Y, missing="drop")
    assert len(caught) == 1
    assert_array_equal(fit.status, [0, 0, Status.RANK_DEFICIENT, Status.NO_DATA])
    assert_allclose(fit.predict(3), [7, 7, 1, np.nan])


def test_summary_prints_as_text_and_html():
    pd = pytest.importorskip("pandas")
    X, y, _ = sample()
    summary = fit_linear(pd.DataFrame(X, columns=["a", "<b>", "c\n"]), y).summary(0.9)
    lines = str(summary).splitlines()
    assert lines[1].split() == ["estimate", "stderr", "t", "p", "5%", "95%"]
    assert [line.split()[0] for line in lines[2:6]] == ["intercept", "a", "<b>", "c\\n"]
    assert f"{summary.stderr[1]:.6g}" in lines[3]
    assert "<td>&lt;b&gt;</td>" in summary._repr_html_()


@pytest.mark.usefixtures("x64")
@usual_settings()
def test_tails_against_closed_forms():
    t, ones = np.array([1e-6, 0.3, 1, 4, 30, 1e8]), np.ones(6)
    f_tail = jax.jit(distributions.f_tail)
    assert_allclose(f_tail(t**2, ones, ones), 2 / np.pi * np.arctan(1 / t), rtol=1e-10)
    normal = [math.erfc(value / 2**0.5) for value in t / 10]
    assert_allclose(f_tail((t / 10) ** 2, ones, 1e13 * ones), normal, rtol=1e-9)
    for df in (1, 7, 1e3, 1e8):
        expected = np.exp(-df / 2 * np.log1p(2 * t / df))
        assert_allclose(f_tail(t, 2 * ones, df * ones), expected, rtol=1e-10, atol=1e-300)
    level = np.array([0.01, 0.5, 0.9, 0.95, 0.999, 0.999999])
    quantile = jax.jit(distributions.t_quantile)
    assert_allclose(quantile(level, ones), np.tan(np.pi * level / 2), rtol=1e-9)
    assert_allclose(quantile(level, 2 * ones), level * (2 / (1 - level**2)) ** 0.5, rtol=1e-9)


@pytest.mark.parametrize(
    ("x_unit", "y_unit", "w_unit"),
    [
        (1e200, 1, 1),
        (1e-200, 1, 1),
        (1e100, 1e100, 1),
        (1, 1e-100, 1),
        (1, 1, 1e200),
        (1, 1, 1e-200),
    ],
)
@pytest.mark.parametrize("cov", ["classic", "HC3"])
def test_extreme_units(x_unit, y_unit, w_unit, cov):
    X, y, w = sample()
    plain = fit_linear(X, y, weights=w, cov=cov)
    fit = fit_linear(X * x_unit, y * y_unit, weights=w * w_unit, cov=cov)
    assert_allclose(fit.predict(X * x_unit) / y_unit, plain.predict(X), rtol=1e-10)
    assert_allclose(fit.summary().t, plain.summary().t, rtol=1e-10)


@pytest.fixture(scope="module")
def large():
    X, y, w = sample(n=2_000_003)
    design = np.c_[np.ones(len(y)), X]
    return X, y, w, np.linalg.solve(design.T * w @ design, design.T @ (w * y))


@pytest.mark.parametrize("order", ["C", "Fortran", "strided", "reversed", "memory map"])
def test_large_host_arrays(large, order, tmp_path):
    X, y, w, theta = large
    if order == "Fortran":
        X = np.asfortranarray(X)
    elif order == "strided":
        X = np.repeat(X, 2, axis=1)[:, ::2]
    elif order == "reversed":
        X, y, w = X[::-1], y[::-1], w[::-1]
    elif order == "memory map":
        np.save(tmp_path / "X.npy", X)
        X = np.load(tmp_path / "X.npy", mmap_mode="r")
    fit = fit_linear(X, y, weights=w)
    assert_allclose(fit.theta, theta, rtol=1e-11)
    assert fit.summary().df_resid == len(y) - 4
    assert_allclose(fit.predict(X), theta[0] + X @ theta[1:], atol=1e-10)


PEAK_GROWTH = """
import resource, sys, numpy as np, jaxreg
def peak():
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
X = np.random.default_rng(0).random((2_000_000, 50))
y = X[:, 0] + np.sin(X[:, 1])
jaxreg.fit_linear(X[:200_000], y[:200_000])
before = peak()
jaxreg.fit_linear(X, y)
print((peak() - before) / X.nbytes)
"""


def test_x_is_not_copied():
    """The process's own peak counts XLA's buffers too."""
    on_cpu = os.environ | {"JAX_PLATFORMS": "cpu"}
    assert float(subprocess.check_output([sys.executable, "-c", PEAK_GROWTH], env=on_cpu)) < 0.25


@pytest.mark.parametrize("convert", [np.asarray, jnp.asarray])
@pytest.mark.slow
def test_float32_on_millions_of_raw_rows(large, convert):
    X, y = (large[0] * [10, 500, 0.01] + [2000, 1e5, 1]).astype("f4"), (large[1] + 300).astype("f4")
    exact, fit = fit_linear(X.astype(float), y), fit_linear(convert(X), convert(y))
    assert fit.theta.dtype == np.float32
    assert_allclose(fit.coef, exact.coef, rtol=1e-5)
    assert_allclose(fit.predict(X[:99]), exact.predict(X[:99]), atol=1e-4 * y.std())
    assert_allclose(fit.summary().stderr, exact.summary().stderr, rtol=1e-4)


@given(seeds, st.floats(-1e4, 1e4), st.integers(-12, 12))
def test_order_shift_and_units_change_no_prediction(seed, shift, power):
    X, y, w = sample(seed)
    order, moved = np.random.default_rng(seed).permutation(60), (X + shift) * [1, 10.0**power, 3]
    fit = fit_linear(moved[order], y[order], weights=w[order])
    assert_allclose(fit.interval(moved), fit_linear(X, y, weights=w).interval(X), atol=1e-9)


@given(seeds, st.sampled_from([0, 1e300, np.nan, np.inf]), st.sampled_from(["classic", "HC1"]))
def test_zero_weight_is_a_deleted_row(seed, placeholder, cov):
    X, y, w = sample(seed)
    kept = w > 1
    X[~kept] = y[~kept] = placeholder
    weighted = fit_linear(X, y, weights=w * kept, cov=cov).summary()
    deleted = fit_linear(X[kept], y[kept], weights=w[kept], cov=cov).summary()
    for ours, expected in zip(*map(jax.tree.leaves, (weighted, deleted)), strict=True):
        assert_allclose(ours, expected, rtol=1e-9, atol=1e-13)


def test_nearby_lengths_share_compilations():
    def use(n):
        X, y, _ = sample(n=n)
        fit = fit_linear(X, y)
        return fit.summary(), fit.interval(X)

    def listen(event, _, **__):
        events.append(event)

    events = []
    use(300)
    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        for n in (301, 555, 1000):
            use(n)
        assert not events
        jax.jit(lambda x: x + 1)(0)
        assert events
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
