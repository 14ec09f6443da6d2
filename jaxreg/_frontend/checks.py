"""Errors for bad settings and bad values. Traced values cannot be checked here."""

import math
import operator
from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np

from jaxreg._frontend.placement import AnyArray, fetch, is_traced, namespace
from jaxreg._frontend.reading import read_numbers
from jaxreg._optim.descent import GradientDescent
from jaxreg._optim.selection import Select

MAX_ROWS = 2**30
MAX_COLUMNS = 20_000
MAX_DEGREE = 50
MAX_STEPS = 10**9
MAX_RECORDED = 2**29
MAX_CANDIDATES = 1000
MAX_OUTPUT = 2**33


def limit(count: int, most: int, what: str, remedy: str) -> None:
    if count > most:
        raise ValueError(f"{count:,} {what} are more than the limit of {most:,}. {remedy}")


def columns(count: int) -> None:
    limit(count, MAX_COLUMNS, "columns", "Select fewer, or check that X is not transposed.")


def recorded(values: int) -> None:
    limit(values, MAX_RECORDED, "values in a descent's path", "Lower max_steps.")


def output_size(shape: tuple[int, ...]) -> None:
    limit(math.prod(shape), MAX_OUTPUT, "values in one result", "Ask for fewer queries at once.")


def one_of(value: Any, name: str, allowed: Collection[str]) -> None:
    if not isinstance(value, str) or value not in allowed:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, allowed))}, not {value!r}.")


def flag(value: Any, name: str) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{name} must be True or False, not {value!r}.")
    return bool(value)


def whole(value: Any, name: str, least: int, most: int) -> int:
    if is_traced(value):
        raise TypeError(
            f"{name} sets the shape of the work, so it cannot be traced. Make it static."
        )
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer from {least} to {most:,}, not {value!r}.")
    if not least <= operator.index(value) <= most:
        raise ValueError(f"{name} must be from {least} to {most:,}, not {value}.")
    return operator.index(value)


def in_range(values: AnyArray, name: str, wanted: str, holds: Callable[[Any], Any]) -> None:
    if not is_traced(values):
        values = np.asarray(fetch(values), np.float64)
        bad = ~(np.isfinite(values) & holds(values))
        if bad.any():
            raise ValueError(f"{name} must be finite and {wanted}, not {values[bad].flat[0]}.")


def scalar(value: Any, name: str, wanted: str, holds: Callable[[Any], Any]) -> AnyArray:
    if type(value) is float and math.isfinite(value) and holds(value):
        return np.float64(value)
    if value is None or isinstance(value, str | bool):
        raise TypeError(f"{name} must be a number that is {wanted}, not {value!r}.")
    values = read_numbers(value, name).values
    if values.ndim:
        raise ValueError(
            f"{name} must be one number, not shape {values.shape}. Use jax.vmap for several."
        )
    in_range(values, name, wanted, holds)
    return values


def positive(value: Any, name: str) -> AnyArray:
    return scalar(value, name, "above 0", lambda v: v > 0)


def nonnegative(value: Any, name: str) -> AnyArray:
    return scalar(value, name, "at least 0", lambda v: v >= 0)


def level(value: Any) -> AnyArray:
    return scalar(value, "level", "between 0 and 1", lambda v: (v > 0) & (v < 1))


def drops_missing(missing: Any) -> bool:
    one_of(missing, "missing", ("raise", "drop"))
    return missing == "drop"


def selection(value: Any, name: str) -> Select | None:
    """The `Select` that a setting asks for, if any."""
    if isinstance(value, str):
        if value != "auto":
            spans = ", or a time span such as np.timedelta64(365, 'D')" * (name == "bandwidth")
            raise ValueError(f"{name} must be 'auto' or a number{spans}, not the text {value!r}.")
        return Select()
    if not isinstance(value, Select):
        return None
    one_of(value.criterion, "criterion", ("loocv", "gcv", "aicc"))
    if flag(value.per_series, "per_series") and name == "degree":
        raise ValueError("Series share a polynomial's degree. Leave per_series out, or loop.")
    if value.candidates is not None:
        if not hasattr(value.candidates, "__len__") or not len(value.candidates):
            raise ValueError(f"Select needs a list of at least one {name}, or None for a default.")
        limit(len(value.candidates), MAX_CANDIDATES, "candidates", "Search a coarser grid.")
    return value


