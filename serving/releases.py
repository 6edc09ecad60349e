"""The artifacts in service, and the changes to them: each is made ready aside, and then swapped in or refused."""

from __future__ import annotations

import asyncio
import logging
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import TypeVar

from tensorsmith.artifact.manifest import read_manifest
from tensorsmith.errors import ArtifactError, TensorsmithError
from tensorsmith.serving.config import ConfigFile
from tensorsmith.serving.config.fit import check_fit
from tensorsmith.serving.config.sections import Canary
from tensorsmith.serving.logs import log
from tensorsmith.serving.metrics import Metrics
from tensorsmith.serving.release import Release, open_release, require_same_interface

REMEMBERED = 4
"""The artifacts out of service whose metrics stay."""

T = TypeVar("T")


class Releases:
    """For one event loop. Changes take turns, and go through even if whoever asked for them leaves."""

    def __init__(self, folder: Path, file: ConfigFile, metrics: Metrics) -> None:
        self._config, self._metrics = file.config, metrics
        self.vet: Callable[[Release], object] = lambda release: None
        """Raises if a new artifact does not suit the rest of the server."""
        self._adapters: dict[str, Path | None] = {}
        """Those loaded or, with None, unloaded since the start. The next artifact gets the same."""
        self._loader = ThreadPoolExecutor(1, "tensorsmith loader")
        self._turn = asyncio.Lock()
        self._retiring: dict[asyncio.Task[None], Release] = {}
        self._retired: deque[str] = deque()
        check_fit(file, manifest := read_manifest(folder))
        self.stable = open_release(folder, manifest, self._config, metrics)
        self.rollout = self._config.canary
        """Which calls the canary gets."""
        self.canary: Release | None = None
        try:
            if self.rollout:
                self.canary = self._open(file.resolve(self.rollout.artifact), None)
        except TensorsmithError as error:
            self.stable.close()
            raise file.refuse(("canary", "artifact"), f"the canary cannot be served: {error}") from error

    def serving(self) -> list[Release]:
        """The stable one first."""
        return [self.stable, canary] if (canary := self.canary) else [self.stable]

    async def replace(self, folder: Path | None = None) -> Release:
        """By default with what the same folder now holds. If it fails, nothing has changed."""
        return await asyncio.shield(self._replace(folder))

    async def roll_out(self, rollout: Canary | None, folder: Path | None) -> None:
        """Sets which calls the canary gets, or with None ends it. With `folder`, that becomes the canary."""
        await asyncio.shield(self._roll_out(rollout, folder))

    async def load_adapter(self, name: str, folder: Path) -> None:
        await asyncio.shield(self._change_adapter(name, folder))

    async def unload_adapter(self, name: str) -> None:
        await asyncio.shield(self._change_adapter(name, None))

    def close(self) -> None:
        self._loader.shutdown(wait=False, cancel_futures=True)
        for release in (*self.serving(), *self._retiring.values()):
            release.close()

    async def _replace(self, folder: Path | None) -> Release:
        async with self._turn:
            new = await self._prepare(folder or self.stable.folder, self.stable.manifest.name)
            old, self.stable = self.stable, new
            self._retire(old)
            return new

    async def _roll_out(self, rollout: Canary | None, folder: Path | None) -> None:
        async with self._turn:
            old = self.canary
            if rollout is None:
                self.canary = None
            elif folder:
                self.canary = await self._prepare(folder, None)
            self.rollout = rollout if self.canary else None
            if old and old is not self.canary:
                self._retire(old)
            log(
                "canary set",
                percent=rollout.percent if rollout else 0,
                version=self.canary and self.canary.version,
            )

    async def _prepare(self, folder: Path, name: str | None) -> Release:
        try:
            release = await self._aside(lambda: self._open(folder, name))
        except Exception as error:
            self.report_refusal(folder, error)
            raise
        self._metrics.reloads.labels("loaded").inc()
        log("artifact loaded", folder=folder, version=release.version)
        return release

    def report_refusal(self, folder: Path, error: Exception) -> None:
        self._metrics.reloads.labels("refused").inc()
        log("artifact refused", logging.ERROR, folder=folder, cause=error, serving=self.stable.version)

    def _open(self, folder: Path, name: str | None) -> Release:
        manifest = read_manifest(folder)
        if name not in (None, manifest.name):
            raise ArtifactError(
                f"{folder} holds {manifest.name!r}, and clients ask this server for {name!r}. Give its recipe that "
                "name, or give it a server of its own"
            )
        require_same_interface(self.stable.manifest, manifest, folder)
        release = open_release(folder, manifest, self._config, self._metrics)
        try:
            for adapter, source in self._adapters.items():
                if source or adapter in release.worker.adapters:
                    _apply(release, adapter, source)
            self.vet(release)
        except BaseException:
            release.close()
            raise
        return release

    async def _change_adapter(self, name: str, folder: Path | None) -> None:
        async with self._turn:
            await self._aside(partial(_apply, self.stable, name, folder))
            self._adapters[name] = folder
            log("adapter loaded" if folder else "adapter unloaded", adapter=name)
            if self.canary and (folder or name in self.canary.worker.adapters):
                try:
                    await self._aside(partial(_apply, self.canary, name, folder))
                except TensorsmithError as error:
                    error.args = (f"the stable artifact took the change, and the canary did not: {error}",)
                    raise

    async def _aside(self, work: Callable[[], T]) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._loader, work)

    def _retire(self, release: Release) -> None:
        task = asyncio.create_task(release.retire())
        self._retiring[task] = release
        task.add_done_callback(self._retiring.pop)
        self._retired.append(release.version)
        if len(self._retired) > REMEMBERED:
            oldest = self._retired.popleft()
            if oldest not in (*self._retired, *(each.version for each in self.serving())):
                self._metrics.forget(oldest)


def _apply(release: Release, adapter: str, folder: Path | None) -> None:
    for worker in release.workers.values():
        worker.change_adapter(adapter, folder)
