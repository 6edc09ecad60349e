"""A private copy of what an engine maps, so that copying a new artifact over the folder cannot change its weights."""

from __future__ import annotations

import logging
import shutil
import tempfile
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

from tensorsmith.artifact import MANIFEST, TABLE_SUFFIX
from tensorsmith.artifact.manifest import Manifest
from tensorsmith.serving.logs import log

MOST_BYTES = 2 << 30
MOST_TABLE_BYTES = 64 << 20
"""Table files are there to stay out of memory and on their own disk, which a temporary folder may not give."""


@contextmanager
def snapshot(folder: Path, manifest: Manifest, targets: Collection[str]) -> Iterator[Path]:
    """An artifact's folder that is gone afterwards, when only its mappings remain. It may be `folder` itself.

    Large table files are linked, and every read of them is checked. Ranks read their shards whenever they start.
    """
    copied = {MANIFEST, *(name for target in targets for name in manifest.files_to_run(target))}
    tables = {name for name in copied if name.endswith(TABLE_SUFFIX)}
    if sum(manifest.files[name].bytes for name in tables) > MOST_TABLE_BYTES:
        copied -= tables
    size = sum(manifest.files[name].bytes for name in copied - {MANIFEST})
    if size > MOST_BYTES or any(manifest.targets[target].split for target in targets):
        yield folder
        return
    try:
        place = tempfile.TemporaryDirectory(prefix="tensorsmith-serve-", ignore_cleanup_errors=True)
    except OSError as error:
        yield _in_place(folder, error)
        return
    with place as name:
        copy = Path(name)
        try:
            for file in (MANIFEST, *manifest.files):
                (copy / file).parent.mkdir(parents=True, exist_ok=True)
                if file in copied and (folder / file).is_file():
                    shutil.copyfile(folder / file, copy / file)
                else:
                    (copy / file).symlink_to(folder.absolute() / file)
        except OSError as error:
            place.cleanup()
            copy = _in_place(folder, error)
        yield copy


def _in_place(folder: Path, error: OSError) -> Path:
    log(
        "artifact mapped in place",
        logging.WARNING,
        folder=folder,
        cause=error,
        advice="replace it by renaming",
    )
    return folder
