"""Writes a Llama checkpoint as an fp32 GGUF, checks that against transformers, and has llama.cpp quantize it."""

from __future__ import annotations

import argparse
import ctypes
from pathlib import Path
from typing import Any

import gguf  # type: ignore[import-not-found]
import llama_cpp as llama  # type: ignore[import-not-found]
import numpy as np
import torch
from transformers import AutoModelForCausalLM

from benchmarks.language.peers.llama import Peer

LARGEST_ERROR = 0.1
"""In a logit. llama.cpp's cache is fp16, so it is not exact."""


def write(model: Any, file: Path) -> None:
    config = model.config
    if config.model_type != "llama" or config.rope_parameters["rope_type"] != "default":
        raise SystemExit("The llama.cpp peer takes Llama models without RoPE scaling, such as SmolLM2.")
    writer = gguf.GGUFWriter(file, "llama")
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(config.head_dim)
    writer.add_value_length(config.head_dim)
    writer.add_rope_dimension_count(config.head_dim)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_vocab_size(config.vocab_size)
    writer.add_tokenizer_model("none")

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    # A tied head is listed once, as the embedding, and llama.cpp then ties them too.
    for name, parameter in model.named_parameters():
        array = parameter.detach().numpy()
        if ".q_proj." in name or ".k_proj." in name:
            # RoPE turns neighbouring channels in llama.cpp, and the two halves of a head in transformers.
            order = np.arange(len(array)).reshape(-1, 2, config.head_dim // 2).swapaxes(1, 2)
            array = array[order.ravel()]
        writer.add_tensor(names.get_name(name, try_suffixes=(".weight", ".bias")), array)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def check(model: Any, file: Path, threads: int) -> None:
    tokens = np.random.default_rng(0).integers(model.config.vocab_size, size=48).tolist()
    with torch.inference_mode():
        expected = model(torch.tensor([tokens])).logits[0].numpy()
    error = np.abs(Peer(file, threads, flash_attention=False).logits(tokens) - expected).max()
    print(f"The fp32 GGUF's logits are within {error:.4f} of transformers'.")
    if not error <= LARGEST_ERROR:
        raise SystemExit("That is too far: the GGUF is not this model.")


def quantize(source: Path, file: Path, threads: int) -> None:
    settings = llama.llama_model_quantize_default_params()
    settings.ftype, settings.nthread = getattr(llama, f"LLAMA_FTYPE_MOSTLY_{file.stem}"), threads
    if llama.llama_model_quantize(bytes(source), bytes(file), ctypes.byref(settings)):
        raise SystemExit(f"llama.cpp could not write {file}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a hub id or a folder")
    parser.add_argument("folder", type=Path)
    parser.add_argument("threads", type=int)
    parser.add_argument("types", nargs="+", help="such as Q4_0")
    options = parser.parse_args()
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32).eval()
    exact = options.folder / "F32.gguf"
    write(model, exact)
    check(model, exact, options.threads)
    for name in options.types:
        quantize(exact, options.folder / f"{name}.gguf", options.threads)
    exact.unlink()


if __name__ == "__main__":
    main()
