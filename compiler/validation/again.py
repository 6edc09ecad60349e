"""`tensorsmith validate`: runs an artifact's gates again, on this machine, and records the result in it."""

from __future__ import annotations

import json
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from tensorsmith.adapters import AdapterRecord
from tensorsmith.artifact import REPORT, SAMPLE, VALIDATION
from tensorsmith.artifact.manifest import Manifest, read_manifest
from tensorsmith.artifact.staging import exclusive
from tensorsmith.artifact.writing import to_json_bytes, update
from tensorsmith.compiler.adapters.files import find_adapters
from tensorsmith.compiler.adapters.switching import routing_policy
from tensorsmith.compiler.cache import WRITE_FAILURES
from tensorsmith.compiler.data import load_dataset
from tensorsmith.compiler.data.windows import load_validation_windows
from tensorsmith.compiler.export import open_router, open_source
from tensorsmith.compiler.export.source import Source
from tensorsmith.compiler.recipe import AdaptersSection, GatesSection, RecipeFile, load_recipe
from tensorsmith.compiler.report.page import render_report
from tensorsmith.compiler.report.records import ON_CPU
from tensorsmith.compiler.validation.adapters.exams import AdapterExams, read_exams, record_exams
from tensorsmith.compiler.validation.adapters.routing import without_chosen
from tensorsmith.compiler.validation.batches import BatchExam
from tensorsmith.compiler.validation.decoder.exam import DecoderExam
from tensorsmith.compiler.validation.decoder.passages import record_reading
from tensorsmith.compiler.validation.decoder.sample import read_sample as read_decoder_sample
from tensorsmith.compiler.validation.exam import Exam
from tensorsmith.compiler.validation.gates import Judge
from tensorsmith.compiler.validation.gpu import not_executed, why_not_here
from tensorsmith.compiler.validation.reference import record_answers
from tensorsmith.compiler.validation.sample import read_sample
from tensorsmith.compiler.validation.target import validate_target
from tensorsmith.errors import ArtifactError, DataError, RecipeError, RunError
from tensorsmith.gpu import GPU_TARGETS
from tensorsmith.progress import Progress
from tensorsmith.runtime.loading import choose_target, load
from tensorsmith.signature import Signature


def validate_again(
    folder: Path, data: Path | None, recipe: Path | None, target: str | None, progress: Progress
) -> tuple[Manifest, dict[str, Any]]:
    """The manifest, and a record for each target. That of a GPU target which cannot run here is not kept."""
    manifest = read_manifest(folder)
    targets = [choose_target(manifest, target)] if target else list(manifest.targets)
    manifest.verify(folder, [name for name in (VALIDATION, SAMPLE) if name in manifest.files])
    switched, signature = manifest.adapters, manifest.signature
    routed = bool(switched and switched.routed)
    judge = Judge(GatesSection.model_validate(manifest.recipe["validate"]), signature, manifest.lossy, routed)
    if data is None and recipe is not None:
        raise DataError("--recipe names the source to run on new data. Give that data with --data")
    if data is None and SAMPLE not in manifest.files:
        raise ArtifactError(
            f"{folder} keeps no sample, since its recipe has `keep_sample: false`. Give data with --data, "
            "which also needs the source model"
        )
    absent = {
        name: reason
        for name in targets
        if name in GPU_TARGETS and (reason := why_not_here(folder, manifest, name))
    }
    if len(absent) == len(targets):
        # Nothing would be validated. This error also names the targets that can run.
        load(folder, targets[0]).close()
    adapters = None
    with ExitStack() as stack:
        if data is None:
            read = partial(_from_sample, folder, manifest)
            exam = read(signature, SAMPLE)
            adapters = read_exams(exam, signature, switched, read) if switched else None
        else:
            scratch, file = stack.enter_context(_scratch()), _find_recipe(folder, manifest, recipe)
            own = without_chosen(signature) if routed else signature
            with _original(manifest, file, progress) as source:
                exam = _from_source(manifest, own, source, data, scratch, progress)
                if switched:
                    exam, adapters = _with_adapters(manifest, switched, file, source, exam, scratch, progress)
        fresh = {
            name: validate_target(
                folder, name, judge.for_target(manifest.targets[name]), exam, progress, (), adapters
            ).record
            for name in targets
            if name not in absent
        }
    try:
        _record(folder, manifest, fresh)
    except OSError as error:
        progress.note(f"The result was not recorded in {folder}: {error.strerror}")
    records = {name: fresh.get(name) or not_executed(judge, absent[name]) for name in targets}
    return manifest, {"id": manifest.id, "targets": records}


