"""Labelled arguments of a LOESS method that has no query."""

import pickle

import jax
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from numpy.testing import assert_allclose

from jaxreg import fit_loess

ROW_COUNT = 40
X, Z, Y = np.random.default_rng(0).uniform(1, 2, (3, ROW_COUNT))
ORDER = np.argsort(X)
DATES = pd.date_range("2024-01-01", periods=ROW_COUNT, freq="1500ms", tz="UTC")
NAMES = pd.Index([f"row {row}" for row in range(ROW_COUNT)])
PAIRS = pd.MultiIndex.from_product([["a", "b"], range(ROW_COUNT // 2)], names=["site", "day"])
LONG_INTEGERS = pd.Index(2**60 + np.arange(ROW_COUNT))
MONTHS = pd.period_range("2020-01", periods=ROW_COUNT, freq="M")

CALLS = {
    "covariates": lambda fit, values: fit.predict(covariates=values),
    "offset": lambda fit, values: fit.predict(offset=values),
    "weights": lambda fit, values: fit.interval(kind="prediction", weights=values),
}


def fit_with_index(index):
    return fit_loess(X, pd.Series(Y, index), covariates=Z, degree=1)


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize(
    ("fitted_index", "argument_index"),
    [
        (pd.RangeIndex(ROW_COUNT), pd.Index(np.arange(float(ROW_COUNT)))),
        (NAMES, pd.CategoricalIndex(NAMES)),
        (DATES, DATES.tz_convert("Asia/Tokyo").as_unit("ns")),
        (PAIRS, PAIRS.swaplevel()),
        (LONG_INTEGERS, LONG_INTEGERS),
        (MONTHS, MONTHS),
    ],
    ids=["range", "text", "dates", "multi_index", "long_integers", "periods"],
)
def test_reordered_labels_are_refused(name, fitted_index, argument_index):
    fit = pickle.loads(pickle.dumps(fit_with_index(fitted_index)))
    values = pd.Series(Z, argument_index)
    assert_allclose(CALLS[name](fit, values), CALLS[name](fit, Z))
    with pytest.raises(ValueError, match=f"{name} has the same index labels"):
        CALLS[name](fit, values.iloc[ORDER])


def test_other_labels_pair_by_position():
    fit = fit_with_index(NAMES)
    assert_allclose(fit.predict(covariates=pd.Series(Z, ORDER)), fit.predict())


def test_reordered_xarray_coordinate_is_refused():
    cube = xr.DataArray(np.column_stack([Y, Z]), {"time": X, "site": ["a", "b"]}, ("time", "site"))
    fit = fit_loess(cube.time, cube)
    assert_allclose(fit.predict(offset=cube.T), fit.predict() + cube.values)
    with pytest.raises(ValueError, match="offset has the same index labels"):
        fit.predict(offset=cube.sortby("time").T)


def test_labels_do_not_change_the_treedef():
    fits = [fit_with_index(index) for index in (None, NAMES, DATES)]
    assert len({jax.tree.structure(fit) for fit in fits}) == 1


def test_reordered_labels_in_a_trace():
    offset = pd.Series(Z, NAMES)
    predict = jax.jit(lambda fit: fit.predict(offset=offset))
    assert np.isfinite(predict(fit_with_index(NAMES))).all()
    assert np.isnan(predict(fit_with_index(NAMES[ORDER]))).all()
    x = pd.Series(X, NAMES[ORDER])
    with pytest.raises(ValueError, match="offset has the same index labels"):
        jax.jit(lambda y: fit_loess(x, y).predict(offset=offset))(Y)
