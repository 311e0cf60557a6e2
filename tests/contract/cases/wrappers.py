"""Wrappers, and the other steps of a chain."""

import jax
import jax.numpy as jnp

import mylib
from tests.contract.cases.parts import is_matrix, schedule


def _conditional(lib):
    late = lib.conditionally_transform(lib.trace(0.9), lambda step: step % 2 == 1)
    return lib.conditionally_mask(lib.apply_if_finite(late, 2), lambda step: step != 2)


def _monitored(lib):
    measures = {"norm": lib.tree.norm, "smooth": lib.measure_with_ema(lib.tree.norm, 0.9)}
    return lib.chain(lib.snapshot("norm", lib.tree.norm), lib.monitor(measures))


def _functions(lib):
    def negate(tree, params):
        return jax.tree.map(lambda x: -x if jnp.issubdtype(x.dtype, jnp.inexact) else x, tree)

    # They hand their arguments on untouched, so the last member stands for the checks.
    double = lib.stateless_with_tree_map(lambda x, param: x + x)
    return lib.chain(lib.stateless(negate), double, lib.identity())


def _by_rows(lib):
    return lib.centralize(axis=1) if lib is mylib else lib.centralize()


def _lookahead(lib):
    """Lookahead as an ordinary optimizer, whose slow weights are twice the fast ones."""
    tx = lib.lookahead(lib.trace(0.9), 2, 0.5, reset_state=True)

    def update(grads, state, params, **extra):
        slow = jax.tree.map(lambda x: x + x, params)
        updates, state = tx.update(grads, state, lib.LookaheadParams(params, slow))
        return updates.fast, state

    return lib.GradientTransformationExtraArgs(
        lambda params: tx.init(lib.LookaheadParams.init_synced(params)), update
    )


CASES = {
    "MultiSteps": lambda lib: lib.MultiSteps(lib.adam(schedule), 2).gradient_transformation(),
    "MultiSteps-skipping": lambda lib: lib.MultiSteps(
        lib.trace(0.9), lambda done: 1 + done % 2, False, lib.skip_not_finite
    ),
    "adaptive_grad_clip": lambda lib: lib.adaptive_grad_clip(0.8),
    "block_scaling": lambda lib: lib.chain(
        lib.clip_by_block_rms(0.9),
        lib.scale_by_param_block_rms(),
        lib.scale_by_param_block_norm(),
        lib.scale(-0.05),
    ),
    "conditional": _conditional,
    "ema": lambda lib: lib.chain(lib.zero_nans(), _by_rows(lib), lib.ema(0.9)),
    "flatten": lambda lib: lib.flatten(lib.trace(0.9)),
    "inject_hyperparams": lambda lib: lib.inject_hyperparams(lib.adamw, static_args="mask")(
        schedule, weight_decay=0.1, mask=is_matrix
    ),
    "keep_params_nonnegative": lambda lib: lib.keep_params_nonnegative(),
    "lookahead": _lookahead,
    "monitor": _monitored,
    "normalize_by_update_norm": lambda lib: lib.normalize_by_update_norm(0.5, 0.1),
    "stateless": _functions,
}

EXEMPT = {
    "lookahead": {"coming_to_rest": "This case keeps the slow weights out of reach."},
    "keep_params_nonnegative": {"complex_phase": "It bounds the real part."},
}
