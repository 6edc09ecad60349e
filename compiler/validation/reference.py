"""The source model's answers, recorded once so that the source can be freed before an engine is loaded."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np

from tensorsmith.compiler.data import Dataset
from tensorsmith.compiler.export.source import Source
from tensorsmith.compiler.recipe import AxisSection
from tensorsmith.errors import ModelError, RecipeError
from tensorsmith.progress import Progress
from tensorsmith.signature import Array, Batch, Signature
from tensorsmith.synthetic import synthetic_batch

SYNTHETIC_BATCHES = 8
MOST_ANSWER_BYTES = 256 << 20
MOST_PROBE_ELEMENTS = 1 << 28


@dataclass(frozen=True)
class Case:
    inputs: Batch
    expected: Batch
    labels: Array | None = None


@dataclass(frozen=True)
class Reference:
    cases: list[Case]
    description: str
    synthetic: bool = False
    notes: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Probe:
    """Synthetic inputs at the limits of the axes, where a size that export froze would show."""

    sizes: dict[str, int]
    case: Case


def take_case_rows(signature: Signature, case: Case, rows: Array) -> Case:
    labels = None if case.labels is None else case.labels[rows]
    return Case(
        signature.take_rows(case.inputs, rows), take_output_rows(signature, case.expected, rows), labels
    )


def take_output_rows(signature: Signature, outputs: Batch, rows: Array) -> Batch:
    return {spec.name: np.take(outputs[spec.name], rows, spec.batch_axis) for spec in signature.outputs}


def record_answers(
    source: Source, signature: Signature, data: Dataset | None, progress: Progress
) -> Reference:
    if data is None:
        count, notes = SYNTHETIC_BATCHES, []
        description = "seeded synthetic inputs, since the recipe has no validation data"
    else:
        count, notes, description = len(data.batches), list(data.notes), data.description
    cases: list[Case] = []
    size = 0
    with progress.stage(f"Run the source in {source.framework}", count) as advance:
        for index in range(count):
            if size > MOST_ANSWER_BYTES:
                rows = sum(signature.count_rows(case.inputs) for case in cases)
                description = (
                    f"the first {rows:,} rows (whose outputs fill the 256 MiB kept) of {description}"
                )
                break
            if data is None:
                cases.append(_case_at_opt(source, signature, index))
            else:
                batch = data.batches[index]
                cases.append(Case(batch, source.run(batch), data.labels[index] if data.labels else None))
            size += sum(array.nbytes for array in cases[-1].expected.values())
            advance(1)
    for name in dict.fromkeys(name for case in cases for name in _with_nan(case.expected)):
        notes.append(f"the source model itself gives NaN in {name!r} on these inputs")
    return Reference(cases, description, data is None, notes)


def _with_nan(answers: Batch) -> list[str]:
    return [name for name, array in answers.items() if array.dtype.kind == "f" and np.isnan(array).any()]


def synthetic_case(source: Source, signature: Signature, sizes: Mapping[str, int], seed: int = 0) -> Case:
    """Values of either sign or, where the source has no finite answer for those, positive ones."""
    batch = synthetic_batch(signature, sizes, seed)
    with suppress(ModelError):
        answers = source.run(batch)
        if all(np.isfinite(each).all() for each in answers.values()):
            return Case(batch, answers)
    batch = synthetic_batch(signature, sizes, seed, positive=True)
    return Case(batch, source.run(batch))


def _case_at_opt(source: Source, signature: Signature, seed: int) -> Case:
    try:
        return synthetic_case(source, signature, {}, seed)
    except ModelError as error:
        sizes = ", ".join(f"{name}={axis.opt}" for name, axis in signature.axes.items()) or "its fixed sizes"
        raise ModelError(
            f"{error}\nThat was on synthetic inputs at {sizes}. If the model needs other sizes, set them under "
            "`axes`; if it needs other values, give `data.validation`"
        ) from error


def record_probes(
    source: Source, signature: Signature, declared: Mapping[str, AxisSection], progress: Progress
) -> tuple[list[Probe], list[str]]:
    """The source's answers with each axis at its min, opt and max, and a note for each that it cannot give."""
    probes: list[Probe] = []
    notes = []

    def attempt(sizes: dict[str, int]) -> str | None:
        """Why the source gives no answer at `sizes`, if it does not."""
        if any(probe.sizes == sizes for probe in probes):
            return None
        shapes = ([sizes[a] if isinstance(a, str) else a for a in spec.shape] for spec in signature.inputs)
        if sum(map(math.prod, shapes)) > MOST_PROBE_ELEMENTS:
            return _TOO_LARGE
        try:
            probes.append(
                Probe(sizes, synthetic_case(source, signature, sizes, len(probes) + SYNTHETIC_BATCHES))
            )
        except ModelError as error:
            return str(error).splitlines()[0]
        return None

    with progress.stage("Run the source at the axes' limits", 1 + 2 * len(signature.axes)) as advance:
        if failure := attempt({name: axis.opt for name, axis in signature.axes.items()}):
            return [], [f"the axes' limits were not checked, since synthetic inputs cannot be run: {failure}"]
        advance(1)
        for name, limit in ((name, limit) for name in signature.axes for limit in ("min", "max")):
            for sizes in _sizes_at(signature, name, limit):
                if (failure := attempt(sizes)) is None:
                    break
            size = getattr(signature.axes[name], limit)
            if failure not in (None, _TOO_LARGE) and getattr(declared.get(name), limit, None) is not None:
                raise RecipeError(
                    f"the source model itself fails with {name} at its {limit} of {size}: {failure}. "
                    "Give limits that the model takes",
                    key=("axes", name, limit),
                )
            if failure:
                notes.append(f"{name} was not checked at its {limit} of {size}: {failure}")
            advance(1)
    return probes, notes


_TOO_LARGE = "the inputs would take over 1 GiB"


def _sizes_at(signature: Signature, name: str, limit: str) -> Iterator[dict[str, int]]:
    """One axis at a limit. The others are as small as they can be, unless the model ties them together."""
    axes = signature.axes
    chosen = {name: getattr(axes[name], limit)}
    # At a size of 1, broadcasting would hide a mix-up of axes.
    yield {
        other: axis.min if limit == "min" else min(max(axis.min, 2), axis.max) for other, axis in axes.items()
    } | chosen
    yield {other: axis.opt for other, axis in axes.items()} | chosen
    yield dict.fromkeys(axes, chosen[name])
