"""Reading compiled programs."""

import re

import jax
import numpy as np
from jax.sharding import AxisType, NamedSharding

AXIS_TYPES = {"auto": AxisType.Auto, "explicit": AxisType.Explicit}
_COLLECTIVE = (
    r"= (.*?) (all-reduce|all-gather|all-to-all|reduce-scatter|collective-permute)(?:-start)?\("
)


def mesh_of(kind, *shape):
    shape = shape or (jax.device_count(),)
    return jax.make_mesh(shape, ("x", "y")[: len(shape)], (AXIS_TYPES[kind],) * len(shape))


def placed(shape, mesh, spec):
    return jax.ShapeDtypeStruct(shape, np.float32, sharding=NamedSharding(mesh, spec))


def collectives(text):
    """The kind of each collective, with the number of entries in each of its results."""
    return [
        (kind, int(np.prod([int(n) for n in sizes.split(",") if n])))
        for results, kind in re.findall(_COLLECTIVE, text)
        for sizes in re.findall(r"\[([\d,]*)\]", results)
    ]


def bytes_on_one_device(shapes, shardings):
    pairs = zip(jax.tree.leaves(shapes), jax.tree.leaves(shardings), strict=True)
    return sum(int(np.prod(s.shard_shape(x.shape))) * x.dtype.itemsize for x, s in pairs)


def compiled_update(tx, params, shardings=None):
    """`tx.update` for abstract parameters, with the state laid out as `shardings` says."""
    state = jax.eval_shape(tx.init, params)
    if shardings is not None:
        state = jax.tree.map(lambda x, s: x.update(sharding=s), state, shardings)
    return jax.jit(tx.update).lower(params, state, params).compile()
