"""From η to the scale that the caller asks for."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg._frontend import checks
from jaxreg._frontend.data import Query, Schema, read_at_queries
from jaxreg._frontend.placement import AnyArray, Placement, namespace, padded
from jaxreg._numerics import tiles
from jaxreg._numerics.programs import program
from jaxreg._optim.losses import Family


@program(effort="usual")
def _mean_and_slope(loss: Family, eta: AnyArray) -> tuple[AnyArray, AnyArray]:
    # What is not finite must add nothing to a gradient.
    finite, safe = jnp.isfinite(eta), jnp.where(jnp.isfinite(eta), eta, 0)
    mean, slope = jax.jvp(loss.mean, (safe,), (jnp.ones_like(eta),))
    limits = jax.lax.stop_gradient(loss).mean(jax.lax.stop_gradient(eta))
    return jnp.where(finite, mean, limits), jnp.where(finite, jnp.abs(slope), 0)


class Link(NamedTuple):
    """Takes results of any shape on the link's scale, with no offset, to those asked for."""

    loss: Family | None  # None if η is what is asked for
    offset: AnyArray | None

    @classmethod
    def of(cls, loss: Family | None, scale: str, offset: Any, schema: Schema, query: Query) -> Link:
        checks.one_of(scale, "scale", ("response", "link"))
        if offset is not None:
            offset = read_at_queries(offset, "offset", schema, query)
            checks.finite_query(offset.reshape(-1, 1), "offset")
        return cls(loss if loss and loss.has_link and scale == "response" else None, offset)

    def _mapped(self, eta: AnyArray, place: Placement) -> tuple[AnyArray, AnyArray]:
        eta = eta if self.offset is None else eta + self.offset.astype(place.dtype)
        if self.loss is None:
            return eta, None
        if not place.host:
            return _mean_and_slope(self.loss, eta)
        flat = padded(np.ravel(eta), max(tiles.capacity(eta.size), 256))
        mean, slope = (
            np.array(a)[: eta.size].reshape(eta.shape)[()] for a in _mean_and_slope(self.loss, flat)
        )
        return mean, slope

    def value(self, eta: AnyArray, place: Placement) -> AnyArray:
        return self._mapped(eta, place)[0]

    def stderr(self, eta: AnyArray, stderr: AnyArray, place: Placement) -> AnyArray:
        """By the delta method."""
        xp, (mean, slope) = namespace(stderr), self._mapped(eta, place)
        known = ~(xp.isnan(stderr) | xp.isnan(mean))
        return xp.where(known, xp.where(known, stderr, 0) * slope, np.nan)[()]

    def interval(
        self, ends: tuple[AnyArray, AnyArray], place: Placement
    ) -> tuple[AnyArray, AnyArray]:
        lower, upper = (self.value(end, place) for end in ends)
        if self.loss is None:
            return lower, upper
        xp, centre = namespace(lower), self.value(ends[0] / 2 + ends[1] / 2, place)
        lower, upper = xp.minimum(lower, upper), xp.maximum(lower, upper)
        # The ends say nothing if the link has a pole or a turn between them, as 1 / η may.
        broken = (centre < lower) | (centre > upper)
        return xp.where(broken, np.nan, lower), xp.where(broken, np.nan, upper)
