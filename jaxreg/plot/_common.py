"""What all plots share: reading columns, labelling axes, and drawing points."""

from typing import Any, NamedTuple

import numpy as np
from matplotlib import dates
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.colors import LinearSegmentedColormap, LogNorm

# Importing pyplot chooses a backend, which callers with their own figure do not need.
lazy from matplotlib import pyplot

from jaxreg import LinearFit, LoessFit
from jaxreg._frontend import labels
from jaxreg._frontend.conversion import Unit
from jaxreg._frontend.data import read_like
from jaxreg._frontend.reading import Argument, read
lazy from jaxreg._frontend.formula.design import Formula

DATA, FIT, MARK = "#6b7f95", "#d1495b", "#1d2d44"
_MOST_DOTS = 20_000  # beyond this, crowded places are shaded instead
_CELLS = 200  # of that shading, along each axis
_DAY = 86_400


class Column(NamedTuple):
    """One variable, and the way between its values and positions along an axis."""

    name: Any
    values: np.ndarray  # (n,): counted from the unit's epoch; NaN where missing
    unit: Unit = Unit()

    def seconds(self) -> np.ndarray:
        """(n,): the numbers that a fit's coefficients refer to."""
        return self.values + self.unit.epoch

    def positions(self) -> np.ndarray:
        if not self.unit.kind.endswith("date"):
            return self.seconds()
        return self.seconds() / _DAY + dates.date2num(np.datetime64(0, "s"))

    def grid(self, count: int) -> Column:
        """Even steps from the least value to the greatest."""
        known = self.values[~np.isnan(self.values)]
        if not known.size:
            raise ValueError(f"Every value of {self.name!r} is missing: there is nothing to draw.")
        return self._replace(values=np.linspace(known.min(), known.max(), count))

    def label(self, axis: Axis) -> None:
        kind, zone = self.unit.kind, self.unit.zone
        note = " (seconds)" if kind == "time span" else "" if zone is None else f" ({zone})"
        axis.set_label_text(f"{self.name}{note}", parse_math=False)
        if kind.endswith("date"):
            axis.axis_date(zone)
            axis.set_major_locator(locator := dates.AutoDateLocator(zone, minticks=3, maxticks=7))
            axis.set_major_formatter(dates.ConciseDateFormatter(locator, zone))


def columns_of(data: Argument, name: str, count: int | None = None) -> list[Column]:
    """The columns of an argument, of which there must be `count` if given."""
    rows = np.asarray(data.values, float).reshape(len(data.values), -1).T
    if count not in (None, len(rows)):
        raise ValueError(f"This plot takes {count} column(s) of {name}, not {len(rows)}.")
    names = data.names or [f"{name}{j + 1}" if len(rows) > 1 else name for j in range(len(rows))]
    return [Column(names[j], row, data.units[j % len(data.units)]) for j, row in enumerate(rows)]


def formula_of(fit: LinearFit | LoessFit) -> Formula | None:
    if not isinstance(fit, LinearFit | LoessFit):
        raise TypeError(f"This plot takes a linear or a local fit, not a {type(fit).__name__}.")
    return fit._provenance.formula if isinstance(fit, LinearFit) else None


def read_rows(fit: LinearFit | LoessFit, x: Any, **others: Any) -> list[Argument]:
    """x in the fit's form, and then the other arguments, whose rows must pair with its own."""
    formula = formula_of(fit)
    x = x if formula is None else formula.build_query(x, None)[0]
    found = {"x": read_like(x, "x", fit._schema)} | {k: read(a, k) for k, a in others.items()}
    labels.require_same_rows({name: each.axes for name, each in found.items()})
    for name, each in found.items():
        if len(each.values) != len(found["x"].values):
            raise ValueError(
                f"x has {len(found['x'].values)} rows, but {name} has {len(each.values)}."
            )
    return list(found.values())


