"""Every public transformation, in each form that takes its own path through the code.

A case is a function of the library, so that it also builds Optax's twin. It covers each public
function that building it calls. `EXEMPT` gives, with the reason, each check that a case's
mathematics rules out, and each comparison with Optax that `docs/differences.md` rules out.
"""

from tests.contract.cases import contrib, core, optimizers, own, solvers, wrappers

IN_OPTAX = core.CASES | optimizers.CASES | wrappers.CASES | contrib.CASES
CASES = IN_OPTAX | own.CASES | solvers.CASES
EXEMPT = core.EXEMPT | optimizers.EXEMPT | wrappers.EXEMPT | contrib.EXEMPT | own.EXEMPT
EXEMPT |= solvers.EXEMPT


def holds(name, check):
    return check not in EXEMPT.get(name, {})
