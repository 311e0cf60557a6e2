"""`find_roles` on plain JAX. Each case is a layer between a first matrix and a head."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.experimental import pallas

import mylib
from tests.routing.brief import brief, shaped

TOKENS = np.zeros((5,), np.int32)


def found(loss, shapes, /, *args, **kwargs):
    roles = mylib.find_roles(loss, [shaped(shape) for shape in shapes], *args, **kwargs)
    return " ".join(map(brief, roles))


def in_the_middle(layer, shapes):
    """The roles of a layer's weights. It takes activations of shape (5, 4)."""
    result = jax.eval_shape(layer, shaped((5, 4)), *map(shaped, shapes))

    def loss(params, x):
        first, *weights, head = params
        return jnp.sum(jnp.tanh(layer(jnp.tanh(x @ first), *weights)).reshape(5, -1) @ head)

    roles = found(loss, [(3, 4), *shapes, (result.size // 5, 2)], shaped((5, 3))).split()
    assert (roles[0], roles[-1]) == ("0>1", "head")
    return " ".join(roles[1:-1])


@jax.custom_vjp
def with_own_pullback(x, w):
    return x @ w.T


with_own_pullback.defvjp(lambda x, w: (x @ w.T, (x, w)), lambda r, g: (g @ r[1], g.T @ r[0]))


@jax.custom_jvp
def with_own_tangent(x, w):
    return x @ w


with_own_tangent.defjvp(lambda p, t: (p[0] @ p[1], t[0] @ p[1] + p[0] @ t[1]))


def sharded(x, w):
    mesh = jax.make_mesh((2,), ("a",), (jax.sharding.AxisType.Auto,))
    w = lax.with_sharding_constraint(w, jax.NamedSharding(mesh, jax.P("a")))

    @functools.partial(jax.shard_map, mesh=mesh, in_specs=(jax.P(), jax.P("a")), out_specs=jax.P())
    def layer(x, w):
        return lax.pmean(x @ lax.all_gather(w, "a", tiled=True).reshape(6, 4).T, "a")

    return layer(x, w)


def spectral_norm(x, w):
    v = lax.stop_gradient(jnp.ones(4) @ w)
    u = lax.stop_gradient(w @ v)
    return x @ (w / (w @ v @ u))


def scanned(x, w, scale):
    def step(x, weights):
        return jnp.tanh((x * weights[1]) @ weights[0]), None

    return lax.scan(step, x, (jnp.moveaxis(w, 1, 0), scale.T))[0]


def recurrent(x, w, u, start):
    return lax.scan(lambda h, x: (jnp.tanh(w @ x + u @ h),) * 2, start, x)[1]


def attention(x, query, key_value, out):
    q = jnp.einsum("td,hdf->thf", x, query)
    k, v = jnp.einsum("td,chdf->cthf", x, key_value)
    q /= jnp.linalg.norm(q, axis=-1, keepdims=True)
    weights = jax.nn.softmax(jnp.einsum("thf,shf->hts", q, k))
    return jnp.einsum("hts,shf,hfd->td", weights, v, out)


def learned_queries(x, latents, query, key):
    q, k = (latents @ query).reshape(5, 2, 3), (x @ key).reshape(5, 2, 3)
    return jnp.einsum("thf,shf->ths", q, k)


def ensemble(x, first, second):
    return jax.vmap(lambda u, v: jnp.tanh(x @ u) @ v, out_axes=1)(first, second)


def convolve(x, w, layout="WIO", **options):
    numbers = ("NWC", layout, "NWC")
    return lax.conv_general_dilated(x[None], w, (1,), "SAME", None, None, numbers, **options)[0]


def modulated(x, w):
    kernels = (w[None] * x[:, None, :, None]).reshape(30, 4, 3)
    return convolve(jnp.tile(x, (1, 5)), kernels, "OIW", feature_group_count=5)


def selective_scan(x, decay):
    return jnp.einsum("tdn,tn->td", jnp.exp(x[..., None] * decay) * x[..., None], x[:, :3])


def kernel(x, w):
    def multiply(x, w, out):
        out[...] = x[...] @ w[...]

    return pallas.pallas_call(multiply, out_shape=shaped((5, 4)), interpret=True)(x, w)


@jax.custom_jvp
def spike(x):
    return (x > 0).astype(x.dtype)


spike.defjvp(lambda p, t: (spike(p[0]), t[0]))


def in_integers(x, w):
    return lax.dot(x.astype("int8"), w.astype("int8"), preferred_element_type="int32") * 0.5


def choice(x):
    return x[:, :3].argmax(1)


LAYERS = {
    "cast": (lambda x, w: x @ checkpoint_name(w.astype("bfloat16"), "w").T * 2, [(6, 4)], "1>0"),
    "reshape": (lambda x, w: x @ w.reshape(4, 6), [(2, 2, 3, 2)], "01>23"),
    "split axis": (lambda x, w: jnp.einsum("td,dhf->thf", x, w.reshape(4, 2, 3)), [(4, 6)], "0>1"),
    "slices": (lambda x, w: (x @ w[:, 1, :3]) * (x @ w[:, 0, ::2]), [(4, 2, 6)], "0>2"),
    "columns": (lambda x, w: x @ w[:, np.array([2, 0, 1])], [(4, 3)], "0>1"),
    "joined": (lambda x, u, v: x @ jnp.concatenate([u, v.T], 1), [(4, 2), (3, 4)], "0>1 1>0"),
    "stacked": (lambda x, u, v: (x @ (2 * jnp.stack([u, v]))).sum(0), [(4, 3)] * 2, "0>1 0>1"),
    "masked": (lambda x, w: x @ jnp.where(np.eye(4) > 0, 0, w), [(4, 4)], "0>1"),
    "binary": (lambda x, w: x @ jnp.where(w > 0, 1.0, -1.0), [(4, 4)], "0>1"),
    "in integers": (in_integers, [(4, 6)], "0>1"),
    "before a spike": (lambda x, w: spike(x @ w), [(4, 6)], "0>1"),
    "rounded": (lambda x, w: x @ (w + lax.stop_gradient(w.round() - w)), [(4, 4)], "0>1"),
    "weight norm": (
        lambda x, v, g: x @ (g * v / jnp.linalg.norm(v, axis=0, keepdims=True)),
        [(4, 6), (1, 6)],
        "0>1 other",
    ),
    "spectral norm": (spectral_norm, [(4, 6)], "0>1"),
    "jit and remat": (jax.jit(jax.checkpoint(lambda x, w: x @ w)), [(4, 6)], "0>1"),
    "custom_vjp": (with_own_pullback, [(6, 4)], "1>0"),
    "custom_jvp": (with_own_tangent, [(4, 6)], "0>1"),
    "cond": (
        lambda x, u, v: lax.cond(x[0, 0] > 0, lambda: x @ u, lambda: x @ v.T),
        [(4, 6), (6, 4)],
        "0>1 1>0",
    ),
    "while": (
        lambda x, w: lax.while_loop(
            lambda c: c[0][0, 0] > 0, lambda c: (c[0] @ c[1], c[1]), (x, w)
        )[0],
        [(4, 4)],
        "0>1",
    ),
    "fori_loop": (
        lambda x, w, b: lax.fori_loop(0, 3, lambda i, x: x @ w[i] + b[i], x),
        [(3, 4, 4), (3, 4)],
        "1>2 other",
    ),
    "shard_map": (sharded, [(2, 3, 4)], "2>01"),
    "scan on axis 1": (scanned, [(4, 3, 4), (4, 3)], "0>2 other"),
    "recurrent": (recurrent, [(6, 4), (6, 6), (6,)], "1>0 1>0 other"),
    "vmap": (lambda x, w: jax.vmap(lambda row: w @ row)(x), [(6, 4)], "1>0"),
    "ensemble": (ensemble, [(3, 4, 6), (3, 6, 2)], "1>2 1>2"),
    "attention": (attention, [(2, 4, 3), (2, 2, 4, 3), (2, 3, 4)], "1>02 2>13 01>2"),
    "attention with heads last": (
        lambda x, *weights: attention(x, *(jnp.moveaxis(w, -1, -3) for w in weights)),
        [(4, 3, 2), (2, 4, 3, 2), (3, 4, 2)],
        "0>12 1>23 02>1",
    ),
    "learned queries": (learned_queries, [(5, 4), (4, 6), (4, 6)], "other 0>1 0>1"),
    "positions": (lambda x, p, w: (x + p) @ w, [(5, 4), (4, 6)], "other 0>1"),
    "a gain for each entry": (lambda x, g, w: (x * g) @ w, [(5, 4), (4, 6)], "other 0>1"),
    "one output": (lambda x, w: x * (x @ w), [(4, 1)], "other"),
    "flat": (lambda x, w: x @ w[0].reshape(4, 6), [(2, 24)], "other"),
    "state-space decay": (selective_scan, [(4, 3)], "other"),
    "convolution": (convolve, [(3, 4, 6)], "01>2"),
    "grouped": (lambda x, w: convolve(x, w, "OIW", feature_group_count=2), [(6, 2, 3)], "12>0"),
    "depthwise": (lambda x, w: convolve(x, w, feature_group_count=4), [(3, 1, 8)], "other"),
    "one channel": (lambda x, w: convolve(x[:, :1], w), [(3, 1, 8)], "01>2"),
    "transposed": (
        lambda x, w: lax.conv_transpose(x[None], w, (2,), "SAME", transpose_kernel=True),
        [(3, 6, 4)],
        "02>1",
    ),
    "convolutions under vmap": (
        lambda x, w: jax.vmap(convolve, (None, 0), 1)(x, w),
        [(2, 3, 4, 6)],
        "12>3",
    ),
    "modulated": (modulated, [(6, 4, 3)], "12>0"),
    "experts by index": (
        lambda x, w: jnp.einsum("td,tdf->tf", x, w[choice(x)]),
        [(3, 4, 6)],
        "1>2",
    ),
    "experts with biases": (
        lambda x, w, b: jnp.einsum("td,tdf->tf", x, jnp.take(w, choice(x), 0)) + b[choice(x)],
        [(3, 4, 6), (3, 6)],
        "1>2 other",
    ),
    "a layer taken by number": (
        lambda x, w, b: x @ jnp.take(w, 0, 0) + jnp.take(b, 0, 0),
        [(3, 4, 6), (3, 6)],
        "1>2 other",
    ),
    "cond under vmap": (
        lambda x, u, v: jax.vmap(lambda x: lax.cond(x[0] > 0, lambda: x @ u, lambda: v @ x))(x),
        [(4, 6), (6, 4)],
        "0>1 1>0",
    ),
    "after a penalty": (lambda x, w: jnp.vdot(w, np.ones(24)) * (x @ w), [(4, 6)], "0>1"),
    "barrier": (lambda x, w: jnp.dot(*lax.optimization_barrier((x, w))), [(4, 6)], "0>1"),
    "one expert": (lambda x, w: x @ w[choice(x)[0]], [(3, 4, 6)], "1>2"),
    "ragged experts": (lambda x, w: lax.ragged_dot(x, w, choice(x)[:3]), [(3, 4, 6)], "1>2"),
    "every expert": (
        lambda x, w: jnp.einsum("tef,te->tf", jnp.einsum("td,edf->tef", x, w), x[:, :3]),
        [(3, 4, 6)],
        "1>2",
    ),
    "adapter": (lambda x, a, b: x + x @ a @ b, [(4, 2), (2, 4)], "0>1 0>1"),
    "merged adapter": (
        lambda x, w, a, b: x @ (w + b @ a).T,
        [(6, 4), (2, 4), (6, 2)],
        "1>0 1>0 1>0",
    ),
    "custom kernel": (kernel, [(4, 4)], "auto"),
    "callback": (lambda x, w: jax.pure_callback(np.dot, shaped((5, 4)), x, w), [(4, 4)], "auto"),
    "solve": (lambda x, w: jnp.linalg.solve(w, x.T).T, [(4, 4)], "auto"),
    "unused": (lambda x, w: x, [(4, 4)], "other"),
}


@pytest.mark.parametrize("name", LAYERS)
def test_a_layer(name):
    layer, shapes, expected = LAYERS[name]
    assert in_the_middle(layer, shapes) == expected


LOOKUPS = {
    "index": lambda table, tokens: table[tokens],
    "take": lambda table, tokens: jnp.take(table.astype("bfloat16") * 2, tokens, axis=0),
    "one-hot": lambda table, tokens: jax.nn.one_hot(tokens, 9) @ table,
    "where": lambda table, tokens: jnp.where(tokens[:, None] == jnp.arange(9), 1.0, 0.0) @ table,
    "rows of the identity": lambda table, tokens: jnp.eye(9)[tokens] @ table,
    "vmap": lambda table, tokens: jax.vmap(lambda token: table[token])(tokens),
    "scan": lambda table, tokens: lax.map(lambda token: table[token], tokens),
}


@pytest.mark.parametrize("name", LOOKUPS)
@pytest.mark.parametrize("is_closed_over", [False, True])
def test_tables_and_tied_tables(name, is_closed_over):
    def loss(params, tokens=TOKENS):
        table, hidden, *head = params
        features = jnp.tanh(LOOKUPS[name](table, tokens) @ hidden)
        return jnp.sum(features @ (head or [table])[0].T) + jnp.sum(table**2)

    args = () if is_closed_over else (TOKENS,)
    assert found(loss, [(9, 4), (4, 4), (9, 4)], *args) == "table 0>1 head"
    assert found(loss, [(9, 4), (4, 4)], *args) == "tied 0>1"


def test_a_factorised_table_may_be_multiplied_out_first():
    def loss(params, tokens):
        return jnp.sum(jnp.tanh((params[0] @ params[1])[tokens]) @ params[2])

    assert found(loss, [(9, 4), (4, 6), (6, 2)], TOKENS) == "table 0>1 head"


def test_a_head_whose_choice_is_fed_back_is_still_one():
    def loss(params, tokens):
        table, w, head = params

        def step(tokens, _):
            logits = jnp.tanh(jax.nn.one_hot(tokens, 9) @ table @ w) @ head
            return logits.argmax(-1), logits

        return lax.scan(step, tokens, length=3)[1].sum()

    assert found(loss, [(9, 4), (4, 4), (4, 9)], TOKENS) == "table 0>1 head"


def test_a_layer_straight_after_a_table_is_no_adapter():
    def loss(params, tokens):
        table, w, u, head = params
        steps = lax.scan(lambda h, x: (jnp.tanh(x @ w + h @ u),) * 2, jnp.zeros(8), table[tokens])
        return jnp.sum(steps[1] @ head)

    assert found(loss, [(9, 4), (4, 8), (8, 8), (8, 9)], TOKENS) == "table 0>1 0>1 head"


@pytest.mark.parametrize("reduction", [None, "mean"])
def test_a_head_inside_the_fused_loss(reduction):
    def loss(params, tokens):
        table, w, *head = params
        features, kernel = jnp.tanh(table[tokens] @ w), (head or [table.T])[0]
        fused = mylib.losses.linear_softmax_cross_entropy
        return fused(features, kernel, tokens, reduction=reduction)

    for count, words in [(5, 9), (8192, 100_000)]:
        tokens, shapes = np.zeros(count, np.int32), [(words, 4), (4, 4), (4, words)]
        assert found(loss, shapes, tokens) == "table 0>1 head"
        assert found(loss, shapes[:2], tokens) == "tied 0>1"


def test_a_block_that_is_traced_once_gives_each_call_its_own_roles():
    @jax.jit
    def block(x, w, a, b):
        for _ in range(20):
            x = jnp.sin(x)
        return x @ w.T + x @ a @ b

    def loss(params, x):
        for start in range(0, 12, 3):
            x = block(x, *params[start : start + 3])
        return x.sum()

    roles = found(loss, [(4, 4), (4, 2), (2, 4)] * 4, shaped((5, 4)))
    assert roles == "1>0 0>1 0>1 " * 3 + "head head head"


def test_nested_calls_are_not_unrolled():
    def twice(f):
        return jax.jit(lambda x, w: f(f(x, w), w))

    layer = functools.reduce(lambda f, _: twice(f), range(30), lambda x, w: jnp.tanh(x @ w))
    assert in_the_middle(layer, [(4, 4)]) == "0>1"


def network(params, x):
    for w in params[:-1]:
        x = jnp.tanh(x @ w)
    return jax.nn.sigmoid(x @ params[-1])[0]


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit, jax.checkpoint])
@pytest.mark.parametrize(
    "derivative", [jax.grad, jax.jacfwd, jax.hessian, lambda f: jax.jacrev(jax.grad(f))]
)
def test_a_physics_informed_loss(derivative, wrap):
    def loss(params, points):
        return jnp.sum(jax.vmap(derivative(functools.partial(wrap(network), params)))(points) ** 2)

    assert found(loss, [(2, 6), (6, 6), (6, 1)], shaped((5, 2))) == "0>1 0>1 head"


def test_a_model_may_have_several_heads_and_a_penalty_makes_none():
    def loss(params, x):
        body, policy, value = params
        features = jnp.tanh(x @ body)
        penalty = jnp.sum((body.T @ body - jnp.eye(6)) ** 2)
        return jnp.sum(features @ policy) + jnp.sum(features @ value) + penalty, {"note": "text"}

    assert found(loss, [(4, 6), (6, 3), (6, 1)], shaped((5, 4))) == "0>1 head head"


def test_scanned_layers_lie_between_each_other_and_the_loss():
    def loss(params, x):
        return lax.scan(lambda x, w: (jnp.tanh(x @ w), None), x, params[0])[0].sum()

    assert found(loss, [(3, 4, 4)], shaped((5, 4))) == "1>2"


@pytest.mark.parametrize("is_merged", [False, True])
def test_an_adapters_factors_share_a_role_and_frozen_layers_count(is_merged):
    def adapted(x, w, a, b):
        return x @ (w + 2 * a @ b) if is_merged else x @ w + 2 * (x @ a @ b)

    def on_the_head(params, frozen, x):
        return adapted(jnp.tanh(x @ frozen), frozen, *params).sum()

    def below_the_head(params, frozen, x):
        return (jnp.tanh(adapted(x, frozen, *params)) @ frozen).sum()

    def on_a_table(params, frozen, _):
        a, b = params
        return jnp.sum((frozen + a @ b)[TOKENS] if is_merged else frozen[TOKENS] + a[TOKENS] @ b)

    arguments = [(4, 2), (2, 4)], shaped((4, 4)), shaped((5, 4))
    assert found(on_the_head, *arguments) == "head head"
    assert found(below_the_head, *arguments) == "0>1 0>1"
    assert found(on_a_table, *arguments) == "other other"


def test_a_prompt_before_frozen_layers_and_a_graphs_adjacency_are_no_layers():
    def prompted(params, frozen, x):
        return (jnp.concatenate([params[0], x]) @ frozen @ frozen).sum()

    def graph(params, adjacency, x):
        return (adjacency @ (jnp.tanh(adjacency @ (x @ params[0])) @ params[1])).sum()

    assert found(prompted, [(3, 4)], shaped((4, 4)), shaped((5, 4))) == "other"
    assert found(graph, [(4, 6), (6, 2)], shaped((5, 5)), shaped((5, 4))) == "0>1 head"


def test_nothing_is_allocated_and_other_arguments_stay_as_they_are():
    def loss(params, x, activation, *, loss, layers):
        for w in params[:layers]:
            x = activation(x @ w)
        return {"mean": jnp.mean}[loss](x)

    huge = (10**6, 10**6)
    assert found(loss, [huge] * 2, shaped(huge), jnp.tanh, loss="mean", layers=2) == "0>1 head"


def test_mistakes_are_refused():
    with pytest.raises(ValueError, match="takes the loss function first"):
        mylib.find_roles({"w": shaped((2, 2))}, jnp.sum)
    with pytest.raises(ValueError, match="uses none of the parameters"):
        found(lambda params: jnp.ones(2).sum(), [(2, 2)])
