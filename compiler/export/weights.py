"""Reads a weights file through a memory map, and gives its tensors to a module without copying them."""

from __future__ import annotations

import pickle
import zipfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file
from torch.nn.modules.module import register_module_parameter_registration_hook

from tensorsmith.compiler.export.state import all_tensors, identity, registered, tied_names, type_name
from tensorsmith.compiler.export.tables.backing import Backing
from tensorsmith.errors import ModelError
from tensorsmith.graph.tensors import chunks

WRAPPERS = ("state_dict", "model_state_dict", "model")
LISTED = 12


def read_weights(path: Path) -> dict[str, torch.Tensor]:
    try:
        with path.open("rb") as file:
            is_safetensors = file.read(9)[8:] == b"{"
        if is_safetensors or path.suffix.lower() == ".safetensors":
            return load_file(path)
        content = torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except pickle.UnpicklingError as error:
        raise ModelError(
            f"{path} is not a file of plain tensors, and is read with weights_only so that it cannot run code. "
            "Save model.state_dict() with torch.save or safetensors"
        ) from error
    except Exception as error:
        reason = str(error).partition("\n")[0] or type(error).__name__
        raise ModelError(
            f"cannot read the weights in {path}: {reason}. Save or copy the file again"
        ) from error
    if isinstance(content, Mapping):
        content = next((content[key] for key in WRAPPERS if isinstance(content.get(key), Mapping)), content)
    if not isinstance(content, Mapping):
        raise ModelError(f"{path} holds a {type(content).__name__}. Save model.state_dict() instead")
    return dict(content)


@contextmanager
def empty_parameters() -> Iterator[None]:
    """Moves each parameter to the meta device as it is registered, which is before it is initialised."""

    def empty(module: torch.nn.Module, name: str, parameter: torch.nn.Parameter) -> None:
        if type(parameter) is torch.nn.Parameter and not parameter.is_meta:
            _become(parameter, torch.empty_like(parameter, device="meta"))

    with register_module_parameter_registration_hook(empty):
        yield


def unsaved_tensors(module: torch.nn.Module) -> list[torch.Tensor]:
    """The tensors that no weights file will replace."""
    saved = {id(tensor) for tensor in module.state_dict(keep_vars=True).values()}
    return [tensor for tensor in all_tensors(module) if id(tensor) not in saved]


def assign_weights(
    module: torch.nn.Module, weights: Mapping[str, torch.Tensor], path: Path, backings: Sequence[Backing]
) -> None:
    state = module.state_dict(keep_vars=True)
    own = {name: tensor for name, tensor in registered(module).items() if name in state}
    if lazy := [name for name, tensor in own.items() if torch.nn.parameter.is_lazy(tensor)]:
        raise ModelError(
            f"{listing(lazy)} have no shape yet. Run the module once in the function that builds it"
        )
    groups = list(tied_names(own).values())
    other = [name for name in state if name not in own]
    faults = {
        "missing from the file": [names[0] for names in groups if not any(name in weights for name in names)]
        + [name for name in other if name not in weights],
        "not in the model": [name for name in weights if name not in state],
        "of the wrong shape or type": [
            f"{name} ({_describe(weights[name])} in the file, {_describe(tensor)} in the model)"
            for name, tensor in own.items()
            if name in weights and not _fits(weights[name], tensor)
        ],
    }
    if any(faults.values()):
        found = "; ".join(f"{fault}: {listing(names)}" for fault, names in faults.items() if names)
        raise ModelError(f"{path} does not fit the model. Keys {found}. Save this model's state_dict() again")
    for names in groups:
        first, *others = (name for name in names if name in weights)
        for name in others:
            if not _equal(weights[name], weights[first], backings):
                raise ModelError(
                    f"{path} has different values for {first} and {name}, which the model ties. "
                    "Untie them in the model, or save the tied model's weights"
                )
        value = weights[first].detach()
        if not value.is_floating_point() or value.element_size() == 1:
            value = value.to(own[first].dtype)
        for tensor in {id(own[name]): own[name] for name in names}.values():
            _become(tensor, value)
    if other:
        module.load_state_dict({name: weights[name] for name in other}, strict=False)


def listing(names: Iterable[str]) -> str:
    ordered = sorted(map(str, names))
    more = f" and {len(ordered) - LISTED} more" if len(ordered) > LISTED else ""
    return ", ".join(ordered[:LISTED]) + more


def _equal(first: torch.Tensor, second: torch.Tensor, backings: Sequence[Backing]) -> bool:
    if identity(first) == identity(second):
        return True
    stored = [file for each in (first, second) for backing in backings if (file := backing.locate(each))]
    if len(stored) == 2:
        return all(map(np.array_equal, chunks(stored[0]), chunks(stored[1])))
    return torch.equal(first, second)


def _become(tensor: torch.Tensor, value: torch.Tensor) -> None:
    """Changes the object itself, so that everything that refers to it sees the new contents."""
    if tensor.device == value.device:
        tensor.requires_grad_(False).data = value
        return
    new = (
        torch.nn.Parameter(value, tensor.requires_grad)
        if isinstance(tensor, torch.nn.Parameter)
        else value.detach()
    )
    vars(new).update(vars(tensor))
    torch.utils.swap_tensors(tensor, new)


def _fits(given: object, wanted: torch.Tensor) -> bool:
    if not isinstance(given, torch.Tensor):
        return False
    return given.shape == wanted.shape and given.is_floating_point() == wanted.is_floating_point()


def _describe(value: object) -> str:
    if isinstance(value, torch.Tensor):
        return f"{type_name(value.dtype)} {list(value.shape)}"
    return type(value).__name__
