"""Runs a rewritten step against its source, before anything relies on it."""

from __future__ import annotations

from pathlib import Path

import numpy as np

from tensorsmith.compiler.export.as_decoder.refusal import Refusal
from tensorsmith.compiler.export.as_decoder.step import Step
from tensorsmith.compiler.export.source import Source
from tensorsmith.compiler.trial import trial_engine
from tensorsmith.decoder import INPUT_IDS, LOGIT_ROWS, LOGITS, POSITIONS
from tensorsmith.errors import InputError, RunError
from tensorsmith.signature import Array

TOLERANCE = 1e-4
"""Of the largest logit."""
LONGEST = 160
"""The longest sequence that is run. A shorter context is filled, so the step then has more tokens than that."""


def sequence_logits(source: Source, ids: Array) -> Array:
    return np.asarray(source.run({INPUT_IDS: ids[None]})[LOGITS][0])


def prove(step: Step, source: Source, vocabulary: int, scratch: Path) -> None:
    random = np.random.default_rng(1)
    lengths = [min(length, step.context.tokens) for length in (1, 7, LONGEST, 2, 19)]
    sequences = [random.integers(0, vocabulary, length) for length in lengths]
    sequences[1][[0, -1]] = vocabulary - 1, 0
    answers = [sequence_logits(source, ids) for ids in sequences]
    with trial_engine(step.model, scratch) as engine:

        def compare(chosen: list[int], failure: str) -> None:
            expected = np.concatenate([answers[index] for index in chosen])
            rows = random.permutation(len(expected))[: max(1, len(expected) - 1)]
            feeds = {
                INPUT_IDS: np.concatenate([sequences[index] for index in chosen]),
                POSITIONS: np.concatenate([np.arange(lengths[index]) for index in chosen]),
                LOGIT_ROWS: rows,
            }
            try:
                found = engine.run(feeds)[LOGITS]
            except (InputError, RunError) as error:
                raise Refusal(f"{failure} ({error})") from None
            # Models rule tokens out with huge negative logits, which say nothing about the others' size.
            peak = np.abs(expected[np.abs(expected) < 1e4]).max(initial=0)
            if not np.allclose(found, expected[rows], TOLERANCE, TOLERANCE * peak):
                raise Refusal(
                    f"{failure} (logits differ by up to {np.abs(found - expected[rows]).max():.2g})"
                )

        for index in (1, 0, 2):
            compare(
                [index], f"with causal attention it does not give its own answer for {lengths[index]} tokens"
            )
        compare(
            [2, 0, 1, 3, 0, 4],
            "it mixes tokens outside its attention, so that sequences which share a step change each other",
        )
