"""Short ways to write parameters and their roles."""

import jax
import numpy as np

import mylib
from mylib._core.paths import name_of


def shaped(shape):
    return jax.ShapeDtypeStruct(shape, np.float32)


def brief(role):
    """A matrix as "inputs>outputs", or as "open" if it has no axes, and any other by its name."""
    if role.name != "matrix":
        return role.name
    return ">".join("".join(map(str, side)) for side in role.axes.sides) if role.axes else "open"


def traced(loss, params, *args):
    """The roles other than "other", found from a flat list so that names cannot help."""
    found, structure = jax.tree.flatten_with_path(params)
    leaves = [leaf for _, leaf in found]
    roles = mylib.find_roles(lambda p, *args: loss(structure.unflatten(p), *args), leaves, *args)
    named = zip((name_of(path) for path, _ in found), map(brief, roles), strict=True)
    return {name.removeprefix("params/"): role for name, role in named if role != "other"}
