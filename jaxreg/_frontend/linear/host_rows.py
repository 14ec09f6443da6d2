"""Host arrays, sent to the device a piece at a time, so that X is never copied whole."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg._frontend.placement import in_parallel, padded, reduce_in_pairs
from jaxreg._frontend.report import with_progress
from jaxreg._linear.rows import (
    SAMPLED_ROWS,
    Buffer,
    Combine,
    Rows,
    Source,
    block_length,
    every_so_often,
)
from jaxreg._numerics import tiles
from jaxreg._numerics.programs import program

_ALIGNMENT = 64


@program()
def _add[Tree](a: Tree, b: Tree) -> Tree:
    return jax.tree.map(jnp.add, a, b)


def _cut(rows: Rows, start: int, length: int, dtype: np.dtype) -> Rows:
    """Rows from start on, filled up to length with rows of no weight."""
    piece = rows.cut(lambda a: padded(np.asarray(a[start : start + length], dtype), length))
    if piece.weights is not None:
        return piece
    return replace(piece, weights=padded(np.ones(min(len(rows.y) - start, length), bool), length))


def _as_buffer(x: np.ndarray, start: int, piece: np.ndarray) -> Buffer:
    """A piece of x, from row start on, in the form that reaches the device soonest."""
    if x.strides[0] < x.strides[1]:
        return Buffer(piece.T, None, piece.shape)
    # A CPU device shares memory that is aligned, so the view starts a few values early.
    room, skip = _ALIGNMENT // piece.itemsize, piece.ctypes.data % _ALIGNMENT // piece.itemsize
    first = start * x.shape[1] - skip
    if x.flags.c_contiguous and x.dtype == piece.dtype and 0 <= first <= x.size - piece.size - room:
        values = x.reshape(-1)[first : first + piece.size + room]
    else:
        values, skip = padded(piece.reshape(-1), piece.size + room), 0
    return Buffer(values, np.int32(skip), piece.shape)


@dataclass(frozen=True)
class Pieces:
    rows: Rows  # of NumPy arrays, in any dtype and memory order
    length: int
    dtype: np.dtype

    def map[Tree](self, function: Callable[[Rows], Tree]) -> Iterable[Tree]:
        """The last piece overlaps the one before, and gives the shared rows no weight."""

        def of_piece(start: int) -> Tree:
            first = min(start, len(self.rows.y) - self.length)
            piece = _cut(self.rows, first, self.length, self.dtype)
            assert piece.weights is not None
            weights = padded(piece.weights[start - first :][::-1], self.length)[::-1]
            return function(
                replace(piece, x=_as_buffer(self.rows.x, first, piece.x), weights=weights)
            )

        starts = range(0, len(self.rows.y), self.length)
        # Starting threads takes longer than a pass over little data.
        mapper: Any = in_parallel if self.rows.x.size > 2**18 else map
        return with_progress(mapper(of_piece, starts), "rows", total=len(starts))

    def fold[Tree](
        self, visit: Callable[..., Tree], *given: Any, combine: Combine | None = None
    ) -> Tree:
        parts = self.map(lambda piece: piece.fold(visit, *given, combine=combine))
        return reduce_in_pairs(combine or _add, parts)

    def sample(self) -> Rows:
        return _cut(every_so_often(self.rows), 0, SAMPLED_ROWS, self.dtype)

    def resident(self) -> Rows:
        return _cut(self.rows, 0, len(self.rows.y), self.dtype)


@dataclass(frozen=True)
class Padded(Pieces):
    """Small data is one piece, filled up to a length that other data shares."""

    def fold[Tree](
        self, visit: Callable[..., Tree], *given: Any, combine: Combine | None = None
    ) -> Tree:
        return self.resident().fold(visit, *given, combine=combine)

    def resident(self) -> Rows:
        return _cut(self.rows, 0, self.length, self.dtype)


def rows_of(source: Source) -> Rows:
    """All rows where they lie, without padding."""
    return source.rows if isinstance(source, Pieces) else source.resident()


def from_host(rows: Rows, dtype: np.dtype) -> Pieces:
    count, width = len(rows.y), rows.x.shape[1] + rows.y.shape[1]
    shared, most = max(tiles.capacity(count), 256), tiles.sizes().piece
    if shared * width <= most // 16:
        return Padded(rows, shared, dtype)
    # Several pieces keep all threads busy, and make the overlap and the copied ends small.
    # Those that must be copied are shorter, to stay in cache.
    values = min(
        max(count * width // 6, most // 8), most if rows.x.flags.c_contiguous else most // 2
    )
    length = block_length(width, values, 4096 if count > 32768 else 1024)
    while length > count > 256:
        length //= 2
    # A length of 2^k would put the same row of all Fortran-ordered columns in one cache set.
    return Pieces(rows, min(length - 8, count), dtype)
