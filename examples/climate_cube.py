"""Smooth a (time, lat, lon) cube in one call, and fill the gaps that each cell has of its own."""

import matplotlib.pyplot as plt
import numpy as np

import jaxreg


def main(latitudes=30, longitudes=60):
    rng = np.random.default_rng(0)
    time = np.arange("2022-01-01", "2025-01-01", 5, dtype="datetime64[D]")
    lat, lon = np.linspace(-70, 70, latitudes), np.linspace(-180, 180, longitudes)

    years = (time - time[0]) / np.timedelta64(365, "D")
    season = -np.cos(2 * np.pi * years)[:, None, None] * lat[:, None] / 5
    truth = 28 - lat[:, None] ** 2 / 150 + 3 * np.sin(np.radians(2 * lon)) + season
    observed = truth + rng.normal(0, 2, truth.shape)
    cloudy = rng.random(truth.shape) < 0.3
    observed[cloudy] = np.nan

    fit = jaxreg.fit_loess(time, observed, bandwidth=np.timedelta64(30, "D"), missing="drop")
    filled = fit.predict()
    error = np.sqrt(np.mean((filled - truth)[cloudy] ** 2))
    print(f"Filled {cloudy.sum():,} gaps to within {error:.2f} °C; one reading is good to 2 °C.")

    figure, axes = plt.subplot_mosaic("ab;cc", figsize=(10, 6), layout="constrained")
    day = 36
    for key, title, cube in (("a", "Observed", observed), ("b", "Smoothed", filled)):
        image = axes[key].pcolormesh(lon, lat, cube[day], vmin=-20, vmax=35, cmap="coolwarm")
        axes[key].set(title=f"{title}, {time[day]}", xlabel="longitude", ylabel="latitude")
    figure.colorbar(image, ax=axes["b"], label="°C")
    axes["c"].plot(time, observed[:, -1, 0], ".", time, filled[:, -1, 0])
    axes["c"].set(title="One cell at 70° north", ylabel="°C")
    figure.savefig("climate_cube.png")
    return filled, error


if __name__ == "__main__":
    main()
