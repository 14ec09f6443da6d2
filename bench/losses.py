"""The rows for other losses."""

from functools import partial

import jax.numpy as jnp
import numpy as np

import jaxreg
from bench import peers
from bench.data import curve, table
from bench.measure import Case, timed
from jaxreg import losses, reference

GRID = np.linspace(0, 10, 200)


def _theta(X, y, loss):
    return lambda: jaxreg.fit_linear(X, y, loss=loss).theta


def _with_ones(X):
    return np.c_[np.ones(len(X)), X]


def _in_r(columns, code, repeats=3):
    return partial(peers.r, columns, code, repeats)


def _newton_error(X, y, loss):
    """One Newton step of the closed forms, in the first series."""

    def error(theta):
        arguments = theta.reshape(len(theta), -1)[:, 0], X, y.reshape(len(y), -1)[:, 0]
        forms = reference.total_hessian, reference.total_gradient
        return np.abs(np.linalg.solve(*(form(*arguments, loss=loss) for form in forms))).max()

    return error


def _linear_predictor(n, p, series=()):
    rng = np.random.default_rng(0)
    X = rng.standard_normal((n, p))
    return rng, X, 0.5 + X @ rng.normal(size=(p, *series)) / p**0.5


def M1():
    rng, X, eta = _linear_predictor(1_000_000, 20)
    y = (rng.logistic(size=eta.shape) < eta).astype(float)
    ours = _theta(X, y, "logistic")

    def peer():
        from sklearn.linear_model import LogisticRegression

        fit = LogisticRegression(C=np.inf, solver="newton-cholesky", tol=1e-8).fit(X, y)
        return np.append(fit.intercept_, fit.coef_)

    name, error = "scikit-learn, newton-cholesky", _newton_error(X, y, "logistic")
    yield Case("logistic, 1,000,000 × 20", ours, name, timed(peer), 3, error)


def M2():
    rng, X, eta = _linear_predictor(200, 5, (20_000,))
    Y, design = rng.poisson(np.exp(1 + eta / 2)).astype(float), _with_ones(X)
    ours = _theta(X, Y, "poisson")

    def loop():
        from statsmodels.api import Poisson

        return np.transpose([Poisson(y, design).fit(disp=0).params for y in Y.T[:2000]])

    def batched():
        products = (design[:, None] * design[..., None]).reshape(len(X), -1)
        theta, step = np.linalg.lstsq(design, np.log(Y + 0.5))[0], 1.0
        while np.abs(step).max() > 1e-6:
            mean = np.exp(design @ theta)
            hessians = (mean.T @ products).reshape(-1, 6, 6)
            step = np.linalg.solve(hessians, ((Y - mean).T @ design)[..., None])[..., 0].T
            theta += step
        return theta

    work, error = "20,000 Poisson series on 200 × 5", _newton_error(X, Y, "poisson")
    name = "loop of statsmodels (2,000 × 10)"
    yield Case(work, ours, name, timed(loop, 10), 25, error)
    yield Case(work, ours, "NumPy, batched Newton, no errors", timed(batched))


def _heavy_tailed(n, p, series=()):
    rng, X, eta = _linear_predictor(n, p, series)
    return X, eta + rng.standard_t(3, eta.shape)


def M3():
    X, y = _heavy_tailed(1_000_000, 20)
    ours = _theta(X, y, losses.Huber())

    def peer():
        from statsmodels.api import RLM

        return RLM(y, _with_ones(X)).fit().params

    yield Case("Huber, 1,000,000 × 20", ours, "statsmodels RLM", timed(peer), 20)


def _named(X, Y):
    return {f"x{k}": a for k, a in enumerate(X.T)} | {f"y{k or ''}": a for k, a in enumerate(Y.T)}


def Q1():
    X, y = _heavy_tailed(1_000_000, 10)
    ours = _theta(X, y, losses.Quantile(0.9))
    code = "X <- cbind(1, as.matrix(d[1:10]))", "quantreg::rq.fit.pfn(X, d$y, 0.9)$coef"
    peer = _in_r(_named(X, y[:, None]), code)
    yield Case(
        "the 0.9 quantile, 1,000,000 × 10", ours, "R rq.fit.pfn, no errors", peer, 2, allowed=1e-5
    )


