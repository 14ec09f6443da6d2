"""y and the weights are scaled once, on the way in, and results are scaled back on the way out."""

from collections.abc import Callable
from functools import partial, wraps
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg._frontend.placement import AnyArray, fetch, is_traced, namespace
from jaxreg._numerics import scale
from jaxreg._numerics.programs import program
from jaxreg._numerics.scale import Scaling


class Range(NamedTuple):
    """The least and the greatest value of each column; NaN if it has none."""

    least: AnyArray
    most: AnyArray

    def joined(self, other: Range | None) -> Range:
        if other is None:
            return self
        xp = namespace(*self, *other)
        return Range(xp.fmin(self.least, other.least), xp.fmax(self.most, other.most))


def on_either(function: Callable[..., Any], static: tuple[str, ...] = ()) -> Callable[..., Any]:
    """Run a function of `namespace` arrays as it is on the host, and as one program elsewhere."""
    compiled = program(*static)(function)

    @wraps(function)
    def run(*arguments: Any) -> Any:
        on_host = namespace(*jax.tree.leaves(arguments)) is np
        return function(*arguments) if on_host else compiled(*arguments)

    return run


def _down_columns(extreme: np.ufunc, values: np.ndarray) -> np.ndarray:
    # NumPy is slow along the long axis of a narrow matrix, so rows are first laid side by side.
    whole = len(values) // 256 * 256
    if whole and 1 < values.shape[1] < 64 and values.flags.c_contiguous:
        folded = extreme.reduce(values[:whole].reshape(-1, 256 * values.shape[1]))
        values = np.concatenate([folded.reshape(256, -1), values[whole:]])
    return extreme.reduce(values)  # type: ignore[no-any-return]


@on_either
def range_of(values: AnyArray, used: AnyArray | None) -> Range:
    """Of real values (n, columns), where they are `used` and not NaN."""
    xp = namespace(values, used)
    if used is not None and (xp is jnp or not used.all()):
        values = xp.where(used, values, np.nan)
    if xp is np:
        return Range(_down_columns(np.fmin, values), _down_columns(np.fmax, values))
    values = jax.lax.stop_gradient(values)
    return Range(jnp.nanmin(values, axis=0), jnp.nanmax(values, axis=0))


def _exponent(values: AnyArray) -> AnyArray:
    xp = namespace(values)
    finite = xp.where(xp.isfinite(values), values, 0)
    return np.frexp(finite)[1] if xp is np else scale.exponent_of(finite)


@partial(on_either, static=("dtype", "headroom"))
def y_exponent(extent: Range, dtype: np.dtype, headroom: float = 3 / 4) -> AnyArray:
    """(series,): the least shift that takes the largest |y| to a safe size; mostly none.

    `headroom` is the share of the dtype's positive exponents to leave above it.
    """
    xp, most = namespace(*extent), np.finfo(dtype).maxexp
    size = _exponent(xp.maximum(abs(extent.least), abs(extent.most)))
    return size - xp.minimum(xp.maximum(size, -most // 16), int(most * (1 - headroom)))


@partial(on_either, static=("dtype",))
def weight_exponent(extent: Range, dtype: np.dtype) -> AnyArray:
    """The shift that centres the positive weights on 1, as far as the heaviest allows."""
    lightest, heaviest = _exponent(extent.least), _exponent(extent.most)
    above = namespace(heaviest).minimum((heaviest - lightest) // 2, np.finfo(dtype).maxexp // 4)
    return heaviest - 1 - above


_ldexp_on_device = program()(scale.ldexp)


def ldexp(values: AnyArray, exponent: AnyArray) -> AnyArray:
    """values·2^exponent; on the host, the values themselves if that changes nothing."""
    if namespace(values, exponent) is jnp:
        return _ldexp_on_device(values, exponent)
    if not np.count_nonzero(exponent) and exponent.shape in ((), values.shape[-1:]):
        return values
    with np.errstate(over="ignore"):
        return np.ldexp(values, exponent)


def scaled_weights(
    weights: AnyArray, dtype: np.dtype, earlier: Range | None = None
) -> tuple[AnyArray, AnyArray, Range]:
    """Weights (n, 1 or series) near 1, their exponents and their range, with any `earlier` one."""
    if weights.dtype not in (np.float64, dtype):
        weights = weights.astype(dtype)
    extent = range_of(weights, weights > 0).joined(earlier)
    exponent = weight_exponent(extent, dtype)
    return ldexp(weights, -exponent), exponent, extent


class Scaled(NamedTuple):
    """A result in the solvers' units: values·2^exponent in the caller's."""

    values: AnyArray
    exponent: AnyArray
    # What it is accurate against, if a size too small for the dtype would make it misleading.
    size: AnyArray | None = None

    @classmethod
    def spread(cls, values: AnyArray, exponent: AnyArray) -> Scaled:
        """An error, a cost or the like, which must not round to zero."""
        return cls(values, exponent, values)

    @classmethod
    def sigma(cls, values: AnyArray, scaling: Scaling) -> Scaled:
        """The deviation (series,) of y at a weight of 1."""
        return cls.spread(*_with_root_of_weights(values, scaling))


@on_either
def _with_root_of_weights(values: AnyArray, scaling: Scaling) -> tuple[AnyArray, AnyArray]:
    odd = scaling.weights & 1 == 1
    values = namespace(values, odd).where(odd, values * 2**0.5, values)
    return values, scaling.y + (scaling.weights >> 1)


@partial(on_either, static=("axis",))
def outer_product(stderr: AnyArray, correlation: AnyArray, axis: int) -> Scaled:
    """A covariance, from errors along an axis (counted from the right) and their correlation."""
    xp, exponent = namespace(stderr), _exponent(stderr)
    known = ~xp.isnan(stderr)
    across, down = (partial(xp.expand_dims, axis=k) for k in (axis, axis - 1))
    mantissa = ldexp(xp.where(known, stderr, 0), -exponent)
    size, known = across(mantissa) * down(mantissa), across(known) & down(known)
    values = xp.where(known, size * xp.where(known, correlation, 0), np.nan)
    return Scaled(values, across(exponent) + down(exponent), size)


@on_either
def _restore(result: Scaled) -> tuple[AnyArray, AnyArray]:
    values = ldexp(result.values, result.exponent)
    xp = namespace(values)
    lost = xp.isinf(values)
    if result.size is not None:
        least = 1024 * np.finfo(values.dtype).smallest_subnormal
        size = values if result.size is result.values else ldexp(result.size, result.exponent)
        lost |= (abs(size) <= least) & (result.size != 0)
    any_lost = xp.count_nonzero(lost) > 0
    return xp.where(lost, np.nan, values) if xp is jnp or any_lost else values, any_lost


def restored(**results: Scaled) -> tuple[dict[str, AnyArray], list[str]]:
    """Results in the caller's units. What their dtype cannot hold is NaN, with a sentence on it."""
    found = {name: _restore(result) for name, result in results.items()}
    lost = [name for name, (_, flag) in found.items() if not is_traced(flag) and fetch(flag)]
    sentences = [out_of_range(lost, found[lost[0]][0].dtype)] if lost else []
    return {name: values for name, (values, _) in found.items()}, sentences


def out_of_range(names: list[str], dtype: np.dtype) -> str:
    wider = ", or use float64" if dtype == np.float32 else ""
    return (
        f"Some values of {', '.join(names)} are beyond the range of {dtype}, so they are NaN. "
        f"Put the data in other units{wider}."
    )
