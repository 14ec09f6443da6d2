"""A calibration curve: how often events happen, against how likely a model said they were."""

import matplotlib.pyplot as plt
import numpy as np

import jaxreg


def main(cases=20_000):
    rng = np.random.default_rng(0)
    log_odds = rng.normal(-1, 1.2, cases)
    happened = rng.logistic(size=cases) < log_odds
    # This model is too sure of itself: its log-odds are 1.6 times the truth.
    forecast = 1 / (1 + np.exp(-1.6 * log_odds))

    fit = jaxreg.fit_loess(forecast, happened, loss="logistic", span=0.3)
    grid = np.linspace(0.01, 0.99, 99)
    curve, (lower, upper) = fit.predict(grid), fit.interval(grid)
    truth = 1 / (1 + ((1 - grid) / grid) ** (1 / 1.6))
    print(f"A forecast of 90% comes true {fit.predict(0.9):.0%} of the time.")

    figure, ax = plt.subplots(figsize=(5, 5), layout="constrained")
    ax.plot([0, 1], [0, 1], ":", color="grey", label="a calibrated model")
    ax.plot(grid, truth, "--", color="black", label="the truth")
    (line,) = ax.plot(grid, curve, label="local logistic fit")
    ax.fill_between(grid, lower, upper, color=line.get_color(), alpha=0.25, lw=0)
    ax.set(xlabel="forecast", ylabel="share that happened", aspect="equal")
    ax.legend()
    figure.savefig("calibration.png")
    return np.abs(curve - truth).mean()


if __name__ == "__main__":
    main()
