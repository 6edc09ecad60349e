"""Stands in for a model's attention and masks, where transformers lets an implementation be chosen."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any
from unittest.mock import patch

import torch
import transformers

from tensorsmith.errors import ModelError

IMPLEMENTATION = "tensorsmith"


@dataclass(frozen=True)
class Call:
    """One use of attention. Operands are `[batch, heads, tokens, size]`."""

    module: torch.nn.Module
    query: torch.Tensor
    key: torch.Tensor
    value: torch.Tensor
    mask: torch.Tensor | None
    options: dict[str, Any]
    eager: Callable[..., Any]
    """The model's own attention function."""

    def run(self) -> torch.Tensor:
        """The model's own answer, as `[batch, tokens, heads, size]`."""
        operands = self.query, self.key, self.value, self.mask
        mixed: torch.Tensor = self.eager(self.module, *operands, **self.options)[0]
        return mixed


@contextmanager
def intercepting(
    model: torch.nn.Module, attend: Callable[[Call], torch.Tensor], mask: Callable[..., Any] | None = None
) -> Iterator[None]:
    """Without `mask`, transformers builds none."""

    def choose(interface: object, name: str, eager: Callable[..., Any]) -> Callable[..., Any]:
        def attention(
            module: Any, query: Any, key: Any, value: Any, attention_mask: Any = None, **options: Any
        ) -> tuple[torch.Tensor, None]:
            return attend(Call(module, query, key, value, attention_mask, options, eager)), None

        return attention

    configs = {id(each): each for child in model.modules() if (each := getattr(child, "config", None))}
    with ExitStack() as stack:
        stack.enter_context(patch.object(transformers.AttentionInterface, "get_interface", choose))
        if mask is not None:
            masks = transformers.AttentionMaskInterface._global_mapping
            stack.enter_context(patch.dict(masks, {IMPLEMENTATION: mask}))
        for config in configs.values():
            stack.enter_context(patch.object(config, "_attn_implementation_internal", IMPLEMENTATION))
        yield


def refusal(model: Any, module: torch.nn.Module | None, finding: str) -> ModelError:
    """`finding` follows the name of the module, or of the model."""
    paths = {child: path for path, child in model.named_modules() if path}
    subject = f"{paths[module]} ({type(module).__name__})" if module in paths else "it"
    return ModelError(
        f"{type(model).__name__} ({model.config.model_type}) cannot be compiled as a decoder: {subject} "
        f"{finding}. Use a model whose tokens meet only in causal softmax attention, with or without a sliding "
        "window and a soft cap"
    )
