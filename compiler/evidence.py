"""All that the compiler takes from a source while it is open, for a model that runs batches and for a decoder."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from tensorsmith.compiler.adapters.switching import Switching, routing_policy
from tensorsmith.compiler.data import Dataset, load_datasets
from tensorsmith.compiler.data.log_sample import sample_log
from tensorsmith.compiler.data.windows import Author, generate_windows, load_windows, synthetic_windows
from tensorsmith.compiler.export.source import Source
from tensorsmith.compiler.recipe import GENERATED, RecipeFile
from tensorsmith.compiler.stages import History, is_lossy
from tensorsmith.compiler.trial import trial_decoder
from tensorsmith.compiler.validation import reference
from tensorsmith.compiler.validation.adapters.exams import AdapterExams, record_exams
from tensorsmith.compiler.validation.adapters.routing import with_chosen
from tensorsmith.compiler.validation.batches import BatchExam
from tensorsmith.compiler.validation.decoder import limits
from tensorsmith.compiler.validation.decoder.exam import DecoderExam
from tensorsmith.compiler.validation.decoder.passages import record_reading
from tensorsmith.compiler.validation.exam import Exam
from tensorsmith.compiler.validation.gates import Judge
from tensorsmith.decoder import DecoderRecord
from tensorsmith.dialect import causal_attention, experts
from tensorsmith.errors import RecipeError
from tensorsmith.progress import Progress
from tensorsmith.runtime.timing import Latency
from tensorsmith.signature import Batch, Signature

SEEN_ROWS = (
    "only rows that the access log reads were checked after rounding, so the gates may flatter the result. "
    "Give data.validation from later traffic"
)


@dataclass(frozen=True)
class Calibration:
    batches: list[Batch]
    """Feeds of the graph from before quantization."""
    description: str
    notes: list[str]


@dataclass(frozen=True)
class Evidence:
    judge: Judge
    exam: Exam[Any]
    calibration: Callable[[], Calibration] | None
    """It needs no source, and may be slow."""
    data_hashes: list[dict[str, str]]
    source_latency: Latency | None = None
    adapters: AdapterExams | None = None


def gather_for_batches(
    file: RecipeFile, source: Source, signature: Signature, progress: Progress
) -> Evidence:
    recipe = file.recipe
    if recipe.data.calibration == GENERATED:
        raise RecipeError(
            "only a decoder can write its own calibration text, and this model is none. Name a file of inputs",
            key=("data", "calibration"),
        )
    calibration, data = load_datasets(file, signature, source.preprocessing)
    hashes = [each.hashes for each in (calibration, data) if each]
    data = data or _from_log(file, source, signature)
    judge = Judge(recipe.gates, signature, is_lossy(recipe))
    judge.check_recipe(has_labels=bool(data and data.labels))
    answers = reference.record_answers(source, signature, data, progress)
    probes, unchecked = reference.record_probes(source, signature, recipe.axes, progress)
    exam = BatchExam(signature, replace(answers, notes=answers.notes + unchecked), probes)
    latency = None
    if not source.reads_tables:
        with progress.stage(f"Time {source.framework}"), source.runner() as run:
            latency = exam.time_at_opt(run)

    given = calibration and Calibration(calibration.batches, calibration.description, calibration.notes)
    return Evidence(judge, exam, (lambda: given) if given else None, hashes, latency)


def _from_log(file: RecipeFile, source: Source, signature: Signature) -> Dataset | None:
    passes = file.recipe.passes
    if passes.place_tables is None or passes.place_tables.access_log is None:
        return None
    path = file.resolve(passes.place_tables.access_log)
    data = sample_log(path, file.portable(path), signature, source.preprocessing)
    return replace(data, notes=[*data.notes, SEEN_ROWS]) if passes.quantize_tables else data


def gather_for_decoder(
    file: RecipeFile,
    source: Source,
    signature: Signature,
    record: DecoderRecord,
    history: History,
    progress: Progress,
) -> Evidence:
    """The source is not timed: it runs without a cache and gives every token's logits, so a ratio would flatter."""
    recipe, unrounded, scratch = file.recipe, history.model, history.scratch
    judge = Judge(recipe.gates, signature, is_lossy(recipe))
    judge.check_recipe(has_labels=False, decoder=True)
    calibration, data = load_windows(file, record, source.text_files)
    author = Author(lambda: trial_decoder(unrounded, record, scratch), source.key, record, source.text_files)
    reading = record_reading(
        source, data or synthetic_windows(author, progress, lossy=judge.lossy), scratch, progress
    )
    spans = [
        causal_attention.read(node).shape.window for node in unrounded.graph if causal_attention.matches(node)
    ]
    probes, unchecked = limits.record_probes(source, signature, record, spans, recipe.axes, progress)
    routed = any(map(experts.matches, unrounded.graph))
    exam = DecoderExam(signature, record, routed, replace(reading, notes=reading.notes + unchecked), probes)

    def steps() -> Calibration:
        windows = calibration or generate_windows(author, recipe.data.samples, progress)
        return Calibration(windows.steps(), windows.description, windows.notes)

    hashes = [each.hashes for each in (calibration, data) if each]
    return Evidence(judge, exam, steps if recipe.data.calibration else None, hashes)


def gather_for_adapters(
    base: Evidence, source: Source, switching: Switching, scratch: Path, progress: Progress
) -> Evidence:
    """A routed source is not timed: its reference runs in many small batches, so a ratio would flatter."""
    routing = (switching.router, routing_policy(switching.section)) if switching.router else None
    exam, adapters = record_exams(
        base.exam, source, switching.adapters, switching.record, routing, scratch, progress
    )
    if routing:
        judge = replace(base.judge, signature=with_chosen(switching.signature), routed=True)
        base = replace(base, judge=judge, source_latency=None)
    return replace(base, exam=exam, adapters=adapters)
