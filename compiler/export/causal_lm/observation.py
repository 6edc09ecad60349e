"""Runs a model on one sequence, and learns from its own masks and functions what each attention layer computes."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from transformers.masking_utils import eager_mask

from tensorsmith.compiler.export.causal_lm.interception import Call, intercepting, refusal
from tensorsmith.compiler.export.failures import blaming
from tensorsmith.dialect.causal_attention import Heads

TOLERANCE = 1e-3
EXTRAS = {
    "s_aux": "attention sinks",
    "position_bias": "a position bias, such as ALiBi",
    "alibi": "ALiBi position biases",
}
"""What the tensors that models pass to their attention are known as."""


@dataclass(frozen=True)
class Layer:
    shape: Heads
    call: Call
    mixed: torch.Tensor


@dataclass(frozen=True)
class Observation:
    ids: torch.Tensor
    """`[tokens]`."""
    layers: list[Layer]
    """In the order of their use."""
    logits: torch.Tensor


def observe(model: Any, ids: torch.Tensor, context: int) -> Observation:
    calls: list[tuple[Call, torch.Tensor]] = []
    masks: list[tuple[torch.Tensor, Callable[..., torch.Tensor]]] = []

    def attend(call: Call) -> torch.Tensor:
        mixed = call.run()
        calls.append((call, mixed.clone()))
        return mixed

    def mask(**arguments: Any) -> torch.Tensor | None:
        if (made := eager_mask(**arguments)) is not None:
            masks.append((made, arguments["mask_function"]))
        return made

    with blaming("forward()", model), intercepting(model, attend, mask):
        logits = model(input_ids=ids[None])["logits"][0]
    paths = {module: path for path, module in model.named_modules()}
    layers = []
    for call, mixed in calls:
        if {each.shape[::2] for each in (call.query, call.key, call.value)} != {(1, len(ids))}:
            raise refusal(model, call.module, "attends to more than the tokens, as cross attention does")
        window = _window(model, call, _rule(model, call, masks), context)
        layers.append(Layer(replace(_fit(model, call, window), module=paths[call.module]), call, mixed))
    return Observation(ids, layers, logits)


def close(found: torch.Tensor, expected: torch.Tensor) -> bool:
    """Within rounding, at the scale of the whole tensor. Equal infinities are close."""
    scale = float(expected.nan_to_num(0, 0, 0).abs().max())
    return found.shape == expected.shape and torch.allclose(found, expected, 0, TOLERANCE * scale)


def _rule(
    model: Any, call: Call, masks: list[tuple[torch.Tensor, Callable[..., torch.Tensor]]]
) -> Callable[..., torch.Tensor]:
    """The function of the indices that the layer's mask was made from. It also tells of longer sequences."""
    if call.mask is None:
        raise refusal(model, call.module, "has bidirectional attention, in which a token sees later ones")
    for made, rule in masks:
        if made.data_ptr() == call.mask.data_ptr():
            return rule
    raise refusal(
        model, call.module, "computes a mask of its own, as ALiBi, position biases and sparse attention do"
    )


def _window(model: Any, call: Call, rule: Callable[..., torch.Tensor], context: int) -> int:
    keys, zero = torch.arange(context), torch.tensor(0)

    def seen_by(query: int) -> torch.Tensor:
        try:
            return rule(zero, zero, torch.tensor(query), keys).expand(context)
        except (IndexError, RuntimeError):
            raise refusal(model, call.module, "has a mask that depends on more than positions") from None

    reach = int(seen_by(context - 1).sum())
    for query in {0, 1, reach - 1, reach, reach + 1, context // 2, context - 2, context - 1}:
        if not 0 <= query < context:
            continue
        seen = seen_by(query)
        if seen[query + 1 :].any():
            raise refusal(model, call.module, "has bidirectional attention, in which a token sees later ones")
        if not torch.equal(seen, (keys <= query) & (keys > query - reach)):
            raise refusal(model, call.module, "has chunked or sparse attention, which is no sliding window")
    return reach if reach < context else 0


def _fit(model: Any, call: Call, window: int) -> Heads:
    """A model may pass an option that its attention ignores, so each reading of them is put to the test."""
    (_, heads, _, size), (_, kv_heads, _, value_size) = call.query.shape, call.value.shape
    stated, cap = call.options.get("scaling"), float(call.options.get("softcap") or 0)
    scale = size**-0.5 if stated is None else float(stated)
    generator = torch.Generator().manual_seed(0)
    query, key, value = (
        torch.randn(each.shape, generator=generator) for each in (call.query, call.key, call.value)
    )
    # Scores of about 2 show the scale and any bias. Larger ones show a cap.
    trials = [
        replace(call, query=query * spread / ((scale or 1) * size**0.5), key=key, value=value)
        for spread in (2.0, max(cap, 30.0))
    ]
    if heads % kv_heads == 0 and call.key.shape[1] == kv_heads:
        for softcap in (0.0, cap):
            shape = Heads(heads, kv_heads, size, value_size, scale, window, softcap)
            if all(close(_attend(shape, trial), trial.run()) for trial in trials):
                return shape
    extras = [name for option, name in EXTRAS.items() if call.options.get(option) is not None]
    raise refusal(
        model,
        call.module,
        f"has {' and '.join(extras)}" if extras else "scores its keys by more than a scaled dot product",
    )


def _attend(shape: Heads, call: Call) -> torch.Tensor:
    """What `CausalAttention` gives for one sequence."""
    key, value = (each.repeat_interleave(shape.heads // shape.kv_heads, 1) for each in (call.key, call.value))
    scores = call.query @ key.mT * shape.scale
    if shape.softcap:
        scores = shape.softcap * torch.tanh(scores / shape.softcap)
    places = torch.arange(scores.shape[-1])
    behind = places[:, None] - places
    hidden = (behind < 0) | (behind >= (shape.window or len(places)))
    return (scores.masked_fill(hidden, -torch.inf).softmax(-1) @ value).transpose(1, 2)
