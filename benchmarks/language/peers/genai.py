"""onnxruntime-genai, through its `Generator`."""

from __future__ import annotations

import json
import time
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime_genai as genai  # type: ignore[import-not-found]

from benchmarks.language.contender import Logits, Timing, Tokens


class Peer:
    def __init__(self, folder: Path, threads: int) -> None:
        genai.disable_telemetry_events()
        config = genai.Config(str(folder))
        config.overlay(
            json.dumps({"model": {"decoder": {"session_options": {"intra_op_num_threads": threads}}}})
        )
        self._model = genai.Model(config)
        self._padding = json.loads((folder / "genai_config.json").read_text())["model"]["pad_token_id"]

    def generate(self, prompts: list[Tokens], new_tokens: int) -> Timing:
        longest = max(map(len, prompts))
        padded = np.array([each + [self._padding] * (longest - len(each)) for each in prompts], np.int32)
        generator = self._generator(len(prompts), longest + new_tokens)
        started = time.perf_counter()
        generator.append_tokens(padded)
        generator.generate_next_token()
        first = time.perf_counter()
        for _ in range(new_tokens - 1):
            generator.generate_next_token()
        timing = Timing(first - started, time.perf_counter() - first, len(prompts) * (new_tokens - 1))
        if len(generator.get_sequence(0)) != longest + new_tokens:
            raise RuntimeError("genai stopped early")
        return timing

    def logits(self, tokens: Tokens) -> Logits:
        generator = self._generator(1, len(tokens) + 1)
        generator.append_tokens(np.array([tokens], np.int32))
        return np.array(generator.get_output("logits")[0], np.float32)

    def _generator(self, batch: int, length: int) -> Any:
        """Its cache is no longer than it needs to be, and is allocated before the clock starts."""
        parameters = genai.GeneratorParams(self._model)
        parameters.set_search_options(
            batch_size=batch,
            min_length=length,
            max_length=length,
            do_sample=False,
            past_present_share_buffer=True,
        )
        return genai.Generator(self._model, parameters)
