"""Linear regression and LOESS on JAX: exact, fast and differentiable."""

from importlib import import_module
from types import ModuleType

from jaxreg import costs, kernels, losses, reference
from jaxreg._frontend.linear.anova import Anova, anova
from jaxreg._frontend.linear.covariance import Cluster, NeweyWest
from jaxreg._frontend.linear.fit import fit_linear
from jaxreg._frontend.linear.fit_formula import fit_formula
from jaxreg._frontend.linear.influence import Influence
from jaxreg._frontend.linear.polynomial import fit_polynomial
from jaxreg._frontend.linear.result import LinearFit
from jaxreg._frontend.linear.stream import fit_linear_stream
from jaxreg._frontend.linear.summary import LinearSummary
from jaxreg._frontend.loess.fit import fit_loess
from jaxreg._frontend.loess.result import LoessFit
from jaxreg._frontend.loess.summary import LoessSummary
from jaxreg._frontend.selection import Selection
from jaxreg._frontend.stl.fit import Decomposition, fit_stl
from jaxreg._gradient_check import check_gradient
from jaxreg._optim.descent import GradientDescent
from jaxreg._optim.selection import Select
from jaxreg._optim.status import FitWarning, Status

__all__ = [
    "Anova",
    "Cluster",
    "Decomposition",
    "FitWarning",
    "GradientDescent",
    "Influence",
    "LinearFit",
    "LinearSummary",
    "LoessFit",
    "LoessSummary",
    "NeweyWest",
    "Select",
    "Selection",
    "Status",
    "anova",
    "check_gradient",
    "costs",
    "fit_formula",
    "fit_linear",
    "fit_linear_stream",
    "fit_loess",
    "fit_polynomial",
    "fit_stl",
    "kernels",
    "losses",
    "reference",
]


def __getattr__(name: str) -> ModuleType:
    # These two need optional packages, so they load on first use.
    if name in ("plot", "sklearn"):
        return import_module(f"jaxreg.{name}")
    raise AttributeError(f"module 'jaxreg' has no attribute {name!r}")
