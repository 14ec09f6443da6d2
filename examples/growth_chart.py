"""A growth chart: five local quantiles of made-up weights, whose spread and skew grow with age."""

import matplotlib.pyplot as plt
import numpy as np

import jaxreg

LEVELS = [0.03, 0.25, 0.5, 0.75, 0.97]


def main(children=5000):
    rng = np.random.default_rng(0)
    age = rng.uniform(1, 18, children)
    median = 7 + 2.2 * age + 20 / (1 + np.exp(13 - age))
    weight = median * np.exp(rng.normal(0, 0.1 + 0.005 * age))

    fit = jaxreg.fit_loess(age, weight, loss=jaxreg.losses.Quantile(LEVELS), span=0.4)
    grid = np.linspace(1, 18, 100)
    curves = fit.predict(grid)  # one column for each quantile
    below = [np.mean(weight < np.interp(age, grid, curve)) for curve in curves.T]
    print("Shares below the curves:", ", ".join(f"{share:.1%}" for share in below))

    figure, ax = plt.subplots(figsize=(7, 4.5), layout="constrained")
    ax.plot(age, weight, ".", color="grey", markersize=2, alpha=0.4)
    ax.plot(grid, curves, label=[f"{level:.0%}" for level in LEVELS])
    ax.set(xlabel="age (years)", ylabel="weight (kg)")
    ax.legend(title="quantile", reverse=True)
    figure.savefig("growth_chart.png")
    return np.array(below)


if __name__ == "__main__":
    main()
