"""Reading `loss=`, and making y and the offset suit it."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from jaxreg._frontend import checks, sharding
from jaxreg._frontend.data import Data
from jaxreg._frontend.labels import Axis
from jaxreg._frontend.placement import AnyArray, fetch, is_traced, namespace
from jaxreg._frontend.reading import read_numbers
from jaxreg._frontend.settings import read_elementwise
from jaxreg._optim.losses import (
    Bisquare,
    Custom,
    Family,
    Gamma,
    Huber,
    Likelihood,
    Logistic,
    Poisson,
    Quantile,
    Robust,
    squared,
)
from jaxreg._optim.selection import Select

_NAMED = {
    "squared": None,
    "logistic": Logistic(),
    "poisson": Poisson(),
    "gamma": Gamma(),
    "huber": Huber(),
    "bisquare": Bisquare(),
}


@dataclass(frozen=True)
class Loss:
    """A loss of your own, with its inverse link.

    Args:
        function: An elementwise JAX function of (eta, y) with two derivatives.
        mean: A monotonic JAX function of eta, which gives predictions on the response's scale.
    """

    function: Callable[..., Any]
    mean: Callable[..., Any] | None = None

    def __call__(self, eta: Any, y: Any) -> Any:
        return self.function(eta, y)


def read_loss(loss: Any, solver: Any = None) -> Family | None:
    """None for squared error."""
    if isinstance(loss, str):
        if loss not in _NAMED:
            raise ValueError(
                f"loss, if text, must be one of {', '.join(map(repr, _NAMED))}, not {loss!r}. "
                "For a quantile, give jaxreg.losses.Quantile(tau)."
            )
        loss = _NAMED[loss]
    elif isinstance(loss, type):
        raise TypeError(f"loss is a class. Give an instance, such as {loss.__name__}().")
    elif loss is squared:
        return None
    elif not isinstance(loss, Family):
        function, mean = (loss.function, loss.mean) if isinstance(loss, Loss) else (loss, None)
        inverse_link = None if mean is None else read_elementwise(mean, "mean", "eta")
        return Custom(read_elementwise(function, "loss", "(eta, y)"), inverse_link)
    if isinstance(loss, Robust):
        return replace(loss, k=checks.positive(loss.k, "k"))  # type: ignore[type-var]
    if not isinstance(loss, Quantile):
        return loss  # type: ignore[no-any-return]
    if solver is not None:
        raise ValueError(
            "The check loss has a kink at its minimum, where no descent can stop. Leave solver out."
        )
    tau = read_numbers(loss.tau, "tau").values
    if tau.ndim > 1 or not tau.size:
        raise ValueError(f"tau has shape {tau.shape}. Give one number, or a list of some.")
    checks.in_range(tau, "tau", "between 0 and 1", lambda t: (t > 0) & (t < 1))
    return Quantile(tau)


def needs_raw_y(loss: Family | None, solver: Any) -> bool:
    """Only a loss of the residual alone allows y to be shifted and scaled."""
    return loss is not None and (not loss.equivariance or solver is not None)


def check_criterion(loss: Family | None, select: Select | None) -> None:
    if loss is not None and select is not None and select.criterion != "loocv":
        raise ValueError(
            f"{select.criterion!r} is defined for squared error. Use 'loocv' with this loss."
        )


def check_interval(loss: Family | None, kind: str) -> None:
    if kind == "prediction" and loss is not None:
        raise ValueError(
            "Only squared error says how new points scatter. Use kind='confidence', or fit "
            "losses.Quantile([0.025, 0.975])."
        )


def _in_domain(data: Data, loss: Likelihood, missing: str) -> Data:
    """Traced values outside the domain become infinite, which makes their series INVALID."""
    y, xp = data.y, namespace(data.y)
    if data.place.traced:
        return data._replace(y=xp.where(loss.allows(y) | xp.isnan(y), y, np.inf))
    if not fetch(loss.allows(y.min()) & loss.allows(y.max())):
        outside = ~(loss.allows(y) | xp.isnan(y)) & (data.weights is None or data.weights != 0)
        if missing == "drop":
            outside &= ~namespace(data.x).isnan(data.x).any(axis=1, keepdims=True)
        checks.raise_if_any(
            outside, "y", "out-of-range", f"The {loss.name} loss needs y {loss.domain}."
        )
    return data


def _with_offset(data: Data, loss: Family | None, missing: str) -> Data:
    """A row whose offset is missing or infinite is like one with such a y."""
    y, offset, place = data.y, data.offset, data.place
    assert offset is not None
    xp = namespace(y, offset)
    if not is_traced(offset, data.weights):
        checks.raise_on_bad_values({"offset": offset}, data.weights, missing)
    if loss is None or loss.equivariance:
        with np.errstate(invalid="ignore"):
            return data._replace(y=y - offset.astype(place.dtype), offset=None, y_with_offset=y)
    finite = xp.isfinite(offset)
    if is_traced(finite) or not fetch(finite.all()):
        y, offset = xp.where(finite, y, offset), xp.where(finite, offset, 0)
    return data._replace(y=y, offset=offset.astype(place.dtype))


def _for_each_level(data: Data, tau: AnyArray) -> tuple[Data, Quantile]:
    """Each series once for every quantile."""
    (rows, series), schema, xp = data.y.shape, data.schema, namespace(tau)
    levels = xp.tile(data.place.number(tau), series)
    valid = (levels > 0) & (levels < 1)

    def checked(y: AnyArray) -> AnyArray:
        return xp.where(valid, y, np.inf) if is_traced(tau) else y

    loss = Quantile(xp.where(valid, levels, 0.5))
    if not tau.ndim:
        return data._replace(y=checked(data.y)), loss

    def repeated(values: AnyArray) -> AnyArray:
        each = namespace(values).broadcast_to(values[..., None], (rows, series, len(tau)))
        return sharding.regroup(each, (1, 2), ((rows,), (series * len(tau),)))

    own_weights = data.weights is not None and data.weights.shape[1] > 1
    axes = schema.series_axes or (Axis(),) * len(schema.series)
    names = None if is_traced(tau) else tuple(f"quantile {t:g}" for t in fetch(tau))
    units = (
        data.y_units if len(data.y_units) == 1 else sum(((u,) * len(tau) for u in data.y_units), ())
    )
    return data._replace(
        y=checked(repeated(data.y)),
        weights=repeated(data.weights) if own_weights else data.weights,
        schema=schema._replace(
            series=(*schema.series, len(tau)), series_axes=(*axes, Axis(labels=names))
        ),
        y_units=units,
    ), loss


def suited(data: Data, loss: Family | None, missing: str) -> tuple[Data, Family | None]:
    """Checked data, and the loss in its precision. A loss of the residual has y less the offset."""
    if loss is None and data.offset is None:
        return data, None
    with data.place.scope():
        if not data.place.traced:
            checks.raise_on_bad_values({"y": data.y}, data.weights, missing)
        if isinstance(loss, Likelihood):
            data = _in_domain(data, loss, missing)
        if data.offset is not None:
            data = _with_offset(data, loss, missing)
        if isinstance(loss, Robust):
            k = data.place.number(loss.k)
            return data, replace(loss, k=namespace(k).where(k > 0, k, np.nan))  # type: ignore[type-var]
        return _for_each_level(data, loss.tau) if isinstance(loss, Quantile) else (data, loss)
