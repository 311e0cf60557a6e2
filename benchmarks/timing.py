"""Times contenders in turn, in one process, and prints the ratios of their medians."""

import importlib.util
import statistics
import time
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any

import jax

Contenders = Mapping[str, Callable[[], Any]]


def seconds(function: Callable[[], Any]) -> float:
    """The time of one call, until its result is ready."""
    start = time.perf_counter()
    jax.block_until_ready(function())
    return time.perf_counter() - start


def medians(contenders: Contenders, budget: float = 1.5) -> dict[str, float]:
    """Warms up, then takes turns for at least 7 rounds, and for `budget` seconds."""
    for function in [*contenders.values()] * 2:
        seconds(function)
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    order = list(contenders)
    deadline = time.perf_counter() + budget
    while len(samples[order[0]]) < 7 or time.perf_counter() < deadline:
        for name in order:
            samples[name].append(seconds(contenders[name]))
        order.reverse()
    return {name: statistics.median(times) for name, times in samples.items()}


def heading(title: str, peer: str) -> None:
    """Starts a Markdown table."""
    print(f"\n| {title} | {peer} | mylib | Speed-up | Target | Notes |\n|{'---|' * 6}", flush=True)


def row(label: str, times: Mapping[str, float], target: float = 1.0, note: str = "") -> None:
    """Prints a comparison of "peer" and "mylib". Any other contender goes in the notes."""
    ratio = times["peer"] / times["mylib"]
    others = [f"{name} {_show(t)}" for name, t in times.items() if name not in ("peer", "mylib")]
    notes = "; ".join(filter(None, [note, *others]))
    # Timings here differ by about 5% from run to run.
    verdict = f"{target:g}x" + (", missed" if ratio < 0.95 * target else "")
    cells = label, _show(times["peer"]), _show(times["mylib"]), f"{ratio:.2f}x", verdict, notes
    print(f"| {' | '.join(cells)} |", flush=True)


def torch_if_installed() -> tuple[ModuleType | None, str]:
    """The torch module or None, and its name for the device that JAX is on."""
    torch = importlib.import_module("torch") if importlib.util.find_spec("torch") else None
    return torch, "cuda" if jax.default_backend() == "gpu" else "cpu"


def finished(torch: ModuleType, function: Callable[[], Any]) -> Callable[[], None]:
    """A torch call that returns only once the device is done."""

    def call() -> None:
        function()
        if jax.default_backend() == "gpu":
            torch.cuda.synchronize()

    return call


def _show(time_in_seconds: float) -> str:
    if time_in_seconds >= 1:
        return f"{time_in_seconds:.2f} s"
    return f"{time_in_seconds * 1e3:.3g} ms"
