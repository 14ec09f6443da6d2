"""Every loss, with its derivatives by hand, and the fits that minimise it.

``loss`` is a name, or a `Huber`, `Bisquare` or `Quantile` of `jaxreg.losses`, of which only the
setting is read.
"""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from jaxreg.reference._loess import read_queries, smoother_of
from jaxreg.reference._rows import Floats, Kernel, as_columns, floats, weights_or_ones, with_ones
from jaxreg.reference._squared import least_squares

_DEFAULT_K = {"huber": 1.345, "bisquare": 4.685}


def _name(loss: Any) -> str:
    return (
        loss if isinstance(loss, str) else getattr(loss, "name", loss.__class__.__name__)
    ).lower()


def _derivatives(loss: Any, eta: Floats, y: Floats, scale: Any = 1.0) -> tuple[Floats, ...]:
    """The loss and its first two derivatives by eta."""
    name, r = _name(loss), eta - y
    k = getattr(loss, "k", _DEFAULT_K.get(name, 0)) * scale
    if name == "squared":
        return r**2 / 2, r, np.ones_like(r)
    if name == "logistic":
        up, down = np.logaddexp(0, eta), np.logaddexp(0, -eta)
        return up - y * eta, np.exp(-down) - y, np.exp(-up - down)
    if name == "poisson":
        return np.exp(eta) - y * eta, np.exp(eta) - y, np.exp(eta)
    if name == "gamma":
        return y * np.exp(-eta) + eta, 1 - y * np.exp(-eta), y * np.exp(-eta)
    if name == "huber":
        slope = np.clip(r, -k, k)
        return slope * (r - slope / 2), slope, floats(np.abs(r) <= k)
    if name == "bisquare":
        u = np.minimum((r / k) ** 2, 1)
        return k**2 / 6 * (1 - (1 - u) ** 3), r * (1 - u) ** 2, (1 - u) * (1 - 5 * u)
    if name == "quantile":
        slope = (r > 0) - loss.tau
        return slope * r, slope, np.zeros_like(r)
    raise ValueError(f"there is no closed form for the loss {loss!r}")


def _rows(X: ArrayLike, y: ArrayLike, weights: Any, offset: Any, intercept: bool) -> list[Floats]:
    """The design, y, the weights and the offset, without the rows of zero weight."""
    X = as_columns(X)
    w, offset = weights_or_ones(weights, len(X)), np.zeros(len(X)) if offset is None else offset
    return [floats(a)[w != 0] for a in (with_ones(X) if intercept else X, y, w, offset)]


def _expansion(
    theta: ArrayLike,
    X: ArrayLike,
    y: ArrayLike,
    weights: ArrayLike | None = None,
    *,
    loss: Any = "squared",
    offset: ArrayLike | None = None,
    intercept: bool = True,
    ridge: float = 0.0,
    reduction: str = "mean",
    sigma: float = 1.0,
) -> list[Floats]:
    (A, y, w, offset), theta = _rows(X, y, weights, offset, intercept), floats(theta)
    value, slope, curvature = _derivatives(loss, A @ theta + offset, y, sigma / np.sqrt(w))
    penalty = ridge * (np.arange(len(theta)) >= intercept)
    sums = (
        w @ value + penalty @ theta**2 / 2,
        A.T @ (w * slope) + penalty * theta,
        A.T * (w * curvature) @ A + np.diag(penalty),
    )
    return [each / {"mean": w.sum(), "sum": 1.0}[reduction] for each in sums]


def total(*arguments: Any, **settings: Any) -> float:
    """The cost J, with the arguments of `jaxreg.costs.total`."""
    return float(_expansion(*arguments, **settings)[0])


def total_gradient(*arguments: Any, **settings: Any) -> Floats:
    """The gradient of `total`, ``(k,)`` for a ``theta`` of ``(k,)``."""
    return _expansion(*arguments, **settings)[1]


def total_hessian(*arguments: Any, **settings: Any) -> Floats:
    """The Hessian of `total`, ``(k, k)``."""
    return _expansion(*arguments, **settings)[2]


def _weighted_solve(A: Floats, y: Floats, w: Floats, penalty: Floats) -> Floats:
    design = np.vstack([np.sqrt(w)[:, None] * A, np.diag(np.sqrt(penalty))])
    lengths = np.linalg.norm(design, axis=0)
    return np.linalg.lstsq(design / lengths, np.append(np.sqrt(w) * y, 0 * penalty))[0] / lengths


def _likelihood(
    loss: Any, A: Floats, y: Floats, w: Floats, offset: Floats, penalty: Floats
) -> Floats:
    """Newton's method, as reweighted least squares with step halving."""
    mean = np.average(y, weights=w)
    level = np.log(mean / (1 - mean) if _name(loss) == "logistic" else mean)
    theta = _weighted_solve(A, level - offset, w, penalty)

    def cost(theta: Floats) -> float:
        with np.errstate(over="ignore"):
            return float(w @ _derivatives(loss, A @ theta + offset, y)[0] + penalty @ theta**2 / 2)

    for _ in range(100):
        _, slope, curvature = _derivatives(loss, A @ theta + offset, y)
        step = _weighted_solve(A, A @ theta - slope / curvature, w * curvature, penalty) - theta
        while not cost(theta + step) <= cost(theta) + 1e-9 * (w.sum() + abs(cost(theta))):
            step /= 2
        theta = theta + step
        if np.abs(A @ step).max() < 1e-11:
            break
    return theta


def _median(values: Floats, counts: Floats) -> float:
    order = np.argsort(values)
    reached, place = np.cumsum(counts[order]), (counts.sum() - 1) / 2
    lower = np.searchsorted(reached, np.floor(place) + 1)
    part = place % 1 * (reached[lower] == np.floor(place) + 1)
    return float(np.interp(lower + part, np.arange(len(order)), values[order]))


