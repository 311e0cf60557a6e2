"""Transformations that choose a step size by trying the objective along the update."""
