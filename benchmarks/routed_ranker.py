"""The routed ranker's p99 latency and AUC, against eager PyTorch. Run `recipes/routed-ranker/train.py` first."""

from __future__ import annotations

import runpy
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn.functional import linear

import tensorsmith
from benchmarks.harness import SETTLE_SECONDS, THREADS, print_table
from tensorsmith.adapters import BASE, CHOSEN
from tensorsmith.artifact.manifest import read_manifest
from tensorsmith.signature import Array, Batch

RECIPE = Path(__file__).parent.parent / "recipes" / "routed-ranker"
RANKER = RECIPE.parent / "ranker"
SITE = 3
CALLS = 1000
WARM_UP = 100
ROUNDS = 7

Way = Callable[[], Callable[[Batch], Batch]]
"""Sets up one way to run the model, and returns it."""


class HeadedLayer(nn.Module):
    """A linear layer and its heads, of which a row computes only the one in `chosen`."""

    def __init__(self, base: nn.Module, folders: Sequence[Path]) -> None:
        super().__init__()
        self.base = base
        saved = [load_file(folder / "adapter_model.safetensors") for folder in folders]
        down, up = ([each[f"base_model.model.top.{SITE}.lora_{x}.weight"] for each in saved] for x in "AB")
        self.pairs = list(zip(down, up, strict=True))
        # The last head is zero, and stands for the base.
        self.down, self.up = (torch.stack([*each, torch.zeros_like(each[0])]) for each in (down, up))
        self.chosen = torch.empty(0)
        self.gathers = False

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = self.base(x)
        if self.gathers:
            return y.add_((self.up[self.chosen] @ (self.down[self.chosen] @ x.unsqueeze(2))).squeeze(2))
        used = set(self.chosen.tolist())
        for head in used - {BASE}:
            down, up = self.pairs[head]
            if len(used) == 1:
                return y.addmm_(linear(x, down), up.T)
            rows = (self.chosen == head).nonzero().squeeze(1)
            y.index_add_(0, rows, linear(linear(x.index_select(0, rows), down), up))
        return y


class Eager:
    """The same router, base and heads in PyTorch."""

    def __init__(self) -> None:
        self.ranker = runpy.run_path(str(RANKER / "model.py"))["build"]().eval()
        self.ranker.load_state_dict(load_file(RANKER / "generated" / "weights.safetensors"))
        self.router = runpy.run_path(str(RECIPE / "router.py"))["build"]().eval()
        self.router.load_state_dict(load_file(RECIPE / "generated" / "router.safetensors"))
        folders = sorted(RECIPE.glob("generated/head_*"))
        self.layer = self.ranker.top[SITE] = HeadedLayer(self.ranker.top[SITE], folders)

    def prepare(self, threads: int, gathers: bool) -> Callable[[Batch], Batch]:
        """With `gathers`, each row gets a copy of its head. Otherwise each head takes its rows in turn."""
        torch.set_num_threads(threads)
        self.layer.gathers = gathers
        return self.run

    def run(self, batch: Batch) -> Batch:
        inputs = {name: torch.from_numpy(array) for name, array in batch.items()}
        logits = self.router(inputs["dense"])
        chosen = self.layer.chosen = torch.where(logits.sum(1).isfinite(), logits.argmax(1), BASE)
        return {"output": self.ranker(**inputs).numpy(), CHOSEN: chosen.numpy()}


def tails(ways: Mapping[str, Way], batches: Sequence[Batch]) -> dict[str, tuple[float, float]]:
    """Each way's p99 and p50 in milliseconds, as medians over rounds in which the ways take turns."""
    rounds: dict[str, list[Array]] = {name: [] for name in ways}
    for _ in range(ROUNDS):
        for name, prepare in ways.items():
            time.sleep(SETTLE_SECONDS)
            run, seconds = prepare(), []
            for batch in (*batches[-WARM_UP:], *batches):
                started = time.perf_counter()
                run(batch)
                seconds.append(time.perf_counter() - started)
            rounds[name].append(np.percentile(seconds[WARM_UP:], [99, 50]) * 1000)
    return {name: tuple(np.median(each, axis=0).tolist()) for name, each in rounds.items()}


def auc(scores: Array, label: Array) -> float:
    disliked = np.sort(scores[label == 0])
    below = [np.searchsorted(disliked, scores[label == 1], side) for side in ("left", "right")]
    return float(np.mean(below) / len(disliked))


def main() -> None:
    held_out = dict(np.load(RECIPE / "generated" / "held_out.npz"))
    label = held_out.pop("label")
    order = np.random.default_rng(0).permutation(len(label))
    eager, counts, rows = Eager(), sorted({1, THREADS}), []
    theirs: dict[str, Way] = {
        f"{count} threads, {'gathered' if gathers else 'head by head'}": partial(
            eager.prepare, count, gathers
        )
        for count in counts
        for gathers in (False, True)
    }
    with tempfile.TemporaryDirectory() as name, ExitStack() as stack:
        artifact = tensorsmith.compile(RECIPE / "recipe.yaml", Path(name) / "routed-ranker")
        signature = read_manifest(artifact).signature
        engine = stack.enter_context(tensorsmith.load(artifact, threads=THREADS))
        stack.enter_context(torch.inference_mode())
        for size in (1, 256):
            batches = [signature.take_rows(held_out, part) for part in np.resize(order, (CALLS, size))]
            times = tails({"ours": lambda: engine.run, **theirs}, batches)
            best = min(theirs, key=times.__getitem__)
            figures = (f"{ms:.3f}" for way in ("ours", best) for ms in times[way])
            rows.append([size, *figures, f"{times[best][0] / times['ours'][0]:.2f}", best])
        found, base = engine.run(held_out), engine.run(held_out, [None] * len(label))
        expected = eager.run(held_out)

    header = [
        "Batch",
        "tensorsmith p99, ms",
        "p50",
        "PyTorch p99, ms",
        "p50",
        "Times our p99",
        "PyTorch's best",
    ]
    print_table(header, rows)
    ours, pytorch, unrouted = (auc(each["output"], label) for each in (found, expected, base))
    print(
        f"AUC on {len(label):,} ratings: {pytorch:.5f} in PyTorch, {ours:.5f} here, {unrouted:.5f} without heads"
    )
    shares = ", ".join(f"{share:.1%}" for share in np.bincount(found[CHOSEN]) / len(label))
    print(
        f"Heads: {shares}; PyTorch chose the same for {np.mean(found[CHOSEN] == expected[CHOSEN]):.2%} of rows"
    )


if __name__ == "__main__":
    main()
