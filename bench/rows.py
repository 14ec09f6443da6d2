"""The benchmark's rows. Each yields its cases, on seeded data."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

import jaxreg
from bench import analysis, first_calls, losses, maps, peers
from bench.data import awkward, curve, surface, table
from bench.measure import Absent, Case, own, timed
from jaxreg import reference

LINE = {"span": 0.3, "degree": 1}
ROUGH = 0.2  # how far a peer that interpolates may be from the exact fit
SPREADS = ("uniform", "skewed")


def smooth(x, y, query=None, **options):
    return lambda: jaxreg.fit_loess(x, y, **options).predict(query)


def loess_error(x, y, query=None, checked=12, **options):
    """The largest error at some of the queries, in the first series, over y's deviation."""

    def error(values):
        xs, first = np.asarray(x, float), np.asarray(y, float).reshape(len(x), -1)[:, 0]
        points = xs if query is None else query
        chosen, kept = np.linspace(0, len(points) - 1, checked).astype(int), ~np.isnan(first)
        exact = reference.loess(xs[kept], first[kept], points[chosen], **options)
        found = np.asarray(values).reshape(len(points), -1)[chosen, 0]
        return np.nanmax(np.abs(found - exact)) / np.nanstd(first)

    return error


def linear_error(X, y, weights=None):
    """One Newton step of the closed forms measures how far theta is from the minimum."""

    def error(theta):
        arguments = np.asarray(theta, float), X, y, weights
        gradient = reference.squared_error_gradient(*arguments)
        step = np.linalg.solve(reference.squared_error_hessian(*arguments), gradient)
        return np.abs(step).max() / y.std()

    return error


def _all_points(n, target, exact=True, **options):
    for spread in SPREADS:
        x, y = curve(n, spread)
        yield Case(
            f"{n:,} points, {spread}" + "".join(f", {k} {v:g}" for k, v in options.items()),
            smooth(x, y, **LINE, **options),
            "fastlowess exact" if exact else "fastlowess approximate" + " (unlike)" * (not options),
            partial(peers.fastlowess, x, y, exact=exact),
            target,
            loess_error(x, y, **LINE),
            allowed=1e-5 if exact else ROUGH,
        )


def L1():
    yield from _all_points(100_000, 150)


def L2():
    yield from _all_points(10_000, 15)
    yield from _all_points(1_000, 2)


def L3():
    x, y = curve(100)
    ours, error = smooth(x, y, **LINE), loess_error(x, y, **LINE)
    yield Case("100 points", ours, "statsmodels", partial(peers.statsmodels_lowess, x, y), 1, error)
    yield Case(
        "100 points",
        ours,
        "fastlowess exact",
        partial(peers.fastlowess, x, y, exact=True),
        allowed=1e-5,
    )


def L4():
    for spread in SPREADS:
        x, y = curve(1_000_000, spread)
        grid = np.linspace(x.min(), x.max(), 1000)
        yield Case(
            f"1,000,000 points onto 1,000, {spread}",
            smooth(x, y, grid, **LINE),
            "fastlowess approximate, at all points (unlike)",
            partial(peers.fastlowess, x, y, exact=False),
            2,
            loess_error(x, y, grid, **LINE),
            allowed=ROUGH,
            comparable=partial(np.interp, x, grid),
        )


def L5():
    yield from _all_points(1_000_000, 0.7, exact=False)
    yield from _all_points(1_000_000, 2, exact=False, tolerance=1e-4)


def L6():
    for spread in SPREADS:
        x, y = curve(100_000, spread)
        grid, options = (
            np.linspace(*np.quantile(x, [0, 0.999]), 1000),
            {"bandwidth": 0.3, "degree": 1},
        )
        yield Case(
            f"Gaussian, 100,000 points onto 1,000, {spread}",
            smooth(x, y, grid, **options),
            "statsmodels KernelReg",
            partial(peers.kernel_reg, x, y, grid, 0.3),
            20,
            loess_error(x, y, grid, **options),
        )


