"""A loss of your own: negative binomial counts, with errors and a gradient from one line."""

import jax
import jax.numpy as jnp
import numpy as np

import jaxreg


def negative_binomial(size):
    def loss(eta, y):
        return (y + size) * jnp.log(size + jnp.exp(eta)) - y * eta

    return jaxreg.losses.Loss(loss, mean=jnp.exp)


def main(rows=1000):
    rng = np.random.default_rng(0)
    dose = rng.uniform(0, 2, rows)
    counts = rng.poisson(np.exp(1 + dose) * rng.gamma(2, 1 / 2, rows))

    # These counts vary more than Poisson's errors allow for.
    poisson = jaxreg.fit_linear(dose, counts, loss="poisson").summary()
    own = jaxreg.fit_linear(dose, counts, loss=negative_binomial(2.0)).summary()
    for name, summary in (("Poisson", poisson), ("negative binomial", own)):
        print(f"{name:>17}: slope {summary.theta[1]:.3f} ± {summary.stderr[1]:.3f}")

    curve = jaxreg.fit_loess(dose, counts, loss=negative_binomial(2.0))
    lower, upper = curve.interval(1.0)
    print(
        f"The mean at a dose of 1 is {np.exp(2):.2f}; a local fit says {lower:.2f} to {upper:.2f}."
    )

    def slope(size):
        return jaxreg.fit_linear(dose, counts, loss=negative_binomial(size)).coef[0]

    print(f"The slope hardly depends on the size: its derivative is {jax.grad(slope)(2.0):.4f}.")
    return own, poisson


if __name__ == "__main__":
    main()
