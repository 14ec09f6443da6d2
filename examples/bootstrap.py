"""A thousand bootstrap replicates as one `vmap`: a row drawn k times is a row of weight k."""

import jax
import numpy as np

import jaxreg


def main(replicates=1000, rows=250):
    rng = np.random.default_rng(0)
    x = rng.exponential(2, rows)
    # The noise grows with x, which the classic standard error does not allow for.
    y = 1 + 2 * x + x * rng.normal(0, 0.5, rows)

    draws = rng.multinomial(rows, np.full(rows, 1 / rows), replicates)
    fits = jax.vmap(lambda weights: jaxreg.fit_linear(x, y, weights=weights))(draws)
    slopes = np.asarray(fits.coef[:, 0])

    stderr = {"bootstrap": slopes.std(ddof=1)}
    for cov in ("classic", "HC3"):
        stderr[cov] = jaxreg.fit_linear(x, y, cov=cov).summary().stderr[1]

    lower, upper = np.percentile(slopes, [2.5, 97.5])
    print(
        f"The slope is 2, and 95% of {replicates:,} replicates lie in [{lower:.3f}, {upper:.3f}]."
    )
    for name, value in stderr.items():
        print(f"{name:>9} standard error: {value:.4f}")
    return stderr


if __name__ == "__main__":
    main()
