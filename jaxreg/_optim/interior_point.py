"""The exact minimum of the check loss, by Mehrotra's predictor-corrector method.

With r = w·(y − η) = above − below, each row has a dual value `up` in (0, 1), and `down` = 1 − up.
At the minimum Σ (up − 1 + τ)·w·row is the ridge's gradient, and above·down = below·up = 0.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxreg import _jax
from jaxreg._numerics.arrays import argmax, by_precision, dot, epsilon, nonzero_or_one
from jaxreg._numerics.dense import inverse
from jaxreg._numerics.order_statistics import smallest, typical_size
from jaxreg._numerics.programs import program
from jaxreg._optim.objective import Objective

_MOST_STEPS = 400
_ROOM = 0.9995  # the share of the way to a bound that a step may go


class _Point(NamedTuple):
    theta: Array  # (terms,)
    above: Array  # (rows,), as are the rest
    below: Array
    up: Array
    down: Array

    def gap(self) -> Array:
        """The duality gap, which bounds how far the cost is from its minimum."""
        return jnp.sum(self.above * self.down + self.below * self.up)

    def moved(self, move: _Point, primal: Array, dual: Array) -> _Point:
        lengths = primal, primal, primal, dual, dual
        return _Point(*(a + t * b for a, b, t in zip(self, move, lengths, strict=True)))


def _shares(weights: Array) -> Array:
    """(rows,): of the gap. In proportion to the weights, they keep the steps well conditioned."""
    return jnp.maximum(weights / nonzero_or_one(weights.mean()), 1e-6)


def _step(objective: Objective, point: _Point, gap: Array) -> _Point:
    rows, penalty, (theta, above, below, up, down) = objective.rows, objective.penalty(), point
    w, eta = rows.weights, rows.eta(theta)
    # Drift is corrected; but rounding is not, or the gap could fall no lower than that.
    drift, sizes = w * (rows.y - eta) - (above - below), abs(rows.y) + abs(eta) + abs(eta).mean()
    residuals = above - below + jnp.where(abs(drift) > 8 * epsilon(w) * w * sizes, drift, 0)
    over_up, over_down = 1 / up, 1 / down
    stiffness = 1 / (above * over_down + below * over_up)
    normal = rows.gram(stiffness * w**2) + penalty
    # Where the minimum is not unique, the matrix tends to a singular one.
    blur = 8 * epsilon(normal) * jnp.diagonal(normal) + jnp.finfo(normal.dtype).tiny ** 0.5
    inverted = inverse(normal + jnp.diag(blur))

    def towards(above_target: Any, below_target: Any) -> tuple[_Point, Array, Array]:
        """Newton's step to these products, and how far along it the bounds allow."""
        wanted = residuals - above_target * over_down + below_target * over_up
        pull = rows.moments(w * (rows.loss.tau - down + stiffness * wanted))
        move = dot(inverted, pull - dot(penalty, theta))
        rise = stiffness * (wanted - w * rows.moved(move))
        change_above = (above_target + above * rise) * over_down - above
        change_below = (below_target - below * rise) * over_up - below
        primal = jnp.max(jnp.maximum(-change_above / above, -change_below / below))
        dual = jnp.max(jnp.maximum(-rise * over_up, rise * over_down))
        if objective.ridge is not None:
            primal = dual = jnp.maximum(primal, dual)
        lengths = (_ROOM / jnp.maximum(a, _ROOM) for a in (primal, dual))
        return _Point(move, change_above, change_below, rise, -rise), *lengths  # type: ignore[return-value]

    # The predictor aims at a gap of zero. The corrector keeps as far from the bounds as the
    # predictor's progress suggests, and allows for its products of changes.
    guess, *lengths = towards(0.0, 0.0)
    target = (point.moved(guess, *lengths).gap() / gap) ** 3 * gap / (2 * len(w)) * _shares(w)
    return point.moved(*towards(target + guess.above * guess.up, target - guess.below * guess.up))


