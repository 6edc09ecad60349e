"""Gives every tensor of an adapter its meaning: half of a layer's update, or a copy of a base weight."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field

from tensorsmith.adapters import IDLE, AdapterRecord
from tensorsmith.errors import AdapterError
from tensorsmith.runtime.adapters.config import MERGE
from tensorsmith.runtime.adapters.originals import Originals
from tensorsmith.runtime.adapters.tensor_file import Tensor

PEFT_PREFIX = "base_model.model."
HALF = re.compile(r"(?P<module>.+)\.lora_(?P<half>[AB])(?:\.[^.]+)?\.weight")
"""A key taken from a `state_dict` also holds the adapter's name."""
ANOTHER_MODEL = "The adapter may be for another base model"
UNSWITCHABLE = {
    r"\.lora_embedding_[AB]\b": "a LoRA on an embedding table",
    r"\.lora_magnitude_vector\b": "a DoRA magnitude",
    r"\.lora_B\b.*\.bias$": "the bias of `lora_bias`",
    r"trainable_tokens": "a set of trainable tokens",
    r"\.bias$": "a trained bias",
    r"\.weight$": "a whole weight, as `modules_to_save` or `save_embedding_layers` saves it",
}


@dataclass(frozen=True)
class Update:
    module: str
    """As the adapter spells it, which is what its config's patterns are matched against."""
    down: Tensor
    up: Tensor


@dataclass
class Contents:
    updates: dict[str, Update] = field(default_factory=dict)
    """By the engine's path for the layer."""
    copies: list[tuple[str, Tensor]] = field(default_factory=list)
    """Each with the name of its original."""
    idle: list[str] = field(default_factory=list)
    """The layers whose updates have no effect in PEFT either."""
    added: str = ""
    dropped: str = ""
    """The prefix that the adapter's paths lack, or have too many, as a model with a head does against its base."""


def sort_keys(tensors: Iterable[Tensor], record: AdapterRecord, originals: Originals) -> Contents:
    halves: dict[str, dict[str, Tensor]] = {}
    others: list[Tensor] = []
    for tensor in tensors:
        if not (found := HALF.fullmatch(tensor.key.removeprefix(PEFT_PREFIX))):
            others.append(tensor)
        elif (first := halves.setdefault(found["module"], {}).setdefault(found["half"], tensor)) != tensor:
            raise AdapterError(
                f"{first.key!r} and {tensor.key!r} are for the same layer. Save one adapter in a folder"
            )
    sites = {path for site in record.sites for path in (site.module, *site.aliases)}
    contents = Contents()
    contents.dropped, contents.added = _prefixes(halves.keys(), sites | record.closed.keys())

    def ours(path: str) -> str:
        return contents.added + path.removeprefix(contents.dropped)

    # A copy comes with the update that brought it, so an update that cannot be switched is the better cause.
    for tensor in sorted(others, key=lambda each: ".lora_" not in each.key):
        name = ours(tensor.key.removeprefix(PEFT_PREFIX).replace(".base_layer.", "."))
        if name not in originals:
            raise _unswitchable(tensor)
        contents.copies.append((name, tensor))
    for module, pair in halves.items():
        path, tensor = ours(module), next(iter(pair.values()))
        idle = record.closed.get(path) == IDLE
        if path not in sites and not idle:
            raise _no_site(tensor, path, record)
        if len(pair) == 1:
            missing = "lora_B" if "A" in pair else "lora_A"
            raise AdapterError(f"{tensor.key!r} has no {missing} beside it. Save the adapter again")
        if idle:
            contents.idle.append(module)
        else:
            contents.updates[path] = Update(module, pair["A"], pair["B"])
    if not halves:
        raise AdapterError("it holds no LoRA weights. Save the adapter again")
    if not contents.updates:
        raise AdapterError(
            f"it would change nothing, in PEFT as here: it is only for layers like {contents.idle[0]}, and {IDLE}. "
            "Target the path that is called, or a whole nn.MultiheadAttention with `mode: merge`"
        )
    return contents


def _prefixes(modules: Collection[str], known: set[str]) -> tuple[str, str]:
    """What to drop and what to add. Paths are changed only if none fits as it is, and then all do."""
    if not modules or not known.isdisjoint(modules):
        return "", ""
    first = next(iter(modules))
    ways = [(first.partition(".")[0] + ".", "")]
    ways += [("", root) for root in sorted({path.partition(".")[0] + "." for path in known})]
    fitting = [
        (dropped, added)
        for dropped, added in ways
        if all(each.startswith(dropped) and added + each.removeprefix(dropped) in known for each in modules)
    ]
    if len(fitting) > 1:
        paths = " or ".join(repr(added + first.removeprefix(dropped)) for dropped, added in fitting)
        raise AdapterError(f"its layer {first!r} could be the model's {paths}. Save it from the whole model")
    return fitting[0] if fitting else ("", "")


def _unswitchable(tensor: Tensor) -> AdapterError:
    for pattern, what in UNSWITCHABLE.items():
        if re.search(pattern, tensor.key):
            return AdapterError(f"{tensor.key!r} is {what}, which cannot be switched. {MERGE}")
    return AdapterError(f"{tensor.key!r} is no part of a plain LoRA, so it cannot be switched. {MERGE}")


def _no_site(tensor: Tensor, path: str, record: AdapterRecord) -> AdapterError:
    if path in record.closed:
        reason = f"{path} takes no adapter in this engine, since {record.closed[path]}"
    elif len(tensor.shape) > 2:
        reason = "it is for a convolution"
    else:
        example = f", whose layers have paths like {record.sites[0].module}" if record.sites else ""
        return AdapterError(
            f"{tensor.key!r} matches no linear layer of this model{example}. {ANOTHER_MODEL}. "
            "If it is for another kind of layer, compile it into the model with `mode: merge`"
        )
    return AdapterError(f"{tensor.key!r} cannot be switched: {reason}. {MERGE}")
