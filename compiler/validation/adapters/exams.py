"""An exam for each adapter: recorded from the source, or read from the samples that an artifact keeps."""

from __future__ import annotations

import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, cast

import numpy as np

from tensorsmith.adapters import AdapterRecord
from tensorsmith.compiler.adapters.files import AdapterFiles
from tensorsmith.compiler.export.source import Source
from tensorsmith.compiler.validation.adapters.routing import (
    RoutedModel,
    head_warnings,
    routed_shares,
    without_chosen,
)
from tensorsmith.compiler.validation.batches import BatchExam
from tensorsmith.compiler.validation.exam import Exam
from tensorsmith.compiler.validation.gates import Judge, lossless_tolerance
from tensorsmith.dialect.route import Policy
from tensorsmith.progress import Progress
from tensorsmith.signature import Batch, Signature

WHOLE_EXAMS = 3
"""All adapters together get about this many times the base's data."""
PLAIN_EFFECT = 100
"""An adapter that moves an answer by this many times float noise cannot vanish in rounding."""


@dataclass(frozen=True)
class AdapterExams:
    record: AdapterRecord
    base: Exam[Any]
    """Without a router, it is also the main exam."""
    each: dict[str, Exam[Any]]
    effective: frozenset[str] = frozenset()
    """The adapters that plainly change the source's answers to `base.few_rows()`."""
    shares: dict[str, float] = field(default_factory=dict)
    """With a router, the share of rows for which each head is the best."""
    notes: list[str] = field(default_factory=list)

    def parts(self) -> dict[str | None, Exam[Any]]:
        """The exams beside the main one, by the adapter that each asks for."""
        parts: dict[str | None, Exam[Any]] = {None: self.base} if self.record.routed else {}
        parts.update(self.each.items())
        return parts

    def judge(self, main: Judge) -> Judge:
        """The judge of `base` and of each adapter."""
        return replace(main, signature=without_chosen(main.signature), routed=False) if main.routed else main


def sample_file(record: AdapterRecord, adapter: str | None) -> str:
    return f"samples/{'base' if adapter is None else list(record.files).index(adapter)}.npz"


def record_exams(
    base: Exam[Any],
    source: Source,
    adapters: Sequence[AdapterFiles],
    record: AdapterRecord,
    routing: tuple[Source, Policy] | None,
    scratch: Path,
    progress: Progress,
) -> tuple[Exam[Any], AdapterExams]:
    """The main exam, which with a router is the routed model's, and the others."""
    each, effective, notes = {}, set(), []
    rows = base.few_rows()
    plain = source.run(rows) if adapters else {}
    for adapter in adapters:
        with progress.stage(f"Run the adapter {adapter.name!r}"), source.with_adapters([adapter]) as mix:
            run, folder = partial(mix, shares=[1.0]), Path(tempfile.mkdtemp(dir=scratch))
            each[adapter.name] = exam = base.retake(run, WHOLE_EXAMS / len(adapters), folder)
            effect = _effect(plain, run(rows))
        if effect > PLAIN_EFFECT:
            effective.add(adapter.name)
        elif not effect and not exam.source_gives_nan():
            notes.append(
                f"Warning: the adapter {adapter.name!r} changes none of the answers tried. Was it trained?"
            )
    exams = AdapterExams(record, base, each, frozenset(effective), notes=notes)
    if routing is None:
        return base, exams

    batches = cast(BatchExam, base)
    with progress.stage("Run the routed model", 1) as advance, source.with_adapters(adapters) as mix:
        routed = RoutedModel(batches.signature, *routing, mix).examine(batches, advance)
    shares = routed_shares(routed, list(each))
    warnings = head_warnings(batches, cast(dict[str, BatchExam], each), shares)
    return routed, replace(exams, shares=shares, notes=[*notes, *warnings])


def read_exams(
    main: Exam[Any], signature: Signature, record: AdapterRecord, read: Callable[[Signature, str], Exam[Any]]
) -> AdapterExams:
    """`read` opens one of the artifact's samples."""
    own = without_chosen(signature) if record.routed else signature
    base = read(own, sample_file(record, None)) if record.routed else main
    return AdapterExams(record, base, {name: read(own, sample_file(record, name)) for name in record.files})


def _effect(plain: Batch, adapted: Batch) -> float:
    """The largest change in any output, in units of float noise."""
    effect = 0.0
    for name, before in plain.items():
        if before.shape == adapted[name].shape:
            defined = np.isfinite(before) & np.isfinite(adapted[name])
            old, new = before[defined].astype(np.float64), adapted[name][defined].astype(np.float64)
            noise = lossless_tolerance(before.dtype, float(np.abs(old).max(initial=0)))
            change = float(np.abs(new - old).max(initial=0)) / noise
            # Rounding may well undo a flipped class.
            effect = max(effect, change if before.dtype.kind == "f" else min(change, 1))
    return effect
