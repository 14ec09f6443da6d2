"""Which mesh axes an array is spread over."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import AxisType

from jaxreg._frontend.placement import AnyArray, is_traced


class ShardedAxis(NamedTuple):
    """One array axis, divided among the devices along some axes of a mesh."""

    mesh: Any
    axes: tuple[str, ...]

    @property
    def devices(self) -> int:
        return math.prod(self.mesh.shape[axis] for axis in self.axes)

    def map(self, function: Any, in_specs: Any, out_specs: Any) -> Any:
        """Run function on each device's share. Arguments that lie otherwise are moved first."""
        mapped = jax.shard_map(
            function, mesh=self.mesh, in_specs=in_specs, out_specs=out_specs, check_vma=False
        )

        def moved(spec: Any, values: Any) -> Any:
            return jax.reshard(values, jax.NamedSharding(self.mesh, spec))

        if AxisType.Explicit not in self.mesh.axis_types:
            return mapped
        return lambda *arguments: mapped(*jax.tree.map(moved, in_specs, arguments))


def spread_of(values: AnyArray, axis: int = 0) -> ShardedAxis | None:
    """How an axis of values is divided; with no mesh axes if it is on a mesh but whole."""
    if isinstance(values, np.ndarray) or not isinstance(values, jax.Array):
        return None
    sharding = jax.typeof(values).sharding if is_traced(values) else values.sharding
    if not isinstance(sharding, jax.NamedSharding):
        return None
    mesh = sharding.mesh
    if mesh.size <= 1 or AxisType.Manual in mesh.axis_types:
        return None
    if is_traced(values) and AxisType.Explicit not in mesh.axis_types:
        # On an Auto mesh a tracer does not say how it lies, so the work is divided if it can be.
        divides = values.ndim > axis and values.shape[axis] % mesh.size == 0
        return ShardedAxis(mesh, tuple(mesh.axis_names) if divides else ())
    axes = sharding.spec[axis] if axis < len(sharding.spec) else None
    return ShardedAxis(mesh, (axes,) if isinstance(axes, str) else tuple(axes or ()))


def widest(*spreads: ShardedAxis | None) -> ShardedAxis | None:
    return max(filter(None, spreads), key=lambda spread: spread.devices, default=None)


def mesh_of(values: AnyArray) -> ShardedAxis | None:
    """The mesh that values lie on, with nothing divided."""
    spread = spread_of(values)
    return spread and spread._replace(axes=())


def _spec_of(values: AnyArray) -> tuple[Any, list[tuple[str, ...]]] | None:
    """The mesh, and each array axis's mesh axes, if values are known to lie on a mesh."""
    spread = spread_of(values)
    if spread is None or (is_traced(values) and AxisType.Explicit not in spread.mesh.axis_types):
        return None
    return spread.mesh, [(spread_of(values, k) or spread).axes for k in range(values.ndim)]


def _placed(values: AnyArray, mesh: Any, spec: list[tuple[str, ...]]) -> AnyArray:
    move: Any = jax.reshard if is_traced(values) else jax.device_put
    return move(values, jax.NamedSharding(mesh, jax.P(*(axes or None for axes in spec))))


def whole_rows(values: AnyArray) -> AnyArray:
    """Values with all their rows on every device."""
    found = _spec_of(values)
    return values if found is None else _placed(values, found[0], [(), *found[1][1:]])


def replicated(values: AnyArray) -> AnyArray:
    found = _spec_of(values)
    return values if found is None else _placed(values, found[0], [])


def regroup(values: AnyArray, old: Sequence[int], new: Sequence[tuple[int, ...]]) -> AnyArray:
    """Reshape groups of `old` axes each into the shapes `new`. A divided group stays divided."""
    shape = tuple(size for group in new for size in group)
    found = _spec_of(values)
    if found is None:
        return values.reshape(shape)
    (mesh, remaining), spec = found, []
    for count, group in zip(old, new, strict=True):
        axes, remaining = sum(remaining[:count], ()), remaining[count:]
        fits = [size % ShardedAxis(mesh, axes).devices == 0 for size in group]
        spec += [axes if True in fits and k == fits.index(True) else () for k in range(len(group))]
    if AxisType.Explicit not in mesh.axis_types:
        return _placed(values.reshape(shape), mesh, spec)
    target = jax.NamedSharding(mesh, jax.P(*(axes or None for axes in spec)))
    return jax.jit(jax.lax.reshape, static_argnums=1, static_argnames="out_sharding")(
        values, shape, out_sharding=target
    )
