"""Checks a configuration against the artifact that it is for, before anything is loaded."""

from __future__ import annotations

from tensorsmith.artifact.manifest import Manifest
from tensorsmith.errors import ArtifactError
from tensorsmith.runtime.loading import choose_target
from tensorsmith.serving.config import ConfigFile
from tensorsmith.settings.document import Key

MOST_HEADS = 64
NO_ADAPTERS = "the artifact has no adapters. Remove the key, or add `adapters` to the recipe"


def check_fit(file: ConfigFile, manifest: Manifest) -> None:
    config = file.config
    for key in config.traffic_sections() if manifest.decoder else ():
        raise file.refuse(
            (key,), f"{key} is for models that score rows, and this one is a decoder. Remove the key"
        )
    _check_target(file, manifest, ("target",), config.target)
    for place, rule in enumerate(config.workers):
        _check_target(file, manifest, ("workers", place, "target"), rule.target)
        if rule.adapters and not manifest.adapters:
            raise file.refuse(("workers", place, "adapters"), f"this rule names adapters, and {NO_ADAPTERS}")
        _check_adapters(file, manifest, ("workers", place, "adapters"), rule.adapters)
    if section := config.exploration:
        if not manifest.adapters:
            raise file.refuse(("exploration",), f"exploration chooses among heads, and {NO_ADAPTERS}")
        _check_adapters(file, manifest, ("exploration", "heads"), section.heads)
        count = len(set(section.heads or manifest.adapters.files))
        if count > MOST_HEADS:
            message = f"exploration takes at most {MOST_HEADS} heads, not {count}. Name fewer under exploration.heads"
            raise file.refuse(("exploration", "heads"), message)
        if count * section.min_share > 1:
            message = f"{count} heads cannot each have that share. Write 1/{count} or less, as a decimal"
            raise file.refuse(("exploration", "min_share"), message)


def _check_target(file: ConfigFile, manifest: Manifest, key: Key, target: str | None) -> None:
    try:
        choose_target(manifest, target)
    except ArtifactError as error:
        raise (file.refuse(key, error) if file.holds(key) else error) from None


def _check_adapters(file: ConfigFile, manifest: Manifest, key: Key, names: list[str] | None) -> None:
    """With the admin routes, others may be loaded later."""
    known = manifest.adapters.files if manifest.adapters else {}
    for name in names or ():
        if name not in known and not file.config.admin:
            raise file.refuse(
                key, f"the artifact has no adapter {name!r}. It has {', '.join(known) or 'none'}"
            )
