"""`ship`: checks an artifact, chooses its backend and config, and adds it to a repository."""

from __future__ import annotations

import errno
import os
import re
from dataclasses import dataclass
from pathlib import Path

from tensorsmith.artifact.manifest import read_manifest
from tensorsmith.errors import ArtifactError, InputError, RunError
from tensorsmith.paths import expand_home
from tensorsmith.progress import Progress
from tensorsmith.runtime.loading import choose_target
from tensorsmith.serving.passed import require_passed
from tensorsmith.serving.shipping.backends import PYTHON, choose_backend
from tensorsmith.serving.shipping.config import Batching, make_config
from tensorsmith.serving.shipping.contents import list_contents
from tensorsmith.serving.shipping.repository import ConfigFate, Receipt, add_version

NAME = re.compile(r"\w[\w.-]{0,127}", re.ASCII)
"""Triton's Python backend passes a model's path through a shell, and crashes on a space or an accent."""
PLAIN_PATH = re.compile(r"[\w./+@:=,-]+", re.ASCII)


@dataclass(frozen=True)
class Shipment:
    model: str
    version: int
    path: str
    """The version's folder."""
    added: bool
    """False if the newest version was this very engine already."""
    id: str
    target: str
    backend: str
    reason: str
    batching: Batching
    config: ConfigFate
    notes: list[str]


def ship(
    folder: Path,
    repository: Path,
    *,
    target: str | None = None,
    name: str | None = None,
    backend: str | None = None,
    wrap: bool = False,
    allow_unvalidated: bool = False,
    replace_config: bool = False,
    progress: Progress | None = None,
) -> Shipment:
    """Whatever goes wrong, the repository's models and versions stay as they were."""
    progress = progress or Progress()
    folder, repository = (expand_home(each) for each in (folder, repository))
    manifest = read_manifest(folder)
    target = choose_target(manifest, target)
    name = manifest.name if name is None else name
    _check_destination(folder, repository, name)
    with progress.stage("Checking hashes"):
        manifest.verify(folder, manifest.files, hash_tables=True)
    notes = []
    try:
        require_passed(folder, manifest, target)
    except ArtifactError:
        if not allow_unvalidated:
            raise
        notes.append(f"The {target} target has not passed validation")
    chosen = choose_backend(folder, manifest, target, backend or (PYTHON if wrap else None))
    notes += [f"Unguarded: {each}" for each in chosen.unguarded]
    config = make_config(name, manifest, target, chosen.name, wrap=wrap)
    contents = list_contents(folder, manifest, target, chosen.name)
    receipt = Receipt(manifest.id, target, chosen.name, contents.fingerprint(), config.text)
    model = repository / name
    try:
        outcome = add_version(model, receipt, contents, progress, replace_config=replace_config)
    except OSError as error:
        kind = (
            RunError if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EIO) else ArtifactError
        )
        raise kind(f"cannot add a version to {model}: {error}. Nothing was shipped") from None
    if chosen.name == PYTHON and not PLAIN_PATH.fullmatch(str(repository.absolute())):
        notes.append("Give Triton this repository by a path without spaces, accents or a shell's signs")
    if outcome.earlier_config:
        notes.append(f"The earlier config, which older versions need, is {outcome.earlier_config}")
    return Shipment(
        name,
        outcome.version,
        str(model / str(outcome.version)),
        outcome.added,
        manifest.id,
        target,
        chosen.name,
        chosen.reason,
        config.batching,
        outcome.config,
        notes + config.notes,
    )


def _check_destination(folder: Path, repository: Path, name: str) -> None:
    if not NAME.fullmatch(name):
        raise InputError(
            f"{name!r} cannot name a model in Triton's folders and URLs. Give --name up to 128 ASCII letters, "
            "digits, '_', '.' and '-', starting with none of the last two"
        )
    if re.match(r"(s3|gs|as):/", str(repository)):
        raise InputError("the repository must be a local folder. Ship to one, and copy that to the bucket")
    for path in (repository, repository / name):
        if os.path.lexists(path) and not path.is_dir():
            raise ArtifactError(f"{path} is not a folder. Choose another repository or --name")
    if (repository / name).resolve().is_relative_to(folder.resolve()):
        raise ArtifactError(f"{repository / name} lies within the artifact. Choose a repository outside it")
