"""Four tables of 500,000 x 64 and a small MLP, with int8 tables, against PyTorch, FBGEMM and the stock export."""

from __future__ import annotations

import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch

import tensorsmith
from benchmarks.bag_model import BAG_SIZE, BAGS, Bags, write_recipe
from benchmarks.harness import THREADS, folder_bytes, onnx_runtime, print_table, race
from tensorsmith.signature import Batch

ROWS = 500_000
BATCHES = 100
"""Their ids are uniform and all different, so most rows come from memory and not from a cache."""


def pytorch(model: Bags) -> Callable[[Batch], Any]:
    @torch.inference_mode()
    def run(batch: Batch) -> Any:
        return model(*map(torch.from_numpy, batch.values())).numpy()

    return run


def fbgemm(model: Bags) -> Callable[[Batch], Any]:
    """PyTorch's quantized bags, which are FBGEMM's kernels, called with no module in between."""
    tables = [torch.ops.quantized.embedding_bag_byte_prepack(table.weight) for table in model.tables]
    offsets = torch.arange(0, BAGS * BAG_SIZE + 1, BAG_SIZE)
    bag = torch.ops.quantized.embedding_bag_byte_rowwise_offsets

    @torch.inference_mode()
    def run(batch: Batch) -> Any:
        pooled = [
            bag(table, torch.from_numpy(ids).view(-1), offsets, include_last_offset=True)
            for table, ids in zip(tables, batch.values(), strict=True)
        ]
        return model.mlp(torch.cat(pooled, dim=1)).numpy()

    return run


def stock_export(model: Bags, batch: Batch, path: Path, dynamo: bool) -> Callable[[Batch], Any]:
    example = tuple(map(torch.from_numpy, batch.values()))
    torch.onnx.export(model, example, path, input_names=list(batch), dynamo=dynamo, verbose=False)
    return onnx_runtime(path)


def main() -> None:
    torch.set_num_threads(THREADS)
    rng = np.random.default_rng(0)
    batches = [{name: rng.integers(0, ROWS, (BAGS, BAG_SIZE)) for name in "abcd"} for _ in range(BATCHES)]
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        model = write_recipe(folder, ROWS)
        artifact = tensorsmith.compile(folder / "recipe.yaml", folder / "artifact")
        with tensorsmith.load(artifact, threads=THREADS) as engine:
            contenders = {
                "tensorsmith, int8": lambda batch: engine.run(batch)["output"],
                "PyTorch, fp32": pytorch(model),
                "PyTorch with FBGEMM's int8 bags": fbgemm(model),
                "stock export on ONNX Runtime": stock_export(
                    model, batches[0], folder / "a.onnx", dynamo=True
                ),
                "TorchScript export on ONNX Runtime": stock_export(
                    model, batches[0], folder / "b.onnx", dynamo=False
                ),
            }
            exact = pytorch(model)(batches[0])
            errors = {
                name: np.sqrt(np.mean((run(batches[0]) - exact) ** 2)) for name, run in contenders.items()
            }
            times = race(contenders, batches, rounds=7)
        before, after = (folder / "weights.safetensors").stat().st_size, folder_bytes(artifact)

    ours = times["tensorsmith, int8"]
    rows = [[name, f"{ms:.3f}", f"{ms / ours:.2f}", f"{errors[name]:.2g}"] for name, ms in times.items()]
    print_table(["Engine", "ms a batch", "Times ours", "RMS error"], rows)
    print(f"The whole artifact is {after / 1e6:.1f} MB, {before / after:.2f} times smaller than the weights")


if __name__ == "__main__":
    main()
