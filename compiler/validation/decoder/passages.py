"""The source's logits on windows of text. They are kept on disk, and read a few rows at a time."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from tensorsmith.compiler.data.windows import Windows
from tensorsmith.compiler.export.source import Source
from tensorsmith.decoder import INPUT_IDS, LOGITS
from tensorsmith.progress import Progress
from tensorsmith.signature import Array, Batch
from tensorsmith.units import format_bytes

MOST_LOGIT_BYTES = 4 << 30
CHUNK_LOGITS = 1 << 17
FACTS = np.dtype([(name, np.float64) for name in ("log_total", "loss", "information", "confidence", "peak")])
"""Of each token's logits: their log-sum-exp, the next token's negative log-probability, their KL divergence from
the uniform distribution, the best token's probability, and their largest magnitude."""


@dataclass(frozen=True)
class Passage:
    ids: Array
    facts: Array
    stored: Path | Array
    """float32 [tokens, vocabulary] in a .npy file, or [tokens, kept] for `columns`."""
    columns: Array | None = None
    """Where only the highest logits are kept, their tokens."""

    def logits(self) -> Array:
        """Mapped anew each time, so that the pages that were read leave with the array."""
        logits: Array = np.load(self.stored, mmap_mode="r") if isinstance(self.stored, Path) else self.stored
        return np.asarray(logits)

    def beginning(self, tokens: int) -> Passage:
        columns = None if self.columns is None else self.columns[:tokens]
        return Passage(self.ids[:tokens], self.facts[:tokens], self.logits()[:tokens], columns)

    def abridged(self, tokens: int, kept: int) -> Passage:
        """The first `tokens`, with the `kept` highest logits of each."""
        logits = self.logits()[:tokens]
        columns = np.stack([np.sort(np.argsort(-row, kind="stable")[:kept]) for row in logits]).astype(
            np.int32
        )
        return Passage(
            self.ids[:tokens], self.facts[:tokens], np.take_along_axis(logits, columns, 1), columns
        )


@dataclass(frozen=True)
class Reading:
    """All that the source read."""

    passages: list[Passage]
    description: str
    synthetic: bool = False
    notes: list[str] = field(default_factory=list)
    moved_limits: dict[str, float] = field(default_factory=dict)
    """For a sample, the limits that differ on it, by `sample.gate_key`."""

    @property
    def gives_nan(self) -> bool:
        return any(np.isnan(passage.facts["log_total"]).any() for passage in self.passages)


def record_reading(source: Source, windows: Windows, scratch: Path, progress: Progress) -> Reading:
    passages: list[Passage] = []
    description, size = windows.description, 0
    with progress.stage(f"Run the source in {source.framework}", len(windows.sequences)) as advance:
        for number, ids in enumerate(windows.sequences):
            if size >= MOST_LOGIT_BYTES:
                kept = f"whose logits fill the {format_bytes(MOST_LOGIT_BYTES)} kept"
                description = f"the first {number:,} windows ({kept}) of {description}"
                break
            passages.append(read_passage(source.run, ids, scratch / f"logits-{number}.npy"))
            size += passages[-1].logits().nbytes
            advance(1)
    reading = Reading(passages, description, windows.synthetic, windows.notes)
    if reading.gives_nan:
        return replace(
            reading, notes=[*reading.notes, f"the source model itself gives NaN in {LOGITS!r} on this text"]
        )
    return reading


def read_passage(run: Callable[[Batch], Batch], ids: Array, path: Path) -> Passage:
    logits = run({INPUT_IDS: ids[None]})[LOGITS][0]
    # NumPy's own writing hides the error number of a full disk.
    with path.open("wb") as file:
        np.lib.format.write_array_header_1_0(
            file, {"descr": "<f4", "fortran_order": False, "shape": logits.shape}
        )
        file.write(np.ascontiguousarray(logits, "<f4").data)
    return Passage(ids, _facts(ids, logits), path)


def chunks(start: int, end: int, vocabulary: int) -> Iterator[slice]:
    """Runs of rows whose float64 copies stay in the CPU's cache."""
    size = max(1, CHUNK_LOGITS // vocabulary)
    return (slice(first, min(first + size, end)) for first in range(start, end, size))


def log_total(logits: Array) -> Array:
    highest = logits.max(axis=1)
    total: Array = highest + np.log(np.exp(logits - highest[:, None]).sum(axis=1))
    return total


def next_logits(ids: Array, rows: slice, logits: Array) -> Array:
    """Each row's logit for the token after it. The last token has none, and gets its own."""
    following = ids[np.minimum(np.arange(rows.start, rows.stop) + 1, len(ids) - 1)]
    chosen: Array = logits[np.arange(len(logits)), following]
    return chosen


def _facts(ids: Array, logits: Array) -> Array:
    facts = np.zeros(len(ids), FACTS)
    with np.errstate(all="ignore"):
        for rows in chunks(0, len(ids), logits.shape[1]):
            part, own = logits[rows].astype(np.float64), facts[rows]
            own["log_total"] = log_total(part)
            own["loss"] = own["log_total"] - next_logits(ids, rows, part)
            chances = np.exp(part - own["log_total"][:, None])
            # A token that the model rules out, with minus infinity or its stand-in, has no size.
            part[chances == 0] = 0
            own["information"] = (
                np.einsum("ij,ij->i", chances, part) - own["log_total"] + np.log(part.shape[1])
            )
            own["confidence"] = chances.max(axis=1)
            own["peak"] = np.abs(part).max(axis=1)
    return facts
