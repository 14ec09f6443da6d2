"""Which way to compute local fits, decided from sizes alone."""

from typing import NamedTuple

import numpy as np

from jaxreg._local.sample import FEW_SERIES, Sample
from jaxreg._numerics import tiles

_SPARSE_BASE = 16


class Beam(NamedTuple):
    """For small windows in several predictors, a tile looks only at its nearest leaves."""

    width: int  # how many
    leaf: int  # rows in each


class Plan(NamedTuple):
    """How the work is cut. It changes the time that a fit takes, and not its answer."""

    tile: int  # queries that share their rows
    base: int  # leaves under the lowest summaries; 0 for no summaries
    breadth: int = 1  # how many of the platform's batches of tiles go as one
    stable: bool = False  # whether each tile gets an orthonormal basis, and nodes stop at gaps
    beam: Beam | None = None  # if None, each tile tests all leaves

    @property
    def sparse(self) -> bool:
        """Whether the queries are too few to repay a deep tree, or a weighted copy of the rows."""
        return self.base == _SPARSE_BASE

    def for_second_try(self, sample: Sample) -> Plan:
        """A basis of its own needs each row's covariates, which summaries do not have."""
        return self._replace(
            stable=True, beam=None, base=0 if sample.method.covariates else self.base
        )

    def for_tracing(self, rows: int) -> Plan:
        """A backward pass adds a whole table of rows for each batch, so batches grow with those."""
        return self._replace(breadth=tiles.power_of_two_below(rows / (64 * tiles.sizes().queries)))


def _beam(sample: Sample, queries: int, tile: int, share: float) -> Beam | None:
    """Enough leaves for a tile's windows and a margin, if those are a small part of all."""
    rows, p = len(sample.x), sample.method.metric.dimension(sample.coordinates)
    leaf = min(max(tiles.power_of_two_below(rows * share / 8), tiles.LEAF), tiles.leaf_length(rows))
    between = max(tile, tiles.LEAF) * rows / max(queries, 1) * (tile > 1)
    # Leaves across the windows: those cut at the rim, a ball's diameter, and the tile's own width.
    across = 1.5 + 1.2 * (rows * share / leaf) ** (1 / p) + (between / leaf) ** (1 / p)
    width = tiles.power_of_two_below(2.5 * min(across**p, rows))
    worth = 16 * width * leaf <= rows and not sample.method.kernel.is_gaussian
    return Beam(width, leaf) if worth else None


def plan_for(sample: Sample, queries: int, shares: tuple[float, float]) -> Plan:
    """`shares` are the least and the most of the rows that a window is expected to hold."""
    rows, kernel = len(sample.x), sample.method.kernel
    p = sample.method.metric.dimension(sample.coordinates)
    reach = 4 if kernel.is_gaussian else 1
    # A tile should be narrow against its windows, or its shared centre serves them badly.
    in_window = queries * shares[0] / (1 if sample.x.dtype == np.float64 else 4)
    tile = 32 if in_window >= 16 * p else 8 if in_window >= 4 * p else 1
    # A bandwidth may hold most rows wherever they crowd together.
    window = rows * min(shares[1] * reach, 1) if sample.method.by_span else rows
    if p > 1:
        return Plan(tile, 0, beam=_beam(sample, queries, tile, shares[1]))
    summarise = kernel.degree is not None or kernel.is_gaussian
    if sample.method.covariates:  # each product of two is a further table to summarise
        summarise &= sample.method.covariates <= 8 and sample.y.shape[1] <= FEW_SERIES
        summarise &= window > 2000
    if sample.method.loss is not None:
        if not summarise or rows <= 4096 or window < 1000:
            return Plan(tile, 0)
        # The rows that lie between a tile's queries are not summarised.
        return Plan(tile if queries * 8 > rows else min(tile, 8) if queries * 32 > rows else 1, 2)
    if rows <= 1024 and sample.y.shape[1] == 1:
        return Plan(tile, 0, breadth=4)
    if not summarise or rows <= 4096 or window < 200 or queries * window < 40 * rows:
        return Plan(tile, 0)
    if queries * 16 < rows:
        return Plan(min(tile, 8) if queries * 256 > rows else 1, _SPARSE_BASE)
    return Plan(64, 4, breadth=2) if in_window >= 2**15 else Plan(tile, 2)
