"""Tells whether a copy of a base weight, which PEFT saves beside a LoRA on the output head, is the model's own."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping, Sequence

import numpy as np

from tensorsmith.runtime.adapters.tensor_file import CHUNK_BYTES, Tensor, TensorFile
from tensorsmith.signature import Array

FINGERPRINTS = "fingerprints"
"""The key of `Originals` in a manifest's `source`."""
Originals = Mapping[str, Sequence[str]]
"""The `fingerprints` of each parameter of a model's input and output embeddings, by a name like `lm_head.weight`."""


def fingerprints(weight: Array) -> list[str]:
    """Its hashes in float32, float16 and bfloat16, since a model is often trained in fewer bits than it has."""
    hashes = [hashlib.sha256(repr(tuple(weight.shape)).encode()) for _ in range(3)]
    flat = weight.reshape(-1)
    for start in range(0, len(flat), CHUNK_BYTES // 4):
        wide = flat[start : start + CHUNK_BYTES // 4].astype(np.float32)
        bits = wide.view(np.uint32)
        nearest_even = ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(np.uint16)
        with np.errstate(over="ignore"):
            forms: list[Array] = [wide, wide.astype(np.float16), nearest_even]
        for each, form in zip(hashes, forms, strict=True):
            each.update(form.data)
    return [each.hexdigest() for each in hashes]


def fingerprint_of(file: TensorFile, tensor: Tensor) -> str:
    found = hashlib.sha256(repr(tensor.shape).encode())
    for chunk in file.chunks(tensor):
        with np.errstate(over="ignore"):
            found.update(np.frombuffer(chunk).astype(np.float32).data if tensor.dtype == "F64" else chunk)
    return found.hexdigest()
