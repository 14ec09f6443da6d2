"""The one descent loop. It knows the cost only through `jax.grad`."""

from collections.abc import Callable
from dataclasses import field
from functools import partial
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxreg import _jax
from jaxreg._numerics.arrays import STATIC, by_precision, dot, nonzero_or_one, pytree
from jaxreg._optim import interrupts
from jaxreg._optim.cost import with_constant
from jaxreg._optim.optimizers import Optimizer
from jaxreg._optim.status import Status, first_that_holds


@pytree
class GradientDescent:
    """Minimise the cost by steps along `jax.grad`. It needs no settings, in any units.

    Args:
        learning_rate: α in θ ← θ − α·∇J. If None, each step goes to the lowest point along a
            conjugate direction.
        init: The first θ, in raw units, intercept first. Zeros if None.
        max_steps: The most steps to take.
        tol: The threshold of `stop`. If None, either rule ends at the minimum: within 1e-11 in
            float64 and 2e-6 in float32, in standardised coefficients.
        stop: "gradient" ends when the gradient shows that every standardised coefficient is
            within `tol` of the minimum. "cost" ends when J changes by less than `tol`, in J's own
            units, and by less than in the step before, so that a warm-up does not count.
        standardize: Whether steps are taken on centred, scaled data.
        reduction: "mean" descends on Σ w·r² / (2·Σ w), and "sum" on Σ w·r² / 2.
        batch_size: Rows sampled for each step; all rows if None.
        seed: The seed of that sampling.
        optimizer: An Optax optimiser, which then chooses the steps.
        variance_reduction: Whether batches only correct a recent full gradient, so that their
            noise dies out. If False, each step follows its batch alone, as in the textbook.
    """

    learning_rate: Any = None
    init: Any = None
    max_steps: int = field(default=10_000, metadata=STATIC)
    tol: Any = None
    stop: Literal["gradient", "cost"] = field(default="gradient", metadata=STATIC)
    standardize: bool = field(default=True, metadata=STATIC)
    reduction: Literal["mean", "sum"] = field(default="mean", metadata=STATIC)
    batch_size: int | None = field(default=None, metadata=STATIC)
    seed: Any = 0
    optimizer: Any = field(default=None, metadata=STATIC)
    variance_reduction: bool = field(default=True, metadata=STATIC)

    def __repr__(self) -> str:
        defaults = vars(GradientDescent())
        changed = [f"{k}={v!r}" for k, v in vars(self).items() if repr(v) != repr(defaults[k])]
        return f"GradientDescent({', '.join(changed)})"


@pytree
class Descent(GradientDescent):
    """A `GradientDescent` as the solvers take it: with arrays, and an `Optimizer`, as leaves."""

    optimizer: Optimizer | None = None
    interruptible: bool = field(default=False, metadata=STATIC)  # which takes a host callback

    @property
    def chooses_steps(self) -> bool:
        return self.learning_rate is None and self.optimizer is None


class Trajectory(NamedTuple):
    """Where a descent ended, and how it got there."""

    point: Array  # (terms,)
    steps: Array  # ()
    status: Array  # ()
    history: Array  # (recorded,)
    path: Array  # (recorded, terms)


class _State(NamedTuple):
    steps: Array
    point: Array
    value: Array
    gradient: Array
    changes: Array  # (2,): of the cost, in the last step and in the one before
    memory: Any
    history: Array
    path: Array


BatchGradient = Callable[[Array, Array], Array]  # of (step, point), on that step's rows
Rule = Callable[[_State], tuple[Array, Any]]  # gives the move and its next memory


LineSearch = Callable[[Array, Array, Array], Array]  # (point, gradient, direction) → step length
Arrival = Callable[[Array, Array, Array], Array]  # (point, gradient, changes of cost) → stop


def standardising(mean: Array, spread: Array, varies: Array) -> tuple[Array, Array]:
    """The matrices from standardised coefficients to those of [1, columns], and back.

    All arguments are (p,). A column that does not vary holds only rounding, and is left out.
    """
    spread = jnp.where(varies, spread, 1)
    shrink = jnp.where(varies, 1 / spread, 0)

    def upper(top: Array, diagonal: Array) -> Array:
        return jnp.vstack([with_constant(top), with_constant(jnp.diag(diagonal), False)])

    return upper(-mean * shrink, shrink), upper(mean, spread)


def draw_rows(solver: Descent, step: Array, cumulative: Array) -> tuple[Array, Array]:
    """A step's rows, drawn by their cumulative weights (n,), and weights that stand for all."""
    count, key = solver.batch_size or 0, jax.random.fold_in(jax.random.key(solver.seed), step)
    marks = (1 - jax.random.uniform(key, (count,), cumulative.dtype)) * cumulative[-1]
    return jnp.searchsorted(cumulative, marks), jnp.full(count, cumulative[-1] / count)


def sampling_rate(solver: Descent, terms: int) -> float:
    """A learning rate that is stable for batches, where the Hessian is the identity."""
    return 1 / (2 + 4 * terms / (solver.batch_size or 1))


def default_tol(values: Array) -> float:
    return by_precision(values, single=2e-6, double=1e-11)


def stop_rule(
    solver: Descent,
    default_tol: float,
    at_minimum: Callable[[Array, Array, Any], Array],
    in_raw_units: Callable[[Array], Array],
) -> Arrival:
    """The solver's rule, from a test `at_minimum(point, gradient, tol)`."""

    def arrived(point: Array, gradient: Array, changes: Array) -> Array:
        if solver.tol is None or solver.stop == "gradient":
            return at_minimum(point, gradient, default_tol if solver.tol is None else solver.tol)
        slowing = (changes[0] > 0) & (changes[0] < changes[1])
        small = in_raw_units(changes[0]) < solver.tol
        return small & (slowing | at_minimum(point, gradient, default_tol))

    return arrived


