"""The end of the fast path: from the moments of tiles of windows to their fits."""

import itertools
import math
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxreg._local import local_descent
from jaxreg._local.basis import Monomials, Polynomial
from jaxreg._local.sample import FEW_SERIES, Covariates, Group, LocalFits, Method, Request
from jaxreg._local.windows import Nodes
from jaxreg._numerics import small_solve, terms
from jaxreg._numerics.arrays import einsum
from jaxreg._numerics.orthonormal import combined
from jaxreg._numerics.small_solve import product
from jaxreg._optim.status import Status


def pick(options: list[Any], choices: Sequence[int]) -> Array:
    """Arrays (i, c) → (i, choices, c). Selections fuse into one pass, as stacking does not."""
    chosen, picked = np.array(choices)[:, None], options[choices[0]][:, None]
    if len(set(choices)) > 4:
        return jnp.stack(options, axis=1)[:, chosen[:, 0]]
    for k in set(choices) - {choices[0]}:
        picked = jnp.where(chosen == k, options[k][:, None], picked)
    return jnp.broadcast_to(picked, (len(picked), len(choices), picked.shape[2]))


def monomials(t: list[Array], exponents: Sequence[tuple[int, ...]]) -> Array:
    """p arrays (i, c) → (i, terms, c)"""
    degree = max(*map(sum, exponents), 1)
    factors = [
        [j for j, k in enumerate(row) for _ in range(k)] + [len(t)] * degree for row in exponents
    ]
    options = [*t, jnp.ones_like(t[0])]
    return reduce(jnp.multiply, (pick(options, [row[k] for row in factors]) for k in range(degree)))


class LocalBasis(NamedTuple):
    """A tile's terms: monomials in (variables − centre) / their units, or combinations of those.

    On a sphere the variables are those of space, and each query combines its own terms from them.
    """

    centre: Array  # (i, variables)
    unit: Array  # (i,)
    shared: Monomials
    covariates: Covariates
    tangents: Array | None = None  # (2, 3, i, q): each query's plane on a sphere
    root: Array | None = None  # (i, terms, terms), upper triangular

    @property
    def exponents(self) -> terms.Exponents:
        return self.shared.exponents

    @property
    def own(self) -> Monomials:
        """Those of one query's polynomial."""
        return self.shared if self.tangents is None else self.shared._replace(predictors=2)

    def coordinates(self, rows: Nodes) -> list[Array]:
        """(i, c) for each variable. Only rows of no weight are far enough to be clipped."""
        offset, p = 0 if rows.offset is None else rows.offset, len(rows.x)
        gaps = (x - self.centre[:, j, None] + offset for j, x in enumerate(rows.x))
        t = [gap * (1 / self.unit)[:, None] for gap in gaps]
        t = [jnp.clip(each, -128, 128) for each in t]
        for j, z in enumerate(rows.values.covariates):
            near = self.centre[:, p + j, None]
            gap = self.covariates.tied_to(j, near, z) - near
            # A fill value may be too large to square. NaN leaves its tile to the plain engine.
            t.append(jnp.where(jnp.abs(gap) < float(jnp.finfo(z.dtype).max) ** 0.3, gap, jnp.nan))
        return t

    def to_own_terms(self) -> Array | None:
        """(i, terms, own terms, q): each query's terms as sums of the tile's, where they differ."""
        if self.tangents is None or not self.shared.degree:
            return None
        zero = jnp.zeros_like(self.tangents[0, 0])
        shares = [dict.fromkeys(self.exponents, zero) for _ in self.own.exponents]
        for column, (east, north, *covariates) in zip(shares, self.own.exponents, strict=True):
            directions = [self.tangents[0]] * east + [self.tangents[1]] * north
            for axes in itertools.product(range(3), repeat=len(directions)):
                share = math.prod(along[j] for along, j in zip(directions, axes, strict=True))
                column[(*map(axes.count, range(3)), *covariates)] += share
        return jnp.stack([jnp.stack(list(column.values()), axis=1) for column in shares], axis=2)

    def at_rows(self, rows: Nodes) -> Array:
        """(i, terms, c)"""
        columns = monomials(self.coordinates(rows), self.exponents)
        if self.root is None:
            return columns
        # Rows of no weight may lie where these are too large to square.
        most = jnp.finfo(columns.dtype).max ** 0.4
        return jnp.clip(jax.vmap(combined)(columns, self.root), -most, most)

    def combined(self, monomials: Array) -> Array:
        """The terms, from the monomials (i, parts, terms, q)."""
        if self.root is None:
            return monomials
        return product(monomials, self.root[..., None])

    def at(self, queries: Array, order: int, scale: Array) -> Array:
        """(i, parts, terms, q): the queries' own monomials, or their derivatives by raw x."""
        exponents, units = np.array(self.own.exponents), self.shared.by_variable(self.unit[:, None])
        stretch = self.own.by_variable(scale[None, : self.own.predictors] / self.unit[:, None])

        def part(point: Array, orders: np.ndarray) -> Array:
            t = list((point - self.centre.T[..., None]) / units.T[..., None])
            if self.tangents is not None:
                t[:3] = [sum(along[j] * t[j] for j in range(3)) for along in self.tangents]  # type: ignore[misc]
            if not orders.any():
                return monomials(t, self.own.exponents)
            factors = np.vectorize(math.perm)(exponents, orders).prod(axis=1).astype(t[0].dtype)
            along = stretch[:, orders.argmax(), None, None] ** int(orders.max())
            return (
                monomials(t, np.maximum(exponents - orders, 0).tolist()) * factors[:, None] * along
            )

        points = self.shared.points(queries.swapaxes(0, 1), self.covariates.zero)
        orders = self.own.orders(order)[: None if order else 1]
        return jnp.stack(list(map(part, points[: len(orders)], orders, strict=True)), axis=1)


