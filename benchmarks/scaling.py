"""What each family stores, receives and computes on one of 8 simulated devices.

Run it as `python -m benchmarks.scaling`, since the devices must be set up first.
"""

import collections

import jax
from jax.sharding import PartitionSpec

import mylib
from tests.scaling.programs import (
    bytes_on_one_device,
    collectives,
    compiled_update,
    mesh_of,
    placed,
)

jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 8)

# Wider matrices are orthogonalised in a loop, whose body the compiler counts only once.
WIDTH, LAYERS = 128, 8
FAMILIES = {
    "`adamw`": mylib.adamw(0.1),
    "`quantized(adamw)`": mylib.quantized(mylib.adamw(0.1)),
    "`clip_by_global_norm`": mylib.clip_by_global_norm(1.0),
    **{
        f"`{name}`": getattr(mylib, name)(0.1)
        for name in ("lamb", "adafactor", "muon", "soap", "shampoo", "kron")
    },
}

shapes = [(WIDTH, WIDTH)] * 4 + [(WIDTH, 4 * WIDTH), (4 * WIDTH, WIDTH)]
params = [placed(shape, mesh_of("auto"), PartitionSpec("x")) for shape in shapes * LAYERS]
alone = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in params]

print("| Family | State, kB | Share | Entries received, by collective | Share of FLOPs |")
print(f"|{'---|' * 5}")
for name, tx in FAMILIES.items():
    shardings = mylib.state_shardings(tx, params)
    held = bytes_on_one_device(jax.eval_shape(tx.init, params), shardings)
    share = f"{held / mylib.describe(tx, params).state_bytes:.3f}" if held > 8 else ""
    split, whole = compiled_update(tx, params, shardings), compiled_update(tx, alone)
    received: dict[str, int] = collections.Counter()
    for kind, size in collectives(split.as_text()):
        received[kind] += size
    traffic = "; ".join(f"{kind} {size:,}" for kind, size in received.items()) or "none"
    flops = split.cost_analysis()["flops"] / whole.cost_analysis()["flops"]
    print(f"| {name} | {held / 1e3:,.0f} | {share} | {traffic} | {flops:.3f} |", flush=True)
