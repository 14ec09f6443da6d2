"""The rows for maps and seasons."""

import numpy as np

import jaxreg
from bench.measure import Case, own, timed
from jaxreg import reference

GWR = {"degree": 0, "kernel": "biweight", "normalize": False}


def _sites(n):
    rng = np.random.default_rng(0)
    x, z = rng.uniform(0, 60, (n, 2)), rng.normal(size=(n, 4))
    return x, z, np.sum(z * np.sin(x[:, :1] / 10 + np.arange(4)), axis=1) + rng.normal(size=n)


def _coefficients(x, z, y, neighbours, **options):
    def ours():
        fit = jaxreg.fit_loess(x, y, covariates=z, span=neighbours / len(x), **GWR, **options)
        return fit.coefficients(), fit.coefficient_stderr()

    def error(found):
        """In the intercept, which is the fit where all covariates are 0."""
        settings = {"covariates": z, "query_covariates": np.zeros(4), "span": neighbours / len(x)}
        intercepts = reference.loess(x, y, x[:3], **settings, **GWR, **options)
        return np.abs(found[0][:3, 0] - intercepts).max() / y.std()

    return ours, error


def V1():
    x, z, y = _sites(10_000)
    for metric in "euclidean", "great_circle":

        def peer(spherical=metric == "great_circle"):
            from mgwr.gwr import GWR

            fit = GWR(x, y[:, None], z, 300, kernel="bisquare", spherical=spherical).fit()
            return np.stack([fit.params, fit.bse])[0]

        ours, error = _coefficients(x, z, y, 300, metric=metric)
        work = f"10,000 sites, 4 covariates, 300 neighbours, with errors, {metric}"
        yield Case(work, ours, "mgwr", timed(peer), 40, error, comparable=lambda found: found[0])


def V1_large():
    for metric in "euclidean", "great_circle":
        ours, error = _coefficients(*_sites(1_000_000), 100, metric=metric)
        tenth = own(_coefficients(*_sites(100_000), 100, metric=metric)[0])
        work = f"1,000,000 sites, 100 neighbours, {metric}"
        yield Case(work, ours, "a tenth of the rows", tenth, 1 / 13, error)


def _seasonal(rows, period, *series):
    rng, time = np.random.default_rng(0), np.arange(rows).reshape(-1, *[1] * len(series))
    return np.sin(2 * np.pi * time / period) + time / rows + rng.standard_t(4, (rows, *series)) / 2


def _trend(y, period, **options):
    def error(trend):
        first, own = (a.reshape(len(y), -1)[:, 0] for a in (y, trend))
        return np.abs(own - reference.stl(first, period, **options).trend).max() / np.nanstd(first)

    return lambda: jaxreg.fit_stl(y, period, missing="drop", **options).trend, error


def T1():
    y = _seasonal(480, 12, 10_000)
    first = y.T[:1000].copy()
    for inner, outer, target in (2, 0, 10), (1, 15, 3):

        def loop(inner=inner, outer=outer):
            from stl_rs import STL

            fits = (STL(one, period=12, robust=outer > 0).fit(inner, outer) for one in first)
            return np.transpose([fit.trend for fit in fits])

        ours, error = _trend(y, 12, inner_iters=inner, outer_iters=outer)
        work = f"STL of 10,000 series of 480, {inner} inner and {outer} outer passes"
        yield Case(work, ours, "loop of stl-rs (1,000 × 10)", timed(loop, 10), target, error)
    gaps = np.where(np.random.default_rng(0).random(y.shape) < 0.1, np.nan, y)
    ours, error = _trend(gaps, 12, inner_iters=2)
    yield Case("the first of those, with 10% gaps", ours, error=error)


def _statsmodels(y, period, inner):
    def peer():
        from statsmodels.tsa.seasonal import STL

        return STL(y, period).fit(inner, 0).trend

    return timed(peer)


def T2():
    y = _seasonal(87_600, 8760)
    ours, _ = _trend(y, 8760, inner_iters=2)
    work = "STL of 87,600 hours, period 8,760, 2 inner passes"
    yield Case(work, ours, "statsmodels", _statsmodels(y, 8760, 2), 500)


def seasons():
    for rows, period in (480, 12), (87_600, 24):
        y = _seasonal(rows, period)
        work, peer = f"STL of {rows:,} rows, period {period}", _statsmodels(y, period, 5)
        yield Case(work, _trend(y, period)[0], "statsmodels", peer)
    rng = np.random.default_rng(0)
    x, y = rng.uniform(0, 3650, 1_000_000), rng.normal(size=1_000_000)

    def smooth(**period):
        return lambda: jaxreg.fit_loess(x, y, span=0.3, degree=1, **period).predict()

    work = "LOESS with a period, 1,000,000 points"
    yield Case(work, smooth(period=365.25), "own fit without", own(smooth()))


ROWS = {row.__name__: row for row in (V1, V1_large, T1, T2)}
EXTRA_ROWS = {"seasons": seasons}
