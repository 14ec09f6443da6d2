"""Learn a bandwidth for each predictor, by gradient descent through LOESS on held-out error."""

import jax
import jax.numpy as jnp
import numpy as np

import jaxreg


def main(rows=500, steps=60):
    rng = np.random.default_rng(0)
    # y wiggles along the first predictor and is straight along the second.
    x = rng.uniform(-2, 2, (2 * rows, 2))
    y = np.sin(3 * x[:, 0]) + 0.5 * x[:, 1] + rng.normal(0, 0.2, 2 * rows)

    @jax.jit
    @jax.value_and_grad
    def held_out_error(log_bandwidth):
        fit = jaxreg.fit_loess(x[:rows], y[:rows], bandwidth=jnp.exp(log_bandwidth), degree=1)
        return jnp.mean((fit.predict(x[rows:]) - y[rows:]) ** 2)

    log_bandwidth, errors = jnp.log(jnp.array([0.5, 0.5])), []
    for step in range(steps):
        error, gradient = held_out_error(log_bandwidth)
        errors.append(float(error))
        if step % 10 == 0:
            print(f"step {step:2}: error {error:.4f} at bandwidths {np.exp(log_bandwidth)}")
        # Dividing by the error descends on its logarithm, so y's units do not matter.
        log_bandwidth -= 0.5 * gradient / error

    bandwidth = np.exp(log_bandwidth)
    print(f"Learnt {bandwidth}, with error {errors[-1]:.4f}. The noise alone gives 0.04.")
    return bandwidth, errors


if __name__ == "__main__":
    main()
