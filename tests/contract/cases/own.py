"""The transformations that Optax lacks."""

CASES = {}

EXEMPT = {}
