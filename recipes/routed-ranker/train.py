"""Trains a router and its heads on the frozen ranker, and writes them to `generated/`.

The ranker and its MovieLens data are those of `../ranker`, which is trained first if it has not been.
On its own training data it is too sure of itself for heads to learn from. So they learn from the earlier half
of each user's ratings that it has not seen, and the later half is held out.
"""

from __future__ import annotations

import copy
import runpy
import subprocess
import sys
from pathlib import Path
from typing import Any

import numpy as np
import peft
import torch
from heads import Heads
from numpy.typing import NDArray
from router import HEADS, Router
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

Rows = NDArray[np.int64]

HERE = Path(__file__).resolve().parent
RANKER = HERE.parent / "ranker"

SITE = 3
"""The heads stand in front of this layer of the ranker's `top`."""
RANK = 4
EPOCHS = 10
BATCH = 256
BALANCE = 0.1


def halves(rows: Rows, user: Rows) -> tuple[Rows, Rows]:
    """Each user's earlier and later `rows`, which are in the order of time."""
    parts = [np.array_split(rows[user[rows] == each], 2) for each in np.unique(user[rows])]
    earlier, later = (np.sort(np.concatenate(half)) for half in zip(*parts, strict=True))
    return earlier, later


def entering(ranker: Any, batch: dict[str, Tensor]) -> Tensor:
    """What the heads get. The ranker is frozen, so this is computed once."""
    seen: list[Tensor] = []
    with torch.no_grad(), ranker.top[SITE].register_forward_pre_hook(lambda _, given: seen.append(given[0])):
        ranker(**batch)
    return seen[0]


def train(rest: nn.Module, hidden: Tensor, dense: Tensor, label: Tensor) -> tuple[Router, Heads]:
    """`rest` is the ranker from the heads on."""
    router, heads = Router(), Heads(HEADS, hidden.shape[1], RANK)
    groups = [{"params": router.parameters(), "lr": 1e-2}, {"params": heads.parameters(), "lr": 1e-3}]
    optimizer = torch.optim.AdamW(groups, weight_decay=0.05)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, EPOCHS * (len(label) // BATCH))
    for epoch in range(EPOCHS):
        losses = []
        for rows in torch.randperm(len(label)).tensor_split(len(label) // BATCH):
            soft = router(dense[rows]).softmax(1)
            hard = nn.functional.one_hot(soft.argmax(1), HEADS).float()
            # A row takes one head, as it will in the engine, and the router learns through the softmax.
            logits = rest(heads(hidden[rows], hard + soft - soft.detach())).squeeze(1)
            loss = nn.functional.binary_cross_entropy_with_logits(logits, label[rows])
            # The penalty against idle heads: 1 when all get the same share of the rows, and HEADS when one gets all.
            crowding = HEADS * (hard.mean(0) * soft.mean(0)).sum()
            optimizer.zero_grad()
            (loss + BALANCE * crowding).backward()
            optimizer.step()
            schedule.step()
            losses.append(loss.item())
        print(f"epoch {epoch + 1} of {EPOCHS}: loss {np.mean(losses):.4f}")
    return router, heads


def save_head(ranker: Any, heads: Heads, head: int, folder: Path) -> None:
    config = peft.LoraConfig(r=RANK, lora_alpha=RANK, target_modules=[f"top.{SITE}"])
    adapted: Any = peft.get_peft_model(copy.deepcopy(ranker), config)
    layer = adapted.top[SITE]
    layer.lora_A.default.weight.data, layer.lora_B.default.weight.data = heads.as_lora(head, ranker.top[SITE])
    adapted.save_pretrained(str(folder), save_embedding_layers=False)


def main() -> None:
    weights = RANKER / "generated" / "weights.safetensors"
    if not weights.is_file():
        subprocess.run([sys.executable, RANKER / "train.py"], check=True)
    sys.path.append(str(RANKER))
    base = runpy.run_path(str(RANKER / "train.py"))
    ranker = base["Ranker"]().eval().requires_grad_(False)
    ranker.load_state_dict(load_file(weights))
    columns, unseen = base["load_ratings"]()
    earlier, later = (base["take"](columns, rows) for rows in halves(np.flatnonzero(unseen), columns["user"]))
    batch = {name: torch.from_numpy(array) for name, array in earlier.items()}
    label = batch.pop("label")

    torch.set_num_threads(1)
    torch.manual_seed(0)
    router, heads = train(ranker.top[SITE:], entering(ranker, batch), batch["dense"], label)

    out = HERE / "generated"
    for head in range(HEADS):
        save_head(ranker, heads, head, out / f"head_{head}")
    save_file(router.state_dict(), out / "router.safetensors")
    np.savez(out / "held_out.npz", allow_pickle=False, **later)
    chosen = router(torch.from_numpy(later["dense"])).argmax(1)
    shares = ", ".join(f"{count / len(chosen):.0%}" for count in chosen.bincount(minlength=HEADS).tolist())
    print(f"Wrote the router and {HEADS} heads to {out}. They get {shares} of the held-out ratings")


if __name__ == "__main__":
    main()
