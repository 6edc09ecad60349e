"""Folds an adapter into a module's weights with PEFT, and proves that the module answers as it did unmerged."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import torch
from peft.tuners.tuners_utils import BaseTunerLayer

from tensorsmith.compiler.adapters.files import AdapterFiles
from tensorsmith.compiler.export.failures import blaming
from tensorsmith.compiler.export.lora.loading import (
    fill,
    find_host,
    inject,
    read_config,
    read_tensors,
    unmatched_targets,
)
from tensorsmith.compiler.export.state import identity, registered, tied_names
from tensorsmith.errors import AdapterError
from tensorsmith.runtime.adapters.keys import PEFT_PREFIX

NAME = "to_merge"
TOLERANCE = 1e-3
"""Of an output's largest magnitude. Merging rounds every weight once."""
ROWS_AT_ONCE = 4096
UNMERGEABLE = {
    "alora_invocation_tokens": "aLoRA applies to some tokens only",
    "arrow_config": "Arrow chooses among several updates for each token",
}


def merge(
    module: torch.nn.Module, adapter: AdapterFiles, answer: Callable[[], Mapping[str, torch.Tensor]]
) -> list[str]:
    """Changes `module` in place, and returns notes. `answer` runs it, always on the same inputs."""
    with adapter.at_fault():
        (config, notes), tensors = read_config(adapter), read_tensors(adapter)
        for key, reason in UNMERGEABLE.items():
            if getattr(config, key, None):
                raise AdapterError(
                    f"it has `{key}`, and no weights can hold that: {reason}. Train a plain LoRA"
                )
        host = find_host(module, tensors)
        notes += unmatched_targets(host, config) + _resize_tables(host, tensors)
        ties = [names for names in tied_names(registered(module)).values() if len(names) > 1]
        tables = {
            path: each.num_embeddings
            for path, each in module.named_modules()
            if isinstance(each, torch.nn.Embedding) and not each.max_norm
        }
        wrapped = inject(host, config, NAME)
        notes += fill(wrapped, tensors, NAME)
        tables = {
            path: rows
            for path, rows in tables.items()
            if not isinstance(module.get_submodule(path), torch.nn.Embedding)
        }
        unmerged = {**answer(), **_look_up_all(module, tables)}
        _untie(wrapped)
        # PEFT refuses replicated layers because they share weights, which they no longer do.
        wrapped.peft_config[NAME].layer_replication = None
        with blaming("merging it with PEFT"), torch.no_grad():
            wrapped.merge_and_unload(safe_merge=True)
        _tie_again(module, ties)
        _check_same(unmerged, {**answer(), **_look_up_all(module, tables)})
    return notes


def _resize_tables(model: Any, tensors: Mapping[str, torch.Tensor]) -> list[str]:
    """An adapter trained with added tokens brings the whole tables, which then replace the model's."""
    if (
        not hasattr(model, "resize_token_embeddings")
        or getattr(model, "main_input_name", None) != "input_ids"
    ):
        return []
    paths = {each: path for path, each in model.named_modules()}
    tables = [each for each in (model.get_input_embeddings(), model.get_output_embeddings()) if each in paths]
    saved = {
        key.replace(".base_layer.", ".").replace(".token_adapter.", "."): each
        for key, each in tensors.items()
    }
    found = {paths[each]: saved.get(f"{PEFT_PREFIX}{paths[each]}.weight") for each in tables}
    given = [each for each in found.values() if each is not None and each.ndim == 2]
    sizes = {len(each) for each in given}
    if len(sizes) != 1 or (rows := sizes.pop()) == (before := len(tables[0].weight)):
        return []
    tied = len({identity(each.weight) for each in tables}) == 1
    if lacking := [path for path, each in found.items() if each is None and not tied]:
        raise AdapterError(
            f"it was trained with {rows:,} tokens, the model has {before:,}, and its file lacks {lacking[0]}.weight. "
            "Save it with `save_embedding_layers=True`"
        )
    with blaming("resizing the embeddings"), torch.random.fork_rng([]), torch.no_grad():
        model.resize_token_embeddings(rows, mean_resizing=False)
        for path, each in found.items():
            # Where `modules_to_save` holds one of two tied tables, the other would keep random rows.
            model.get_submodule(path).weight[before:] = (given[0] if each is None else each)[before:]
    return [f"It has {rows:,} tokens, and the base {before:,}. The tokenizer is still the base's."]


def _untie(wrapped: torch.nn.Module) -> None:
    """An update belongs to one path, so each adapted layer gets its own copy of what it shares with another."""
    shared = {key for key, names in tied_names(registered(wrapped)).items() if len(names) > 1}
    for layer in wrapped.modules():
        base: Any = layer.base_layer if isinstance(layer, BaseTunerLayer) else None
        if base is not None and not isinstance(base, BaseTunerLayer):
            own = dict(base.named_parameters(recurse=False))
            if tied := [name for name, each in own.items() if identity(each) in shared]:
                layer.base_layer = apart = copy.copy(base)
                apart._parameters = base._parameters | {
                    name: torch.nn.Parameter(own[name].detach().clone(), requires_grad=False) for name in tied
                }


def _tie_again(module: torch.nn.Module, ties: list[list[str]]) -> None:
    """Weights that were tied and are still equal are stored once."""
    tensors = registered(module)
    for names in ties:
        first, *others = [tensors[name] for name in names if name in tensors] or [torch.empty(0)]
        for other in others:
            if identity(other) != identity(first) and torch.equal(other, first):
                other.data = first.data


@torch.no_grad()
def _look_up_all(module: torch.nn.Module, tables: Mapping[str, int]) -> dict[str, torch.Tensor]:
    """A number for each row of each adapted table, since a model's example reads few of them."""
    found = {}
    for path, rows in tables.items():
        # A table with a forward() of its own may take other arguments than ids.
        with suppress(Exception):
            parts = (
                module.get_submodule(path)(ids[None])[0] for ids in torch.arange(rows).split(ROWS_AT_ONCE)
            )
            found[f"of {path}"] = torch.cat([each @ torch.linspace(-1, 2, each.shape[-1]) for each in parts])
    return found


def _check_same(unmerged: Mapping[str, torch.Tensor], merged: Mapping[str, torch.Tensor]) -> None:
    for name, before in unmerged.items():
        if name not in merged or not _close(before, merged[name]):
            raise AdapterError(
                f"merging it changes the output {name} from what PEFT gives unmerged. That happens where forward() "
                "reads an adapted layer's weight without calling the layer, or where the layer is more than its "
                "weight. Leave such a layer out of `target_modules`"
            )


def _close(before: torch.Tensor, after: torch.Tensor) -> bool:
    if before.shape != after.shape or not before.is_floating_point():
        return torch.equal(before, after)
    old, new = before.double(), after.double()
    # Masks such as -1e9 are equal in both, and have no size.
    peak = old[old.isfinite() & (old != new)].abs().numpy().max(initial=0)
    noise = max(TOLERANCE, 8 * torch.finfo(before.dtype).eps) * peak + 1e-6
    return torch.allclose(old, new, rtol=0, atol=noise, equal_nan=True)
