"""The gauge of a decoder."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx_ir as ir

from tensorsmith.compiler.auto.gauges import Gauge, Reading, margins
from tensorsmith.compiler.auto.gauges.margins import Strain
from tensorsmith.compiler.auto.probing import Run
from tensorsmith.compiler.data.windows.loading import validation_tokens
from tensorsmith.compiler.validation.decoder import passages
from tensorsmith.compiler.validation.decoder.exam import DecoderExam
from tensorsmith.compiler.validation.decoder.paths import predict
from tensorsmith.compiler.validation.decoder.tokens import TokenPair, compare
from tensorsmith.compiler.validation.gates import Judge
from tensorsmith.decoder import INPUT_IDS, LOGIT_ROWS, LOGITS, POSITIONS, DecoderRecord
from tensorsmith.errors import DataError
from tensorsmith.signature import Array, Batch

SAMPLE_TOKENS, SAMPLE_WINDOW = 192, 96


def step_of(windows: Sequence[Array]) -> Batch:
    """A feed of the graph without a pool, which asks for every token's logits."""
    ids = np.concatenate(windows)
    positions = np.concatenate([np.arange(len(each), dtype=np.int64) for each in windows])
    return {INPUT_IDS: ids, POSITIONS: positions, LOGIT_ROWS: np.arange(len(ids), dtype=np.int64)}


def windows_of(step: Batch) -> list[Array]:
    return np.split(step[INPUT_IDS], np.flatnonzero(step[POSITIONS] == 0)[1:])


class DecoderGauge(Gauge):
    measure = "KL"

    def __init__(
        self, judge: Judge, held: Sequence[Batch], judged: int, record: DecoderRecord, scratch: Path
    ) -> None:
        self._judge, self._judged, self._scratch = judge, judged, scratch
        windows = [window for step in held for window in windows_of(step)]
        self._windows = _first(windows, validation_tokens(record))
        self.sample = [step_of(_first([each[:SAMPLE_WINDOW] for each in windows], SAMPLE_TOKENS))]
        self._exam = DecoderExam(judge.signature, record, False, passages.Reading([], "calibration data"))
        self._chances: tuple[Array, Array] | None = None

    def distance(self, exact: list[Batch], found: list[Batch]) -> float:
        """KL to second order: half the variance of the logits' change, under the float model's distribution."""
        logits = exact[0][LOGITS]
        if self._chances is None or self._chances[0] is not logits:
            self._chances = logits, np.exp(logits - passages.log_total(logits)[:, None])
        chances = self._chances[1]
        with np.errstate(invalid="ignore"):
            change = np.where(chances > 0, found[0][LOGITS] - logits, np.float32(0))
        change -= np.einsum("ij,ij->i", chances, change)[:, None]
        return float(np.einsum("ij,ij,ij->i", chances, change, change).mean() / 2)

    def record(self, run: Run) -> None:
        def whole(batch: Batch) -> Batch:
            return {LOGITS: run(step_of([batch[INPUT_IDS][0]]))[LOGITS][None]}

        read = [
            passages.read_passage(whole, ids, self._scratch / f"held-{number}.npy")
            for number, ids in enumerate(self._windows)
        ]
        self._exam = replace(self._exam, reading=replace(self._exam.reading, passages=read))
        if self._exam.source_gives_nan():
            raise DataError("the model gives NaN on the calibration data. Check its weights")

    def read_run(self, run: Run) -> Reading:
        return self._read(lambda ids: run(step_of([ids]))[LOGITS])

    def read_model(self, model: ir.Model) -> Reading:
        with self._exam.trial(model, self._scratch) as predictor:
            return self._read(lambda ids: predict(predictor, ids, self._exam.record.vocabulary))

    def _read(self, logits: Callable[[Array], Array]) -> Reading:
        pair = TokenPair([compare(each, logits(each.ids)) for each in self._exam.reading.passages])
        return Reading(margins.ratio(pair.kl().value, 1), list(self._strains(pair)))

    def _strains(self, pair: TokenPair) -> Iterator[Strain]:
        if pair.has_nan or pair.has_infinity:
            yield Strain("it gives NaN or infinity", LOGITS, margins.UNBOUNDED)
            return
        tokens = sum(map(len, self._windows))
        figures = pair.distances() | {"kl": pair.kl(), "top1_agreement": pair.top1_agreement()}
        figures |= pair.perplexities()
        for verdict in self._judge.verdicts(LOGITS, figures, self._exam.defaults(self._judge)):
            if verdict.gate == "min_top1_agreement":
                strain = margins.of_rate(1 - verdict.measure.value, 1 - verdict.limit, self._judged)
            elif verdict.gate == "max_metric_drop":
                # The loss rises by KL on average, and on one token varies by the root of twice that.
                perplexity, kl = figures["source_perplexity"].value, figures["kl"].value
                mean = max(perplexity * math.expm1(min(kl, 50)), verdict.measure.value)
                strain = margins.of_drop(mean, perplexity * math.sqrt(2 * kl / self._judged), verdict.limit)
            else:
                strain = margins.of_distance(verdict, self._judged / tokens).ratio
            yield Strain(verdict.gate, LOGITS, strain)


def _first(windows: Sequence[Array], tokens: int) -> list[Array]:
    before = np.cumsum([0, *map(len, windows)])
    return [window for window, start in zip(windows, before, strict=False) if start < tokens]
