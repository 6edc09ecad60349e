"""The reference for switched adapters: PEFT's own layers in the source module, for a while."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from peft.tuners.lora import LoraLayer

from tensorsmith.compiler.adapters.files import AdapterFiles
from tensorsmith.compiler.export.lora.loading import fill, find_host, inject, read_config, read_tensors


@contextmanager
def holding(
    module: torch.nn.Module, adapters: Sequence[AdapterFiles]
) -> Iterator[Callable[[Sequence[float]], None]]:
    """Gives a function that sets the share of each adapter's update. Afterwards `module` is as it was."""
    names = [f"head{number}" for number in range(len(adapters))]
    with _restoring(module):
        read = []
        for adapter in adapters:
            with adapter.at_fault():
                # The reader of switched adapters has shown all other tensors to be copies of the base's.
                tensors = {key: each for key, each in read_tensors(adapter).items() if ".lora_" in key}
                read.append((read_config(adapter)[0], tensors, find_host(module, tensors)))
        wrapped: dict[torch.nn.Module, Any] = {}
        for name, adapter, (config, tensors, host) in zip(names, adapters, read, strict=True):
            with adapter.at_fault():
                wrapped[host] = inject(host, config, name, wrapped.get(host))
                fill(wrapped[host], tensors, name)
        layers = [
            (each, dict(each.scaling))
            for each in module.modules()
            if isinstance(each, LoraLayer) and each.scaling.keys() & names
        ]

        def set_shares(shares: Sequence[float]) -> None:
            chosen = {name: share for name, share in zip(names, shares, strict=True) if share}
            for layer, scaling in layers:
                if layer.active_adapters != list(chosen):
                    layer.set_adapter(list(chosen), inference_mode=True)
                layer.scaling.update({name: scaling[name] * chosen[name] for name in scaling.keys() & chosen})

        yield set_shares


@contextmanager
def _restoring(module: torch.nn.Module) -> Iterator[None]:
    """Copying the module instead would double its memory, and miss what its closures refer to."""
    holders: list[tuple[dict[str, Any], dict[str, Any]]] = [
        (each, dict(each))
        for child in module.modules()
        for each in (child._modules, child._buffers, vars(child))
    ]
    weights = [(each, each.requires_grad) for each in module.parameters()]
    try:
        yield
    finally:
        for holder, contents in holders:
            holder.clear()
            holder.update(contents)
        for weight, trained in weights:
            weight.requires_grad_(trained)
