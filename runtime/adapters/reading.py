"""Reads a folder that PEFT saved, checks it against an engine's sites, and lays it out as a slot holds it."""

from __future__ import annotations

import re
from pathlib import Path

import numpy as np

from tensorsmith.adapters import IDLE, AdapterRecord, Site
from tensorsmith.errors import AdapterError
from tensorsmith.runtime.adapters.config import CONFIG, MERGE, Config, read_config
from tensorsmith.runtime.adapters.filling import Placement, fill
from tensorsmith.runtime.adapters.keys import ANOTHER_MODEL, Contents, Update, sort_keys
from tensorsmith.runtime.adapters.originals import Originals, fingerprint_of
from tensorsmith.runtime.adapters.packed import DTYPES, Packed
from tensorsmith.runtime.adapters.tensor_file import TensorFile

WEIGHTS = "adapter_model.safetensors"
PICKLED = "adapter_model.bin"
FLOATS = ("F32", "F16", "BF16", "F64")
HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")


def read_adapter(folder: Path, record: AdapterRecord, originals: Originals | None = None) -> Packed:
    """A copy of a base weight in the file is refused, unless `originals` shows that it is unchanged."""
    try:
        _check_folder(folder)
        config = read_config(folder / CONFIG)
        with (folder / WEIGHTS).open("rb") as opened:
            file = TensorFile(opened, WEIGHTS)
            packed = _read(file, config, record, originals or {})
            file.check_unchanged()
        return packed
    except AdapterError as error:
        problem = str(error)
    except OSError as error:
        problem = f"{error.filename or WEIGHTS} cannot be read ({error.strerror})"
    except re.error as error:
        problem = f"{CONFIG} has the pattern {error.pattern!r}, which is no regular expression ({error.msg})"
    raise AdapterError(f"the adapter in {folder} cannot be used: {problem}")


def _check_folder(folder: Path) -> None:
    give = "Give the local folder that PEFT's `save_pretrained` wrote"
    if not folder.is_dir():
        raise AdapterError(
            f"{'that is not a folder' if folder.exists() else 'there is no such folder'}. {give}"
        )
    if not (folder / CONFIG).is_file():
        inner = min(folder.glob(f"*/{CONFIG}"), default=None)
        raise AdapterError(f"it has no {CONFIG}. {give}" + (f", such as {inner.parent}" if inner else ""))
    if not (folder / WEIGHTS).is_file():
        if (folder / PICKLED).exists():
            raise AdapterError(
                f"{PICKLED} is a pickle, which an engine does not read. Convert it in that folder with "
                f"safetensors.torch.save_file(torch.load({PICKLED!r}, weights_only=True), {WEIGHTS!r})"
            )
        raise AdapterError(f"it has no {WEIGHTS}. {give}")


def _read(file: TensorFile, config: Config, record: AdapterRecord, originals: Originals) -> Packed:
    contents = sort_keys(file.tensors.values(), record, originals)
    index, size = np.zeros((len(record.sites), 2), np.int64), 0
    plan: list[Placement] = []
    for number, site in enumerate(record.sites):
        if paths := [path for path in (site.module, *site.aliases) if path in contents.updates]:
            updates = [contents.updates[path] for path in paths]
            rank, *_ = [_checked_rank(each, site, config, record) for each in updates]
            first = updates[0]
            _check_shared(file, config, updates, rank)
            plan.append(Placement(first.down, first.up, config.scale(first.module, rank), size))
            index[number] = size, rank
            size += site.size(rank)
    for name, tensor in contents.copies:
        if fingerprint_of(file, tensor) not in originals[name]:
            raise AdapterError(
                f"{tensor.key!r} differs from this model's {name}, and a whole weight cannot be switched. "
                f"{ANOTHER_MODEL}. If it was trained, compile it into the model with `mode: merge`"
            )
    data = np.zeros(size, DTYPES[record.format])
    fill(data, file, plan)
    return Packed(index, data, _notes(config, record, contents))


def _checked_rank(update: Update, site: Site, config: Config, record: AdapterRecord) -> int:
    down, up = update.down, update.up
    rank = down.shape[0] if down.shape else 0
    for tensor, shape in ((down, (rank, site.inputs)), (up, (site.outputs, rank))):
        if tensor.dtype not in FLOATS:
            raise AdapterError(f"{tensor.key!r} is {tensor.dtype}. Save it as one of {', '.join(FLOATS)}")
        if tensor.shape != shape:
            raise AdapterError(
                f"{tensor.key!r} has shape {list(tensor.shape)}. Expected {list(shape)}, for a layer of "
                f"{site.inputs} inputs and {site.outputs} outputs at rank {rank}. {ANOTHER_MODEL}"
            )
    if rank > record.max_rank:
        raise AdapterError(
            f"{down.key!r} has rank {rank}, and this engine's `max_rank` is {record.max_rank}. "
            "Compile again with a higher `max_rank` under `adapters`"
        )
    if rank != (stated := config.rank(update.module)):
        raise AdapterError(
            f"{down.key!r} has rank {rank}, and `r` and `rank_pattern` in {CONFIG} give it {stated}. "
            "The two files may be from different adapters"
        )
    if config.targets(update.module) is False:
        raise AdapterError(
            f"{down.key!r} is for a layer that `target_modules` in {CONFIG} does not select, so PEFT would drop "
            "it. The two files may be from different adapters"
        )
    return rank


def _check_shared(file: TensorFile, config: Config, updates: list[Update], rank: int) -> None:
    first, *others = updates
    for other in others:
        if not (
            config.scale(first.module, rank) == config.scale(other.module, rank)
            and np.array_equal(file.read(first.down), file.read(other.down), equal_nan=True)
            and np.array_equal(file.read(first.up), file.read(other.up), equal_nan=True)
        ):
            raise AdapterError(
                f"{first.down.key!r} and {other.down.key!r} are different updates for one layer, which cannot "
                f"be switched. {MERGE}"
            )


def _notes(config: Config, record: AdapterRecord, contents: Contents) -> list[str]:
    notes = []
    trained, base = config.base_model_name_or_path or "", record.base or ""
    if HUB_ID.fullmatch(trained) and HUB_ID.fullmatch(base) and trained.lower() != base.lower():
        notes.append(f"it was trained on {trained}, and this model is {base}")
    if contents.added or contents.dropped:
        path, update = next(iter(contents.updates.items()))
        notes.append(f"it was saved from another class of model, so its {update.module} is taken as {path}")
    if contents.idle:
        notes.append(
            f"{len(contents.idle)} of its updates have no effect, in PEFT as here, such as that for "
            f"{contents.idle[0]}: {IDLE}"
        )
    lacking = [
        site.module
        for site in record.sites
        if contents.updates.keys().isdisjoint([site.module, *site.aliases])
        and site.module.startswith(contents.added)
        and config.targets(contents.dropped + site.module.removeprefix(contents.added))
    ]
    if lacking:
        notes.append(
            f"it has no weights for {len(lacking)} of the layers that its `target_modules` select, such as "
            f"{lacking[0]}. They stay as they are. {ANOTHER_MODEL}"
        )
    return notes
