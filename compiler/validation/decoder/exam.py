"""The exam of a decoder, with its default gates."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, closing, contextmanager
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import onnx_ir as ir

from tensorsmith.adapters import AdapterRecord
from tensorsmith.compiler.trial import trial_decoder, trial_engine
from tensorsmith.compiler.validation.adapters.runners import Switch
from tensorsmith.compiler.validation.decoder import sample
from tensorsmith.compiler.validation.decoder.limits import Probe, check_limits
from tensorsmith.compiler.validation.decoder.passages import Reading, read_passage
from tensorsmith.compiler.validation.decoder.paths import Predictor, choose_stretches, predict, run_paths
from tensorsmith.compiler.validation.decoder.tokens import TokenPair, compare
from tensorsmith.compiler.validation.exam import Exam, Marked
from tensorsmith.compiler.validation.gates import Judge, Judgement, Verdict, lossless_tolerance
from tensorsmith.compiler.validation.measures import Measure
from tensorsmith.decoder import INPUT_IDS, LOGITS, DecoderRecord
from tensorsmith.hashing import hash_bytes
from tensorsmith.progress import Advance, ignore
from tensorsmith.runtime.adapters import Packed, Store
from tensorsmith.runtime.decoding import Decoder
from tensorsmith.runtime.decoding.timing import measure_generation
from tensorsmith.runtime.engine import Engine
from tensorsmith.runtime.executors.base import Executor
from tensorsmith.signature import Array, Batch, Signature

LOSSY_KL = 0.5
LOSSY_SHARE_OF_INFORMATION = 0.6
"""An unsure model is near the uniform distribution, and so is any wrong answer. Its limit shrinks with it."""
LOSSY_AGREEMENT = 0.5
HALF_KL = 0.05
HALF_AGREEMENT = 0.8
ROUTED_KL = 1e-3
STRESSING_WINDOWS, STRESSING_TOKENS = 4, 256
RANKING_TOKENS = 256
TIMED_TOKENS = 16
EXCERPT_TOKENS = 48
FEW_ROWS, FEW_TOKENS = 5, 9


@dataclass(frozen=True)
class DecoderExam(Exam[Predictor]):
    signature: Signature
    record: DecoderRecord
    routed: bool
    """Whether it chooses among experts. Float noise decides some near tie, and that token's logits then differ."""
    reading: Reading
    probes: Sequence[Probe] = ()

    search_seconds = 120.0

    def data(self) -> dict[str, Any]:
        passages = self.reading.passages
        return {
            "description": self.reading.description,
            "sha256": hash_bytes(passage.ids.tobytes() for passage in passages),
            "rows": len(passages),
            "tokens": sum(len(passage.ids) for passage in passages),
            "decoded_tokens": sum(each.end - each.start for each in choose_stretches(passages)),
            "synthetic": self.reading.synthetic,
            "notes": self.reading.notes,
        }

    def shapes(self) -> list[dict[str, int]]:
        return [probe.sizes for probe in self.probes]

    def source_gives_nan(self) -> bool:
        return self.reading.gives_nan

    @contextmanager
    def trial(
        self, model: ir.Model, scratch: Path, target: str = "cpu", *, paged: bool = True
    ) -> Iterator[Predictor]:
        if paged and self.record.pool:
            with trial_decoder(model, self.record, scratch, target) as decoder:
                yield decoder
        else:
            record = replace(self.record, pool=None)
            with (
                trial_engine(model, scratch, target) as executor,
                closing(Decoder(executor, record, {})) as decoder,
            ):
                yield decoder

    @contextmanager
    def trial_with(
        self, model: ir.Model, record: AdapterRecord, adapters: Mapping[str, Packed], scratch: Path
    ) -> Iterator[Switch]:
        with trial_decoder(model, self.record, scratch, adapters=Store(record, adapters)) as decoder:
            yield _Batched(decoder)

    @contextmanager
    def running_on(
        self, executor: Executor, record: AdapterRecord | None, adapters: Mapping[str, Packed]
    ) -> Iterator[Callable[[Batch, str | None], object]]:
        store = Store(record, adapters) if record else None
        with closing(Decoder(executor, self.record, {}, store)) as decoder:
            yield lambda batch, adapter: decoder.run(batch[INPUT_IDS], None, adapter)

    def stressing_batches(self, *, thorough: bool) -> list[Batch]:
        """A language model's largest activations are at a sequence's first token, so the start token leads one."""
        windows = [passage.ids for passage in self.reading.passages]
        random = [run.ids for probe in self.probes for run in probe.runs]
        if not thorough:
            chosen = np.unique(np.linspace(0, len(windows) - 1, STRESSING_WINDOWS, dtype=int))
            windows = [windows[number][:STRESSING_TOKENS] for number in chosen]
            random = [ids[:FEW_TOKENS] for ids in random]
        if self.record.start_token is not None:
            windows.append(np.insert(windows[0][:-1][:FEW_TOKENS], 0, self.record.start_token))
        return [{INPUT_IDS: ids[None].astype(np.int64)} for ids in (*windows, *random)]

    def retake(self, run: Callable[[Batch], Batch], share: float, scratch: Path) -> Self:
        whole = self.reading
        count = min(len(whole.passages), math.ceil(share * len(whole.passages)))
        passages = [
            read_passage(run, whole.passages[number].ids, scratch / f"logits-{number}.npy")
            for number in np.linspace(0, len(whole.passages) - 1, count, dtype=int)
        ]
        part = f"{count} of the {len(whole.passages)} windows of " * (count < len(whole.passages))
        return replace(self, reading=Reading(passages, part + whole.description, whole.synthetic), probes=())

    def excerpt(self) -> Self:
        first = self.reading.passages[0].beginning(EXCERPT_TOKENS)
        return replace(self, reading=replace(self.reading, passages=[first], moved_limits={}))

    def few_rows(self) -> Batch:
        ids = np.concatenate([passage.ids for passage in self.reading.passages[:FEW_ROWS]])
        return {INPUT_IDS: np.resize(ids.astype(np.int64), (FEW_ROWS, min(FEW_TOKENS, self.record.longest)))}

    def mark(self, runner: Predictor, judge: Judge, advance: Advance) -> Marked:
        pairs = run_paths(runner, self.reading.passages, self.record.vocabulary, advance)
        verdicts: list[Verdict] = []
        figures, faults = {}, []
        for path, pair in pairs.items():
            if pair.has_nan:
                whose = "the source model" if self.source_gives_nan() else "the engine"
                faults.append(f"{whose} gives NaN in {path!r}, and NaN never passes")
            elif pair.has_infinity:
                faults.append(f"{path!r} is infinite in only one of the engine and the source")
            figures[path] = self._figures(pair)
            for verdict in judge.verdicts(LOGITS, figures[path], self.defaults(judge)):
                verdict = replace(verdict, output=path)
                limit = self.reading.moved_limits.get(sample.gate_key(verdict, judge.half), verdict.limit)
                verdicts.append(replace(verdict, limit=limit))
        return Marked(Judgement(verdicts, figures, faults))

    def _figures(self, pair: TokenPair) -> dict[str, Measure]:
        figures = pair.distances() | {"kl": pair.kl(), "top1_agreement": pair.top1_agreement()}
        if self.routed:
            figures["median_error"] = pair.median_error()
        # Perplexity says how well a model predicts real text.
        return figures if self.reading.synthetic else figures | pair.perplexities()

    def defaults(self, judge: Judge) -> dict[str, float]:
        facts = np.nan_to_num(np.concatenate([passage.facts for passage in self.reading.passages]).tolist())
        _, _, information, confidence, _ = facts.mean(axis=0).tolist()
        if judge.lossy:
            return {
                "max_kl": min(LOSSY_KL, LOSSY_SHARE_OF_INFORMATION * information + 1e-9),
                # No less often than a token drawn from the source itself would be its best.
                "min_top1_agreement": min(LOSSY_AGREEMENT, confidence),
            }
        if judge.half:
            return {
                "max_kl": HALF_KL * min(1.0, information) + 1e-9,
                "min_top1_agreement": min(HALF_AGREEMENT, confidence),
            }
        tolerance = lossless_tolerance(np.float32, float(facts[:, -1].max()))
        if self.routed:
            return {"max_median_error": tolerance, "max_kl": ROUTED_KL * min(1.0, information) + 1e-9}
        return {"max_abs_error": tolerance}

    def harm(self, runner: Predictor, judge: Judge) -> float:
        tables: list[Array] = []
        for passage in self.reading.passages:
            if (left := RANKING_TOKENS - sum(map(len, tables))) > 0:
                ids = passage.ids[: min(left, RANKING_TOKENS // 2)]
                tables.append(compare(passage, predict(runner, ids, self.record.vocabulary)))
        divergence = TokenPair(tables).kl().value
        return math.inf if math.isnan(divergence) else divergence

    def check_limits(self, runner: Predictor, allowed_error: float) -> list[str]:
        return check_limits(runner, self.probes, self.record.vocabulary, allowed_error, routed=self.routed)

    def time(self, engine: Engine, *, thorough: bool) -> dict[str, Any]:
        batch, prompt = (self.signature.axes[name].opt for name in ("batch", "sequence"))
        # A first token needs a place after the prompt.
        new = max(1, min(TIMED_TOKENS, self.record.longest - prompt))
        timing = asdict(measure_generation(engine, batch, prompt, new, seconds=10.0 if thorough else 0.5))
        return {"latency": timing["first_token"], "generation": timing}

    def encode_sample(
        self,
        judges: Mapping[str, Judge],
        passed: Mapping[str, Marked],
        open_target: Callable[[str], AbstractContextManager[Predictor]],
    ) -> bytes:
        kept = sample.abridge(self.reading)
        for target, whole in passed.items():
            with open_target(target) as engine:
                marked = replace(self, reading=kept).mark(engine, judges[target], ignore)
            kept = sample.move_limits(kept, marked.judgement, whole.judgement, judges[target].half)
        return sample.encode_sample(kept)


@dataclass(frozen=True)
class _Batched:
    """Gives a trial decoder the methods of an engine."""

    decoder: Decoder

    def run(self, batch: Batch, adapters: Sequence[str | None]) -> Batch:
        return {LOGITS: self.decoder.run(batch[INPUT_IDS], None, adapters=adapters)}

    def logits(self, token_ids: list[int], adapter: str | None, *, prefill: int | None = None) -> Array:
        return self.decoder.logits(token_ids, adapter=adapter, prefill=prefill)
