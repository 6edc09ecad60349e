"""Builds and validates the search's plan, and truer, smaller or faster ones for as long as that fails."""

from __future__ import annotations

import shutil
from collections.abc import Callable
from dataclasses import replace

from tensorsmith.artifact import MANIFEST
from tensorsmith.artifact.staging import Staging
from tensorsmith.artifact.writing import write_atomically
from tensorsmith.compiler.auto import account
from tensorsmith.compiler.auto.recipes import RECIPE, to_yaml
from tensorsmith.compiler.auto.search import Search
from tensorsmith.compiler.built import Built
from tensorsmith.compiler.recipe import RecipeFile
from tensorsmith.progress import Progress
from tensorsmith.units import format_bytes

LATENCY = "max_latency_ms"
TOO_LARGE = "No narrower plan was found. Raise `max_size`, or loosen the gates"
NO_TRUER = "Loosen the gate, or name wider precisions for the cache or the adapters"
TOO_SLOW = "No faster plan meets the other gates. Loosen them, or raise `max_latency_ms`"


def confirm(
    search: Search, build: Callable[[RecipeFile, bool], Built], staging: Staging, progress: Progress
) -> Built:
    """`build` takes a recipe, and whether a failure is worth tracing to its cause."""
    while True:
        built = build(search.file, not search.can_retreat)
        first = next(iter(built.records))
        size = built.manifest.target_bytes(first)
        search.built(size)
        failures = [each for record in built.records.values() for each in record["failures"]]
        gates = [gate for record in built.records.values() for gate in record.get("gates", ())]
        slowness = [
            each["value"] / each["limit"] for each in gates if each["gate"] == LATENCY and each["value"]
        ]
        over = size - (search.asked.max_size or size)
        inaccurate = any(not each.startswith(LATENCY) for each in failures)
        if over > 0:
            failures.append(f"max_size: it takes {size:,} bytes, and the limit is {size - over:,}")
            record = built.records[first]
            record |= {"status": "failed", "failures": [*record["failures"], failures[-1]]}
        if not failures or not search.revise(
            inaccurate=inaccurate, bytes_over=over, slowness=max(slowness, default=0)
        ):
            break
        progress.note(f"That plan failed validation, so auto tries another: {failures[0]}")
        for target in built.manifest.targets:
            shutil.rmtree(staging.artifact / target)
        (staging.artifact / MANIFEST).unlink()

    log = account.log_of(search, passed=not failures).to_json()
    built = replace(built, manifest=replace(built.manifest, passes=[*built.manifest.passes, log]))
    nearest = staging.destination.with_name(f"{staging.destination.name}.nearest.yaml")
    if not failures:
        nearest.unlink(missing_ok=True)
        return replace(built, files={**built.files, RECIPE: to_yaml(search.file, staging.destination)})
    for record in built.records.values():
        if record["failures"] and not (inaccurate and record.get("diagnosis")):
            record["diagnosis"] = NO_TRUER if inaccurate else TOO_LARGE if over > 0 else TOO_SLOW
    write_atomically(nearest, to_yaml(search.file, nearest.parent))
    within = f" within a max_size of {format_bytes(size - over)}" if search.asked.max_size else ""
    opening = (
        f"auto found no plan that meets the gates{within}. The nearest has {account.describe(search, search.plan)}, "
        f"and takes {format_bytes(size)}. It is written out as {nearest}, and this is what it misses:"
    )
    return replace(built, opening=opening)