class _Vertex(NamedTuple):
    """A fit through some rows, which are its basis."""

    theta: Array  # (terms,)
    basis: Array  # (terms,): row indices; −1 for a term that no row determines
    edges: Array  # (terms, terms): column j moves the fit by 1 at basis[j], and by 0 at the others

    def exchange_row(self, design: Array, row: Array, column: Array) -> _Vertex:
        """Put a `row` of `design` (rows, terms) at basis[column], by a Gauss-Jordan step."""
        rates = dot(design[row], self.edges)
        edge = (self.edges[:, column] / nonzero_or_one(rates[column]))[:, None]
        is_column = jnp.arange(len(rates)) == column
        edges = jnp.where(is_column[None], edge, self.edges - edge * rates[None])
        return _Vertex(self.theta, jnp.where(is_column, row, self.basis), edges)


def _nearest_vertex(objective: Objective, theta: Array) -> _Vertex:
    """Move to where as many rows lie on the fit as it has terms. The cost is flat on the way."""
    rows = objective.rows
    lengths = jnp.sqrt(jnp.sum(rows.design**2, axis=1))

    def pin(state: tuple[_Vertex, Array]) -> tuple[_Vertex, Array]:
        vertex, free = state  # the projector on the directions that leave the pinned rows alone
        theta = vertex.theta
        direction = free[argmax(jnp.diagonal(free))]
        residuals, rates = rows.y - rows.eta(theta), rows.moved(direction)
        independent = (jnp.abs(rates) > epsilon(theta) ** 0.6 * lengths) & (rows.weights > 0)
        distances = (jnp.abs(residuals) + epsilon(theta) * jnp.abs(rows.y)) / jnp.abs(rates)
        row = argmax(jnp.where(independent, -distances, -jnp.inf))
        theta += jnp.where(independent[row], residuals[row] / rates[row], 0) * direction
        lost = jnp.where(independent[row], dot(free, dot(free, rows.design[row])), direction)
        lost /= jnp.linalg.norm(lost)
        column = argmax(jnp.where(vertex.basis < 0, abs(dot(rows.design[row], vertex.edges)), -1))
        exchanged = vertex.exchange_row(rows.design, row, column)
        vertex = jax.tree.map(partial(jnp.where, independent[row]), exchanged, vertex)
        return vertex._replace(theta=theta), free - lost[:, None] * lost

    free = jnp.diag(~objective.unused).astype(theta.dtype)
    first = _Vertex(theta, jnp.full(len(theta), -1, jnp.int32), free)
    return _jax.while_loop(lambda state: jnp.trace(state[1]) > 0.5, pin, (first, free))[0]


class _Simplex(NamedTuple):
    vertex: _Vertex
    step_count: Array
    has_moved: Array  # whether the last step lowered the cost


def _take_simplex_step(objective: Objective, state: _Simplex) -> _Simplex:
    """Follow the steepest descending edge to its minimum. With no such edge, nothing changes."""
    rows = objective.rows
    tau = rows.loss.tau
    theta, basis, edges = state.vertex
    eps = epsilon(theta)
    residuals = rows.y - rows.eta(theta)
    is_basic = (jnp.arange(len(residuals), dtype=jnp.int32)[:, None] == basis[None]).any(axis=1)
    slopes = jnp.where(is_basic, 0, rows.weights * jnp.where(residuals < 0, 1 - tau, -tau))
    pulls = dot(rows.moments(slopes), edges)
    rounding = 4 * eps * dot(rows.gross().moments(abs(slopes)), abs(edges))
    # The cost's derivative along each edge, in the direction opposite to the other rows' pull.
    derivatives = rows.weights[basis] * jnp.where(pulls < 0, 1 - tau, tau) - abs(pulls)
    descends = (basis >= 0) & (derivatives < -rounding)
    column = argmax(jnp.where(descends, -derivatives / nonzero_or_one(abs(pulls)), -1))
    direction = -jnp.sign(pulls[column]) * edges[:, column]
    rates = rows.moved(direction)
    is_ahead = jnp.where(residuals < 0, rates < 0, rates > 0) & ~is_basic & (rows.weights > 0)
    distances = residuals / nonzero_or_one(rates)
    increments = jnp.where(is_ahead, rows.weights * abs(rates), 0)
    distance = smallest(distances, increments, -derivatives[column])
    row = argmax(jnp.where(is_ahead, -abs(distances - distance), -jnp.inf))
    # A row that is already on the fit is a tie, and exchanging it would lower no cost.
    is_tie = abs(residuals[row]) <= 4 * eps * dot(abs(rows.design[row]), abs(theta))
    has_moved = descends[column] & is_ahead[row] & ~is_tie
    moved = state.vertex.exchange_row(rows.design, row, column)
    theta += distances[row] * direction
    # Refinement removes the rounding of a long step.
    basis_residuals = jnp.where(basis >= 0, (rows.y - rows.eta(theta))[moved.basis], 0)
    moved = moved._replace(theta=theta + dot(moved.edges, basis_residuals))
    vertex = jax.tree.map(partial(jnp.where, has_moved), moved, state.vertex)
    return _Simplex(vertex, state.step_count + 1, has_moved)