def solver(value: Any) -> None:
    if value is None:
        return
    if not isinstance(value, GradientDescent):
        raise TypeError(f"solver must be None or a GradientDescent(), not {value!r}.")
    whole(value.max_steps, "max_steps", 0, MAX_STEPS)
    one_of(value.stop, "stop", ("gradient", "cost"))
    one_of(value.reduction, "reduction", ("mean", "sum"))
    flag(value.standardize, "standardize")
    flag(value.variance_reduction, "variance_reduction")
    if value.learning_rate is not None:
        positive(value.learning_rate, "learning_rate")
    if value.tol is not None:
        nonnegative(value.tol, "tol")
    if value.batch_size is not None:
        whole(value.batch_size, "batch_size", 1, 2**24)
    if not is_traced(value.seed):
        whole(value.seed, "seed", 0, 2**32 - 1)
    if value.optimizer is not None:
        if not (hasattr(value.optimizer, "init") and hasattr(value.optimizer, "update")):
            raise TypeError("optimizer must be an Optax optimiser, such as optax.adam(0.1).")
        if value.learning_rate is not None:
            raise ValueError(
                "Give the learning rate to the optimizer, and leave learning_rate out."
            )


def raise_if_any(bad: AnyArray, name: str, what: str, remedy: str) -> None:
    count, first = fetch((bad.sum(), bad.any(axis=1).argmax()))
    if count:
        raise ValueError(
            f"{name} has {count:,} {what} value(s), the first in row {first}. {remedy}"
        )


def raise_on_bad_values(
    arrays: Mapping[str, AnyArray], weights: AnyArray | None, missing: str | None
) -> None:
    """Name the first fault in concrete (n, ·) arrays. Rows of zero weight may hold anything.

    `missing` is None for a caller that has no such option to suggest.
    """
    remedy = "Remove those rows, or give them zero weight."
    if weights is not None:
        raise_if_any(weights < 0, "weights", "negative", "Weights are precisions: use 0 or more.")
        if not fetch((weights != 0).any()):
            raise ValueError("weights are all zero, which leaves no rows. Make some positive.")
        arrays = {**arrays, "weights": weights}
    for name, values in arrays.items():
        xp = namespace(values, weights)
        if xp is np and np.isfinite([values.min(), values.max()]).all():
            continue
        used = True if weights is None else weights != 0
        if weights is not None and name not in ("y", "weights", "offset"):
            used = xp.any(used, axis=1, keepdims=True)
        raise_if_any(xp.isinf(values) & used, name, "infinite", remedy)
        if missing != "drop":
            advice = "Pass missing='drop' to fit the other rows." if missing else remedy
            raise_if_any(xp.isnan(values) & used, name, "missing", advice)


def finite_query(values: AnyArray, name: str) -> None:
    """Queries are (m, p); missing ones are allowed."""
    if not is_traced(values) and values.size:
        remedy = "Use NaN for a query that should give NaN."
        infinite = namespace(values).isinf(values)
        if fetch(infinite.any()):
            raise_if_any(infinite, name, "infinite", remedy)


def unbatched(marker: AnyArray, method: str) -> None:
    """Refuse a method on a fit that came out of `vmap`; `marker` is a scalar leaf of it."""
    if marker.ndim:
        raise ValueError(
            f"This is a batch of fits, of shape {marker.shape}. Map the method over it: "
            f"jax.vmap(lambda fit: fit.{method})(fits)."
        )
