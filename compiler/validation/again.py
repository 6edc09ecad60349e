"""`tensorsmith validate`: runs an artifact's gates again, on this machine, and records the result in it."""

from __future__ import annotations

import json
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from tensorsmith.artifact import REPORT, SAMPLE, VALIDATION
from tensorsmith.artifact.manifest import Manifest, read_manifest
from tensorsmith.artifact.staging import exclusive
from tensorsmith.artifact.writing import to_json_bytes, update
from tensorsmith.compiler.cache import WRITE_FAILURES
from tensorsmith.compiler.data import load_dataset
from tensorsmith.compiler.data.windows import load_validation_windows
from tensorsmith.compiler.export import open_source
from tensorsmith.compiler.export.source import Source
from tensorsmith.compiler.recipe import GatesSection, RecipeFile, load_recipe
from tensorsmith.compiler.report.page import render_report
from tensorsmith.compiler.validation.batches import BatchExam
from tensorsmith.compiler.validation.decoder.exam import DecoderExam
from tensorsmith.compiler.validation.decoder.passages import record_reading
from tensorsmith.compiler.validation.decoder.sample import read_sample as read_decoder_sample
from tensorsmith.compiler.validation.exam import Exam
from tensorsmith.compiler.validation.gates import Judge
from tensorsmith.compiler.validation.reference import record_answers
from tensorsmith.compiler.validation.sample import read_sample
from tensorsmith.compiler.validation.target import validate_target
from tensorsmith.errors import ArtifactError, DataError, RecipeError, RunError
from tensorsmith.progress import Progress
from tensorsmith.runtime.engine import choose_target


def validate_again(
    folder: Path, data: Path | None, recipe: Path | None, target: str | None, progress: Progress
) -> tuple[Manifest, dict[str, Any]]:
    """The manifest, and the records of the targets that were run."""
    manifest = read_manifest(folder)
    targets = [choose_target(manifest, target)] if target else list(manifest.targets)
    manifest.verify(folder, [name for name in (VALIDATION, SAMPLE) if name in manifest.files])
    judge = Judge(
        GatesSection.model_validate(manifest.recipe["validate"]), manifest.signature, manifest.lossy
    )
    if data is None and recipe is not None:
        raise DataError("--recipe names the source to run on new data. Give that data with --data")
    if data is None and SAMPLE not in manifest.files:
        raise ArtifactError(
            f"{folder} keeps no sample, since its recipe has `keep_sample: false`. Give data with --data, "
            "which also needs the source model"
        )
    with ExitStack() as stack:
        if data is None:
            exam = _from_sample(manifest, folder / SAMPLE)
        else:
            scratch = stack.enter_context(_scratch())
            with _original(manifest, _find_recipe(folder, manifest, recipe), progress) as source:
                exam = _from_source(manifest, source, data, scratch, progress)
        fresh = {name: validate_target(folder, name, judge, exam, progress).record for name in targets}
    try:
        _record(folder, manifest, fresh)
    except OSError as error:
        progress.note(f"The result was not recorded in {folder}: {error.strerror}")
    return manifest, {"id": manifest.id, "targets": fresh}


def _record(folder: Path, validated: Manifest, fresh: dict[str, Any]) -> None:
    with exclusive(folder):
        # A compile or another `validate` may have written here since the manifest was read.
        manifest = read_manifest(folder)
        if replace(manifest, files={}, incoming={}) != replace(validated, files={}, incoming={}):
            raise RunError(f"{folder} was replaced while it was being validated. Validate it again")
        validation = json.loads((folder / VALIDATION).read_bytes())
        # The compile's own figures rest on more data than the sample, so they are kept beside the new ones.
        validation.setdefault("at_compile", dict(validation["targets"]))
        validation["targets"] |= fresh
        update(
            folder,
            manifest,
            {VALIDATION: to_json_bytes(validation), REPORT: render_report(manifest, validation)},
        )


def _find_recipe(folder: Path, manifest: Manifest, given: Path | None) -> RecipeFile:
    path = given or folder.resolve().joinpath(*manifest.recipe_location).resolve()
    if given is None and not path.is_file():
        raise ArtifactError(
            f"--data runs the source model, and its recipe is no longer at {path}. Name it with --recipe, or "
            "leave out --data to use the sample in the artifact"
        )
    return load_recipe(path, with_data=False)


@contextmanager
def _scratch() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="tensorsmith-") as name:
        try:
            yield Path(name)
        except OSError as error:
            if error.errno not in WRITE_FAILURES:
                raise
            raise RunError(
                f"cannot write the source's answers to {name}: {error.strerror}. Set TMPDIR to a folder with room"
            ) from error


@contextmanager
def _original(manifest: Manifest, file: RecipeFile, progress: Progress) -> Iterator[Source]:
    try:
        source = open_source(file, progress)
    except RecipeError as error:
        raise file.locate(error) from None
    with closing(source):
        built_from = manifest.source["hashes"]
        if sorted(source.hashes.values()) != sorted(built_from.values()):
            changed = [name for name, digest in source.hashes.items() if digest not in built_from.values()]
            raise ArtifactError(
                f"the model of {file.path} is not the one that was compiled: {', '.join(changed) or 'a file'} has "
                "changed. Compile again, or name the original recipe with --recipe"
            )
        yield source


def _from_sample(manifest: Manifest, path: Path) -> Exam[Any]:
    if record := manifest.decoder:
        return DecoderExam(
            manifest.signature, record, manifest.source["has_experts"], read_decoder_sample(path)
        )
    return BatchExam(manifest.signature, read_sample(manifest.signature, path))


def _from_source(
    manifest: Manifest, source: Source, data: Path, scratch: Path, progress: Progress
) -> Exam[Any]:
    signature, samples = manifest.signature, manifest.recipe["data"]["samples"]
    if record := manifest.decoder:
        windows = load_validation_windows(data, record, source.text_files, samples)
        reading = record_reading(source, windows, scratch, progress)
        return DecoderExam(signature, record, manifest.source["has_experts"], reading)
    dataset = load_dataset(data, signature, source.preprocessing, samples)
    if (metric := manifest.recipe["validate"]["metric"]) and dataset.labels is None:
        raise DataError(f"{data} has no `label`, which the artifact's metric {metric} needs")
    return BatchExam(signature, record_answers(source, signature, dataset, progress))
