"""Puts an adapter into a module with PEFT, in place, and refuses whatever PEFT would pass over."""

from __future__ import annotations

import dataclasses
import json
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import peft
import torch
from safetensors.torch import save_file

from tensorsmith.compiler.adapters.files import AdapterFiles
from tensorsmith.compiler.export.failures import blaming
from tensorsmith.compiler.export.state import registered, tied_names
from tensorsmith.compiler.export.weights import listing, read_weights
from tensorsmith.errors import AdapterError, ModelError
from tensorsmith.runtime.adapters.keys import PEFT_PREFIX
from tensorsmith.runtime.adapters.reading import WEIGHTS

TASKS_WITH_HEADS = ("SEQ_CLS", "TOKEN_CLS", "QUESTION_ANS")
"""For these, PEFT also trains and saves the head, whether or not `modules_to_save` names it."""
FIT = "Check that it was trained on this model"


def read_config(adapter: AdapterFiles) -> tuple[Any, list[str]]:
    """PEFT's `LoraConfig`, and notes."""
    try:
        written = json.loads(adapter.config.read_bytes())
    except (ValueError, RecursionError) as error:
        raise AdapterError(f"{adapter.config} is not valid JSON ({error}). Copy it again") from None
    if (kind := written.get("peft_type") if isinstance(written, dict) else None) != "LORA":
        raise AdapterError(f"its peft_type is {kind!r}, and only LORA is supported. Merge it with PEFT first")
    known = {field.name for field in dataclasses.fields(peft.LoraConfig)} - {"runtime_config"}
    unknown = [key for key, value in written.items() if key not in known and value]
    with blaming(f"reading {adapter.config}"):
        config = peft.LoraConfig(**{key: value for key, value in written.items() if key in known})
    note = (
        f"peft {peft.__version__} does not know these settings, and they have no effect: {listing(unknown)}."
    )
    return config, [note] if unknown else []


def as_safetensors(adapter: AdapterFiles, folder: Path) -> AdapterFiles:
    """A copy in `folder` that an engine can read."""
    with adapter.at_fault():
        save_file(
            {key: each.clone().contiguous() for key, each in read_tensors(adapter).items()}, folder / WEIGHTS
        )
    config = Path(shutil.copyfile(adapter.config, folder / adapter.config.name))
    return dataclasses.replace(adapter, config=config, weights=folder / WEIGHTS)


def read_tensors(adapter: AdapterFiles) -> dict[str, torch.Tensor]:
    tensors = read_weights(adapter.weights)
    if strays := [key for key, each in tensors.items() if not isinstance(each, torch.Tensor)]:
        raise AdapterError(f"these keys hold no tensor: {listing(strays)}. Save it with save_pretrained")
    if broken := [key for key, each in tensors.items() if not each.float().isfinite().all()]:
        raise AdapterError(f"these keys hold NaN or infinity: {listing(broken)}. Use an earlier checkpoint")
    return tensors


def find_host(module: torch.nn.Module, tensors: Mapping[str, torch.Tensor]) -> torch.nn.Module:
    """What the adapter's paths start from. It may have been trained on the model with or without its head."""
    paths = {key.removeprefix(PEFT_PREFIX).partition(".lora_")[0] for key in tensors if ".lora_" in key}
    if not paths or paths & dict(module.named_modules()).keys():
        return module
    root = min(paths).partition(".")[0]
    around = torch.nn.Module()
    around._modules[root] = module
    fitting = [each for each in (around, *module.children()) if paths <= dict(each.named_modules()).keys()]
    return fitting[0] if len(fitting) == 1 else module


def inject(module: torch.nn.Module, config: Any, name: str, wrapped: Any = None) -> Any:
    """The `PeftModel` around `module`. `wrapped` is the one that already holds other adapters."""
    # What PEFT would train tells what the file must hold.
    config.inference_mode = False
    if config.task_type not in TASKS_WITH_HEADS:
        config.task_type = None
    # Some initialisations, such as PiSSA's fast one, change the base weights by a random method.
    with blaming("adding it to the model with PEFT"), torch.random.fork_rng([]):
        torch.manual_seed(0)
        if wrapped is None:
            wrapped = peft.get_peft_model(module, config, name)
        else:
            wrapped.add_adapter(name, config)
    for child in wrapped.modules():
        child.training = False
    return wrapped


def fill(wrapped: Any, tensors: Mapping[str, torch.Tensor], name: str) -> list[str]:
    """Loads `tensors` as the adapter `name`, and returns notes."""
    state = registered(wrapped)
    with _explaining_misfits(name), torch.no_grad():
        result: Any = peft.set_peft_model_state_dict(wrapped, dict(tensors), name)
    unread = set(result.missing_keys)
    absent = [names[0] for names in tied_names(state).values() if unread.issuperset(names)]
    faults = {
        "that match nothing in the model": result.unexpected_keys,
        "missing from the file": [key for key in absent if name in key.split(".")],
    }
    if any(faults.values()):
        found = "; ".join(f"{fault}: {_keys(keys, name)}" for fault, keys in faults.items() if keys)
        raise AdapterError(f"it has keys {found}. {FIT}")
    trained = wrapped.peft_config[name].bias != "none"
    if biases := [key for key in absent if trained and state[key].requires_grad]:
        return [
            f"Its config trains these biases and its file lacks them, so they are the base's: {_keys(biases, name)}."
        ]
    return []


def unmatched_targets(module: torch.nn.Module, config: Any) -> list[str]:
    """Notes on names that the adapter was told to train and the model lacks. It holds no weights for them."""
    paths = [f".{path}" for path in (*dict(module.named_modules()), *registered(module))]
    notes = []
    for key in ("target_modules", "target_parameters"):
        names = getattr(config, key, None)
        if isinstance(names, list | set) and (
            unmatched := [name for name in names if not any(path.endswith(f".{name}") for path in paths)]
        ):
            notes.append(f"These {key} name nothing in the model: {listing(unmatched)}.")
    return notes


@contextmanager
def _explaining_misfits(name: str) -> Iterator[None]:
    try:
        with blaming("loading it with PEFT"):
            yield
    except ModelError as error:
        if isinstance(cause := error.__cause__, KeyError):
            raise AdapterError(f"its file lacks the key {cause.args[0]}. {FIT}") from None
        misfits = [line.strip() for line in str(cause).splitlines() if "size mismatch" in line]
        if not misfits:
            raise
        more = f" ({len(misfits) - 1} more keys do not fit)" if misfits[1:] else ""
        raise AdapterError(f"{misfits[0].replace(f'.{name}', '').rstrip('.')}{more}. {FIT}") from None


def _keys(keys: list[str], name: str) -> str:
    return listing(key.replace(f".{name}", "") for key in keys)
