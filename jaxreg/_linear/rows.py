"""Passes over the data: block by block on a device, and across the devices of a mesh."""

from collections.abc import Callable
from dataclasses import field, replace
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxreg import _jax
from jaxreg._linear.basis import Basis
from jaxreg._numerics import extended, tiles
from jaxreg._numerics.arrays import STATIC, pytree
from jaxreg._numerics.extended import Pair
from jaxreg._numerics.loops import dynamic_sum
from jaxreg._numerics.programs import program
from jaxreg._optim.cost import with_constant
from jaxreg._optim.reduced import without_placeholders

Combine = Callable[[Any, Any], Any]


class Source(Protocol):
    """Rows that can be passed over, wherever they lie."""

    def fold[Tree](
        self, visit: Callable[..., Tree], *given: Any, combine: Combine | None = None
    ) -> Tree:
        """`visit(block, *given)` for each block of rows, added up or else combined."""

    def sample(self) -> Rows:
        """A few rows from all over."""

    def resident(self) -> Rows:
        """All rows, on the device."""


class Centred(NamedTuple):
    """Finite rows, from an origin."""

    terms: Array  # (n, 1 + p): the constant, and the design
    y: Array  # (n, series)
    weights: Array  # (n,)


SAMPLED_ROWS = 32


def block_length(width: int, values: int, least: int) -> int:
    return max(tiles.power_of_two_below(values / width), least)


@pytree
class Buffer:
    """A host matrix as it lies in memory, which spares the copy that would align it."""

    values: Any  # flat rows, after `skip` other values; or the columns (p, n)
    skip: Any  # ()
    shape: tuple[int, int] = field(metadata=STATIC)

    def rows(self, start: Array, length: int) -> Array:
        if self.values.ndim == 2:
            return lax.dynamic_slice_in_dim(self.values, start, length, axis=1).T
        p = self.shape[1]
        flat = lax.dynamic_slice_in_dim(self.values, self.skip + start * p, length * p)
        return flat.reshape(length, p)


@pytree
class Rows:
    """Rows on a device, with one weight for all of their series."""

    x: Any  # (n, p); a `Buffer` only until it is cut into blocks
    y: Array  # (n, series)
    weights: Array | None  # (n,), which may be booleans
    basis: Basis | None
    intercept: bool = field(metadata=STATIC)
    drop: bool = field(metadata=STATIC)
    axes: tuple[str, ...] = field(default=(), metadata=STATIC)  # of the mesh that shares them
    offset: Array | None = None  # (n, 1 or series)

    def cut(self, function: Callable[[Any], Any]) -> Rows:
        """With a function applied to every array that runs along the rows."""
        x, y, weights, offset = jax.tree.map(function, (self.x, self.y, self.weights, self.offset))
        return replace(self, x=x, y=y, weights=weights, offset=offset)

    def design(self) -> Array:
        return self.x if self.basis is None else self.basis.expand(self.x)

    def used_weights(self) -> Array:
        """(n,): zero where a row is dropped. Other faults are left to show."""
        weights = jnp.ones(len(self.y), self.y.dtype) if self.weights is None else self.weights
        weights = weights.astype(self.y.dtype)
        if not self.drop:
            return weights
        gap = jnp.isnan(self.x).any(axis=1) | jnp.isnan(self.y).any(axis=1) | jnp.isnan(weights)
        return jnp.where(gap, 0, weights)

    def _finite(self) -> tuple[Rows, Array]:
        weights = self.used_weights()
        weights = jnp.where(jnp.isfinite(weights) & (weights >= 0), weights, 0)
        x, y = (
            without_placeholders(jnp.where(jnp.isfinite(a), a, 0), weights[:, None])
            for a in (self.x, self.y)
        )
        if self.basis is not None:
            far = (weights == 0)[:, None] & (
                jnp.abs(x - self.basis.centre) * self.basis.stretch > 2
            )
            x = jnp.where(far, self.basis.centre, x)
        return replace(self, x=x, y=y), weights

    def centred(self, origin: Array) -> Centred:
        """The rows less origin (p + series,), with zeros for all that is not finite."""
        rows, weights = self._finite()
        design = rows.design()
        p = design.shape[1]
        return Centred(
            with_constant(design - origin[:p], self.intercept), rows.y - origin[p:], weights
        )

    def centred_precisely(self, origin: Array) -> tuple[Pair, Pair, Array]:
        rows, weights = self._finite()
        design = Pair.of(rows.x) if self.basis is None else self.basis.expand_precisely(rows.x)
        p = design.high.shape[1]
        high, low = extended.add(design, Pair.of(-origin[:p]))
        terms = Pair(with_constant(high, self.intercept), with_constant(low, False))
        return terms, extended.two_sum(rows.y, -origin[p:]), weights

    def block(self, index: Array, length: int) -> Rows:
        # The last block overlaps the one before, and gives the shared rows no weight.
        start = jnp.minimum(index * length, len(self.y) - length)

        def cut(values: Array) -> Array:
            return lax.dynamic_slice_in_dim(values, start, length)

        x = self.x.rows(start, length) if isinstance(self.x, Buffer) else cut(self.x)
        fresh = start + jnp.arange(length) >= index * length
        weights = fresh if self.weights is None else jnp.where(fresh, cut(self.weights), False)
        return replace(replace(self, x=None).cut(cut), x=x, weights=weights)

    def across_devices[Tree](self, sums: Tree) -> Tree:
        return lax.psum(sums, self.axes) if self.axes else sums

    def fold[Tree](
        self, visit: Callable[..., Tree], *given: Any, combine: Combine | None = None
    ) -> Tree:
        return (_fold_short if len(self.y) <= 1024 else _fold_long)(self, given, visit, combine)

    def each[Tree](self, visit: Callable[..., Tree], *given: Any) -> Tree:
        """`visit(block, *given)` gives arrays along a block's rows, which are joined."""
        blocks, length = _blocks(self, 256)
        shared = blocks * length - len(self.y)
        parts = lax.map(lambda index: visit(self.block(index, length), *given), jnp.arange(blocks))
        return jax.tree.map(lambda a: jnp.append(a[:-1], a[-1, shared:]), parts)

    def sample(self) -> Rows:
        return _every_so_often(self)

    def resident(self) -> Rows:
        return self


