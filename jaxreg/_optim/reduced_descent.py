"""Descent on reduced rows: the coordinates it moves in, and when it has arrived."""

from collections.abc import Callable
from dataclasses import field, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxreg._numerics.arrays import STATIC, by_precision, dot, epsilon, nonzero_or_one, norm, pytree
from jaxreg._numerics.dense import invert_triangle
from jaxreg._numerics.programs import program
from jaxreg._numerics.scale import Scaling, ldexp
from jaxreg._optim.cost import Problem
from jaxreg._optim.descent import (
    Descent,
    Trajectory,
    default_tol,
    descend,
    sampling_rate,
    standardising,
    stop_rule,
)
from jaxreg._optim.reduced import Reduced
from jaxreg._optim.status import Status


class RawUnits(NamedTuple):
    """θ = (matrix·coef + shift)·2^scaling.y, where coef belongs to the solvers' centred terms."""

    matrix: Array  # (terms, terms), upper triangular
    shift: Any  # (terms, series)
    scaling: Scaling


class _Coordinates(NamedTuple):
    """Coordinates u of a descent: coef = unit·forward·u + centre."""

    forward: Array
    backward: Array
    centre: Array
    unit: Array

    def coef(self, point: Array) -> Array:
        return self.unit * dot(point, self.forward.T) + self.centre

    def point(self, coef: Array) -> Array:
        return dot(self.backward, coef - self.centre) / self.unit

    def express(self, problem: Problem) -> Problem:
        y = (problem.y - dot(problem.design, self.centre)) / self.unit
        return problem._replace(design=dot(problem.design, self.forward), y=y)


class Sampler(NamedTuple):
    # step → terms (count, terms), y (count, series), and weights that stand for all rows
    draw: Callable[[Array], tuple[Array, Array, Array]]
    across_devices: Callable[[Array], Array]


