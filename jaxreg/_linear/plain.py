"""The definition of the linear fit: centre the columns, make them orthonormal, minimise the cost.

`least_squares` serves small data, and leaves to `estimate` what it doubts: dependent columns, or a
need for more digits. `any_loss` takes the basis of either on to the minimum of another loss.
"""

import jax
import jax.numpy as jnp
from jax import Array

from jaxreg._linear import estimate
from jaxreg._linear.estimate import Estimate, Settings
from jaxreg._linear.least_squares import Solution
from jaxreg._linear.rows import Rows
from jaxreg._numerics.arrays import dot, epsilon, nonzero_or_one
from jaxreg._numerics.orthonormal import orthonormalising_root
from jaxreg._numerics.programs import program
from jaxreg._optim import newton
from jaxreg._optim.cost import Problem
from jaxreg._optim.objective import Objective


@program()
def least_squares(rows: Rows, settings: Settings, columns: Array) -> tuple[Estimate, Array]:
    """The fit on the first `columns` of the design, the rest being padding; and any doubt of it."""
    weights, values = rows.used_weights(), jnp.concatenate([rows.design(), rows.y], axis=1)
    p, values = values.shape[1] - rows.y.shape[1], jnp.where(weights[:, None] != 0, values, 0)
    # By way of one row, a constant column is centred on exact zeros.
    anchor, total = values[jnp.argmax(weights)], jnp.sum(weights)
    origin = (anchor + dot(weights, values - anchor) / total) * rows.intercept
    design, y, _ = rows.centred(origin)
    raw, _ = estimate.raw_units(origin, rows.basis, settings)

    root = orthonormalising_root(design.T, weights)
    whitened = dot(design, root)

    def of_series(y: Array) -> Array:
        cost = Problem(whitened, y, weights)
        theta, _ = newton.least_squares(Objective(cost))
        # A second step removes the first one's rounding.
        return theta + newton.least_squares(Objective(cost._replace(offset=cost.eta(theta))))[0]

    theta = jax.vmap(of_series, 1, 1)(y)
    level = dot(weights, y) / total * rows.intercept
    rss, tss = (dot(weights, r**2) for r in (y - dot(whitened, theta), y - level))

    squares = dot(weights, design**2)
    inflation = jnp.max(jnp.sum(root**2, axis=1) * squares)
    rank = jnp.sum(jnp.diagonal(root) != 0, dtype=jnp.int32)
    solution = Solution(dot(root, theta), root, 0 * root, rss, rank, inflation)
    counts = jnp.sum(weights > 0, dtype=total.dtype), total, jnp.log(nonzero_or_one(weights)).sum()
    fit = estimate.assemble(solution, raw, origin, tss, counts, jnp.zeros(len(rss), jnp.int32))
    # Columns that may be rounding alone, or whose squares leave the range, need more care too.
    noise = (256 * epsilon(root) * origin[:p]) ** 2 * total + jnp.finfo(root.dtype).tiny ** 0.5
    clear = (jnp.sum(squares[1:] > noise * inflation) == columns) & (
        rank == columns + rows.intercept
    )
    clear &= jnp.isfinite(values.sum() + squares.sum() + counts[2])
    return fit, ~clear | estimate.needs_more_digits(fit, inflation, rows.basis)
