import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose
from sklearn.linear_model import Ridge
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils import get_tags
from sklearn.utils.estimator_checks import check_estimator

from jaxreg import fit_linear, fit_loess, reference
from jaxreg.sklearn import LinearRegressor, LoessRegressor

# LOESS takes at most eight predictors.
LOESS_EXPECTED_FAILURES = {
    "check_dtype_object": "its data has 10 predictors",
    "check_regressor_data_not_an_array": "its data has 10 predictors",
    "check_regressor_multioutput": "its data has 10 predictors",
    "check_regressors_int": "its data has 10 predictors",
    "check_regressors_train": "its data has 10 predictors",
    "check_sample_weight_equivalence_on_dense_data": "its data has 30 predictors",
}


@pytest.fixture
def data(rng):
    X = rng.uniform(0, 4, (90, 2))
    return X, np.sin(2 * X[:, 0]) + X[:, 1] + rng.normal(0, 0.1, 90)


@pytest.mark.parametrize(("targets", "fit_intercept"), [((), True), ((), False), ((3,), True)])
def test_linear_regressor_equals_ridge_in_values_and_shapes(data, rng, targets, fit_intercept):
    X, y, weights = data[0], rng.normal(size=(90, *targets)), rng.uniform(0.5, 2, 90)
    ours = LinearRegressor(ridge=2.0, fit_intercept=fit_intercept).fit(X, y, weights)
    theirs = Ridge(alpha=2.0, fit_intercept=fit_intercept).fit(X, y, weights)
    assert_allclose(ours.coef_, theirs.coef_, strict=True)
    assert_allclose(ours.intercept_, theirs.intercept_, strict=True)
    assert_allclose(ours.predict(X), theirs.predict(X), strict=True)


@pytest.mark.parametrize("frame", [pd.DataFrame, pl.DataFrame])
def test_feature_names_are_checked_and_reach_the_summary(data, frame):
    X, y = data
    table = frame({"area": X[:, 0], "age": X[:, 1]})
    model = LinearRegressor().fit(table, y)
    assert list(model.feature_names_in_) == ["area", "age"]
    assert model.fit_.summary().terms == ("intercept", "area", "age")
    assert_allclose(model.predict(table), model.fit_.predict(X))
    with pytest.raises(ValueError, match="feature names"):
        model.predict(table[["age", "area"]])


def test_nan_is_allowed_only_when_it_is_dropped(data):
    X, y = data
    X[0, 0] = y[1] = np.nan
    strict, lenient = LinearRegressor(), LinearRegressor(missing="drop")
    assert [get_tags(model).input_tags.allow_nan for model in (strict, lenient)] == [False, True]
    with pytest.raises(ValueError, match="NaN"):
        strict.fit(X, y)
    assert_allclose(lenient.fit(X, y).fit_.theta, reference.fit_linear(X[2:], y[2:]))
    assert np.isnan(lenient.predict(X)).nonzero()[0].tolist() == [0]


def test_loess_regressor_takes_weights_and_several_targets(data, rng):
    X, Y, weights = data[0][:, :1], np.column_stack([data[1], -data[1]]), rng.uniform(0.5, 2, 90)
    model = LoessRegressor(span=0.4, degree=1).fit(X, Y, sample_weight=weights)
    expected = reference.loess(X, Y[:, 0], span=0.4, degree=1, weights=weights)
    assert_allclose(model.predict(X), np.column_stack([expected, -expected]))


def test_a_grid_search_over_a_pipeline_finds_the_span_that_follows_the_curve(data):
    pipeline = make_pipeline(StandardScaler(), LoessRegressor())
    search = GridSearchCV(pipeline, {"loessregressor__span": [1.0, 0.3]}, cv=3, error_score="raise")
    assert search.fit(*data).best_params_ == {"loessregressor__span": 0.3}
    assert_allclose(search.predict(data[0]), reference.loess(*data, span=0.3))


def test_with_a_bandwidth_integer_weights_are_repeated_rows(data, rng):
    X, y, repeats = *data, rng.integers(0, 3, 90)
    model = LoessRegressor(bandwidth=0.5, degree=1)
    weighted = model.fit(X, y, sample_weight=repeats).predict(X)
    assert_allclose(weighted, model.fit(X.repeat(repeats, axis=0), y.repeat(repeats)).predict(X))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::jaxreg.FitWarning")  # some of the checks' data is degenerate
