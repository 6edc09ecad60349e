"""A Hugging Face causal language model, from the hub or from a folder."""

from __future__ import annotations

import json
from typing import Any

import onnx_ir as ir

from tensorsmith.compiler.export.as_decoder.refusal import Refusal
from tensorsmith.compiler.export.bounds import Bounds
from tensorsmith.compiler.export.causal_lm.independence import OWN_ATTENTION, find_own_attention
from tensorsmith.compiler.export.causal_lm.interception import refusal
from tensorsmith.compiler.export.causal_lm.positions import find_context
from tensorsmith.compiler.export.causal_lm.text import read_text_files, special_tokens, token_ids
from tensorsmith.compiler.export.example import Limits
from tensorsmith.compiler.export.failures import blaming
from tensorsmith.compiler.export.hf_files import ModelFiles
from tensorsmith.compiler.export.hf_preprocessing import load_tokenizer
from tensorsmith.compiler.export.hf_source import HuggingFaceSource
from tensorsmith.compiler.recipe import RecipeFile
from tensorsmith.decoder import INPUT_IDS, LOGITS, DecoderRecord
from tensorsmith.errors import InputError, ModelError, RunError
from tensorsmith.signature import Axis, TensorSpec

USUAL_LENGTH, LONGEST = 64, 512
EXTRA_OUTPUTS = ("use_cache", "output_attentions", "output_hidden_states", "output_router_logits")


class CausalLMSource(HuggingFaceSource):
    decoder: DecoderRecord

    def prepare(self, model: Any, files: ModelFiles, file: RecipeFile) -> None:
        # transformers passes over a file that it cannot parse, and the stop tokens would be lost with it.
        if (path := files.find("generation_config.json")) is not None:
            with blaming(f"reading {path}"):
                json.loads(path.read_bytes())
        for config in (model.config, model.config.get_text_config()):
            for option in EXTRA_OUTPUTS:
                if getattr(config, option, False):
                    setattr(config, option, False)
        model.register_forward_hook(lambda module, args, result: {LOGITS: result.logits})
        context, reason = find_context(model)
        if reason:
            self.notes.append(f"Sequences are limited to {context} tokens, since {reason}.")
        self.default_axes = {
            "batch": Axis(1, 1, 8),
            "sequence": Axis(1, min(USUAL_LENGTH, context), min(LONGEST, context)),
        }
        limits = {"batch": Limits(opt=2), "sequence": Limits(opt=5, max=context)}
        self.adopt(model, [TensorSpec(INPUT_IDS, "int64", ("batch", "sequence"))], limits)
        vocabulary = self._example.outputs[LOGITS].shape[-1]
        tokenizer = load_tokenizer(files)
        self.text_files, notes = read_text_files(tokenizer)
        self.notes += notes
        self.decoder = DecoderRecord(
            vocabulary=vocabulary,
            context=context,
            context_reason=reason,
            stop_tokens=token_ids("eos_token_id", model, tokenizer, vocabulary),
            start_token=next(iter(token_ids("bos_token_id", model, tokenizer, vocabulary)), None),
            special_tokens=special_tokens(tokenizer),
            text_files=list(self.text_files),
        )

    def _trace(self) -> tuple[ir.Model, Bounds]:
        # Importing the exporter takes seconds, which a reused export does not pay.
        from tensorsmith.compiler.export.causal_lm.step import observe_sample, trace_step
        from tensorsmith.compiler.export.causal_lm.written_out import step_from_graph

        model = self._open().model
        seen = observe_sample(model, self.decoder)
        if (attention := find_own_attention(model, seen)) is None:
            return trace_step(model, self.decoder, seen), {}
        try:
            return step_from_graph(super()._trace()[0], self.decoder, self), {}
        except (Refusal, ModelError, InputError, RunError) as cause:
            raise refusal(model, attention, f"{OWN_ATTENTION}. In its graph, {cause}") from cause
