"""A way for Ctrl-C to reach a compiled loop, which Python cannot stop from outside."""

import signal
import threading
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxreg import _jax

_interrupted = threading.Event()


def while_loop(
    goes_on: Callable[..., Array], step: Callable[..., Any], start: Any, run: int
) -> Any:
    """A loop over states with a count of `steps`, which looks for an interrupt after each run."""

    def wanted(state: Any) -> Array:
        stopped = jax.pure_callback(
            lambda steps: np.full(steps.shape, _interrupted.is_set()),
            jax.ShapeDtypeStruct((), bool),
            state.steps,
            vmap_method="broadcast_all",
        )
        return goes_on(state) & jnp.logical_not(stopped)

    def some_steps(first: Any) -> Any:
        return _jax.while_loop(lambda s: goes_on(s) & (s.steps - first.steps < run), step, first)

    return _jax.while_loop(wanted, some_steps, start)


def watched(work: Callable[[], Any], solver: Any) -> Any:
    """Do some work. On Ctrl-C, end the loops of an interruptible solver, and then raise it."""
    if solver is None or not solver.interruptible or _jax.is_tracing():
        return work()
    usual = signal.getsignal(signal.SIGINT) is signal.default_int_handler
    if not usual or threading.current_thread() is not threading.main_thread():
        return work()
    signal.signal(signal.SIGINT, lambda *_: _interrupted.set())
    try:
        return jax.block_until_ready(work())
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        if _interrupted.is_set():
            _interrupted.clear()
            raise KeyboardInterrupt
