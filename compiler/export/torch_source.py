"""A model that a function in the user's Python file builds."""

from __future__ import annotations

import difflib
import inspect
import random
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path

import numpy as np
import torch

from tensorsmith.compiler.adapters.files import find_merged
from tensorsmith.compiler.export.example import Limits
from tensorsmith.compiler.export.failures import blaming
from tensorsmith.compiler.export.module_source import ModuleSource
from tensorsmith.compiler.export.quiet import quiet
from tensorsmith.compiler.export.source_files import hash_files
from tensorsmith.compiler.export.state import all_tensors
from tensorsmith.compiler.export.tables.backing import Backing, mapping
from tensorsmith.compiler.export.tables.building import OnDisk, Unbuilt
from tensorsmith.compiler.export.user_code import UserCode
from tensorsmith.compiler.export.weights import (
    assign_weights,
    empty_parameters,
    read_weights,
    unsaved_tensors,
)
from tensorsmith.compiler.recipe import Recipe, RecipeFile
from tensorsmith.errors import ModelError, RecipeError
from tensorsmith.progress import Progress
from tensorsmith.signature import TensorSpec

KEY = ("model", "torch")


class TorchSource(ModuleSource):
    def __init__(self, file: RecipeFile, progress: Progress) -> None:
        super().__init__(progress, find_merged(file))
        recipe = file.recipe
        written, _, self._function = str(recipe.model.torch).rpartition(":")
        self._path = _existing(file, written, KEY)
        weights = (
            _existing(file, recipe.model.weights, ("model", "weights")) if recipe.model.weights else None
        )
        self._code = UserCode(self._path.parent)
        with self._code.recording():
            module, backings = self._build_on_disk() if weights is None else self._build_with(weights)
            specs, limits = self.interface(module, recipe)
            if devices := {tensor.device.type for tensor in all_tensors(module)} - {"cpu"}:
                raise ModelError(
                    f"{self._function}() left tensors on the {min(devices)} device. Build the model on the CPU"
                )
            self.adopt(module, specs, limits, backings)
        read = self._code.files({kind for child in module.modules() for kind in type(child).__mro__})
        hashes = hash_files(sorted(read | {self._path, weights or self._path}), progress)
        self.hashes = {file.portable(path): digest for path, digest in hashes.items()}
        self.hashes |= self.merged.hashes if self.merged else {}
        self.seal(file.folder, [self._function, sorted(hashes.values())])

    def interface(
        self, module: torch.nn.Module, recipe: Recipe
    ) -> tuple[list[TensorSpec], dict[str, Limits]]:
        """The inputs that `module` is called with, and the limits of their axes."""
        _check_arguments(module, list(recipe.inputs))
        specs = [TensorSpec(name, each.dtype, tuple(each.shape)) for name, each in recipe.inputs.items()]
        return specs, {name: Limits(a.min, a.opt, a.max) for name, a in recipe.axes.items()}

    def context(self) -> AbstractContextManager[None]:
        return self._code.active()

    def close(self) -> None:
        self._code.forget()
        super().close()

    def _build_with(self, path: Path) -> tuple[torch.nn.Module, list[Backing]]:
        with quiet(), mapping(path) as backings:
            weights = read_weights(path)
        with suppress(ModelError):
            module = self._build(unbuilt := Unbuilt())
            with self.context(), blaming(f"loading {path.name}", module):
                assign_weights(module, weights, path, backings)
            if not unbuilt.left_over():
                return module, backings
        self._code.forget()
        module, scratch = self._build_on_disk()
        with self.context(), blaming(f"loading {path.name}", module):
            assign_weights(module, weights, path, backings)
        return module, backings + scratch

    def _build_on_disk(self) -> tuple[torch.nn.Module, list[Backing]]:
        return self._build(on_disk := OnDisk()), on_disk.backings()

    def _build(self, place: Unbuilt | OnDisk) -> torch.nn.Module:
        """If `Unbuilt`, parameters get no memory, and it is a `ModelError` if that shows anywhere else."""
        with quiet(), self.context(), _seeded():
            with blaming(f"importing {self._path.name}"):
                names = vars(self._code.load(self._path))
            if not callable(function := names.get(self._function)):
                known = [name for name, value in names.items() if callable(value)]
                raise RecipeError(
                    f"{self._path.name} has no function {self._function!r}.{_nearest(self._function, known)} "
                    "Name one that takes no arguments and returns an nn.Module",
                    key=KEY,
                )
            with blaming(f"{self._function}()"), ExitStack() as stack:
                for each in (empty_parameters(), place) if isinstance(place, Unbuilt) else [place.building()]:
                    stack.enter_context(each)
                module = function()
            if not isinstance(module, torch.nn.Module):
                raise ModelError(
                    f"{self._function}() in {self._path} returned {type(module).__name__}. Return an nn.Module"
                )
            # The wrapper that torch.compile adds has no names or arguments of its own.
            inner: torch.nn.Module = getattr(module, "_orig_mod", module)
            # Skipping the initialisation also skips its random numbers, which would change any drawn later.
            drew = not torch.equal(
                torch.get_rng_state(), torch.Generator().manual_seed(torch.initial_seed()).get_state()
            )
            if isinstance(place, Unbuilt) and any(
                drew or place.drew or tensor.is_meta for tensor in unsaved_tensors(inner)
            ):
                raise ModelError("the model has tensors that depend on its parameters' initial values")
        return inner


@contextmanager
def _seeded() -> Iterator[None]:
    python, numpy = random.getstate(), np.random.get_state()
    dtype = torch.get_default_dtype()
    try:
        with torch.random.fork_rng([]), torch.set_grad_enabled(True):
            torch.manual_seed(0)
            random.seed(0)
            np.random.seed(0)
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
        torch.set_default_dtype(dtype)


def _existing(file: RecipeFile, written: str, key: tuple[str, ...]) -> Path:
    path = file.resolve(written).absolute()
    if not path.is_file():
        raise RecipeError(f"there is no file {path}. Paths are relative to the recipe", key=key)
    return path


def _check_arguments(module: torch.nn.Module, names: list[str]) -> None:
    parameters = inspect.signature(module.forward).parameters.values()
    named = {
        each.name: each for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
    }
    takes = f"forward() takes {', '.join(named) or 'no named argument'}"
    if not any(each.kind is each.VAR_KEYWORD for each in parameters):
        for name in names:
            if name not in named:
                raise RecipeError(
                    f"unknown input {name!r}: {takes}.{_nearest(name, list(named))}", key=("inputs", name)
                )
    if missing := [name for name, each in named.items() if each.default is each.empty and name not in names]:
        raise RecipeError(
            f"`inputs` lacks {', '.join(map(repr, missing))}: {takes}. Add an entry for each", key=("inputs",)
        )


def _nearest(name: str, known: list[str]) -> str:
    return "".join(f" Did you mean {match!r}?" for match in difflib.get_close_matches(name, known, 1, 0.5))
