"""The whole compiler, from top to bottom. The passes and their order are in `stages`."""

from __future__ import annotations

import errno
import hashlib
import json
import os
from contextlib import ExitStack, closing
from dataclasses import asdict, dataclass, replace
from importlib import metadata
from pathlib import Path
from typing import Any

import onnxruntime

from tensorsmith.artifact import REPORT, VALIDATION
from tensorsmith.artifact.manifest import Manifest, TargetRecord
from tensorsmith.artifact.staging import Staging, stage
from tensorsmith.artifact.writing import seal, to_json_bytes, write_atomically
from tensorsmith.compiler.adapters.switching import Switching, find_switched, prepare_switching
from tensorsmith.compiler.building import build_targets, check_hosting, check_tools, gpu_orders
from tensorsmith.compiler.calibration import calibrate
from tensorsmith.compiler.evidence import (
    Evidence,
    gather_for_adapters,
    gather_for_batches,
    gather_for_decoder,
)
from tensorsmith.compiler.export import open_source
from tensorsmith.compiler.export.source import Source
from tensorsmith.compiler.interface import describe, describe_decoder
from tensorsmith.compiler.less_work import check_less_work, lessen, mark_shared
from tensorsmith.compiler.placing import place, read_log
from tensorsmith.compiler.ranges import with_ranges
from tensorsmith.compiler.ranges.axes import with_room
from tensorsmith.compiler.recipe import RecipeFile, load_recipe
from tensorsmith.compiler.report.census import weight_sizes
from tensorsmith.compiler.report.page import render_report
from tensorsmith.compiler.splitting import split_model
from tensorsmith.compiler.stages import History, choose_paging, choose_passes
from tensorsmith.compiler.validation.artifact import validate_artifact
from tensorsmith.decoder import DecoderRecord
from tensorsmith.dialect import experts
from tensorsmith.errors import GateError, RecipeError, RunError
from tensorsmith.graph.files import weight_bytes
from tensorsmith.hashing import hash_json
from tensorsmith.passes.quantize import Quantize
from tensorsmith.progress import Progress
from tensorsmith.version import VERSION

UNUSED_CALIBRATION = (
    "The calibration data was not used: only `quantize` reads it, with smooth, awq or gptq, or for a GPU's "
    "int8 or fp8 activations"
)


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
    check_tools(recipe)
    adapters = find_switched(file)

    # All that needs the source comes first. It is freed before any target loads, so that the two are not in
    # memory together.
    with ExitStack() as opened:
        source = opened.enter_context(closing(open_source(file, progress)))
        check_hosting(recipe, decodes=source.decoder is not None)
        history = History(source.export(), recipe, staging.scratch)
        lossless, lossy = choose_passes(recipe, {})
        paging = choose_paging(recipe, source.decoder)
        for each in lossless:
            history.apply(each, progress)
        for narrowing in lossy:
            narrowing.check_names(history.model)
        decoder = source.decoder
        if decoder and paging:
            # The pool caps the data's windows, and quantizing will not change its size.
            paging(history.model)
            decoder = replace(decoder, pool=paging.pool)
        if decoder:
            signature = describe_decoder(decoder, source, recipe.axes)
        else:
            signature = describe(history.model, source, recipe.axes)
        signature = mark_shared(recipe, signature)
        check_less_work(recipe, history.model, signature)
        logged = read_log(file, history.model, source, signature, progress)
        switching = prepare_switching(
            file, adapters, source, signature, history, staging.artifact, opened, progress
        )
        if decoder:
            evidence = gather_for_decoder(file, source, signature, decoder, history, progress)
        else:
            evidence = gather_for_batches(
                file, source, switching.signature if switching else signature, progress
            )
        if switching:
            evidence = gather_for_adapters(evidence, source, switching, staging.scratch, progress)

    evidence = replace(evidence, data_hashes=[*evidence.data_hashes, *filter(None, [logged.hashes])])
    notes = [UNUSED_CALIBRATION] if evidence.calibration else []
    _, lossy = choose_passes(recipe, logged.use)
    for narrowing in lossy:
        if isinstance(narrowing, Quantize) and evidence.calibration and narrowing.plan.reads_data:
            data = evidence.calibration()
            calibrate(narrowing, history.last_lossless, data.batches, source.key, staging.scratch, progress)
            notes = [f"Calibrated on {data.description}", *data.notes]
        history.apply(narrowing, progress)
    for each in switching.passes() if switching else ():
        history.apply(each, progress)
    if paging:
        history.apply(paging, progress)

    orders = gpu_orders(recipe, evidence.judge.signature, decoder, switching.record if switching else None)
    orders = with_ranges(orders, history.model, evidence.exam, staging.artifact, staging.scratch, progress)
    orders, widened = with_room(orders, evidence.exam)
    split = split_model(history, evidence, decoder, logged.use, progress)
    model, placed = place(recipe, history.model, split, logged, progress)
    lessened = lessen(recipe, model, signature)
    targets = build_targets(recipe, lessened.models, split, orders, staging.artifact, progress)
    for file_name, content in source.text_files.items():
        (staging.artifact / file_name).write_bytes(content)
    manifest = _manifest(file, staging, source, history, evidence, decoder, switching, targets)
    last_logs = [log.to_json() for log in (split.log if split else None, placed, *lessened.logs) if log]
    manifest = replace(manifest, passes=[*manifest.passes, *last_logs])
    manifest = seal(staging.artifact, replace(manifest, notes=[*manifest.notes, *notes, *widened]))

    records, samples = validate_artifact(
        staging.artifact, manifest, history, evidence, switching, orders, progress
    )
    source_latency = evidence.source_latency and asdict(evidence.source_latency)
    validation = {"id": manifest.id, "source_latency": source_latency, "targets": records}
    report = render_report(manifest, validation)
    failed_report = staging.destination.with_name(f"{staging.destination.name}.failed.html")
    if any(record["status"] == "failed" for record in records.values()):
        write_atomically(failed_report, report)
        raise GateError(_explain_failure(records, staging.destination, failed_report), report=failed_report)

    (staging.artifact / VALIDATION).write_bytes(to_json_bytes(validation))
    (staging.artifact / REPORT).write_bytes(report)
    for file_name, content in samples.items():
        (staging.artifact / file_name).parent.mkdir(exist_ok=True)
        (staging.artifact / file_name).write_bytes(content)
    manifest = seal(staging.artifact, manifest)
    staging.commit()
    failed_report.unlink(missing_ok=True)
    return Compiled(staging.destination, manifest, validation)


