"""How much work is done at once. Every size that suits a platform is set here."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxreg import _jax


class Sizes(NamedTuple):
    values: int  # the largest temporary of one loop step
    block: int  # values of X in one block of a linear pass
    panels: int  # column panels that a block's product may be cut into
    piece: int  # values that go from the host to the device at once
    pairs: int  # of a LOESS query and a row, in one step
    queries: int  # LOESS queries that are summed at once
    located: int  # LOESS queries whose windows are searched for at once
    boxes: int  # tests of a tile of queries against a leaf, at once
    resident: int  # values of a host X that the device keeps for all passes


# A CPU's tiles stay in cache and on one thread.
# An accelerator's must be large enough to hide a kernel launch.
_CPU = Sizes(
    values=2**17,
    block=2**15,
    panels=8,
    piece=2**20,
    pairs=2**15,
    queries=2**8,
    located=2**15,
    boxes=2**23,
    resident=0,
)
_ACCELERATOR = Sizes(
    values=2**26,
    block=2**26,
    panels=1,
    piece=2**26,
    pairs=2**26,
    queries=2**18,
    located=2**22,
    boxes=2**24,
    resident=2**28,
)


# Up to so many rows and series, the plain engines serve. They compile sooner, and run soon enough.
PLAIN_ROWS = 256
PLAIN_SERIES = 8
PLAIN_TERMS = 16

LEAF = 16  # rows in the shortest leaf


def platform() -> str:
    """Where work goes now. A call makes its data's platform the default."""
    device = jax.default_device.value
    return jax.default_backend() if device is None else getattr(device, "platform", device)  # type: ignore[return-value]


def on_accelerator() -> bool:
    return platform() != "cpu"


def sizes() -> Sizes:
    return _ACCELERATOR if on_accelerator() else _CPU


def ceil_div(a: Any, b: Any) -> Any:
    return -(-a // b)


def power_of_two_below(count: float) -> int:
    return 1 << max(int(count).bit_length() - 1, 0)


def power_of_two_at_least(count: int) -> int:
    return 1 << (count - 1).bit_length()


def capacity(count: int, width: int = 1) -> int:
    """The shared length that concrete inputs are padded to, so that compilations are reused."""
    if width > 64 and count * width > 2**20 and count < 24576:
        return ceil_div(count, 64) * 64  # the padding would cost more than a compilation
    for size in (16, 256, 1024, 4096, 24576):
        if count <= size:
            return size
    # Multiples of 15·2^k divide into whole leaves of any length, which spares a padded copy.
    step = 15 * max(power_of_two_below(count) // 256, 2048)
    return ceil_div(count, step) * step


def pad_rows(values: Array, length: int, fill: Any = 0) -> Array:
    if len(values) == length:
        return values
    widths = [(0, length - len(values))] + [(0, 0)] * (values.ndim - 1)
    return jnp.pad(values, widths, constant_values=fill)


def map_in_tiles(function: Callable[..., Any], arguments: Sequence[Any], *, cost: int) -> Any:
    """`vmap(function)(*arguments)`, on as many members at once as fit, at `cost` values each."""
    count = len(jax.tree.leaves(arguments)[0])
    most = max(sizes().values // max(cost, 1), 1)
    if count <= most:
        return jax.vmap(function)(*arguments)
    # Equal tiles compile the body once. A divisor of the count also spares a padded copy.
    even = [size for size in range(most, most // 2, -1) if count % size == 0]
    size = even[0] if even else ceil_div(count, ceil_div(count, most))
    steps = ceil_div(count, size)

    def tiled(values: Array) -> Array:
        spare = steps * size - count
        return jnp.concatenate([values, values[:spare]]).reshape(steps, size, *values.shape[1:])

    # A backward pass would otherwise keep the intermediates of every tile.
    of_tile = jax.checkpoint(lambda tile: jax.vmap(function)(*tile), prevent_cse=False)
    results = lax.map(of_tile, jax.tree.map(tiled, arguments))
    return jax.tree.map(lambda a: a.reshape(steps * size, *a.shape[2:])[:count], results)


def leaf_length(count: int) -> int:
    """For rows in several dimensions, where each tile of queries tests every leaf's box."""
    return max(LEAF, power_of_two_below(count**0.5 / 8))


def tiled_under_vmap(function: Callable[..., Any], cost: int) -> Callable[..., Any]:
    """The function, taking a batch a tile at a time. It cannot be differentiated in reverse."""
    tiled = jax.custom_batching.custom_vmap(function)

    @tiled.def_vmap
    @_jax.usual_settings()
    def batch(_: int, batched: Any, *arguments: Any) -> Any:
        (leaves, structure), flags = jax.tree.flatten(arguments), jax.tree.leaves(batched)

        def member(own: dict[int, Array]) -> Any:
            return function(
                *jax.tree.unflatten(structure, [own.get(k, a) for k, a in enumerate(leaves)])
            )

        own = {k: leaf for k, leaf in enumerate(leaves) if flags[k]}
        results = map_in_tiles(member, [own], cost=cost)
        return results, jax.tree.map(lambda _: True, results)

    return tiled
