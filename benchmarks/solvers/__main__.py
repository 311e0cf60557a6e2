"""Runs the suites named on the command line, or all of them."""

import argparse
import itertools

import jax

from benchmarks import report
from benchmarks.solvers.cutest import cutest
from benchmarks.solvers.fits import small_fits
from benchmarks.solvers.networks import networks
from benchmarks.solvers.nist import nist

SUITES = {suite.__name__: suite for suite in (networks, small_fits, nist, cutest)}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("suites", nargs="*", metavar="SUITE", help=f"any of {', '.join(SUITES)}")
names = parser.parse_args().suites or SUITES
if unknown := set(names) - set(SUITES):
    parser.error(f"there is no suite {unknown.pop()!r}; choose from {', '.join(SUITES)}")

jax.config.update("jax_enable_x64", True)
print(report.write(itertools.chain.from_iterable(SUITES[name]() for name in names)))
