"""The other tools, set up to compute what jaxreg does. Each function gives a `Timing`."""

import shutil
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import cho_factor, cho_solve

from bench.measure import Absent, Timing, timed

_LIKE_R = {"boundary_policy": "noboundary", "scaling_method": "mar"}


def fastlowess(x, series, *, exact, iterations=0):
    import fastlowess

    delta = {"delta": 0.0} if exact else {}
    model = fastlowess.Lowess(fraction=0.3, iterations=iterations, **delta, **_LIKE_R)
    columns = np.ascontiguousarray(series.reshape(len(x), -1).T)
    gaps = np.isnan(columns).any()

    def fit(y):
        kept = ~np.isnan(y) if gaps else slice(None)
        return model.fit(x[kept], y[kept]).y

    seconds, fits = timed(lambda: [fit(y) for y in columns])()
    answer = np.full_like(columns, np.nan)
    answer[~np.isnan(columns)] = np.concatenate(fits)
    return Timing(seconds, answer.T.reshape(series.shape))


def operator(x, series):
    """The local lines' 500 × 500 operator, and one product."""

    def fit():
        gaps = x - x[:, None]
        radius = np.sort(np.abs(gaps), axis=1)[:, [int(0.3 * len(x) + 1e-5) - 1]]
        w = np.maximum(1 - np.abs(gaps / radius) ** 3, 0) ** 3
        a, b, c = (np.sum(w * gaps**k, axis=1, keepdims=True) for k in range(3))
        return w * (c - b * gaps) / (a * c - b * b) @ series

    return timed(fit)()


def fastloess(x, y, span):
    import fastloess

    options = {"degree": "quadratic", "dimensions": x.shape[1], "surface_mode": "direct"}
    model = fastloess.Loess(fraction=span, iterations=0, **options, **_LIKE_R)
    return timed(lambda: model.fit(x.ravel(), y).y)()


def statsmodels_lowess(x, y):
    from statsmodels.nonparametric.smoothers_lowess import lowess

    return timed(lambda: lowess(y, x, frac=0.3, it=0, return_sorted=False))()


def kernel_reg(x, y, query, bandwidth):
    from statsmodels.nonparametric.kernel_regression import KernelReg

    return timed(lambda: KernelReg(y, x, "c", bw=[bandwidth]).fit(query)[0])()


def sklearn(name, X, y):
    from sklearn import linear_model

    options = {"alpha": 0, "solver": "cholesky"} if name == "Ridge" else {}

    def fit():
        fitted = getattr(linear_model, name)(**options).fit(X, y)
        return np.append(fitted.intercept_, fitted.coef_)

    return timed(fit)()


def _moments(X, y):
    """Of [1 X] with itself and with y, without a copy of X."""
    sums = np.ones(len(y)) @ X
    return np.block([[len(y), sums], [sums[:, None], X.T @ X]]), np.append(y.sum(), y @ X)


def normal_equations(X, y):
    return timed(lambda: np.linalg.solve(*_moments(X, y)))()


def least_norm(X, y):
    """`lstsq`, on columns that were centred and scaled before the clock started."""
    scaled, centred = (X - X.mean(axis=0)) / X.std(axis=0), y - y.mean()
    seconds, slopes = timed(lambda: np.linalg.lstsq(scaled, centred, rcond=1e-10)[0])()
    return Timing(seconds, slopes / X.std(axis=0))


def batched_normal_equations(X, y):
    """The quicker of two ways to solve them under `vmap`."""

    def timing(solve):
        def fit(X, y):
            design = jnp.c_[jnp.ones(len(y)), X]
            return solve(design.T @ design, y @ design)

        batched = jax.jit(jax.vmap(fit))
        batched(X, y)
        return timed(lambda: batched(X, y))()

    ways = jnp.linalg.solve, lambda a, b: cho_solve(cho_factor(a), b)
    return min(map(timing, ways), key=lambda found: found.seconds)


def descent_on_moments(X, y, steps):
    def descend():
        (products, with_y), theta = _moments(X, y), np.zeros(X.shape[1] + 1)
        for _ in range(steps):
            theta -= 0.1 * (products @ theta - with_y) / len(y)
        return theta

    return timed(descend)()


def numpy_descent(X, y, steps, timed_steps=20):
    """Every step costs the same, so a few are timed and the time is scaled up."""

    def descend():
        theta = np.zeros(X.shape[1] + 1)
        for _ in range(timed_steps):
            residuals = X @ theta[1:] + theta[0] - y
            theta -= 0.1 * np.append(residuals.sum(), residuals @ X) / len(y)
        return theta

    return timed(descend, steps / timed_steps)()


def r(columns, code, repeats):
    """R's own clock around code[1], after code[0], and its value. The columns are the frame d."""
    if shutil.which("Rscript") is None:
        raise Absent
    with tempfile.TemporaryDirectory() as folder:
        np.column_stack(list(columns.values())).tofile(Path(folder, "data"))
        count, names = len(columns["y"]), ", ".join(f"'{name}'" for name in columns)
        script = (
            f"d <- as.data.frame(matrix(readBin('data', 'double', {count * len(columns)}), "
            f"{count}, byrow=TRUE)); names(d) <- c({names}); "
            f"\n{code[0]}\n"
            f"took <- replicate({repeats}, system.time(answer <<- {{{code[1]}}})[['elapsed']]); "
            "cat(sprintf('%.17g', c(median(took), answer)))"
        )
        Path(folder, "run.R").write_text(script.replace(", '", ",\n'"))
        done = subprocess.run(["Rscript", "run.R"], cwd=folder, capture_output=True, text=True)
    if done.returncode:
        raise (Absent if "no package called" in done.stderr else RuntimeError)(done.stderr)
    seconds, *answer = map(float, done.stdout.split())
    return Timing(seconds, np.array(answer))


def gpu_normal_equations(X, y):
    """The quicker of JAX and PyTorch, on data that is already on the GPU; slopes only."""

    @jax.jit
    def with_jax(X, y):
        products, with_y = (jnp.matmul(a, X, precision="highest") for a in (X.T, y))
        return jnp.linalg.solve(products, with_y)

    with_jax(X, y)
    timings = [timed(lambda: with_jax(X, y))()]
    with suppress(ImportError):
        import torch

        a, b = torch.from_dlpack(X), torch.from_dlpack(y)
        timings.append(timed(lambda: torch.linalg.solve(a.T @ a, b @ a).cpu().numpy())())
    return min(timings, key=lambda found: found.seconds)


def pseudo_huber(X, y):
    """Newton's method with derivatives by hand, from least squares."""
    from scipy.optimize import minimize

    def fit():
        design = np.c_[np.ones(len(y)), X]

        def cost(theta):
            size = np.sqrt(1 + (r := design @ theta - y) ** 2)
            return size.mean(), (r / size) @ design / len(y)

        def hessian(theta):
            return design.T * (1 + (design @ theta - y) ** 2) ** -1.5 @ design / len(y)

        start = np.linalg.solve(design.T @ design, y @ design)
        return minimize(cost, start, jac=True, hess=hessian, method="trust-exact", tol=1e-8).x

    return timed(fit)()
