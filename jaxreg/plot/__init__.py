"""Pictures of fits, on Matplotlib axes.

Each function draws one series on `ax`, or on a new figure if that is None, and returns the axes.
A plot of several panels takes and returns a list of them.
Those that need the data take it as it was given to the fit, since a `LinearFit` keeps no rows.
"""

from jaxreg.plot._decomposition import decomposition
from jaxreg.plot._descent import history, path
from jaxreg.plot._diagnostics import diagnostics, residuals, selection
from jaxreg.plot._fits import curve, surface, window

__all__ = [
    "curve",
    "decomposition",
    "diagnostics",
    "history",
    "path",
    "residuals",
    "selection",
    "surface",
    "window",
]