@pytree
class ReducedDescent:
    """All that a descent needs, so a fit can replay one without keeping its path or its rows."""

    solver: Descent
    reduced: Reduced
    root: Array  # (terms, terms): root·rootᵀ inverts the Hessian of Σ w·r² / 2
    raw: RawUnits
    ridge: Array | None
    intercept: bool = field(metadata=STATIC)

    def _total(self) -> Array:
        weight_sum = nonzero_or_one(self.reduced.weight_sum)
        if self.solver.reduction == "mean" or self.solver.chooses_steps:
            return weight_sum
        return ldexp(jnp.ones_like(weight_sum), -self.raw.scaling.weights)

    def _reported(self, cost: Array, frame: _Coordinates) -> Array:
        """J on the scaled y and weights, from its value in a frame."""
        factor = self._total() if self.solver.reduction == "sum" else 1
        return cost * factor * frame.unit**2

    def _complete(self, problem: Problem) -> Problem:
        if self.ridge is not None:
            problem = problem.penalised(self.ridge, self.raw.matrix[1:])
        return problem._replace(total=self._total())

    def _standard_frame(self, series: Array) -> _Coordinates:
        reduced, p = self.reduced, self.reduced.width
        weight_sum = nonzero_or_one(reduced.weight_sum)
        columns = reduced.triangle.factor
        if self.ridge is not None:
            columns = jnp.concatenate([columns, jnp.sqrt(self.ridge) * self.raw.matrix[1:, 1:]])
        centre = jnp.zeros(p + 1, columns.dtype).at[0].set(reduced.mean[p + series])
        deviations = reduced.problem(series, self.intercept).y[1:]
        unit = nonzero_or_one(norm(deviations, axis=0) / jnp.sqrt(weight_sum))
        spread = norm(columns, axis=0) / jnp.sqrt(weight_sum)
        varies = self.root[1:].any(axis=1)
        return _Coordinates(*standardising(reduced.mean[:p], spread, varies), centre, unit)

    def _raw_frame(self, series: Array) -> _Coordinates:
        forward = invert_triangle(self.raw.matrix)
        centre = -dot(forward, self.raw.shift[:, series])
        # Other rules take the same steps in any units of y, but an optimiser must see the caller's.
        exponent = 0 if self.solver.optimizer is None else -self.raw.scaling.y[series]
        return _Coordinates(
            forward, self.raw.matrix, centre, ldexp(jnp.ones_like(centre[0]), exponent)
        )

    def _frame(self, series: Array) -> _Coordinates:
        standardize = self.solver.standardize
        return self._standard_frame(series) if standardize else self._raw_frame(series)

    def _chooses_noisy_steps(self) -> bool:
        return self.solver.chooses_steps and self.solver.batch_size is not None

    def _moves_in_own_units(self) -> bool:
        return self.solver.standardize or self._chooses_noisy_steps()

    def _whitened(self, frame: _Coordinates, problem: Problem) -> _Coordinates:
        """Coordinates in which the Hessian is the identity: noisy steps cannot be conjugate."""
        forward = self.root * jnp.sqrt(self._total())
        hessian = jax.hessian(problem.cost)(frame.centre)
        return frame._replace(forward=forward, backward=dot(forward.T, hessian))

    def _arrival(
        self, frame: _Coordinates, standard: _Coordinates, series: Array
    ) -> tuple[Callable[..., Array], Callable[..., Array]]:
        """When to stop; and whether a point is as near the minimum as gradients can tell."""
        solver, root = self.solver, self.root
        default = default_tol(root)

        # A small gradient proves little in a flat valley; the Newton step that it implies does.
        outer, inner = dot(standard.backward, root), dot(frame.backward, root)
        whiten = inner.T * (self._total() * frame.unit / standard.unit)
        scale = jnp.sqrt(nonzero_or_one(self.reduced.weight_sum))
        condition = jnp.max(norm(outer, axis=1)) * scale

        def at_minimum(point: Array, gradient: Array, tol: Any) -> Array:
            sizes, whitened = jnp.abs(standard.point(frame.coef(point))), dot(whiten, gradient)
            attainable = jnp.minimum(8 * epsilon(root) * condition, 100 * default) * jnp.max(sizes)
            distance = jnp.max(jnp.abs(dot(outer, whitened)))
            # Nearly dependent columns excuse the coefficients, but not the fitted values.
            fits = jnp.max(jnp.abs(whitened)) / scale < tol + epsilon(root) * jnp.sum(sizes)
            return (tol > 0) & ((distance < tol) | ((distance < tol + attainable) & fits))

        def in_raw_units(cost: Array) -> Array:
            y, weights = self.raw.scaling
            exponent = 2 * y[series] + (weights if solver.reduction == "sum" else 0)
            return ldexp(self._reported(cost, frame), exponent)

        def at_rounding(point: Array, gradient: Array) -> Array:
            # A gradient's rounding moves the Newton step by the square of the condition number.
            blur = jnp.minimum(
                epsilon(root) * condition**2, by_precision(root, single=1e-3, double=1e-6)
            )
            size = jnp.max(jnp.abs(standard.point(frame.coef(point))))
            return jnp.max(jnp.abs(dot(outer, dot(whiten, gradient)))) < blur * size

        return stop_rule(solver, default, at_minimum, in_raw_units), at_rounding

    def walk(self, series: Array, recorded: int = 0, sampler: Sampler | None = None) -> Trajectory:
        """Descend for one series. The point is a `coef`; history and path are for scaled y."""
        solver, size = self.solver, self.solver.batch_size
        problem = self._complete(self.reduced.problem(series, self.intercept))
        frame, raw = self._frame(series), self._raw_frame(series)
        if size is not None and self._chooses_noisy_steps():
            frame = self._whitened(frame, problem)
            solver = replace(solver, learning_rate=sampling_rate(solver, len(self.root)))
        cost = frame.express(problem).cost

        def line_search(point: Array, gradient: Array, direction: Array) -> Array:
            _, turn = jax.jvp(jax.grad(cost), (point,), (direction,))
            return -dot(gradient, direction) / nonzero_or_one(dot(direction, turn))

        def batch_gradient(step: Array, point: Array) -> Array:
            assert sampler is not None
            terms, y, weights = sampler.draw(step)
            batch = Problem(terms, y[:, series], weights, problem.total)
            # The ridge's rows are not sampled: they are what follows the reduced rows.
            extra = slice(len(self.root) + 1, None)
            ridge = Problem(
                problem.design[extra], problem.y[extra], problem.weights[extra], problem.total
            )
            on_batch, on_ridge = (jax.grad(frame.express(p).cost)(point) for p in (batch, ridge))
            return sampler.across_devices(on_batch) + on_ridge

        init = jnp.zeros_like(raw.centre) if solver.init is None else solver.init[:, series]
        init = ldexp(init, -self.raw.scaling.y[series])
        start = init / raw.unit
        arrived, at_rounding = self._arrival(frame, self._standard_frame(series), series)
        walk = descend(
            solver,
            cost,
            frame.point(raw.coef(start)) if self._moves_in_own_units() else start,
            arrived,
            line_search=line_search,
            batch_gradient=batch_gradient,
            recorded=recorded,
        )
        if solver.tol is None:
            ran_out = walk.status == int(Status.MAX_STEPS)
            there = ran_out & at_rounding(walk.point, jax.grad(cost)(walk.point))
            walk = walk._replace(status=jnp.where(there, int(Status.OK), walk.status))
        path = dot(frame.coef(walk.path), self.raw.matrix.T) + self.raw.shift[:, series]
        return walk._replace(
            point=frame.coef(walk.point),
            history=self._reported(walk.history, frame),
            path=path.at[:1].set(init),
        )

    @program()
    def largest_stable_rate(self) -> Array:
        """2 over the largest curvature: a larger fixed learning rate diverges."""
        first = jnp.int32(0)
        frame = self._frame(first)
        problem = frame.express(self._complete(self.reduced.problem(first, self.intercept)))
        return 2 / jnp.linalg.eigvalsh(jax.hessian(problem.cost)(frame.centre))[-1]
