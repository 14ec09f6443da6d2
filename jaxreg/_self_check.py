"""Every cost and fit against `jaxreg.reference`, in each precision on each device."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array
from tqdm import tqdm

import jaxreg
from jaxreg import costs, losses, reference
from jaxreg._frontend.tables import Table

TOLERANCES = {"float32": 1e-4, "float64": 1e-9}
_SMALL, _LARGE = 200, 20_000  # rows: LOESS sums windows directly for one, and summarises the other
_THETA, _SIGMA, _RIDGE = np.array([0.5, -1.0, 2.0]), 1.5, 30.0


class Dataset(NamedTuple):
    """Test data, as NumPy arrays for the reference or JAX arrays for the device."""

    X: Any  # (n, 2)
    x: Any  # (n,): its first column
    y: Any  # (n,)
    weights: Any  # (n,)
    points: Any  # (m, 2): queries
    grid: Any  # (m,): their first column


class Check(NamedTuple):
    """One computation, done both ways. Each function gives one array for each of `names`."""

    names: tuple[str, ...]
    compute: Callable[[Dataset], Sequence[Array]]
    expect: Callable[[Dataset], Sequence[Any]]
    row_count: int = _SMALL


def _rows(count: int) -> Dataset:
    rng = np.random.default_rng(0)
    X, points = rng.uniform(0, 4, (count, 2)), rng.uniform(0, 4, (256, 2))
    y = np.sin(2 * X[:, 0]) + X[:, 0] + 0.5 * X[:, 1] + 0.2 * rng.standard_t(3, count)
    arrays = X, X[:, 0], y, rng.uniform(0.5, 2, count), points, points[:, 0]
    # Rounded once, so that both precisions and the reference see the same numbers.
    return Dataset(*(array.astype(np.float32).astype(np.float64) for array in arrays))


def _cost(
    name: str, arguments: Callable[[Dataset], tuple[Any, ...]], label: str = "", **settings: Any
) -> Check:
    """A cost with its gradient and Hessian, over theta and, for the likelihood, sigma."""
    has_sigma = name == "gaussian_nll"
    start = np.append(_THETA, _SIGMA) if has_sigma else _THETA

    def evaluate(function: Callable[..., Any], rows: Dataset, point: Any) -> Any:
        parameters = (point[:-1], point[-1]) if has_sigma else (point,)
        return function(*parameters, *arguments(rows), **settings)

    @jax.jit
    def compute(rows: Dataset) -> list[Array]:
        cost = partial(evaluate, getattr(costs, name), rows)
        point = jax.numpy.asarray(start, rows.y.dtype)
        return [f(point) for f in (cost, jax.grad(cost), jax.hessian(cost))]

    def expect(rows: Dataset) -> list[Any]:
        forms = (getattr(reference, name + suffix) for suffix in ("", "_gradient", "_hessian"))
        return [evaluate(form, rows, start) for form in forms]

    label = label or name
    return Check((label, f"{label}, gradient", f"{label}, Hessian"), compute, expect)


def _linear(
    name: str,
    fit: Callable[..., jaxreg.LinearFit],
    design: Callable[[Dataset], Any] = lambda rows: rows.X,
    ridge: float = 0.0,
) -> Check:
    return Check(
        (name,),
        lambda rows: [fit(rows, ridge=ridge).theta],
        lambda rows: [
            reference.fit_linear(design(rows), rows.y, weights=rows.weights, ridge=ridge)
        ],
    )


def _whole(rows: Dataset, **settings: Any) -> jaxreg.LinearFit:
    return jaxreg.fit_linear(rows.X, rows.y, weights=rows.weights, **settings)


def _cubic(rows: Dataset, **settings: Any) -> jaxreg.LinearFit:
    return jaxreg.fit_polynomial(rows.x, rows.y, 3, weights=rows.weights, **settings)


def _streamed(rows: Dataset, **settings: Any) -> jaxreg.LinearFit:
    halves = (jax.numpy.split(array, 2) for array in (rows.X, rows.y, rows.weights))
    return jaxreg.fit_linear_stream(zip(*halves, strict=True), progress=False, **settings)


def _loess(
    name: str, *, surface: bool = False, stderr: bool = False, count: int = _SMALL, **settings: Any
) -> Check:
    def data(rows: Dataset) -> tuple[Any, Any, Any]:
        return (rows.X, rows.y, rows.points) if surface else (rows.x, rows.y, rows.grid)

    def compute(rows: Dataset) -> list[Array]:
        x, y, query = data(rows)
        fit = jaxreg.fit_loess(x, y, **settings)
        return [fit.stderr(query) if stderr else fit.predict(query)]

    def expect(rows: Dataset) -> list[Any]:
        if stderr:
            return [reference.loess_statistics(*data(rows), **settings).stderr]
        return [reference.loess(*data(rows), **settings)]

    return Check((name,), compute, expect, count)


def _map(rows: Dataset) -> tuple[tuple[Any, ...], dict[str, Any]]:
    settings = {"covariates": rows.weights, "degree": 1, "span": 0.5, "metric": "great_circle"}
    return (20 * rows.X, rows.y, 20 * rows.X[:50]), settings


def _varying_coefficients(rows: Dataset) -> list[Array]:
    (x, y, query), settings = _map(rows)
    return [jaxreg.fit_loess(x, y, **settings).coefficients(query)]


_COEFFICIENTS = Check(
    ("coefficients, great circles",),
    _varying_coefficients,
    lambda rows: [reference.loess_coefficients(*_map(rows)[0], **_map(rows)[1]).coefficients],
)
_STL = Check(
    ("STL",),
    lambda rows: [jaxreg.fit_stl(rows.y, 10).seasonal],
    lambda rows: [reference.stl(rows.y, 10).seasonal],
)
_LOSSES = {
    "logistic": lambda y: (y > 3).astype(y.dtype),
    "poisson": lambda y: abs(y) // 1,
    "gamma": abs,
    losses.Huber(): lambda y: y,
    losses.Bisquare(): lambda y: y,
    losses.Quantile(0.8): lambda y: y,
}


def _of_loss(loss: Any, response: Callable[[Any], Any]) -> list[Check]:
    """Its cost, and its fits. At these queries, no two quantile fits tie within float32."""
    name = getattr(loss, "name", loss)

    def data(rows: Dataset) -> tuple[Any, ...]:
        return rows.X, response(rows.y), rows.weights

    def compute(rows: Dataset) -> list[Array]:
        X, y, weights = data(rows)
        local = jaxreg.fit_loess(rows.x, y, loss=loss, span=2.0, degree=1)
        return [
            jaxreg.fit_linear(X, y, loss=loss, weights=weights).theta,
            local.predict(rows.grid[:8], scale="link"),
        ]

    def expect(rows: Dataset) -> list[Any]:
        X, y, weights = data(rows)
        local = reference.local_fit(rows.x, y, rows.grid[:8], loss=loss, span=2.0, degree=1)
        return [reference.fit_linear(X, y, loss=loss, weights=weights), local]

    fits = Check((f"{name}, linear fit", f"{name}, local fit"), compute, expect)
    return [_cost("total", data, name, loss=loss, ridge=_RIDGE), fits]


CHECKS = {
    check.names[0]: check
    for check in (
        _cost("squared_error", lambda rows: (rows.X, rows.y, rows.weights), ridge=_RIDGE),
        _cost("gaussian_nll", lambda rows: (rows.X, rows.y, rows.weights)),
        _cost("local_squared_error", lambda rows: (rows.X, rows.y, rows.points[0], 0.75)),
        _linear("linear, direct", _whole),
        _linear("linear, ridge", _whole, ridge=_RIDGE),
        _linear("linear, descent", partial(_whole, solver=jaxreg.GradientDescent())),
        _linear("linear, stream", _streamed),
        _linear("polynomial", _cubic, lambda rows: rows.x[:, None] ** [1, 2, 3]),
        _loess("LOESS, span", span=0.3),
        _loess("LOESS, bandwidth", bandwidth=0.3, degree=1),
        _loess("LOESS, robust", span=0.3, robust_iters=2),
        _loess("LOESS, standard errors", span=0.3, stderr=True),
        _loess("LOESS, two predictors", span=0.5, surface=True),
        _loess(f"LOESS, {_LARGE:,} rows", span=0.3, count=_LARGE),
        _loess("LOESS, period", span=0.3, period=1.5),
        _COEFFICIENTS,
        _STL,
        *(check for each in _LOSSES.items() for check in _of_loss(*each)),
    )
}


def _devices() -> list[Any]:
    """This process's devices, and one CPU beside any accelerator."""
    devices = jax.local_devices()
    if devices[0].platform == "cpu":
        return devices
    try:
        return [*devices, jax.local_devices(backend="cpu")[0]]
    except RuntimeError:  # JAX_PLATFORMS leaves the CPU out
        return devices


