"""Calls a module the same way for the export and for the reference: inputs by name, outputs flat and named."""

from __future__ import annotations

import dataclasses
import inspect
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from tensorsmith.errors import ModelError

OTHER_FLOATS = (torch.float16, torch.bfloat16, torch.float64)


class Caller(torch.nn.Module):
    """Takes the inputs in the order of `names`. With `widen`, other floats are given to the model as float32."""

    def __init__(self, model: torch.nn.Module, names: Sequence[str], *, widen: bool) -> None:
        super().__init__()
        self.model = model
        self.names = tuple(names)
        self.widen = widen
        self.training = False
        parameters = inspect.signature(model.forward).parameters.values()
        self.positional = [p.name for p in parameters if p.kind is p.POSITIONAL_ONLY and p.name in names]

    def forward(self, inputs: Sequence[torch.Tensor]) -> dict[str, torch.Tensor]:
        given = {
            name: tensor.float() if self.widen and tensor.dtype in OTHER_FLOATS else tensor
            for name, tensor in zip(self.names, inputs, strict=True)
        }
        result = self.model(*[given.pop(name) for name in self.positional], **given)
        outputs: dict[str, torch.Tensor] = {}
        for name, tensor in _flatten(result, ""):
            # A graph has one namespace for its inputs and its outputs.
            while name in self.names or name in outputs:
                name += "_output"
            outputs[name] = tensor.float() if tensor.dtype == torch.bfloat16 else tensor
        if not outputs:
            raise ModelError("forward() returned no tensor. Return a tensor, or a tuple or dict of them")
        return outputs


def inner_path(path: str) -> str:
    """A name within the `Caller`, as the model itself has it."""
    return "" if path == "model" else path.removeprefix("model.")


def _flatten(value: Any, name: str) -> Iterator[tuple[str, torch.Tensor]]:
    if isinstance(value, torch.Tensor):
        yield name or "output", value
    elif isinstance(value, Mapping):
        for key, item in value.items():
            yield from _flatten(item, f"{name}_{key}" if name else str(key))
    elif isinstance(value, tuple | list):
        for index, item in enumerate(value):
            yield from _flatten(item, f"{name or 'output'}_{index}")
    elif dataclasses.is_dataclass(value):
        yield from _flatten({f.name: getattr(value, f.name) for f in dataclasses.fields(value)}, name)
    elif value is not None:
        raise ModelError(
            f"forward() returned a value of type {type(value).__name__} as {name or 'output'!r}. "
            "Return tensors, or tuples, lists and dicts of them"
        )
