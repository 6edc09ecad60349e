"""What a decoder has done since it was loaded."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(slots=True)
class Counters:
    requests: int = 0
    prompt_tokens: int = 0
    generated_tokens: int = 0
    cached_tokens: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0
    steps: int = 0
    preemptions: int = 0
    cancellations: int = 0
    failures: int = 0
    blocks_peak: int = 0
    kv_waste: float = 0.0
    """The share of slots in blocks in use that hold no token, as a mean over steps."""
