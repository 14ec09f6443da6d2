"""Map how fast the air cools with height, from stations all over a made-up globe."""

import matplotlib.pyplot as plt
import numpy as np

import jaxreg


def lapse_rate(lon, lat):
    """°C per km of height."""
    lon, lat = np.radians(lon), np.radians(lat)
    return -6.5 + 2 * np.sin(lat) ** 2 + 1.5 * np.cos(lat) ** 2 * np.cos(2 * lon)


def main(stations=5000, resolution=90):
    rng = np.random.default_rng(0)
    lon, lat = rng.uniform(-180, 180, stations), np.degrees(np.arcsin(rng.uniform(-1, 1, stations)))
    height = rng.exponential(0.8, stations)
    sea_level = 28 - 40 * np.sin(np.radians(lat)) ** 2
    temperature = sea_level + lapse_rate(lon, lat) * height + rng.normal(0, 1.5, stations)

    sites = np.column_stack([lon, lat])
    fit = jaxreg.fit_loess(
        sites, temperature, covariates=height, metric="great_circle", span=0.1, degree=1
    )
    across, up = np.meshgrid(
        np.linspace(-180, 180, 2 * resolution), np.linspace(-90, 90, resolution)
    )
    grid = np.stack([across, up], axis=-1)
    slope, stderr = fit.coefficients(grid)[..., 1], fit.coefficient_stderr(grid)[..., 1]
    error = np.sqrt(np.mean((slope - lapse_rate(across, up)) ** 2))
    print(f"The slope is within {error:.2f} °C/km; its typical error is {np.median(stderr):.2f}.")

    style = {"figsize": (9, 3.6), "layout": "constrained", "subplot_kw": {"projection": "hammer"}}
    figure, axes = plt.subplots(1, 2, **style)
    panels = ("Local slope on height", slope, "viridis"), ("Its standard error", stderr, "magma_r")
    for ax, (title, values, colours) in zip(axes, panels, strict=True):
        image = ax.pcolormesh(
            np.radians(across), np.radians(up), values, cmap=colours, shading="gouraud"
        )
        ax.set(title=title, xticks=[], yticks=np.radians([-60, -30, 0, 30, 60]))
        figure.colorbar(image, ax=ax, label="°C per km", location="bottom", shrink=0.6)
    figure.savefig("local_slope.png")
    return error


if __name__ == "__main__":
    main()
