"""Solvers for smooth problems without noise: least squares, quasi-Newton and constraints."""