@pytest.mark.filterwarnings("ignore::sklearn.exceptions.SkipTestWarning")
@pytest.mark.parametrize(
    ("estimator", "expected"),
    # A quadratic has more terms than several of the checks have rows.
    [(LinearRegressor(), {}), (LoessRegressor(degree=1), LOESS_EXPECTED_FAILURES)],
    ids=["linear", "loess"],
)
def test_scikit_learns_estimator_checks(estimator, expected):
    results = check_estimator(estimator, expected_failed_checks=expected)
    failures = [result for result in results if result["status"] == "xfail"]
    assert {failure["check_name"] for failure in failures} == set(expected)
    assert all("limit of 8" in str(failure["exception"]) for failure in failures)


DAYS = np.arange(90)
DATES = np.datetime64("2024-01-01", "us") + DAYS * np.timedelta64(1, "D")
ZONED_DATES = pd.Series(DATES).dt.tz_localize("UTC")
LONG_INTEGERS = 2**60 + DAYS
COVARIATE = np.cos(DAYS)
# The fit's X, and the same values in another unit or container.
EXACT_INPUTS = {
    "dates": (DATES[:, None], DATES[:, None].astype("datetime64[ns]")),
    "date_list": (DATES[:, None].tolist(), DATES[:, None].astype("datetime64[D]")),
    "time_spans": (DAYS[:, None].astype("m8[D]"), DAYS[:, None].astype("m8[D]").astype("m8[s]")),
    "zones": (
        pd.DataFrame({"t": ZONED_DATES, "z": COVARIATE}),
        pd.DataFrame(
            {"t": ZONED_DATES.dt.tz_convert("Asia/Tokyo").dt.as_unit("s"), "z": COVARIATE}
        ),
    ),
    "polars": (pl.DataFrame({"t": DATES}), pl.DataFrame({"t": DATES.astype("datetime64[D]")})),
    "categories": (pd.DataFrame({"t": DATES}), pd.DataFrame({"t": pd.Categorical(DATES)})),
    "long_integers": (
        pd.DataFrame({0: LONG_INTEGERS, 1: COVARIATE}),
        [list(row) for row in zip(LONG_INTEGERS.tolist(), COVARIATE, strict=True)],
    ),
}


@pytest.mark.parametrize(("X", "query"), EXACT_INPUTS.values(), ids=EXACT_INPUTS)
@pytest.mark.parametrize(
    ("estimator", "fit"), [(LinearRegressor, fit_linear), (LoessRegressor, fit_loess)]
)
def test_times_and_long_integers_equal_the_core_function(estimator, fit, X, query):
    y = np.sqrt(DAYS) + COVARIATE
    assert_allclose(estimator().fit(X, y).predict(query), fit(X, y).predict(X))


def test_long_integer_targets_keep_their_digits():
    y = pd.DataFrame({"count": pd.array(LONG_INTEGERS, "Int64"), "z": 2.0 * DAYS})
    assert_allclose(LinearRegressor().fit(DAYS[:, None], y).coef_, [[1], [2]])


def test_times_are_refused_where_numbers_are_expected():
    with pytest.raises(TypeError, match="dates where the fit was made on numbers"):
        LinearRegressor().fit(DAYS[:, None], DAYS).predict(DATES[:, None])
    with pytest.raises(TypeError, match="numbers where the fit was made on dates"):
        LinearRegressor().fit(DATES[:, None], DAYS).predict(DAYS[:, None])
    with pytest.raises(TypeError, match="y must hold numbers"):
        LinearRegressor().fit(DAYS[:, None], pd.Series(DATES - DATES[0]))


def test_missing_dates_follow_the_missing_setting():
    X = np.ma.array(DATES, mask=DAYS == 3)[:, None]
    with pytest.raises(ValueError, match="NaN"):
        LinearRegressor().fit(X, DAYS)
    actual = (
        LinearRegressor(missing="drop").fit(X, DAYS).predict(X.filled(np.datetime64("NaT", "us")))
    )
    assert_allclose(actual, np.where(DAYS == 3, np.nan, DAYS), atol=1e-9)
