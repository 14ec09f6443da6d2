"""What all queries of a group share: its rows in nodes, and the way to find neighbours."""

from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxreg._local import (
    chebyshev_tree,
    neighbours,
    quadrature,
)
from jaxreg._local.chebyshev_tree import Levels, Partition, Summaries
from jaxreg._local.neighbours import Geometry
from jaxreg._local.plan import Plan
from jaxreg._local.sample import Group, Method, Request
from jaxreg._local.sorted_index import SortedIndex
from jaxreg._local.windows import Nodes, Take, as_leaves
from jaxreg._numerics import tiles
from jaxreg._numerics.arrays import dot, nonzero_or_one


class Index(NamedTuple):
    """What all queries of a group share, and takes a pass over its rows to make."""

    geometry: Geometry | None  # None if the group's own x is all there is to it
    nodes: Nodes | Summaries  # all of them, or only the summaries if the plan is sparse
    partition: Partition | None
    weight_sum: Array | None  # for a Gaussian
    centres: Array | None  # (covariates,): about which they are multiplied out for summaries


def levels_of(group: Group, method: Method, request: Request, plan: Plan) -> Levels:
    length = (
        chebyshev_tree.node_length(method, request)
        if plan.base
        else neighbours.leaf_length(group, plan.beam)
    )
    return Levels(tiles.ceil_div(len(group.x), length), length, plan.base)


def _weighted(group: Group, request: Request, centres: Array | None, rows: Nodes) -> Nodes:
    channels = group.channels(request, rows.values)
    return rows._replace(values=channels if centres is None else channels.multiplied_out(centres))


def index_of_group(group: Group, method: Method, request: Request, plan: Plan) -> Index:
    group = quadrature.without_offset(group, method)
    if plan.stable and not method.by_span:  # so that the nearest row is one with weight
        group = group._replace(present=group.channels(request, group.rows()).weight > 0)
    geometry = neighbours.geometry_of(group, plan.beam)
    levels = levels_of(group, method, request, plan)
    leaves = as_leaves(group.x, group.rows(), levels.length)
    centres = None
    if plan.base and method.covariates:
        shares = group.prior / nonzero_or_one(group.prior.sum())
        centres = lax.stop_gradient(dot(shares, group.covariates.values))
    weighted = partial(_weighted, group, request, centres)
    nodes = weighted(leaves)
    index = Index(
        None if isinstance(geometry, SortedIndex) and group.present is None else geometry,
        nodes,
        None,
        lax.stop_gradient(jnp.sum(nodes.values.weight)) if method.kernel.is_gaussian else None,
        centres,
    )
    if not plan.base:
        return index
    tree, partition = chebyshev_tree.build(
        leaves,
        weighted,
        levels,
        method,
        lambda x: neighbours.radii(geometry, group, method, x[:, None, None])[:, 0],
        plan.stable,
    )
    return index._replace(nodes=tree if plan.sparse else tree.after(nodes), partition=partition)


def reader(index: Index, group: Group, request: Request, levels: Levels) -> Take:
    tree = index.nodes
    if not isinstance(tree, Summaries):
        return tree.take
    leaves = as_leaves(group.x, group.rows(), levels.length)

    def take(chosen: Array, listed: Array) -> Nodes:
        real = _weighted(
            group, request, index.centres, leaves.take(chosen, listed & (chosen < levels.leaves))
        )
        return tree.among(real, chosen - levels.leaves, listed)

    return take
