"""Runs Optax's own tests against mylib. Arguments go to pytest, with paths from Optax's folder."""

import importlib.util
import os
import pathlib
import subprocess
import sys

optax = pathlib.Path(importlib.util.find_spec("optax").origin).parent
options = "-p tests.conformance.plugin -p no:cacheprovider --import-mode=importlib -q -rN"
options += " --continue-on-collection-errors --timeout=600 --timeout-method=thread"
command = [sys.executable, "-P", "-m", "pytest", "-c", os.devnull, f"--rootdir={optax}"]
environment = os.environ | {"PYTHONPATH": str(pathlib.Path(__file__).resolve().parents[2])}
sys.exit(subprocess.call([*command, *options.split(), *sys.argv[1:]], cwd=optax, env=environment))
