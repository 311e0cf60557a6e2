"""Inputs that are easy to get wrong, and arguments that have no meaning."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mylib
from mylib import contrib
from tests.support import assert_close, normal, train, updates_for

ONE = jnp.array(1.0)


@pytest.mark.parametrize("build", [contrib.dadapt_adamw, contrib.prodigy])
def test_a_zero_first_gradient_does_not_spoil_the_estimate(build):
    updates = updates_for(build(), [0.0, 1.0])
    assert updates[0] == 0
    assert -1e-6 < updates[1] < -1e-7


@pytest.mark.parametrize("build", [contrib.dadapt_adamw, contrib.prodigy])
def test_the_weight_decay_mask_spares_leaves(build):
    tx = build(betas=(0.0, 0.0), estim_lr0=1.0, weight_decay=0.5, weight_decay_mask=[True, False])
    params = [ONE, {"inner": ONE}]
    updates = tx.update(mylib.tree.zeros_like(params), tx.init(params), params)[0]
    assert updates == [-0.5, {"inner": 0}]


@pytest.mark.parametrize(
    "tx",
    [
        contrib.ademamix(1.0),
        contrib.adopt(1.0),
        contrib.cocob(),
        contrib.dog(init_step=("distance", 1.0)),
        contrib.dowg(1.0, 1.0, eps=0.0),
        contrib.prodigy(estim_lr0=1.0),
    ],
)
def test_scaling_the_gradients_past_overflow_changes_nothing(tx):
    grads = np.array([1.0, 1.0, -1.0], np.float32)
    assert_close(updates_for(tx, 1e25 * grads), updates_for(tx, grads))


def test_momo_steps_to_the_bound_where_the_squared_norm_overflows():
    tx = contrib.momo()
    assert_close(tx.update(1e20 * ONE, tx.init(ONE), ONE, value=2e20)[0], -2.0)


def test_dog_keeps_its_first_rate_until_it_has_moved():
    tx = contrib.dog(init_step=("learning_rate", 0.5))
    assert_close(train(tx, ONE, [0 * ONE, ONE, ONE])[2], [0.0, -0.5, -0.5 / 2**0.5])


def test_madgrad_stands_still_at_a_learning_rate_of_zero():
    assert not updates_for(contrib.madgrad(lambda step: 0.0), [1.0, 2.0]).any()


def test_ademamix_keeps_its_second_moment_precise():
    state = contrib.scale_by_ademamix(mu_dtype=jnp.bfloat16).init(ONE)
    assert (state.m1.dtype, state.m2.dtype, state.nu.dtype) == (jnp.bfloat16,) * 2 + (np.float32,)


def test_the_average_is_found_inside_a_chain_and_has_the_parameters_dtypes():
    tx = mylib.chain(mylib.clip(1.0), contrib.schedule_free_sgd(1.0, b1=0.5))
    params = {"w": jnp.zeros((), jnp.bfloat16), "n": jnp.array(3), "no": None}
    params, state, _ = train(tx, params, [params | {"w": ONE}] * 2)
    average = contrib.schedule_free_eval_params(state, params)
    assert average == {"w": -1.5, "n": 3, "no": None}
    assert average["w"].dtype == jnp.bfloat16
    with pytest.raises(ValueError, match="state first"):
        contrib.schedule_free_eval_params(params, state)


def scales(values, **settings):
    tx = contrib.reduce_on_plateau(0.5, **settings)

    def step(state, value):
        return tx.update(ONE, state, value=value)[::-1]

    return jax.lax.scan(step, tx.init(ONE), jnp.array(values, float))[1].tolist()


def test_plateaus_are_found():
    assert scales([-1] * 7, patience=2) == [1, 1, 0.5, 0.5, 0.25, 0.25, 0.125]
    assert scales([3, 2, 2, 1], patience=0) == [1, 1, 0.5, 0.5]
    assert scales([1] * 5, patience=1, cooldown=2, min_scale=0.375) == [1, 0.5, 0.5, 0.5, 0.375]
    assert scales([1, 3, 3, 0, 0, 4], patience=1, accumulation_size=2) == [1] * 5 + [0.5]
    assert scales([np.nan, 2, 1], patience=2) == [1, 1, 1]


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jit"])
@pytest.mark.parametrize("period", [1, 3])
def test_both_modes_of_sam_descend_with_the_gradient_from_the_top(period, wrap):
    def build(**settings):
        climb = mylib.chain(contrib.normalize(), mylib.sgd(0.5))
        return contrib.sam(mylib.sgd(0.25), climb, period, **settings)

    expected = 4.0
    for _ in range(2):
        expected -= 0.25 * (expected + 0.5 * (period - 1))
    for tx, calls in ((build(), 2 * period), (build(opaque_mode=True), 2)):
        update = wrap(lambda x, state, tx=tx: tx.update(x, state, x, grad_fn=lambda x, i: x))
        x, state = 4 * ONE, tx.init(ONE)
        for _ in range(calls):
            step, state = update(x, state)
            x += step
        assert_close(x, expected)


def test_normalize_is_right_at_both_ends():
    assert_close(
        updates_for(contrib.normalize(), [[0.0, 0.0], [3e30, 4e30]]), np.outer([0, 1], [0.6, 0.8])
    )


def test_hutchinson_is_unbiased_where_entries_interact():
    root, tx = normal((4, 4)), contrib.hutchinson_estimator_diag_hessian(0)
    hessian, x = root @ root.T, jnp.ones(4)

    def step(state, _):
        return tx.update(x, state, x, obj_fn=lambda x: x @ hessian @ x / 2)[::-1]

    assert_close(jax.lax.scan(step, tx.init(x), length=4000)[1].mean(0), np.diag(hessian), 0.05)


def test_sophia_reports_its_win_rate(capsys):
    tx = contrib.sophia(1.0, gamma=1.0, verbose=True, print_win_rate_every_n_steps=2)
    x, grads = jnp.ones(2), jnp.array([1e-3, 1e3])
    train(tx, x, [grads] * 3, lambda *args: tx.update(*args, obj_fn=lambda x: x @ x))
    jax.effects_barrier()
    assert capsys.readouterr().out == "Sophia's win rate: 0.5\n"


@pytest.mark.parametrize("dtype", [np.float32, np.complex64])
def test_each_real_coordinate_gets_the_full_noise(dtype):
    tx, batch = contrib.differentially_private_aggregate(2.0, 3.0, 0), jnp.zeros((4, 20_000), dtype)
    assert_close(tx.update(batch, tx.init(batch[0]))[0].real.std(), 2 * 3 / 4, 0.02)


def test_privacy_needs_a_key_and_a_batch():
    with pytest.raises(ValueError, match="no privacy"):
        contrib.dpsgd(0.1, 1.0, 1.0)
    with pytest.raises(ValueError, match="no privacy"):
        contrib.differentially_private_aggregate(1.0, 1.0)
    tx = contrib.dpsgd(0.1, 1.0, 1.0, key=np.array([7, 2**32 - 1], np.uint32))
    params = {"w": jnp.ones(3)}
    for grads, message in [
        (jnp.ones((0, 3)), "no examples"),
        (jnp.ones(3), r"'w' has shape \(\)"),
    ]:
        with pytest.raises(ValueError, match=message):
            tx.update({"w": grads}, tx.init(params), params)


@pytest.mark.parametrize("shape", [(2, 3, 4), (4, 3, 1)])
def test_galore_keeps_the_best_low_rank_part(shape):
    numbers = {"w": contrib.GaLoreDimensionNumbers(0, (-1, 1)), "rest": None}
    tx = contrib.scale_by_galore(1, 5, 0.5, mylib.identity(), lambda params: numbers)
    grads = {"w": normal(shape, np.complex64), "rest": normal((3, 3))}
    u, s, vh = np.linalg.svd(grads["w"].reshape(shape[0], -1).astype(complex))
    best = s[0] * np.outer(u[:, 0], vh[0]).reshape(shape)
    assert_close(tx.update(grads, tx.init(grads))[0], grads | {"w": 0.5 * best})


def test_galore_names_the_leaf_that_does_not_fit():
    params = {"w": jnp.ones((2, 3, 4))}
    for numbers in (contrib.GaLoreDimensionNumbers(), {"v": None}, {"w": (0, 1)}):
        with pytest.raises(ValueError, match=r"'w'|'w/0'"):
            contrib.scale_by_galore(weight_dimension_numbers=numbers).init(params)
    square = jnp.ones((3, 3))
    with pytest.raises(ValueError, match="no projector of rank 2"):
        contrib.scale_by_galore(2).update(square, contrib.scale_by_galore(1).init(square))


@pytest.mark.parametrize(
    ("tx", "missing"),
    [
        (contrib.momo(), "value"),
        (contrib.reduce_on_plateau(), "value"),
        (contrib.sophia(0.1), "obj_fn"),
        (contrib.sam(mylib.sgd(1.0), mylib.sgd(1.0), opaque_mode=True), "grad_fn"),
    ],
)
def test_a_missing_extra_argument_is_named(tx, missing):
    with pytest.raises(ValueError, match=f"{missing}=..."):
        tx.update(ONE, tx.init(ONE), ONE)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("dog", dict(init_step=("guess", 1.0))),
        ("dowg", dict(eps=0.0)),
        ("prodigy", dict(betas=0.9)),
        ("dadapt_adamw", dict(estim_lr0=0.0)),
        ("madgrad", dict(learning_rate=-1.0)),
        ("reduce_on_plateau", dict(factor=1.0)),
        ("scale_by_galore", dict(rank=0)),
        ("schedule_free_sgd", dict(b1=0.0)),
    ],
)
def test_meaningless_arguments_are_named(name, settings):
    with pytest.raises(ValueError, match=next(iter(settings))):
        getattr(contrib, name)(**settings)
