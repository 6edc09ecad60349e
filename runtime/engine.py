"""The engine that `load` returns: it runs batches, generates, and holds adapters."""

from __future__ import annotations

import hashlib
import os
import reprlib
import threading
import time
import warnings
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Self, Unpack

from tensorsmith.artifact.manifest import REPAIR, Manifest
from tensorsmith.decoder import INPUT_IDS, LOGITS
from tensorsmith.errors import CLOSED, AdapterError, ArtifactError, InputError, RunError, TensorsmithError
from tensorsmith.paths import expand_home
from tensorsmith.runtime.adapters import FINGERPRINTS, Adapted, Choice, Packed, Store, read_adapter
from tensorsmith.runtime.adapters.store import NO_ADAPTERS, refuse_any
from tensorsmith.runtime.admission import MASK, Admission, admit_tokens
from tensorsmith.runtime.decoding import Completion, Decoder, Stream
from tensorsmith.runtime.decoding.options import Options
from tensorsmith.runtime.decoding.prompts import Prompt
from tensorsmith.runtime.empty import run_empty
from tensorsmith.runtime.executors import open_executor
from tensorsmith.runtime.executors.base import Executor
from tensorsmith.runtime.numa.binding import Binding
from tensorsmith.runtime.numa.census import Census, with_ranks
from tensorsmith.runtime.numa.planner import Placement
from tensorsmith.runtime.ranks import RanksExecutor
from tensorsmith.signature import Array, Batch


