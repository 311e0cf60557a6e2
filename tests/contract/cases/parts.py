"""What the cases are built from."""

import jax


def schedule(step):
    return 0.1 / (1 + 0.5 * (step if isinstance(step, int) else step.astype(float)))


def is_matrix(tree):
    return jax.tree.map(lambda leaf: leaf.ndim == 2, tree)


def by_rank(tree):
    return jax.tree.map(lambda leaf: "matrix" if leaf.ndim == 2 else "rest", tree)


def feeding(lib, tx, extra):
    """`tx`, given the extra arguments that `extra(grads, params)` returns."""

    def update(grads, state, params=None, **others):
        return tx.update(grads, state, params, **others | extra(grads, params))

    return lib.GradientTransformationExtraArgs(tx.init, update)
