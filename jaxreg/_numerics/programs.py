"""`jax.jit`, with cheap compilation for small data and a bound on the programs kept."""

import inspect
import threading
from collections import OrderedDict
from collections.abc import Callable
from contextlib import suppress
from functools import partial, wraps
from pathlib import Path
from typing import Any, Literal

import jax

from jaxreg import _jax
from jaxreg._numerics import tiles

# Of the compiler. "by size" leaves the code for small arguments unoptimised; "looping", for a
# function that passes over them many times, does so only for tiny ones. "most" takes twice as long
# as "usual", and pays for exp and log. "threaded" is "most" for work already spread over threads.
type Effort = Literal["by size", "looping", "light", "usual", "most", "threaded"]
_QUICK_CODEGEN = {"xla_cpu_parallel_codegen_split_count": 4}
_ONE_THREAD = {"xla_disable_hlo_passes": "cpu-parallel-task-assigner"}

_TINY, _SMALL = 2**9, 2**16  # values in the largest argument
_MOST_PROGRAMS = 2048
_MOST_MAPS = 30_000  # Linux allows a process 65,530, and each compiled kernel takes a few

_programs: OrderedDict[Any, Callable[..., Any]] = OrderedDict()
_lock = threading.Lock()


def _memory_maps() -> int:
    with suppress(OSError):
        return Path("/proc/self/maps").read_bytes().count(b"\n")
    return 0


def _make_room() -> None:
    """Drop the less recently used half. JAX frees a program along with its function."""
    if len(_programs) >= _MOST_PROGRAMS or _memory_maps() > _MOST_MAPS:
        for _ in range(len(_programs) // 2):
            _programs.popitem(last=False)


def _options(leaves: list[Any], effort: Effort) -> dict[str, Any]:
    if effort in ("most", "threaded"):
        return {} if effort == "most" else _ONE_THREAD
    largest = max((getattr(leaf, "size", 1) for leaf in leaves), default=0)
    if largest > _SMALL:
        return _QUICK_CODEGEN
    # Handing small loops to other threads costs more than they take.
    small = _QUICK_CODEGEN | _ONE_THREAD
    level = {"by size": 0, "looping": int(largest > _TINY), "light": 1, "usual": 2}[effort]
    return small | {"xla_backend_optimization_level": level, "xla_cpu_prefer_vector_width": 512}


def program[Result](
    *static: str, effort: Effort = "by size"
) -> Callable[[Callable[..., Result]], Callable[..., Result]]:
    """Compile a function for each value of its `static` arguments and each shape of the others."""

    def decorate(function: Callable[..., Result]) -> Callable[..., Result]:
        names = list(inspect.signature(function).parameters)

        def compiled(fixed: dict[str, Any], options: dict[str, Any] | None) -> Callable[..., Any]:
            @_jax.usual_settings()
            def run(given: dict[str, Any]) -> Any:
                return partial(function, **fixed)(**given)

            run.__name__ = function.__name__
            return jax.jit(run, compiler_options=options)

        @wraps(function)
        def call(*arguments: Any, **keywords: Any) -> Any:
            given = dict(zip(names, arguments, strict=False), **keywords)
            fixed = {name: given.pop(name) for name in static if name in given}
            (leaves, structure), nested = jax.tree.flatten(given), _jax.is_tracing()
            shapes = [getattr(leaf, "shape", None) for leaf in leaves]
            key = call, nested, tiles.on_accelerator(), structure, *fixed.items(), *shapes
            with _lock:
                found = _programs.pop(key, None)
                if found is None:
                    _make_room()
                    found = compiled(fixed, None if nested else _options(leaves, effort))
                _programs[key] = found
            return found(given)

        return call

    return decorate
