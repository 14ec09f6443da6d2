"""The route of a fit with more columns than rows: through the span of those rows."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from jaxreg._frontend import centring
from jaxreg._frontend.linear.host_rows import Pieces, from_host, rows_of
from jaxreg._frontend.placement import is_traced, namespace
from jaxreg._linear import row_space
from jaxreg._linear.estimate import Estimate, Settings
from jaxreg._linear.rows import Source
from jaxreg._numerics import tiles
from jaxreg._optim.status import Status


def _follows(settings: Settings) -> bool:
    """Whether derivatives may be wanted of slopes that a ridge sets."""
    return settings.ridge is not None and is_traced(settings)


def suits(source: Source, settings: Settings) -> bool:
    rows = rows_of(source)
    n, p = rows.x.shape
    # A descent may start outside the span, and another loss's derivatives may point there.
    stays = settings.solver is None and not (settings.loss is not None and _follows(settings))
    return p > max(n, 2 * tiles.PLAIN_TERMS) and stays and rows.basis is None and not rows.axes


def fit(task: Callable[..., Estimate], source: Source, settings: Settings) -> Estimate:
    rows, follow = rows_of(source), _follows(settings)
    if isinstance(source, Pieces):
        rows = rows.cut(lambda a: np.asarray(a, source.dtype))
    x_offset = settings.x_offset.high + settings.x_offset.low
    space, x = row_space.projected(rows, x_offset, settings.ridge, follow)
    narrow: Source = replace(rows, x=x)
    if isinstance(source, Pieces):
        narrow = from_host(replace(rows, x=np.asarray(x)), source.dtype)
    found = task(narrow, None, replace(settings, x_offset=centring.no_origin(x, x.dtype)))
    if follow:
        assert settings.ridge is not None
        space = row_space.with_outside(
            space, rows, found.theta.at[0].add(-settings.y_offset), settings.ridge
        )
    is_open = (found.status == int(Status.OK)) & ~space.penalised
    status = namespace(is_open).where(is_open, int(Status.RANK_DEFICIENT), found.status)
    # What the data cannot tell is now the space's to say.
    return found._replace(status=status, null=0 * found.null, space=space)
