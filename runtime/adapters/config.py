"""`adapter_config.json`: which layers an adapter is for, how each is scaled, and what cannot be switched."""

from __future__ import annotations

import json
import math
import re
import reprlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from tensorsmith.errors import AdapterError
from tensorsmith.units import format_bytes

CONFIG = "adapter_config.json"
MOST_BYTES = 4 << 20
MERGE = "Compile it into the model with `mode: merge` under `adapters`"

WITHOUT_EFFECT = frozenset(
    {
        *("auto_mapping", "inference_mode", "peft_version", "revision", "runtime_config", "task_type"),
        *("lora_dropout", "megatron_core", "qalora_group_size"),
        # A and B have the same shapes whichever way the layer holds its weight.
        "fan_in_fan_out",
        # These matter only through the tensors that they add, which are judged by their keys.
        *("bias", "ensure_weight_tying"),
        # These matter only through `init_lora_weights`.
        *("astra_config", "corda_config", "eva_config", "loftq_config", "lora_ga_config"),
    }
)
UNSWITCHABLE = {
    "use_dora": "DoRA rescales the base layer's output",
    "modules_to_save": "it replaces whole modules",
    "lora_bias": "its update has a bias",
    "trainable_token_indices": "it changes rows of an embedding table",
    "target_parameters": "it adapts bare parameters, such as experts",
    "layer_replication": "it adds layers to the model",
    "alora_invocation_tokens": "aLoRA applies to some tokens only",
    "use_qalora": "QA-LoRA pools the layer's input",
}
KEEP_THE_BASE = ("true", "false", "none", "gaussian", "eva", "orthogonal", "nora", "mica")
"""The values of `init_lora_weights` under which PEFT leaves the base weights as they are."""

T = TypeVar("T")
Check = Callable[[Any], bool]


def _is_rank(value: Any) -> bool:
    return type(value) is int and value >= 1


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and abs(value) < 1e300


def _some(kind: type) -> Check:
    return lambda value: value is None or set(map(type, value if type(value) is list else [value])) <= {kind}


def _patterns(check: Check) -> Check:
    return lambda value: value is None or (type(value) is dict and all(map(check, value.values())))


FIELDS: dict[str, tuple[Check, str]] = {
    "base_model_name_or_path": (lambda value: isinstance(value, str | None), "text"),
    "r": (_is_rank, "a whole number, 1 or more"),
    "lora_alpha": (_is_number, "a finite number"),
    "use_rslora": (lambda value: value in (None, False, True), "true or false"),
    "rank_pattern": (_patterns(_is_rank), "a rank for each pattern"),
    "alpha_pattern": (_patterns(_is_number), "a finite number for each pattern"),
    "target_modules": (_some(str), "a pattern or a list of names"),
    "exclude_modules": (_some(str), "a pattern or a list of names"),
    "layers_to_transform": (_some(int), "whole numbers"),
    "layers_pattern": (_some(str), "names"),
}


@dataclass(frozen=True)
class Config:
    """The defaults are PEFT's."""

    base_model_name_or_path: str | None = None
    r: int = 8
    lora_alpha: float = 8
    use_rslora: bool | None = False
    rank_pattern: dict[str, int] | None = None
    alpha_pattern: dict[str, float] | None = None
    target_modules: list[str] | str | None = None
    exclude_modules: list[str] | str | None = None
    layers_to_transform: list[int] | int | None = None
    layers_pattern: list[str] | str | None = None

    def rank(self, module: str) -> int:
        return _by_pattern(self.rank_pattern, module, self.r)

    def scale(self, module: str, rank: int) -> float:
        alpha = _by_pattern(self.alpha_pattern, module, self.lora_alpha)
        return alpha / (math.sqrt(rank) if self.use_rslora else rank)

    def targets(self, module: str) -> bool | None:
        """Whether PEFT would adapt `module`. None where it chooses by the model's type."""
        targets = self.target_modules
        if self.exclude_modules and _selects(self.exclude_modules, module):
            return False
        if targets is None or targets == "all-linear":
            return None
        if not _selects(targets, module):
            return False
        layers = self.layers_to_transform
        if isinstance(targets, str) or module in targets or layers is None or layers == []:
            return True
        lists = [self.layers_pattern] if isinstance(self.layers_pattern, str) else self.layers_pattern
        for before in [rf"(?:.*?\.)??{each}" for each in lists or () if each] or [r".*?\.[^.]*"]:
            if found := re.match(rf"{before}\.(?P<layer>\d+)\.", module):
                return int(found["layer"] or -1) in ([layers] if isinstance(layers, int) else layers)
        return False


def _selects(names: list[str] | str, module: str) -> bool:
    if isinstance(names, str):
        return re.fullmatch(names, module) is not None
    parts = module.split(".")
    return any(".".join(parts[start:]) in names for start in reversed(range(len(parts))))


def _by_pattern(patterns: Mapping[str, T] | None, module: str, default: T) -> T:
    """The first pattern that matches the end of the path, from a dot on."""
    if not patterns:
        return default
    for pattern, value in patterns.items():
        # A plain path cannot match unless the module holds its parts, and to compile hundreds of them is slow.
        parts = pattern.split(".")
        if "".join(parts).isidentifier() and not all(part in module for part in parts):
            continue
        if module == pattern or re.match(rf"(.*\.)?({pattern})$", module):
            return value
    return patterns.get(module, default)


def read_config(path: Path) -> Config:
    if (size := path.stat().st_size) > MOST_BYTES:
        raise AdapterError(
            f"{CONFIG} takes {format_bytes(size)}, and the limit is {format_bytes(MOST_BYTES)}"
        )
    try:
        content = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise AdapterError(f"{CONFIG} is cut short or is not JSON ({error}). Copy or save it again") from None
    if not isinstance(content, dict) or "peft_type" not in content:
        raise AdapterError(f"{CONFIG} has no `peft_type`. Give a folder that PEFT's `save_pretrained` wrote")
    _check_switchable(content)
    for key, (check, expected) in FIELDS.items():
        if key in content and not check(content[key]):
            raise AdapterError(f"{CONFIG} has {reprlib.repr(content[key])} in `{key}`. Expected {expected}")
    return Config(**{key: content[key] for key in FIELDS if key in content})


def _check_switchable(content: dict[str, Any]) -> None:
    def refuse(key: str, reason: str) -> AdapterError:
        return AdapterError(
            f"{CONFIG} has `{key}`: {reprlib.repr(content[key])}, which cannot be switched, since {reason}. {MERGE}"
        )

    if content["peft_type"] != "LORA":
        raise refuse("peft_type", "it is not LORA")
    if str(content.get("init_lora_weights")).lower() not in KEEP_THE_BASE:
        raise refuse("init_lora_weights", "that initialisation changes the base weights")
    for key, value in content.items():
        if value and key not in WITHOUT_EFFECT and key not in (*FIELDS, "peft_type", "init_lora_weights"):
            raise refuse(key, UNSWITCHABLE.get(key, "only plain LoRA is known to be a low-rank update"))
