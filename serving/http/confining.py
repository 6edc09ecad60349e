"""Keeps what the admin routes read inside `admin.folder`."""

from __future__ import annotations

import os
import reprlib
from pathlib import Path

from tensorsmith.errors import InputError
from tensorsmith.serving.calls import Refusal


def confine(root: Path, written: str) -> Path:
    """The real path of a folder in `root` from which no link leads out. Nothing is told of what lies outside."""
    shown = reprlib.repr(written)
    root = Path(os.path.realpath(root))
    try:
        folder = Path(os.path.realpath(root / written))
        if not folder.is_relative_to(root):
            raise Refusal(403, f"the path {shown} leads out of admin.folder. Give a folder inside it")
        if not folder.is_dir():
            raise InputError(f"admin.folder holds no folder {shown}. Copy it there; nothing is downloaded")
        pending, seen = [folder], {folder}
        while pending:
            for entry in pending.pop().iterdir():
                real = Path(os.path.realpath(entry))
                if not real.is_relative_to(root):
                    raise Refusal(
                        403, f"a link in {shown} leads out of admin.folder. Put a copy in its place"
                    )
                if real.is_dir():
                    pending += {real} - seen
                    seen.add(real)
                elif not real.is_file():
                    raise InputError(f"{entry.name!r} in {shown} is not a plain file. Remove it")
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or error
        raise InputError(
            f"the path {shown} cannot be read ({cause}). Give a folder in admin.folder"
        ) from None
    return folder