def _robust(loss: Any, A: Floats, y: Floats, w: Floats, counts: Floats, penalty: Floats) -> Floats:
    """Reweighted least squares, with the scale taken anew each time."""
    theta = _weighted_solve(A, y, w * counts, penalty)
    for phase in ["huber"] * (_name(loss) == "bisquare") + [loss]:
        for _ in range(2000):
            r = np.sqrt(w) * (A @ theta - y)
            scale = _median(np.abs(r), counts) / 0.6745
            shares = np.divide(
                _derivatives(phase, r, 0 * r, scale)[1], r, np.ones_like(r), where=r != 0
            )
            last, theta = theta, _weighted_solve(A, y, w * counts * shares, penalty)
            if np.abs(A @ (theta - last)).max() < 1e-13 * scale:
                break
    return theta


def _quantile(tau: float, A: Floats, y: Floats, w: Floats) -> Floats:
    """The simplex method: along edges, from vertex to vertex. A tiny shift of y breaks ties."""
    size = np.median(np.abs(y[y != 0])) if y.any() else 1.0
    shifted = y + 1e-11 * size * np.random.default_rng(0).normal(size=len(y))
    basis: list[int] = []
    for row in range(len(y)):
        if len(basis) < A.shape[1] and np.linalg.matrix_rank(A[[*basis, row]]) > len(basis):
            basis.append(row)
    while True:
        # Column j moves the fit at the j-th row of the basis, and keeps it on the others.
        edges = A @ np.linalg.inv(A[basis])
        r = shifted - edges @ shifted[basis]
        r[basis] = 0
        pulls = (w * np.where(r < 0, 1 - tau, -tau) * (r != 0)) @ edges
        slopes = np.stack([pulls + w[basis] * (1 - tau), w[basis] * tau - pulls])
        side, j = np.unravel_index(slopes.argmin(), slopes.shape)
        if slopes[side, j] > -1e-12 * w.sum():
            break
        rates = edges[:, j] * (1 - 2 * side)
        ahead = np.flatnonzero(r * rates > 0)
        ahead = ahead[np.argsort(r[ahead] / rates[ahead])]
        basis[j] = ahead[np.argmax(slopes[side, j] + np.cumsum((w * np.abs(rates))[ahead]) >= 0)]
    return floats(np.linalg.solve(A[basis], y[basis]))


def _minimum(loss: Any, rows: list[Floats], kernel: Floats, penalty: Floats) -> Floats:
    (A, y, w, offset), name = rows, _name(loss)
    if name == "squared":
        return _weighted_solve(A, y - offset, w * kernel, penalty)
    if name in _DEFAULT_K:
        return _robust(loss, A, y - offset, w, kernel / kernel.max(), penalty)
    if name != "quantile":
        return _likelihood(loss, A, y, w * kernel, offset, penalty)
    if penalty.any():
        raise ValueError("there is no closed form for a quantile with a ridge")
    return _quantile(loss.tau, A, y - offset, w * kernel)


def fit_linear(
    X: ArrayLike,
    y: ArrayLike,
    *,
    loss: Any = "squared",
    weights: ArrayLike | None = None,
    offset: ArrayLike | None = None,
    intercept: bool = True,
    ridge: float = 0.0,
) -> Floats:
    """The ``theta`` that minimises `total`, ``(p + intercept, *series)``.

    For squared error, ``y`` is ``(n, *series)``, and ``weights`` is ``(n,)`` or has y's shape.
    With dependent columns, the coefficients have the least norm once the columns are centred (if
    there is an intercept) and scaled to the same weighted norm. A series with no rows gives NaN.

    Other losses take one series, and need a single, finite minimum.
    """
    if _name(loss) == "squared":
        y = floats(y) if offset is None else (floats(y).T - floats(offset).T).T
        return least_squares(X, y, weights=weights, intercept=intercept, ridge=ridge)
    rows = _rows(X, y, weights, offset, intercept)
    penalty = floats(ridge * (np.arange(rows[0].shape[1]) >= intercept))
    return _minimum(loss, rows, np.ones_like(rows[1]), penalty)


def local_fit(
    x: ArrayLike,
    y: ArrayLike,
    query: ArrayLike | None = None,
    *,
    loss: Any,
    span: float | None = None,
    bandwidth: ArrayLike | None = None,
    degree: int = 2,
    kernel: Kernel | None = None,
    weights: ArrayLike | None = None,
    offset: ArrayLike | None = None,
    normalize: bool = True,
    metric: str = "euclidean",
    period: Any = None,
    covariates: ArrayLike | None = None,
    query_covariates: ArrayLike | None = None,
) -> Floats:
    """Eta at each query, without the offset, for any loss. The settings are those of `loess`.

    Every window must have a single, finite minimum.
    """
    smoother, _ = smoother_of(
        x, span, bandwidth, degree, kernel, weights, normalize, metric, period, covariates
    )
    points, shape = read_queries(x, query, degree, 0, covariates, query_covariates)
    _, *rows = _rows(x, y, weights, offset, False)

    def at(point: Floats) -> float:
        closeness = smoother.window(point, np.ones_like(smoother.w)) / smoother.w
        near = closeness > 1e-30 * closeness.max()
        design = smoother.build_design(smoother.points[near], (closeness * smoother.w)[near], point)
        centred = design.x - design.point
        A = np.column_stack([np.prod(centred[:, term], axis=1) for term in design.terms])
        problem = [A, *(a[near] for a in rows)]
        return _minimum(loss, problem, closeness[near], np.zeros(A.shape[1]))[0]

    return np.reshape([at(point) for point in points], shape)
