"""How far several engines' next-token distributions are from the source's, over windows of a text."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.language.contender import Logits, Tokens

SOURCE = "PyTorch, fp32"


@dataclass(frozen=True)
class Quality:
    kl: float
    """The mean over every position, in nats."""
    top1_agreement: float
    perplexity: float


def cut_windows(model: str, text: Path, count: int, length: int) -> list[Tokens]:
    """Evenly spaced over the second half of the text, which leaves the first half for calibration."""
    tokenizer = AutoTokenizer.from_pretrained(model)
    tokens = tokenizer(text.read_text(encoding="utf-8"), add_special_tokens=False, verbose=False).input_ids
    half = tokens[len(tokens) // 2 :]
    stride = len(half) // count
    if stride < length:
        raise SystemExit(f"{text} has {len(tokens)} tokens, and needs {2 * count * length}.")
    return [half[index * stride :][:length] for index in range(count)]


@torch.inference_mode()
def compare(
    model: str, engines: Mapping[str, Callable[[Tokens], Logits]], windows: list[Tokens]
) -> dict[str, Quality]:
    source = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32).eval()
    means = {name: torch.zeros(3, dtype=torch.float64) for name in (*engines, SOURCE)}
    for window in windows:
        ids = torch.tensor(window)
        exact = source(ids[None]).logits[0].log_softmax(1)
        for name, total in means.items():
            found = exact if name == SOURCE else torch.tensor(engines[name](window)).log_softmax(1)
            kl = (exact.exp() * (exact - found)).sum(1).mean()
            agreement = (found.argmax(1) == exact.argmax(1)).float().mean()
            loss = torch.nn.functional.nll_loss(found[:-1], ids[1:])
            total += torch.stack([kl, agreement, loss]) / len(windows)
    return {
        name: Quality(float(kl), float(agreement), math.exp(loss))
        for name, (kl, agreement, loss) in means.items()
    }
