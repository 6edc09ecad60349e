"""Compiles a language model in int4, and prints its size and the figures of its own validation."""

from __future__ import annotations

import tempfile
from pathlib import Path

import yaml

from benchmarks.harness import print_table
from benchmarks.language.options import parser_for
from tensorsmith.cli.terminal import TerminalProgress
from tensorsmith.compiler.pipeline import compile_recipe

FIGURES = {
    "kl": "KL",
    "top1_agreement": "Top-1 agreement",
    "source_perplexity": "Perplexity of the source",
    "perplexity": "Perplexity",
}


def main() -> None:
    parser = parser_for(__doc__, artifact=False, peers=False)
    parser.add_argument("--text", type=Path, required=True, help="such as WikiText-2")
    parser.add_argument("--calibrate", action="store_true", help="on other windows of that text")
    parser.add_argument("--windows", type=int, help="as `data.samples`")
    options = parser.parse_args()
    text, model = str(options.text.resolve()), options.model
    data = {"calibration": text if options.calibrate else None, "validation": text}
    recipe = {
        "model": {"hf": str(Path(model).resolve()) if Path(model).is_dir() else model},
        "data": data | {"samples": options.windows},
        "passes": {"quantize": {"weights": "int4"}},
    }
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "larger.yaml")).write_text(yaml.safe_dump(recipe))
        done = compile_recipe(path, Path(folder, "artifact"), TerminalProgress())
    record = done.validation["targets"]["cpu"]
    figures = (f"{record['figures']['logits'][name]['value']:.4g}" for name in FIGURES)
    size = f"{done.manifest.target_bytes('cpu') / 2**20:.0f}"
    print_table(
        ["Model", "Tokens judged", *FIGURES.values(), "MiB"],
        [[model, record["data"]["tokens"], *figures, size]],
    )


if __name__ == "__main__":
    main()
