"""`tensorsmith build`: builds plans from the graph that an artifact keeps, without torch or the source."""

from __future__ import annotations

import json
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import onnx_ir as ir

from tensorsmith.artifact import REPORT, VALIDATION
from tensorsmith.artifact.manifest import FileRecord, Manifest, TargetRecord, read_manifest
from tensorsmith.artifact.staging import exclusive
from tensorsmith.artifact.writing import move_in, partial_path, to_json_bytes
from tensorsmith.compiler.cache import cache_folder
from tensorsmith.compiler.recipe import GatesSection
from tensorsmith.compiler.report.page import render_report
from tensorsmith.compiler.report.records import ON_CPU
from tensorsmith.compiler.validation.gates import Judge
from tensorsmith.compiler.validation.gpu import not_executed
from tensorsmith.errors import ArtifactError, InputError, RunError
from tensorsmith.gpu import GpuRecord, PlanRecord
from tensorsmith.progress import Progress
from tensorsmith.runtime.loading import choose_target
from tensorsmith.targets.gpu.layers import check_precisions
from tensorsmith.targets.tensorrt.builders import choose_builders
from tensorsmith.targets.tensorrt.plans import build_plan, plan_file, with_plan

TARGET = "tensorrt"
NO_BUILD = {
    "cpu": "its kernels are chosen when it loads",
    "onnx": "any ONNX runtime loads it as it is",
    "cuda": "ONNX Runtime loads it on any GPU",
}


@dataclass(frozen=True)
class Built:
    model: str
    plan: PlanRecord
    notes: list[str]
    file: FileRecord
    seconds: float


def rebuild(
    folder: Path, target: str, gpus: Sequence[str] | None, progress: Progress
) -> tuple[Manifest, list[Built], str]:
    """The new manifest, the plans built and the target's validation status. None is the GPU that is present."""
    manifest = read_manifest(folder)
    if target != TARGET:
        why = (
            f"the {target} target has nothing to build, since {NO_BUILD[target]}"
            if target in NO_BUILD
            else ""
        )
        raise InputError(f"{why or f'unknown target {target!r}'}. `build` takes --target {TARGET}")
    graphs = dict(_graphs(manifest.targets[choose_target(manifest, target)]))
    builders = choose_builders(gpus)
    # A damaged plan is no obstacle to the build that replaces it.
    files = {plan_file(model, builder.gpu) for model in graphs for builder in builders}
    manifest.verify(folder, [name for name in (*manifest.files_of(TARGET), VALIDATION) if name not in files])
    for model in graphs:
        check_precisions(ir.load(folder / model), [builder.gpu for builder in builders])
    built = []
    try:
        for model, record in graphs.items():
            for builder in builders:
                file = plan_file(model, builder.gpu)
                # Now rather than after minutes of building, should the folder be read-only.
                (out := partial_path(folder / file)).touch()
                with progress.stage(f"Build {file}"):
                    started = time.perf_counter()
                    plan, notes = build_plan(folder, model, record, builder, out, cache_folder() / "timings")
                built.append(Built(model, plan, notes, FileRecord.of(out), time.perf_counter() - started))
        with exclusive(folder):
            manifest, status = _record(folder, manifest, built)
    except OSError as error:
        raise RunError(
            f"cannot write in {error.filename or folder}: {error.strerror}. The artifact is as it was. Build in a "
            "copy that can be written, on a disk with room for the plans"
        ) from error
    finally:
        for name in (*files, VALIDATION, REPORT):
            if (left := partial_path(folder / name)).exists():
                left.unlink()
    return manifest, built, status


def _graphs(target: TargetRecord) -> Iterator[tuple[str, GpuRecord]]:
    if target.shards:
        for shard in target.shards:
            yield from _graphs(shard)
    elif target.gpu is None:
        raise ArtifactError(f"{target.model} has no profiles to build with. Compile the recipe again")
    else:
        yield target.model, target.gpu


def _with_plans(target: TargetRecord, built: list[Built]) -> TargetRecord:
    record = target.gpu
    for each in built:
        if record and not target.shards and each.model == target.model:
            record = with_plan(record, each.plan, each.notes)
    return replace(target, gpu=record, shards=[_with_plans(shard, built) for shard in target.shards])


def _record(folder: Path, read: Manifest, built: list[Built]) -> tuple[Manifest, str]:
    # A `validate` or another `build` may have written here since, and what they wrote is kept.
    before = read_manifest(folder)
    graphs = [name for name in read.files_of(TARGET) if not name.endswith(".plan")]
    if (
        before.id != read.id
        or any(before.files.get(name) != read.files[name] for name in graphs)
        or not all(partial_path(folder / each.plan.file).exists() for each in built)
    ):
        raise RunError(f"{folder} was replaced while its plans were being built. Build them again")
    before.verify(folder, [VALIDATION])
    plans = {each.plan.file: each.file for each in built}
    targets = before.targets | {TARGET: _with_plans(before.targets[TARGET], built)}
    after = replace(before, targets=targets, files=before.files | plans)
    validation = json.loads((folder / VALIDATION).read_bytes())
    if after.files != before.files:
        _forget_execution(validation, after)
    small = {}
    for name, content in (
        (VALIDATION, to_json_bytes(validation)),
        (REPORT, render_report(after, validation)),
    ):
        (path := partial_path(folder / name)).write_bytes(content)
        small[name] = FileRecord.of(path)
    # The status goes first, so that at no moment does it vouch for a plan that never ran.
    return move_in(folder, before, after, small | plans), validation["targets"][TARGET]["status"]


def _forget_execution(validation: dict[str, Any], manifest: Manifest) -> None:
    """What stays true is how the kept graph did on the CPU, which the report takes from the compile's records."""
    judge = Judge(
        GatesSection.model_validate(manifest.recipe["validate"]), manifest.signature, manifest.lossy
    )
    record = not_executed(judge, "no GPU has run the plans that `tensorsmith build` made")
    if on_cpu := validation["targets"][TARGET].get(ON_CPU):
        record |= {key: on_cpu[key] for key in ("data", "machine", "date")} | {ON_CPU: on_cpu}
    for records in (validation["targets"], validation.get("at_compile", {})):
        records[TARGET] = record
