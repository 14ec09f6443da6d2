"""Tables for the terminal and for notebooks."""

import html
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

import jax
import numpy as np
lazy import pandas as pd

from jaxreg._frontend.data import Schema
from jaxreg._frontend.placement import is_traced


def _cell(value: str | float) -> str:
    if not isinstance(value, str):
        return f"{value:.6g}"
    # A column name must not break the layout or drive the terminal.
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in value)


@dataclass(frozen=True)
class Table:
    """Rows whose first cell is a label, between a title and some notes."""

    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[str | float]]
    notes: Sequence[str] = ()

    def _cells(self) -> list[list[str]]:
        return [[_cell(value) for value in row] for row in (self.header, *self.rows)]

    def text(self) -> str:
        cells = self._cells()
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        lines = [
            "  ".join(
                [label.ljust(widths[0]), *map(str.rjust, values, widths[1:], strict=True)]
            ).rstrip()
            for label, *values in cells
        ]
        return "\n".join([_cell(self.title), *lines, *map(_cell, self.notes)])

    def html(self) -> str:
        def tagged(tag: str, texts: Sequence[str]) -> str:
            return "".join(f"<{tag}>{html.escape(_cell(text))}</{tag}>" for text in texts)

        header, *rows = self._cells()
        body = "".join(f"<tr>{tagged('td', row)}</tr>" for row in rows)
        # The classes stop notebooks from typesetting a name that holds dollar signs.
        return (
            '<div class="tex2jax_ignore mathjax_ignore"><table>'
            f"{tagged('caption', [self.title])}<tr>{tagged('th', header)}</tr>{body}"
            f"</table>{tagged('p', self.notes)}</div>"
        )

    def with_notes(self, *notes: str) -> Table:
        return replace(self, notes=[*self.notes, *notes])


def shown_series(shape: tuple[int, ...], most: int = 5) -> tuple[list[tuple[int, ...]], list[str]]:
    """The indices of the series to print, and a note on the rest."""
    rest = math.prod(shape) - most
    notes = [f"… and {rest:,} more series, which the members hold."] if rest > 0 else []
    return list(islice(np.ndindex(shape), most)), notes


def as_frame(index: Any, name: str, columns: Mapping[str, Any], schema: Schema) -> pd.DataFrame:
    """From columns (rows, *series). Several series are the outer level of the index."""
    shape = len(index), *schema.series
    if is_traced(columns) or any(np.shape(a) != shape for a in columns.values()):
        raise ValueError("A traced or batched result has no frame. Use its members.")
    if not isinstance(index, pd.MultiIndex) or schema.series:
        index = pd.Index(index, name=getattr(index, "name", None) or name, tupleize_cols=False)
    if schema.series:
        series = [schema.series_label(each) for each in np.ndindex(schema.series)]
        index = pd.MultiIndex.from_product([series, index], names=["series", index.name])
    flat = {label: np.moveaxis(np.asarray(a), 0, -1).ravel() for label, a in columns.items()}
    return pd.DataFrame(flat, index)


class Printable:
    """A summary that prints as its tables. `count` has the series' shape unless it is batched."""

    count: Any
    _schema: Any

    def _tables(self) -> list[Table]:
        raise NotImplementedError

    def _is_plain(self) -> bool:
        concrete = isinstance(self.count, jax.Array | np.ndarray | np.generic)
        return concrete and not is_traced(self) and self.count.shape == self._schema.series

    def __repr__(self) -> str:
        if not self._is_plain():
            return f"{type(self).__name__}(traced or batched)"
        return "\n\n".join(table.text() for table in self._tables())

    def _repr_html_(self) -> str | None:
        return "".join(table.html() for table in self._tables()) if self._is_plain() else None
