"""DistilBERT against ONNX Runtime, Olive and OpenVINO, on real sentences in padded batches of 16."""

from __future__ import annotations

import argparse
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import tensorsmith
from benchmarks.encoder.models import Peers
from benchmarks.harness import THREADS, folder_bytes, onnx_runtime, print_table, race
from tensorsmith.signature import Batch

MODEL = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
RECIPES = Path(__file__).parent.parent / "recipes" / "distilbert"
BATCH = 16
TIMED_BATCHES = 16
SOURCE = "PyTorch, fp32"

Contender = tuple[Callable[[Batch], Any], int]
"""What gives a batch's logits, and the bytes of its files."""


def read_sentences(path: Path) -> tuple[list[Batch], list[str]]:
    rows = [line.rsplit("\t", 1) for line in path.read_text().splitlines() if line != "text\tlabel"]
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    batches = []
    for start in range(0, len(rows), BATCH):
        tokens = tokenizer(
            [text for text, _ in rows[start : start + BATCH]], padding=True, return_tensors="np"
        )
        batches.append({name: tokens[name] for name in ("input_ids", "attention_mask")})
    return batches, [label for _, label in rows]


def ours(artifact: Path, stack: ExitStack) -> Contender:
    engine = stack.enter_context(tensorsmith.load(artifact, threads=THREADS))
    return lambda batch: engine.run(batch)["logits"], folder_bytes(artifact / "cpu")


def others(peers: Peers, stack: ExitStack) -> dict[str, Contender]:
    files = {
        "ONNX Runtime, fusion and dynamic int8": peers.onnx_runtime(per_channel=False),
        "The same, per channel with reduced range": peers.onnx_runtime(per_channel=True),
        "Olive, fusion and dynamic int8": peers.olive(),
    }
    found: dict[str, Contender] = {
        name: (onnx_runtime(file), file.stat().st_size) for name, file in files.items()
    }
    for name, int8 in (("OpenVINO, static int8 by NNCF", True), ("OpenVINO, its default floats", False)):
        size = peers.openvino_file(int8=int8).with_suffix(".bin").stat().st_size
        found[name] = stack.enter_context(peers.openvino(int8=int8)).run, size

    torch.set_num_threads(THREADS)
    model = AutoModelForSequenceClassification.from_pretrained(MODEL).eval()

    @torch.inference_mode()
    def pytorch(batch: Batch) -> Any:
        return model(**{name: torch.from_numpy(array) for name, array in batch.items()}).logits.numpy()

    return found | {SOURCE: (pytorch, sum(weight.nbytes for weight in model.parameters()))}


def show(
    contenders: dict[str, Contender], batches: Sequence[Batch], labels: Sequence[str], rounds: int
) -> None:
    runs = {name: run for name, (run, _) in contenders.items()}
    logits = {name: np.concatenate([run(batch) for batch in batches]) for name, run in runs.items()}
    times = race(runs, batches[:TIMED_BATCHES], rounds)
    exact, first = logits[SOURCE], next(iter(times.values()))
    table = [
        [
            name,
            f"{times[name]:.1f}",
            f"{times[name] / first:.2f}",
            int((found.argmax(1) != exact.argmax(1)).sum()),
            f"{np.abs(found - exact).max():.2f}",
            f"{(found.argmax(1) == np.array(labels, int)).mean():.4f}",
            f"{contenders[name][1] / 1e6:.0f}",
        ]
        for name, found in logits.items()
    ]
    changed = f"Labels changed, of {len(labels)}"
    print_table(
        ["Engine", "ms a batch", "Times ours", changed, "Largest logit error", "Accuracy", "MB"], table
    )
    masks = [batch["attention_mask"] for batch in batches[:TIMED_BATCHES]]
    places, tokens = np.mean([(mask.size, mask.sum()) for mask in masks], axis=0)
    print(f"A timed batch has {places:.0f} places, and {tokens:.0f} tokens")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "sentences", type=Path, help="text<TAB>label with no header, such as SST-2's development split"
    )
    parser.add_argument("--artifact", type=Path, help="without one, recipes/distilbert is compiled")
    parser.add_argument(
        "--also", type=Path, action="append", default=[], help="another, which is shown first"
    )
    parser.add_argument(
        "--peers", type=Path, default=Path("build/peers"), help="holds the peers and their models"
    )
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    shipped = options.artifact or tensorsmith.compile(RECIPES / "recipe.yaml", "build/benchmarks/distilbert")
    artifacts = [*options.also, shipped]
    peers = Peers(options.peers, MODEL, read_sentences(RECIPES / "sentences.tsv")[0])
    with ExitStack() as stack:
        contenders = {f"tensorsmith, {path.name}": ours(path, stack) for path in artifacts}
        show(contenders | others(peers, stack), *read_sentences(options.sentences), options.rounds)


if __name__ == "__main__":
    main()
