"""Adds axes to complex tensors by way of their real form, since the exporter cannot. Rotary embeddings need it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode


class UnsqueezeAsReal(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in (torch.unsqueeze, torch.Tensor.unsqueeze) and args and args[0].is_complex():
            axis = args[1] if len(args) > 1 else kwargs["dim"]
            return torch.view_as_complex(torch.view_as_real(args[0]).unsqueeze(axis - (axis < 0)))
        if func is torch.Tensor.__getitem__ and args[0].is_complex():
            index = args[1] if isinstance(args[1], tuple) else (args[1],)
            # The slice keeps an ellipsis off the axis of real and imaginary parts.
            return torch.view_as_complex(torch.view_as_real(args[0])[(*index, slice(None))])
        return func(*args, **kwargs)
