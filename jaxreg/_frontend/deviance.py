"""The members of a summary that are sums of squares, and so may leave their dtype's range."""

from collections.abc import Mapping
from typing import Any

from jax import Array

from jaxreg._frontend import report, scaling
from jaxreg._frontend.placement import AnyArray, Placement
from jaxreg._optim.losses import Family, Likelihood

NAMES = "deviance", "null_deviance", "dispersion"


def taken_from(
    members: dict[str, Any], loss: Family | None, exponent: AnyArray, series: tuple[int, ...]
) -> dict[str, scaling.Scaled]:
    """Move the deviances, (series,) each, out of some members. They are scaled by 2^exponent."""
    found = {name: members.pop(name, None) for name in NAMES}
    if loss is not None and not isinstance(loss, Likelihood):
        return {}
    return {
        k: scaling.Scaled(a.reshape(series), exponent.reshape(series)) for k, a in found.items()
    }


class Deviances:
    """Each is R's; None for a loss that is no likelihood. Squared error is the Gaussian's."""

    _deviances: Mapping[str, scaling.Scaled]

    def _restored(self, name: str) -> Array | None:
        if name not in self._deviances:
            return None
        values, exponent, _ = self._deviances[name]
        place = Placement.of([values])
        with place.scope():
            return place.keep(report.restore(**{name: scaling.Scaled.spread(values, exponent)})[0])

    @property
    def deviance(self) -> Array | None:
        """Twice the log-likelihood's shortfall from that of a perfect fit, at a dispersion of 1."""
        return self._restored("deviance")

    @property
    def null_deviance(self) -> Array | None:
        """The deviance without predictors."""
        return self._restored("null_deviance")

    @property
    def dispersion(self) -> Array | None:
        """1 for logistic and Poisson fits, and otherwise Pearson's estimate."""
        return self._restored("dispersion")
