"""Series that share their weights are fitted together; the others are mapped over."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxreg._local.sample import Covariates, Group, Sample
from jaxreg._numerics import tiles
from jaxreg._numerics.scale import Scaling
from jaxreg._optim.losses import Quantile, levels_of


def is_one_group(sample: Sample) -> bool:
    shared = all(
        a is None or a.shape[-1] == 1 for a in (sample.weights, sample.offset, sample.sizes)
    )
    return sample.y.shape[1] == 1 or (shared and sample.robust is None)


def is_linear(sample: Sample) -> bool:
    """Whether all series' fits are one matrix times y."""
    return sample.method.loss is None and sample.solver is None and is_one_group(sample)


def as_group(sample: Sample) -> Group:
    """A sample whose weights are shared, or that has one series."""
    method, prior = sample.method, sample.weights[:, 0]
    size = sample.size if sample.sizes is None else sample.sizes[..., 0]
    if method.by_span:
        scale = sample.scale[:, 0]
    elif len(size) == 1:
        scale, size = jnp.ones_like(size), size[0]
    else:
        scale, size = 1 / size, jnp.ones_like(size[0])
    p, dimension = len(scale), method.metric.dimension(len(scale))
    covariates = Covariates.of(
        sample.x[:, p:], sample.origin[p:], sample.extent[p:], sample.rounded_at[p:]
    )
    # A tangent plane has its origin at the query.
    origin = sample.origin[:p] if dimension == p else jnp.zeros_like(sample.origin[:dimension])
    return Group(
        x=sample.x[:, :p] if p == 1 else sample.x[:, :p] * scale,
        covariates=covariates,
        metric=method.metric.in_units(scale, sample.origin[:p]),
        y=sample.y,
        prior=prior,
        robust=None if sample.robust is None else sample.robust[:, 0],
        offset=sample.offset,
        levels=levels_of(method.loss),
        present=None if method.presence == "all" else prior > 0,
        known=sample.known,
        size=size,
        scale=scale,
        basis_origin=jnp.concatenate([origin, sample.origin[p:]]),
        basis_scale=jnp.concatenate([scale[:dimension], covariates.scale]),
        extent=jax.lax.stop_gradient(jnp.max(sample.extent[:p] * scale)),
        rounded_at=sample.rounded_at[:p] * scale,
        y_origin=sample.y_origin,
        scaling=Scaling(sample.y_exponent, sample.weight_exponent[0]),
        solver=sample.solver,
    )


def own_parts(sample: Sample) -> dict[str, Array]:
    """The arrays that have an entry for each series, along their last axis."""
    init = None if sample.solver is None else sample.solver.init
    names = ["y", "weights", "robust", "offset", "scale", "sizes", "status"]
    names += ["y_origin", "y_rounded_at", "y_exponent", "weight_exponent"]
    parts = {name: getattr(sample, name) for name in names} | {
        "init": init,
        "levels": levels_of(sample.method.loss),
    }
    return {k: a for k, a in parts.items() if a is not None and a.shape[-1] == sample.y.shape[1]}


def with_parts(sample: Sample, parts: dict[str, Any]) -> Sample:
    parts = dict(parts)
    if "init" in parts and sample.solver is not None:
        parts["solver"] = replace(sample.solver, init=parts.pop("init"))
    if "levels" in parts:
        parts["method"] = replace(sample.method, loss=Quantile(parts.pop("levels")))
    return replace(sample, **parts)


def first_of(sample: Sample) -> Sample:
    """The first series, as if it were valid, for work on the weights that all share."""
    first = jax.tree.map(lambda a: a[..., :1], own_parts(sample))
    return replace(with_parts(sample, first), status=np.zeros(1, np.int32))


def map_series[Tree](function: Callable[..., Tree], sample: Sample, *given: Any, cost: int) -> Tree:
    """function(one series' sample, its share of `given`), joined along the last axis."""

    def alone(*own: Any) -> Tree:
        parts, *rest = jax.tree.map(lambda a: a[..., None], own)
        return function(with_parts(sample, parts), *rest)

    arguments = jax.tree.map(lambda a: jnp.moveaxis(a, -1, 0), [own_parts(sample), *given])
    results = tiles.map_in_tiles(alone, arguments, cost=cost)
    return jax.tree.map(lambda a: jnp.moveaxis(a[..., 0], 0, -1), results)


def map_groups[Tree](
    function: Callable[..., Tree], sample: Sample, *given: Any, queries: int
) -> Tree:
    """function(group, its share of `given`), joined along the last axis."""
    if is_one_group(sample):
        return function(as_group(sample), *given)
    # Where all series have the same neighbours, those stay unbatched, and so are found once.
    shared = as_group(sample)

    def of_series(series: Sample, *given: Any) -> Tree:
        group = as_group(series)
        if sample.method.presence != "own":
            group = group._replace(present=shared.present)
        return function(group, *given)

    return map_series(of_series, sample, *given, cost=(len(sample.x) + queries) * 2)
