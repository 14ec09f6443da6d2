"""Underfitting and overfitting: a higher degree always fits better, but may predict worse."""

import matplotlib.pyplot as plt
import numpy as np

import jaxreg


def main(highest_degree=9):
    figure, (left, right) = plt.subplots(1, 2, figsize=(10, 4), layout="constrained")

    # Five coefficients can pass through any five points, noise and all.
    few_x, few_y = np.array([0.5, 1.0, 2.2, 3.4, 4.0]), np.array([1.0, 2.4, 2.6, 3.9, 3.5])
    grid = np.linspace(0.3, 4.2, 200)
    fits = {degree: jaxreg.fit_polynomial(few_x, few_y, degree) for degree in (1, 4)}
    for degree, fit in fits.items():
        left.plot(grid, fit.predict(grid), label=f"degree {degree}")
    left.plot(few_x, few_y, "ko")
    left.set(title="Degree 4 through five points", xlabel="x", ylabel="y")
    left.legend()

    # Leaving each point out in turn exposes what the training error hides.
    rng = np.random.default_rng(0)
    x = np.linspace(-2, 2, 20)
    y = x**3 - 2 * x + rng.normal(0, 0.5, len(x))
    degrees = range(1, highest_degree + 1)
    training = [np.mean((y - jaxreg.fit_polynomial(x, y, d).predict(x)) ** 2) for d in degrees]
    chosen = jaxreg.fit_polynomial(x, y, jaxreg.Select(degrees))
    print(f"The data is a noisy cubic. Leave-one-out error picks degree {chosen.selection.best}.")

    jaxreg.plot.selection(chosen, ax=right)
    right.plot(degrees, training, "s--", markersize=4)
    right.set(title="A noisy cubic of 20 points", ylabel="mean squared error")
    right.legend(["leave-one-out", "chosen", "training"])
    figure.savefig("polynomial_degree.png")
    return fits[4].predict(few_x) - few_y, training, chosen.selection


if __name__ == "__main__":
    main()
