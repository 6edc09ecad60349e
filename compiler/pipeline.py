"""The whole compiler, from top to bottom. The passes and their order are in `stages`."""

from __future__ import annotations

import errno
from contextlib import ExitStack, closing
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from tensorsmith.artifact.manifest import Manifest
from tensorsmith.artifact.staging import Staging, stage
from tensorsmith.artifact.writing import seal
from tensorsmith.compiler.adapters.switching import Switching, find_switched, prepare_switching
from tensorsmith.compiler.auto.confirming import confirm
from tensorsmith.compiler.auto.recipes import RECIPE, with_data
from tensorsmith.compiler.auto.search import Search
from tensorsmith.compiler.auto.subject import Subject
from tensorsmith.compiler.building import build_targets, check_hosting, check_tools, gpu_orders
from tensorsmith.compiler.built import Built, publish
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
from tensorsmith.compiler.manifesting import manifest_of
from tensorsmith.compiler.narrowing import Narrowing
from tensorsmith.compiler.placing import Logged, place, read_log
from tensorsmith.compiler.ranges import with_ranges
from tensorsmith.compiler.ranges.axes import with_room
from tensorsmith.compiler.recipe import RecipeFile, load_recipe
from tensorsmith.compiler.splitting import split_model
from tensorsmith.compiler.stages import History, choose_paging, choose_passes
from tensorsmith.compiler.validation.artifact import validate_artifact
from tensorsmith.decoder import DecoderRecord
from tensorsmith.errors import RecipeError, RunError
from tensorsmith.progress import Progress
from tensorsmith.signature import Signature

UNUSED_CALIBRATION = (
    "The calibration data was not used: only `quantize` reads it, with smooth, awq or gptq, or for a GPU's "
    "int8 or fp8 activations"
)


@dataclass(frozen=True)
class Compiled:
    path: Path
    manifest: Manifest
    validation: dict[str, Any]


@dataclass(frozen=True)
class _Ready:
    """What is known before any weight is narrowed."""

    file: RecipeFile
    source: Source
    """It is closed."""
    history: History
    signature: Signature
    decoder: DecoderRecord | None
    logged: Logged
    switching: Switching | None
    evidence: Evidence
    narrowing: Narrowing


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
    ready = _prepare(file, staging, progress)
    build = partial(_build, ready, staging, progress)
    if file.recipe.passes.searched:
        search = Search(Subject.of(ready.file, ready.narrowing, ready.decoder, ready.evidence), progress)
        built = confirm(search, build, staging, progress)
    else:
        built = build(file, True)
        if (own := staging.destination / RECIPE) == file.path.parent.resolve() / file.path.name:
            # A search's plan is compiled in place.
            built = replace(built, files={**built.files, RECIPE: own.read_bytes()})
    return Compiled(staging.destination, publish(built, staging), built.validation)


def _prepare(file: RecipeFile, staging: Staging, progress: Progress) -> _Ready:
    """All that needs the source. It is freed before any target loads, so that the two are not in memory together."""
    check_tools(file.recipe)
    adapters = find_switched(file)
    with ExitStack() as opened:
        source = opened.enter_context(closing(open_source(file, progress)))
        file = with_data(file, progress, decodes=source.decoder is not None)
        recipe = file.recipe
        check_hosting(recipe, decodes=source.decoder is not None)
        history = History(source.export(), recipe, staging.scratch)
        lossless, lossy = choose_passes(recipe, {})
        paging = choose_paging(recipe, source.decoder)
        for each in lossless:
            history.apply(each, progress)
        for each in lossy:
            each.check_names(history.model)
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
    narrowing = Narrowing(
        history.model,
        source.key,
        logged.use,
        evidence.calibration,
        None if decoder else signature,
        staging.scratch,
    )
    return _Ready(file, source, history, signature, decoder, logged, switching, evidence, narrowing)


def _build(ready: _Ready, staging: Staging, progress: Progress, file: RecipeFile, blames: bool) -> Built:
    """`file` is the recipe as it was written, or one that `auto` resolved it into."""
    recipe, source, signature, decoder = file.recipe, ready.source, ready.signature, ready.decoder
    logged, switching, evidence = ready.logged, ready.switching, ready.evidence
    history = replace(ready.history, recipe=recipe, steps=list(ready.history.steps))
    lossy, notes = ready.narrowing.passes(recipe, progress)
    if evidence.calibration and not notes and not ready.file.recipe.passes.searched:
        notes = [UNUSED_CALIBRATION]
    for narrowing in lossy:
        history.apply(narrowing, progress)
    for each in switching.passes() if switching else ():
        history.apply(each, progress)
    if paging := choose_paging(recipe, decoder):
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
    manifest = manifest_of(file, staging, source, history, evidence, decoder, switching, targets)
    last_logs = [log.to_json() for log in (split.log if split else None, placed, *lessened.logs) if log]
    manifest = replace(manifest, passes=[*manifest.passes, *last_logs])
    manifest = seal(staging.artifact, replace(manifest, notes=[*manifest.notes, *notes, *widened]))

    records, samples = validate_artifact(
        staging.artifact, manifest, history, evidence, switching, orders, progress, blames=blames
    )
    source_latency = evidence.source_latency and asdict(evidence.source_latency)
    validation = {"id": manifest.id, "source_latency": source_latency, "targets": records}
    return Built(manifest, validation, samples)