class Window(NamedTuple):
    """Tiles whose weights are settled."""

    queries: Array  # (i, variables, q)
    radius: Array  # (i, q)
    frame: LocalBasis
    kernel_at_zero: Array | float  # (i, q)
    # Σ visit(rows, kernel weights (i, c, q)) over the windows; the rows' values are `Channels`
    sum: Callable[[Callable[[Nodes, Array], Array]], Array]


def _through_operator(window: Window, mix: Array, visit: Callable[[Array, Nodes], Array]) -> Array:
    """Σ visit(l / w, rows), for the operator (i, parts, c, q) that mixes the terms so."""
    change = window.frame.to_own_terms()
    mix = mix if change is None else product(mix, small_solve.transpose(change))

    def with_operator(rows: Nodes, kernel: Array) -> Array:
        at_rows = window.frame.at_rows(rows)[:, None, ..., None]
        if mix.shape[2] <= 6:
            polynomial = sum(at_rows[:, :, k] * mix[:, :, k, None] for k in range(mix.shape[2]))
        else:
            polynomial = einsum("itc,iftq->ifcq", at_rows[:, 0, ..., 0], mix)
        return visit(kernel[:, None] * polynomial, rows)

    return window.sum(with_operator)


def _descend(window: Window, gram: Array, moments: Array, group: Group) -> tuple[Array, Array]:
    """Each query's coefficients (i, terms, series, q) and status (i, series, q), by descent."""
    frame, root = window.frame, small_solve.whiten(lax.stop_gradient(gram)).root
    targets = product(small_solve.transpose(root), moments)
    root = root if frame.root is None else product(frame.root[..., None], root)
    size = lax.rsqrt(window.kernel_at_zero + jnp.zeros_like(window.radius))

    def of_query(root: Array, target: Array, size: Array, *where: Array) -> tuple[Array, Array]:
        basis = Polynomial(where[0], where[1], frame.own)
        return local_descent.descend(root, target, size, basis, group)

    over_tile = jax.vmap(of_query, in_axes=(-1, -1, -1, None, None), out_axes=-1)
    return jax.vmap(over_tile)(root, targets, size, frame.centre, frame.unit)


def wants_moments_of_y(group: Group, method: Method) -> bool:
    """The operator suits many series, unless it has as many parts as there are terms."""
    return group.y.shape[1] <= FEW_SERIES or group.solver is not None or method.coefficients


def answer(
    window: Window,
    gram: Array,
    inverse: Array,
    moments: Array | None,
    status: Array,
    group: Group,
    request: Request,
    squared_gram: Array | None = None,
    estimable: Array | None = None,
) -> LocalFits:
    """The fits of i·q queries, from y's moments (i, terms, series, q) and a status (i, q).

    `squared_gram` has the squared kernel, and spares a second visit to the rows for l's squares.
    `estimable` is (i, q, parts), or None if no term was dropped.
    """
    frame, queries = window.frame, window.queries
    at_queries = frame.at(queries, request.order, group.basis_scale)
    wanted = frame.combined(at_queries)
    mix = product(wanted, inverse)
    if moments is None:
        value = _through_operator(
            window, mix, lambda op, rows: einsum("ifcq,ics->iqfs", op, rows.values.y_matrix())
        )
    else:
        value = jnp.moveaxis(product(mix, moments), -1, 1)
    status = status[..., None]
    if group.solver is not None:
        assert moments is not None
        coef, walked = _descend(window, gram, moments, group)
        walked, descended = (
            jnp.moveaxis(walked, -1, 1),
            jnp.moveaxis(product(at_queries, coef), -1, 1),
        )
        # The value is the descent's; its derivative is that of the minimum.
        value = lax.stop_gradient(descended) + (value - lax.stop_gradient(value))
        solved = (status == int(Status.OK)) | (status == int(Status.RANK_DEFICIENT))
        status = jnp.where(solved & (walked != int(Status.OK)), walked, status)

    determined = leverage = squares = None
    if request.order:
        own = [frame.own.exponents.index(tuple(row)) for row in frame.own.orders(request.order)]
        determined = jnp.moveaxis(small_solve.diagonal(inverse)[:, np.array(own)] > 0, -1, 1)[
            ..., None
        ]
    if request.leverage:
        own_weight = jnp.sum(mix[:, 0] * wanted[:, 0], axis=1) * window.kernel_at_zero
        leverage = own_weight[..., None]
    if squared_gram is not None:
        squares = jnp.sum(product(mix, squared_gram) * mix, axis=2).swapaxes(1, 2)[..., None]
    elif request.squares:
        squares = _through_operator(
            window, mix, lambda op, rows: einsum("ifcq,ic->iqf", op**2, rows.values.square)
        )[..., None]
    radius = window.radius[..., None] if request.radius else None
    fits = LocalFits(value, status.astype(jnp.int8), determined, leverage, squares, radius)
    if request.has_variance:
        assert squares is not None
        is_estimable = jnp.ones(squares.shape, bool) if estimable is None else estimable[..., None]
        fits = fits._replace(estimable=is_estimable[:, :, : squares.shape[2]])
    return jax.tree.map(lambda a: a.reshape(-1, *a.shape[2:]), fits)
