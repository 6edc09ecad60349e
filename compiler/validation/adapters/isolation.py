"""Checks that a row of a mixed batch gets its own adapter's answer, whatever its neighbours use."""

from __future__ import annotations

import json
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from tensorsmith.adapters import AdapterRecord
from tensorsmith.compiler.validation.adapters.runners import Pinned, Switch
from tensorsmith.compiler.validation.limits import too_far
from tensorsmith.runtime.adapters.config import CONFIG
from tensorsmith.runtime.adapters.reading import WEIGHTS
from tensorsmith.signature import Batch, Signature

AT_ONCE = 3
SYNTHETIC_RANK = 2
SYNTHETIC_GAIN = 0.1


def write_synthetic_adapter(record: AdapterRecord, folder: Path) -> str:
    """A seeded adapter on every site, also those that none of the recipe's touches. Returns a free name for it."""
    rng, rank = np.random.default_rng(0), min(SYNTHETIC_RANK, record.max_rank)
    tensors: Batch = {}
    for site in record.sites:
        down = rng.normal(0, site.inputs**-0.5, (rank, site.inputs)).astype(np.float32)
        up = rng.normal(0, SYNTHETIC_GAIN, (site.outputs, rank)).astype(np.float32)
        for path in (site.module, *site.aliases):
            tensors |= {f"{path}.lora_A.weight": down, f"{path}.lora_B.weight": up}
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": rank, "target_modules": "all-linear"}
    (folder / CONFIG).write_text(json.dumps(config))
    save_file(tensors, folder / WEIGHTS)
    name = "(synthetic)"
    while name in record.files:
        name += "'"
    return name


def check_isolation(
    runner: Switch,
    signature: Signature,
    batch: Batch,
    names: Sequence[str],
    *,
    slots: int,
    allowed_errors: Mapping[str, float],
    effective: Collection[str] = (),
) -> Iterator[str]:
    """What goes wrong. It also does if an adapter among `effective` leaves the base's answers as they are."""
    rows, plain = signature.count_rows(batch), Pinned(runner, signature, None).run(batch)
    size = max(1, min(AT_ONCE, slots, rows - 1))
    for start in range(0, len(names), size):
        group: list[str | None] = [*names[start : start + size], None]
        alone = [plain if name is None else Pinned(runner, signature, name).run(batch) for name in group]
        for name, answers in zip(group, alone, strict=True):
            if name in effective and all(
                np.array_equal(answers[key], plain[key]) for key in _names(signature)
            ):
                yield f"adapter {name!r}: it changes the source's answers, and none of the engine's"
        if not signature.independent_rows or rows < 2:
            continue
        # A regular pattern could hide rows that are counted along the wrong axis.
        owners = np.random.default_rng(start).permutation(rows) % len(group)
        mixed = runner.run(batch, [group[owner] for owner in owners])
        for spec in signature.outputs:
            allowed = allowed_errors.get(spec.name, 0.0)
            for owner, name in enumerate(group):
                own = np.flatnonzero(owners == owner)
                wanted, found = (
                    np.take(each[spec.name], own, spec.batch_axis) for each in (alone[owner], mixed)
                )
                if math.isfinite(allowed) and (
                    problem := too_far(wanted, found, allowed, "its answer alone")
                ):
                    whose = "the base" if name is None else f"adapter {name!r}"
                    yield f"{whose}: among rows of other adapters, {spec.name!r} {problem}"


def _names(signature: Signature) -> list[str]:
    return [spec.name for spec in signature.outputs]
