"""`auto` on the shipped recipes: what the search costs, and how its plan does on data that it never saw."""

from __future__ import annotations

import time
from pathlib import Path

from tensorsmith.cli.terminal import TerminalProgress
from tensorsmith.compiler.pipeline import compile_recipe

RECIPES = Path(__file__).parent.parent.parent / "recipes"


def search(recipe: Path, out: Path) -> Path:
    """Compiles `recipe`, and prints the plans and the time. An empty `TENSORSMITH_CACHE` gives a first compile's."""
    wall, cpu = time.perf_counter(), time.process_time()
    done = compile_recipe(recipe, out, TerminalProgress())
    print(
        f"The compile took {time.perf_counter() - wall:.0f} s, and {time.process_time() - cpu:.0f} s of CPU time"
    )
    log = next(each for each in done.manifest.passes if each["name"] == "auto")
    for plan in log["plans"]:
        if plan["measured"]:
            print(f"Checked {plan['label']}: {plan['bytes']:,} bytes, {log['measure']} {plan['error']:.3g}")
    print(*log["notes"], f"Graph and weights: {done.manifest.target_bytes('cpu'):,} bytes", sep="\n")
    for gate in done.validation["targets"]["cpu"]["gates"]:
        print(f"Validation: {gate['gate']} on {gate['output']} is {gate['value']:.5g}, of {gate['limit']:g}")
    return done.path
