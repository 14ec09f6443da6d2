"""The statistics of a LOESS fit, as members and as a table."""

from dataclasses import field
from typing import Any

import numpy as np
from jax import Array

from jaxreg._frontend import report
from jaxreg._frontend.data import Schema
from jaxreg._frontend.deviance import NAMES, Deviances, taken_from
from jaxreg._frontend.placement import Placement, namespace
from jaxreg._frontend.scaling import Scaled
from jaxreg._frontend.tables import Printable, Table, shown_series
from jaxreg._local.metrics import Periodic, Sphere
from jaxreg._local.sample import Method, Sample
from jaxreg._numerics.arrays import STATIC, pytree


def size_text(size: Any, method: Method, schema: Schema, between: str) -> str:
    if size is None:
        return f"a {'span' if method.by_span else 'bandwidth'} for each series"
    size = np.asarray(size)
    if method.by_span:
        return f"span{between}{size:.4g}"
    if isinstance(method.metric, Sphere):
        return f"bandwidth{between}{size[0]:.4g} km"
    return f"bandwidth{between}{', '.join(schema.size_texts(size))}"


def settings_text(method: Method, schema: Schema) -> str:
    """The metric and the covariates, each after a comma, if there are any."""
    text = ", great circles" * isinstance(method.metric, Sphere)
    if isinstance(method.metric, Periodic):
        periods = schema.size_texts(np.asarray(method.metric.periods))
        each = (periods[j] if j in method.metric.axes else "none" for j in range(schema.width))
        text = f", period {' by '.join(each)}"
    if schema.covariates is not None:
        text += f", covariates {' + '.join(schema.covariates.labels())}"
    return text


@pytree
class LoessSummary(Printable, Deviances):
    """R's statistics for a LOESS fit, with L its hat matrix. Each has the series' shape.

    A member that has no meaning for the loss is None. A likelihood's L is that of its last
    weighted least-squares step, and a robust loss's `sigma` is the scale of all residuals.
    """

    sigma: Array  # the residual standard error
    df_resid: Array  # the degrees of freedom of an interval's t quantile
    enp: Array  # the equivalent number of parameters, tr L·Lᵀ
    trace_hat: Array  # tr L
    count: Array  # rows in use
    _deviances: dict[str, Scaled]
    _size: Array | None  # None if each series has its own
    _method: Method
    _robust: bool = field(metadata=STATIC)
    _schema: Schema = field(metadata=STATIC)

    def _tables(self) -> list[Table]:
        method, schema = self._method, self._schema
        shown, notes = shown_series(schema.series)
        names = ["sigma", *NAMES * (method.loss is not None), "df_resid", "enp", "trace_hat"]
        names = [name for name in names if getattr(self, name) is not None]
        members = [np.asarray(getattr(self, name)) for name in names]
        rows = [
            [schema.series_label(index) if index else "y", f"{self.count[index]:,.0f}"]
            + [member[index] for member in members]
            for index in shown
        ]
        title = (
            f"LOESS on {', '.join(schema.labels())}: "
            f"{size_text(self._size, method, schema, ' ')}, degree {method.degree}, "
            f"{method.kernel.name} kernel{settings_text(method, schema)}"
            f"{', robust' * self._robust}{f', {method.loss.name} loss' if method.loss else ''}"
        )
        header = ["", "rows", *names]
        return [Table(title, header, rows, [*schema.time_notes(), *notes])]


def summarise(
    sample: Sample, members: dict[str, Any], exponent: Any, schema: Schema, place: Placement
) -> LoessSummary:
    """From members (series,) in the solvers' units, whose deviances are over 2^exponent too."""
    xp = namespace(sample.y)
    count = (sample.weights > 0).sum(axis=0).astype(place.dtype) + 0 * sample.y_origin
    members = members | {"count": count}
    if "sigma" in members:
        (members["sigma"],) = report.restore(sigma=Scaled.sigma(members["sigma"], sample.scaling))
    members = {name: xp.where(sample.status != 0, np.nan, a) for name, a in members.items()}
    exponent = exponent + 2 * sample.y_exponent + sample.weight_exponent
    deviances = taken_from(members, sample.method.loss, exponent, schema.series)
    shaped: Any = dict.fromkeys(["sigma", "df_resid", "enp", "trace_hat"])
    shaped |= {name: values.reshape(schema.series) for name, values in members.items()}
    settings = {
        "_size": sample.size if sample.sizes is None else None,
        "_method": sample.method,
        "_robust": sample.robust is not None,
    }
    return place.keep(LoessSummary(**shaped | settings, _deviances=deviances, _schema=schema))
