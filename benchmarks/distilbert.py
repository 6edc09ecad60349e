"""The DistilBERT recipe against ONNX Runtime's own fusion plus dynamic int8, on real sentences in batches of 16."""

from __future__ import annotations

import argparse
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
from onnxruntime.quantization import QuantType, quantize_dynamic
from onnxruntime.transformers.optimizer import optimize_model
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import tensorsmith
from benchmarks.harness import THREADS, folder_bytes, onnx_runtime, print_table, race
from tensorsmith.signature import Batch

MODEL = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
RECIPE = Path(__file__).parent.parent / "recipes" / "distilbert" / "recipe.yaml"
BATCH = 16
TIMED_BATCHES = 16


def onnx_runtime_int8(model: Any, batch: Batch, folder: Path) -> dict[str, Path]:
    """ONNX Runtime's documented way: export, its transformer optimizer, then dynamic quantization."""
    axes = {name: {0: "batch", 1: "sequence"} for name in batch}
    exported, fused = folder / "exported.onnx", folder / "fused.onnx"
    example = tuple(map(torch.from_numpy, batch.values()))
    torch.onnx.export(
        model, example, exported, input_names=list(batch), dynamic_axes=axes, opset_version=17, dynamo=False
    )
    optimized = optimize_model(
        str(exported), "bert", num_heads=model.config.n_heads, hidden_size=model.config.dim
    )
    optimized.save_model_to_file(str(fused))
    print("ONNX Runtime fused:", {op: n for op, n in optimized.get_fused_operator_statistics().items() if n})
    settings: dict[str, dict[str, bool]] = {
        "ONNX Runtime, fusion + dynamic int8": {},
        # Its own advice for CPUs without VNNI, where the default saturates.
        "the same, per channel with reduced range": {"per_channel": True, "reduce_range": True},
    }
    paths = {name: folder / f"int8-{index}.onnx" for index, name in enumerate(settings)}
    for name, options in settings.items():
        extra = {"DefaultTensorType": 1}
        quantize_dynamic(fused, paths[name], weight_type=QuantType.QInt8, extra_options=extra, **options)
    return paths


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "sentences", type=Path, help="text<TAB>label with no header, such as SST-2's development split"
    )
    rows = [line.rsplit("\t", 1) for line in parser.parse_args().sentences.read_text().splitlines()]
    labels = np.array([int(label) for _, label in rows])
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    batches = []
    for start in range(0, len(rows), BATCH):
        tokens = tokenizer(
            [text for text, _ in rows[start : start + BATCH]], padding=True, return_tensors="np"
        )
        batches.append({name: tokens[name] for name in ("input_ids", "attention_mask")})

    torch.set_num_threads(THREADS)
    model = AutoModelForSequenceClassification.from_pretrained(MODEL).eval()

    @torch.inference_mode()
    def pytorch(batch: Batch) -> Any:
        return model(**{name: torch.from_numpy(array) for name, array in batch.items()}).logits.numpy()

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        artifact = tensorsmith.compile(RECIPE, folder / "artifact")
        eager = AutoModelForSequenceClassification.from_pretrained(MODEL, attn_implementation="eager").eval()
        peers = onnx_runtime_int8(eager, batches[0], folder)
        sizes = {
            "tensorsmith, int8": folder_bytes(artifact),
            **{n: path.stat().st_size for n, path in peers.items()},
        }
        sizes["PyTorch, fp32"] = sum(weight.nbytes for weight in model.parameters())
        with tensorsmith.load(artifact, threads=THREADS) as engine:
            contenders = {
                "tensorsmith, int8": lambda batch: engine.run(batch)["logits"],
                **{name: onnx_runtime(path) for name, path in peers.items()},
                "PyTorch, fp32": pytorch,
            }
            logits = {
                name: np.concatenate([run(batch) for batch in batches]) for name, run in contenders.items()
            }
            times = race(contenders, batches[:TIMED_BATCHES], rounds=5)

    exact = logits["PyTorch, fp32"]
    table = [
        [
            name,
            f"{times[name]:.0f}",
            f"{times[name] / times['tensorsmith, int8']:.2f}",
            int((found.argmax(1) != exact.argmax(1)).sum()),
            f"{np.abs(found - exact).max():.2f}",
            f"{(found.argmax(1) == labels).mean():.4f}",
            f"{sizes[name] / 1e6:.0f}",
        ]
        for name, found in logits.items()
    ]
    changed = f"Labels changed, of {len(rows)}"
    print_table(
        ["Engine", "ms a batch", "Times ours", changed, "Largest logit error", "Accuracy", "MB"], table
    )


if __name__ == "__main__":
    main()
