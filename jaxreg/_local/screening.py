"""The fast engine's tests for windows that the rules of `transects` or `resolution` may change.

Each is a necessary condition, computed from moments. The plain engine then applies the rule.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxreg._local import resolution, transects
from jaxreg._local.index import Index
from jaxreg._local.local_fit import Window
from jaxreg._local.locate import Located
from jaxreg._local.metrics import Sphere
from jaxreg._local.sample import Group, Method, Request
from jaxreg._local.sorted_index import SortedIndex
from jaxreg._numerics.arrays import epsilon
from jaxreg._numerics.dense import invert_triangle
from jaxreg._numerics.orthonormal import Orthonormal
from jaxreg._numerics.small_solve import product, transpose

# A variable as a sum of a tile's monomials: each monomial's index, and its coefficient.
type _Combination = dict[int, Any]


def _build_transect_variables(window: Window, group: Group) -> list[_Combination]:
    """Return 1, both predictors of each query's polynomial, and chord² up to a factor."""
    frame = window.frame
    exponents = np.array(frame.exponents)

    def find_power(axis: int, power: int) -> int:
        is_match = (exponents[:, axis] == power) & (exponents.sum(axis=1) == power)
        return int(is_match.argmax())

    if frame.tangents is None:
        squares = {find_power(0, 2): 1, find_power(1, 2): 1} if frame.shared.degree > 1 else {0: 0}
        return [{0: 1}, {find_power(0, 1): 1}, {find_power(1, 1): 1}, squares]
    # On a sphere, chord² is linear in the height above the tangent plane.
    assert isinstance(group.metric, Sphere)
    east, north = frame.tangents
    directions = east, north, jnp.cross(east, north, axis=0)
    return [{0: 1}, *({find_power(j, 1): each[j] for j in range(3)} for each in directions)]


def screen_transects(
    window: Window, gram: Array, group: Group, is_kept: Array | None = None
) -> Any:
    """Return (i, q): True where the window may be a transect.

    `gram` (i, terms, terms, q) is that of the tile's monomials, and `is_kept` (i, terms) marks
    the terms that the rank rule has left, if not all.
    """
    frame = window.frame
    if not transects.is_applicable(frame.own):
        return np.False_
    variables = _build_transect_variables(window, group)

    def compute_moment(left: _Combination, right: _Combination) -> Any:
        return sum(a * sum(b * gram[:, j, k] for k, b in right.items()) for j, a in left.items())

    upper = {
        (j, k): compute_moment(variables[j], variables[k]) for j in range(4) for k in range(j, 4)
    }
    moments = jnp.array([[upper[min(j, k), max(j, k)] for k in range(4)] for j in range(4)])
    t = (window.queries[:, :2] - frame.centre[:, :2, None]) / frame.unit[:, None, None]
    point = jnp.stack([t[:, 0], t[:, 1], jnp.sum(t**2, axis=1) * (frame.shared.degree > 1)])
    chord_noise: Any = 0.0
    if frame.tangents is not None:  # the height is a difference of much larger moments
        chord_noise = 4 * epsilon(gram) * (moments[1, 1] + moments[2, 2]) / moments[0, 0]
    rounding = group.metric.get_rounding_error() / frame.unit[:, None]
    kept_terms = jnp.ones((1, 1, 1), bool) if is_kept is None else is_kept.T[..., None]
    moments, point, chord_noise, rounding = lax.stop_gradient(
        (moments, point, chord_noise, rounding)
    )
    return transects.may_be_transect(
        moments, point, chord_noise, rounding, kept_terms, group.metric, frame.own
    )


def screen_edge_influence(window: Window, inverse: Array, group: Group, method: Method) -> Any:
    """Return (i, q): True where rows at the radius may set the value.

    `inverse` (i, terms, terms, q) is that of the Gram matrix.
    """
    if not (method.by_span and resolution.is_applicable(method, inverse)):
        return np.False_
    frame = window.frame
    terms = frame.combined(frame.at(window.queries, 0, group.basis_scale))
    leverage = jnp.sum(product(terms, inverse) * terms, axis=(1, 2)) * window.kernel_at_zero
    return resolution.may_depend_on_edge(leverage, group, method)


def screen_stable_fits(
    window: Window,
    basis: Orthonormal,
    gram: Array,
    inverse: Array,
    located: Located,
    index: Index,
    group: Group,
    method: Method,
    request: Request,
) -> Any:
    """Return (i, q): True where a fit in its tile's `basis` must be left to the plain engine."""
    is_kept = jnp.diagonal(basis.root, axis1=1, axis2=2) != 0
    result = screen_edge_influence(window, inverse, group, method)
    if transects.is_applicable(window.frame.own):
        # The monomials are these combinations of the basis and of the dropped terms' residuals.
        change = jax.vmap(invert_triangle)(basis.root + basis.rest)[..., None]
        change = jnp.broadcast_to(change, gram.shape)
        monomial_gram = product(transpose(change), product(lax.stop_gradient(gram), change))
        result |= screen_transects(window, monomial_gram, group, is_kept)
    if not resolution.is_applicable(method, gram) or not isinstance(index.geometry, SortedIndex):
        return result
    counts = resolution.count_distinct_rows(
        index.geometry, located.tile, located.reach, method.kernel
    )
    if located.tied is not None:
        result = (result | located.tied | bool(request.order)) & counts.has_edge_cluster
    is_power = ~np.array(window.frame.exponents)[:, 1:].any(axis=1)
    is_resolved = is_kept & ~resolution.is_marginal(basis.floor)
    power_count = jnp.sum(is_resolved & is_power[None], axis=1, keepdims=True, dtype=jnp.int32)
    return result | ((power_count <= method.degree) & (counts.window_count > power_count + 1))
