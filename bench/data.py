"""The benchmark's seeded data."""

import numpy as np


def curve(n, spread="uniform", series=()):
    rng = np.random.default_rng(0)
    x = rng.uniform(0, 10, n) if spread == "uniform" else rng.lognormal(size=n)
    return x, (np.sin(x) + 0.3 * rng.normal(size=(*series, n))).T.copy()


AWKWARD = {
    "two campaigns": lambda u, row: u + 1000 * (row % 2),
    "three waves": lambda u, row: 7 * u + 365 * (row % 3),
    "jittered doses": lambda u, row: 2.0 ** (row % 5) + u / 1000,
    "four values": lambda u, row: row % 4 * 1.0,
    "uniform": lambda u, row: u,
}


def awkward(n, name, dtype):
    rng = np.random.default_rng(0)
    x = AWKWARD[name](rng.uniform(size=n), np.arange(n))
    return x.astype(dtype), (np.sin(x) + 0.3 * rng.normal(size=n)).astype(dtype)


def surface(n):
    rng = np.random.default_rng(0)
    x = rng.uniform(size=(n, 2))
    return x, np.sin(6 * x[:, 0]) * np.cos(4 * x[:, 1]) + 0.1 * rng.normal(size=n)


def table(n, p, order="C"):
    rng = np.random.default_rng(0)
    X = rng.standard_normal((n, p)) if order == "C" else rng.standard_normal((p, n)).T
    return X, X @ rng.normal(size=p) + rng.normal(size=n)
