"""Windows that need no file: text that a decoder writes itself, and random ids."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, closing, suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tensorsmith.compiler.cache import cached
from tensorsmith.compiler.data.windows import openings
from tensorsmith.compiler.data.windows.loading import CALIBRATION_TOKENS, Windows, validation_tokens
from tensorsmith.compiler.data.windows.pools import Encoder
from tensorsmith.decoder import CHAT_TEMPLATE, TOKENIZER, DecoderRecord
from tensorsmith.errors import RunError, TensorsmithError
from tensorsmith.hashing import hash_file, hash_json
from tensorsmith.progress import Advance, Progress
from tensorsmith.runtime.decoding import Decoder
from tensorsmith.runtime.decoding.chat import ChatTemplate
from tensorsmith.signature import Array
from tensorsmith.version import VERSION

WIDTH = 256
"""Shorter than a file's windows: a sampled text keeps to its subject, so more starts give more variety."""
AT_ONCE = 32
SYNTHETIC_WINDOWS = 8
CALIBRATION_SEED, VALIDATION_SEED = 0, 1
NO_DATA = "since the recipe has no validation data"


@dataclass(frozen=True)
class Author:
    """A decoder that is opened only if its text is not in the cache."""

    open: Callable[[], AbstractContextManager[Decoder]]
    key: str
    """A hash of its weights and their meaning."""
    record: DecoderRecord
    text_files: Mapping[str, bytes]

    @property
    def width(self) -> int:
        return min(WIDTH, self.record.longest)


def generate_windows(author: Author, samples: int | None, progress: Progress) -> Windows:
    """Calibration data, of `samples` windows or the default size."""
    count = samples or -(-CALIBRATION_TOKENS // author.width)
    with progress.stage("Generate the calibration text", count) as advance:
        sequences = _write(author, count, CALIBRATION_SEED, advance)
    size = f"{sum(map(len, sequences)):,} tokens in {count:,} window{'s' * (count > 1)}"
    return Windows(sequences, f"{size} that the model wrote itself, sampled with seed {CALIBRATION_SEED}")


def synthetic_windows(author: Author, progress: Progress, *, lossy: bool) -> Windows:
    """Validation data where there is none. Random ids show a wrong graph, but not how rounding treats text."""
    count = min(SYNTHETIC_WINDOWS, -(-validation_tokens(author.record) // author.width))
    notes = []
    if lossy:
        try:
            with progress.stage("Generate the validation text", count) as advance:
                sequences = _write(author, count, VALIDATION_SEED, advance)
            description = f"seeded synthetic text that the model wrote before it was quantized, {NO_DATA}"
            return Windows(sequences, description, synthetic=True)
        except RunError as error:
            # The gates then tell whether the source or a pass is at fault.
            notes.append(f"the model could not write text to be validated on: {error}")
    ids = np.random.default_rng(VALIDATION_SEED).integers(0, author.record.vocabulary, (count, author.width))
    return Windows(list(ids), f"seeded synthetic inputs (random ids), {NO_DATA}", notes=notes, synthetic=True)


def _write(author: Author, count: int, seed: int, advance: Advance) -> list[Array]:
    rng = np.random.default_rng(seed)
    starts = _starts(author, rng)
    prompts = [starts[index % len(starts)] for index in range(count)]
    seeds = rng.integers(0, 2**62, count).tolist()

    def make(folder: Path) -> None:
        rows = []
        with author.open() as decoder:
            for first in range(0, count, AT_ONCE):
                group = prompts[first : first + AT_ONCE]
                done = decoder.generate(
                    group,
                    [author.width - len(prompt) for prompt in group],
                    temperature=1.0,
                    seed=seeds[first : first + AT_ONCE],
                    ignore_eos=True,
                    cache_prefix=False,
                )
                rows += [[*prompt, *each.token_ids] for prompt, each in zip(group, done, strict=True)]
                advance(len(group))
        np.save(folder / "ids.npy", np.array(rows, np.int64))

    key = hash_json([author.key, prompts, seeds, author.width, hash_file(Path(__file__)), VERSION])
    folder, _ = cached("generated", key, make)
    return list(np.load(folder / "ids.npy", allow_pickle=False))


def _starts(author: Author, rng: np.random.Generator) -> list[list[int]]:
    """Openings of prose and of chats in a random order or, without a tokenizer, random tokens."""
    record = author.record
    if TOKENIZER in author.text_files:
        encode = Encoder(author.text_files[TOKENIZER])
        starts = [encode.started(encode(text)).tolist() for text in (*openings.PROSE, *_questions(author))]
        starts = [ids[: max(1, author.width // 2)] for ids in starts if ids and max(ids) < record.vocabulary]
        if starts:
            return [starts[index] for index in rng.permutation(len(starts))]
    first = [] if record.start_token is None else [record.start_token]
    return [[*first, token][: author.width] for token in rng.permutation(record.vocabulary)[:1024].tolist()]


def _questions(author: Author) -> list[str]:
    source = author.text_files.get(CHAT_TEMPLATE)
    # A template that reads the clock would give other text tomorrow.
    if source and b"strftime_now" not in source:
        with suppress(TensorsmithError), closing(ChatTemplate(source, author.record.special_tokens)) as chat:
            return [
                chat.render([{"role": "user", "content": text}], {"add_generation_prompt": True})
                for text in openings.QUESTIONS
            ]
    return [f"Question: {text}\nAnswer:" for text in openings.QUESTIONS]
