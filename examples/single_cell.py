"""Find the variable genes in single-cell counts: those far above the mean-variance trend.

Rare genes share a handful of means, and such ties are where LOESS programs tend to fail.
"""

import matplotlib.pyplot as plt
import numpy as np

import jaxreg


def main(genes=20_000, cells=500):
    rng = np.random.default_rng(0)
    expression = rng.lognormal(-3.5, 2.5, genes)
    variable = (expression > 0.5) & (rng.random(genes) < 0.03)
    shape = np.where(variable, 0.15, 3.0)
    counts = rng.poisson(rng.gamma(shape, expression / shape, (cells, genes)))

    seen = counts.var(axis=0) > 0
    log_mean = np.log10(counts.mean(axis=0)[seen])
    log_variance = np.log10(counts.var(axis=0, ddof=1)[seen])
    print(f"{seen.sum():,} genes have only {len(np.unique(log_mean)):,} distinct means.")

    trend = jaxreg.fit_loess(log_mean, log_variance, span=0.3, degree=2)
    top = np.argsort(trend.predict() - log_variance)[: variable.sum()]
    found = variable[seen][top].mean()
    print(f"Of the {len(top)} genes furthest above the trend, {found:.0%} are truly variable.")

    ax = jaxreg.plot.curve(trend, log_mean, log_variance, level=None)
    ax.plot(log_mean[top], log_variance[top], ".", color="darkorange", label="most variable")
    ax.set(xlabel="log₁₀ mean", ylabel="log₁₀ variance")
    ax.legend()
    plt.savefig("single_cell.png")
    return found


if __name__ == "__main__":
    main()
