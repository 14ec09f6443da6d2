"""Linear regression on JAX arrays: `plain` defines it, and `estimate` accelerates it."""