def _run_simplex(objective: Objective, vertex: _Vertex) -> _Simplex:
    """Step until no edge descends, which proves the minimum, or until the limit on steps."""
    max_steps = 16 + 4 * len(vertex.theta)
    return _jax.while_loop(
        lambda state: state.has_moved & (state.step_count < max_steps),
        partial(_take_simplex_step, objective),
        _Simplex(vertex, jnp.int32(0), jnp.bool_(True)),
    )


def _search(objective: Objective, start: Array, tol: Array) -> tuple[Array, Array]:
    """From a well-centred point at `start`, until the gap is `tol`; and whether that is proved."""
    rows, tau = objective.rows, objective.loss.tau
    residuals = rows.weights * (rows.y - rows.eta(start))
    margin, ones = jnp.mean(jnp.abs(residuals)) / 2 + tol, jnp.ones_like(residuals)
    above, below = (
        jnp.maximum(a, 0) + margin * _shares(rows.weights) for a in (residuals, -residuals)
    )
    first = _Point(start, above, below, (1 - tau) * ones, tau * ones)

    def advance(state: tuple[Array, _Point, Array]) -> tuple[Array, _Point, Array]:
        steps, last, gap = state
        point = _step(objective, last, gap)
        theta = jnp.where(jnp.isfinite(point.theta.sum()), point.theta, last.theta)
        return steps + 1, point._replace(theta=theta), point.gap()

    _, last, gap = _jax.while_loop(
        lambda state: (state[0] < _MOST_STEPS) & (state[2] > tol),
        advance,
        (jnp.int32(0), first, first.gap()),
    )
    # The gap proves nothing unless the equations hold too, which steps from far away may spoil.
    w, eta, loose = rows.weights, rows.eta(last.theta), epsilon(tol) ** 0.5
    drift = abs(w * (rows.y - eta) - last.above + last.below)
    primal = jnp.all(drift <= loose * w * (abs(rows.y) + abs(eta) + abs(eta).mean()) + 1024 * tol)
    excess = rows.moments(w * (tau - last.down)) - dot(objective.penalty(), last.theta)
    gross = dot(w, abs(rows.design))
    dual = jnp.linalg.norm(excess) <= tau * (1 - tau) * jnp.linalg.norm(gross) / 32
    return last.theta, (gap <= tol) & primal & dual


@program(effort="usual")
def minimise(objective: Objective, start: Array, rough: Any = False) -> tuple[Array, Array]:
    """The minimum (terms,) on one device's rows, and whether it was reached.

    A `rough` one may miss by about one row's cost, which is as near as a sample can tell.
    """
    rows, tau = objective.rows, objective.loss.tau
    size = nonzero_or_one(typical_size(rows.weights * rows.y)) * 4 * tau * (1 - tau)
    tol = by_precision(size, single=1e-6, double=1e-13) * size
    coarse = typical_size(rows.weights * (rows.y - rows.eta(start))) / 16
    tol = jnp.where(rough, jnp.maximum(tol, coarse), tol)

    def attempt(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        inner, reached = _search(objective, state[1], tol)
        theta = inner
        if objective.ridge is None:
            vertex = _nearest_vertex(objective, inner)
            if theta.dtype == jnp.float32:
                # In float32, rounding can close the gap at a vertex that is not the minimum.
                simplex = _run_simplex(objective, vertex)
                vertex = simplex.vertex
                reached &= rough | ~simplex.has_moved
            theta = vertex.theta
        # A vertex that was reached from far away has that distance's rounding.
        before, after = (abs(rows.moved(a)).max() for a in (inner, theta))
        far = before > 256 * (after + typical_size(rows.y))
        return state[0] + 1, theta, reached & ~(far & rows.y.any())

    first = jnp.int32(0), start, jnp.bool_(False)
    return _jax.while_loop(lambda state: (state[0] < 3) & ~state[2], attempt, first)[1:]  # type: ignore[no-any-return]