def L7():
    x, y = curve(500, series=(20_000,))
    gappy = np.where(np.random.default_rng(1).uniform(size=y.shape) < 0.1, np.nan, y)
    work, error = "20,000 series of 500", loess_error(x, y, **LINE)
    ours, peer = smooth(x, y, **LINE), partial(peers.operator, x, y)
    yield Case(work, ours, "NumPy, operator times y", peer, 1, error)
    for name, values, passes in [("3 robust passes", y, 3), ("10% gaps", gappy, 0)]:
        yield Case(
            f"{work}, {name}",
            smooth(x, values, robust_iters=passes, missing="drop", **LINE),
            "loop of fastlowess approximate",
            partial(peers.fastlowess, x, values, exact=False, iterations=passes),
            4,
            loess_error(x, values, robust_iters=passes, **LINE),
            allowed=ROUGH,
        )


def L8():
    x, y = curve(20_000)
    grid = np.linspace(0.1, 9.9, 80)
    code = (
        "grid <- data.frame(x=seq(0.1, 9.9, length=80))",
        "with(predict(loess(y ~ x, d, span=0.3), grid, se=TRUE), fit + qt(0.975, df) * se.fit)",
    )
    error = loess_error(x, y, grid, span=0.3)
    yield Case(
        "95% band at 80 queries, 20,000 points, degree 2",
        lambda: jaxreg.fit_loess(x, y, span=0.3).interval(grid),
        "R predict(se=TRUE), interpolated",
        partial(peers.r, {"x": x, "y": y}, code, 1),
        50,
        lambda band: error((band[0] + band[1]) / 2),
        allowed=ROUGH,
        comparable=lambda band: band[1],
    )
    big = curve(1_000_000)
    yield Case(
        "the same, 1,000,000 points", lambda: jaxreg.fit_loess(*big, span=0.3).interval(grid)
    )


def L9():
    x, y = curve(10_000)
    spans = jaxreg.Select(np.geomspace(0.02, 0.9, 20))
    ours = smooth(x, y, span=spans, degree=1)
    yield Case(
        "choice among 20 spans, 10,000 points",
        ours,
        "one own fit",
        own(smooth(x, y, **LINE)),
        1 / 30,
    )


def L10():
    for n, name, dtype, onto_grid in [
        *(
            (n, "two campaigns", t, False)
            for n in (20_000, 1_000_000)
            for t in ("float64", "float32")
        ),
        (20_000, "three waves", "float32", False),
        (1_000_000, "three waves", "float32", False),
        (100_000, "jittered doses", "float64", False),
        (100_000, "four values", "float64", True),
    ]:
        (x, y), even = awkward(n, name, dtype), awkward(n, "uniform", dtype)
        query, even_query = (
            np.linspace(0, a.max(), n) if onto_grid else None for a in (x, even[0])
        )
        work = f"defaults, {n:,} points{' onto as many' * onto_grid}, {name}, {dtype}"
        peer, error = own(smooth(*even, even_query)), loess_error(x, y, query)
        yield Case(work, smooth(x, y, query), "own fit of uniform x", peer, 1 / 3, error)


def L11():
    x, y = curve(2000, series=(8,))
    y[np.random.default_rng(1).uniform(size=y.shape) < 0.1] = np.nan
    fit = partial(jaxreg.fit_loess, x, y, missing="drop")
    work = "defaults, interval() on 2,000 × 8 with gaps"
    yield Case(work, lambda: fit().interval(), "own stderr()", own(lambda: fit().stderr()), 1 / 3)


def robust():
    for n in (10_000, 1_000_000):
        x, y = curve(n)
        ours, plain = smooth(x, y, robust_iters=3, **LINE), own(smooth(x, y, **LINE))
        yield Case(f"3 robust passes, {n:,} points", ours, "one own fit", plain, 1 / 5)


