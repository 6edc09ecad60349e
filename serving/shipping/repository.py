"""Adds a version to one model of a Triton repository, so that a server that reads it meanwhile sees it whole."""

from __future__ import annotations

import difflib
import json
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Literal

from tensorsmith.artifact.staging import exclusive
from tensorsmith.artifact.writing import sync, to_json_bytes, write_atomically
from tensorsmith.errors import ArtifactError
from tensorsmith.progress import Progress
from tensorsmith.serving.shipping.contents import Contents

CONFIG = "config.pbtxt"
RECEIPT = "tensorsmith.json"

ConfigFate = Literal["written", "kept", "kept with its edits", "replaced"]


@dataclass(frozen=True)
class Receipt:
    """What a version was made from."""

    id: str
    target: str
    backend: str
    fingerprint: str
    config: str
    """As `ship` wrote it, before any edit."""


@dataclass(frozen=True)
class Outcome:
    version: int
    added: bool
    config: ConfigFate
    earlier_config: Path | None = None


def add_version(
    model: Path, receipt: Receipt, contents: Contents, progress: Progress, *, replace_config: bool
) -> Outcome:
    model.parent.mkdir(parents=True, exist_ok=True)
    with exclusive(model):
        versions = _versions(model)
        receipts = {number: found for number in versions if (found := _read_receipt(model / str(number)))}
        fate = _fate_of_config(model, receipt, receipts, replace_config)
        newest = max(versions, default=0)
        if receipts.get(newest) == receipt and contents.is_whole_in(model / str(newest)):
            return Outcome(newest, False, fate, _settle_config(model, receipt, fate, newest))
        number = newest + 1
        with _workspace(model) as workspace:
            version = workspace / "model" / str(number)
            with progress.stage(f"Copying version {number}", contents.copied_bytes) as advance:
                contents.write(version, advance)
            (version / RECEIPT).write_bytes(to_json_bytes(asdict(receipt)))
            (version.parent / CONFIG).write_text(receipt.config)
            for path in (*version.parent.rglob("*"), version.parent):
                sync(path)
            if not model.exists():
                version.parent.rename(model)
                sync(model.parent)
                return Outcome(number, True, fate)
            with ExitStack() as on_failure:
                # The config comes first, so that no new version is ever loaded under the old one.
                if earlier := _settle_config(model, receipt, fate, number):
                    on_failure.callback(earlier.replace, model / CONFIG)
                elif fate == "written":
                    on_failure.callback((model / CONFIG).unlink)
                version.rename(model / version.name)
                on_failure.pop_all()
            sync(model)
            return Outcome(number, True, fate, earlier)


def _versions(model: Path) -> list[int]:
    """As Triton reads a folder's name: by the number that it starts with."""
    if not model.exists():
        return []
    found = (re.match(r"[1-9][0-9]*", path.name) for path in model.iterdir())
    return [int(each[0]) for each in found if each]


def _read_receipt(version: Path) -> Receipt | None:
    try:
        return Receipt(**json.loads((version / RECEIPT).read_bytes()))
    except (OSError, ValueError, TypeError):
        return None


def _fate_of_config(model: Path, receipt: Receipt, receipts: dict[int, Receipt], replace: bool) -> ConfigFate:
    path = model / CONFIG
    present = path.read_bytes() if path.is_file() else None
    ours = receipt.config.encode()
    if not receipts:
        visible = model.exists() and any(each.name[0] != "." and each != path for each in model.iterdir())
        if visible or present not in (None, ours):
            raise ArtifactError(
                f"{model} holds something that `ship` did not write, so it was left as it is. Choose another "
                "--name or repository"
            )
        return "written"
    before = receipts[max(receipts)].config
    if before != receipt.config and not replace:
        lines = difflib.ndiff(before.splitlines(), receipt.config.splitlines())
        raise ArtifactError(
            f"all versions of {model} share one {CONFIG}, and this artifact needs another:\n"
            + "".join(f"  {line}\n" for line in lines if line[0] in "+-")
            + "Ship it under another --name, which keeps today's clients working. Or add --replace-config, "
            "after which the older versions may not load"
        )
    if present is None:
        return "written"
    if present == ours:
        return "kept"
    return "replaced" if replace else "kept with its edits"


def _settle_config(model: Path, receipt: Receipt, fate: ConfigFate, version: int) -> Path | None:
    """Returns where the config that it replaced went."""
    earlier = None
    if fate == "replaced":
        earlier = model / f"{CONFIG}.before-{version}"
        while earlier.exists():
            earlier = earlier.with_name(f"{earlier.name}~")
        write_atomically(earlier, (model / CONFIG).read_bytes())
    if fate in ("written", "replaced"):
        write_atomically(model / CONFIG, receipt.config.encode())
    return earlier


@contextmanager
def _workspace(model: Path) -> Iterator[Path]:
    """Beside the repository where that can be, since Triton takes every folder in it for a model.

    Otherwise in the model's folder, where Triton passes over a name that is no number. The caller holds the lock.
    """
    repository = model.resolve().parent
    prefix = f".{repository.name}.shipping-"
    for place in (repository.parent, model):
        with suppress(OSError):
            for abandoned in [each for each in place.iterdir() if each.name.startswith(prefix)]:
                shutil.rmtree(abandoned)
    with ExitStack() as cleanup:
        try:
            workspace = Path(tempfile.mkdtemp(prefix=prefix, dir=repository.parent))
            cleanup.callback(shutil.rmtree, workspace, ignore_errors=True)
            # Only a rename tells whether the two are on one mount.
            (workspace / "probe").touch()
            (workspace / "probe").rename(repository / workspace.name).unlink()
        except OSError:
            if not model.exists():
                model.mkdir()
                cleanup.callback(_remove_if_empty, model)
            workspace = Path(tempfile.mkdtemp(prefix=prefix, dir=model))
            cleanup.callback(shutil.rmtree, workspace, ignore_errors=True)
        yield workspace


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()
