"""Differentiable versions of functions that are not."""

from mylib.perturbations.smoothing import Gumbel, Normal, make_perturbed_fun

__all__ = ["Gumbel", "Normal", "make_perturbed_fun"]
