"""A pytest plugin that runs the tests inside the installed Optax wheel against mylib.

Every module of `optax` is replaced by one that offers mylib's public names, and no others. The
file `expected.txt` lists the tests that do not pass, as `pattern | kind: reason`. The run fails
if any other test does, or if a test on that list passes, unless rounding decides its result.
"""

import collections
import fnmatch
import importlib.abc
import importlib.machinery
import importlib.util
import pathlib
import re
import sys
import types

import jax
import pytest

# The real Optax must not be loaded, as mylib would do for its classes.
sys.modules["optax"] = None
mylib = importlib.import_module("mylib")
del sys.modules["optax"]

jax.config.update("jax_num_cpu_devices", 8)

OPTAX = pathlib.Path(importlib.util.find_spec("optax").origin).parent
KINDS = ("private", "deprecated", "experimental", "difference", "rounding")
NAMESPACES = (
    *("transforms", "schedules", "losses", "tree_utils", "tree", "projections"),
    *("assignment", "perturbations", "microbatching", "contrib"),
)

# Private names that mylib has under another, and those that tests only set themselves up with.
LENT = {
    "abs_sq": mylib.rules.abs_square,
    "WrappedScheduleState": mylib.schedules.injection.WrappedScheduleState,
    "Shape": tuple,
    "PRNGKey": jax.Array,
    "parse_version": lambda text: tuple(map(int, re.findall(r"\d+", text)[:3])),
    "x64_precision": lambda enable_x64_precision=True: jax.enable_x64(enable_x64_precision),
}


class StandIn(types.ModuleType):
    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        own = self.__name__.split(".")[1:]
        if _source(*own, name):
            return importlib.import_module(f"{self.__name__}.{name}")
        places = [getattr(mylib, n, None) for n in (*own[:1], *NAMESPACES)]
        for place in (places[0] if own else None, mylib, *places):
            if hasattr(place, name) and not name.startswith("_"):
                return getattr(place, name)
        if name in LENT:
            return LENT[name]
        raise AttributeError(f"mylib has no public {name!r}, which {self.__name__} has")


def _source(*parts):
    path = OPTAX.joinpath(*parts)
    return next((p for p in (path / "__init__.py", path.with_suffix(".py")) if p.exists()), None)


class Finder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, name, path, target=None):
        top, *parts = name.split(".")
        if top != "optax" or not _source(*parts):
            return None
        if name.endswith(("_test", "test_utils")):
            return importlib.util.spec_from_file_location(name, _source(*parts))
        spec = importlib.machinery.ModuleSpec(name, self, is_package=True)
        spec.submodule_search_locations = [str(OPTAX.joinpath(*parts))]
        return spec

    def create_module(self, spec):
        return StandIn(spec.name)

    def exec_module(self, module):
        pass


sys.meta_path.insert(0, Finder())
# pytest would load the real package around each test file, unless one is there already.
for folder in {path.parent for path in OPTAX.rglob("*_test.py")}:
    importlib.import_module(".".join(folder.relative_to(OPTAX.parent).parts))
jax.config.update(
    "jax_compilation_cache_dir", str(pathlib.Path(__file__).parents[2] / ".cache/jax")
)

LINES = pathlib.Path(__file__).with_name("expected.txt").read_text().splitlines()
EXPECTED = dict(line.split(" | ") for line in LINES)
assert all(reason.startswith(KINDS) for reason in EXPECTED.values())


@pytest.fixture(autouse=True, scope="class")
def _free_compiled_code():
    yield
    jax.clear_caches()


def _pattern(nodeid):
    name = nodeid.rpartition("/")[2]
    return next((pattern for pattern in EXPECTED if fnmatch.fnmatchcase(name, pattern)), None)


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_sessionfinish(session):
    yield
    terminal = session.config.pluginmanager.get_plugin("terminalreporter")
    if hasattr(session.config, "workerinput"):
        return
    failed = {r.nodeid for kind in ("failed", "error") for r in terminal.stats.get(kind, [])}
    passed = {r.nodeid for r in terminal.stats.get("passed", [])} - failed
    reasons = collections.Counter(EXPECTED[p] for p in map(_pattern, failed) if p)
    for reason, count in reasons.most_common():
        terminal.write_line(f"{count:5} {reason}")
    changes = [f"NOW FAILS {name}" for name in sorted(failed) if not _pattern(name)]
    listed = {name: EXPECTED[pattern] for name in sorted(passed) if (pattern := _pattern(name))}
    changes += [f"NOW PASSES {name}" for name, why in listed.items() if not why.startswith("round")]
    for line in changes:
        terminal.write_line(line)
    terminal.write_line(f"{len(passed)} passed, {len(failed)} did not, {len(changes)} changed.")
    session.exitstatus = int(bool(changes) or not passed)