def _surface(span, target):
    x, y = surface(20_000)
    peer, error = partial(peers.fastloess, x, y, span), loess_error(x, y, span=span)
    work = f"two predictors, 20,000 points, span {span}"
    return Case(work, smooth(x, y, span=span), "fastloess exact", peer, target, error)


def S1():
    yield _surface(0.3, 4)


def S2():
    yield _surface(0.02, 1)


def S3():
    x, y = surface(20_000)
    tolerance = 0.0058 / y.std()
    yield Case(
        f"as S1, tolerance {tolerance:.2g}",
        smooth(x, y, span=0.3, tolerance=tolerance),
        "R, interpolated",
        partial(
            peers.r,
            {"a": x[:, 0], "b": x[:, 1], "y": y},
            ("", "loess(y ~ a + b, d, span=0.3, statistics='none')$fitted"),
            9,
        ),
        1,
        loess_error(x, y, span=0.3, checked=500),
        allowed=ROUGH,
    )


def S4():
    even, y = surface(20_000)
    first, second = even.T
    for name, other, dtype in [
        ("a 0/1 predictor", second > 0.5, "float64"),
        ("correlated at 0.99", first + 0.1425 * second, "float32"),
    ]:
        x, plain, values = (a.astype(dtype) for a in (np.c_[first, other], even, y))
        ours, error = smooth(x, values, span=0.3), loess_error(x, values, span=0.3)
        peer = own(smooth(plain, values, span=0.3))
        yield Case(f"as S1, {name}, {dtype}", ours, "own fit of uniform x", peer, 1 / 3, error)


def grid():
    x, y = surface(1_000_000)
    points = np.stack(np.meshgrid(*[np.linspace(0, 1, 512)] * 2), axis=-1).reshape(-1, 2)
    error = loess_error(x, y, points, span=0.001, checked=5)
    yield Case(
        "1,000,000 points onto 512 × 512, span 0.001", smooth(x, y, points, span=0.001), error=error
    )


def _linear(n, p, targets, orders="CF"):
    for order in orders:
        X, y = table(n, p, order)
        work, plain = f"linear, {n:,} × {p:,}, {order} order", partial(_theta, X, y)
        for peer, target in targets.items():
            timer = partial(peers.sklearn, peer, X, y)
            yield Case(work, plain, peer, timer, target, linear_error(X, y))
        if order == "C":
            yield Case(
                work,
                plain,
                "NumPy, normal equations, no checks",
                partial(peers.normal_equations, X, y),
            )
    weights = np.random.default_rng(1).uniform(0.5, 2, n)
    ours, error = partial(_theta, X, y, weights=weights), linear_error(X, y, weights)
    yield Case(f"{work}, weights", ours, "own unweighted fit", own(plain), 1 / 1.5, error)


def _theta(X, y, **options):
    return jaxreg.fit_linear(X, y, **options).theta


def R1():
    yield from _linear(1_000_000, 10, {"Ridge": 2})


def R2():
    yield from _linear(1_000_000, 100, {"Ridge": 2})


def R3():
    yield from _linear(100_000, 1000, {"LinearRegression": 3, "Ridge": 1})


def R4():
    jax.config.update("jax_enable_x64", True)
    X, y = table(20_000 * 200, 8)
    error = linear_error(X[:200], y[:200])
    X, y = jnp.asarray(X.reshape(-1, 200, 8)), jnp.asarray(y.reshape(-1, 200))
    ours, peer = (
        partial(jax.jit(jax.vmap(_theta)), X, y),
        partial(peers.batched_normal_equations, X, y),
    )
    work, name = "vmap over 20,000 fits of 200 × 8", "vmap of the normal equations"
    yield Case(work, ours, name, peer, 0.8, lambda theta: error(theta[0]))


