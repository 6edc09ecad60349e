"""Finds how many tokens a model takes, and how far its rotary frequencies stay the same."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import torch

UNSTATED_CONTEXT = 2048


def find_context(model: Any) -> tuple[int, str]:
    """The most tokens in a sequence, and why if the model claims more.

    Past a switch of frequencies, the source gives new keys to every earlier token, so no cache can equal it.
    """
    stated = getattr(model.config.get_text_config(), "max_position_embeddings", None) or 0
    limits = []
    for module, layer_type, kind in _switching(model):
        parameters = module.config.rope_parameters
        parameters = parameters if layer_type is None else parameters[layer_type]
        last = (
            parameters["original_max_position_embeddings"]
            if kind == "longrope"
            else module.original_max_seq_len
        )
        reason = f"its {kind} RoPE changes the frequencies of all earlier tokens past {last}, which no cache can follow"
        limits.append((last, reason))
    limits.append((stated, "") if stated > 0 else (UNSTATED_CONTEXT, "its config states no longest sequence"))
    return min(limits, key=lambda limit: limit[0])


@contextmanager
def fixed_frequencies(model: torch.nn.Module) -> Iterator[None]:
    """Keeps the frequencies of the last run, where the model would choose them by its longest position."""
    with ExitStack() as stack:
        for module, layer_type, _ in list(_switching(model)):
            fixed = "default" if layer_type is None else module.rope_type | {layer_type: "default"}
            stack.enter_context(patch.object(module, "rope_type", fixed))
        yield


def _switching(model: torch.nn.Module) -> Iterator[tuple[Any, str | None, str]]:
    for module in model.modules():
        kinds = getattr(module, "rope_type", {})
        for layer_type, kind in kinds.items() if isinstance(kinds, dict) else [(None, kinds)]:
            if kind == "longrope" or "dynamic" in str(kind):
                yield module, layer_type, kind
