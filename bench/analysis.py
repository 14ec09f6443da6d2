"""The rows for an analyst's tools."""

import numpy as np

import jaxreg
from bench.data import curve, table
from bench.measure import Case, own, timed


def analysis():
    rng = np.random.default_rng(0)
    x = np.sort(rng.uniform(0, 10, 500))
    genes = np.sin(np.outer(x, rng.uniform(0, 2, 5000))) + rng.normal(size=(500, 5000))

    def smooth(span):
        return lambda: jaxreg.fit_loess(x, genes, span=span).predict()

    work, each = "a span for each of 5,000 series of 500", jaxreg.Select(per_series=True)
    yield Case(work, smooth(each), "one own fit", own(smooth(0.3)), 1 / 30)

    def band(cov, data=curve(100_000)):  # noqa: B008
        return lambda: jaxreg.fit_loess(*data, span=0.3, cov=cov).interval(np.linspace(0, 10, 200))

    yield Case("HC3 band, 100,000 points", band("HC3"), "own classic band", own(band("classic")))

    X, y = table(1_000_000, 10)
    groups = rng.integers(0, 1000, len(y))
    for name, cov, theirs in (
        ("1,000 clusters", jaxreg.Cluster(groups), ("cluster", {"groups": groups})),
        ("Newey–West with 20 lags", jaxreg.NeweyWest(20), ("HAC", {"maxlags": 20})),
    ):

        def peer(theirs=theirs):
            from statsmodels.api import OLS

            return OLS(y, np.c_[np.ones(len(y)), X]).fit("pinv", *theirs).bse

        def ours(cov=cov):
            return jaxreg.fit_linear(X, y, cov=cov).summary().stderr

        yield Case(f"{name}, 1,000,000 × 10", ours, "statsmodels", timed(peer))

    def their_distances():
        from statsmodels.api import OLS

        return OLS(y, np.c_[np.ones(len(y)), X]).fit().get_influence().cooks_distance[0]

    def distances():
        return jaxreg.fit_linear(X, y).influence(X, y).cooks_distance

    yield Case("influence, 1,000,000 × 10", distances, "statsmodels", timed(their_distances))

    frame = {
        "y": y[:100_000],
        "x": X[:100_000, 0],
        "g": np.array(list("abcde"))[groups[:100_000] % 5],
    }

    def their_formula():
        from statsmodels.formula.api import ols

        return ols("y ~ x * g", frame).fit().params[:1].to_numpy()

    def formula():
        return jaxreg.fit_formula("y ~ x * g", frame).theta

    yield Case("y ~ x * g, 100,000 rows", formula, "statsmodels", timed(their_formula))


EXTRA_ROWS = {"analysis": analysis}
