"""One artifact in service: a worker for each target in use, closed when its last request has ended."""

from __future__ import annotations

import asyncio
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Self

from tensorsmith.artifact.manifest import Manifest, read_manifest
from tensorsmith.errors import ArtifactError, InputError, TensorsmithError
from tensorsmith.runtime.engine import Engine
from tensorsmith.runtime.loading import choose_target, load
from tensorsmith.serving.calls import Call
from tensorsmith.serving.config import Config
from tensorsmith.serving.joining import BASE_MODEL
from tensorsmith.serving.metrics import Metrics
from tensorsmith.serving.passed import require_passed
from tensorsmith.serving.snapshot import snapshot
from tensorsmith.serving.worker import Worker


class Release:
    """A request holds it in a `with` block, on the event loop, with no `await` between choosing and entering it."""

    def __init__(self, folder: Path, manifest: Manifest, workers: Mapping[str, Worker]) -> None:
        self.folder = folder
        self.manifest = manifest
        self.version = manifest.id
        self.workers = workers
        self.worker = next(iter(workers.values()))
        """The one that serves where no rule names another."""
        self.feature_version: str | None = manifest.recipe.get("feature_version")
        self.heads = list(record.files) if (record := manifest.adapters) and record.routed else []
        """Those of its router, in order."""
        router = manifest.recipe["adapters"]["router"] if self.heads else None
        self.fallback: str | None = (router["fallback"] or BASE_MODEL) if router else None
        """The adapter for when the usual one cannot be trusted. Without a router, none is the base model."""
        self._users = 0
        self._idle: asyncio.Event | None = None

    @property
    def engine(self) -> Engine:
        return self.worker.engine

    def takes(self, call: Call) -> bool:
        return self.feature_version is None or call.feature_version in (None, self.feature_version)

    def check(self, call: Call) -> None:
        if not self.takes(call):
            raise InputError(
                f"the request has the feature version {call.feature_version!r}, and the model was built for "
                f"{self.feature_version!r}. Send features of that version"
            )

    def __enter__(self) -> Self:
        self._users += 1
        return self

    def __exit__(self, *exception: object) -> None:
        self._users -= 1
        if self._idle and not self._users:
            self._idle.set()

    async def retire(self) -> None:
        """For one that no new request can choose."""
        if self._users:
            self._idle = asyncio.Event()
            await self._idle.wait()
        await asyncio.to_thread(self.close, wait=True)

    def close(self, *, wait: bool = False) -> None:
        for worker in self.workers.values():
            worker.close(wait=wait)


def targets_of(manifest: Manifest, config: Config) -> Sequence[str]:
    named = [config.target, *(rule.target for rule in config.workers)]
    return list(dict.fromkeys(choose_target(manifest, target) for target in named))


def open_release(folder: Path, manifest: Manifest, config: Config, metrics: Metrics) -> Release:
    """Loads and warms up the artifact that had `manifest` a moment ago."""
    targets = targets_of(manifest, config)
    for target in () if config.allow_unvalidated else targets:
        require_passed(folder, manifest, target)
    workers: dict[str, Worker] = {}
    with ExitStack() as on_failure, snapshot(folder, manifest, targets) as copy:
        for target in targets:
            try:
                engine = load(copy, target, config.threads, hosts=config.hosts, replicas=config.replicas)
            except TensorsmithError as error:
                error.args = (str(error).replace(str(copy), str(folder)),)
                raise
            workers[target] = Worker(on_failure.enter_context(engine), manifest, config, metrics)
        if read_manifest(copy) != manifest:
            raise ArtifactError(f"{folder} was replaced while it was being loaded. Load it again")
        on_failure.pop_all()
    return Release(folder, manifest, workers)


def require_same_interface(serving: Manifest, other: Manifest, folder: Path) -> None:
    """Clients of `serving` must be able to send `other` the same requests, and read its answers."""
    ours, theirs = _interface(serving), _interface(other)
    differences = [
        f"{name} is {theirs.get(name, 'absent')}, not {ours.get(name, 'absent')}"
        for name in ours | theirs
        if ours.get(name) != theirs.get(name)
    ]
    if differences:
        raise ArtifactError(
            f"the inputs or outputs of {folder} differ from those of the artifact in service: "
            f"{'; '.join(differences)}. Give it a server of its own"
        )


def _interface(manifest: Manifest) -> dict[str, str]:
    signature = manifest.signature
    return {"the model": "a decoder" if manifest.decoder else "no decoder"} | {
        f"{side} {spec.name!r}": f"{spec.dtype} {[size if isinstance(size, int) else -1 for size in spec.shape]}"
        + f" in bags by {spec.offsets!r}" * bool(spec.offsets)
        + " with a last offset" * spec.last_offset
        + " of lengths" * spec.lengths
        for side, specs in (("input", signature.inputs), ("output", signature.outputs))
        for spec in specs
    }
