"""Windows that are nearly singular in monomials: each tile gets a basis that suits its rows.

The terms are made orthonormal in the window of the tile's middle query, as the plain engine would
make them. Its neighbours' normal equations are then well conditioned too, and have the same rank.
Each is checked, so a poor basis can cost time, but not digits.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxreg import _jax
from jaxreg._local import plain
from jaxreg._local.basis import Polynomial
from jaxreg._local.local_fit import LocalBasis, Window
from jaxreg._local.moments import Moments, by_term
from jaxreg._local.null_space import NullSpace
from jaxreg._local.sample import Group
from jaxreg._local.windows import Nodes, Tile
from jaxreg._numerics import small_solve
from jaxreg._numerics.arrays import einsum, nonzero_or_one
from jaxreg._numerics.orthonormal import Orthonormal, orthonormalise


class Leader(NamedTuple):
    """The window of one query in each tile."""

    steps: Array
    chunk: Callable[[Array], tuple[Nodes, Array]]  # a step's rows, and their weights (i, c)
    margin: Array  # (i,)

    def fold(self, step: Callable[[Any, Nodes, Array], Any], start: Any) -> Any:
        return _jax.fori_loop(
            jnp.int32(0), self.steps, lambda k, state: step(state, *self.chunk(k)), start
        )


def _heaviest(leader: Leader, centre: Array) -> tuple[Array, Array]:
    """The greatest weight (i,), and its row's variables (i, all); `centre` if there is none."""

    def heavier(best: tuple[Array, Array], rows: Nodes, weights: Array) -> tuple[Array, Array]:
        most = jnp.max(weights, axis=1, keepdims=True)
        places = jnp.arange(weights.shape[1], dtype=weights.dtype)
        place = jnp.max(jnp.where(weights == most, places, 0), axis=1).astype(jnp.int32)
        variables = *rows.x, *rows.values.covariates
        x = jnp.hstack([jnp.take_along_axis(x, place[:, None], axis=1) for x in variables])
        return jnp.maximum(best[0], most), jnp.where(most > best[0], x, best[1])

    most, x = leader.fold(heavier, (jnp.zeros_like(centre[:, :1]), centre))
    return most[:, 0], x


def basis_for(leader: Leader, frame: LocalBasis) -> tuple[LocalBasis, Orthonormal, Array]:
    """The tiles' basis, with the factor (i,) on the weights under which it is orthonormal."""
    most, centre = _heaviest(leader, frame.centre)
    frame, factor = frame._replace(centre=centre), 1 / nonzero_or_one(most)

    def gram_of(root: Array) -> Array:
        def add(total: Array, rows: Nodes, weights: Array) -> Array:
            columns = frame._replace(root=root).at_rows(rows)
            weighted = columns * (weights * factor[:, None])[:, None]
            return total + einsum("isc,itc->ist", weighted, columns)

        return leader.fold(add, jnp.zeros_like(root))  # type: ignore[no-any-return]

    noise = plain.rank_noise(leader.margin, frame.shared.predictors)
    found = orthonormalise(gram_of, len(frame.exponents), noise)
    return frame._replace(root=found.root), found, factor


def moments(window: Window, basis: Orthonormal, with_y: bool) -> Moments:
    """The windows' moments in the basis. A dropped term's size is its residual over its floor."""
    count, frame = len(window.frame.exponents), window.frame
    left, right = np.triu_indices(count)
    pairs = np.zeros((count, count), int)
    pairs[left, right] = pairs[right, left] = np.arange(len(left))
    kept = jnp.diagonal(basis.root, axis1=1, axis2=2)[..., None] != 0

    def visit(rows: Nodes, kernel: Array) -> Array:
        columns = frame._replace(root=basis.root + basis.rest).at_rows(rows)
        weight = rows.values.weight[:, None]
        channels = [columns[:, k:] * (columns[:, k, None] * weight) for k in range(count)]
        channels.append(lax.stop_gradient(columns**2 * jnp.abs(weight)))
        channels += [columns * y[:, None] for y in rows.values.each_y()] if with_y else []
        return einsum("imc,icq->imq", jnp.concatenate(channels, axis=1), kernel)

    products, gross, of_y = jnp.split(window.sum(visit), [len(left), len(left) + count], axis=1)
    gram = jnp.where(kept[:, None] & kept[:, :, None], products[:, pairs], 0)
    sizes = jnp.maximum(jnp.abs(small_solve.diagonal(gram)), jnp.abs(gross))
    return Moments(
        gram, sizes, jnp.where(kept[..., None], by_term(of_y, count), 0) if with_y else None
    )


def has_rank_of(basis: Orthonormal, found: Moments, clear: Array) -> tuple[Array, Array]:
    """(i, q): whether a query's `clear` terms are those that the basis kept; (i, 1): if all."""
    kept = jnp.diagonal(basis.root, axis1=1, axis2=2)[..., None] != 0
    squares = small_solve.diagonal(found.gram)
    total = squares[:, :1]
    alike = jnp.where(
        kept, clear & (squares > basis.floor[..., None] * total), found.sizes <= total
    )
    return jnp.all(alike, axis=1) & kept[:, 0], jnp.all(kept, axis=1)


def check_estimable(
    window: Window, basis: Orthonormal, tile: Tile, group: Group, order: int
) -> Array:
    """Return (i, q, parts): False for each part that depends on a term that its tile dropped."""
    frame = window.frame

    def check_tile(
        centre: Array, unit: Array, own: Orthonormal, queries: Array, tolerances: Array
    ) -> Array:
        null_space = NullSpace(Polynomial(centre, unit, frame.shared), own.root, own.rest)

        def check_query(point: Array, tolerance: Array) -> Array:
            points = jnp.stack(frame.shared.points(point, group.covariates.zero))
            return null_space.is_estimable(points, order, tolerance, group)

        return jax.vmap(check_query)(queries.T, tolerances)

    tolerances = tile.margin * tile.radius
    return jax.vmap(check_tile)(frame.centre, frame.unit, basis, window.queries, tolerances)
