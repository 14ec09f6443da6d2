"""Map a terrain from scattered, noisy heights, and show where the map is least sure."""

import matplotlib.pyplot as plt
import numpy as np

import jaxreg


def elevation(places):
    """Metres, at places (..., 2) in kilometres: two hills on a slope."""
    east, north = places[..., 0], places[..., 1]
    peak = 500 * np.exp(-((east - 3) ** 2 + (north - 6.5) ** 2) / 5)
    ridge = 350 * np.exp(-((east - 7) ** 2) / 4 - (north - 3.5) ** 2 / 12)
    return 200 + 15 * north + peak + ridge


def main(readings=4000, resolution=64):
    rng = np.random.default_rng(0)
    # The survey thins out towards the east.
    places = 10 * rng.random((readings, 2)) ** [1.7, 1]
    heights = elevation(places) + rng.normal(0, 30, readings)

    fit = jaxreg.fit_loess(places, heights, bandwidth=0.6)
    error = np.std(fit.predict() - elevation(places))
    print(f"The readings are good to 30 m, and the map to {error:.1f} m.")

    figure, (left, right) = plt.subplots(1, 2, figsize=(11, 4.4), layout="constrained")
    jaxreg.plot.surface(fit, places, resolution=resolution, ax=left)
    jaxreg.plot.surface(fit, places, resolution=resolution, stderr=True, ax=right)
    for ax, title in ((left, "Elevation (m)"), (right, "Its standard error (m)")):
        ax.set(title=title, xlabel="east (km)", ylabel="north (km)", aspect="equal")
    figure.savefig("terrain.png")
    return error


if __name__ == "__main__":
    main()
