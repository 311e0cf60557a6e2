"""The solvers beside SciPy, Optax and Optimistix, in float64."""
