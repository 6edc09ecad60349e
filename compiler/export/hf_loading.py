"""Loads a Hugging Face model as the class for its task, with every weight accounted for."""

from __future__ import annotations

import json
from typing import Any

import torch
import transformers
from transformers.models.auto import modeling_auto

from tensorsmith.compiler.adapters.files import AdapterFiles
from tensorsmith.compiler.export.failures import blaming
from tensorsmith.compiler.export.hf_files import ModelFiles
from tensorsmith.compiler.export.weights import listing, read_weights
from tensorsmith.errors import ModelError
from tensorsmith.runtime.adapters.keys import PEFT_PREFIX

UNUSED_HEADS = frozenset(
    {
        "pooler",
        "cls",
        "lm_head",
        "vocab_transform",
        "vocab_layer_norm",
        "vocab_projector",
        "discriminator_predictions",
    }
)
"""Parts that pretraining leaves in a checkpoint, and that a model for another task does not have."""


def load_config(files: ModelFiles, merged: AdapterFiles | None = None) -> Any:
    with blaming(f"reading {files.config}"):
        written = json.loads(files.config.read_bytes())
        needs_code = "auto_map" in written and written.get("model_type") not in transformers.CONFIG_MAPPING
        config = (
            None
            if needs_code
            else transformers.AutoConfig.from_pretrained(files.location, trust_remote_code=False)
        )
    if config is None:
        raise ModelError(
            f"{files.written} needs code from its own repository, which tensorsmith never runs. "
            "Build it in a Python file of yours, and name that as `model.torch`"
        )
    if merged and not is_decoder(config):
        from tensorsmith.compiler.export.lora.heads import adopt_task

        adopt_task(config, merged)
    if kind := _unsupported_kind(config):
        raise ModelError(
            f"{files.written} is {kind} ({config.model_type}), which is not supported in this version. "
            "Encoders, vision models and causal language models are"
        )
    if getattr(config, "quantization_config", None):
        raise ModelError(
            f"{files.written} is already quantized. Name the float model, and use `passes.quantize`"
        )
    return config


def load_model(files: ModelFiles, config: Any, merged: AdapterFiles | None = None) -> tuple[Any, list[str]]:
    """The model in float32, and notes on how it was read."""
    notes = []
    if (stored := str(config.dtype or "float32").removeprefix("torch.")) != "float32":
        notes.append(f"The model's {stored} weights are computed in float32.")
    named = (config.architectures or [None])[0]
    decodes = is_decoder(config)
    usual = transformers.AutoModelForCausalLM if decodes else transformers.AutoModel
    # Only the eager forms are the whole model: SDPA, for one, leaves out a soft cap.
    eager = {"attn_implementation": "eager", "experts_implementation": "eager"} if decodes else {}
    with blaming(f"loading {files.written}"):
        kind: Any = getattr(transformers, named, None) if named else usual
        if kind is None:
            kind = usual
            instead = f"its language model for {config.model_type}" if decodes else "the base model"
            notes.append(f"transformers has no class {named}, so {instead} is compiled.")
        model, report = kind.from_pretrained(
            files.location,
            config=config,
            dtype=torch.float32,
            trust_remote_code=False,
            output_loading_info=True,
            ignore_mismatched_sizes=True,
            **eager,
        )
    unused = {key for key in report["unexpected_keys"] if UNUSED_HEADS & set(key.split(".")[:2])}
    brought = set()
    if merged:
        with merged.at_fault():
            brought = {key.removeprefix(PEFT_PREFIX) for key in read_weights(merged.weights)}
    faults = {
        "missing from the checkpoint, which would be random": set(report["missing_keys"]) - brought,
        "of the wrong shape": [name for name, *_ in report["mismatched_keys"] if name not in brought],
        "not in the model": set(report["unexpected_keys"]) - unused,
    }
    if any(faults.values()):
        found = "; ".join(f"{fault}: {listing(names)}" for fault, names in faults.items() if names)
        raise ModelError(
            f"the checkpoint of {files.written} does not fit {type(model).__name__}. Weights {found}. "
            "Check `architectures` and the sizes in config.json"
        )
    if unused:
        notes.append(
            f"{type(model).__name__} does not use these weights of the checkpoint: {listing(unused)}."
        )
    # A config may ask for tuples, whose outputs would have no names.
    model.config.return_dict = True
    return model, notes


def is_decoder(config: Any) -> bool:
    causal = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    # Encoders that can be turned into decoders are in both lists.
    only_causal = (
        config.model_type in causal
        and config.model_type not in modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES
    )
    generates = any(name in causal.values() for name in config.architectures or ())
    return only_causal or generates or bool(getattr(config, "is_decoder", False))


def _unsupported_kind(config: Any) -> str | None:
    if getattr(config, "is_encoder_decoder", False):
        return "an encoder-decoder"
    named = (config.architectures or [""])[0]
    if named.endswith("ForConditionalGeneration"):
        return "a generator that takes more than text"
    kind = getattr(transformers, named, None) if is_decoder(config) else None
    if kind is not None and not issubclass(kind, transformers.GenerationMixin):
        return f"a decoder without a language-model head, {named}"
    return None
