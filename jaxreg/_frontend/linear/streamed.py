"""The cost of one series on host rows, which go to the device a piece at a time at every pass."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any, NamedTuple, Self

import jax
import numpy as np
from jax import Array

from jaxreg._frontend.linear.host_rows import Pieces
from jaxreg._linear.any_loss import Frame, problem_of
from jaxreg._linear.rows import Rows
from jaxreg._numerics.programs import program
from jaxreg._optim.cost import Problem
from jaxreg._optim.objective import Passes


class Reading(NamedTuple):
    """How rows become a `Problem`."""

    frame: Frame
    loss: Any
    # The frame's root, if the columns are so well conditioned that their sums may be whitened
    # in place of every row.
    late_root: Array | None
    stretch: Array | None = None

    def of(self, rows: Rows) -> Problem:
        problem = problem_of(rows, self.frame, self.loss)
        y, offset = jax.tree.map(lambda a: a[:, 0], (problem.y, problem.offset))
        problem = problem._replace(y=y, offset=offset, matrix=self.late_root)
        problem = problem.in_coordinates(self.frame.root) if self.late_root is None else problem
        return problem if self.stretch is None else problem.stretched(self.stretch)


def _visit(function: Callable[..., Any], block: Rows, reading: Reading, given: Any) -> Any:
    return function(reading.of(block), *given)


@cache
def _visitor(function: Callable[..., Any]) -> Callable[..., Any]:
    return partial(_visit, function)


@program("function", effort="threaded")
def _sum(piece: Rows, reading: Reading, given: Any, function: Callable[..., Any]) -> Any:
    return piece.fold(_visitor(function), reading, given)


@program("function", effort="threaded")
def _each(piece: Rows, reading: Reading, given: Any, function: Callable[..., Any]) -> Any:
    return piece.each(_visitor(function), reading, given)


@program(effort="usual")
def _problem(rows: Rows, reading: Reading) -> Problem:
    return reading._replace(late_root=None).of(rows)


@dataclass(frozen=True)
class Streamed(Passes):
    pieces: Pieces
    reading: Reading
    ridge: Problem | None
    unused: Any

    @property
    def loss(self) -> Any:
        return self.reading.loss

    @property
    def row_count(self) -> int:
        return len(self.pieces.rows.y)

    def sum_rows(self, function: Callable[..., Any], *given: Any) -> Any:
        parts = self.pieces.map(lambda piece: _sum(piece, self.reading, given, function))
        return jax.tree.map(lambda *a: np.sum(a, axis=0, dtype=float).astype(a[0].dtype), *parts)

    def each_row(self, function: Callable[..., Any], *given: Any) -> Any:
        def joined(*parts: Any) -> np.ndarray:
            shared = len(parts) * self.pieces.length - self.row_count
            return np.concatenate([*parts[:-1], np.asarray(parts[-1])[shared:]])

        parts = self.pieces.map(lambda piece: _each(piece, self.reading, given, function))
        return jax.device_put(jax.tree.map(joined, *parts))

    def take(self, rows: Array) -> Problem:
        chosen = self.pieces.rows.cut(lambda a: np.asarray(a[np.asarray(rows)], self.pieces.dtype))
        return _problem(chosen, self.reading)

    def stretched(self, matrix: Array) -> Self:
        ridge = self.ridge and self.ridge.in_coordinates(matrix)
        return replace(self, reading=self.reading._replace(stretch=matrix), ridge=ridge)

    def only(self, chosen: Array) -> Self:
        rows, mask = self.pieces.rows, np.asarray(chosen)
        weights: Any = mask if rows.weights is None else np.where(mask, rows.weights, 0)
        return replace(self, pieces=replace(self.pieces, rows=replace(rows, weights=weights)))
