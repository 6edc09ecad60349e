"""llama.cpp, through its C interface: one `llama_decode` a step for the whole batch, and NumPy's argmax."""

from __future__ import annotations

import time
from pathlib import Path
from typing import Any

import llama_cpp as llama  # type: ignore[import-not-found]
import numpy as np
from llama_cpp._logger import set_verbose  # type: ignore[import-not-found]

from benchmarks.language.contender import Logits, Timing, Tokens

CONTEXT_STEP = 256
"""llama.cpp pads each sequence's cache to a multiple of this."""
MOST_TOKENS = 2048
"""In one call: llama.cpp's default."""


class Peer:
    def __init__(self, file: Path, threads: int, flash_attention: bool) -> None:
        set_verbose(False)
        llama.llama_backend_init()
        self._model = llama.llama_model_load_from_file(bytes(file), llama.llama_model_default_params())
        if not self._model:
            raise RuntimeError(f"llama.cpp cannot load {file}")
        self._vocabulary = llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(self._model))
        self._threads, self._flash_attention = threads, flash_attention
        self._batch = llama.llama_batch_init(MOST_TOKENS, 0, 1)
        self._contexts: dict[tuple[int, int], Any] = {}

    def generate(self, prompts: list[Tokens], new_tokens: int) -> Timing:
        context = self._empty_context(len(prompts), max(map(len, prompts)) + new_tokens)
        self._fill(
            [
                (token, row, position, position == len(prompt) - 1)
                for row, prompt in enumerate(prompts)
                for position, token in enumerate(prompt)
            ]
        )
        started = time.perf_counter()
        best = self._decode(context, len(prompts)).argmax(axis=1).tolist()
        first = time.perf_counter()
        for step in range(new_tokens - 1):
            self._fill([(token, row, len(prompts[row]) + step, True) for row, token in enumerate(best)])
            best = self._decode(context, len(prompts)).argmax(axis=1).tolist()
        return Timing(first - started, time.perf_counter() - first, len(prompts) * (new_tokens - 1))

    def logits(self, tokens: Tokens) -> Logits:
        self._fill([(token, 0, position, True) for position, token in enumerate(tokens)])
        return self._decode(self._empty_context(1, len(tokens)), len(tokens)).copy()

    def _empty_context(self, sequences: int, length: int) -> Any:
        length += -length % CONTEXT_STEP
        if (sequences, length) not in self._contexts:
            settings = llama.llama_context_default_params()
            settings.n_ctx, settings.n_seq_max, settings.n_batch = sequences * length, sequences, MOST_TOKENS
            settings.n_threads = settings.n_threads_batch = self._threads
            settings.flash_attn_type = (
                llama.LLAMA_FLASH_ATTN_TYPE_ENABLED
                if self._flash_attention
                else llama.LLAMA_FLASH_ATTN_TYPE_DISABLED
            )
            self._contexts[sequences, length] = llama.llama_init_from_model(self._model, settings)
        context = self._contexts[sequences, length]
        llama.llama_memory_clear(llama.llama_get_memory(context), False)
        return context

    def _fill(self, entries: list[tuple[int, int, int, bool]]) -> None:
        """Each entry is a token, its sequence, its position, and whether its logits are wanted."""
        if len(entries) > MOST_TOKENS:
            raise ValueError(f"A step takes at most {MOST_TOKENS} tokens")
        batch = self._batch
        batch.n_tokens = len(entries)
        for at, (token, sequence, position, wanted) in enumerate(entries):
            batch.token[at], batch.pos[at], batch.logits[at] = token, position, wanted
            batch.n_seq_id[at], batch.seq_id[at][0] = 1, sequence

    def _decode(self, context: Any, rows: int) -> Logits:
        if status := llama.llama_decode(context, self._batch):
            raise RuntimeError(f"llama_decode returned {status}")
        return np.ctypeslib.as_array(llama.llama_get_logits(context), (rows, self._vocabulary))