def Q2():
    X, Y = _heavy_tailed(500, 3, (2000,))
    ours = _theta(X, Y, losses.Quantile(0.9))
    code = (
        "X <- cbind(1, as.matrix(d[1:3]))",
        "sapply(d[-(1:3)], function(y) quantreg::rq.fit.br(X, y, 0.9)$coef)",
    )
    peer = _in_r(_named(X, Y), code)
    yield Case(
        "2,000 quantile series on 500 × 3",
        ours,
        "loop of R rq.fit.br, no errors",
        peer,
        2,
        comparable=lambda theta: theta.ravel("F"),
    )


def _smooth(x, y, query=GRID, **options):
    return lambda: jaxreg.fit_loess(x, y, **{"span": 0.3} | options).predict(query, scale="link")


def _local_error(x, y, query=GRID, **options):
    def error(values):
        chosen = np.linspace(0, len(query) - 1, 6).astype(int)
        exact = reference.local_fit(x, y, query[chosen], span=0.3, **options)
        return np.abs(values[chosen] - exact).max()

    return error


def K1():
    x = curve(100_000)[0]
    y = (np.random.default_rng(1).logistic(size=len(x)) < 2 * np.sin(x)).astype(float)
    ours, error = _smooth(x, y, loss="logistic"), _local_error(x, y, loss="logistic")
    code = (
        "library(locfit)",
        "predict(locfit.raw(d$x, d$y, family='binomial', alpha=0.3, deg=2, kern='tcub', "
        "ev=seq(0, 10, length=200)), where='fitp', tr=identity)",
    )
    work, peer = (
        "local logistic, degree 2, 100,000 points",
        _in_r({"x": x, "y": y}, code),
    )
    yield Case(f"{work} onto 200", ours, "R locfit at those points", peer, 50, error, allowed=1e-3)
    error = _local_error(x, y, x, loss="logistic")
    yield Case(f"{work}, at all", _smooth(x, y, None, loss="logistic"), error=error)


def K2():
    x, y = curve(100_000)
    ours = _smooth(x, y, loss=losses.Quantile(0.9), degree=1)
    code = (
        "",
        "sapply(seq(0, 10, length=200), function(q) { t <- d$x - q; "
        "u <- abs(t) / sort(abs(t), partial=30000)[30000]; i <- u < 1; "
        "quantreg::rq.wfit(cbind(1, t[i]), d$y[i], 0.9, (1 - u[i]^3)^3, method='fn')$coef[1] })",
    )
    peer = _in_r({"x": x, "y": y}, code, repeats=1)
    yield Case(
        "local 0.9 quantile, 100,000 points onto 200", ours, "loop of R rq", peer, 5, allowed=1e-5
    )


def pseudo_huber(eta, y):
    return jnp.sqrt(1 + (eta - y) ** 2)


def own_loss():
    for n in (200, 1_000_000):
        X, y = table(n, 10)
        work, ours = f"pseudo-Huber, linear, {n:,} × 10", _theta(X, y, pseudo_huber)
        yield Case(work, ours, "SciPy, trust-exact", partial(peers.pseudo_huber, X, y))
    for n, span, queries in [(200, 0.3, 200), (100_000, 0.3, 200), (100_000, 0.001, 10_000)]:
        ours = _smooth(*curve(n), np.linspace(0, 10, queries), span=span, loss=pseudo_huber)
        yield Case(f"pseudo-Huber, {n:,} points onto {queries:,}, span {span}", ours)


def _first_call(kind, name, loss):
    X, y = table(200, 5)
    y = {"logistic": y > 0, "poisson": np.round(abs(y)), "gamma": abs(y)}.get(name, y)
    if kind == "linear":
        work, ours = (
            "linear fit with its summary",
            lambda: str(jaxreg.fit_linear(X, y, loss=loss).summary()),
        )
    else:
        work, ours = "LOESS", lambda: jaxreg.fit_loess(X[:, 0], y, loss=loss).predict()
    yield Case(f"first {work}, {name}", ours, once=True)


_LOSSES = {name: name for name in ("squared", "logistic", "poisson", "gamma", "huber", "bisquare")}
_LOSSES |= {"quantile": losses.Quantile(0.9), "own": pseudo_huber}
ROWS = {row.__name__: row for row in (M1, M2, M3, Q1, Q2, K1, K2)}
EXTRA_ROWS = {"own": own_loss} | {
    f"first_{kind}_{name}": partial(_first_call, kind, name, loss)
    for kind in ("linear", "local")
    for name, loss in _LOSSES.items()
}
