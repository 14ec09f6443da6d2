"""Newton's method, in coordinates where the weighted columns of the design are orthonormal."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxreg._numerics.arrays import by_precision, dot, epsilon, nonzero_or_one
from jaxreg._numerics.dense import inverse, inverse_of_identity
from jaxreg._numerics.loops import iterate
from jaxreg._numerics.programs import program
from jaxreg._optim.cost import Expansion
from jaxreg._optim.objective import Objective, Passes


def least_squares(objective: Objective) -> tuple[Array, Array]:
    """The minimum of squared error, which is one step from zero, and its inverse Hessian."""
    at_zero = objective.expansion()
    identity = jnp.eye(len(at_zero.gradient), dtype=at_zero.gradient.dtype)
    # JAX needs a `custom_jvp`'s result to be batched wherever its derivative is, so the identity
    # is made to depend on the rows.
    like = lax.stop_gradient(objective.rows.design[0, 0] * objective.rows.weights[0])
    inverted = inverse_of_identity(at_zero.hessian, jnp.where(jnp.isnan(like), like, identity))
    return -dot(inverted, at_zero.gradient), inverted


class Search(NamedTuple):
    steps: Array
    theta: Array
    here: Expansion
    move: Array  # the next step
    radius: Array  # no step is longer
    mark: Array  # θ when the curvature was last far above the floor
    flat: Array  # whether it has reached the floor
    goes_on: Array


@program()
def _advance(search: Search, there: Expansion, usual: Array, most: Any) -> Search:
    steps, theta, here, move, radius = search[:5]
    # Near the minimum a fall in J is lost in rounding, but the trapezoid rule still sees it.
    rise, size = there.value - here.value, here.gross_value
    downhill = (dot(here.gradient + there.gradient, move) < 0) & (rise <= size / 1024)
    better = downhill | (rise < -64 * epsilon(size) * size)
    better = (steps == 0) | (better & jnp.isfinite(there.value + there.hessian.sum()))
    length = jnp.linalg.norm(move)
    shorter = jnp.where(length > 0, jnp.minimum(radius, length), radius) / 4
    radius = jnp.where(better, jnp.minimum(4 * radius, jnp.finfo(size.dtype).max), shorter)
    theta, here = jax.tree.map(partial(jnp.where, better), (theta + move, there), (theta, here))

    damping = jnp.linalg.norm(here.gradient) / radius * jnp.eye(len(theta), dtype=theta.dtype)
    move = -dot(inverse(here.hessian + damping), here.gradient)
    # Curvature is lost below the Hessian's rounding, or once all of it has dwindled.
    floor = (
        64 * epsilon(theta) * jnp.minimum(jnp.diagonal(here.hessian).max(), usual) + 1e-16 * usual
    )
    fall, least = -dot(here.gradient, move), floor * dot(move, move)
    # From the mark on, the steps show only the way to a minimum at infinity.
    mark = jnp.where(fall >= least * by_precision(fall, single=1e2, double=1e5), theta, search.mark)
    can_move = radius > epsilon(theta) * jnp.linalg.norm(theta) / 4
    hopeful = can_move & jnp.isfinite(here.value) & (steps < most) & ~(fall < least)
    return Search(
        steps + 1, theta, here, move, radius, mark, fall < least, hopeful & ~here.is_stationary()
    )


def newton(
    objective: Passes,
    start: Array,
    radius: Array,
    tol: Any = 0.0,
    usual: Any = 0.0,
    most: Any = 1000,
) -> Search:
    """A stationary point of any smooth loss, by Levenberg-Marquardt steps from `start` (terms,).

    The damping is ‖∇J‖ / radius, which vanishes at the minimum and needs no tuning in any units.
    If the loss has a `usual` curvature, the search also ends once its steps meet as good as none.
    """

    def step(search: Search) -> Search:
        there = objective.expansion(search.theta + search.move, tol)
        return _advance(search, there, usual, most)

    # The first step goes nowhere, so that the expansion is compiled once.
    zero, zeros = np.zeros((), start.dtype), np.zeros(start.shape, start.dtype)
    nothing = Expansion(zero, zeros, np.diag(zeros), zero, zeros)  # type: ignore[arg-type]
    first: Any = {
        "steps": np.int32(0),
        "theta": start,
        "here": nothing,
        "move": zeros,
        "mark": start,
    }
    first |= {"radius": nonzero_or_one(radius) / 4, "flat": np.False_, "goes_on": np.True_}
    return iterate(step, Search(**first))
