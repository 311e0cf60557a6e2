"""Euclidean projections of trees onto sets."""

from mylib.projections.affine import projection_vector, projection_hyperplane, projection_halfspace
from mylib.projections.balls import projection_simplex, projection_l1_sphere, projection_l1_ball, projection_l2_sphere, projection_l2_ball
from mylib.projections.boxes import projection_box, projection_hypercube, projection_non_negative, projection_linf_ball

__all__ = ['projection_box', 'projection_halfspace', 'projection_hypercube', 'projection_hyperplane', 'projection_l1_ball', 'projection_l1_sphere', 'projection_l2_ball', 'projection_l2_sphere', 'projection_linf_ball', 'projection_non_negative', 'projection_simplex', 'projection_vector']
