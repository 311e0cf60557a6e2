"""The transformations in `contrib`."""

import jax
import jax.numpy as jnp
import numpy as np

from tests.contract.cases.parts import NOISY, by_rank, feeding, is_matrix, schedule


def _is_float(leaf):
    return jnp.issubdtype(leaf.dtype, jnp.inexact)


def _with_loss(lib, tx):
    return feeding(lib, tx, lambda grads, params: dict(value=3.0))


def _bowl(params):
    """A loss whose curvature, 2, every dtype holds exactly."""
    leaves = filter(_is_float, jax.tree.leaves(params))
    return sum((jnp.sum((jnp.conj(x) * x).real).astype(np.float32) for x in leaves), 0.0)


def _sophia(lib):
    estimator = lib.contrib.hutchinson_estimator_diag_hessian(jax.random.PRNGKey(1))
    tx = lib.contrib.sophia(
        0.1, 0.5, 0.5, gamma=0.4, update_interval=2, hessian_diagonal_fn=estimator
    )
    return feeding(lib, tx, lambda grads, params: dict(obj_fn=_bowl))


def _on_a_batch(lib, tx):
    """`tx`, given each gradient as a batch of two examples."""

    def batch(grad):
        if not _is_float(grad):
            return np.zeros((2, *grad.shape), grad.dtype)
        return jnp.stack([grad, grad + grad])

    def update(grads, state, params, **extra):
        return tx.update(jax.tree.map(batch, grads), state, params)

    return lib.GradientTransformationExtraArgs(tx.init, update)


def _sam(lib):
    climb = lib.chain(lib.contrib.normalize(), lib.sgd(0.1, momentum=0.5))
    return lib.contrib.sam(lib.sgd(0.1, momentum=0.5), climb)


def _scale_by_muon(lib):
    def numbers(tree):
        return jax.tree.map(lambda leaf: lib.contrib.MuonDimensionNumbers(), tree)

    tx = lib.contrib.scale_by_muon((1.5, -0.5, 0.0), weight_dimension_numbers=numbers)
    return lib.masked(tx, is_matrix)


def _pair(lib, matrix, rest):
    """One case for two optimizers of a family."""
    return lib.partition({"matrix": matrix, "rest": rest}, by_rank)


CASES = {
    "acprop": lambda lib: lib.contrib.acprop(0.1, eps_root=1e-2),
    "ademamix": lambda lib: _pair(
        lib,
        lib.contrib.ademamix(0.1, b3=schedule, alpha=schedule, weight_decay=0.1),
        lib.contrib.simplified_ademamix(0.1, alpha=0.5),
    ),
    "adopt": lambda lib: lib.contrib.adopt(0.1, b2=0.9, nesterov=True),
    "cocob": lambda lib: lib.contrib.cocob(alpha=2.0, weight_decay=0.1),
    "dadapt_adamw": lambda lib: lib.contrib.dadapt_adamw(betas=(0.9, 0.9), estim_lr0=0.01),
    "differentially_private_aggregate": lambda lib: _on_a_batch(
        lib, lib.contrib.differentially_private_aggregate(5.0, 0.1, key=3)
    ),
    "dog": lambda lib: lib.contrib.dog(init_step=("distance", 0.2), weight_decay=0.1),
    "dowg": lambda lib: lib.contrib.dowg(init_estim_sq_dist=0.1),
    "dpsgd": lambda lib: _on_a_batch(lib, lib.contrib.dpsgd(0.1, 5.0, 0.0, key=3, momentum=0.5)),
    "galore": lambda lib: lib.contrib.galore(0.1, 2, 3, 0.5, weight_decay=0.1),
    "madgrad": lambda lib: lib.contrib.madgrad(schedule, weight_decay=0.1),
    "mechanize": lambda lib: lib.contrib.mechanize(lib.adam(1.0), s_init=0.1),
    "momo": lambda lib: _with_loss(lib, lib.contrib.momo(adapt_lower_bound=True)),
    "momo_adam": lambda lib: _with_loss(lib, lib.contrib.momo_adam(0.5)),
    "contrib.muon": lambda lib: lib.contrib.muon(0.1, (1.5, -0.5, 0.0), weight_decay=0.1),
    "contrib.scale_by_muon": _scale_by_muon,
    "prodigy": lambda lib: lib.contrib.prodigy(
        betas=(0.9, 0.9), estim_lr0=0.05, weight_decay=0.1, weight_decay_mask=is_matrix
    ),
    "reduce_on_plateau": lambda lib: _with_loss(
        lib, lib.contrib.reduce_on_plateau(0.5, 1, cooldown=3)
    ),
    "sam": _sam,
    "schedule_free": lambda lib: _pair(
        lib,
        lib.contrib.schedule_free_adamw(0.1, weight_decay=0.1),
        lib.contrib.schedule_free_sgd(0.1, weight_decay=0.1),
    ),
    "sophia": _sophia,
    "split_real_and_imaginary": lambda lib: lib.contrib.split_real_and_imaginary(lib.trace(0.9)),
}

EXEMPT = {
    "acprop": {"optax_values": "Optax centres on the previous average, unlike the paper."},
    "differentially_private_aggregate": NOISY,
    "galore": {
        "meta_gradient": "The subspace is taken as constant.",
        "optax_layout": "Orbax refuses the empty arrays that Optax has for no projector.",
    },
    "sophia": {"optax_values": "Optax uses each estimate a step late, and debiases mu."},
}
