"""Our transformations in Optax's wrappers and utilities, and Optax's in ours."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from flax.training.train_state import TrainState

import mylib
from tests.support import assert_close, random_tree, train, types

AROUND = {
    "chain": optax.chain,
    "named_chain": lambda tx: optax.named_chain(("only", tx)),
    "masked": lambda tx: optax.masked(tx, True),
    "partition": lambda tx: optax.partition({"all": tx}, "all"),
    "MultiSteps": lambda tx: optax.MultiSteps(tx, 1),
    "apply_if_finite": lambda tx: optax.apply_if_finite(tx, 1),
    "flatten": optax.flatten,
    "conditionally_mask": lambda tx: optax.conditionally_mask(tx, lambda step: step == 0),
    "inject_hyperparams": lambda tx: optax.inject_hyperparams(lambda unused=1.0: tx)(),
}


@pytest.mark.parametrize("name", AROUND)
def test_optaxs_wrappers_hand_on_extra_arguments(name):
    tx, grad = AROUND[name](mylib.polyak_sgd()), jnp.array([2.0])
    assert tx.update(grad, tx.init(grad), grad, value=1.0)[0] == -0.5


def test_ours_are_instances_of_optaxs_classes():
    for tx in (mylib.adam(0.1), mylib.MultiSteps(mylib.sgd(0.1), 2).gradient_transformation()):
        assert isinstance(tx, optax.GradientTransformationExtraArgs)
    state = mylib.masked(mylib.adam(0.1), {"w": True, "b": False}).init(random_tree())
    assert isinstance(optax.tree.get(state, "mu")["b"], optax.MaskedNode)


def test_mylib_works_without_optax():
    code = (
        "import sys; sys.modules['optax'] = None; import mylib; "
        "tx = mylib.masked(mylib.sgd(0.5), True); print(tx.update(1.0, tx.init(0.0))[0])"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "-0.5"


@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16])
def test_optaxs_adam_in_our_chain_computes_in_float32(dtype):
    params, grads = random_tree(0, dtype), [random_tree(seed, dtype) for seed in (1, 2, 3)]
    ours, mixed = (mylib.chain(mylib.scale(2**-16), lib.adam(0.1)) for lib in (mylib, optax))
    (_, *right), (_, state, updates) = (train(tx, params, grads) for tx in (ours, mixed))
    assert types(updates) == types(grads)
    assert types(state)[1] == types(right[0])[1]
    assert_close(updates, right[1], float(jnp.finfo(dtype).eps))


def test_rounding_inside_optaxs_wrapper_inside_our_chain_still_sees_half_precision():
    tx = mylib.chain(optax.masked(mylib.compensated(mylib.sgd(1e-3)), True))
    weight = jnp.ones((), jnp.bfloat16)
    assert abs(train(tx, weight, [weight] * 100, jax.jit(tx.update))[0] - 0.9) < 4e-3


def test_optaxs_per_example_and_paired_members_work_in_our_chain():
    params = jnp.zeros(2)
    tx = mylib.chain(optax.contrib.differentially_private_aggregate(9.0, 0.0, 0), mylib.sgd(1.0))
    assert_close(tx.update(jnp.eye(2), tx.init(params), params)[0], np.full(2, -0.5))
    tx = mylib.chain(mylib.clip(1.0), optax.lookahead(optax.sgd(1.0), 1, 0.5))
    pair = optax.LookaheadParams.init_synced(params)
    assert_close(tx.update(jnp.full(2, 3.0), tx.init(pair), pair)[0].slow, np.full(2, -0.5))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(
    "use",
    [
        lambda lib, tree: lib.tree_utils.tree_l1_norm(tree),
        lambda lib, tree: lib.tree_utils.tree_l2_norm(tree, squared=True),
        lambda lib, tree: lib.tree_utils.tree_linf_norm(tree),
        lambda lib, tree: lib.tree_utils.tree_scalar_mul(2.0, tree),
        lambda lib, tree: lib.tree_utils.tree_add_scalar_mul(tree, 2.0, tree),
        lambda lib, tree: lib.convex_kl_divergence(tree["w"], jnp.exp(tree["w"] / 2)),
        lambda lib, tree: train(lib.inject_stateful_hyperparams(lib.sgd)(0.1), tree, [tree])[0],
        lambda lib, tree: lib.dpsgd(0.1, 1.0, 0.0, 0).update(
            tree["w"], lib.dpsgd(0.1, 1.0, 0.0, 0).init(tree["b"])
        )[0],
    ],
)
def test_deprecated_names_give_optaxs_results(use):
    assert_close(use(mylib, random_tree()), use(optax, random_tree()))


def test_flax_takes_an_optimizer_whose_rate_is_an_array():
    tx, model = mylib.sgd(jnp.array(0.5)), nnx.Dict(w=nnx.Param(jnp.ones(1)))
    optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
    nnx.jit(lambda model, optimizer: optimizer.update(model, nnx.state(model)))(model, optimizer)
    assert model.w[...] == 0.5
    assert len(jax.tree.leaves(nnx.state(optimizer))) == 1
    state = TrainState.create(apply_fn=None, params={"w": jnp.ones(1)}, tx=tx)
    assert jax.jit(lambda s: s.apply_gradients(grads=s.params))(state).params["w"] == 0.5
