"""Likelihoods, robust fits and quantiles against R's `glm`, `rlm`, `rq` and `locfit`."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from outside import load_model, model_cases

from jaxreg import costs, fit_linear, fit_loess, losses


def close(found, expected):
    assert_allclose(found, expected, rtol=0, atol=1e-8 * np.abs(expected).max())


def loss_of(case):
    params = case["params"]
    if "psi" in params:
        return {"huber": losses.Huber, "bisquare": losses.Bisquare}[params["psi"]](params["k"])
    if params.get("tau") is not None:
        return losses.Quantile(params["tau"])
    return {"binomial": "logistic"}.get(params["family"], params["family"])


def options(case):
    return {"loss": loss_of(case), "weights": case["weights"], "offset": case.get("offset")}


@pytest.mark.parametrize("name", model_cases("glm"))
def test_glm(name):
    case = load_model(name)
    fit = fit_linear(case["X"], case["y"], **options(case))
    summary, query = fit.summary(), {"X": case["query"], "offset": case["query_offset"]}
    assert_allclose(fit.theta, case["coef"], rtol=1e-8)
    assert_allclose(summary.p, case["p_value"], rtol=1e-6)
    for member, theirs in [
        ("stderr", "se"),
        ("deviance", "deviance"),
        ("null_deviance", "null_deviance"),
        ("df_resid", "df_residual"),
        ("log_likelihood", "loglik"),
        ("aic", "aic"),
        ("dispersion", "dispersion"),
    ]:
        assert_allclose(getattr(summary, member), case[theirs], rtol=1e-8, err_msg=member)
    close(fit.predict(**query), case["fit"])
    close(fit.predict(**query, scale="link"), case["fit_link"])
    close(fit.stderr(**query, scale="link"), case["se_link"])


@pytest.mark.slow
@pytest.mark.parametrize("cov", ["HC0", "HC3"])
@pytest.mark.parametrize("name", model_cases("glm"))
def test_glm_sandwich(name, cov):
    case = load_model(name)
    summary = fit_linear(case["X"], case["y"], cov=cov, **options(case)).summary()
    assert_allclose(summary.stderr, case[f"se_{cov.lower()}"], rtol=1e-8)


@pytest.mark.parametrize("name", model_cases("huber"))
def test_rlm(name):
    case = load_model(name)
    summary = fit_linear(case["X"], case["y"], **options(case)).summary()
    assert_allclose(summary.theta, case["coef"], rtol=1e-8)
    assert_allclose(summary.stderr, case["se"], rtol=1e-8)
    assert_allclose(summary.sigma, case["scale"], rtol=1e-8)


@pytest.mark.parametrize("name", model_cases("quantile"))
def test_rq(name):
    case = load_model(name)
    summary = fit_linear(case["X"], case["y"], **options(case)).summary()
    assert_allclose(summary.theta, case["coef"], rtol=1e-10)
    assert_allclose(summary.stderr, case["se_ker"], rtol=1e-8)
    cost = costs.total(summary.theta, case["X"], case["y"], reduction="sum", **options(case))
    assert_allclose(cost, case["objective"], rtol=1e-12)


@pytest.mark.parametrize("name", model_cases("local"))
def test_local(name):
    case = load_model(name)
    settings = {key: case["params"][key] for key in ("span", "degree", "normalize")}
    fit = fit_loess(case["X"], case["y"], **settings, **options(case))
    close(fit.predict(case["query"]), case["fit"])
    if case["fit_link"] is not None:
        close(fit.predict(case["query"], scale="link"), case["fit_link"])
        close(fit.stderr(case["query"], scale="link"), case["se_link_model"])
