"""The transformations in `contrib`."""

CASES = {}

EXEMPT = {}
