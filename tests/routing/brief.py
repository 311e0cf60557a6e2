"""Short ways to write parameters and their roles."""

import jax
import numpy as np


def shaped(shape):
    return jax.ShapeDtypeStruct(shape, np.float32)


def brief(role):
    """A matrix as "inputs>outputs", or as "open" if it has no axes, and any other by its name."""
    if role.name != "matrix":
        return role.name
    return ">".join("".join(map(str, side)) for side in role.axes.sides) if role.axes else "open"
