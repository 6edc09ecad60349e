"""KL from fp32, perplexity and size, against onnxruntime-genai and llama.cpp; and what an int8 cache adds."""

from __future__ import annotations

from contextlib import ExitStack
from pathlib import Path

from benchmarks.harness import folder_bytes, print_table
from benchmarks.language import ours
from benchmarks.language.contender import Contender
from benchmarks.language.divergence import compare, cut_windows
from benchmarks.language.options import parser_for
from benchmarks.language.peers.prepare import GGUF_TYPES, Peers

INT8_CACHE = f"{ours.NAME}, int8 cache"
GENAI = "genai int4"


def main() -> None:
    parser = parser_for(__doc__, also=True)
    parser.add_argument(
        "--text", type=Path, required=True, help="such as WikiText-2; its second half is read"
    )
    parser.add_argument("--int8-cache", action="store_true", help="also compile the recipe with such a cache")
    parser.add_argument("--windows", type=int, default=8)
    parser.add_argument("--tokens", type=int, default=512, help="in a window")
    options = parser.parse_args()
    windows = cut_windows(options.model, options.text, options.windows, options.tokens)
    peers = Peers(options.peers, options.model)
    artifacts = ours.artifacts(options)
    if options.int8_cache:
        artifacts[INT8_CACHE] = ours.compile_recipe(options.model, cache="int8")
    # Graph and weights: nobody's tokenizer is counted.
    sizes = {name: folder_bytes(artifact / "cpu") for name, artifact in artifacts.items()}
    sizes[GENAI] = sum(file.stat().st_size for file in peers.genai_folder(pruned=False).glob("model.onnx*"))
    with ExitStack() as stack:
        enter = stack.enter_context
        contenders: dict[str, Contender] = {name: enter(ours.start(path)) for name, path in artifacts.items()}
        contenders[GENAI] = enter(peers.genai(pruned=False))
        for type in GGUF_TYPES:
            contenders[f"llama.cpp {type}"] = enter(peers.llama(type, flash_attention=False))
            sizes[f"llama.cpp {type}"] = peers.gguf_file(type).stat().st_size
        found = compare(options.model, {name: each.logits for name, each in contenders.items()}, windows)

    table = [
        [
            name,
            f"{quality.kl:.4f}",
            f"{quality.kl / found[GENAI].kl:.2f}",
            f"{quality.top1_agreement:.3f}",
            f"{quality.perplexity:.2f}",
            f"{sizes[name] / 1e6:.1f}" if name in sizes else "",
        ]
        for name, quality in found.items()
    ]
    print_table(["Engine", "KL", "Times genai's", "Top-1 agreement", "Perplexity", "MB"], table)
    print(f"{options.windows} windows of {options.tokens} tokens")
    if options.int8_cache:
        print(f"The int8 cache adds {found[INT8_CACHE].kl - found[ours.NAME].kl:.4f} KL")
    print(f"The whole artifact is {folder_bytes(artifacts[ours.NAME]) / 1e6:.1f} MB")


if __name__ == "__main__":
    main()
