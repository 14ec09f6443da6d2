"""Where a call computes, in which precision, and what kind of array it returns."""

import os
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import ExitStack
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg import _jax
from jaxreg._numerics import tiles

AnyArray = Any  # a NumPy array, a JAX array or a tracer


def is_traced(*trees: Any) -> bool:
    return _jax.is_tracing() and any(isinstance(a, _jax.Tracer) for a in jax.tree.leaves(trees))


def fetch(tree: Any) -> Any:
    """Concrete arrays on the host; at no cost if it is one that is there already."""
    return tree if isinstance(tree, np.ndarray | np.generic | float | int) else jax.device_get(tree)


def namespace(*arrays: Any) -> Any:
    """NumPy for host arrays and `jax.numpy` otherwise, so that plumbing is written once."""
    for array in arrays:
        if array is not None and not isinstance(array, np.ndarray) and isinstance(array, jax.Array):
            return jnp
    return np


def beside[Tree](tree: Tree, *arrays: AnyArray) -> Tree:
    """Host arrays as JAX arrays, on the device that any of some concrete ones is committed to."""
    homes = (a.sharding for a in arrays if isinstance(a, jax.Array) and a.committed)
    return jax.device_put(tree, next(homes, None))


def padded(values: AnyArray, length: int, fill: Any = 0) -> AnyArray:
    """The values with their first axis filled up to length."""
    if len(values) == length:
        return values
    xp = namespace(values)
    spare = xp.full((length - len(values), *values.shape[1:]), fill, values.dtype)
    return xp.concatenate([values, spare])


@dataclass(frozen=True)
class Placement:
    host: bool
    traced: bool
    dtype: np.dtype
    platform: str | None = None  # of concrete JAX data

    @classmethod
    def of(cls, data: Iterable[Any], others: Any = (), settings: Any = ()) -> Placement:
        """`data` sets the precision, `others` only the device, and `settings` count if traced."""
        data = [a for a in data if a is not None]
        on_device = [a for a in (*data, *jax.tree.leaves(others)) if isinstance(a, jax.Array)]
        traced = is_traced(on_device, settings)
        if not on_device and not traced:
            single = all(a.dtype == np.float32 for a in data)
            return cls(True, False, np.dtype(np.float32 if single else np.float64))

        def float_sizes(arrays: Iterable[Any]) -> list[int]:
            arrays = [a for a in arrays if isinstance(a, jax.Array)]
            return [a.dtype.itemsize for a in arrays if jnp.issubdtype(a.dtype, jnp.floating)]

        default = jax.dtypes.canonicalize_dtype(float).itemsize
        size = max(float_sizes(data) or float_sizes(on_device) or [default])
        dtype = np.dtype(np.float64 if size == 8 else np.float32)
        if traced:
            return cls(False, True, dtype)
        # JAX moves uncommitted arrays to the committed ones.
        leading = max(on_device, key=lambda a: a.committed)
        return cls(False, False, dtype, next(iter(leading.devices())).platform)

    def for_work_on(self, values: int) -> Placement:
        """Where to work on so many values. Large host data goes to an accelerator once."""
        uploads = self.host and values >= 2**16 and tiles.on_accelerator()
        return Placement(False, False, self.dtype) if uploads else self

    @classmethod
    def of_query(
        cls, fitted: Any, query: Any, others: Iterable[Any] = (), settings: Any = ()
    ) -> Placement:
        """A method's placement, from a leaf of its fit. A host query leaves the fit's precision."""
        query = query if isinstance(query, jax.Array) else None
        return cls.of((fitted, query), [a for a in others if isinstance(a, jax.Array)], settings)

    def scope(self) -> ExitStack:
        """Concrete work steps outside the caller's trace, so no tracer meets the x64 switch."""
        stack, contexts = ExitStack(), _jax.made_strict()
        if not self.traced:
            contexts.append(jax.enable_x64(self.dtype.itemsize == 8))
            contexts += [_jax.outside_traces()] if _jax.is_tracing() else []
        if self.platform not in (None, tiles.platform()):
            contexts.append(jax.default_device(self.platform))
        for context in contexts:
            stack.enter_context(context)
        return stack

    def cast[Tree](self, tree: Tree) -> Tree:
        """Every real leaf in this precision."""

        def convert(leaf: Any) -> Any:
            return (
                leaf.astype(self.dtype)
                if leaf.dtype.kind == "f" and leaf.dtype != self.dtype
                else leaf
            )

        other = {leaf.dtype for leaf in jax.tree.leaves(tree)} - {self.dtype}
        return jax.tree.map(convert, tree) if any(d.kind == "f" for d in other) else tree

    def admit(self, values: AnyArray) -> AnyArray:
        """Under a caller's `jit`, work on a concrete JAX array is traced; make it a tracer too."""
        concrete = isinstance(values, jax.Array) and not is_traced(values)
        return jax.lax.optimization_barrier(values) if self.traced and concrete else values

    def number(self, value: Any) -> AnyArray:
        """A setting as an array of this precision."""
        return (jnp if is_traced(value) else np).array(value, self.dtype)

    def keep[Tree](self, tree: Tree) -> Tree:
        """The leaves of a result, which are read-only on the host."""

        def freeze(leaf: Any) -> Any:
            leaf = np.asarray(leaf)
            if not leaf.ndim:
                return leaf[()]
            leaf.setflags(write=False)
            return leaf

        return jax.tree.map(freeze if self.host else jnp.asarray, tree)

    def deliver[Tree](self, tree: Tree) -> Tree:
        """Arrays that become the caller's own."""
        if not self.host:
            return tree
        return jax.tree.map(lambda a: np.require(np.asarray(a), requirements="W")[()], tree)


def thread_count() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(cores or 1, 8)


# In a worker thread: the events that are set when its pool, or an enclosing one, is cancelled.
_cancellations: ContextVar[tuple[threading.Event, ...]] = ContextVar("cancellations", default=())


def in_parallel[Tree](function: Callable[[Any], Tree], items: Sequence[Any]) -> Iterator[Tree]:
    """Map over chunks of concrete work, in order. XLA alone leaves cores idle on small tiles.

    After an interrupt or an error, only the running chunks finish, in nested calls too.
    """
    if len(items) < 2:
        yield from map(function, items)
        return
    placement = Placement(True, False, jax.dtypes.canonicalize_dtype(np.float64))
    device = jax.default_device.value
    cancellations = *_cancellations.get(), threading.Event()

    def run_chunk(item: Any) -> Tree:
        if any(event.is_set() for event in cancellations):
            raise CancelledError
        _cancellations.set(cancellations)
        with placement.scope(), jax.default_device(device):
            return jax.block_until_ready(function(item))

    pool = ThreadPoolExecutor(thread_count())
    try:
        yield from pool.map(run_chunk, items)
    finally:
        cancellations[-1].set()
        pool.shutdown(cancel_futures=True)


def reduce_in_pairs[Tree](combine: Callable[[Tree, Tree], Tree], items: Iterable[Tree]) -> Tree:
    """Combine parts of like size, so that rounding grows with the log of their number."""
    stack: list[Tree] = []
    for seen, item in enumerate(items, 1):
        while seen % 2 == 0:
            item, seen = combine(stack.pop(), item), seen // 2
        stack.append(item)
    total = stack.pop()
    while stack:
        total = combine(stack.pop(), total)
    return total
