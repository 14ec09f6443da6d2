"""One picture from each function of `jaxreg.plot`, but for `decomposition`."""

import matplotlib.pyplot as plt
import numpy as np

import jaxreg
from jaxreg import plot


def main():
    rng = np.random.default_rng(0)
    x = rng.uniform(0, 10, 200)
    y = np.sin(x) + rng.normal(0, 0.1 + x / 25)
    smooth = jaxreg.fit_loess(x, y, span="auto", cov="HC3")
    figure, axes = plt.subplots(3, 3, figsize=(12, 10), layout="constrained")
    ax = dict(enumerate(axes.flat))

    days = np.datetime64("2024-01-01") + (x * 50).astype("timedelta64[D]")
    for name, lift in ("north", 0), ("east", 2), ("south", 4):
        fit = jaxreg.fit_loess(days, y + lift, span=0.4)
        plot.curve(fit, days, y + lift, label=name, ax=ax[0]).legend(ncols=3, fontsize="small")
    plot.curve(smooth, x, y, order=1, ax=ax[1])
    levels = jaxreg.losses.Quantile([0.1, 0.25, 0.5, 0.75, 0.9])
    plot.curve(jaxreg.fit_loess(x, y, loss=levels, span=0.5), x, y, ax=ax[2])
    plot.window(jaxreg.fit_loess(x, y, span=0.25, degree=1), x, y, 3.5, ax=ax[3]).legend(
        loc="upper left", fontsize="small"
    )
    arc = np.column_stack([np.cos(x / 2.5), np.sin(x / 2.5)]) + rng.normal(0, 0.12, (200, 2))
    plot.surface(jaxreg.fit_loess(arc, y, span=0.3, degree=1), arc, ax=ax[4])
    plot.selection(smooth, ax=ax[5])
    plot.residuals(smooth, x, y, ax=ax[6])
    moved, solver = x / 4 - 0.75, jaxreg.GradientDescent(0.3, standardize=False, tol=1e-3)
    descent = jaxreg.fit_linear(moved, y + x, solver=solver)
    plot.history(descent, ax=ax[7])
    plot.path(descent, moved, y + x, ax=ax[8])
    titles = "curve, for groups", "curve, order=1", "curve, of quantiles", "window", "surface"
    for k, title in enumerate([*titles, "selection", "residuals", "history", "path"]):
        ax[k].set_title(title)
    figure.savefig("plots.png", dpi=80)

    frame = {"x": x[:40], "y": np.exp(x[:40] / 4 + y[:40] / 4)}
    panels = plot.diagnostics(jaxreg.fit_formula("y ~ x", frame), frame)
    panels[0].figure.savefig("diagnostics.png", dpi=80)
    return smooth


if __name__ == "__main__":
    main()
