"""A `torch` or `onnx` source, seen as a decoder."""

from __future__ import annotations

import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np
import onnx_ir as ir

from tensorsmith.compiler.adapters.files import AdapterFiles
from tensorsmith.compiler.export.as_decoder.companions import Companions, read_companions
from tensorsmith.compiler.export.as_decoder.ports import find_ports
from tensorsmith.compiler.export.as_decoder.positions import Limit
from tensorsmith.compiler.export.as_decoder.probe import SHORT_LENGTHS, blank
from tensorsmith.compiler.export.as_decoder.proof import prove, sequence_logits
from tensorsmith.compiler.export.as_decoder.refusal import Refusal
from tensorsmith.compiler.export.as_decoder.step import make_step
from tensorsmith.compiler.export.source import Mix, Source
from tensorsmith.compiler.recipe import AxisSection, RecipeFile
from tensorsmith.decoder import INPUT_IDS, LOGITS, DecoderRecord
from tensorsmith.errors import InputError, ModelError, RecipeError, RunError
from tensorsmith.hashing import hash_file, hash_json
from tensorsmith.progress import Progress
from tensorsmith.runtime.adapters.originals import Originals
from tensorsmith.signature import Batch

USUAL_CONTEXT = 2048
INSTEAD = {
    "onnx": "Compile the original with the `hf` or `torch` source, or remove page_kv",
    "torch": "Use the `hf` source for a transformers model. Otherwise have this `torch` source take token ids and "
    "mix them only with a causal scaled_dot_product_attention, or remove page_kv",
}


class DecoderSource(Source):
    """The model is rewritten as it is opened, since its vocabulary and its context are found on the way."""

    decoder: DecoderRecord

    def __init__(self, inner: Source, file: RecipeFile, progress: Progress) -> None:
        self._inner, path = inner, file.recipe.model.onnx
        self.framework, self.versions, self.default_axes = inner.framework, inner.versions, {}
        beside = Companions() if path is None else read_companions(file.resolve(path).parent)
        digests = {file.portable(each): hash_file(each) for each in beside.paths}
        self.hashes, self.text_files = inner.hashes | digests, beside.text_files
        model = inner.export()
        self.notes = list(inner.notes)
        try:
            with progress.stage("Make a decoder"), tempfile.TemporaryDirectory() as scratch:
                self._convert(model, file, beside, Path(scratch))
        except (Refusal, ModelError, InputError, RunError) as cause:
            instead = INSTEAD["torch" if path is None else "onnx"]
            raise RecipeError(
                f"page_kv cannot make a decoder of this model: {cause}. {instead}", key=("passes", "page_kv")
            ) from None
        self.key = hash_json([inner.key, list(digests.values()), self.decoder.context])

    def export(self) -> ir.Model:
        return self._step.model.clone()

    def run(self, batch: Batch) -> Batch:
        with self.runner() as run:
            return run(batch)

    @contextmanager
    def runner(self) -> Iterator[Callable[[Batch], Batch]]:
        with self._inner.runner() as run:
            yield partial(self._run_rows, run)

    @contextmanager
    def with_adapters(self, adapters: Sequence[AdapterFiles]) -> Iterator[Mix]:
        with self._inner.with_adapters(adapters) as mix:
            yield lambda batch, shares: self._run_rows(partial(mix, shares=shares), batch)

    def fingerprints(self) -> Originals:
        return self._inner.fingerprints()

    def _run_rows(self, run: Callable[[Batch], Batch], batch: Batch) -> Batch:
        """Row by row, since the model's batch may be fixed at 1."""
        rows = [run(self._ports.feeds(ids))[self._ports.logits] for ids in batch[INPUT_IDS]]
        return {LOGITS: np.concatenate(rows).astype(np.float32, copy=False)}

    def close(self) -> None:
        self._inner.close()

    def _convert(self, model: ir.Model, file: RecipeFile, beside: Companions, scratch: Path) -> None:
        self._ports = ports = find_ports(model.graph)
        self.axis_names = ports.axis_names
        vocabulary, axis = self._find_vocabulary(), str(ports.ids.shape[1])
        axes = file.recipe.axes
        stated = axes.get(axis) or axes.get("sequence") or AxisSection()
        usual = max(beside.context or USUAL_CONTEXT, stated.min or 0, stated.opt or 0, stated.max or 0)
        highest = self._inner.bounds.get(axis, (0, None))[1]
        self._step = step = make_step(
            model,
            ports,
            from_onnx=file.recipe.model.onnx is not None,
            vocabulary=vocabulary,
            usual=usual,
            bound=Limit(highest, "its export holds no further") if highest else None,
            scratch=scratch,
        )
        prove(step, self, vocabulary, scratch)
        self.decoder = DecoderRecord(
            vocabulary=vocabulary,
            context=step.context.tokens,
            context_reason=step.context.reason,
            stop_tokens=beside.token_ids("eos_token", vocabulary),
            start_token=next(iter(beside.token_ids("bos_token", vocabulary)), None),
            special_tokens=beside.special_tokens,
            text_files=list(self.text_files),
        )
        why = (
            f", since {step.context.reason}"
            if step.context.reason
            else ". A higher `max` under `axes` raises it"
        )
        self.notes.append(f"The context is {step.context.tokens} tokens{why}.")
        if others := [str(value.name) for value in model.graph.outputs if value.name != ports.logits]:
            self.notes.append(
                f"The output {ports.logits} is the logits. A decoder omits {', '.join(others)}."
            )
        if not step.picks_early:
            self.notes.append("No output head was found, so a step computes logits for all of its tokens.")

    def _find_vocabulary(self) -> int:
        shapes = {length: sequence_logits(self, blank(length)).shape for length in SHORT_LENGTHS}
        for length, shape in shapes.items():
            if shape != (length, shapes[SHORT_LENGTHS[0]][1]):
                raise Refusal(
                    f"for {length} tokens its output {self._ports.logits!r} has the shape {[1, *shape]}, "
                    "and not a row of logits for each token"
                )
        return int(shape[1])