def R5():
    X, y = table(1_000_000, 100)

    def descend(steps):
        solver = jaxreg.GradientDescent(
            learning_rate=0.1, standardize=False, max_steps=steps, tol=0
        )
        return _theta(X, y, solver=solver)

    work, ours = "1,000 descent steps, 1,000,000 × 100", partial(descend, 1000)
    peer = partial(peers.descent_on_moments, X, y, 1000)
    yield Case(work, ours, "NumPy, steps on XᵀX", peer, error=linear_error(X, y))
    name, peer = (
        "NumPy, 50 × 20 steps on all rows (unlike)",
        partial(peers.numpy_descent, X, y, 1000),
    )
    yield Case(work, ours, name, peer, 50, comparable=lambda _: descend(20))


def R6():
    X, y = table(50, 4000)
    ours, peer = partial(_theta, X, y), partial(peers.least_norm, X, y)
    yield Case("wide, 50 × 4,000", ours, "np.linalg.lstsq", peer, 0.5, comparable=lambda t: t[1:])


def R7():
    yield from _linear(10_000, 7, {"Ridge": 1}, "C")


def C1():
    yield Case("first LOESS, 1,000 rows", smooth(*curve(1000)), once=True)


def C1_small():
    yield Case("first LOESS, 100 rows", smooth(*curve(100)), once=True)


def C1_linear():
    X, y = table(1000, 5)
    work = "first linear fit with its summary, 1,000 × 5"
    yield Case(work, lambda: str(jaxreg.fit_linear(X, y).summary()), once=True)


def C3():
    yield Case("an ordinary analysis of 234 rows", first_calls.analysis, once=True)


def _compiled_gradient(n):
    x, y = (jnp.asarray(a, jnp.float32) for a in curve(n))
    gradient = jax.jit(jax.grad(lambda x, y: jnp.sum(smooth(x, y, span=0.3)() ** 2), (0, 1)))
    work = f"compiling jit(grad) of a LOESS at {n:,} points"
    return Case(work, lambda: gradient.lower(x, y).compile(), once=True)


def C4_small():
    yield _compiled_gradient(200)


def C4():
    yield _compiled_gradient(1000)


def C4_large():
    yield _compiled_gradient(100_000)


def C2():
    lengths, spans = np.geomspace(200, 20_000, 50).astype(int), np.linspace(0.1, 0.9, 50)
    np.random.default_rng(0).shuffle(spans)
    work = [smooth(*curve(n), span=span, degree=1) for n, span in zip(lengths, spans, strict=True)]
    yield Case(
        "50 lengths, each with its span", lambda: [each() for each in work], budget=12, once=True
    )


def scaling():
    grid = np.linspace(0, 10, 1000)
    for name, n, work in [
        ("R1", 10**6, lambda n: partial(_theta, *table(n, 10))),
        ("R2", 10**5, lambda n: partial(_theta, *table(n, 100))),
        ("L4", 10**6, lambda n: smooth(*curve(n), grid, **LINE)),
        ("L5", 10**6, lambda n: smooth(*curve(n), **LINE)),
    ]:
        yield Case(
            f"{name} at {10 * n:,} rows",
            work(10 * n),
            "a tenth of the rows",
            own(work(n)),
            1 / 13,
        )


def stream():
    theta = np.arange(21.0)

    def chunks():
        rng = np.random.default_rng(0)
        for _ in range(1000):
            X = rng.random((100_000, 20))
            yield X, X @ theta[1:] + (rng.random(len(X)) - 0.5)

    work = "stream of 100,000,000 × 20, with its making (error from the true θ)"
    ours = lambda: jaxreg.fit_linear_stream(chunks(), progress=False).theta  # noqa: E731
    yield Case(work, ours, error=lambda found: np.abs(found - theta).max(), once=True)


