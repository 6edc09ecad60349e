"""The module that chooses each row's adapter: a second PyTorch source, which takes some of the model's inputs."""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import onnx_ir as ir
import torch

from tensorsmith.compiler.export.example import Limits
from tensorsmith.compiler.export.state import type_name
from tensorsmith.compiler.export.torch_source import TorchSource
from tensorsmith.compiler.id_inputs import mark_lookups
from tensorsmith.compiler.recipe import Recipe, RecipeFile
from tensorsmith.compiler.recipe.sections import ModelSection, RouterSection
from tensorsmith.errors import ModelError, RecipeError
from tensorsmith.progress import Progress
from tensorsmith.signature import Batch, Signature, TensorSpec

KEY = ("adapters", "router")
CODE = (*KEY, "torch")


def open_router(file: RecipeFile, signature: Signature, progress: Progress) -> RouterSource:
    """`signature` is the model's."""
    adapters = file.recipe.adapters
    if adapters is None or adapters.router is None:
        raise ValueError("the recipe has no router")
    with progress.stage("Load the router"), _as_routers_fault(file, adapters.router):
        return RouterSource(file, adapters.router, len(adapters.lora), signature, progress)


class RouterSource(TorchSource):
    """`run` takes a batch of the model's, and gives `output`: the logits, `[rows, heads]`."""

    def __init__(
        self, file: RecipeFile, section: RouterSection, heads: int, signature: Signature, progress: Progress
    ) -> None:
        self._file, self._section, self._signature = file, section, signature
        alone = {"model": ModelSection(torch=section.torch, weights=section.weights), "adapters": None}
        super().__init__(replace(file, recipe=file.recipe.model_copy(update=alone)), progress)
        self._check_logits(heads)
        self.notes = [f"Router: {note}" for note in self.notes]

    def interface(
        self, module: torch.nn.Module, recipe: Recipe
    ) -> tuple[list[TensorSpec], dict[str, Limits]]:
        inputs = {spec.name: spec for spec in self._signature.inputs}
        parameters = inspect.signature(module.forward).parameters.values()
        named = {p.name: p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}
        fix = f"Name its arguments after any of the model's inputs: {', '.join(inputs)}"
        for name in (name for name in named if name not in inputs):
            if named[name].default is inspect.Parameter.empty:
                raise RecipeError(
                    f"the router's forward() takes {name!r}, which is no input. {fix}", key=CODE
                )
            self.notes.append(f"The argument {name!r} is no input of the model, and keeps its default.")
        takes_all = any(each.kind is each.VAR_KEYWORD for each in parameters)
        specs = [spec for name, spec in inputs.items() if takes_all or name in named]
        if not specs:
            raise RecipeError(f"the router's forward() takes no input. {fix}", key=CODE)
        for spec in specs:
            if not isinstance(getattr(torch, spec.dtype, None), torch.dtype):
                raise RecipeError(
                    f"the router takes {spec.name!r}, and PyTorch has no tensors of {spec.dtype}. Leave it out",
                    key=CODE,
                )
        if (rows := self._signature.batch_name()) and all(spec.batch_axis is None for spec in specs):
            raise RecipeError(
                f"none of the router's inputs has the axis {rows!r}, so it cannot choose for each row. {fix}",
                key=CODE,
            )
        axes = self._signature.axes
        used = {axis for spec in specs for axis in spec.shape}
        limits = {name: Limits(axis.min, axis.opt, axis.max) for name, axis in axes.items() if name in used}
        return [TensorSpec(spec.name, spec.dtype, spec.shape) for spec in specs], limits

    def export(self) -> ir.Model:
        with _as_routers_fault(self._file, self._section):
            return super().export()

    def narrow(self, signature: Signature, exported: ir.Model) -> Signature:
        """The model's `signature`, with only the ids and sizes that the router takes too. `exported` is its graph."""
        # The router may look up ids that the model takes as numbers, or in a smaller table.
        specs = {value: signature.input(str(value.name)) for value in exported.graph.inputs}
        marked = {spec.name: spec for spec in mark_lookups(exported, specs)}
        axes = dict(signature.axes)
        for name, (low, high) in self.bounds.items():
            highest = min(filter(None, (high, axes[name].highest)), default=None)
            axes[name] = replace(axes[name], lowest=max(low, axes[name].lowest), highest=highest)
        inputs = tuple(marked.get(spec.name, spec) for spec in signature.inputs)
        return replace(signature, inputs=inputs, axes=axes)

    def _call(self, batch: Batch) -> Batch:
        [logits] = super()._call(batch).values()
        return {"output": logits}

    def _check_logits(self, heads: int) -> None:
        taken = tuple(self._signature.input(spec.name) for spec in self._specs)
        example = {spec.name: each.numpy() for spec, each in zip(taken, self._example.inputs, strict=True)}
        rows, found = Signature(taken, ()).count_rows(example), self._example.outputs.values()
        if [(each.is_floating_point(), each.shape) for each in found] != [(True, (rows, heads))]:
            gave = " and ".join(f"{type_name(each.dtype)} {list(each.shape)}" for each in found)
            raise RecipeError(
                f"the router gave {gave} for {rows} rows. Return one tensor of floats, [{rows}, {heads}]: "
                "a logit for each adapter in `lora`, in that order",
                key=CODE,
            )


@contextmanager
def _as_routers_fault(file: RecipeFile, section: RouterSection) -> Iterator[None]:
    """A `TorchSource` takes its module for the recipe's model, and blames that."""
    try:
        yield
    except RecipeError as error:
        if error.key[:1] != ("model",):
            raise
        raise RecipeError(str(error), key=(*KEY, *error.key[1:])) from error.__cause__
    except ModelError as error:
        in_weights = section.weights and str(file.resolve(section.weights).absolute()) in str(error)
        raise RecipeError(
            f"in the router: {error}", key=(*KEY, "weights") if in_weights else CODE
        ) from error.__cause__
