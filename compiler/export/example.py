"""Finds a seeded batch that the model accepts, at sizes from which the exporter can tell the axes apart."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from tensorsmith.compiler.export.calling import Caller
from tensorsmith.compiler.export.failures import blaming
from tensorsmith.compiler.export.lookups import lookup_arguments
from tensorsmith.compiler.export.state import keeping_attributes
from tensorsmith.errors import ModelError
from tensorsmith.signature import TensorSpec

UNSTATED_SIZES = (5, 64, 2)
"""Tried in turn for an axis without `opt`: convolutions need some room, and position tables allow little."""


@dataclass(frozen=True)
class Limits:
    min: int | None = None
    opt: int | None = None
    max: int | None = None

    @property
    def fixed(self) -> bool:
        return self.max is not None and self.max == (self.min or 1)


@dataclass(frozen=True)
class Example:
    sizes: dict[str, int]
    inputs: list[torch.Tensor]
    outputs: dict[str, torch.Tensor]
    calls: list[str]
    """PyTorch's functions in the order of their use, which tells whether two examples took the same branches."""


class _Bags(TorchFunctionMode):
    """Completes offsets that must end with the number of ids, and notes the lengths of both, and every call."""

    def __init__(self) -> None:
        super().__init__()
        self.offsets: dict[int, bool] = {}
        """Whether the offsets of each length have that last entry."""
        self.ids: set[int] = set()
        self.calls: list[str] = []

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        self.calls.append(getattr(func, "__name__", ""))
        call = lookup_arguments(func, args, kwargs or {})
        if call is None or call.get("offsets") is None:
            return func(*args, **(kwargs or {}))
        self.ids.add(len(call["input"]))
        self.offsets[len(call["offsets"])] = bool(call["include_last_offset"])
        if call["include_last_offset"]:
            call["offsets"] = call["offsets"].clone()
            call["offsets"][-1] = len(call["input"])
        return func(**call)


def find_example(caller: Caller, specs: Sequence[TensorSpec], limits: Mapping[str, Limits]) -> Example:
    axes = list(dict.fromkeys(axis for spec in specs for axis in spec.shape if isinstance(axis, str)))
    failures: list[ModelError] = []
    tried = []
    for unstated in UNSTATED_SIZES:
        sizes = _choose_sizes(axes, limits, unstated)
        for fill in (None, 0, 1) if sizes not in tried else ():
            try:
                with keeping_attributes(caller.model):
                    return _repeatable(caller, _settle(caller, specs, dict(sizes), fill))
            except ModelError as error:
                if error.__cause__ is None:
                    raise
                failures.append(error)
        tried.append(sizes)
    raise ModelError(
        f"{failures[0]}. Check the model, and the recipe's `inputs` and `axes`: axes that must be equal "
        "need the same name, and offsets with include_last_offset need one of their own"
    ) from failures[0].__cause__


def _choose_sizes(axes: list[str], limits: Mapping[str, Limits], unstated: int) -> dict[str, int]:
    sizes: dict[str, int] = {}
    for axis in sorted(axes, key=lambda axis: limits.get(axis, Limits()).max or 2**62):
        stated = limits.get(axis, Limits())
        high = stated.max or 2**62
        low = min(max(stated.min or 2, 2), high)
        wanted = min(max(stated.opt or unstated, low), high)
        near = [size for step in range(64) for size in (wanted + step, wanted - step) if low <= size <= high]
        # Two apart, so that offsets with one entry more than their bags still match no other axis.
        free = [
            size for gap in (2, 1, 0) for size in near if all(abs(size - s) >= gap for s in sizes.values())
        ]
        sizes[axis] = free[0] if free else wanted
    return {axis: sizes[axis] for axis in axes}


def _settle(caller: Caller, specs: Sequence[TensorSpec], sizes: dict[str, int], fill: int | None) -> Example:
    """Runs the model. Where it fails after a bag, offsets with an axis of their own get a bag for each row."""
    moved: set[str] = set()
    while True:
        bags, inputs = _Bags(), make_inputs(specs, sizes, fill)
        try:
            return Example(sizes, inputs, _call(caller, inputs, bags, seed=0), bags.calls)
        except ModelError:
            extra = {axis: bags.offsets[size] for axis, size in sizes.items() if size in bags.offsets}
            # The model may drop that last entry itself.
            cut = {length + 1 for length in bags.offsets if length not in sizes.values()}
            extra |= {axis: True for axis, size in sizes.items() if size in cut}
            if not extra.keys() - moved:
                raise
            moved |= extra.keys()
            # The first axis that can count rows: `batch`, then other inputs' leading ones, then the offsets'.
            leading = [spec.shape[0] for spec in specs if spec.shape and isinstance(spec.shape[0], str)]
            others = [axis for axis in leading if axis not in extra and sizes[axis] not in bags.ids]
            rows = next(axis for axis in ("batch", *others, *extra) if axis in sizes)
            count = sizes[rows] - extra.get(rows, False)
            sizes |= {axis: count + last for axis, last in extra.items()}


def make_inputs(
    specs: Sequence[TensorSpec], sizes: dict[str, int], fill: int | None = None
) -> list[torch.Tensor]:
    generator = torch.Generator().manual_seed(0)
    inputs = []
    for spec in specs:
        shape = [sizes[axis] if isinstance(axis, str) else axis for axis in spec.shape]
        dtype = getattr(torch, spec.dtype)
        values = torch.rand(shape, generator=generator)
        if not dtype.is_floating_point and fill is not None:
            values.fill_(fill)
        elif not dtype.is_floating_point:
            # Zeros and then ones are valid as ids, as offsets and as a mask.
            values = (torch.arange(values.numel()) * 2 >= values.numel()).reshape(shape)
        inputs.append(values.to(dtype))
    return inputs


def _call(caller: Caller, inputs: list[torch.Tensor], bags: _Bags, seed: int) -> dict[str, torch.Tensor]:
    shapes = ", ".join(f"{name} {list(each.shape)}" for name, each in zip(caller.names, inputs, strict=True))
    with blaming(f"forward() on an example ({shapes})", caller.model), torch.random.fork_rng([]):
        torch.manual_seed(seed)
        with torch.no_grad(), bags:
            return {name: each.clone() for name, each in caller([each.clone() for each in inputs]).items()}


def _repeatable(caller: Caller, example: Example) -> Example:
    again = _call(caller, example.inputs, _Bags(), seed=1)
    for name, first in example.outputs.items():
        second = again.get(name)
        if (
            second is None
            or second.shape != first.shape
            or not torch.allclose(first, second, 1e-4, 1e-5, True)
        ):
            raise ModelError(
                f"output {name!r} differs between two runs on the same input, in eval mode: the model draws "
                "random numbers or keeps state. If it calls dropout, pass training=self.training"
            )
    return example
