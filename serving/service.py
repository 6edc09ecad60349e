"""Everything behind the HTTP routes: the gate, the artifacts in service, and the one path that a call takes."""

from __future__ import annotations

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

from tensorsmith.serving.calls import Answer, Call, Refusal
from tensorsmith.serving.config import ConfigFile
from tensorsmith.serving.figures import Figures
from tensorsmith.serving.following import Follower
from tensorsmith.serving.gate import Gate
from tensorsmith.serving.metrics import Metrics
from tensorsmith.serving.release import Release
from tensorsmith.serving.releases import Releases
from tensorsmith.serving.traffic.parts import Parts
from tensorsmith.serving.traffic.path import Traffic


class Service:
    def __init__(self, folder: Path, file: ConfigFile) -> None:
        """Returns when the artifact is loaded and warm. All that follows is for one event loop."""
        self.file = file
        self.config = config = file.config
        self.metrics = Metrics()
        shedding = config.load_shedding
        self.gate = Gate(shedding.max_concurrent, shedding.queue_size, config.limits.buffered)
        self.releases = Releases(folder, file, self.metrics)
        self.name = self.releases.stable.manifest.name
        self.ready = True
        """False once it drains."""
        try:
            self.parts = Parts(file, self.releases, self.metrics)
        except BaseException:
            self.releases.close()
            raise
        self._traffic = Traffic(config, self.releases, self.parts, self.metrics)
        self._plain = not config.traffic_sections()
        self._follower = Follower(file, self.releases, self.parts)
        self.metrics.registry.register(Figures(self.gate, self.releases))

    async def infer(self, call: Call) -> Answer:
        """For a call that has passed the gate."""
        if not self._plain or self.releases.canary:
            return await self._traffic.answer(
                call, None if call.version is None else self.release(call.version)
            )
        with self.release(call.version) as release:
            if call.feature_version:
                release.check(call)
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
        self._follower.start()
        if remote := self.parts.remote:
            await remote.open()
        try:
            yield
        finally:
            self._follower.stop()
            self.releases.close()
            if remote:
                await remote.close()

    def reload(self) -> None:
        """Reads the artifact's folder and the configuration again, in the background. A failure goes to the log."""
        self._follower.reload()
