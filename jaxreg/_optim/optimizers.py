"""An Optax optimiser, identified by what it computes."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import cloudpickle
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
lazy import optax

from jaxreg._numerics.arrays import STATIC, pytree
from jaxreg._numerics.captured import Captured


def _start(optimizer: Any, point: Array) -> list[Array]:
    return jax.tree.leaves(_first_state(optimizer, point))


def _first_state(optimizer: Any, point: Array) -> tuple[Any, Any]:
    """The parameters in the form that the optimiser takes, and its state."""
    pair = optax.LookaheadParams(point, point)
    parts = jax.tree.leaves(optimizer.init(pair), lambda a: isinstance(a, optax.LookaheadState))
    params = pair if any(isinstance(part, optax.LookaheadState) for part in parts) else point
    return params, optimizer.init(params)


def _step(
    optimizer: Any, cost: Any, point: Array, value: Array, gradient: Array, memory: list[Array]
) -> tuple[Array, list[Array]]:
    structure = jax.tree.structure(jax.eval_shape(partial(_first_state, optimizer), point))
    params, state = jax.tree.unflatten(structure, memory)
    update = optax.with_extra_args_support(optimizer).update
    move, state = update(gradient, state, params, value=value, grad=gradient, value_fn=cost)
    params = optax.apply_updates(params, move)
    return getattr(move, "fast", move), jax.tree.leaves((params, state))


def _point(terms: int, dtype: np.dtype) -> tuple[Any, ...]:
    return (jax.ShapeDtypeStruct((terms,), dtype),)


def _step_arguments(optimizer: Any, terms: int, dtype: np.dtype) -> tuple[Any, ...]:
    (point,), value = _point(terms, dtype), jax.ShapeDtypeStruct((), dtype)
    return point, value, point, jax.eval_shape(partial(_start, optimizer), point)


@dataclass(frozen=True)
class _LineSearch:
    """An optimiser that evaluates the cost itself. Its values are compiled in, so they name it."""

    values: tuple[Any, ...]
    optimizer: Any = field(compare=False)

    def __reduce__(self) -> Any:
        return _loaded, (self.values, cloudpickle.dumps(self.optimizer))


def _loaded(values: tuple[Any, ...], optimizer: bytes) -> _LineSearch:
    return _LineSearch(values, cloudpickle.loads(optimizer))


@pytree
class Optimizer:
    start: Captured  # point → memory
    _step: Captured
    _search: _LineSearch | None = field(metadata=STATIC)

    @classmethod
    def of(cls, optimizer: Any, terms: int) -> Optimizer:
        evaluated = []

        def stand_in(point: Array) -> Array:
            evaluated.append(True)
            return jnp.sum(point**2)

        start = Captured.of(partial(_start, optimizer), partial(_point, terms))
        example = partial(_step_arguments, optimizer, terms)
        step = Captured.of(partial(_step, optimizer, stand_in), example)
        if not evaluated:
            return cls(start, step, None)
        values = (a.tobytes() if isinstance(a, np.ndarray) else id(a) for a in step.values)
        return cls(start, step, _LineSearch(tuple(values), optimizer))

    def step(self, cost: Callable[[Array], Array], *state: Any) -> tuple[Array, list[Array]]:
        """The move and the next memory, from the point, its cost and gradient, and the memory."""
        if self._search is None:
            return self._step(*state)  # type: ignore[no-any-return]
        return _step(self._search.optimizer, cost, *state)