def every_so_often(rows: Rows) -> Rows:
    stride = max(len(rows.y) // SAMPLED_ROWS, 1)
    return rows.cut(lambda a: a[::stride][:SAMPLED_ROWS])


_every_so_often = program()(every_so_often)


def _combined[Tree](part: Callable[[Array], Tree], count: int, combine: Combine) -> Tree:
    nothing = jax.tree.map(jnp.zeros_like, jax.eval_shape(part, jnp.int32(0)))
    return _jax.fori_loop(0, count, lambda i, total: combine(total, part(i)), nothing)


def _blocks(rows: Rows, least: int, wide: int = 0) -> tuple[int, int]:
    """Their count and their length: `least` rows or more, and `wide` for each column."""
    width = rows.x.shape[1] if rows.basis is None else len(rows.basis.kept)
    least = max(least, 512 * (width >= 400), wide * width)
    longest = block_length(width + rows.y.shape[1], tiles.sizes().block, least)
    # Long blocks of exactly 2^k rows are slow to transpose, as their columns share cache sets.
    blocks = tiles.ceil_div(len(rows.y), longest - 8 * (longest > 512))
    length = min(8 * tiles.ceil_div(len(rows.y), 8 * blocks), len(rows.y))
    return tiles.ceil_div(len(rows.y), length), length


def _fold[Tree](
    rows: Rows, given: Any, visit: Callable[..., Tree], combine: Combine | None
) -> Tree:
    # Combining has a cost of its own, which longer blocks spread.
    blocks, length = _blocks(rows, 256) if combine is None else _blocks(rows, 4096, 2)

    def part(index: Array) -> Tree:
        return visit(rows.block(index, length), *given)

    if blocks == 1:
        total = part(jnp.int32(0))
    elif combine is None:
        total = dynamic_sum(part, jnp.int32(blocks), compensated=True)
    else:
        total = _combined(part, blocks, combine)
    if combine is None:
        return rows.across_devices(total)
    if not rows.axes:
        return total
    shares = lax.all_gather(total, rows.axes)
    return _combined(
        lambda i: jax.tree.map(lambda a: a[i], shares), lax.axis_size(rows.axes), combine
    )


_fold_short = program("visit", "combine")(_fold)
_fold_long = program("visit", "combine", effort="usual")(_fold)
