"""The result cache. A key covers all that an answer depends on, and requests in flight with one key share one run."""

from __future__ import annotations

import asyncio
import hashlib
import zlib

import numpy as np
import orjson

from tensorsmith.serving.calls import expired
from tensorsmith.serving.joining import Request
from tensorsmith.serving.traffic.course import Course, is_finite
from tensorsmith.serving.traffic.lookups import Lookups
from tensorsmith.serving.traffic.stores import Store, StoreDownError, key_of
from tensorsmith.serving.worker import Worker
from tensorsmith.signature import Batch

MOST_RESULT_BYTES = 4 << 20


class Results:
    def __init__(self, name: str, store: Store, ttl: float, lookups: Lookups) -> None:
        self._name, self._store, self._ttl, self._lookups = name, store, ttl, lookups
        self._flights: dict[str, list[asyncio.Future[Batch | None]]] = {}
        """Those who wait for each key's run."""

    async def run(self, course: Course, worker: Worker, request: Request, patience: int = 2) -> Batch:
        """`patience` is how many runs of others it may wait for. If one gives nothing, a follower leads the next."""
        changes = worker.changes
        if changes % 2:
            return await self._compute(course, worker, request, "miss")
        key = self._key(course, worker, request)
        if key in self._flights:
            if not patience:
                return await self._compute(course, worker, request, "miss")
            if (outputs := await self._follow(key, course.call.deadline)) is None:
                return await self.run(course, worker, request, patience - 1)
            return self._found(course, outputs, "shared")
        self._flights[key] = []
        hit = fresh = None
        try:
            try:
                outcome, stored = "miss", await self._store.get(key, self._ttl, course.call.deadline)
            except StoreDownError:
                outcome, stored = "down", None
            if stored and (hit := unpack(key, stored)) is not None:
                return self._found(course, hit, "hit")
            outputs = await self._compute(course, worker, request, outcome)
            # Otherwise an adapter was replaced meanwhile, and either version may have answered.
            if worker.changes == changes:
                fresh = outputs
            return outputs
        finally:
            if fresh is None:
                self._land(key, hit)
            else:
                # The reply goes out first.
                asyncio.get_running_loop().call_soon(self._keep, key, fresh)

    def _keep(self, key: str, outputs: Batch) -> None:
        self._land(key, outputs)
        if is_finite(outputs) and (packed := pack(key, outputs)):
            self._store.leave(key, packed, self._ttl)

    def _land(self, key: str, outputs: Batch | None) -> None:
        for follower in self._flights.pop(key):
            if not follower.done():
                follower.set_result(outputs)

    async def _follow(self, key: str, deadline: float) -> Batch | None:
        """None if that run failed or its client left, neither of which is this request's fate."""
        turn: asyncio.Future[Batch | None] = asyncio.get_running_loop().create_future()
        self._flights[key].append(turn)
        try:
            async with asyncio.timeout_at(deadline):
                return await turn
        except TimeoutError:
            raise expired(started=False) from None

    def _found(self, course: Course, outputs: Batch, outcome: str) -> Batch:
        self._lookups.count("results", outcome)
        course.notes["cache"], course.computed = outcome, False
        return outputs

    def _compute(
        self, course: Course, worker: Worker, request: Request, outcome: str
    ) -> asyncio.Future[Batch]:
        self._lookups.count("results", outcome)
        course.notes["cache"], course.computed = "miss", True
        return worker.batcher.submit(request, course.call.deadline)

    def _key(self, course: Course, worker: Worker, request: Request) -> str:
        """Types follow from the artifact. With the shapes in front, the bytes can be cut in only one way."""
        call, release = course.call, course.release
        arrays = [request.batch[spec.name] for spec in release.manifest.signature.inputs]
        adapters = release.heads if request.adapter is None else [request.adapter]
        weights = [worker.adapters.get(name) for name in adapters]
        heading = [worker.fingerprint, request.adapter, weights, [array.shape for array in arrays]]
        digest = hashlib.sha256(orjson.dumps(heading))
        for array in arrays:
            digest.update(
                orjson.dumps(list(map(repr, array.flat))) if array.dtype.hasobject else array.tobytes()
            )
        return key_of(self._name, "results", call.user, call.scene, call.feature_version, digest.hexdigest())


def pack(key: str, outputs: Batch) -> bytes | None:
    """A checksum that covers the key, a line of JSON, and the arrays. None for what is not worth keeping."""
    arrays = outputs.values()
    if (
        any(array.dtype.hasobject for array in arrays)
        or sum(array.nbytes for array in arrays) > MOST_RESULT_BYTES
    ):
        return None
    layout = orjson.dumps([(name, array.dtype.str, array.shape) for name, array in outputs.items()])
    body = b"".join([layout, b"\n", *[array.tobytes() for array in arrays]])
    return _checksum(key, body) + body


def unpack(key: str, packed: bytes) -> Batch | None:
    """None for anything that `pack` did not write under this key."""
    body = packed[4:]
    if packed[:4] != _checksum(key, body):
        return None
    at, outputs = body.index(b"\n") + 1, {}
    for name, dtype, shape in orjson.loads(body[:at]):
        outputs[name] = np.ndarray(shape, dtype, body, at)
        at += outputs[name].nbytes
    return outputs


def _checksum(key: str, body: bytes) -> bytes:
    return zlib.crc32(body, zlib.crc32(key.encode())).to_bytes(4)