def _errors(
    check: Check, rows: Dataset, expected: Sequence[Any], device: Any, dtype: str
) -> list[float]:
    """The largest error of each result, over the spread of its values (a lone value's size)."""
    with jax.enable_x64(dtype == "float64"), warnings.catch_warnings():
        warnings.simplefilter("error", jaxreg.FitWarning)
        results = check.compute(Dataset(*(jax.device_put(a.astype(dtype), device) for a in rows)))
    errors = []
    for result, right in zip(results, expected, strict=True):
        found = result.dtype.name, result.shape, result.devices()
        if found != (dtype, np.shape(right), {device}):
            raise TypeError(f"the result's dtype, shape and devices are {found}")
        errors.append(np.abs(np.asarray(result) - right).max() / (np.std(right) or np.abs(right)))
    return errors


def main(checks: Mapping[str, Check] = CHECKS, devices: Sequence[Any] | None = None) -> int:
    """Print the table, and return the exit status: 0 if every result matches, and 1 if not."""
    devices = devices or _devices()
    columns = list(product(devices, TOLERANCES))
    table, notes, failures = [], [], 0
    for name, check in tqdm(checks.items(), "Checking", leave=False, disable=None):
        rows = _rows(check.row_count)
        expected = check.expect(rows)
        lines = [[label] for label in check.names]
        for device, dtype in columns:
            try:
                errors = _errors(check, rows, expected, device, dtype)
            except Exception as error:  # one broken feature must not hide the state of the rest
                errors = [np.nan] * len(lines)
                notes.append(f"{name} on {device} in {dtype}: {type(error).__name__}: {error}")
            for line, size in zip(lines, errors, strict=True):
                matches = size <= TOLERANCES[dtype]
                failures += not matches
                line.append(f"{size:.1e} {'ok' if matches else 'FAILED'}")
        table += lines

    total = len(table) * len(columns)
    limits = " and ".join(f"{limit:.0e} in {dtype}" for dtype, limit in TOLERANCES.items())
    notes.append(f"Errors are relative to each result's spread. The limits are {limits}.")
    notes.append(f"{failures} of {total} FAILED." if failures else f"All {total} match.")
    kinds = ", ".join(dict.fromkeys(device.device_kind for device in devices))
    title = f"jaxreg against its NumPy reference, with JAX {jax.__version__} on {kinds}"
    header = ["", *(f"{device.platform}:{device.id} {dtype}" for device, dtype in columns)]
    print(Table(title, header, table, notes).text())
    return int(failures > 0)
