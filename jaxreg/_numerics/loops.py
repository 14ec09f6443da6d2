"""A sum whose length is a traced number, under every JAX transformation.

Windows, fallbacks and refinements need an amount of work that only the data decides. JAX's
`while_loop` has no reverse mode, a `scan` must run to the worst case, and `cond` under `vmap`
runs both branches for every member. A sum has none of these troubles: its derivative, its
transpose and its batched form are sums of the same length. So it is one primitive here, whose
rules apply JAX's own transformations to one term. The backward pass keeps no term's
intermediates, so memory stays at one term.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxreg import _jax
from jaxreg._numerics import tiles
from jaxreg._numerics.extended import two_sum
from jaxreg._numerics.programs import program


def dynamic_sum[Tree](
    term: Callable[[Array], Tree], count: Any, *, compensated: bool = False
) -> Tree:
    """Σ term(i) for i < count (an integer or a bool), where term gives a pytree of numbers.

    Under `vmap` every member runs to the largest count, so term must be zero past its own.
    `compensated` carries float32's rounding errors along, so that long sums do not drift.
    """
    traced, shapes = jax.make_jaxpr(term, return_shape=True)(jnp.int32(0))
    sums = _sum_p.bind(count, *traced.consts, term=traced.jaxpr, compensated=compensated)
    return jax.tree.unflatten(jax.tree.structure(shapes), sums)


def when[Tree](flag: Any, compute: Callable[[], Tree], otherwise: Tree) -> Tree:
    """`compute()` if the scalar flag is set, and `otherwise` if not.

    A concrete flag spares even the compilation; a batched one, the work if no member is set.
    """
    if not isinstance(flag, _jax.Tracer):
        return compute() if bool(flag) else otherwise

    def as_numbers(_: Array) -> Tree:
        return jax.tree.map(lambda a: a.astype(jnp.int32) if a.dtype == bool else a, compute())

    return jax.tree.map(
        lambda new, old: jnp.where(flag, new.astype(old.dtype), old),
        dynamic_sum(as_numbers, jnp.asarray(flag, bool)),
        otherwise,
    )


def repeat[Tree](step: Callable[[Tree], Tree], state: Tree, times: int) -> Tree:
    """Apply step some times: compiled once if the state is traced, and call by call if not."""
    if any(isinstance(leaf, _jax.Tracer) for leaf in jax.tree.leaves(state)):
        return _jax.fori_loop(0, times, lambda _, state: step(state), state)
    for _ in range(times):
        state = step(state)
    return state


def iterate[Tree](step: Callable[[Any], Any], state: Tree) -> Tree:
    """Apply step while `state.goes_on`: as one loop in a trace, and call by call outside."""
    if _jax.is_tracing():
        return _jax.while_loop(lambda state: state.goes_on, step, state)  # type: ignore[no-any-return]
    while state.goes_on:  # type: ignore[attr-defined]
        state = step(state)
    return state


def _evaluate(term: _jax.Jaxpr, operands: Sequence[Any], index: Array) -> list[Array]:
    return _jax.eval_jaxpr(term, operands, index)


def _run(count: Array, *operands: Array, term: _jax.Jaxpr, compensated: bool) -> list[Array]:
    def add(index: Array, sums: list[Any]) -> list[Any]:
        updated = []
        for (total, lost), value in zip(sums, _evaluate(term, operands, index), strict=True):
            updated.append(
                (total + value, None) if lost is None else (*two_sum(total, value + lost),)
            )
        return updated

    zeros = [_jax.zeros(v.aval) for v in term.outvars]
    if count.dtype == bool:
        # XLA would hoist a term that ignores its index out of a loop, even one of no steps.
        return _jax.cond(count, lambda: _evaluate(term, operands, jnp.int32(0)), zeros)
    start = [(zero, zero if compensated and zero.dtype == jnp.float32 else None) for zero in zeros]
    steps = jnp.asarray(count, jnp.int32)  # a constant count may arrive as a plain integer
    return [total for total, _ in _jax.fori_loop(jnp.int32(0), steps, add, start)]


def _of_some(
    term: _jax.Jaxpr, operands: Sequence[Any], chosen: Sequence[int], index: Array
) -> Callable[..., list[Array]]:
    """One term as a function of the chosen operands alone."""

    def function(*values: Array) -> list[Array]:
        replaced = dict(zip(chosen, values, strict=True))
        return _evaluate(term, [replaced.get(i, old) for i, old in enumerate(operands)], index)

    return function


def _jvp(primals: Any, tangents: Any, *, term: _jax.Jaxpr, compensated: bool) -> Any:
    (count, *operands), (_, *changes) = primals, tangents
    moving = [i for i, change in enumerate(changes) if not isinstance(change, _jax.Zero)]
    sums = _sum_p.bind(*primals, term=term, compensated=compensated)
    real = [i for i, total in enumerate(sums) if jnp.issubdtype(total.dtype, jnp.floating)]

    def change_of_term(index: Array) -> dict[int, Array]:
        _, moved = jax.jvp(
            _of_some(term, operands, moving, index),
            [operands[i] for i in moving],
            [changes[i] for i in moving],
        )
        return {i: moved[i] for i in real}

    moved = dynamic_sum(change_of_term, count, compensated=compensated)
    return sums, [
        moved[i] if i in moved else _jax.Zero(jax.typeof(total).to_tangent_aval())
        for i, total in enumerate(sums)
    ]


def _transpose(cotangents: Any, count: Array, *operands: Any, term: _jax.Jaxpr, **_: Any) -> Any:
    linear = [i for i, operand in enumerate(operands) if _jax.is_undefined_primal(operand)]
    used = [i for i, cotangent in enumerate(cotangents) if not isinstance(cotangent, _jax.Zero)]

    def pulled_back(index: Array) -> tuple[Array, ...]:
        function = _of_some(term, operands, linear, index)
        zeros = [_jax.zeros(operands[i].aval) for i in linear]
        _, pull = jax.vjp(lambda *a: [t for i, t in enumerate(function(*a)) if i in used], *zeros)
        return pull([cotangents[i] for i in used])

    sums = dict(zip(linear, dynamic_sum(pulled_back, count), strict=True)) if used else {}
    return [None, *(sums.get(i) for i in range(len(operands)))]


def _largest_batched_value(term: _jax.Jaxpr, batched: Sequence[int]) -> int:
    """How much memory each member of a batch adds. What they share is computed once."""
    own, largest = {id(term.constvars[i]) for i in batched}, 1
    for equation in term.eqns:
        if any(id(v) in own for v in equation.invars):
            own.update(map(id, equation.outvars))
            sizes = (math.prod(getattr(v.aval, "shape", ())) for v in equation.outvars)
            largest = max([largest, *sizes])
    return largest


def _batch(arguments: Any, axes: Any, *, term: _jax.Jaxpr, compensated: bool) -> Any:
    count, *operands = arguments
    batched = [i for i, axis in enumerate(axes[1:]) if axis is not None]
    members = [jnp.moveaxis(operands[i], axes[1 + i], 0) for i in batched]

    def batch_of_terms(index: Array) -> list[Array]:
        function = _of_some(term, operands, batched, index)
        if not members:
            return function()
        return tiles.map_in_tiles(function, members, cost=_largest_batched_value(term, batched))

    sums = dynamic_sum(batch_of_terms, jnp.max(count, initial=0), compensated=compensated)
    return sums, [0 if members else None] * len(sums)


def _shapes(*_: Any, term: _jax.Jaxpr, compensated: bool) -> list[Any]:
    return [v.aval.update(weak_type=False) for v in term.outvars]


@program("term", "compensated", effort="usual")
def _run_alone(arguments: Sequence[Array], term: _jax.Jaxpr, compensated: bool) -> list[Array]:
    return _run(*arguments, term=term, compensated=compensated)


_sum_p = _jax.primitive(
    "jaxreg_dynamic_sum",
    _run,
    eager=lambda *arguments, **settings: _run_alone(arguments, **settings),
    shapes=_shapes,
    jvp=_jvp,
    transpose=_transpose,
    batch=_batch,
)
