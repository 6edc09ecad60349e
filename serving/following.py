"""Keeps the server in step with its files: the artifacts, the canary's settings and the cold-start features."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Coroutine
from contextlib import suppress
from pathlib import Path

from tensorsmith.artifact import MANIFEST
from tensorsmith.artifact.manifest import Manifest, read_manifest
from tensorsmith.errors import TensorsmithError
from tensorsmith.serving.config import Config, ConfigFile
from tensorsmith.serving.config.fit import check_fit
from tensorsmith.serving.logs import log
from tensorsmith.serving.release import Release
from tensorsmith.serving.releases import Releases
from tensorsmith.serving.traffic.cold_start import ColdFile
from tensorsmith.serving.traffic.parts import Parts
from tensorsmith.serving.watching import watch


class Follower:
    """A file that cannot be used is logged, and changes nothing."""

    def __init__(self, file: ConfigFile, releases: Releases, parts: Parts) -> None:
        self._file, self._releases, self._parts = file, releases, parts
        self._applied = file.config.canary
        """What the file last said. A percentage set through the route stands until that changes."""
        self._tasks: set[asyncio.Task[object]] = set()

    def start(self) -> None:
        releases = self._releases
        self._spawn(watch(lambda: self._parts.cold_path, self._follow_cold_start))
        if self._file.config.watch:
            self._spawn(watch(lambda: releases.stable.folder / MANIFEST, self._follow_stable))
            self._spawn(watch(self._canary_manifest, self._follow_canary))
            self._spawn(watch(lambda: self._file.path, self._follow_config))

    def stop(self) -> None:
        for task in self._tasks:
            task.cancel()

    def reload(self) -> None:
        self._spawn(self._reload())

    def _canary_manifest(self) -> Path | None:
        return canary.folder / MANIFEST if (canary := self._releases.canary) else None

    async def _reload(self) -> None:
        await self._follow_config()
        with suppress(Exception):
            await self._releases.replace()
        await self._follow_canary()

    async def _follow_stable(self) -> bool:
        with suppress(Exception):
            if await self._is_outdated(self._releases.stable):
                await self._releases.replace()
            return True
        return False

    async def _follow_canary(self) -> bool:
        releases = self._releases
        with suppress(Exception):
            if (canary := releases.canary) and await self._is_outdated(canary) and canary is releases.canary:
                await releases.roll_out(releases.rollout, canary.folder)
            return True
        return False

    async def _is_outdated(self, release: Release) -> bool:
        try:
            found = await asyncio.to_thread(read_manifest, release.folder)
        except TensorsmithError as error:
            self._releases.report_refusal(release.folder, error)
            raise
        return _engines(found, release) != _engines(release.manifest, release)

    async def _follow_config(self) -> bool:
        try:
            file = await asyncio.to_thread(self._file.again)
            check_fit(file, self._releases.stable.manifest)
        except TensorsmithError as error:
            log("configuration refused", logging.ERROR, cause=error)
            return True
        started, config = self._file.config, file.config
        if keys := [
            key
            for key in Config.model_fields
            if key != "canary" and getattr(config, key) != getattr(started, key)
        ]:
            log("configuration needs a restart", logging.WARNING, keys=keys)
        if (rollout := config.canary) == self._applied:
            return True
        folder, canary = file.resolve(rollout.artifact) if rollout else None, self._releases.canary
        with suppress(Exception):
            await self._releases.roll_out(rollout, None if canary and canary.folder == folder else folder)
            self._applied = rollout
            return True
        return False

    async def _follow_cold_start(self) -> bool:
        if (features := self._parts.features) and (path := self._parts.cold_path):
            try:
                features.replace_cold(await asyncio.to_thread(ColdFile.read, path), self._releases.serving())
            except TensorsmithError as error:
                log("cold-start file refused", logging.ERROR, cause=error)
            else:
                log("cold-start file read", file=path)
        return True

    def _spawn(self, work: Coroutine[object, object, object]) -> None:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)


def _engines(manifest: Manifest, release: Release) -> object:
    """What `validate` leaves alone."""
    return manifest.id, [
        manifest.files[name] for target in release.workers for name in manifest.files_of(target)
    ]