def traced():
    """Fits and gradients under `jit` and `vmap`, on float32 JAX arrays."""
    x, y = (jnp.asarray(a, jnp.float32) for a in curve(100_000))
    X, z = (jnp.asarray(a, jnp.float32) for a in table(100_000, 10))
    plane = [jnp.asarray(a, jnp.float32) for a in surface(100_000)]
    grid, points = jnp.linspace(0, 10, 1000), plane[0][:1000]
    weights = jnp.asarray(np.random.default_rng(0).poisson(size=(1000, 500)), jnp.float32)
    bootstrap = jax.vmap(
        lambda w, x, y: smooth(x, y, grid[::10], weights=w, **LINE)(), (0, None, None)
    )
    for name, fit, arguments in [
        ("linear, 100,000 × 10", _theta, (X, z)),
        ("LOESS at 100,000 points", lambda x, y: smooth(x, y, **LINE)(), (x, y)),
        (
            "Gaussian, 100,000 onto 1,000",
            lambda x, y, h: smooth(x, y, grid, bandwidth=h)(),
            (x, y, 0.3),
        ),
        ("surface, 100,000 onto 1,000", lambda x, y: smooth(x, y, points, span=0.02)(), plane),
        ("vmap over 1,000 weightings of 500 points", bootstrap, (weights, x[:500], y[:500])),
    ]:
        forward = partial(jax.jit(fit), *arguments)
        gradient = jax.jit(jax.grad(lambda given, fit=fit: jnp.sum(fit(*given) ** 2)))
        yield Case(f"jit: {name}", forward)
        yield Case(
            "its gradient by all inputs",
            partial(gradient, arguments),
            "its fit",
            own(forward),
            1 / 5,
        )


def _on_gpu():
    if jax.default_backend() != "gpu":
        raise Absent
    return jax.random.split(jax.random.key(0))


def G1():
    keys = _on_gpu()
    X = jax.random.normal(keys[0], (10_000_000, 100))
    y = X.sum(axis=1) + jax.random.normal(keys[1], (len(X),))
    yield Case(
        "linear, 10,000,000 × 100, float32",
        partial(_theta, X, y),
        "normal equations in JAX or PyTorch",
        partial(peers.gpu_normal_equations, X, y),
        1,
        linear_error(np.asarray(X), np.asarray(y)),
        budget=0.015,
        allowed=1e-3,
        comparable=lambda theta: theta[1:],
    )


def G2():
    keys = _on_gpu()
    x = 10 * jax.random.uniform(keys[0], (10_000_000,))
    y = jnp.sin(x) + 0.3 * jax.random.normal(keys[1], x.shape)

    @jax.jit
    @partial(jax.vmap, in_axes=(0, None, None))
    def plain(query, x, y):
        # The radius is taken as known from x's distribution, which flatters this peer.
        gap, radius = x - query, jnp.maximum(1.5, jnp.abs(query - 5) - 2)
        w = jaxreg.kernels.tricube(gap / radius)
        a, b, c, d, e = (jnp.sum(w * term) for term in (1, gap, gap**2, y, gap * y))
        return (c * d - b * e) / (a * c - b * b)

    yield Case(
        "LOESS at all of 10,000,000 points, float32",
        smooth(x, y, **LINE),
        "plain vmap (100 queries × 100,000)",
        timed(lambda: plain(x[:100], x, y), len(x) / 100),
        error=loess_error(x, y, checked=3, **LINE),
        budget=0.1,
        allowed=1e-2,
    )


_SPEED = (
    L1,
    L2,
    L3,
    L4,
    L5,
    L6,
    L7,
    L8,
    L9,
    L10,
    L11,
    S1,
    S2,
    S3,
    S4,
    R1,
    R2,
    R3,
    R4,
    R5,
    R6,
    R7,
    C1,
    C1_small,
    C1_linear,
    C2,
    C3,
    C4_small,
    C4,
    C4_large,
    G1,
    G2,
)
ROWS = {row.__name__: row for row in _SPEED} | losses.ROWS | maps.ROWS
EXTRA_ROWS = {row.__name__: row for row in (robust, grid, scaling, stream, traced)}
EXTRA_ROWS |= losses.EXTRA_ROWS | maps.EXTRA_ROWS | analysis.EXTRA_ROWS
