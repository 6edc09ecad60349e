"""One target of an artifact, warmed up and behind its batcher."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from tensorsmith.artifact.manifest import Manifest
from tensorsmith.decoder import INPUT_IDS
from tensorsmith.errors import InputError, RunError, TensorsmithError
from tensorsmith.gpu import GPU_TARGETS
from tensorsmith.hashing import hash_json
from tensorsmith.runtime.admission import admit_tokens
from tensorsmith.runtime.engine import Engine, adapter_hash
from tensorsmith.serving.batching import Batcher, Outcomes
from tensorsmith.serving.calls import too_much
from tensorsmith.serving.config import Config
from tensorsmith.serving.joining import Joiner, Request, choice_of
from tensorsmith.serving.logs import log
from tensorsmith.serving.metrics import Metrics
from tensorsmith.signature import Batch
from tensorsmith.synthetic import synthetic_batch
from tensorsmith.units import format_bytes
from tensorsmith.version import VERSION

DECODER_LANES = 4
"""A decoder joins its callers' tokens itself."""


class Worker:
    def __init__(self, engine: Engine, manifest: Manifest, config: Config, metrics: Metrics) -> None:
        """It takes over `engine`, and returns when that has answered."""
        self.engine = engine
        files = [manifest.files[name].sha256 for name in manifest.files_of(engine.target)]
        self.fingerprint = hash_json([manifest.id, engine.target, files, VERSION])
        """Of all that its answers depend on, but for adapters."""
        own = manifest.adapters.files if manifest.adapters else {}
        self.adapters = {name: manifest.files[file].sha256 for name, file in own.items()}
        """The hash of each one in service."""
        self.changes = 0
        """It is odd while an adapter is being changed."""
        self._manifest = manifest
        self._limits = config.limits
        self._observe_batch = metrics.batch_observer(engine.target)
        routed = bool(manifest.adapters and manifest.adapters.routed)
        self._joiner = Joiner(manifest.signature, routed=routed, most_rows=config.batching.max_rows)
        self._probe = self._warm_up()
        lanes = engine.stats()["replicas"]
        never_blocks = lanes == 1 and _never_blocks(manifest, engine.target)
        lanes *= DECODER_LANES if manifest.decoder else 1
        self._threads = ThreadPoolExecutor(lanes, "tensorsmith batch")
        self.batcher = Batcher(self._joiner, self._run, self._threads, lanes, never_blocks=never_blocks)

    def admit(self, inputs: Batch, adapter: str | None) -> Request:
        limits = self._limits
        if decoder := self._manifest.decoder:
            inputs = admit_tokens(self._manifest.signature, inputs)
            request = Request(inputs, adapter, len(inputs[INPUT_IDS]), (), None)
            if (size := 4 * inputs[INPUT_IDS].size * decoder.vocabulary) > limits.logits:
                raise too_much(
                    f"asks for {format_bytes(size)} of logits", format_bytes(limits.logits), "logits"
                )
        else:
            request = self._joiner.admit(inputs, adapter)
        if request.rows > limits.rows:
            raise too_much(f"has {request.rows:,} rows", f"{limits.rows:,}", "rows")
        if INPUT_IDS in inputs and (tokens := inputs[INPUT_IDS].size) > limits.tokens:
            raise too_much(f"has {tokens:,} tokens", f"{limits.tokens:,}", "tokens")
        return request

    def submit(self, inputs: Batch, adapter: str | None, deadline: float) -> asyncio.Future[Batch]:
        return self.batcher.submit(self.admit(inputs, adapter), deadline)

    def change_adapter(self, name: str, folder: Path | None) -> None:
        """Loads it or, without a folder, unloads it. For one thread at a time."""
        self.changes += 1
        try:
            if folder:
                self.engine.load_adapter(name, folder)
                self.adapters[name] = adapter_hash(self.engine, name)
            else:
                self.engine.unload_adapter(name)
                del self.adapters[name]
        finally:
            self.changes += 1

    def close(self, *, wait: bool) -> None:
        self._threads.shutdown(wait)
        self.engine.close()

    def _run(self, requests: Sequence[Request]) -> Outcomes:
        self._observe_batch(len(requests), sum([each.rows for each in requests]))
        outcomes = self._joiner.run(self.engine.run, requests)
        for place, outcome in enumerate(outcomes):
            if isinstance(outcome, RunError):
                outcomes[place] = self._find_fault(requests[place], outcome)
        return outcomes

    def _find_fault(self, request: Request, error: RunError) -> Batch | TensorsmithError:
        """A request that fails twice, with a good one answered in between, is one that the model cannot take."""
        if self._probe is None:
            return error
        try:
            self.engine.run(
                self._probe, choice_of(request.adapter, self._manifest.signature.count_rows(self._probe))
            )
        except TensorsmithError:
            return error
        (outcome,) = self._joiner.run(self.engine.run, [request])
        return (
            InputError(f"the model cannot take this request: {outcome}")
            if type(outcome) is RunError
            else outcome
        )

    def _warm_up(self) -> Batch | None:
        """Returns a small batch that the engine takes, if one can be made up."""
        signature = self._manifest.signature
        least = {name: max(1, axis.min) for name, axis in signature.axes.items()}
        if self._manifest.decoder:
            self.engine.generate([[0]], 2, ignore_eos=True, cache_prefix=False)
            return synthetic_batch(signature, least)
        try:
            usual = self._answered({})
        except InputError:
            log("no warm-up", logging.WARNING, advice="the model refuses synthetic inputs")
            return None
        with suppress(InputError, RunError):
            return self._answered(least)
        return usual

    def _answered(self, sizes: dict[str, int]) -> Batch:
        with suppress(InputError, RunError):
            self.engine.run(batch := synthetic_batch(self._manifest.signature, sizes))
            return batch
        self.engine.run(batch := synthetic_batch(self._manifest.signature, sizes, positive=True))
        return batch


def _never_blocks(manifest: Manifest, target: str) -> bool:
    """Whether a batch waits for no device, rank, disk or other caller."""
    record = manifest.targets[target]
    on_disk = any(table.pinned_rows < table.rows for table in record.table_files)
    return not (target in GPU_TARGETS or record.split or on_disk or manifest.decoder)
