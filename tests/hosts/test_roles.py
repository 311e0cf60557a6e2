"""Roles from tracing each framework's layers, and from its metadata."""

import equinox as eqx
import flax.linen as nn
import flax.serialization
import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx

import mylib
from mylib.routing import default
from tests.routing.brief import brief, traced
from tests.routing.test_choices import MODEL, SCANNED, filled, summary
from tests.support import assert_close, normal

KEY, TOKENS = jax.random.key(0), np.zeros((2, 5), np.int32)


def test_linen():
    class Block(nn.Module):
        @nn.compact
        def __call__(self, x, _):
            x += nn.MultiHeadDotProductAttention(2, normalize_qk=True, name="a")(nn.LayerNorm()(x))
            return x + nn.Dense(8, name="d")(
                nn.gelu(nn.DenseGeneral((2, 4), name="g")(x)).sum(-1)
            ), None

    class Model(nn.Module):
        @nn.compact
        def __call__(self, tokens):
            table = nn.Embed(50, 8, name="e")
            x = table(tokens) + self.param("p", nn.initializers.zeros, (5, 8))
            axes = dict(variable_axes={"params": 1}, split_rngs={"params": True}, length=3)
            x, _ = nn.scan(nn.remat(Block), **axes)(name="s")(x, None)
            x = nn.WeightNorm(nn.Conv(8, (3,), feature_group_count=2, name="c"))(x)
            x = nn.Conv(8, (3,), feature_group_count=8, name="depthwise")(x)
            x = nn.ConvTranspose(6, (3,), transpose_kernel=True, name="t")(x)
            x = nn.SpectralNorm(nn.Dense(8, name="n"))(x, update_stats=False)
            return table.attend(nn.RNN(nn.OptimizedLSTMCell(8, name="r"))(x))

    variables = jax.eval_shape(Model().init, KEY, TOKENS)
    params = variables.pop("params")
    roles = traced(
        lambda p, v, x: Model().apply(v | {"params": p}, x).sum(), params, variables, TOKENS
    )
    assert roles == {
        "e/embedding": "tied",
        **{f"s/a/{name}/kernel": "0>23" for name in ("query", "key", "value")},
        "s/a/out/kernel": "02>3",
        "s/g/kernel": "0>23",
        "s/d/kernel": "0>2",
        "c/kernel": "01>2",
        "t/kernel": "02>1",
        "n/kernel": "0>1",
        **{f"r/{side}{gate}/kernel": "0>1" for side in "ih" for gate in "ifgo"},
    }


def test_nnx():
    class Model(nnx.Module):
        def __init__(self, rngs):
            self.e = nnx.Embed(50, 8, rngs=rngs)
            self.a = nnx.MultiHeadAttention(2, 8, decode=False, dropout_rate=0.1, rngs=rngs)
            self.n = nnx.BatchNorm(8, rngs=rngs)
            self.r = nnx.RNN(nnx.GRUCell(8, 8, rngs=rngs))
            self.m = nnx.LoRALinear(8, 8, lora_rank=2, rngs=rngs)
            self.h = nnx.LoRALinear(8, 50, lora_rank=2, rngs=rngs)

        def __call__(self, tokens):
            x = self.r(self.n(self.a(self.e(tokens), deterministic=False)))
            return self.h(nnx.relu(self.m(x))).sum()

    model = nnx.eval_shape(lambda: Model(nnx.Rngs(0)))
    graph, params, rest = nnx.split(model, nnx.Param, ...)

    def loss(params, rest, tokens):
        return nnx.merge(graph, params, rest)(tokens)

    assert traced(loss, params, rest, TOKENS) == {
        "e/embedding": "table",
        **{f"a/{name}/kernel": "0>12" for name in ("query", "key", "value")},
        "a/out/kernel": "01>2",
        **{f"r/cell/dense_{side}/kernel": "0>1" for side in "ih"},
        **{f"m/{name}": "0>1" for name in ("kernel", "lora/lora_a", "lora/lora_b")},
        **{f"h/{name}": "head" for name in ("kernel", "lora/lora_a", "lora/lora_b")},
    }
    # The roles of a whole module serve an optimizer of some of its variables.
    tx = mylib.tuned_muon(0.1, routing=mylib.find_roles(Model.__call__, model, TOKENS))
    assert summary(tx, params) == summary(tx, nnx.as_pure(params))
    assert summary(tx, nnx.state(model, nnx.LoRAParam))["m/lora/lora_b"] == (
        "matrix",
        "2 x 8",
        False,
    )