def _record(folder: Path, validated: Manifest, fresh: dict[str, Any]) -> None:
    with exclusive(folder):
        # A compile or another `validate` may have written here since the manifest was read.
        manifest = read_manifest(folder)
        if replace(manifest, files={}, incoming={}) != replace(validated, files={}, incoming={}):
            raise RunError(f"{folder} was replaced while it was being validated. Validate it again")
        validation = json.loads((folder / VALIDATION).read_bytes())
        # The compile's own figures rest on more data than the sample, so they are kept beside the new ones.
        validation.setdefault("at_compile", dict(validation["targets"]))
        for name, record in fresh.items():
            earlier = validation["targets"][name]
            validation["targets"][name] = record | {key: earlier[key] for key in earlier.keys() & {ON_CPU}}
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
        with closing(open_source(file, progress)) as source:
            _check_unchanged(file, "model", [source.hashes], [sorted(manifest.source["hashes"].values())])
            yield source
    except RecipeError as error:
        raise file.locate(error) from None


def _check_unchanged(
    file: RecipeFile, what: str, found: list[dict[str, str]], built_from: list[list[str]]
) -> None:
    if [sorted(each.values()) for each in found] != built_from:
        pairs = zip(found, built_from, strict=False)
        changed = [name for now, then in pairs for name, digest in now.items() if digest not in then]
        raise ArtifactError(
            f"the {what} of {file.path} is not the one that was compiled: {', '.join(changed) or 'a file'} has "
            "changed. Compile again, or name the original recipe with --recipe"
        )


def _from_sample(folder: Path, manifest: Manifest, signature: Signature, name: str) -> Exam[Any]:
    manifest.verify(folder, [name])
    if record := manifest.decoder:
        return DecoderExam(
            signature, record, manifest.source["has_experts"], read_decoder_sample(folder / name)
        )
    return BatchExam(signature, read_sample(signature, folder / name))


def _from_source(
    manifest: Manifest, signature: Signature, source: Source, data: Path, scratch: Path, progress: Progress
) -> Exam[Any]:
    samples = manifest.recipe["data"]["samples"]
    if record := manifest.decoder:
        windows = load_validation_windows(data, record, source.text_files, samples)
        reading = record_reading(source, windows, scratch, progress)
        return DecoderExam(signature, record, manifest.source["has_experts"], reading)
    dataset = load_dataset(data, signature, source.preprocessing, samples)
    if (metric := manifest.recipe["validate"]["metric"]) and dataset.labels is None:
        raise DataError(f"{data} has no `label`, which the artifact's metric {metric} needs")
    return BatchExam(signature, record_answers(source, signature, dataset, progress))


def _with_adapters(
    manifest: Manifest,
    record: AdapterRecord,
    file: RecipeFile,
    source: Source,
    base: Exam[Any],
    scratch: Path,
    progress: Progress,
) -> tuple[Exam[Any], AdapterExams]:
    """The adapters' names and the router's settings are the artifact's, whatever the recipe now says."""
    found = find_adapters(file)
    hashes, routing = [each.hashes for each in found], None
    with ExitStack() as stack:
        if record.routed and file.recipe.adapters and file.recipe.adapters.router:
            router = open_router(file, without_chosen(manifest.signature), progress)
            stack.callback(router.close)
            hashes.append(router.hashes)
            routing = router, routing_policy(AdaptersSection.model_validate(manifest.recipe["adapters"]))
        _check_unchanged(file, "set of adapters", hashes, manifest.source["adapter_hashes"])
        named = [replace(each, name=name) for each, name in zip(found, record.files, strict=True)]
        return record_exams(base, source, named, record, routing, scratch, progress)