class Engine:
    """One target of an artifact, ready to run. Safe to call from many threads, and usable after an error."""

    def __init__(
        self,
        folder: Path,
        manifest: Manifest,
        target: str,
        threads: int,
        *,
        executor: Executor | None = None,
        binding: Binding | None = None,
    ) -> None:
        """`executor` takes the place of the target's own, and `binding` is what that was opened under."""
        self._binding = binding or Binding(Placement(threads))
        self._census = Census(folder)
        self.name = manifest.name
        self.target = target
        self.threads = threads
        self._signature = manifest.signature
        self._admission = Admission(self._signature, manifest.targets[target].checked_inputs)
        self._executor: Executor | None = executor or open_executor(
            folder, target, manifest.targets[target], threads
        )
        self._device = self._executor.stats()
        self._originals = manifest.source.get(FINGERPRINTS)
        self._store: Store | None = None
        self._adapted: Adapted | None = None
        if adapters := manifest.adapters:
            packed = {name: Packed.open(folder / file, adapters) for name, file in adapters.files.items()}
            if manifest.decoder:
                self._store = Store(adapters, packed)
            else:
                self._adapted = Adapted(self._executor, adapters, self._signature, packed)
                self._store = self._adapted.store
        self._decoder: Decoder | None = None
        if record := manifest.decoder:
            text_files = {name: _read(folder / name) for name in record.text_files}
            # Only then does a token's result have the same bits in a step of any size.
            built = manifest.targets[target]
            exact = target == "cpu" and built.prepack and not built.split
            self._decoder = Decoder(self._executor, record, text_files, self._store, prompt_lookup=exact)
        self._lock = threading.Lock()
        self._counters: dict[str, float] = {"runs": 0, "rows": 0, "errors": 0, "seconds": 0.0}

    def run(self, inputs: Mapping[str, object], adapters: Choice = None) -> Batch:
        """Runs one batch: an array for each input in, an array for each output out."""
        started = time.perf_counter()
        try:
            adapted = self._adapted
            if (executor := self._executor) is None:
                raise RunError(CLOSED)
            if self._decoder:
                batch = admit_tokens(self._signature, inputs)
                outputs = {LOGITS: self._decoder.run(batch[INPUT_IDS], batch.get(MASK), adapters)}
                rows = len(outputs[LOGITS])
            else:
                try:
                    batch = self._admission.admit(inputs)
                    rows = self._signature.count_rows(batch)
                    if adapted:
                        outputs = adapted.run(batch, adapters, rows)
                    else:
                        refuse_any(adapters)
                        outputs = (
                            executor.run(batch) if rows else run_empty(executor.run, self._signature, batch)
                        )
                except TensorsmithError:
                    # The full check gives a bad input the same words on every target.
                    self._signature.conform(inputs)
                    raise
        except TensorsmithError:
            with self._lock:
                self._counters["errors"] += 1
            raise
        with self._lock:
            self._counters["runs"] += 1
            self._counters["rows"] += rows
            self._counters["seconds"] += time.perf_counter() - started
        return outputs

    def generate(
        self,
        prompts: Prompt | Iterable[Prompt],
        max_new_tokens: int | Sequence[int] = 64,
        adapters: Choice = None,
        temperature: float = 0.0,
        ignore_eos: bool = False,
        **options: Unpack[Options],
    ) -> list[Completion]:
        """Continues each prompt, a string or a list of token ids.

        The options are `top_k`, `top_p`, `seed`, `stop`, `logprobs`, `cache_prefix` and `prompt_lookup`.
        """
        return decoder_of(self).generate(
            prompts,
            max_new_tokens,
            adapters=adapters,
            temperature=temperature,
            ignore_eos=ignore_eos,
            **options,
        )

    def stream(
        self,
        prompt: Prompt,
        max_new_tokens: int = 64,
        adapter: str | None = None,
        temperature: float = 0.0,
        ignore_eos: bool = False,
        **options: Unpack[Options],
    ) -> Stream:
        """As `generate`, for one prompt whose text is read as it comes."""
        return decoder_of(self).stream(
            prompt, max_new_tokens, adapter=adapter, temperature=temperature, ignore_eos=ignore_eos, **options
        )

    def chat_prompt(
        self,
        messages: Sequence[Mapping[str, object]],
        *,
        add_generation_prompt: bool = True,
        **variables: object,
    ) -> list[int]:
        """The token ids of a conversation in the model's chat template, which also sees `variables`."""
        return decoder_of(self).chat_prompt(
            messages, add_generation_prompt=add_generation_prompt, **variables
        )

    def logits(self, token_ids: Prompt, adapter: str | None = None, *, prefill: int | None = None) -> Array:
        """`[tokens, vocabulary]`. Tokens after the first `prefill` are run one a step, as generated ones are."""
        return decoder_of(self).logits(token_ids, adapter=adapter, prefill=prefill)

    def load_adapter(self, name: str, folder: str | os.PathLike[str]) -> None:
        """Reads a LoRA from the folder that PEFT saved, and serves it as `name` from now on.

        Calls in flight keep the weights that they began with, and so does `name` if this fails. The folder is not
        needed afterwards.
        """
        self._register_adapter(name, self._read_adapter(name, folder))

    def _read_adapter(self, name: str, folder: str | os.PathLike[str]) -> Packed:
        store = self._store_for("load_adapter")
        if not isinstance(name, str) or not name:
            raise InputError(f"an adapter's name is a string that is not empty; got {reprlib.repr(name)}")
        if not isinstance(folder, str | os.PathLike):
            raise InputError(f"an adapter's folder is a path; got {reprlib.repr(folder)}")
        packed = read_adapter(expand_home(folder), store.record, self._originals)
        for note in packed.notes:
            warnings.warn(f"adapter {name!r}: {note}", stacklevel=3)
        return packed.on_disk()

    def _register_adapter(self, name: str, packed: Packed) -> None:
        store = self._store_for("load_adapter")
        (self._adapted or store).register(store.version(str(name), packed))

    def unload_adapter(self, name: str) -> None:
        """Forgets `name`. Calls in flight finish with it."""
        self._store_for("unload_adapter").unload(name)

    def list_adapters(self) -> list[str]:
        """The names in service: the recipe's, and then those loaded since."""
        return self._store.names() if self._store else []

    def _store_for(self, method: str) -> Store:
        if self._executor is None:
            raise RunError(CLOSED)
        if self._store is None:
            raise AdapterError(f"`{method}` was called, and {NO_ADAPTERS}")
        return self._store

    def stats(self) -> dict[str, Any]:
        """Counters since the engine was loaded, and what it runs on."""
        if executor := self._executor:
            self._device = executor.stats()
        numa = self._binding.figures() | self._census.figures()
        if ranks := self._device.get("ranks"):
            numa = with_ranks(numa, ranks)
        with self._lock:
            return {
                "target": self.target,
                "threads": self.threads,
                "replicas": 1,
                "numa": numa,
                **self._device,
                **self._counters,
                **(self._decoder.stats() if self._decoder else {}),
                **(self._store.stats() if self._store else {}),
            }

    def close(self) -> None:
        """Frees the weights and threads, once the calls in flight have ended. Generation is not waited for."""
        executor, self._executor = self._executor, None
        self._adapted = None
        self._binding.release()
        if self._store:
            self._store.close()
        if self._decoder:
            self._decoder.close()
        # Processes must not live on for as long as some traceback holds their executor.
        if isinstance(executor, RanksExecutor):
            executor.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def decoder_of(engine: Engine) -> Decoder:
    if engine._decoder is None:
        raise InputError(
            f"{engine.name!r} is not a decoder (a causal language model), so it cannot generate. Use `run`"
        )
    return engine._decoder


def adapter_hash(engine: Engine, name: str) -> str:
    """Of the weights that `name` now has."""
    packed = engine._store_for("adapter_hash").get(name).packed
    digest = hashlib.sha256(packed.index.tobytes())
    digest.update(packed.data.data)
    return digest.hexdigest()


def _read(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise ArtifactError(f"{path} cannot be read ({error.strerror}). {REPAIR}") from None
