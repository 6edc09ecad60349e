"""Describes what a compile has built, in the artifact's manifest."""

from __future__ import annotations

import hashlib
import json
import os
from dataclasses import asdict
from importlib import metadata
from pathlib import Path

import onnxruntime

from tensorsmith.artifact.manifest import Manifest, TargetRecord
from tensorsmith.artifact.staging import Staging
from tensorsmith.compiler.adapters.switching import Switching
from tensorsmith.compiler.evidence import Evidence
from tensorsmith.compiler.export.source import Source
from tensorsmith.compiler.recipe import RecipeFile
from tensorsmith.compiler.report.census import weight_sizes
from tensorsmith.compiler.stages import History
from tensorsmith.decoder import DecoderRecord
from tensorsmith.dialect import experts
from tensorsmith.graph.files import weight_bytes
from tensorsmith.hashing import hash_json
from tensorsmith.version import VERSION


def manifest_of(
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