def _conjugate_rule(line_search: LineSearch, start: Array) -> tuple[Rule, Any]:
    """Polak-Ribière directions."""

    def rule(state: _State) -> tuple[Array, Any]:
        gradient, (last_gradient, last_direction) = state.gradient, state.memory
        last_length = nonzero_or_one(dot(last_gradient, last_gradient))
        carry_over = jnp.maximum(dot(gradient, gradient - last_gradient) / last_length, 0)
        # A line search leaves no slope along its direction. Where rounding has, start afresh.
        left, before = (jnp.abs(dot(g, last_direction)) for g in (gradient, last_gradient))
        direction = jnp.where(left < before / 10, carry_over, 0) * last_direction - gradient
        return line_search(state.point, gradient, direction) * direction, (gradient, direction)

    return rule, (jnp.zeros_like(start), jnp.zeros_like(start))


def _optax_rule(optimizer: Optimizer, cost: Callable[..., Array], start: Array) -> tuple[Rule, Any]:
    def rule(state: _State) -> tuple[Array, Any]:
        return optimizer.step(cost, state.point, state.value, state.gradient, state.memory)

    return rule, optimizer.start(start)


def _on_batch_alone(rule: Rule, on_batch: BatchGradient, state: _State) -> tuple[Array, Any]:
    return rule(state._replace(gradient=on_batch(state.steps, state.point)))


def _sampled(
    rule: Rule, memory: Any, start: Array, on_batch: BatchGradient, size: int
) -> tuple[Rule, Any]:
    """Feed a rule with batch gradients whose noise vanishes at the minimum (SVRG).

    A batch estimates only how the gradient has changed since a recent checkpoint.
    """
    period = 4 + 4 * len(start) // size

    def sampled_rule(state: _State) -> tuple[Array, Any]:
        inner, *checkpoint = state.memory
        point, gradient = (
            jnp.where(state.steps % period == 0, new, old)
            for new, old in zip((state.point, state.gradient), checkpoint, strict=True)
        )
        estimate = gradient + on_batch(state.steps, state.point) - on_batch(state.steps, point)
        move, inner = rule(state._replace(gradient=estimate, memory=inner))
        return move, (inner, point, gradient)

    return sampled_rule, (memory, start, start)


def descend(
    solver: Descent,
    cost: Callable[[Array], Array],
    start: Array,
    arrived: Arrival,
    *,
    line_search: LineSearch,
    batch_gradient: BatchGradient | None = None,
    recorded: int = 0,
) -> Trajectory:
    """Step from `start` (terms,) until `arrived(point, gradient, last two changes of cost)`.

    The first `recorded` costs and points are kept; entries past the end repeat the last.
    """
    if solver.optimizer is not None:
        rule, memory = _optax_rule(solver.optimizer, cost, start)
    elif solver.learning_rate is not None:
        rule, memory = (lambda state: (-solver.learning_rate * state.gradient, None)), None
    else:
        rule, memory = _conjugate_rule(line_search, start)
    if batch_gradient is not None and solver.batch_size is not None:
        if solver.variance_reduction:
            rule, memory = _sampled(rule, memory, start, batch_gradient, solver.batch_size)
        else:
            rule = partial(_on_batch_alone, rule, batch_gradient)

    cost_and_gradient = jax.value_and_grad(cost)
    first_value, first_gradient = cost_and_gradient(start)
    # A climb is judged against the start, or against θ = 0 if the start was nearly perfect.
    usual = jnp.abs(first_value) + jnp.abs(jnp.nan_to_num(cost(jnp.zeros_like(start)), posinf=0))

    def done(state: _State) -> Array:
        return arrived(state.point, state.gradient, state.changes)

    def exploded(state: _State) -> Array:
        return ~(state.value <= 1e20 * usual) | ~jnp.isfinite(state.value)

    def record(state: _State) -> _State:
        if not recorded:
            return state
        return state._replace(
            history=state.history.at[state.steps].set(state.value),
            path=state.path.at[state.steps].set(state.point),
        )

    def step(state: _State) -> _State:
        move, memory = rule(state)
        point = state.point + move
        value, gradient = cost_and_gradient(point)
        change = jnp.stack([jnp.abs(value - state.value), state.changes[0]])
        return record(_State(state.steps + 1, point, value, gradient, change, memory, *state[-2:]))

    blank = jnp.zeros(recorded, start.dtype), jnp.zeros((recorded, len(start)), start.dtype)
    # An optimiser's first step may be the start of a warm-up, so it counts as a growing one.
    never = jnp.full(2, jnp.inf if solver.optimizer is None else 0, start.dtype)
    run = max(2**22 // len(start) ** 2 // (solver.batch_size or 1), 16)
    loop: Any = partial(interrupts.while_loop, run=run) if solver.interruptible else _jax.while_loop
    last = loop(
        lambda state: (state.steps < solver.max_steps) & ~done(state) & ~exploded(state),
        step,
        record(_State(jnp.int32(0), start, first_value, first_gradient, never, memory, *blank)),
    )
    climbed = last.value > first_value + 1e-4 * usual
    status = first_that_holds(
        (exploded(last), Status.DIVERGED),
        (done(last), Status.OK),
        (climbed & (solver.optimizer is None and solver.variance_reduction), Status.DIVERGED),
        otherwise=int(Status.MAX_STEPS),
    )
    taken = jnp.arange(recorded) <= last.steps
    history = jnp.where(taken, last.history, last.value)
    path = jnp.where(taken[:, None], last.path, last.point)
    return Trajectory(last.point, last.steps, status, history, path)
