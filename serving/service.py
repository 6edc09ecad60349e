"""Everything behind the HTTP routes: the gate, the artifacts in service, and the one path that a call takes."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import AsyncIterator, Coroutine
from contextlib import asynccontextmanager, suppress
from pathlib import Path

from tensorsmith.artifact import MANIFEST
from tensorsmith.artifact.manifest import Manifest, read_manifest
from tensorsmith.errors import TensorsmithError
from tensorsmith.serving.calls import Answer, Call, Refusal
from tensorsmith.serving.config import ConfigFile
from tensorsmith.serving.figures import Figures
from tensorsmith.serving.gate import Gate
from tensorsmith.serving.logs import log
from tensorsmith.serving.metrics import Metrics
from tensorsmith.serving.release import Release
from tensorsmith.serving.releases import Releases
from tensorsmith.serving.watching import watch


class Service:
    def __init__(self, folder: Path, file: ConfigFile) -> None:
        """Returns when the artifact is loaded and warm. All that follows is for one event loop."""
        self.file = file
        self.config = config = file.config
        self.metrics = Metrics()
        shedding = config.load_shedding
        self.gate = Gate(shedding.max_concurrent, shedding.queue_size, config.limits.buffered)
        self.releases = Releases(folder, config, self.metrics)
        self.name = self.releases.stable.manifest.name
        self.ready = True
        """False once it drains."""
        self._tasks: set[asyncio.Task[None]] = set()
        self.metrics.registry.register(Figures(self.gate, self.releases))

    async def infer(self, call: Call) -> Answer:
        """For a call that has passed the gate."""
        with self.release(call.version) as release:
            outputs = await release.worker.submit(call.inputs, call.adapter, call.deadline)
        return Answer(outputs, release.version)

    def release(self, version: str | None = None) -> Release:
        if version is None:
            return self.releases.stable
        for each in self.releases.serving():
            if each.version == version:
                return each
        versions = ", ".join(each.version for each in self.releases.serving())
        raise Refusal(404, f"there is no version {version[:80]!r}. Leave the version out, or use {versions}")

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Keeps up the work between requests, and closes the engines afterwards."""
        if self.config.watch:
            self._spawn(watch(lambda: self.releases.stable.folder / MANIFEST, self._follow_artifact))
        try:
            yield
        finally:
            for task in self._tasks:
                task.cancel()
            self.releases.close()

    def reload(self) -> None:
        """Loads the artifact's folder again, in the background. A failure goes to the log."""
        self._spawn(self._reload())

    async def _reload(self) -> None:
        with suppress(Exception):
            await self.releases.replace()

    async def _follow_artifact(self) -> bool:
        stable = self.releases.stable
        try:
            found = await asyncio.to_thread(read_manifest, stable.folder)
        except TensorsmithError as error:
            log("artifact refused", logging.ERROR, folder=stable.folder, cause=error, serving=stable.version)
            return False
        if _engines(found, stable) == _engines(stable.manifest, stable):
            return True
        with suppress(Exception):
            await self.releases.replace()
            return True
        return False

    def _spawn(self, work: Coroutine[object, object, None]) -> None:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)


def _engines(manifest: Manifest, release: Release) -> object:
    """What `validate` leaves alone."""
    return manifest.id, [
        manifest.files[name] for target in release.workers for name in manifest.files_of(target)
    ]
