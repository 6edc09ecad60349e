"""The whole compiler, from top to bottom. The passes and their order are in `stages`."""

from __future__ import annotations

import errno
import json
import os
from contextlib import closing
from dataclasses import asdict, dataclass, replace
from importlib import metadata
from pathlib import Path
from typing import Any

import onnxruntime

from tensorsmith.artifact import REPORT, SAMPLE, VALIDATION
from tensorsmith.artifact.manifest import Manifest, TargetRecord
from tensorsmith.artifact.staging import Staging, stage
from tensorsmith.artifact.writing import seal, to_json_bytes, write_atomically
from tensorsmith.compiler.calibration import calibrate
from tensorsmith.compiler.data import Dataset, load_datasets
from tensorsmith.compiler.export import open_source
from tensorsmith.compiler.export.source import Source
from tensorsmith.compiler.interface import describe
from tensorsmith.compiler.recipe import RecipeFile, load_recipe
from tensorsmith.compiler.report.page import render_report
from tensorsmith.compiler.stages import History, choose_passes, weight_plan
from tensorsmith.compiler.validation.artifact import validate_artifact
from tensorsmith.compiler.validation.gates import Judge
from tensorsmith.compiler.validation.reference import record_answers, record_probes
from tensorsmith.compiler.validation.sample import encode_sample
from tensorsmith.compiler.validation.target import time_at_opt
from tensorsmith.errors import GateError, RecipeError, RunError
from tensorsmith.graph.files import weight_bytes
from tensorsmith.hashing import hash_json
from tensorsmith.passes.quantize import Quantize
from tensorsmith.progress import Progress
from tensorsmith.signature import Signature
from tensorsmith.targets import BUILDERS
from tensorsmith.version import VERSION


@dataclass(frozen=True)
class Compiled:
    path: Path
    manifest: Manifest
    validation: dict[str, Any]


def compile_recipe(recipe: Path, out: Path | None, progress: Progress) -> Compiled:
    file = load_recipe(recipe)
    destination = out or Path("build") / file.recipe.name
    try:
        with stage(destination) as staging:
            return _compile(file, staging, progress)
    except RecipeError as error:
        raise file.locate(error) from error.__cause__
    except MemoryError as error:
        raise RunError(
            f"out of memory. {destination} is as it was. Lower the limits under `axes`, or `data.samples`"
        ) from error
    except OSError as error:
        full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        fix = (
            "Free some disk space, or choose another --out"
            if full
            else f"Check {error.filename or 'the disk'}"
        )
        raise RunError(
            f"cannot write the artifact: {error.strerror}. {destination} is as it was. {fix}"
        ) from error


def _compile(file: RecipeFile, staging: Staging, progress: Progress) -> Compiled:
    recipe = file.recipe
    lossless, lossy = choose_passes(recipe)

    # All that needs the source comes first. It is freed before any engine loads, so one copy of the weights
    # is in memory at a time.
    with closing(open_source(file, progress)) as source:
        history = History(source.export(), recipe, staging.scratch)
        for each in lossless:
            history.apply(each, progress)
        for narrowing in lossy:
            narrowing.check_names(history.model)
        signature = describe(history.model, source, recipe.axes)
        calibration, data = load_datasets(file, signature, source.preprocessing)
        judge = Judge(recipe.gates, signature, lossy=bool(lossy))
        judge.check_recipe(has_labels=bool(data and data.labels))
        reference = record_answers(source, signature, data, progress)
        probes, unchecked = record_probes(source, signature, recipe.axes, progress)
        with progress.stage(f"Time {source.framework}"), source.runner() as run:
            source_latency = time_at_opt(run, signature, reference)

    calibrated = _calibration_note(file, calibration)
    for narrowing in lossy:
        if isinstance(narrowing, Quantize) and calibration and narrowing.plan.reads_data:
            calibrate(
                narrowing, history.last_lossless, calibration.batches, source.key, staging.scratch, progress
            )
        history.apply(narrowing, progress)

    targets: dict[str, TargetRecord] = {}
    for name in recipe.targets:
        with progress.stage(f"Build {name}", weight_bytes(history.model)) as advance:
            targets[name] = BUILDERS[name](history.model, staging.artifact / name, advance)
    manifest = _manifest(file, staging, source, history, signature, targets, [calibration, data])
    manifest = seal(staging.artifact, replace(manifest, notes=[*manifest.notes, *calibrated]))

    reference = replace(reference, notes=reference.notes + unchecked)
    records, sample = validate_artifact(staging.artifact, history, judge, reference, probes, progress)
    validation = {"id": manifest.id, "source_latency": asdict(source_latency), "targets": records}
    report = render_report(manifest, validation)
    failed_report = staging.destination.with_name(f"{staging.destination.name}.failed.html")
    if any(record["status"] == "failed" for record in records.values()):
        write_atomically(failed_report, report)
        raise GateError(_explain_failure(records, staging.destination, failed_report), report=failed_report)

    (staging.artifact / VALIDATION).write_bytes(to_json_bytes(validation))
    (staging.artifact / REPORT).write_bytes(report)
    if recipe.gates.keep_sample:
        (staging.artifact / SAMPLE).write_bytes(encode_sample(signature, sample))
    manifest = seal(staging.artifact, manifest)
    staging.commit()
    failed_report.unlink(missing_ok=True)
    return Compiled(staging.destination, manifest, validation)


def _calibration_note(file: RecipeFile, calibration: Dataset | None) -> list[str]:
    if calibration is None:
        return []
    if not weight_plan(file.recipe).reads_data:
        return ["The calibration data was not used: only `quantize` with smooth, awq or gptq reads it"]
    return [f"Calibrated on {calibration.description}", *calibration.notes]


def _manifest(
    file: RecipeFile,
    staging: Staging,
    source: Source,
    history: History,
    signature: Signature,
    targets: dict[str, TargetRecord],
    datasets: list[Dataset | None],
) -> Manifest:
    sources = source.hashes | {
        name: digest for data in datasets if data for name, digest in data.hashes.items()
    }
    versions = {
        "tensorsmith": VERSION,
        "onnx": metadata.version("onnx"),
        "onnxruntime": onnxruntime.__version__,
    }
    logs = [step.applied.log for step in history.steps]
    # The hash passes over the order of keys, which matters among targets and among globs.
    ordered = [list(targets), json.dumps(file.resolved()["passes"])]
    contents = [sorted(each.hashes.values()) for each in (source, *datasets) if each]
    return Manifest(
        id=hash_json([file.resolved(), ordered, contents, source.key, VERSION]),
        name=file.recipe.name,
        recipe=file.resolved(),
        recipe_location=list(
            Path(os.path.relpath(file.folder.resolve(), staging.destination), file.path.name).parts
        ),
        sources=sources,
        source={
            "framework": source.framework,
            "hashes": source.hashes,
            "weight_bytes": weight_bytes(history.exported),
        },
        versions=versions | source.versions,
        signature=signature,
        passes=[log.to_json() for log in logs],
        lossy=history.model is not history.last_lossless,
        notes=source.notes,
        targets=targets,
    )


def _explain_failure(records: dict[str, dict[str, Any]], destination: Path, report: Path) -> str:
    lines = []
    for name, record in records.items():
        if record["status"] == "failed":
            lines += [f"target {name} failed validation on {record['data']['description']}:"]
            lines += [f"  - {failure}" for failure in record["failures"]] + [f"{record['diagnosis']}."]
    return "\n".join([*lines, f"Nothing was written to {destination}. The report is at {report}"])
