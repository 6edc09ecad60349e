"""Divides the calibration data between what the search learns from and what it checks plans on."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from tensorsmith.compiler.auto.gauges.decoder import step_of, windows_of
from tensorsmith.compiler.auto.probing import Run
from tensorsmith.compiler.auto.recipes import held_share
from tensorsmith.compiler.auto.subject import Subject
from tensorsmith.decoder import INPUT_IDS
from tensorsmith.errors import DataError, InputError, RunError
from tensorsmith.signature import Batch, Signature
from tensorsmith.synthetic import synthetic_batch

SURVEYED_BATCHES = 8
SYNTHETIC_SEEDS = range(1000, 1016)
"""Validation's synthetic inputs have other seeds."""
SYNTHETIC = (
    "seeded synthetic inputs, since the recipe has no data. Real inputs may need wider precisions, so give "
    "`data.calibration` before you rely on this plan"
)


@dataclass(frozen=True)
class Material:
    """All are feeds of the float graph."""

    surveyed: list[Batch]
    held: list[Batch]
    at_opt: Batch
    """For a decoder, one token."""
    description: str


def gather_material(subject: Subject, run: Run) -> Material:
    signature = subject.judge.signature
    if subject.narrowing.calibration is None:
        made = [_synthetic(signature, seed, run) for seed in SYNTHETIC_SEEDS]
        if not (batches := list(filter(None, made))):
            raise DataError(
                "auto needs data, since the model fails on synthetic inputs. Give `data.calibration`"
            )
        return Material(batches[:SURVEYED_BATCHES], batches, batches[0], SYNTHETIC)

    data = subject.narrowing.calibration()
    share = held_share(subject.file.recipe, decodes=subject.decoder is not None)
    learnt, held = subject.narrowing.parts(data, share)
    description = data.description
    if held:
        description += f". Plans were checked on about {share:.0%} of it, which they did not learn from"
    spread = np.unique(np.linspace(0, len(learnt) - 1, SURVEYED_BATCHES, dtype=int))
    surveyed, held = [learnt[number] for number in spread], held or learnt
    if subject.decoder:
        steps = [step_of(windows_of(step)) for step in surveyed]
        return Material(steps, held, step_of([steps[0][INPUT_IDS][:1]]), description)
    return Material(surveyed, held, _synthetic(signature, SYNTHETIC_SEEDS[0], run) or held[0], description)


def _synthetic(signature: Signature, seed: int, run: Run) -> Batch | None:
    """Values of either sign or, where the model has no answer for those, positive ones."""
    for positive in (False, True):
        batch = synthetic_batch(signature, {}, seed, positive=positive)
        try:
            if not any(each.dtype.kind == "f" and np.isnan(each).any() for each in run(batch).values()):
                return batch
        except (InputError, RunError):
            continue
    return None
