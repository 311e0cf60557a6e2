"""Runs the benchmarks named on the command line, or all of them."""

import argparse
import os

import jax

from benchmarks import language_model, linalg, matrix, optimizers
from benchmarks.contrib_surface import contrib_surface
from benchmarks.functions_surface import functions_surface
from benchmarks.optimizers_surface import optimizers_surface
from benchmarks.wrappers_surface import wrappers_surface

SUITES = {
    suite.__name__: suite
    for suite in (
        optimizers.steps,
        optimizers.eager,
        optimizers.first_call,
        optimizers.training,
        linalg.qr,
        linalg.reductions,
        linalg.einsum,
        linalg.losses,
        matrix.muon,
        matrix.low_memory,
        optimizers_surface,
        contrib_surface,
        wrappers_surface,
        functions_surface,
        language_model.steps_to_loss,
        language_model.low_memory_loss,
    )
}

# Leave room on a GPU for torch.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("suites", nargs="*", metavar="SUITE", help=f"any of {', '.join(SUITES)}")
names = parser.parse_args().suites or list(SUITES)
if unknown := set(names) - set(SUITES):
    parser.error(f"there is no suite {unknown.pop()!r}; choose from {', '.join(SUITES)}")

print(f"JAX {jax.__version__} on {jax.devices()[0].device_kind}, {os.cpu_count()} CPU cores")
for name in names:
    SUITES[name]()