def _manifest(
    file: RecipeFile,
    staging: Staging,
    source: Source,
    history: History,
    evidence: Evidence,
    decoder: DecoderRecord | None,
    switching: Switching | None,
    targets: dict[str, TargetRecord],
) -> Manifest:
    adapter_hashes = switching.hashes() if switching else []
    hashes = [source.hashes, *evidence.data_hashes, *adapter_hashes]
    versions = {
        "tensorsmith": VERSION,
        "onnx": metadata.version("onnx"),
        "onnxruntime": onnxruntime.__version__,
    }
    logs = [step.applied.log for step in history.steps]
    # The hash passes over the order of keys, which matters among targets and among globs.
    ordered = [list(targets), json.dumps(file.resolved()["passes"])]
    contents: list[object] = [sorted(each.values()) for each in hashes]
    if decoder:
        contents += [
            asdict(decoder),
            [hashlib.sha256(each).hexdigest() for each in source.text_files.values()],
        ]
    if switching:
        contents += [list(switching.record.files), switching.router and switching.router.key]
    return Manifest(
        id=hash_json([file.resolved(), ordered, contents, source.key, VERSION]),
        name=file.recipe.name,
        recipe=file.resolved(),
        recipe_location=list(
            Path(os.path.relpath(file.folder.resolve(), staging.destination), file.path.name).parts
        ),
        sources={name: digest for each in hashes for name, digest in each.items()},
        source={
            "framework": source.framework,
            "hashes": source.hashes,
            "weight_bytes": weight_bytes(history.exported),
            "weights": weight_sizes(history.last_lossless, from_onnx=file.recipe.model.onnx is not None),
            "has_experts": any(map(experts.matches, history.last_lossless.graph)),
        }
        | (switching.provenance() if switching else {}),
        versions=versions | source.versions,
        signature=evidence.judge.signature,
        passes=[log.to_json() for log in logs],
        lossy=evidence.judge.lossy,
        notes=source.notes + (switching.notes if switching else []),
        targets=targets,
        decoder=decoder,
        adapters=switching.record if switching else None,
    )


def _explain_failure(records: dict[str, dict[str, Any]], destination: Path, report: Path) -> str:
    lines = []
    for name, record in records.items():
        if record["status"] == "failed":
            lines += [f"target {name} failed validation on {record['data']['description']}:"]
            lines += [f"  - {failure}" for failure in record["failures"]] + [f"{record['diagnosis']}."]
    return "\n".join([*lines, f"Nothing was written to {destination}. The report is at {report}"])