def read_with_offset(
    fit: LinearFit | LoessFit, x: Any, y: Any, offset: Any
) -> tuple[Argument, Argument, Any]:
    if (formula := formula_of(fit)) is not None:
        offset = formula.get_argument(x, offset, "offset")
        name = getattr(y, "name", "")
        # The formula's own column is drawn as the left side has it, such as in logarithms.
        if y is None or str(name) == formula.get_response_column():
            y = formula.build_response(x if y is None else {name: y})
    elif y is None:
        raise TypeError("This plot needs y too.")
    if offset is None:
        if fit._schema.has_offset:
            raise ValueError("This fit has an offset, so the plot needs the data's. Pass offset=.")
        x, y = read_rows(fit, x, y=y)
        return x, y, None
    x, y, offset = read_rows(fit, x, y=y, offset=offset)
    return x, y, columns_of(offset, "offset", 1)[0].seconds()


def as_query(fit: LinearFit | LoessFit, columns: list[Column]) -> Argument:
    """Columns that are in the fit's order and units, as a query."""
    values = np.column_stack([column.values for column in columns])
    return Argument(values, fit._schema.units, tabular=True)


def at_covariates(covariates: Any) -> dict[str, Any]:
    """The keyword, which only a local fit takes."""
    return {} if covariates is None else {"covariates": covariates}


def one_series(values: Any, length: int) -> np.ndarray:
    """(length,), from a fit's result for that many queries or steps."""
    if np.size(values) != length:
        raise ValueError("A plot shows one series, and this fit has several. Fit one on its own.")
    return np.asarray(values, float).reshape(length)


def axes_or_new(ax: Axes | None) -> Axes:
    if ax is not None:
        return ax
    return pyplot.subplots(layout="constrained")[1]


def panels_or_new(ax: Any, shape: tuple[int, int], size: tuple[float, float]) -> list[Axes]:
    count = shape[0] * shape[1]
    if ax is None:
        ax = pyplot.subplots(*shape, figsize=size, layout="constrained")[1]
    if np.size(ax) != count:
        raise ValueError(f"This plot has {count} panels, so give ax as {count} axes, or None.")
    return list(np.ravel(ax))


def _cell_indices(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The cell (n,) of each value, and the cells' edges (_CELLS + 1,)."""
    low, width = values.min(), np.ptp(values) or 1.0
    indices = np.minimum(((values - low) / width * _CELLS).astype(int), _CELLS - 1)
    return indices, np.linspace(low, low + width, _CELLS + 1)


def draw_points(ax: Axes, across: Column, up: Column, color: Any = DATA) -> Any:
    """Dots; among very many, shading where they crowd and still a dot for each lone one.

    Returns the colour, which is the axes' next if None is given.
    """
    x, y = across.positions(), up.positions()
    known = np.isfinite(x) & np.isfinite(y)
    x, y = x[known], y[known]
    size = float(np.clip(22 / max(len(x), 1) ** 0.3, 2, 6))
    (dots,) = ax.plot(
        [], [], "o", color=color, ms=size, mew=0, alpha=0.45, zorder=0.9, rasterized=size <= 2
    )
    color = dots.get_color()
    if len(x) > _MOST_DOTS:
        (column, x_edges), (row, y_edges) = _cell_indices(x), _cell_indices(y)
        counts = np.bincount(row * _CELLS + column, minlength=_CELLS**2).reshape(_CELLS, _CELLS)
        crowded = np.ma.masked_less(counts, 3)
        shades = LogNorm(3, max(int(counts.max()), 30))
        faint_to_full = LinearSegmentedColormap.from_list("density", [(color, 0.15), (color, 0.8)])
        mesh = ax.pcolormesh(
            x_edges, y_edges, crowded, cmap=faint_to_full, norm=shades, rasterized=True
        )
        # Keep the margins, so that the frame hides no extreme point.
        mesh.sticky_edges.x[:] = mesh.sticky_edges.y[:] = []
        lone = counts[row, column] < 3
        x, y = x[lone], y[lone]
    dots.set_data(x, y)
    ax.update_datalim(np.column_stack([x, y]))
    ax.autoscale_view()
    across.label(ax.xaxis)
    up.label(ax.yaxis)
    return color


def fit_scale(ax: Axes, values: np.ndarray) -> None:
    """A logarithmic y axis, if the values are positive and far enough apart to need one."""
    finite = values[np.isfinite(values)]
    if finite.size and 0 < finite.min() < finite.max() / 20:
        ax.set_yscale("log")
