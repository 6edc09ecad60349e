"""Searches DistilBERT on the recipe's own sentences, and measures its agreement with PyTorch on others."""

from __future__ import annotations

import argparse
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import tensorsmith
from benchmarks.auto import RECIPES, search

MODEL = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
BATCH = 16


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sentences", type=Path, help="text<TAB>label with no header, such as SST-2's")
    parser.add_argument("--out", type=Path, required=True, help="the artifact")
    options = parser.parse_args()
    artifact = search(RECIPES / "distilbert" / "auto.yaml", options.out)

    rows = sorted(
        (line.rsplit("\t", 1) for line in options.sentences.read_text().splitlines()),
        key=lambda row: len(row[0]),
    )
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    model = AutoModelForSequenceClassification.from_pretrained(MODEL).eval()
    exact, found = [], []
    with tensorsmith.load(artifact) as engine, torch.inference_mode():
        for start in range(0, len(rows), BATCH):
            texts = [text for text, _ in rows[start : start + BATCH]]
            tokens = tokenizer(texts, padding=True, return_token_type_ids=False, return_tensors="pt")
            exact.append(model(**tokens).logits.numpy())
            found.append(engine.run({name: each.numpy() for name, each in tokens.items()})["logits"])
    source, ours = (np.concatenate(each).argmax(1) for each in (exact, found))
    labels = np.array([int(label) for _, label in rows])
    print(f"Unseen sentences: {(source != ours).sum()} of {len(rows)} labels change")
    print(f"Accuracy: {(ours == labels).mean():.4f}, and {(source == labels).mean():.4f} in PyTorch")


if __name__ == "__main__":
    main()