def test_haiku():
    def model(tokens):
        x = hk.Embed(50, 8, lookup_style="ONE_HOT")(tokens)
        x = hk.MultiHeadAttention(2, 4, w_init=jnp.zeros, name="a")(x, x, x)
        x = hk.layer_stack(3, name="s")(lambda x: hk.Linear(8)(hk.LayerNorm(-1, True, True)(x)))(x)
        x, _ = hk.dynamic_unroll(hk.GRU(8), x, jnp.zeros((5, 8)))
        x = hk.DepthwiseConv2D(2, 3)(hk.Conv2DTranspose(6, 3)(x[None]))
        return hk.Linear(50)(x).sum()

    model = hk.without_apply_rng(hk.transform(model))
    assert traced(model.apply, jax.eval_shape(model.init, KEY, TOKENS), TOKENS) == {
        "embed/embeddings": "table",
        **{f"a/{name}/w": "0>1" for name in ("query", "key", "value", "linear")},
        "s/linear/w": "1>2",
        "gru/w_i": "0>1",
        "gru/w_h": "0>1",
        "conv2_d_transpose/w": "013>2",
        "linear/w": "head",
    }


def test_equinox():
    def build():
        return [
            eqx.nn.Embedding(50, 4, key=KEY),
            eqx.nn.MultiheadAttention(2, 4, key=KEY),
            eqx.filter_vmap(lambda key: eqx.nn.Conv(1, 4, 8, 3, key=key))(jax.random.split(KEY, 3)),
            eqx.nn.ConvTranspose1d(8, 6, 3, key=KEY),
            eqx.nn.GRUCell(6, 6, key=KEY),
            eqx.nn.MLP(6, "scalar", 8, 1, key=KEY),
        ]

    def one(model, tokens):
        table, attention, several, up, cell, mlp = model
        x = jax.vmap(table)(tokens)
        x = attention(x, x, x).T
        x = up(eqx.filter_vmap(lambda conv: conv(x))(several).mean(0))
        return mlp(jax.lax.scan(lambda h, x: (cell(x, h), None), jnp.zeros(6), x.T)[0])

    model = eqx.filter_eval_shape(build)
    expected = {
        "0/weight": "table",
        **{f"1/{name}_proj/weight": "1>0" for name in ("query", "key", "value", "output")},
        "2/weight": "23>1",
        "3/weight": "12>0",
        "4/weight_ih": "1>0",
        "4/weight_hh": "1>0",
        "5/layers/0/weight": "1>0",
        "5/layers/1/weight": "head",
    }
    assert traced(lambda m, x: jax.vmap(one, (None, 0))(m, x).sum(), model, TOKENS) == expected
    roles = mylib.find_roles(one, model, TOKENS[0])
    arrays = eqx.filter(model, lambda x: isinstance(x, jax.ShapeDtypeStruct))
    for routing in (roles, None):
        views = summary(mylib.muon(0.1, routing=routing), arrays)
        assert (
            views["2/weight"][1] == "3 matrices of 12 x 8" and views["4/weight_ih"][1] == "6 x 18"
        )


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (("embed", "layers", "mlp"), "0>2"),
        (("expert", "mlp", "embed"), "1>2"),
        (("heads", "embed", "kv"), "1>02"),
        (("heads", "kv", None), "01>2"),
        (("data", None, "model"), "open"),
    ],
)
def test_axis_names(names, expected):
    value = np.ones((2, 3, 4), np.float32)
    boxes = nn.Partitioned(value, names), nnx.Param(value, out_sharding=names, eager_sharding=False)
    assert [brief(default.read({"w": box}).roles["w"]) for box in boxes] == [expected] * 2


def test_nnx_keeps_axes_from_metadata_that_update_never_sees():
    model, names = nnx.Module(), ("embed", "layers", "mlp")
    start = jnp.asarray(normal((4, 2, 6)))
    model.w = nnx.Param(start, out_sharding=names, eager_sharding=False)
    optimizer = nnx.Optimizer(model, mylib.muon(0.1), wrt=nnx.Param)
    nnx.jit(lambda o, m: o.update(m, nnx.state(m)))(optimizer, model)
    tx = mylib.muon(0.1, routing=mylib.MatrixAxes(0, 2))
    assert_close(model.w[...], start + tx.update(start, tx.init(start), start)[0])


def test_recorded_axes_pass_through_checkpoints_and_optax_utilities(tmp_path):
    tx, params = mylib.muon(0.1), filled(SCANNED)
    state = tx.init(params)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "state", state)
        checkpointer.wait_until_finished()
        restored = checkpointer.restore(tmp_path / "state", state)
    unpacked = flax.serialization.from_bytes(state, flax.serialization.to_bytes(state))
    for copy in (restored, unpacked, optax.tree_map_params(tx, jnp.copy, state)):
        assert jax.tree.structure(copy) == jax.tree.structure(state)


def test_a_head_behind_optaxs_mask_still_counts():
    tx = optax.masked(mylib.tuned_muon(0.1), {"embed": True, "layers": True, "head": False})
    assert summary(tx, MODEL)["embed/embedding"] == ("table", "", True)
