"""Optax's top-level optimizers."""

CASES = {}

EXEMPT = {}
