"""Runs the benchmarks named on the command line, or all of them."""

import argparse
import os

import jax

from benchmarks import linalg, optimizers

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
