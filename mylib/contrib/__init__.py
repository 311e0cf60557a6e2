"""The optimizers and wrappers that Optax keeps in `optax.contrib`."""
