"""Wrappers, and the other steps of a chain."""

CASES = {}

EXEMPT = {}
