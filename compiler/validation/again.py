"""`tensorsmith validate`: runs an artifact's gates again, on this machine, and records the result in it."""

from __future__ import annotations

import json
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

from tensorsmith.artifact import REPORT, SAMPLE, VALIDATION
from tensorsmith.artifact.manifest import Manifest, read_manifest
from tensorsmith.artifact.staging import exclusive
from tensorsmith.artifact.writing import to_json_bytes, update
from tensorsmith.compiler.data import load_dataset
from tensorsmith.compiler.export import open_source
from tensorsmith.compiler.recipe import GatesSection, RecipeFile, load_recipe
from tensorsmith.compiler.report.page import render_report
from tensorsmith.compiler.validation.gates import Judge
from tensorsmith.compiler.validation.reference import Reference, record_answers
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
    if data is not None:
        reference = _from_source(manifest, _find_recipe(folder, manifest, recipe), data, judge, progress)
    elif recipe is not None:
        raise DataError("--recipe names the source to run on new data. Give that data with --data")
    elif SAMPLE in manifest.files:
        reference = read_sample(manifest.signature, folder / SAMPLE)
    else:
        raise ArtifactError(
            f"{folder} keeps no sample, since its recipe has `keep_sample: false`. Give data with --data, "
            "which also needs the source model"
        )

    fresh = {name: validate_target(folder, name, judge, reference, progress).record for name in targets}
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


def _from_source(
    manifest: Manifest, file: RecipeFile, data: Path, judge: Judge, progress: Progress
) -> Reference:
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
        dataset = load_dataset(
            data, manifest.signature, source.preprocessing, manifest.recipe["data"]["samples"]
        )
        if judge.gates.metric and dataset.labels is None:
            raise DataError(f"{data} has no `label`, which the artifact's metric {judge.gates.metric} needs")
        return record_answers(source, manifest.signature, dataset, progress)
