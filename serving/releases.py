"""The artifacts in service, and the changes to them: each is made ready aside, and then swapped in or refused."""

from __future__ import annotations

import asyncio
import logging
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

from tensorsmith.artifact.manifest import read_manifest
from tensorsmith.errors import ArtifactError
from tensorsmith.serving.config import Config
from tensorsmith.serving.logs import log
from tensorsmith.serving.metrics import Metrics
from tensorsmith.serving.release import Release, open_release, require_same_interface

REMEMBERED = 4
"""The artifacts out of service whose metrics stay."""

T = TypeVar("T")


class Releases:
    """For one event loop. Changes take turns, and go through even if whoever asked for them leaves."""

    def __init__(self, folder: Path, config: Config, metrics: Metrics) -> None:
        self._config, self._metrics = config, metrics
        self.stable = open_release(folder, read_manifest(folder), config, metrics)
        self._adapters: dict[str, Path | None] = {}
        """Those loaded or, with None, unloaded since the start. The next artifact gets the same."""
        self._loader = ThreadPoolExecutor(1, "tensorsmith loader")
        self._turn = asyncio.Lock()
        self._retiring: dict[asyncio.Task[None], Release] = {}
        self._retired: deque[str] = deque()

    def serving(self) -> list[Release]:
        return [self.stable]

    async def replace(self, folder: Path | None = None) -> Release:
        """By default with what the same folder now holds. If it fails, nothing has changed."""
        return await asyncio.shield(self._replace(folder))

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

    async def _prepare(self, folder: Path, name: str | None) -> Release:
        try:
            release = await self._aside(lambda: self._open(folder, name))
        except Exception as error:
            self._metrics.reloads.labels("refused").inc()
            log("artifact refused", logging.ERROR, folder=folder, cause=error, serving=self.stable.version)
            raise
        self._metrics.reloads.labels("loaded").inc()
        log("artifact loaded", folder=folder, version=release.version)
        return release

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
                if source or adapter in release.engine.list_adapters():
                    _apply(release, adapter, source)
        except BaseException:
            release.close()
            raise
        return release

    async def _change_adapter(self, name: str, folder: Path | None) -> None:
        async with self._turn:
            for release in self.serving():
                await self._aside(lambda: _apply(release, name, folder))  # noqa: B023 (it is awaited at once)
            self._adapters[name] = folder
            log("adapter loaded" if folder else "adapter unloaded", adapter=name)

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
        if folder:
            worker.engine.load_adapter(adapter, folder)
        else:
            worker.engine.unload_adapter(adapter)
