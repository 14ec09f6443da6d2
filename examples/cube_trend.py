"""Take the seasons out of every cell of a (time, lat, lon) cube that has gaps and empty cells."""

import warnings

import matplotlib.pyplot as plt
import numpy as np

import jaxreg


def main(latitudes=30, longitudes=60):
    rng = np.random.default_rng(0)
    time = np.arange("2005-01", "2025-01", dtype="datetime64[M]")
    lon, lat = np.meshgrid(np.linspace(-180, 180, longitudes), np.linspace(-70, 70, latitudes))
    years = np.arange(len(time))[:, None, None] / 12
    warming = 0.2 + 0.4 * (lat / 70) ** 3 + 0.1 * np.sin(np.radians(lon))  # °C per decade
    sea = 26 - lat**2 / 200 + warming * years / 10 - np.cos(2 * np.pi * years) * lat / 20
    sea += rng.normal(0, 0.2, sea.shape)
    sea[rng.random(sea.shape) < 0.05] = np.nan  # clouds
    sea[:, np.hypot((lon + 60) / 2, lat - 15) < 25] = np.nan  # land

    with warnings.catch_warnings(action="ignore", category=jaxreg.FitWarning):  # about the land
        fit = jaxreg.fit_stl(sea, 12, seasonal_window=13, missing="drop")
    found = (fit.trend[120:] - fit.trend[:120]).mean(axis=0)
    error = np.sqrt(np.nanmean((found - warming) ** 2))
    empty = np.sum(fit.status == jaxreg.Status.NO_DATA)
    print(f"The warming is within {error:.3f} °C per decade; {empty} cells are land.")

    figure, axes = plt.subplot_mosaic("ab;ac;ad", figsize=(11, 4.5), layout="constrained")
    image = axes["a"].pcolormesh(lon, lat, found, cmap="RdBu_r", vmin=-0.7, vmax=0.7)
    axes["a"].set(
        title="Change in the trend", xlabel="longitude", ylabel="latitude", facecolor="0.6"
    )
    figure.colorbar(image, ax=axes["a"], label="°C per decade")
    cell = jaxreg.fit_stl(sea[:, -1, -1], 12, seasonal_window=13, missing="drop")
    panels = jaxreg.plot.decomposition(cell, time, ax=[axes[key] for key in "bcd"])
    panels[0].set_title("One cell at 70° north")
    figure.savefig("cube_trend.png")
    return fit, error


if __name__ == "__main__":
    main()
