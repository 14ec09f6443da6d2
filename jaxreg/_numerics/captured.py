"""A user's function as a pytree: what it computes is static, and the values it uses are leaves.

So an equal function compiles nothing, and a value that it closes over is never stale and has a
derivative.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import cloudpickle
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxreg import _jax
from jaxreg._numerics.arrays import STATIC, pytree

Example = Callable[[np.dtype], tuple[Any, ...]]  # a function's arguments, in some precision
_DTYPES = np.dtype(np.float32), np.dtype(np.float64)


@dataclass(frozen=True)
class _Computation:
    """Equal where the printed jaxprs are."""

    text: str
    moving: tuple[bool, ...]  # which of the values were traced
    source: tuple[Callable[..., Any], Example] = field(compare=False)
    jaxprs: tuple[_jax.Jaxpr, ...] = field(compare=False)  # one for each precision
    structure: Any = field(compare=False)  # of the result

    def __reduce__(self) -> Any:
        return _traced_again, (cloudpickle.dumps(self.source),)


def _traced_again(source: bytes) -> _Computation:
    return Captured.of(*cloudpickle.loads(source)).computation


@pytree
class Captured:
    values: list[Any]  # of the float32 jaxpr, and then of the float64 one
    computation: _Computation = field(metadata=STATIC)

    @classmethod
    def of(cls, function: Callable[..., Any], example: Example) -> Captured:
        jaxprs, values = [], []
        for dtype in _DTYPES:
            # Inner `jit`s are opened, since they would hide what they close over. The new lambda
            # keeps JAX from reusing an earlier trace.
            with jax.enable_x64(dtype.itemsize == 8), _jax.usual_settings(), jax.disable_jit():
                trace = jax.make_jaxpr(lambda *given: function(*given), return_shape=True)
                traced, result = trace(*_jax.on_every_device(example(dtype)))
            jaxpr, own = _jax.with_numbers_as_arguments(traced)
            jaxprs.append(jaxpr)
            values += own
        moving = tuple(isinstance(value, _jax.Tracer) for value in values)
        values = [a if moves else np.array(a) for a, moves in zip(values, moving, strict=True)]
        source, structure = (function, example), jax.tree.structure(result)
        text = str(jaxprs)
        text += _jax.derivative_text(jaxprs[0]) if "custom_" in text else ""
        return cls(values, _Computation(text, moving, source, tuple(jaxprs), structure))

    def __call__(self, *arguments: Any) -> Any:
        """The function's result, in the precision of its first argument."""
        known, leaves = self.computation, jax.tree.leaves(_jax.on_every_device(arguments))
        double, split = leaves[0].dtype == np.float64, len(known.jaxprs[0].invars) - len(leaves)
        jaxpr, own = known.jaxprs[double], slice(split, None) if double else slice(split)
        values = [
            jnp.asarray(value if moves else lax.stop_gradient(value), var.aval.dtype)  # type: ignore[attr-defined]
            for value, moves, var in zip(
                self.values[own], known.moving[own], jaxpr.invars, strict=False
            )
        ]
        return jax.tree.unflatten(known.structure, _jax.eval_jaxpr(jaxpr, [], *values, *leaves))

    def elementwise(self, *arrays: Array) -> Array:
        """A function of scalars, over arrays."""
        function: Callable[..., Array] = self.__call__
        arrays = tuple(jnp.broadcast_arrays(*arrays))
        for _ in range(arrays[0].ndim):
            function = jax.vmap(function)
        return function(*arrays).astype(arrays[0].dtype)
