"""Runs both engines on this machine and on the same inputs: how far their answers differ, and their times."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Sequence

import numpy as np

from tensorsmith.artifact import SAMPLE
from tensorsmith.compiler.comparing.figures import DIFFERENCE, LATENCY, Figure
from tensorsmith.compiler.comparing.sides import Side
from tensorsmith.compiler.validation import sample
from tensorsmith.compiler.validation.decoder import sample as decoder_sample
from tensorsmith.compiler.validation.gates import layout_mismatch
from tensorsmith.compiler.validation.measures import OutputPair
from tensorsmith.decoder import INPUT_IDS
from tensorsmith.errors import InputError, RunError
from tensorsmith.progress import Progress
from tensorsmith.runtime.decoding.timing import measure_generation
from tensorsmith.runtime.engine import Engine
from tensorsmith.runtime.loading import load
from tensorsmith.runtime.timing import measure, timing_batches
from tensorsmith.signature import Batch
from tensorsmith.synthetic import synthetic_batch

OPTIONS = (LATENCY, DIFFERENCE)
ROUNDS, ROUND_SECONDS, MOST_RUNS, NEW_TOKENS = 7, 0.3, 200, 16

Timer = Callable[[Engine], dict[str, float]]


def side_by_side(target: str, a: Side, b: Side, progress: Progress) -> list[Figure]:
    batches = _inputs(a)
    with load(a.folder, target) as first, load(b.folder, target) as second:
        expected = [first.run(batch) for batch in batches]
        try:
            actual = [second.run(batch) for batch in batches]
        except InputError as error:
            raise InputError(
                f"B does not take A's inputs, so they cannot be run side by side: {error}"
            ) from None
        found = [_difference(target, spec.name, expected, actual) for spec in a.manifest.signature.outputs]
        timer = (
            _decoder_timer(a)
            if a.manifest.decoder and b.manifest.decoder
            else _batch_timer(a, first, batches)
        )
        rounds = []
        with progress.stage(f"Time {target}", ROUNDS) as advance:
            # They take turns, so that what else the machine does falls on both.
            for _ in range(ROUNDS):
                rounds.append((timer(first), timer(second)))
                advance(1)
    for name in rounds[0][0]:
        x, y = (statistics.median(times[side][name] for times in rounds) for side in (0, 1))
        found.append(Figure(target, name, x, y, "ms", LATENCY))
    return found


def _inputs(side: Side) -> list[Batch]:
    """The artifact's sample or, where it keeps none, a seeded synthetic batch."""
    signature, path = side.manifest.signature, side.folder / SAMPLE
    if SAMPLE not in side.manifest.files:
        batch = synthetic_batch(signature)
        return [{INPUT_IDS: batch[INPUT_IDS]} if side.manifest.decoder else batch]
    if side.manifest.decoder:
        return [{INPUT_IDS: each.ids[None]} for each in decoder_sample.read_sample(path).passages]
    return [case.inputs for case in sample.read_sample(signature, path).cases]


def _difference(target: str, output: str, expected: Sequence[Batch], actual: Sequence[Batch]) -> Figure:
    """An output that B lacks, or has in another shape, is infinitely far."""
    distance = np.inf
    if output in actual[0]:
        ours, theirs = ([each[output] for each in answers] for answers in (expected, actual))
        if not any(map(layout_mismatch, ours, theirs)):
            distance = OutputPair(ours, theirs, None).max_abs_error().value
    return Figure(target, f"Distance from A's {output}", 0.0, float(distance), "", DIFFERENCE)


def _batch_timer(side: Side, engine: Engine, fallback: list[Batch]) -> Timer:
    """At A's `opt` shapes or, for a model that refuses synthetic inputs, on its sample."""
    batches = timing_batches(side.manifest.signature)
    try:
        engine.run(batches[0])
    except (InputError, RunError):
        batches = fallback[:1]
    return lambda each: {
        "Latency p50": measure(each.run, batches, 1, seconds=ROUND_SECONDS, most_runs=MOST_RUNS).p50_ms
    }


def _decoder_timer(side: Side) -> Timer:
    batch, prompt = (side.manifest.signature.axes[name].opt for name in ("batch", "sequence"))

    def timed(engine: Engine) -> dict[str, float]:
        timing = measure_generation(engine, batch, prompt, NEW_TOKENS, ROUND_SECONDS)
        step = (
            1000 * timing.batch / timing.decode_tokens_per_second if timing.decode_tokens_per_second else 0.0
        )
        return {"First token p50": timing.first_token.p50_ms, "Decode step": step}

    return timed
