"""Fit house prices by both solvers, then smooth a million points and save the picture."""

import matplotlib.pyplot as plt
import numpy as np

import jaxreg


def main(points=1_000_000):
    rng = np.random.default_rng(0)

    area = rng.uniform(800, 4000, 200)  # square feet
    bedrooms = np.round(area / 900 + rng.uniform(0, 2, 200))
    price = 90 + 0.14 * area - 9 * bedrooms + rng.normal(0, 30, 200)  # thousands of dollars
    houses = np.column_stack([area, bedrooms])

    direct = jaxreg.fit_linear(houses, price)
    descent = jaxreg.fit_linear(houses, price, solver=jaxreg.GradientDescent())
    print(direct.summary())
    print(f"\nDirect solver:    {direct.theta}")
    print(f"Gradient descent: {descent.theta} after {descent.steps} steps")
    print(f"1,650 square feet with 3 bedrooms: ${1000 * direct.predict([1650, 3]):,.0f}")

    x = rng.uniform(0, 10, points)
    y = np.sin(x**2 / 5) + x / 4 + rng.normal(0, 0.5, points)
    smooth = jaxreg.fit_loess(x, y, span=0.05)
    print(f"\n{smooth}\nAt x = 5: value {smooth.predict(5):.3f}")

    figure, (left, right) = plt.subplots(1, 2, figsize=(10, 3.8), layout="constrained")
    jaxreg.plot.curve(jaxreg.fit_linear(area, price), area, price, ax=left)
    left.set(title="A line and its 95% band", xlabel="area (square feet)", ylabel="price ($1,000)")
    jaxreg.plot.curve(smooth, x, y, level=None, ax=right)
    right.set(title=f"Exact LOESS on {points:,} points")
    figure.savefig("quickstart.png", dpi=90)
    print("Saved quickstart.png")
    return direct, descent, smooth


if __name__ == "__main__":
    main()
