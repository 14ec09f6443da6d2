"""Local regression on JAX arrays: `plain` defines it, and `fast` accelerates it."""
