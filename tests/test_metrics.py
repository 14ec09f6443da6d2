"""Great circles and periodic predictors."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from jax.test_util import check_grads
from numpy.testing import assert_allclose

from jaxreg import Select, Status, fit_loess, reference
from jaxreg._frontend.loess import engines

slow = pytest.mark.slow
GLOBE = {"metric": "great_circle"}
AWKWARD = np.array([[180, 0], [-179.9, 10], [0, 90], [77, 90], [13, -90], [400, 89.99]])


def globe(n):
    rng = np.random.default_rng(n)
    x = np.c_[rng.uniform(-180, 180, n), np.degrees(np.arcsin(rng.uniform(-1, 1, n)))]
    return x, np.cos(np.radians(x)).prod(axis=1) + rng.normal(size=n) / 5


def days(n, p=1):
    rng = np.random.default_rng(n)
    x = rng.uniform(-500, 900, (n, p))
    return x.squeeze(), np.sin(x[:, 0] / 58) + rng.normal(size=n) / 5


@pytest.fixture
def no_plain_engine(monkeypatch):
    monkeypatch.setattr(engines, "refit", lambda *_: pytest.fail("left to the plain engine"))


def assert_as_reference(x, y, query, options):
    fit, order = fit_loess(x, y, **options), min(options.get("degree", 2), 1)
    assert_allclose(fit.predict(query), reference.loess(x, y, query, **options), atol=1e-10)
    expected = reference.loess(x, y, query, order=order, **options)
    assert_allclose(fit.derivative(query, order), expected, atol=1e-9 * np.abs(expected).max())
    if len(x) < 1000:
        expected, summary = reference.loess_statistics(x, y, query, **options), fit.summary()
        assert_allclose(
            [summary.sigma, summary.df_resid, summary.enp, summary.trace_hat], expected[:4]
        )
        assert_allclose(fit.stderr(query), expected.stderr)


@pytest.mark.parametrize("n", [200, pytest.param(700, marks=slow)])
@pytest.mark.parametrize(
    "options", [{"span": 0.3}, {"bandwidth": 4000, "degree": 0}, {"span": 2, "degree": 1}]
)
def test_great_circles_across_the_date_line_and_the_poles(n, options):
    assert_as_reference(*globe(n), AWKWARD, GLOBE | options)


@pytest.mark.parametrize("n", [200, pytest.param(700, marks=slow)])
@pytest.mark.parametrize(
    ("p", "options"),
    [
        (1, {"period": 365.25, "span": 0.3}),
        (1, {"period": 365.25, "bandwidth": 90, "degree": 1}),
        (2, {"period": [365.25, None], "span": 0.5, "degree": 1}),
    ],
)
def test_periods_count_each_row_once(n, p, options):
    x, y = days(n, p)
    assert_as_reference(x, y, np.concatenate([x[:5] + 1, 0 * x[:1]]), options)


@slow
@pytest.mark.parametrize(
    "options",
    [
        {"span": 0.3},
        {"span": 1.5, "kernel": "uniform"},
        {"bandwidth": 90, "degree": 1},
        {"bandwidth": 2, "degree": 1},
    ],
)
def test_a_period_on_the_summary_tree(no_plain_engine, options):
    x, y = days(30_000)
    fit, options = fit_loess(x, y, period=365.25, **options), options | {"period": 365.25}
    ends = np.argsort(x % 365.25)[[0, 1, 15_000, -1]]
    assert_allclose(fit.predict()[ends], reference.loess(x, y, x[ends], **options), atol=1e-11)


@slow
def test_small_windows_stay_on_the_fast_path(no_plain_engine):
    x, y = globe(20_000)
    assert_as_reference(x, y, np.r_[x[:2000], AWKWARD][-300:], GLOBE | {"span": 0.01})
    options = {"period": [360, 180], "span": 0.01}
    assert_allclose(
        fit_loess(x, y, **options).predict()[:50], reference.loess(x, y, x[:50], **options)
    )


@pytest.mark.parametrize("step", [20, pytest.param(10, marks=slow)])
@pytest.mark.parametrize("kernel", ["tricube", "uniform"])
def test_turning_the_globe_changes_no_fit(step, kernel):
    """A grid has ties at every radius, antipodes, and many rows at each pole."""
    x = np.stack(np.meshgrid(np.arange(-180.0, 180, step), np.arange(-90.0, 91, step)), -1).reshape(
        -1, 2
    )
    y = np.random.default_rng(0).normal(size=len(x))
    for span in 0.3, 1:
        options = GLOBE | {"span": span, "degree": 1, "kernel": kernel}
        fit, turned = (fit_loess(x + np.array([turn, 0]), y, **options) for turn in (0, 123.456))
        assert_allclose(turned.predict(), fit.predict(), atol=1e-11)
        assert_allclose(turned.summary().trace_hat, fit.summary().trace_hat)


@pytest.mark.parametrize("n", [240, pytest.param(6000, marks=slow)])
@pytest.mark.parametrize("options", [{"span": 0.3, "kernel": "uniform"}, {"bandwidth": 0.7}])
def test_whole_periods_change_no_fit(n, options):
    """The rows tie, and each has others exactly opposite."""
    rng = np.random.default_rng(0)
    x, y, laps = np.arange(n) % 24 / 10, rng.normal(size=n), 2.4 * rng.integers(-999, 999, n)
    fit, shifted = (fit_loess(each, y, period=2.4, **options) for each in (x, x + laps))
    assert_allclose(shifted.predict(), fit.predict(), atol=1e-9)
    assert_allclose(
        fit.predict(x[:24]), reference.loess(x, y, x[:24], period=2.4, **options), atol=1e-12
    )
    assert_allclose(fit.predict([0.05, -7.15, 240.05]), fit.predict(0.05), atol=1e-9)


@slow
@pytest.mark.parametrize("n", [200, 6000])
def test_other_losses_and_gaps(n):
    (x, y), (sites, z) = days(n), globe(n)
    for x_, y_, options in (x, y > 0, {"period": 365.25}), (sites, z > 0, GLOBE):
        options = options | {"loss": "logistic", "degree": 1, "weights": np.arange(n) % 3}
        found = fit_loess(x_, y_, **options).predict(x_[:4], scale="link")
        assert_allclose(found, reference.local_fit(x_, y_, x_[:4], **options), atol=1e-8)
    Y = np.c_[y, np.where(np.arange(n) % 7, y, np.nan)]
    x[3], used = np.nan, (np.arange(n) % 7 > 0) & (np.arange(n) != 3)
    found = fit_loess(x, Y, period=100, missing="drop").predict([0, 99])[:, 1]
    assert_allclose(found, reference.loess(x[used], y[used], [0, 99], period=100))


@pytest.mark.filterwarnings("ignore::jaxreg.FitWarning")
@pytest.mark.parametrize("n", [240, pytest.param(1200, marks=slow)])
def test_rounding_is_not_taken_for_spread(n):
    month, y, options = np.arange(n), days(n)[1], {"span": 0.15, "degree": 1}
    expected = fit_loess(month, y, period=12, **options).predict([0.62, 11.9])
    query = np.array([0.62, 11.9]) / 12
    assert_allclose(fit_loess(month / 12, y, period=1, **options).predict(query), expected)
    assert_allclose(reference.loess(month / 12, y, query, period=1, **options), expected)
    sites = (np.c_[np.full(n, lon), month / n * 20] for lon in (0, 45))
    first, turned = (fit_loess(x, y, **options, **GLOBE) for x in sites)
    assert_allclose(turned.predict(), first.predict(), atol=1e-10)
    assert (turned.status_at() == Status.RANK_DEFICIENT).all()


def test_dates_take_a_time_span_as_their_period():
    hours, y = np.arange(200) * 5, days(200)[1]
    frame = pd.DataFrame(
        {"when": np.datetime64("2024-03-01T00") + hours.astype("m8[h]"), "depth": y**2}
    )
    fit = fit_loess(frame, y, period={"when": np.timedelta64(1, "D")}, degree=1)
    expected = reference.loess(np.c_[hours, y**2], y, period=[24, None], degree=1)
    assert_allclose(fit.predict(frame), expected)
    with pytest.raises(TypeError, match="time span"):
        fit_loess(frame["when"], y, period=24)


@slow
def test_float32_keeps_its_phase_far_from_zero():
    x = np.arange(200, dtype=np.int32) * 977 + 2_000_000_000
    y = np.sin(x / 58.1).astype(np.float32)
    found = fit_loess(jnp.asarray(x), jnp.asarray(y), period=365.2422, span=0.3).predict()
    month, options = jnp.arange(200), {"span": 0.15, "degree": 1}
    assert (
        fit_loess(month.astype("f4") / 12, y, period=1, **options).status_at(0.05)
        == Status.RANK_DEFICIENT
    )
    assert_allclose(found, reference.loess(x, y, period=365.2422, span=0.3), atol=1e-4)


@slow
def test_selection_and_the_local_polynomial():
    x, y = globe(200)
    fit = fit_loess(x, y, bandwidth=Select(), degree=1, **GLOBE)
    assert fit.selection.candidates.shape == (20,)
    hat = reference.loess_operator(x, bandwidth=fit.bandwidth, degree=1, **GLOBE)
    assert_allclose(
        np.min(fit.selection.scores), np.mean(((y - hat @ y) / (1 - np.diag(hat))) ** 2)
    )
    assert_allclose(fit.local([179, 5]).theta, [fit.predict([179, 5]), *fit.derivative([179, 5])])
    fit = fit_loess(*days(200), period=365.25)
    assert_allclose(fit.local(-730).predict(-730), fit.predict(0.5))


def test_errors_name_their_remedy():
    x, y = globe(200)
    for call, message in [
        (lambda: fit_loess(x[:, ::-1], y, **GLOBE), "order is longitude, latitude"),
        (lambda: fit_loess(x, y, **GLOBE).predict([0, 91]), "order is longitude, latitude"),
        (lambda: fit_loess(pd.DataFrame(x / 2, columns=["Lat", "Lon"]), y, **GLOBE), "Swap"),
        (lambda: fit_loess(x[:, 0], y, **GLOBE), "longitude and latitude"),
        (lambda: fit_loess(x, y, bandwidth=[100, 200], **GLOBE), "one number"),
        (lambda: fit_loess(x, y, period=360, **GLOBE), "leave period out"),
        (lambda: fit_loess(x, y, metric="haversine"), "great_circle"),
        (lambda: fit_loess(x, y, period=[360]), "one for each"),
        (lambda: fit_loess(x, y, period=0), "above 0"),
        (lambda: fit_loess(x + np.inf, y, period=360, missing="drop"), "infinite"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


@slow
def test_traced_faults_are_invalid():
    x, y = globe(50)
    assert jax.jit(lambda x: fit_loess(x, y, **GLOBE).status_at(x[0] * 0))(x * 3) == Status.INVALID
    status = jax.jit(lambda period: fit_loess(x[:, 0], y, period=period).status_at(1.0))
    assert [status(-1.0), status(9.0)] == [Status.INVALID, Status.OK]


@slow
@pytest.mark.parametrize("n", [60, 400])
def test_gradients(x64, n):
    x, y = map(jnp.asarray, globe(n))

    @jax.jit
    def fits(x, period):
        on_globe = fit_loess(x, y, span=0.5, degree=1, **GLOBE).predict(x[:3])
        return on_globe, fit_loess(x[:, 0], y, period=period, span=0.5, degree=1).predict(x[:3, 0])

    check_grads(fits, (x, 100.0), 1, ["rev"], atol=1e-5, rtol=1e-5, eps=1e-6)
