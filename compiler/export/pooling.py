"""Keeps an axis dynamic where a model pools over the whole of it by passing its size as the window."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.overrides import TorchFunctionMode

POOLS: dict[str, tuple[int, Callable[..., torch.Tensor]]] = {
    "max_pool1d": (1, torch.amax),
    "max_pool2d": (2, torch.amax),
    "avg_pool1d": (1, torch.mean),
    "avg_pool2d": (2, torch.mean),
}
NEUTRAL = {"padding": 0, "dilation": 1, "return_indices": False, "divisor_override": None}


class ReduceWholeWindows(TorchFunctionMode):
    """While tracing, turns such a pool into a reduction, since a window must be a plain integer."""

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        pool = POOLS.get(getattr(func, "__name__", ""))
        if (
            pool is not None
            and 1 <= len(args) <= 3
            and all(kwargs.get(k, v) == v for k, v in NEUTRAL.items())
        ):
            (rank, reduce), tensor = pool, args[0]
            window = args[1] if len(args) > 1 else kwargs["kernel_size"]
            sizes = list(window) if isinstance(window, Sequence) else [window] * rank
            if (
                len(sizes) == rank
                and any(isinstance(size, torch.SymInt) for size in sizes)
                and all(
                    statically_known_true(a == b) for a, b in zip(sizes, tensor.shape[-rank:], strict=True)
                )
            ):
                return reduce(tensor, tuple(range(-rank, 0)), keepdim=True)
        return func(*args, **kwargs)
