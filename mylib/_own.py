"""The top-level names that Optax does not have."""
