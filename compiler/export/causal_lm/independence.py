"""Checks what a flat step and a cache rely on: outside attention, a token's result depends on nothing but itself.

The model runs again with the observed results of attention played back, so any order of tokens is a valid input.
"""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

import onnx_ir as ir
import torch

from tensorsmith.compiler.export.causal_lm.interception import Call, intercepting, refusal
from tensorsmith.compiler.export.causal_lm.observation import EXTRAS, Observation, close
from tensorsmith.compiler.export.failures import blaming
from tensorsmith.graph.builder import MODULE

CROWD = 24
"""Copies of one token, which all choose the same experts."""
OWN_ATTENTION = "computes attention by itself, and not through transformers' attention interface"


@torch.no_grad()
def find_own_attention(model: Any, seen: Observation) -> torch.nn.Module | None:
    """The first attention module, of a model that never calls the attention interface."""
    mixer = None if seen.layers else _find_mixer(model, seen)
    return mixer if mixer is not None and _kind_of_mixing(mixer) == OWN_ATTENTION else None


def check_independence(model: Any, seen: Observation, context: int) -> None:
    mixer = _find_mixer(model, seen)
    if not seen.layers and mixer in (None, model):
        raise refusal(model, None, "has no layer that uses transformers' attention interface")
    if mixer is not None:
        raise refusal(model, mixer, _kind_of_mixing(mixer))
    count = len(seen.ids)
    places = torch.arange(count)
    shuffled = torch.cat([places[count // 2 :], places.flip(0), places[-1:].expand(CROWD)])
    for tokens in (shuffled, places[-1:]):
        if (module := _first_change(model, seen, tokens, tokens)) is None:
            continue
        if _first_change(model, seen, places, places.flip(0)) is None:
            raise refusal(
                model, None, "ignores position_ids, and counts positions from the start of its input"
            )
        if _first_change(model, seen, places, places) is not None:
            raise refusal(model, None, "does not count its position_ids from 0")
        raise refusal(
            model,
            module,
            "gets other values for a token when the tokens around it change, as with routing of limited capacity",
        )
    tokens, positions = (torch.cat([places, torch.tensor([last])]) for last in (0, context - 1))
    if (module := _first_change(model, seen, tokens, positions, compared=count)) is not None:
        raise refusal(model, module, "encodes positions in a way that depends on the longest sequence")


def check_no_counting(model: Any, graph: ir.Graph) -> None:
    """A token's place in the step may serve as an index. As a number it is a position, maybe felt only far out."""
    varying = set(graph.inputs)
    counted: set[ir.Value] = set()
    for node in graph:
        if varying.intersection(node.inputs):
            varying.update(node.outputs)
            if node.op_type == "Range" or (node.inputs[0] in counted and node.op_type != "Shape"):
                counted.update(node.outputs)
        if any(each in counted and each.dtype == ir.DataType.FLOAT for each in node.outputs):
            module = model.get_submodule(node.metadata_props[MODULE])
            raise refusal(model, module, "counts positions from the start of its input, not by position_ids")


def _first_change(
    model: Any, seen: Observation, tokens: torch.Tensor, positions: torch.Tensor, compared: int | None = None
) -> torch.nn.Module | None:
    """The first attention layer, or else the model, at which these of the observed tokens differ from before."""
    layers, kept = iter(seen.layers), tokens[:compared]
    changed: list[torch.nn.Module] = []

    def attend(call: Call) -> torch.Tensor:
        layer = next(layers)
        pairs = (call.query, layer.call.query), (call.key, layer.call.key), (call.value, layer.call.value)
        if not all(close(now[:, :, :compared], before[:, :, kept]) for now, before in pairs):
            changed.append(call.module)
        return layer.mixed[:, tokens]

    with blaming("forward() with position_ids", model), intercepting(model, attend):
        logits = model(input_ids=seen.ids[tokens][None], position_ids=positions[None])["logits"][0]
    if not close(logits[:compared], seen.logits[kept]):
        changed.append(model)
    return changed[0] if changed else None


def _find_mixer(model: Any, seen: Observation) -> torch.nn.Module | None:
    """One token's embedding becomes NaN, which shows even the faintest flow to the others."""
    count = len(seen.ids)
    poisoned = torch.arange(count) == count // 2
    layers = iter(seen.layers)
    spreading: list[torch.nn.Module] = []

    def spread(values: Any) -> Iterator[bool]:
        for each in values:
            if isinstance(each, torch.Tensor) and each.ndim == 3 and each.shape[:2] == (1, count):
                yield bool(each[0, ~poisoned].isnan().any())

    def watch(module: torch.nn.Module, args: Any, kwargs: Any, result: Any) -> None:
        given = list(spread([*args, *kwargs.values()]))
        if given and not any(given) and any(spread(result if isinstance(result, tuple) else [result])):
            spreading.append(module)

    def poison(module: torch.nn.Module, args: Any, rows: torch.Tensor) -> torch.Tensor:
        return rows.masked_fill(poisoned[:, None], torch.nan)

    with ExitStack() as stack, blaming("forward()", model):
        stack.enter_context(model.get_input_embeddings().register_forward_hook(poison))
        for module in model.modules():
            stack.enter_context(module.register_forward_hook(watch, with_kwargs=True))
        if seen.layers:
            stack.enter_context(intercepting(model, lambda call: next(layers).mixed.clone()))
        logits = model(input_ids=seen.ids[None])["logits"]
    return next(iter(spreading), model) if any(spread([logits])) else None


def _kind_of_mixing(module: torch.nn.Module) -> str:
    name = type(module).__name__.lower()
    if "attention" not in name or "linear" in name or "lightning" in name:
        return "mixes tokens outside attention, as recurrent, convolutional and state-space layers do"
    extras = [EXTRAS[each] for each in inspect.signature(module.forward).parameters if each in EXTRAS]
    if extras:
        return f"has {' and '.join(extras)}"
    return OWN_ATTENTION
